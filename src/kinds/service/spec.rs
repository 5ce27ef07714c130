//! Service fields and their validation.

use std::{ops::RangeInclusive, sync::LazyLock};

use serde_json::Value;

use super::{Version, autoscale};
use crate::{
    kinds::kind::{self, on_any},
    model::{
        Fields, Place, Span, fields,
        text::{is_terminal_control, suggestion},
    },
    runtime::{
        command::{env_field, env_file_field},
        container_spec::{is_container, schema as container},
        limits::{self, bytes},
        process::{RELOAD_SIGNALS, SIGNALS},
    },
    schema::{BaseType, Problem, Schema, Shape, headers, non_empty, optional, whole_number},
};

pub const MAX_INSTANCES: u32 = 10_000;

const SMALLEST_LOG: u64 = 64 << 10;

fn count_shape() -> Shape {
    Shape::Count { least: 0, most: MAX_INSTANCES.into() }
}

pub static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    let own = [
        optional(
            "command",
            "The command to run: text for /bin/sh, or a list of arguments to run directly.",
            Shape::Command,
        ),
        optional("instances", "The number of instances to run.", count_shape()),
        optional("min_instances", "The minimum allowed number of instances.", count_shape()),
        optional("max_instances", "The maximum allowed number of instances.", count_shape()),
        optional(
            "state",
            "Whether the service runs. A stopped service keeps its instance count.",
            Shape::choice(&["running", "stopped"]),
        ),
        optional(
            "port",
            "The port, passed in PORT: \"auto\", or a number n so that instance i gets n + i.",
            Shape::custom(BaseType::Port, port),
        ),
        optional("dir", "The working directory.", non_empty()),
        optional("user", "The user to run as: \"name\" or \"name:group\".", non_empty()),
        env_field(),
        env_file_field(),
        optional(
            "health",
            "The health check that an instance must pass to get traffic. By default, its port must accept connections.",
            Shape::table([
                optional(
                    "http",
                    "A path to check with an HTTP GET.",
                    Shape::text(|path| {
                        if path.starts_with('/') {
                            Ok(())
                        } else {
                            Err(format!("must be a path that starts with /, not `{path}`"))
                        }
                    }),
                ),
                optional(
                    "headers",
                    "Request headers for the `http` check, like { Host = \"shop.example\" }.",
                    headers::header_table(),
                ),
                optional(
                    "port",
                    "A fixed port for the `http` or `tcp` check, instead of the instance's own.",
                    Shape::Count { least: 1, most: u16::MAX.into() },
                ),
                optional("tcp", "Whether the port must accept TCP connections.", Shape::Flag),
                optional(
                    "command",
                    "A command that exits 0 if the instance is healthy.",
                    Shape::Command,
                ),
                optional("interval", "The time between checks.", Shape::Duration),
                optional("timeout", "The timeout for one check.", Shape::Duration),
                optional(
                    "failures",
                    "The number of consecutive failures after which an instance is unhealthy.",
                    Shape::Count { least: 1, most: 1000 },
                ),
                optional(
                    "grace",
                    "How long after a start failed checks are ignored.",
                    Shape::Delay,
                ),
                optional(
                    "restart",
                    "How long an instance may stay unhealthy before it is restarted, or false to never restart it.",
                    Shape::custom(BaseType::Scalar, restart),
                ),
            ]),
        ),
        optional(
            "restart_on",
            "Records that trigger a rolling restart when they change.",
            Shape::list(Shape::Address(None)),
        ),
        optional(
            "reload_on",
            "Records that make the instances get `reload_signal` when they change.",
            Shape::list(Shape::Address(None)),
        ),
        optional(
            "reload_signal",
            "The signal that makes an instance read its configuration again. The default is \"HUP\".",
            Shape::custom(BaseType::Text, |value| signal(value, "reload", RELOAD_SIGNALS)),
        ),
        optional(
            "pre_start",
            "A command that has to succeed before each start of an instance.",
            Shape::Command,
        ),
        optional(
            "stop_signal",
            "The signal that asks an instance to stop, like \"TERM\".",
            Shape::custom(BaseType::Text, |value| signal(value, "stop", SIGNALS)),
        ),
        optional(
            "stop_timeout",
            "How long to wait after the stop signal before sending SIGKILL.",
            Shape::Delay,
        ),
        optional(
            "log_limit",
            "The maximum size of each instance's log, like \"10MiB\".",
            Shape::custom(BaseType::Scalar, log_limit),
        ),
        optional(
            "rollout",
            "How a new version replaces the old one.",
            Shape::table([
                optional(
                    "batch",
                    "The number of instances to replace at a time.",
                    Shape::Count { least: 1, most: MAX_INSTANCES.into() },
                ),
                optional(
                    "timeout",
                    "How long a new instance may take to become healthy.",
                    Shape::Duration,
                ),
                optional(
                    "min_healthy",
                    "How long a new instance must stay healthy before the rollout continues.",
                    Shape::Delay,
                ),
                optional(
                    "stop_first",
                    "Stop the old instance before the new one starts.",
                    Shape::Flag,
                ),
                optional(
                    "canary",
                    "The number of instances of a new version to try beside the old ones first.",
                    count_shape(),
                ),
                optional(
                    "share",
                    "The percentage of requests that the canaries get together.",
                    Shape::Count { least: 1, most: 99 },
                ),
                optional("watch", "How long the canaries are watched.", Shape::Duration),
                optional(
                    "promote",
                    "Whether the rollout continues by itself after the watch, or waits for `trueup promote`.",
                    Shape::choice(&["auto", "manual"]),
                ),
                optional(
                    "revert",
                    "Return every instance to the last good version if the rollout fails.",
                    Shape::Flag,
                ),
            ]),
        ),
        autoscale::field(),
        on_any(),
        optional(
            "attach",
            "Clusters only: an existing job or Deployment. trueup manages only its instance count.",
            Shape::custom(BaseType::Text, name),
        ),
        optional(
            "group",
            "The task group of the attached Nomad job.",
            Shape::custom(BaseType::Text, name),
        ),
    ];
    let container = container::fields().into_iter().chain(container::service_fields());
    kind::schema(own.into_iter().chain(limits::schema_fields()).chain(container))
});

fn name(value: &Value) -> Result<Value, String> {
    let is_plain = |name: &&str| {
        !name.is_empty() && !name.contains(is_terminal_control) && !name.contains("${{")
    };
    let name = value.as_str().filter(is_plain).map(Value::from);
    name.ok_or_else(|| format!("must be the literal name used in the cluster, not {value}"))
}

pub fn port(value: &Value) -> Result<Value, String> {
    match whole_number(value) {
        Some(port @ 1..=65535) => Ok(port.into()),
        None if value == "auto" => Ok(value.clone()),
        _ => Err(format!("must be \"auto\" or a number from 1 to 65535, not {value}")),
    }
}

pub fn restart(value: &Value) -> Result<Value, String> {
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

fn signal(value: &Value, purpose: &str, valid: &[&str]) -> Result<Value, String> {
    let given = fields::show(value).to_uppercase();
    let name = given.strip_prefix("SIG").unwrap_or(&given);
    if valid.contains(&name) {
        Ok(name.into())
    } else {
        Err(format!("{value} is not a supported {purpose} signal{}", suggestion(name, valid)))
    }
}

/// Validates that what the service runs is possible on its hosts and clusters.
pub fn placement_rules(spec: &Fields) -> Vec<Problem> {
    let (places, has) = (Place::named_in(spec), |field| spec.contains_key(field));
    let in_cluster = places.iter().any(Place::is_cluster);
    let on_machine = !in_cluster || places.iter().any(Place::is_host);
    let for_cluster = "requires a cluster, like on = [\"cluster.NAME\"]";
    let mut problems = Problem::from_rules([
        (on_machine && !has("command") && !is_container(spec), "command", "is required"),
        (
            !on_machine && !["command", "image", "attach"].into_iter().any(has),
            "command",
            "is required unless `image` or `attach` is set",
        ),
        (!in_cluster && has("attach"), "attach", for_cluster),
        (
            has("group") && !has("attach"),
            "group",
            "requires `attach`, because it names a task group of that job",
        ),
        (
            in_cluster && (super::has_canary(spec) || spec["rollout"]["revert"] == true),
            "rollout",
            "cannot have `canary` or `revert` in a cluster, which does its own rollouts",
        ),
    ]);
    problems.extend(container::rules(spec));
    let launch = ["command", "image", "dir", "user", "env", "env_file", "restart_on", "health"];
    let unused =
        launch.into_iter().filter(|&it| has("attach") && has(it) && (!on_machine || it == "image"));
    problems.extend(unused.map(|it| {
        Problem::at(it, "is not allowed with `attach`, which manages only the instance count")
    }));
    let for_processes =
        limits::FIELDS.into_iter().chain(["pre_start", "reload_on", "reload_signal"]);
    problems.extend(for_processes.filter(|&it| in_cluster && has(it)).map(|it| {
        Problem::at(it, "is not supported on a cluster; set it there, or drop it with `unset`")
    }));
    problems
}

/// `reach` is the highest count that the service may get without an operator.
pub fn rules(
    (version, is_container): (&Version, bool),
    (count, reach): (u32, u32),
    bounds: &RangeInclusive<u32>,
) -> Vec<Problem> {
    let Version { fixed, health, rollout, .. } = version;
    let (least, most) = (*bounds.start(), *bounds.end());
    let first_port = version.fixed_port(0).map_or(0, u32::from);
    let on_port = usize::from(health.http.is_some()) + usize::from(health.tcp == Some(true));
    let canary_conflict = version.canary_conflict();
    Problem::from_rules([
        (
            !fixed.container.publish.is_empty() && reach > 1,
            "publish",
            "allows only one instance, because two cannot have the same port; use `port` and a route",
        ),
        (canary_conflict.is_some(), "rollout", canary_conflict.as_deref().unwrap_or_default()),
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
            first_port + reach > 65536,
            "port",
            &format!("{reach} instances from {first_port} would exceed port 65535"),
        ),
        (
            on_port + usize::from(health.command.is_some()) > 1,
            "health",
            "takes only one of http, tcp and command",
        ),
        (
            !health.headers.is_empty() && health.http.is_none(),
            "health",
            "has `headers`, which requires `http`",
        ),
        (
            health.port.is_some()
                && (health.command.is_some() || (on_port == 0 && health.tcp.is_some())),
            "health",
            "has a `port`, which only `http` and `tcp` use",
        ),
        (
            on_port > 0 && !version.has_port() && health.port.is_none(),
            "health",
            "checks a port, but the service has none; add `port = \"auto\"`",
        ),
        (
            rollout.canary.is_none()
                && (rollout.share.is_some()
                    || rollout.watch.is_some()
                    || rollout.promote.is_some()),
            "rollout",
            "has `share`, `watch` or `promote`, which require `canary`",
        ),
        (
            rollout.canary().is_some() && first_port > 0,
            "rollout",
            "has a `canary`, which runs beside the old instance and so cannot have its fixed port; use `port = \"auto\"`",
        ),
        (
            rollout.canary().is_some()
                && (rollout.stop_first
                    || !fixed.container.publish.is_empty()
                    || (health.port.is_some() && !is_container)),
            "rollout",
            "has a `canary`, which runs beside the old instance; remove `stop_first`, `health.port` and `publish`",
        ),
        (
            fixed.env.contains_key("INSTANCE") && !is_container,
            "env",
            "cannot set INSTANCE, which trueup sets",
        ),
        (
            fixed.env.contains_key("PORT") && fixed.port.is_some() && !is_container,
            "env",
            "cannot set PORT, which comes from `port`",
        ),
    ])
}
