//! Builds the Deployment fields that a service sets. A trueup default never replaces a value that
//! someone else has set.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    containers,
    deployment::{LABEL, OWNER, VERSION},
    ownership::{self, HANDLERS, Owners, in_container, path},
    secrets,
};
use crate::{
    runtime::{
        cluster::{Assignment, SHUTDOWN_DELAY, Workload, items},
        spec::Port,
    },
    secrets::dotenv::Variables,
};

/// Each pod has its own IP address, so a fixed port cannot conflict.
const AUTOMATIC_PORT: u16 = 8080;

pub struct Desired {
    /// Omits the replica count, because applying it would make trueup its owner.
    pub deployment: Value,
    pub secret: Variables,
    pub owners: Owners,
}

/// Escapes text for Kubernetes, which expands `$(NAME)` and turns `$$` into `$`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn seconds(span: Duration) -> u64 {
    span.as_secs() + u64::from(span.subsec_nanos() > 0)
}

/// Removes nulls, because a null in a server-side apply takes ownership of the field.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(all) => all.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

impl Desired {
    /// `old` is null if the Deployment does not exist yet.
    pub fn new(old: &Value, assignment: &Assignment, workload: &Workload) -> Result<Self, String> {
        let present = match containers::main(&old["spec"]["template"], assignment) {
            Some(choice) if !choice.is_clear => {
                return Err(format!(
                    "the Deployment {} has several containers; name the service's container in the pod annotation {}",
                    assignment.name,
                    containers::DEFAULT
                ));
            }
            choice => choice.map_or(&Value::Null, |choice| choice.best),
        };
        let name = present["name"].as_str().unwrap_or(&assignment.name);
        let port = workload.port.map(|port| match port {
            Port::From(port) => port,
            Port::Auto => containers::port(present).unwrap_or(AUTOMATIC_PORT),
        });
        let fixed = port.iter().map(|port| ("PORT".to_owned(), port.to_string())).collect();
        let variables = workload.environment(fixed, Variables::new());
        let plain = (variables.plain.iter())
            .map(|(name, value)| json!({ "name": name, "value": literal(value) }));
        let hidden = variables.secret.keys().map(|name| {
            let source = json!({ "name": secrets::name(assignment), "key": name });
            json!({ "name": name, "valueFrom": { "secretKeyRef": source } })
        });
        let mut env: Vec<_> = plain.chain(hidden).collect();
        // Keep the existing order: an apply reorders the list, and a `$(NAME)` reference must come
        // after that variable.
        env.sort_by_cached_key(|own| {
            items(&present["env"]).position(|it| it["name"] == own["name"]).unwrap_or(usize::MAX)
        });

        let mut owners = Owners::of(old, name);
        for variable in env.iter().filter_map(|it| it["name"].as_str()) {
            owners.take(&ownership::variable(name, variable));
        }
        let handlers = HANDLERS.map(|it| in_container(name, &format!("readinessProbe.{it}")));
        let probes =
            workload.defines_check() || !handlers.iter().any(|it| owners.is_owned_by_other(it));
        let probe = probe(workload, port).filter(|_| probes);
        handlers.iter().filter(|_| probe.is_some()).for_each(|it| owners.take(it));

        let sets = |stated: &[&[&str]], field: &str| {
            stated.iter().any(|it| assignment.states(it)) || !owners.is_owned_by_other(&path(field))
        };
        let grace = sets(&[&["stop_timeout"]], "spec.template.spec.terminationGracePeriodSeconds")
            .then(|| seconds(workload.stop_timeout() + SHUTDOWN_DELAY));
        let their_grace = old["spec"]["template"]["spec"]["terminationGracePeriodSeconds"].as_u64();
        let delays_shutdown = port.is_some()
            && !owners.is_owned_by_other(&in_container(name, "lifecycle.preStop"))
            && grace.or(their_grace) >= Some(SHUTDOWN_DELAY.as_secs());
        let container = json!({
            "name": name,
            "image": workload.image,
            "command": workload.argv(literal, |name| format!("$({name})")),
            "workingDir": workload.dir,
            "env": (!env.is_empty()).then_some(env),
            "ports": port.map(|port| json!([{ "containerPort": port, "protocol": "TCP" }])),
            "readinessProbe": probe,
            "lifecycle": delays_shutdown.then(|| json!({ "preStop": { "sleep": { "seconds": SHUTDOWN_DELAY.as_secs() } } })),
        });
        let min_ready = sets(&[&["rollout", "min_healthy"]], "spec.minReadySeconds")
            .then(|| workload.rollout.min_healthy.map_or(0, |span| seconds(span.0)));
        let least = min_ready.or(old["spec"]["minReadySeconds"].as_u64()).unwrap_or(0) + 1;
        let times: [&[&str]; 3] =
            [&["rollout", "timeout"], &["rollout", "min_healthy"], &["health", "grace"]];
        let deadline = sets(&times, "spec.progressDeadlineSeconds")
            .then(|| seconds(workload.deadline()).max(least));
        // A Deployment's creator also owns Kubernetes' default strategy, which stops a quarter of
        // the pods first. Treat that default as unset.
        let replaces = sets(&[&["rollout", "batch"], &["rollout", "stop_first"]], "spec.strategy")
            || old["spec"]["strategy"]["rollingUpdate"]
                == json!({ "maxSurge": "25%", "maxUnavailable": "25%" });
        if replaces {
            owners.take(&path("spec.strategy"));
        }
        let mut deployment = json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {
                "name": assignment.name,
                "annotations": { OWNER: assignment.owner.text() },
            },
            "spec": {
                "minReadySeconds": min_ready,
                "progressDeadlineSeconds": deadline,
                "strategy": replaces.then(|| strategy(workload)),
                "template": {
                    "metadata": { "annotations": { VERSION: assignment.version(), containers::OWN: name } },
                    "spec": { "terminationGracePeriodSeconds": grace, "containers": [container] },
                },
            },
        });
        drop_nulls(&mut deployment);
        Ok(Self { deployment, secret: variables.secret, owners })
    }

    /// Returns the Deployment with the additional fields that are needed to create it.
    pub fn whole(self, assignment: &Assignment) -> Value {
        let (mut new, labels) = (self.deployment, json!({ LABEL: assignment.name }));
        new["metadata"]["labels"] = labels.clone();
        new["spec"]["replicas"] = assignment.instances.into();
        new["spec"]["selector"] = json!({ "matchLabels": labels });
        new["spec"]["template"]["metadata"]["labels"] = labels;
        new
    }
}

fn strategy(workload: &Workload) -> Value {
    let batch = workload.rollout.batch;
    let (surge, unavailable) = if workload.rollout.stop_first { (0, batch) } else { (batch, 0) };
    json!({
        "type": "RollingUpdate",
        "rollingUpdate": { "maxSurge": surge, "maxUnavailable": unavailable },
    })
}

fn probe(workload: &Workload, port: Option<u16>) -> Option<Value> {
    let health = &workload.health;
    let (kind, how) = match (&health.command, &health.http, health.port.or(port)) {
        (Some(command), ..) => {
            let words: Vec<_> = command.argv().iter().map(|word| literal(word)).collect();
            ("exec", json!({ "command": words }))
        }
        (_, Some(path), Some(port)) => {
            let headers =
                health.headers.iter().map(|(name, it)| json!({ "name": name, "value": it }));
            let headers = Some(headers.collect::<Value>()).filter(|it| items(it).count() > 0);
            ("httpGet", json!({ "path": path, "port": port, "httpHeaders": headers }))
        }
        (.., Some(port)) if health.tcp != Some(false) => ("tcpSocket", json!({ "port": port })),
        _ => return None,
    };
    Some(json!({
        kind: how,
        "periodSeconds": seconds(health.interval.0),
        "timeoutSeconds": seconds(health.timeout.0),
        "failureThreshold": health.failures,
    }))
}
