//! One Secret per version of a service, so that an old pod that restarts during a rollout still
//! gets its original values.

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams},
};
use serde_json::Value;

use super::{deployment::LABEL, ownership::MANAGER};
use crate::{
    runtime::cluster::{Assignment, items},
    secrets::dotenv::Variables,
};

const STACK: &str = "trueup/stack";

pub fn name(assignment: &Assignment) -> String {
    format!("{}-trueup-{}", assignment.name, assignment.version().unwrap_or_default())
}

/// Returns the names of the Secrets that a pod or pod template takes variables from.
pub fn used_by(pod: &Value) -> impl Iterator<Item = &str> {
    let variables = items(&pod["spec"]["containers"]).flat_map(|it| items(&it["env"]));
    variables.filter_map(|it| it["valueFrom"]["secretKeyRef"]["name"].as_str())
}

fn labels(assignment: &Assignment) -> [(String, String); 2] {
    [(LABEL.into(), assignment.name.clone()), (STACK.into(), assignment.owner.stack.to_string())]
}

pub async fn write(
    api: &Api<Secret>,
    assignment: &Assignment,
    values: &Variables,
) -> kube::Result<()> {
    let name = name(assignment);
    let data = values.iter().map(|(key, value)| (key.clone(), ByteString(value.clone().into())));
    let metadata = ObjectMeta {
        name: Some(name.clone()),
        labels: Some(labels(assignment).into()),
        ..ObjectMeta::default()
    };
    let secret = Secret { metadata, data: Some(data.collect()), ..Secret::default() };
    api.patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(secret)).await.map(drop)
}

/// Deletes the service's Secrets except `kept`. Does nothing if the account may not list Secrets,
/// on the assumption that it created none.
pub async fn prune(api: &Api<Secret>, assignment: &Assignment, kept: &[&str]) -> kube::Result<()> {
    let selector = labels(assignment).map(|(name, value)| format!("{name}={value}")).join(",");
    let all = match api.list_metadata(&ListParams::default().labels(&selector)).await {
        Err(kube::Error::Api(status)) if status.code == 403 => return Ok(()),
        listed => listed?,
    };
    for name in all.iter().filter_map(|it| it.metadata.name.as_deref()) {
        if !kept.contains(&name) {
            api.delete(name, &DeleteParams::default()).await?;
        }
    }
    Ok(())
}
