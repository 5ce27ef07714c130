//! Collects what was left out or changed, by line.

use std::collections::BTreeMap;

use super::node::{Line, Node};
use crate::{manifest::convert::Note, model::text::and_listed};

/// The services that each note is about, by line, key and message. A line in an anchor gets one note
/// for all the services that use it.
#[derive(Default)]
pub struct Notes(BTreeMap<(Line, String, String), Vec<String>>);

impl Notes {
    /// Adds a note about `key`. `service` is empty for a key outside any service.
    pub fn add(&mut self, at: &Line, service: &str, key: &str, message: impl Into<String>) {
        let services = self.0.entry((at.clone(), key.to_owned(), message.into())).or_default();
        if !service.is_empty() && services.last().is_none_or(|last| last != service) {
            services.push(service.to_owned());
        }
    }

    /// Adds a note for each key of `node` that was not converted. `path` leads to `node`.
    pub fn add_untaken(&mut self, node: &Node, service: &str, path: &str) {
        for (key, value) in node.untaken() {
            let key = if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
            self.add(&value.at, service, &key, format!("left out; {}", advice(&key)));
        }
    }

    pub fn into_list(self) -> Vec<Note> {
        let notes = self.0.into_iter().map(|((at, key, message), services)| {
            let subject = match &services[..] {
                [] => format!("{at}: {key}"),
                [only] if key.is_empty() => format!("{at}: {only}"),
                [only] => format!("{at}: {only}.{key}"),
                several if key.is_empty() => format!("{at}: {}", and_listed(several)),
                several => format!("{at}: {key} of {}", and_listed(several)),
            };
            Note { subject, message }
        });
        notes.collect()
    }
}

fn advice(key: &str) -> &'static str {
    match key {
        "logging" => "trueup keeps the logs, and `trueup logs` shows them",
        "tty" | "stdin_open" => "the container runs without a terminal",
        "deploy.update_config" | "deploy.rollback_config" => "see the service's `rollout` field",
        "deploy.placement" => "`on` chooses a service's hosts",
        "deploy.restart_policy" => "trueup restarts a service after any exit, with its own backoff",
        "healthcheck.start_interval" => "trueup checks a starting instance often by itself",
        "develop" => "trueup does not watch files; `trueup apply` builds what has changed",
        "ports" | "healthcheck" | "stop_signal" | "stop_grace_period" => {
            "a task does not have this"
        }
        _ if key.starts_with("networks.") => "all containers share the stack's one network",
        _ => "trueup has no equivalent",
    }
}
