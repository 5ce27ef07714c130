//! A Deployment's JSON: what is read from it, and the fields of it that a service sets.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Selector;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::providers::{
    cluster::{Assignment, LINGER, Running, Workload, items},
    command::CommandLine,
    service::Port,
};

/// Annotations: of the Deployment, and of its pods, so that another version replaces them.
pub const OWNER: &str = "trueup/owner";
const VERSION: &str = "trueup/version";
const LABEL: &str = "trueup/service";

/// Each pod has an address of its own, so any port is free.
const AUTOMATIC_PORT: u16 = 8080;

pub fn count(deployment: &Value) -> u32 {
    deployment["spec"]["replicas"].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(1)
}

pub fn version(deployment: &Value) -> Option<String> {
    deployment["spec"]["template"]["metadata"]["annotations"][VERSION].as_str().map(str::to_owned)
}

pub fn selector(deployment: &Value) -> Result<String, String> {
    let written =
        LabelSelector::deserialize(&deployment["spec"]["selector"]).map_err(|it| it.to_string())?;
    Selector::try_from(written).map(|it| it.to_string()).map_err(|it| it.to_string())
}

fn containers(deployment: &Value) -> impl Iterator<Item = &Value> {
    items(&deployment["spec"]["template"]["spec"]["containers"])
}

/// The one of this name, or else the first.
pub fn container<'a>(deployment: &'a Value, name: &str) -> Option<&'a Value> {
    containers(deployment).find(|it| it["name"] == name).or_else(|| containers(deployment).next())
}

fn is_noticed(deployment: &Value) -> bool {
    deployment["status"]["observedGeneration"].as_u64()
        >= deployment["metadata"]["generation"].as_u64()
}

pub fn is_rolled_out(deployment: &Value) -> bool {
    let is_all =
        |field| deployment["status"][field].as_u64().unwrap_or(0) == u64::from(count(deployment));
    is_noticed(deployment)
        && ["replicas", "updatedReplicas", "availableReplicas"].into_iter().all(is_all)
}

pub fn failure(deployment: &Value) -> Option<String> {
    let is_bad = |it: &&Value| {
        it["reason"] == "ProgressDeadlineExceeded"
            || (it["type"] == "ReplicaFailure" && it["status"] == "True")
    };
    let bad = items(&deployment["status"]["conditions"]).find(is_bad);
    bad.filter(|_| is_noticed(deployment))?["message"].as_str().map(str::to_owned)
}

pub fn running(deployment: &Value) -> Running {
    Running {
        name: deployment["metadata"]["name"].as_str().unwrap_or_default().to_owned(),
        group: None,
        count: count(deployment),
        has_port: containers(deployment).any(|it| items(&it["ports"]).next().is_some()),
    }
}

/// Kubernetes would take `$(NAME)` for its own, and makes one of each two dollar signs.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn seconds(span: Duration) -> u64 {
    span.as_secs() + u64::from(span.subsec_nanos() > 0)
}

/// With a null for each field that the service sets and does not use.
fn own_container(name: &Value, workload: &Workload) -> Value {
    let port =
        workload.port.map(|port| if let Port::From(port) = port { port } else { AUTOMATIC_PORT });
    let mut env: Vec<_> =
        workload.env.iter().map(|(name, it)| (name.as_str(), literal(it))).collect();
    env.extend(port.map(|port| ("PORT", port.to_string())));
    let health = &workload.health;
    let how = match (&health.command, &health.http, port) {
        (Some(command), ..) => Some(("exec", json!({ "command": command.argv() }))),
        (_, Some(path), Some(port)) => Some(("httpGet", json!({ "path": path, "port": port }))),
        (.., port) => {
            port.filter(|_| workload.checks_port()).map(|it| ("tcpSocket", json!({ "port": it })))
        }
    };
    let probe = how.map(|(kind, how)| {
        json!({
            kind: how,
            "periodSeconds": seconds(health.interval.0),
            "timeoutSeconds": seconds(health.timeout.0),
            "failureThreshold": health.failures,
        })
    });
    let argv = workload.command.as_ref().map(CommandLine::argv);
    json!({
        "name": name,
        "image": workload.image,
        "command": argv.map(|argv| argv.iter().map(|word| literal(word)).collect::<Vec<_>>()),
        "workingDir": workload.dir,
        "env": env.iter().map(|(name, value)| json!({ "name": name, "value": value })).collect::<Vec<_>>(),
        "ports": Vec::from_iter(port.map(|port| json!({ "containerPort": port }))),
        "readinessProbe": probe,
        "lifecycle": port.map(|_| json!({ "preStop": { "sleep": { "seconds": LINGER.as_secs() } } })),
    })
}

fn own_fields(assignment: &Assignment, workload: &Workload, container: &Value) -> Value {
    let (batch, stop_first) = (workload.rollout.batch, workload.rollout.stop_first);
    let (surge, unavailable) = if stop_first { (0, batch) } else { (batch, 0) };
    let min_ready = workload.rollout.min_healthy.map_or(0, |span| seconds(span.0));
    json!({
        "metadata": { "annotations": { OWNER: assignment.owner.text() } },
        "spec": {
            "replicas": assignment.instances,
            "minReadySeconds": min_ready,
            "progressDeadlineSeconds": seconds(workload.deadline()).max(min_ready + 1),
            "strategy": {
                "type": "RollingUpdate",
                "rollingUpdate": { "maxSurge": surge, "maxUnavailable": unavailable },
            },
            "template": {
                "metadata": { "annotations": { VERSION: assignment.version() } },
                "spec": {
                    "terminationGracePeriodSeconds": seconds(workload.stop_timeout() + LINGER),
                    "containers": [container],
                },
            },
        },
    })
}

pub fn new(assignment: &Assignment, workload: &Workload) -> Value {
    let (name, labels) = (json!(assignment.name), json!({ LABEL: assignment.name }));
    let mut new = own_fields(assignment, workload, &own_container(&name, workload));
    new["metadata"]["name"] = name;
    new["metadata"]["labels"] = labels.clone();
    new["spec"]["selector"] = json!({ "matchLabels": labels });
    new["spec"]["template"]["metadata"]["labels"] = labels;
    new
}

/// A strategic merge patch, which holds only for the version that was read. Other containers,
/// resources and all else that a service does not set stay.
pub fn patch(old: &Value, assignment: &Assignment, workload: &Workload) -> Value {
    let name = container(old, &assignment.name).map_or(&Value::Null, |it| &it["name"]);
    let mut own = own_container(name, workload);
    for field in ["env", "ports", "readinessProbe"] {
        match &mut own[field] {
            Value::Array(list) if list.is_empty() => own[field] = Value::Null,
            Value::Array(list) => list.push(json!({ "$patch": "replace" })),
            Value::Object(object) => drop(object.insert("$patch".to_owned(), "replace".into())),
            _ => {}
        }
    }
    let mut patch = own_fields(assignment, workload, &own);
    patch["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
    patch
}
