//! Converts a process's working directory and environment. In rising precedence, variables come
//! from `.env`, the file's `environment`, the process's `env_file` and the process's `environment`.

use std::{collections::BTreeMap, env, fmt::Write, path::Path};

use super::{process::Process, words::has_template};
use crate::{
    manifest::convert::dollars,
    model::template,
    os::{launch::INHERITED, process::is_shell},
    secrets::likely,
};

impl Process<'_> {
    pub(super) fn environment(&mut self) {
        let project = self.words.project;
        let dir = self.given.text("working_dir").and_then(|it| self.field("working_dir", &it));
        if let Some(dir) = &dir {
            self.set("dir", project.context.path(dir));
        }
        self.working_dir = dir.unwrap_or_default();
        self.env_files();
        let shared =
            project.environment.iter().filter(|(name, _)| !self.own_file.contains_key(name));
        let own = self.given.environment();
        self.has_own_port =
            self.own_file.contains_key("PORT") || own.iter().any(|it| it.0 == "PORT");
        let (mut stated, mut bare) = (BTreeMap::new(), Vec::new());
        for (name, value) in shared.cloned().chain(own) {
            match value {
                Some(value) => drop(stated.insert(name, value)),
                None => bare.push(name),
            }
        }
        let from_files = self.own_file.get("PORT").map(String::as_str).or(self.dotenv("PORT"));
        self.port = match stated.get("PORT") {
            Some(port) => Some(self.words.setting(port).unwrap_or_default()),
            None => from_files.map(str::to_owned),
        };
        for name in bare.iter().filter(|name| !stated.contains_key(*name)) {
            self.pass_through(name);
        }
        for (name, value) in &stated {
            self.variable(name, value);
        }
    }

    pub(super) fn dotenv(&self, name: &str) -> Option<&str> {
        self.words.project.context.variable(name).filter(|_| self.reads_dotenv)
    }

    fn env_files(&mut self) {
        let context = self.words.project.context;
        self.reads_dotenv = !self.given.flag("is_dotenv_disabled");
        let mut files = if self.reads_dotenv { context.env_files.clone() } else { Vec::new() };
        let own = self.given.text("env_file").map(|path| self.words.setting(&path));
        match own {
            Some(Ok(path)) if !has_template(&path) && !self.working_dir.contains('$') => {
                let path = context.path(&Path::new(&self.working_dir).join(path).to_string_lossy());
                match context.read_variables(std::slice::from_ref(&path)) {
                    Ok(variables) => self.own_file = variables,
                    Err(why) => {
                        self.note("env_file", format!("`plan` will fail on this file: {why}"));
                    }
                }
                files.retain(|file| *file != path);
                files.push(path);
            }
            Some(_) => self.note("env_file", "left out, because its path cannot be expanded"),
            None => {}
        }
        self.spec.remove("env_file");
        self.spec.extend(super::super::env_file_field(&files));
    }

    fn variable(&mut self, name: &str, value: &str) {
        let project = self.words.project;
        let is_from_dotenv = project.expands
            && [format!("${name}"), format!("${{{name}}}")].iter().any(|it| it == value)
            && self.dotenv(name).is_some()
            && !self.own_file.contains_key(name);
        if is_from_dotenv {
            return;
        }
        let has_shell = project.shell.as_ref().is_none_or(|[shell, _]| is_shell(shell.as_ref()))
            && self.given.has("command");
        let is_shell_name = dollars::names(&format!("${name}")).eq([name]);
        let key = format!("environment.{name}");
        if name == "INSTANCE" {
            self.note(&key, "left out; trueup sets it to the instance's index");
        } else if let Some(quoted) =
            self.words.exported(value).filter(|_| has_shell && is_shell_name)
        {
            let _ = write!(self.exports, "export {name}={quoted}; ");
        } else if let Some(value) = self.field(&key, value) {
            self.env.insert(name.to_owned(), value.into());
        }
    }

    /// Writes the variable's current value into the manifest, because an instance inherits few of
    /// the operator's variables.
    fn pass_through(&mut self, name: &str) {
        if INHERITED.contains(&name)
            || self.own_file.contains_key(name)
            || self.dotenv(name).is_some()
        {
            return;
        }
        let key = format!("environment.{name}");
        let is_secret =
            |value: &String| !likely::among(&[(name.into(), value.clone())].into()).is_empty();
        let (value, note) = match env::var(name) {
            Ok(value) if is_secret(&value) => {
                (format!("${{{{ secret.{name} }}}}"), "looks like a secret; add it to .env")
            }
            Ok(value) => (template::escaped(&value), "set to its current value in your shell"),
            Err(_) => {
                return self.note(
                    &key,
                    "is not set in your shell or in .env; set it in `env` if it is needed",
                );
            }
        };
        if name == "PORT" {
            self.port = Some(value.clone());
        }
        self.env.insert(name.to_owned(), value.into());
        self.note(&key, note);
    }
}
