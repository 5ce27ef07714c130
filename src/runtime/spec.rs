//! The parts of a service's spec that every runtime reads.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    command::CommandLine,
    container_spec::{Container, RESOLVED_IMAGE},
    limits::LimitFields,
    process::EnvPaths,
};
use crate::model::{Span, quoting::Syntax, rollout::Canary};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Port {
    Auto,
    /// Instance i gets this port plus i.
    #[serde(untagged)]
    From(u16),
}

/// The part of a spec that cannot change in a running process. Changing it rolls the instances.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprinted {
    /// `None` for a container that runs its image's command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<CommandLine>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dir: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env_file: Option<EnvPaths>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env_file_digest: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<Port>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub restart_on: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pre_start: Option<CommandLine>,
    #[serde(flatten)]
    pub limits: LimitFields,
    #[serde(flatten)]
    pub container: Container,
    /// The host's IP address, filled in by that host's agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    pub http: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    pub tcp: Option<bool>,
    pub command: Option<CommandLine>,
    pub interval: Span,
    pub timeout: Span,
    pub failures: u32,
    pub grace: Option<Span>,
    pub restart: Restart,
}

/// Whether an instance that stays unhealthy is restarted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Restart {
    Flag(bool),
    After(Span),
}

impl Restart {
    pub fn after(self) -> Option<Duration> {
        match self {
            Self::Flag(wanted) => wanted.then_some(Duration::from_secs(10)),
            Self::After(span) => Some(span.0),
        }
    }
}

impl Health {
    /// Returns whether both run the same check, ignoring intervals, timeouts and thresholds.
    pub fn is_same_check(&self, other: &Self) -> bool {
        (&self.http, self.tcp, &self.command) == (&other.http, other.tcp, &other.command)
            && (&self.headers, self.port) == (&other.headers, other.port)
    }
}

impl Default for Health {
    fn default() -> Self {
        Self {
            http: None,
            headers: BTreeMap::new(),
            port: None,
            tcp: None,
            command: None,
            interval: Span::seconds(2),
            timeout: Span::seconds(2),
            failures: 3,
            grace: None,
            restart: Restart::Flag(true),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rollout {
    pub batch: usize,
    pub timeout: Span,
    pub min_healthy: Option<Span>,
    pub stop_first: bool,
    // These are left out when unset, so that they do not change the hash of a stored attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub watch: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub promote: Option<Promote>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub revert: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Promote {
    Auto,
    Manual,
}

impl Rollout {
    pub fn canary(&self) -> Option<Canary> {
        Some(Canary {
            count: self.canary.filter(|&count| count > 0)?,
            share: self.share.unwrap_or(10),
            watch: self.watch.unwrap_or(Span::seconds(60)),
            is_manual: self.promote == Some(Promote::Manual),
        })
    }
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            batch: 1,
            timeout: Span::seconds(60),
            min_healthy: None,
            stop_first: false,
            canary: None,
            share: None,
            watch: None,
            promote: None,
            revert: false,
        }
    }
}

/// The extra input that holds the counter incremented by `restart`.
pub const RESTARTS: &str = "restarts";

/// The extra input that holds the counter incremented by `reload`.
pub const RELOADS: &str = "reloads";

/// The extra input that holds the digest of the `env_file` variables.
pub const ENV_FILE_DIGEST: &str = "env_file_digest";

/// The inputs that replace the instances when they change.
pub const LAUNCH_FIELDS: &[&str] = &[
    "command",
    "image",
    "dir",
    "user",
    "env",
    "env_file",
    ENV_FILE_DIGEST,
    "port",
    "restart_on",
    "pre_start",
    "memory",
    "cpu",
    "open_files",
    RESOLVED_IMAGE,
    "entrypoint",
    "container_port",
    "volumes",
    "publish",
    "aliases",
    "container",
    RESTARTS,
];

pub fn syntax(field: &str) -> Syntax {
    match field {
        "command" | "pre_start" | "health.command" | "autoscale.command" => Syntax::Shell,
        "health.http" => Syntax::Url,
        _ => Syntax::Plain,
    }
}
