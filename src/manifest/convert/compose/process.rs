//! One process of a `process-compose.yaml`, as a service or a task.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use serde_json::{Map, Value, json};

use super::{
    Project, SoFar, condition,
    section::Section,
    words::{Words, has_template},
};
use crate::{
    manifest::convert::{Conversion, dollars},
    model::{Fields, fields, template},
    providers::{service, task},
};

/// The signals that trueup can stop with, by their numbers on Linux.
const SIGNALS: [(u64, &str); 7] =
    [(1, "HUP"), (2, "INT"), (3, "QUIT"), (9, "KILL"), (10, "USR1"), (12, "USR2"), (15, "TERM")];
/// In seconds. For so long trueup waits for a first passing check in any case.
const GRACE: u64 = 60;

pub struct Process<'a> {
    name: &'a str,
    words: Words<'a>,
    given: Section,
    spec: Fields,
    env: Map<String, Value>,
    /// Of variables, in place of `.env`.
    has_own_file: bool,
    /// The variables that only a shell can compute, as the start of each command.
    exports: String,
    converted: &'a mut Conversion,
}

impl<'a> Process<'a> {
    pub(super) fn convert(
        project: &'a Project,
        name: &'a str,
        mut given: Section,
        so_far: &mut SoFar,
        converted: &'a mut Conversion,
    ) -> Result<(), String> {
        let address = project.addresses[name].clone();
        let vars = project.vars.clone().into_iter().chain(given.vars()?).collect();
        let (words, spec) = (Words { project, vars }, project.around.spec());
        let mut process = Self {
            name,
            words,
            given,
            spec,
            env: Map::new(),
            has_own_file: false,
            exports: String::new(),
            converted,
        };
        process.environment()?;
        process.command()?;
        process.dependencies()?;
        if let Some(text) = process.given.text("description")? {
            process.set("annotation", text.replace("${{", "$ {{"));
        }
        if address.kind() == service::KIND {
            process.running(&mut so_far.restarted)?;
            process.stopping()?;
            process.health(&mut so_far.ports)?;
        } else {
            let mut availability = process.given.section("availability")?;
            availability.ignore(&["restart"]);
            availability.name_the_rest(process.converted);
            let message =
                "is a task: `apply` waits for its end, and runs it once for each change of it";
            process.converted.note(name, message);
        }
        if !process.env.is_empty() {
            process.spec.insert("env".to_owned(), process.env.into());
        }
        process.given.name_the_rest(process.converted);
        process.converted.tables.push((address, process.spec));
        Ok(())
    }

    fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.spec.insert(field.to_owned(), value.into());
    }

    fn note(&mut self, key: &str, message: impl Into<String>) {
        self.converted.note(self.given.subject(key), message);
    }

    fn field(&mut self, key: &str, text: &str) -> Option<String> {
        let filled = self.words.field(text);
        let filled = filled.map_err(|why| self.note(key, format!("left out, since {why}"))).ok()?;
        self.note_secrets(key, &filled);
        Some(filled)
    }

    fn note_secrets(&mut self, key: &str, filled: &str) {
        for reference in template::references(filled).unwrap_or_default() {
            let advice =
                "whose value trueup masks wherever it prints; write out one that is no secret";
            self.note(key, format!("uses {reference}, {advice}"));
        }
    }

    fn number(&mut self, subject: String, text: Option<String>) -> Option<u64> {
        let filled = self.words.setting(&text?);
        let number = filled.and_then(|it| it.parse().map_err(|_| "it is no whole number".into()));
        number.map_err(|why| self.converted.note(subject, format!("left out, since {why}"))).ok()
    }

    fn number_in(&mut self, section: &mut Section, key: &str) -> Result<Option<u64>, String> {
        Ok(self.number(section.subject(key), section.text(key)?))
    }

    fn environment(&mut self) -> Result<(), String> {
        let project = self.words.project;
        let has_shell = project.shell.is_none() && self.given.has("command");
        let is_shell_name = |name: &str| dollars::names(&format!("${name}")).eq([name]);
        let own = self.given.environment()?;
        for (name, value) in
            &project.environment.iter().cloned().chain(own).collect::<BTreeMap<_, _>>()
        {
            let key = format!("environment.{name}");
            if name == "INSTANCE" {
                self.note(&key, "left out; trueup sets it, to the instance's index");
            } else if let Some(quoted) =
                self.words.exported(value).filter(|_| has_shell && is_shell_name(name))
            {
                let _ = write!(self.exports, "export {name}={quoted}; ");
            } else if let Some(value) = self.field(&key, value) {
                self.env.insert(name.clone(), value.into());
            }
        }
        if let Some(path) =
            self.given.text("working_dir")?.and_then(|it| self.field("working_dir", &it))
        {
            self.set("dir", project.around.path(&path));
        }
        match self.given.text("env_file")? {
            Some(path) if path.contains('$') || has_template(&path) => {
                self.note("env_file", "left out, since it has to be a plain path");
            }
            Some(path) => {
                let path = project.around.path(&path);
                if self.spec.get("env_file").is_some_and(|dotenv| *dotenv != path) {
                    self.note(
                        "env_file",
                        "takes the place of .env, since a process has one such file",
                    );
                }
                self.has_own_file = path != project.around.path(".env");
                self.set("env_file", path);
            }
            None => {}
        }
        Ok(())
    }

    fn command(&mut self) -> Result<(), String> {
        let entrypoint = self.given.list("entrypoint")?;
        if let Some(command) = self.given.text("command")? {
            if !entrypoint.is_empty() {
                self.note("entrypoint", "left out in favour of `command`");
            }
            let command = self.script("command", &command);
            self.set("command", command);
            return Ok(());
        }
        if entrypoint.is_empty() {
            return Err(format!("{} has no `command`", self.name));
        }
        let mut words = Vec::new();
        for word in entrypoint {
            words.push(self.words.field(&word).unwrap_or_else(|why| {
                self.note("entrypoint", format!("a word stays as it is written, since {why}"));
                template::escaped(&word)
            }));
        }
        self.note_secrets("entrypoint", &words.join(" "));
        self.set("command", words);
        Ok(())
    }

    fn script(&mut self, key: &str, text: &str) -> Value {
        let (script, project) = (self.words.script(text), self.words.project);
        if has_template(&script) {
            self.note(key, "its `{{ }}` stays as it is written");
        }
        let mut quoted = text.split('\'').skip(1).step_by(2);
        if project.expands && quoted.any(|it| dollars::names(it).next().is_some()) {
            self.note(key, "the shell fills in its variables, and none inside single quotes");
        }
        if script.contains("PC_PROC_NAME") {
            self.env.insert("PC_PROC_NAME".to_owned(), self.name.into());
        }
        let in_dotenv = |name: &str| project.around.variable(name).is_some();
        for name in dollars::names(text).filter(|name| project.expands && in_dotenv(name)) {
            if self.env.contains_key(name) || self.has_own_file {
                self.note(key, format!("${name} is now the process's own, and not that of .env"));
            }
        }
        let is_set = |it: &str| self.has_own_file || self.env.contains_key(it) || in_dotenv(it);
        self.converted.note_unset(&self.given.subject(key), &script, is_set);
        self.words.command(&(self.exports.clone() + &script))
    }

    fn dependencies(&mut self) -> Result<(), String> {
        let mut all = Vec::new();
        for (other, how) in self.given.section("depends_on")?.into_entries() {
            let key = format!("depends_on.{other}");
            let address = self.words.project.addresses.get(&other);
            let address =
                address.ok_or(format!("{}: there is no such process", self.given.subject(&key)))?;
            match (condition(&how).as_str(), address.kind() == task::KIND) {
                ("process_completed_successfully", true) => {}
                (_, true) => self.note(&key, "waits until it has ended, and succeeded"),
                (
                    "process_completed" | "process_completed_successfully" | "process_log_ready",
                    _,
                ) => {
                    self.note(&key, "waits only until it is up");
                }
                _ => {}
            }
            all.push(address.as_str());
        }
        if !all.is_empty() {
            self.set("depends_on", all);
        }
        Ok(())
    }

    fn running(&mut self, restarted: &mut Vec<String>) -> Result<(), String> {
        let replicas = self.given.text("replicas")?;
        if let Some(count @ 2..) = self.number(self.given.subject("replicas"), replicas) {
            self.set("instances", count);
            self.note("replicas", "each has its index in INSTANCE, not in PC_REPLICA_NUM");
        }
        let mut is_stopped = self.given.flag("disabled")?;
        let unsuited = [
            ("is_daemon", self.given.flag("is_daemon")?, "make it stay in the foreground"),
            ("is_foreground", self.given.flag("is_foreground")?, "use `trueup run` for a terminal"),
            ("schedule", self.given.take("schedule").is_some(), "trueup runs nothing by the clock"),
        ];
        for (key, _, advice) in unsuited.into_iter().filter(|&(_, is_so, _)| is_so) {
            self.note(key, format!("left out, and the service is stopped; {advice}"));
            is_stopped = true;
        }
        if is_stopped {
            self.set("state", "stopped");
        }
        let mut availability = self.given.section("availability")?;
        if availability.text("restart")?.as_deref() != Some("always") && !is_stopped {
            restarted.push(self.name.to_owned());
        }
        availability.name_the_rest(self.converted);
        Ok(())
    }

    fn stopping(&mut self) -> Result<(), String> {
        let mut shutdown = self.given.section("shutdown")?;
        if let Some(number) = self.number_in(&mut shutdown, "signal")? {
            match SIGNALS.iter().find(|&&(known, _)| known == number) {
                Some(&(_, name)) => self.set("stop_signal", name),
                None => self.note("shutdown.signal", "left out; it gets TERM"),
            }
        }
        if let Some(seconds @ 1..) = self.number_in(&mut shutdown, "timeout_seconds")? {
            self.set("stop_timeout", format!("{seconds}s"));
        }
        shutdown.name_the_rest(self.converted);
        Ok(())
    }

    fn health(&mut self, ports: &mut BTreeSet<u64>) -> Result<(), String> {
        let key = "readiness_probe";
        let (mut key, mut probe) = (key, self.given.section(key)?);
        if probe.is_empty() {
            key = "liveness_probe";
            probe = self.given.section(key)?;
        } else if self.given.take("liveness_probe").is_some() {
            self.note("liveness_probe", "left out; the readiness probe also leads to a restart");
        }
        let (mut exec, mut http) = (probe.section("exec")?, probe.section("http_get")?);
        let mut health = if let Some(command) = exec.text("command")? {
            json!({ "command": self.script(&format!("{key}.exec.command"), &command) })
        } else if probe.is_empty() && http.is_empty() {
            return Ok(());
        } else if let Some(path) = self.http_path(&mut http, ports)? {
            json!({ "http": path })
        } else {
            let why = "left out; `health.http` takes plain HTTP on loopback, and a port that is \
                       one instance's own and its PORT";
            self.note(key, why);
            return Ok(());
        };
        for (key, field) in [("period_seconds", "interval"), ("timeout_seconds", "timeout")] {
            if let Some(seconds @ 1..) = self.number_in(&mut probe, key)? {
                health[field] = format!("{seconds}s").into();
            }
        }
        if let Some(count @ 1..) = self.number_in(&mut probe, "failure_threshold")? {
            health["failures"] = count.into();
        }
        if let Some(seconds @ 1..) = self.number_in(&mut probe, "initial_delay_seconds")? {
            health["grace"] = format!("{}s", seconds.saturating_add(GRACE)).into();
        }
        // process-compose does not heed it either.
        probe.ignore(&["success_threshold"]);
        self.set("health", health);
        for section in [probe, exec, http] {
            section.name_the_rest(self.converted);
        }
        Ok(())
    }

    /// The probe's port becomes the service's, where it can be.
    fn http_path(
        &mut self,
        http: &mut Section,
        ports: &mut BTreeSet<u64>,
    ) -> Result<Option<String>, String> {
        let is_local = |host: String| ["127.0.0.1", "localhost", "0.0.0.0"].contains(&&*host);
        let is_reached = http.text("host")?.is_none_or(is_local)
            && http.text("scheme")?.is_none_or(|scheme| scheme.eq_ignore_ascii_case("http"))
            && !self.spec.contains_key("instances");
        let path = self.words.field(&http.text("path")?.unwrap_or_default());
        let (Some(port), Ok(path)) = (self.number_in(http, "port")?, path) else { return Ok(None) };
        // `port` sets PORT, which must not take the place of another value.
        let from_file = self.words.project.around.variable("PORT").map(str::to_owned);
        let stated = self.env.get("PORT").map(fields::show);
        let stated = stated.filter(|it| it != "${{ secret.PORT }}").or(from_file);
        if !is_reached || stated.is_some_and(|it| it != port.to_string()) || !ports.insert(port) {
            return Ok(None);
        }
        self.env.remove("PORT");
        self.set("port", port);
        Ok(Some(format!("/{}", path.trim_start_matches('/'))))
    }
}
