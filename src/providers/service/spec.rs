//! Service fields and their validation.

use std::{collections::BTreeMap, net::IpAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Version;
use crate::{
    model::{
        Fields, Place, Span, fields,
        text::{steers, suggestion},
    },
    providers::{
        client,
        command::{CommandLine, ENV, ENV_FILE},
        kind::ON_ANY,
        process::{EnvPaths, SIGNALS},
        schema::{FILLED, Field, Problem, Shape, Takes, optional, whole_number},
    },
};

pub const MOST_INSTANCES: u32 = 10_000;

const SMALLEST_LOG: u64 = 64 << 10;

const COUNT: Shape = Shape::Count { least: 0, most: MOST_INSTANCES as u64 };

pub const FIELDS: &[Field] = &[
    optional("command", "Text for /bin/sh, or a list of words to run as they are.", Shape::Command),
    optional("instances", "How many run.", COUNT),
    optional("min_instances", "The lowest count that may be set.", COUNT),
    optional("max_instances", "The highest count that may be set.", COUNT),
    optional("state", "A stopped service keeps its count.", Shape::Choice(&["running", "stopped"])),
    optional(
        "port",
        "\"auto\", or a number: instance i gets that plus i, in PORT.",
        Shape::Custom(Takes::Port, port),
    ),
    optional("dir", "The working folder.", FILLED),
    optional("user", "\"name\" or \"name:group\".", FILLED),
    ENV,
    ENV_FILE,
    optional(
        "health",
        "When an instance may get traffic. By default, when its port accepts.",
        Shape::Table(&[
            optional(
                "http",
                "A path that has to answer.",
                Shape::Text(|path| {
                    if path.starts_with('/') {
                        Ok(())
                    } else {
                        Err(format!("must be a path that starts with /, not `{path}`"))
                    }
                }),
            ),
            optional(
                "headers",
                "Sent with `http`, as { Host = \"shop.example\" }.",
                client::HEADERS,
            ),
            optional(
                "port",
                "For `http` and `tcp`, a fixed port in place of the instance's own.",
                Shape::Count { least: 1, most: u16::MAX as u64 },
            ),
            optional("tcp", "Whether the port has to accept.", Shape::Flag),
            optional("command", "Healthy where this exits 0.", Shape::Command),
            optional("interval", "Between checks.", Shape::Duration),
            optional("timeout", "For one check.", Shape::Duration),
            optional(
                "failures",
                "How many in a row make it unhealthy.",
                Shape::Count { least: 1, most: 1000 },
            ),
            optional("grace", "For how long after a start failures do not count.", Shape::Delay),
            optional(
                "restart",
                "How long it may stay unhealthy, or false.",
                Shape::Custom(Takes::Scalar, restart),
            ),
        ]),
    ),
    optional(
        "restart_on",
        "Records whose change rolls the instances.",
        Shape::List(&Shape::Address(None)),
    ),
    optional(
        "stop_signal",
        "The signal that asks it to stop, as \"TERM\".",
        Shape::Custom(Takes::Text, signal),
    ),
    optional("stop_timeout", "From that signal to SIGKILL.", Shape::Delay),
    optional(
        "log_limit",
        "The size of each instance's log, as \"10MiB\".",
        Shape::Custom(Takes::Scalar, log_limit),
    ),
    optional(
        "rollout",
        "How a new version replaces the old.",
        Shape::Table(&[
            optional(
                "batch",
                "How many instances at a time.",
                Shape::Count { least: 1, most: MOST_INSTANCES as u64 },
            ),
            optional("timeout", "For a new instance to turn healthy.", Shape::Duration),
            optional("min_healthy", "For how long it has to stay healthy.", Shape::Delay),
            optional("stop_first", "Stop the old instance before the new one starts.", Shape::Flag),
        ]),
    ),
    ON_ANY,
    optional("image", "On a cluster, the container image.", FILLED),
    optional(
        "attach",
        "On a cluster, a job or Deployment of which trueup owns only the count.",
        Shape::Custom(Takes::Text, name),
    ),
    optional("group", "A task group of that job.", Shape::Custom(Takes::Text, name)),
];

fn name(value: &Value) -> Result<Value, String> {
    let is_plain =
        |name: &&str| !name.is_empty() && !name.contains(steers) && !name.contains("${{");
    let name = value.as_str().filter(is_plain).map(Value::from);
    name.ok_or_else(|| format!("must be a name as the cluster has it, not {value}"))
}

fn port(value: &Value) -> Result<Value, String> {
    match whole_number(value) {
        Some(port @ 1..=65535) => Ok(port.into()),
        None if value == "auto" => Ok(value.clone()),
        _ => Err(format!("must be \"auto\" or a number from 1 to 65535, not {value}")),
    }
}

fn restart(value: &Value) -> Result<Value, String> {
    let text = fields::show(value);
    let delay = || text.parse::<Span>().ok().map(|span| span.to_string().into());
    (text.parse().ok().map(Value::Bool).or_else(delay))
        .ok_or_else(|| format!("must be true, false or a duration like \"30s\", not {value}"))
}

fn log_limit(value: &Value) -> Result<Value, String> {
    match bytes(&fields::show(value)) {
        Some(SMALLEST_LOG..) => Ok(fields::show(value).into()),
        _ => Err(format!("must be a size like \"10MiB\", and at least 64KiB, not {value}")),
    }
}

pub fn bytes(size: &str) -> Option<u64> {
    size.parse::<ByteSize>().ok().map(|size| size.as_u64())
}

fn signal(value: &Value) -> Result<Value, String> {
    let given = fields::show(value).to_uppercase();
    let name = given.strip_prefix("SIG").unwrap_or(&given);
    if SIGNALS.contains(&name) {
        Ok(name.into())
    } else {
        Err(format!("{value} is not a signal that stops{}", suggestion(name, SIGNALS)))
    }
}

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
    pub command: CommandLine,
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
    pub fn asks_as(&self, other: &Self) -> bool {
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
}

impl Default for Rollout {
    fn default() -> Self {
        Self { batch: 1, timeout: Span::seconds(60), min_healthy: None, stop_first: false }
    }
}

/// Validates that what the service runs is possible on its hosts and clusters.
pub fn placing_rules(spec: &Fields) -> Vec<Problem> {
    let (places, has) = (Place::named_in(spec), |field| spec.contains_key(field));
    let in_cluster = places.iter().any(Place::is_cluster);
    let on_machine = !in_cluster || places.iter().any(Place::is_host);
    let for_cluster = "is for a service on a cluster, as with on = [\"cluster.NAME\"]";
    let mut problems = Problem::where_broken([
        (on_machine && !has("command"), "command", "is required"),
        (
            !on_machine && !["command", "image", "attach"].into_iter().any(has),
            "command",
            "is required, or else `image` or `attach`",
        ),
        (!in_cluster && has("image"), "image", for_cluster),
        (!in_cluster && has("attach"), "attach", for_cluster),
        (has("group") && !has("attach"), "group", "names a task group of the job in `attach`"),
    ]);
    let launch = ["command", "image", "dir", "user", "env", "env_file", "restart_on", "health"];
    let unused =
        launch.into_iter().filter(|&it| has("attach") && has(it) && (!on_machine || it == "image"));
    problems.extend(
        unused.map(|it| Problem::at(it, "has no use with `attach`, which owns only the count")),
    );
    problems
}

pub fn rules(version: &Version, count: u32, bounds: &RangeInclusive<u32>) -> Vec<Problem> {
    let Version { fixed, health, .. } = version;
    let (least, most) = (*bounds.start(), *bounds.end());
    let first_port = version.fixed_port(0).map_or(0, u32::from);
    let on_port = usize::from(health.http.is_some()) + usize::from(health.tcp == Some(true));
    Problem::where_broken([
        (least > most, "min_instances", &format!("is above max_instances, {most}")),
        (
            least <= most && count < least,
            "instances",
            &format!("{count} is below min_instances, {least}"),
        ),
        (
            least <= most && count > most,
            "instances",
            &format!("{count} is above max_instances, {most}"),
        ),
        (
            first_port + count > 65536,
            "port",
            &format!("{count} instances from {first_port} would pass port 65535"),
        ),
        (
            on_port + usize::from(health.command.is_some()) > 1,
            "health",
            "takes only one of http, tcp and command",
        ),
        (
            !health.headers.is_empty() && health.http.is_none(),
            "health",
            "has `headers`, which only `http` sends",
        ),
        (
            health.port.is_some()
                && (health.command.is_some() || (on_port == 0 && health.tcp.is_some())),
            "health",
            "has a `port`, which only `http` and `tcp` use",
        ),
        (
            on_port > 0 && fixed.port.is_none() && health.port.is_none(),
            "health",
            "checks a port, and the service has none; add `port = \"auto\"`",
        ),
        (fixed.env.contains_key("INSTANCE"), "env", "cannot set INSTANCE, which trueup sets"),
        (
            fixed.env.contains_key("PORT") && fixed.port.is_some(),
            "env",
            "cannot set PORT, which comes from `port`",
        ),
    ])
}
