//! The desired state of a service on one cluster.

use serde::{Deserialize, Serialize};

use crate::{
    model::{Address, Entry, Fields, Hash, Id, fields},
    runtime::spec::{LAUNCH_FIELDS, Port},
};

/// The cluster fields that determine where its jobs or Deployments are.
pub const LOCATION_FIELDS: [&str; 4] = ["kind", "namespace", "region", "context"];

/// The fields that are written into the job or the pods, in addition to the [`LAUNCH_FIELDS`].
const SUPERVISION: [&str; 4] = ["health", "rollout", "stop_signal", "stop_timeout"];

/// The owner of a job or Deployment, stored on it as text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub stack: Id,
    #[serde(rename = "share")]
    pub placement: Address,
}

impl Owner {
    pub fn parse(text: &str) -> Option<Self> {
        let (placement, stack) = text.split_once(" of ")?;
        Some(Self { stack: stack.parse().ok()?, placement: placement.parse().ok()? })
    }

    pub fn text(&self) -> String {
        format!("{} of {}", self.placement, self.stack)
    }
}

/// Returns the name of the job or Deployment. Both kinds of cluster require a DNS label.
pub fn object_name(service: &Address, spec: &Fields) -> String {
    let label = format!("{:.63}", service.name().to_lowercase().replace('_', "-"));
    spec.get("attach").map_or_else(|| label.trim_matches('-').to_owned(), fields::show)
}

/// The inputs of a service's placement on a cluster. Secrets appear as references.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    /// The cluster's inputs.
    pub cluster: Fields,
    /// The name of the job or Deployment.
    pub name: String,
    pub group: Option<String>,
    pub owner: Owner,
    pub port: Option<Port>,
    /// `None` if the service attaches to an existing job or Deployment.
    pub workload: Option<Fields>,
    pub instances: u32,
}

impl Assignment {
    pub fn new(owner: Owner, inputs: &Fields, cluster: Fields, instances: u32) -> Self {
        let text = |field| inputs.get(field).map(fields::show);
        let is_workload = |field| LAUNCH_FIELDS.contains(&field) || SUPERVISION.contains(&field);
        let workload = inputs.iter().filter(|(field, _)| is_workload(field.as_str()));
        let workload = workload.map(|(field, value)| (field.clone(), value.clone()));
        Self {
            cluster,
            name: object_name(&owner.placement, inputs),
            group: text("group"),
            owner,
            port: inputs.get("port").and_then(|port| Port::deserialize(port).ok()),
            workload: (!inputs.contains_key("attach")).then(|| workload.collect()),
            instances,
        }
    }

    pub fn recorded(placement: &Entry) -> Option<Self> {
        fields::parse(&placement.inputs).ok()
    }

    /// Returns whether both refer to the same job or Deployment. Addresses are not compared,
    /// because one cluster may have several.
    pub fn shares_object(&self, other: &Self) -> bool {
        let field_of = |it: &Self, field| it.cluster.get(field).filter(|it| !it.is_null()).cloned();
        // An unset field comes from the agent's environment, so it may equal the other's value.
        let is_same = |field| {
            field_of(self, field)
                .zip(field_of(other, field))
                .is_none_or(|(own, theirs)| own == theirs)
        };
        self.name == other.name && LOCATION_FIELDS.into_iter().all(is_same)
    }

    /// Returns a hash of the workload, or `None` for an attached service.
    pub fn version(&self) -> Option<String> {
        let mut all = self.workload.clone()?;
        all.extend(self.cluster.get("driver").map(|driver| ("driver".to_owned(), driver.clone())));
        Some(format!("{:.16}", Hash::of_fields(&all)))
    }

    /// Returns whether the service sets this field explicitly rather than by default.
    pub fn states(&self, path: &[&str]) -> bool {
        self.workload.as_ref().is_some_and(|workload| fields::get(workload, path).is_some())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Both are written into jobs and Deployments, where a change would start a rollout.
    #[test]
    fn the_version_and_owner_labels_are_the_same_in_every_release() {
        let label = "service.web[cluster-prod] of 00000000000000ff";
        let owner = Owner::parse(label).unwrap();
        assert_eq!(owner.text(), label);
        let inputs = json!({ "image": "web:1", "port": 80, "env": { "A": "1" }, "health": { "http": "/" }, "instances": 3 });
        let cluster = fields::of(&json!({ "kind": "nomad", "driver": "docker" }));
        let assignment = Assignment::new(owner, &fields::of(&inputs), cluster, 3);
        assert_eq!(assignment.version().unwrap(), "98153f581b7c301a");
    }
}
