//! Reads the `.foreman` file next to a Procfile, which holds defaults for Foreman's options.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Conversion, yaml};
use crate::model::fields;

pub const FILE: &str = ".foreman";

#[derive(Clone, Default)]
pub struct Options {
    pub port: Option<String>,
    /// Environment files to read instead of `.env`.
    pub env: Vec<String>,
    /// The instance count of each process. The key `all` covers those not listed.
    formation: BTreeMap<String, u64>,
    unused: Vec<String>,
}

impl Options {
    pub fn parse(text: &str) -> Self {
        let mut options = Self::default();
        let Ok(Value::Object(given)) = yaml::read(text) else {
            return Self { unused: vec![FILE.to_owned()], ..options };
        };
        for (key, value) in given {
            let value = fields::show(&value);
            let items = value.split(',').map(str::trim);
            let count = |item: &str| {
                let (name, count) = item.split_once('=')?;
                Some((name.trim().to_owned(), count.trim().parse().ok()?))
            };
            match key.trim_start_matches(':') {
                "port" => options.port = Some(value.clone()),
                "env" => options.env = items.map(str::to_owned).collect(),
                "formation" | "concurrency" => {
                    options.formation = items.filter_map(count).collect();
                }
                _ => options.unused.push(format!("{FILE}: {key}")),
            }
        }
        options
    }

    /// Returns a process's instance count. As in Foreman, it is zero if a formation omits the
    /// process.
    pub fn count(&self, name: &str) -> u64 {
        let stated = self.formation.get(name).or(self.formation.get("all"));
        stated.copied().unwrap_or(self.formation.is_empty().into())
    }

    pub fn note_unconverted(&self, converted: &mut Conversion) {
        for subject in &self.unused {
            converted.note(subject, "left out; trueup reads only its port, env and formation");
        }
    }
}
