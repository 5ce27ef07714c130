//! Where a container's image comes from: a tag, or a folder to build.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::model::{
    Fields, fields,
    template::{self, Reference},
};

/// The fields that an [`ImageSource`] is read from.
pub const FIELDS: [&str; 4] = ["image", "build", "pull", "platform"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ImageSource {
    pub image: Option<String>,
    pub build: Option<Build>,
    #[serde(default)]
    pub pull: Pull,
    pub platform: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Build {
    pub context: PathBuf,
    /// Relative to the context.
    pub dockerfile: Option<PathBuf>,
    pub target: Option<String>,
    #[serde(default)]
    pub args: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pull {
    #[default]
    Missing,
    Always,
    Never,
}

impl ImageSource {
    /// Reads a container's spec, with the values of its variables from `var`.
    pub fn of(spec: &Fields, var: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let mut own = spec.clone();
        own.retain(|field, _| FIELDS.contains(&field.as_str()));
        if own["build"].is_string() {
            own.insert("build".to_owned(), json!({ "context": spec["build"] }));
        }
        let lookup = |reference: &Reference| match reference {
            Reference::Var(address) => var(address.name()).unwrap_or_default(),
            _ => String::new(),
        };
        let source: Self = fields::parse(&template::fill_plain(&own, lookup)?)?;
        source
            .image
            .as_deref()
            .map_or(Ok(()), check_reference)
            .map_err(|why| format!("image {why}"))?;
        Ok(source)
    }
}

/// Checks only what would change the meaning of a request. The engine knows the exact rules.
pub fn check_reference(name: &str) -> Result<(), String> {
    let is_valid = name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
        && name.ends_with(|c: char| c.is_ascii_alphanumeric() || "_-.".contains(c))
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:@[]".contains(c));
    is_valid
        .then_some(())
        .ok_or_else(|| format!("must be a name like \"postgres:17\", not `{name}`"))
}
