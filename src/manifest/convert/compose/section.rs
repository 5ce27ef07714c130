//! A YAML mapping, from which keys are taken until only the unknown ones are left.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::yaml;
use crate::{manifest::convert::Conversion, model::fields};

pub struct Section {
    /// Dotted, from the process's name on.
    path: String,
    keys: Map<String, Value>,
}

impl Section {
    pub fn of(path: String, value: Option<Value>) -> Result<Self, String> {
        match value {
            Some(Value::Object(keys)) => Ok(Self { path, keys }),
            None | Some(Value::Null) => Ok(Self { path, keys: Map::new() }),
            Some(_) if path.is_empty() => Err("it is no mapping of keys to values".to_owned()),
            Some(_) => Err(format!("{path} has to be a mapping of keys to values")),
        }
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

    pub fn ignore(&mut self, keys: &[&str]) {
        self.keys.retain(|key, _| !keys.contains(&key.as_str()));
    }

    pub fn section(&mut self, key: &str) -> Result<Self, String> {
        Self::of(self.subject(key), self.take(key))
    }

    pub fn into_entries(self) -> Vec<(String, Value)> {
        self.keys.into_iter().collect()
    }

    pub fn text(&mut self, key: &str) -> Result<Option<String>, String> {
        match self.take(key) {
            Some(Value::Array(_) | Value::Object(_)) => {
                Err(format!("{} has to be a single value", self.subject(key)))
            }
            value => Ok(value.as_ref().map(fields::show).filter(|text| !text.trim().is_empty())),
        }
    }

    pub fn flag(&mut self, key: &str) -> Result<bool, String> {
        let flag = self.take(key).as_ref().map_or(Some(false), yaml::flag);
        flag.ok_or_else(|| format!("{} has to be true or false", self.subject(key)))
    }

    pub fn list(&mut self, key: &str) -> Result<Vec<String>, String> {
        match self.take(key) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => Ok(items.iter().map(fields::show).collect()),
            Some(_) => Err(format!("{} has to be a list", self.subject(key))),
        }
    }

    pub fn environment(&mut self) -> Result<Vec<(String, String)>, String> {
        const KEY: &str = "environment";
        if self.keys.get(KEY).is_some_and(Value::is_object) {
            return Ok(self.pairs(KEY)?.collect());
        }
        let subject = self.subject(KEY);
        let split = |(at, item): (usize, String)| {
            let pair = item.split_once('=').map(|(name, value)| (name.into(), value.into()));
            pair.ok_or_else(|| format!("item {at} of {subject} has to be NAME=value"))
        };
        (1..).zip(self.list(KEY)?).map(split).collect()
    }

    pub fn vars(&mut self) -> Result<BTreeMap<String, String>, String> {
        Ok(self.pairs("vars")?.collect())
    }

    fn pairs(&mut self, key: &str) -> Result<impl Iterator<Item = (String, String)>, String> {
        let given = self.section(key)?.keys.into_iter();
        Ok(given.map(|(name, value)| {
            (name, if value.is_null() { String::new() } else { fields::show(&value) })
        }))
    }

    /// One that is switched off asks for nothing, and `x-` keys only hold anchors.
    pub fn name_the_rest(self, converted: &mut Conversion) {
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
            "left out; trueup backs off by itself, and never gives up"
        }
        "ready_log_line" => "left out; give the service a `port` or a `health` check",
        "is_elevated" => "left out; an agent that runs as root can start it as any `user`",
        "extends" => "that file is not read; copy what you need of it",
        _ => "left out; trueup has nothing like it here",
    }
}
