//! The workload that a cluster runs, with its secrets separated from what is visible in the job or
//! Deployment.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::Deserialize;

use super::Assignment;
use crate::{
    model::{Span, fields, secret_ref},
    os::Folder,
    runtime::{
        command::CommandLine,
        process::{EnvFile, EnvPaths, STOP_TIMEOUT},
        spec::{self, Health, Port, Rollout},
    },
    secrets::{Vault, dotenv::Variables, expansion},
};

/// Fields that are visible in the job or Deployment, and so cannot contain a secret.
pub const VISIBLE_FIELDS: [&[&str]; 5] =
    [&["image"], &["dir"], &["user"], &["health", "http"], &["health", "headers"]];
/// The variable that carries `health.command` if that contains a secret.
const CHECK: &str = "TRUEUP_CHECK";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Workload {
    pub image: Option<String>,
    command: Option<CommandLine>,
    pub dir: Option<String>,
    pub user: Option<String>,
    env: Variables,
    env_file: Option<EnvPaths>,
    env_file_digest: Option<String>,
    pub port: Option<Port>,
    pub health: Health,
    pub rollout: Rollout,
    pub stop_signal: Option<String>,
    stop_timeout: Option<Span>,
    /// The variables from `env_file`, which are all treated as secret.
    #[serde(skip)]
    from_file: Variables,
    #[serde(skip)]
    secret_names: BTreeSet<String>,
}

pub struct Environment {
    pub plain: Variables,
    pub secret: Variables,
}

fn has_secret(text: &str) -> bool {
    secret_ref::split(text).len() > 1
}

fn argument(at: usize) -> String {
    format!("TRUEUP_ARG_{at}")
}

impl Workload {
    /// Builds the workload with its secret values and the variables from its `env_file`.
    pub fn reveal(assignment: &Assignment, folder: &Folder, vault: &Vault) -> Result<Self, String> {
        let stored = assignment.workload.clone().unwrap_or_default();
        let would_show = |path: &&[&str]| {
            fields::get(&stored, path).is_some_and(|it| !secret_ref::within(it).is_empty())
        };
        if let Some(field) = VISIBLE_FIELDS.into_iter().find(would_show) {
            return Err(format!(
                "`{}` contains a secret, which would be visible in the cluster",
                field.join(".")
            ));
        }
        let sealed: Self = fields::parse(&stored)?;
        let mut workload: Self =
            fields::parse(&vault.reveal(&stored, |field| Some(spec::syntax(field)))?)?;
        let secret = sealed.env.into_iter().filter(|(_, value)| has_secret(value));
        workload.secret_names.extend(secret.map(|(name, _)| name));
        let [sealed_words, words] = [&sealed.command, &workload.command]
            .map(|command| command.as_ref().map(CommandLine::argv).unwrap_or_default());
        for (at, (sealed, word)) in sealed_words.iter().zip(words).enumerate() {
            if has_secret(sealed) {
                workload.hide(argument(at), word);
            }
        }
        if sealed.health.command.is_some_and(|it| it.argv().iter().any(|word| has_secret(word))) {
            let hidden = CommandLine::Shell(format!("eval \"${CHECK}\""));
            let check = workload.health.command.replace(hidden);
            workload.hide(
                CHECK.to_owned(),
                shell_words::join(check.iter().flat_map(CommandLine::argv)),
            );
        }
        if let Some(path) = workload.env_file.clone() {
            let file = EnvFile { path, digest: workload.env_file_digest.clone() };
            workload.from_file = file.content(folder)?.variables;
        }
        Ok(workload)
    }

    fn hide(&mut self, name: String, value: String) {
        self.secret_names.insert(name.clone());
        self.env.insert(name, value);
    }

    /// Returns the command's arguments, each escaped with `literal`. An argument that contains a
    /// secret becomes a `reference` to a variable.
    pub fn argv(
        &self,
        literal: impl Fn(&str) -> String,
        reference: impl Fn(&str) -> String,
    ) -> Option<Vec<String>> {
        let word = |(at, word): (usize, &String)| {
            self.secret_names.get(&argument(at)).map_or_else(|| literal(word), |it| reference(it))
        };
        Some(self.command.as_ref()?.argv().iter().enumerate().map(word).collect())
    }

    /// Builds the environment. `fixed` overrides the service's variables, which override
    /// `defaults`.
    pub fn environment(&self, fixed: Variables, defaults: Variables) -> Environment {
        let (mut secret, mut plain): (BTreeMap<_, _>, BTreeMap<_, _>) =
            (self.env.clone().into_iter())
                .filter(|(name, _)| !fixed.contains_key(name))
                .partition(|(name, _)| self.secret_names.contains(name));
        plain.extend(fixed);
        let mut from_file = self.from_file.clone();
        from_file.retain(|name, _| !plain.contains_key(name) && !secret.contains_key(name));
        let stated = plain.clone().into_iter().chain(secret.clone()).collect();
        expansion::complete(&mut from_file, &stated, |name| {
            defaults
                .get(name)
                .cloned()
                .or_else(|| name.starts_with("NOMAD_").then(|| format!("${{{name}}}")))
        });
        secret.extend(from_file);
        for (name, value) in defaults.into_iter().filter(|(name, _)| !secret.contains_key(name)) {
            plain.entry(name).or_insert(value);
        }
        Environment { plain, secret }
    }

    pub fn stop_timeout(&self) -> Duration {
        self.stop_timeout.map_or(STOP_TIMEOUT, |span| span.0)
    }

    /// Returns how long a new instance may take to become healthy.
    pub fn start_timeout(&self) -> Duration {
        self.rollout.timeout.0.max(self.health.grace.map_or(Duration::ZERO, |grace| grace.0))
    }

    /// Returns the start timeout plus the minimum healthy time.
    pub fn deadline(&self) -> Duration {
        self.start_timeout() + self.rollout.min_healthy.map_or(Duration::ZERO, |span| span.0)
    }

    /// Returns whether a TCP check of the port applies.
    pub fn checks_port(&self) -> bool {
        self.port.is_some() && self.health.tcp != Some(false)
    }

    /// Returns whether the service defines a health check explicitly.
    pub fn defines_check(&self) -> bool {
        let Health { http, tcp, command, port, .. } = &self.health;
        http.is_some() || tcp.is_some() || command.is_some() || port.is_some()
    }
}
