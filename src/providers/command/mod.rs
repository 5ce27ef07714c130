//! What the kinds that run a user's command have in common.

pub mod errand;

use serde::{Deserialize, Serialize};

use super::schema::{Field, Shape, WORD, optional};

/// The start of a command whose next word is shell text.
pub const SHELL: [&str; 2] = ["/bin/sh", "-c"];

pub const ENV: Field = optional("env", "Variables for its commands.", Shape::Map(variable, &WORD));

fn variable(name: &str) -> Result<(), String> {
    if name.is_empty() || name.contains(['=', '\0']) {
        Err("is not a valid name for a variable".to_owned())
    } else {
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum CommandLine {
    Shell(String),
    Words(Vec<String>),
}

impl CommandLine {
    pub fn argv(&self) -> Vec<String> {
        match self {
            Self::Shell(text) => SHELL.into_iter().chain([&**text]).map(str::to_owned).collect(),
            Self::Words(words) => words.clone(),
        }
    }
}
