//! The name by which operators know a version of a service, such as `release 3`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    model::{Entry, Record, Revision, Timestamp, fields, text},
    runtime::container_spec::ResolvedImage,
    store::Stored,
};

/// A variable with one of these names is taken to name the version.
pub const NAMING_VARS: [&str; 3] = ["release", "version", "tag"];
const MAX_VALUE_CHARS: usize = 40;

/// It is stored with each instance, because the record tells only which version is wanted. It is no
/// part of the fingerprint, so changing it restarts nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Label {
    /// The record's revision and the time of its change, when this version was first wanted.
    pub revision: Revision,
    pub at: Timestamp,
    /// The variables that the service uses, with long values cut.
    pub vars: BTreeMap<String, String>,
    /// A container's image without its registry, such as `postgres:17`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    image: Option<String>,
    /// Whether there was an earlier version, which a rollback can return to.
    pub has_previous: bool,
    /// Whether the variables alone do not tell it from the earlier version.
    needs_revision: bool,
}

impl Label {
    /// Labels the version that the record asks for. `previous` is the label of the version that it
    /// replaces.
    pub fn new(record: &Stored<Record>, has_previous: bool, previous: Option<&Self>) -> Self {
        let (revision, at, vars) = (record.revision, record.changed_at, BTreeMap::new());
        let image =
            ResolvedImage::in_spec(&record.spec).filter(|_| record.spec.contains_key("image"));
        let image = image.and_then(|it| Some(text::shorten(it.name.rsplit('/').next()?, 24)));
        let label = Self { revision, at, vars, image, has_previous, needs_revision: false };
        let label = label.with_vars(record);
        let is_alike =
            |it: &Self| it.var() == label.var() && (it.var().is_some() || it.image == label.image);
        Self { needs_revision: previous.is_some_and(is_alike), ..label }
    }

    /// Takes over the record's variables, for a change that leaves the instances as they are.
    #[must_use]
    pub fn with_vars(self, record: &Record) -> Self {
        // A variable that only sets a count or the like says nothing about the version.
        let is_setting = |name: &str| {
            let reference = format!("var.{name}");
            fields::mention(&record.templates, &reference)
                && !fields::mention(&record.spec, &reference)
        };
        let vars = record.vars.iter().filter(|(name, _)| !is_setting(name));
        let vars = vars.map(|(name, value)| (name.clone(), Self::cut(value)));
        Self { vars: vars.collect(), ..self }
    }

    /// Returns a variable's value as a label stores it.
    pub fn cut(value: &str) -> String {
        text::shorten(value, MAX_VALUE_CHARS)
    }

    pub fn of(instance: &Entry) -> Option<Self> {
        Self::deserialize(fields::get(&instance.inputs, &["version", "label"])?).ok()
    }

    /// Returns the variable that names the version.
    fn var(&self) -> Option<(&String, &String)> {
        let named = NAMING_VARS.iter().find_map(|&name| self.vars.get_key_value(name));
        named.or(self.vars.first_key_value().filter(|_| self.vars.len() == 1))
    }

    pub fn name(&self) -> String {
        let revision = format!("rev {}", self.revision);
        let var = self.var().map(|(name, value)| format!("{name} {}", text::shorten(value, 16)));
        match var.or(self.image.clone().filter(|_| !self.needs_revision)) {
            Some(var) if self.needs_revision => format!("{var} {revision}"),
            var => var.unwrap_or(revision),
        }
    }
}
