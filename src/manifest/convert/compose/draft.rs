//! The record that one Compose service is becoming.

use serde_json::Value;

use super::{
    node::{Line, Node},
    notes::Notes,
    paths,
    project::{Member, Project},
    secrets::{Place, Secrets},
    text::{END_OF_WORD, Text},
};
use crate::{
    manifest::convert::Conversion,
    model::{Fields, fields, template},
};

/// What all the services add to.
pub struct Output<'a> {
    pub converted: Conversion,
    pub notes: Notes,
    pub secrets: Secrets<'a>,
}

pub struct Draft<'a, 'b> {
    pub project: &'a Project<'a>,
    pub member: &'a Member<'a>,
    pub node: &'a Node,
    pub spec: Fields,
    pub output: &'a mut Output<'b>,
}

impl Draft<'_, '_> {
    /// Sets a field by its dotted name. `at` is where a problem with it will be reported.
    pub fn set(&mut self, field: &str, value: impl Into<Value>, at: &Line) {
        let path: Vec<_> = field.splitn(3, '.').collect();
        fields::set(&mut self.spec, &path, Some(value.into()));
        self.locate(field, at);
    }

    /// Sets a field to text that is to be taken literally.
    pub fn set_text(&mut self, field: &str, text: &str, at: &Line) {
        self.set(field, template::escaped(text), at);
    }

    /// Adds literal text to a list, unless it is there already.
    pub fn push(&mut self, field: &str, text: &str, at: &Line) -> Result<(), String> {
        let path: Vec<_> = field.split('.').collect();
        let list = fields::get(&self.spec, &path).and_then(Value::as_array);
        let (mut list, item) = (list.cloned().unwrap_or_default(), template::escaped(text).into());
        self.project.interpolator.budget.spend(list.len() * 8, at)?;
        if !list.contains(&item) {
            self.locate(&format!("{field}.{}", list.len()), at);
            list.push(item);
            self.set(field, list, at);
        }
        Ok(())
    }

    /// Keeps `apply` from starting the service or running the task.
    pub fn hold_back(&mut self, at: &Line) {
        if self.member.is_task() {
            self.set("schedule", "manual", at);
        } else {
            self.set("state", "stopped", at);
        }
    }

    pub fn locate(&mut self, field: &str, at: &Line) {
        let subject = format!("{}.{field}", self.member.address);
        self.output.converted.lines.insert(subject, at.to_string());
    }

    pub fn note(&mut self, at: &Line, key: &str, message: impl Into<String>) {
        self.output.notes.add(at, self.member.name, key, message);
    }

    pub fn note_untaken(&mut self, node: &Node, path: &str) {
        self.output.notes.add_untaken(node, self.member.name, path);
    }

    pub fn path(&self, path: &str, at: &Line) -> String {
        paths::for_manifest(self.project.root(), path, at)
    }

    /// Returns the template for a variable's value or a command, with secrets for its passwords.
    pub fn template(
        &mut self,
        text: &Text,
        variable: Option<&str>,
        at: &Line,
    ) -> Result<String, String> {
        self.output.secrets.template(text, Place { service: self.member.name, variable, at })
    }

    /// Returns the templates for the arguments in `words`.
    pub fn arguments(&mut self, words: &Text, at: &Line) -> Result<Vec<String>, String> {
        let joined = self.template(words, None, at)?;
        Ok(joined.split_terminator(END_OF_WORD).map(str::to_owned).collect())
    }

    /// Copies a mapping to a field that takes no secrets, leaving out any password.
    pub fn set_public(&mut self, field: &str, key: &str, mapping: &Node) -> Result<(), String> {
        let mut table = serde_json::Map::new();
        for (name, node) in mapping.entries()? {
            let text = if node.is_null() { &Text::default() } else { node.text()? };
            // In `traefik.http.routers.auth.rule`, only the end says what the value is.
            let last = name.rsplit('.').next().unwrap_or(name);
            if name.ends_with("auth.users") || self.output.secrets.is_in(last, text) {
                let why = "left out, because it seems to hold a password and takes no secrets";
                self.note(&node.at, &format!("{key}.{name}"), why);
            } else if !node.is_null() || key == "labels" {
                table.insert(name.to_owned(), template::escaped(&text.value).into());
            }
        }
        if !table.is_empty() {
            self.set(field, table, &mapping.at);
        }
        Ok(())
    }
}
