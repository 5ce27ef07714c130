//! A YAML mapping whose keys are removed as they are converted, leaving the unknown and unusable
//! ones.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::{
    manifest::convert::{Conversion, yaml},
    model::fields,
};

pub struct Section {
    /// The dotted path of the mapping, starting at the process's name.
    path: String,
    keys: Map<String, Value>,
    /// The keys whose values have the wrong type, each with the expected type.
    wrong_types: Vec<(String, &'static str)>,
}

impl Section {
    pub fn of(path: String, keys: Map<String, Value>) -> Self {
        Self { path, keys, wrong_types: Vec::new() }
    }

    pub fn subject(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.keys.remove(key).filter(|value| !value.is_null())
    }

    fn take_as<T>(
        &mut self,
        key: &str,
        shape: &'static str,
        read: impl FnOnce(Value) -> Option<T>,
    ) -> Option<T> {
        let read = read(self.take(key)?);
        self.wrong_types.extend(read.is_none().then(|| (key.to_owned(), shape)));
        read
    }

    pub fn ignore(&mut self, keys: &[&str]) {
        self.keys.retain(|key, _| !keys.contains(&key.as_str()));
    }

    pub fn section(&mut self, key: &str) -> Self {
        let keys = self.take_as(key, "a mapping of keys to values", |value| match value {
            Value::Object(keys) => Some(keys),
            _ => None,
        });
        Self::of(self.subject(key), keys.unwrap_or_default())
    }

    pub fn into_entries(self) -> Vec<(String, Value)> {
        self.keys.into_iter().collect()
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        let text = self.take_as(key, "a single value", |value| value.as_str().map(str::to_owned));
        text.filter(|text| !text.trim().is_empty())
    }

    pub fn flag(&mut self, key: &str) -> bool {
        self.take_as(key, "true or false", |value| yaml::flag(&value)).unwrap_or_default()
    }

    pub fn list(&mut self, key: &str) -> Vec<String> {
        let items = |value: Value| Some(value.as_array()?.iter().map(fields::show).collect());
        self.take_as(key, "a list", items).unwrap_or_default()
    }

    /// Takes the `environment` key. A name with no value passes on the variable from
    /// process-compose's own environment.
    pub fn environment(&mut self) -> Vec<(String, Option<String>)> {
        const KEY: &str = "environment";
        if self.keys.get(KEY).is_some_and(Value::is_object) {
            return self.pairs(KEY).into_iter().map(|(name, value)| (name, Some(value))).collect();
        }
        let split = |item: String| match item.split_once('=') {
            Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
            None => (item, None),
        };
        self.list(KEY).into_iter().map(split).collect()
    }

    pub fn pairs(&mut self, key: &str) -> BTreeMap<String, String> {
        let show =
            |value: Value| if value.is_null() { String::new() } else { fields::show(&value) };
        self.section(key).keys.into_iter().map(|(name, value)| (name, show(value))).collect()
    }

    /// Adds a note for each key that was not converted. Skips null and false values, which request
    /// nothing, and `x-` keys, which only hold anchors.
    pub fn note_unconverted(self, converted: &mut Conversion) {
        for (key, shape) in &self.wrong_types {
            converted.note(self.subject(key), format!("left out, because it must be {shape}"));
        }
        for (key, value) in &self.keys {
            if !key.starts_with("x-") && !value.is_null() && yaml::flag(value) != Some(false) {
                converted.note(self.subject(key), left_out(key));
            }
        }
    }
}

fn left_out(key: &str) -> &'static str {
    match key {
        _ if key.starts_with("log_") => {
            "left out; trueup keeps the logs, and `trueup logs` shows them"
        }
        "backoff_seconds" | "max_restarts" => {
            "left out; trueup uses its own backoff, and never stops restarting"
        }
        "ready_log_line" => "left out; give the service a `port` or a `health` check",
        "is_elevated" => "left out; an agent that runs as root can start it as any `user`",
        "extends" => "the extended file is not read; copy what you need from it",
        _ => "left out; trueup has no equivalent",
    }
}
