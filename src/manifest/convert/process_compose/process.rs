//! Converts one process of a `process-compose.yaml` to a service or a task.

use serde_json::{Map, Value};

use super::{
    Collected, Project, condition,
    probed_ports::Listener,
    section::Section,
    words::{Expander, has_template},
};
use crate::{
    kinds::{service, task},
    manifest::convert::{Conversion, dollars},
    model::{Fields, template},
    secrets::dotenv::Variables,
};

/// The stop signals that trueup supports, with their Linux numbers.
const SIGNALS: [(u64, &str); 7] =
    [(1, "HUP"), (2, "INT"), (3, "QUIT"), (9, "KILL"), (10, "USR1"), (12, "USR2"), (15, "TERM")];
pub(super) struct Process<'a> {
    name: &'a str,
    pub words: Expander<'a>,
    pub given: Section,
    pub spec: Fields,
    pub env: Map<String, Value>,
    /// The working directory as written in the file.
    pub working_dir: String,
    pub reads_dotenv: bool,
    /// The variables from the process's own `env_file`.
    pub own_file: Variables,
    /// The value of the process's `PORT`. `has_own_port` says whether it is set for this process
    /// alone.
    pub port: Option<String>,
    pub has_own_port: bool,
    /// `export` statements that prefix each command, for variables that only a shell can compute.
    pub exports: String,
    pub converted: &'a mut Conversion,
}

impl<'a> Process<'a> {
    pub(super) fn convert(
        project: &'a Project,
        name: &'a str,
        mut given: Section,
        collected: &mut Collected,
        converted: &'a mut Conversion,
    ) {
        let address = project.addresses[name].clone();
        let mut process = Self {
            name,
            words: Expander { project, vars: given.pairs("vars") },
            given,
            spec: project.context.spec(),
            env: Map::new(),
            working_dir: String::new(),
            reads_dotenv: true,
            own_file: Variables::new(),
            port: None,
            has_own_port: false,
            exports: String::new(),
            converted,
        };
        process.environment();
        let has_shell = process.command();
        process.dependencies();
        if let Some(text) = process.given.text("description") {
            process.set("annotation", text.replace("${{", "$ {{"));
        }
        if address.kind() == service::KIND {
            process.running(&mut collected.restarted);
            process.stopping();
            process.health();
            let variable = process.port.take().map(|port| (port, process.has_own_port));
            collected.listeners.push(Listener {
                at: process.converted.tables.len(),
                variable,
                has_shell,
            });
        } else {
            let mut availability = process.given.section("availability");
            availability.ignore(&["restart"]);
            availability.note_unconverted(process.converted);
            let message = "converted to a task: `apply` waits for it to finish, and reruns it only when it changes";
            process.converted.note(name, message);
        }
        if !process.env.is_empty() {
            process.spec.insert("env".to_owned(), process.env.into());
        }
        process.given.note_unconverted(process.converted);
        process.converted.tables.push((address, process.spec));
    }

    pub fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.spec.insert(field.to_owned(), value.into());
    }

    pub fn note(&mut self, key: &str, message: impl Into<String>) {
        self.converted.note(self.given.subject(key), message);
    }

    pub fn field(&mut self, key: &str, text: &str) -> Option<String> {
        let filled = self.words.field(text);
        let filled =
            filled.map_err(|why| self.note(key, format!("left out, because {why}"))).ok()?;
        self.note_secrets(key, &filled);
        Some(filled)
    }

    fn note_secrets(&mut self, key: &str, filled: &str) {
        for reference in template::references(filled).unwrap_or_default() {
            let advice =
                "whose value trueup masks in all output; if it is not secret, write the value here";
            self.note(key, format!("uses {reference}, {advice}"));
        }
    }

    fn number(&mut self, subject: String, text: Option<String>) -> Option<u64> {
        let filled = self.words.setting(&text?);
        let number =
            filled.and_then(|it| it.parse().map_err(|_| "it is not a whole number".into()));
        number.map_err(|why| self.converted.note(subject, format!("left out, because {why}"))).ok()
    }

    pub fn number_in(&mut self, section: &mut Section, key: &str) -> Option<u64> {
        self.number(section.subject(key), section.text(key))
    }

    /// Converts the command. Returns whether a shell runs it.
    fn command(&mut self) -> bool {
        let entrypoint = self.given.list("entrypoint");
        if let Some(command) = self.given.text("command") {
            if !entrypoint.is_empty() {
                self.note("entrypoint", "left out in favour of `command`");
            }
            let command = self.script("command", &command);
            self.set("command", command);
            return true;
        }
        let mut words = Vec::new();
        for word in entrypoint {
            words.push(self.words.field(&word).unwrap_or_else(|why| {
                self.note("entrypoint", format!("an argument is left unexpanded, because {why}"));
                template::escaped(&word)
            }));
        }
        self.note_secrets("entrypoint", &words.join(" "));
        self.set("command", words);
        false
    }

    pub fn script(&mut self, key: &str, text: &str) -> Value {
        let (script, project) = (self.words.script(text), self.words.project);
        if has_template(&script) {
            self.note(key, "its `{{ }}` template is left unexpanded");
        }
        let mut quoted = text.split('\'').skip(1).step_by(2);
        if project.expands && quoted.any(|it| dollars::names(it).next().is_some()) {
            self.note(
                key,
                "the shell now expands its variables, and skips those inside single quotes",
            );
        }
        if script.contains("PC_PROC_NAME") {
            self.env.insert("PC_PROC_NAME".to_owned(), self.name.into());
        }
        let in_dotenv = |name: &str| project.context.variable(name).is_some();
        for name in dollars::names(text).filter(|name| project.expands && in_dotenv(name)) {
            if self.env.contains_key(name) || self.own_file.contains_key(name) {
                self.note(
                    key,
                    format!("${name} now has the process's own value, not the one in .env"),
                );
            }
        }
        let is_set = |it: &str| {
            self.own_file.contains_key(it)
                || self.env.contains_key(it)
                || (self.reads_dotenv && in_dotenv(it))
                || self.exports.contains(&format!("export {it}="))
        };
        self.converted.note_unset(&self.given.subject(key), &script, is_set);
        self.words.command(&(self.exports.clone() + &script))
    }

    fn dependencies(&mut self) {
        let mut all = Vec::new();
        for (other, how) in self.given.section("depends_on").into_entries() {
            let key = format!("depends_on.{other}");
            let Some(address) = self.words.project.addresses.get(&other) else {
                self.note(&key, "left out, because there is no such process");
                continue;
            };
            match (condition(&how).as_str(), address.kind() == task::KIND) {
                ("process_completed_successfully", true) => {}
                (_, true) => self.note(&key, "waits until the task has completed successfully"),
                (
                    "process_completed" | "process_completed_successfully" | "process_log_ready",
                    _,
                ) => {
                    self.note(&key, "waits only until the service is up");
                }
                _ => {}
            }
            all.push(address.as_str());
        }
        if !all.is_empty() {
            self.set("depends_on", all);
        }
    }

    fn running(&mut self, restarted: &mut Vec<String>) {
        let replicas = self.given.text("replicas");
        if let Some(count @ 2..) = self.number(self.given.subject("replicas"), replicas) {
            self.set("instances", count);
            self.note(
                "replicas",
                "each instance gets its index in INSTANCE, not in PC_REPLICA_NUM",
            );
        }
        let mut is_stopped = self.given.flag("disabled");
        let unsuited = [
            ("is_daemon", self.given.flag("is_daemon"), "make it stay in the foreground"),
            ("is_foreground", self.given.flag("is_foreground"), "use `trueup run` for a terminal"),
            ("schedule", self.given.take("schedule").is_some(), "trueup does not run schedules"),
        ];
        for (key, _, advice) in unsuited.into_iter().filter(|&(_, is_so, _)| is_so) {
            self.note(key, format!("left out, and the service is stopped; {advice}"));
            is_stopped = true;
        }
        if is_stopped {
            self.set("state", "stopped");
        }
        let mut availability = self.given.section("availability");
        if availability.text("restart").as_deref() != Some("always") && !is_stopped {
            restarted.push(self.name.to_owned());
        }
        availability.note_unconverted(self.converted);
    }

    fn stopping(&mut self) {
        let mut shutdown = self.given.section("shutdown");
        if let Some(number) = self.number_in(&mut shutdown, "signal") {
            match SIGNALS.iter().find(|&&(known, _)| known == number) {
                Some(&(_, name)) => self.set("stop_signal", name),
                None => self.note("shutdown.signal", "left out; the process is stopped with TERM"),
            }
        }
        if let Some(seconds @ 1..) = self.number_in(&mut shutdown, "timeout_seconds") {
            self.set("stop_timeout", format!("{seconds}s"));
        }
        shutdown.note_unconverted(self.converted);
    }
}
