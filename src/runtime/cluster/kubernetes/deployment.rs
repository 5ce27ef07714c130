//! Accessors for a Deployment's JSON.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Selector;
use serde::Deserialize;
use serde_json::Value;

use crate::runtime::cluster::{Running, items};

/// `OWNER` annotates the Deployment. `VERSION` annotates its pods, so a new version replaces them.
pub const OWNER: &str = "trueup/owner";
pub const VERSION: &str = "trueup/version";
pub const LABEL: &str = "trueup/service";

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

fn is_generation_observed(deployment: &Value) -> bool {
    deployment["status"]["observedGeneration"].as_u64()
        >= deployment["metadata"]["generation"].as_u64()
}

pub fn is_rolled_out(deployment: &Value) -> bool {
    let is_all =
        |field| deployment["status"][field].as_u64().unwrap_or(0) == u64::from(count(deployment));
    is_generation_observed(deployment)
        && ["replicas", "updatedReplicas", "availableReplicas"].into_iter().all(is_all)
}

pub fn failure(deployment: &Value) -> Option<String> {
    let status = &deployment["status"];
    let is_held =
        deployment["spec"]["paused"] == true && status["updatedReplicas"] != status["replicas"];
    if is_held && is_generation_observed(deployment) && version(deployment).is_some() {
        return Some(
            "the Deployment is paused; run `kubectl rollout resume` to continue the rollout"
                .to_owned(),
        );
    }
    let is_bad = |it: &&Value| {
        it["reason"] == "ProgressDeadlineExceeded"
            || (it["type"] == "ReplicaFailure" && it["status"] == "True")
    };
    let bad = items(&deployment["status"]["conditions"]).find(is_bad);
    bad.filter(|_| is_generation_observed(deployment))?["message"].as_str().map(str::to_owned)
}

pub fn running(deployment: &Value) -> Running {
    Running {
        name: deployment["metadata"]["name"].as_str().unwrap_or_default().to_owned(),
        group: None,
        count: count(deployment),
        has_port: containers(deployment).any(|it| items(&it["ports"]).next().is_some()),
    }
}
