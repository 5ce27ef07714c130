//! Converts a Deployment's pods to instances.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::containers;
use crate::{
    model::{Member, ProcessState},
    runtime::{
        cluster::{Assignment, items},
        spec::Port,
    },
};

/// Returns the Deployment's pods as members, oldest first.
pub fn members(pods: &[Pod], assignment: &Assignment) -> Vec<Member> {
    let mut pods: Vec<_> = pods.iter().map(|pod| json!(pod)).collect();
    // Pods of another Deployment or of a job may have the same labels.
    let is_own = |owner: &Value| {
        let set = owner["name"].as_str().and_then(|name| name.rsplit_once('-'));
        owner["kind"] == "ReplicaSet" && set.is_some_and(|(name, _)| name == assignment.name)
    };
    pods.retain(|pod| {
        items(&pod["metadata"]["ownerReferences"]).any(is_own)
            && !["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase)
    });
    pods.sort_by_cached_key(|pod| {
        ["creationTimestamp", "name"].map(|field| pod["metadata"][field].to_string())
    });
    let member = |(rank, pod): (u32, &Value)| {
        let (state, reason) = state_and_reason(pod);
        let restarts = statuses(pod).filter_map(|it| it["restartCount"].as_u64()).sum::<u64>();
        Member {
            id: pod["metadata"]["name"].as_str().unwrap_or_default().to_owned(),
            rank,
            state,
            endpoint: endpoint(pod, assignment),
            restarts: restarts.try_into().unwrap_or(u32::MAX),
            reason,
        }
    };
    (0..).zip(&pods).map(member).collect()
}

fn statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["status"]["containerStatuses"])
}

fn endpoint(pod: &Value, assignment: &Assignment) -> Option<SocketAddr> {
    let ip: IpAddr = pod["status"]["podIP"].as_str()?.parse().ok()?;
    let port = match assignment.port? {
        Port::From(port) => port,
        // A sidecar proxy in front of the app may be the only container with a port.
        Port::Auto => (containers::main(pod, assignment).map(|it| it.best).into_iter())
            .chain(items(&pod["spec"]["containers"]))
            .find_map(containers::port)?,
    };
    Some((ip, port).into())
}

fn state_and_reason(pod: &Value) -> (ProcessState, Option<String>) {
    let conditions = || items(&pod["status"]["conditions"]);
    let reason_text = |it: &Value| {
        let words = [&it["reason"], &it["message"]].into_iter().filter_map(Value::as_str);
        Some(words.collect::<Vec<_>>().join(": ")).filter(|words| !words.is_empty())
    };
    let waiting = statuses(pod).find_map(|it| reason_text(&it["state"]["waiting"]));
    let unmet = || conditions().find(|it| it["status"] != "True").and_then(reason_text);
    let is_failing = |why: &String| why.contains("BackOff") || why.contains("Err");
    if pod["metadata"]["deletionTimestamp"].is_string() {
        (ProcessState::Draining, None)
    } else if conditions().any(|it| it["type"] == "Ready" && it["status"] == "True") {
        (ProcessState::Healthy, None)
    } else if waiting.as_ref().is_some_and(is_failing) {
        (ProcessState::Crashed, waiting)
    } else {
        let phase = || pod["status"]["phase"].as_str().map(|phase| format!("pod is {phase}"));
        (ProcessState::Starting, waiting.or_else(unmet).or_else(phase))
    }
}
