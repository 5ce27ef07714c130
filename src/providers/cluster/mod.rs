//! `[cluster.NAME]`: a scheduler that runs services. The record only describes how to connect to
//! it.
//!
//! To add a kind of cluster, write a module that implements [`Cluster`] and add a variant to
//! [`spec::Spec`].

mod assignment;
mod connections;
mod kubernetes;
mod main_program;
mod nomad;
mod spec;
mod workload;

use std::time::Duration;

pub use assignment::{Assignment, Owner, object_name};
use async_trait::async_trait;
use bytes::Bytes;
pub use connections::{Connection, Connections};
use futures_util::stream::BoxStream;
use serde_json::Value;
pub use spec::{agent_variables, connect, objection, possible_incompatibilities, surroundings};
pub use workload::Workload;

use super::{
    inert::Inert,
    kind::{self, Kind},
    schema::{Field, Problem},
};
pub use crate::model::place::CLUSTER as KIND;
use crate::{
    engine::{Call, Editor, Provider},
    model::{Difference, Entry, Fields, Member, Observation, ProcessState, Record},
    os::Folder,
    secrets::{Keys, Vault},
};

/// The default timeout for one request to a cluster.
pub const TIMEOUT: Duration = Duration::from_secs(10);
/// How long an instance keeps serving after it is asked to stop, so that routes can remove it
/// first.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(2);
/// The maximum interval between two reads of a cluster.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The observed state of a job's task group or of a Deployment.
#[derive(Clone, Debug, Default)]
pub struct Found {
    pub count: u32,
    /// Set if a trueup stack created it.
    pub owner: Option<Owner>,
    /// The [`Assignment::version`] that was last applied.
    pub version: Option<String>,
    pub members: Vec<Member>,
    /// Whether no instance of an earlier version remains.
    pub is_rolled_out: bool,
    /// Why the cluster's rollout failed.
    pub failure: Option<String>,
    /// The object as it was read. Writes are based on it, and fail if it has changed since.
    object: Value,
    /// The position from which to watch for changes.
    cursor: String,
}

impl Found {
    pub fn healthy(&self) -> usize {
        self.members.iter().filter(|member| member.state == ProcessState::Healthy).count()
    }
}

#[derive(Debug)]
pub enum Refusal {
    /// The object has changed since it was read.
    Stale,
    /// The cluster cannot accept the write yet; retry later.
    Busy(String),
    Failed(String),
}

impl From<String> for Refusal {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

/// An existing job or Deployment that a service can attach to.
pub struct Running {
    pub name: String,
    /// The task group, if the job has several.
    pub group: Option<String>,
    pub count: u32,
    pub has_port: bool,
}

/// Iterates over a JSON list from a cluster, which may send null for an empty list.
fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub type Output = BoxStream<'static, Result<Bytes, String>>;

#[async_trait]
pub trait Cluster: Send + Sync {
    /// Returns `job` or `Deployment`.
    fn noun(&self) -> &'static str;

    async fn survey(&self) -> Result<Vec<Running>, String>;

    async fn read(&self, assignment: &Assignment) -> Result<Option<Found>, String>;

    /// Waits until the object may have changed since it was read.
    async fn changed(&self, assignment: &Assignment, found: &Found);

    /// Creates the object or updates its workload. Fields added by others are preserved, and so is
    /// the count unless `sets_count` is true.
    async fn put(
        &self,
        assignment: &Assignment,
        workload: &Workload,
        found: Option<&Found>,
        sets_count: bool,
    ) -> Result<(), Refusal>;

    async fn scale(&self, assignment: &Assignment, found: &Found) -> Result<(), Refusal>;

    /// Deletes the object and its secrets, which may exist even if the object does not.
    async fn remove(&self, assignment: &Assignment, found: Option<&Found>) -> Result<(), Refusal>;

    /// Returns a member's output streams, each starting at least `tail` lines before its end.
    async fn logs(
        &self,
        found: &Found,
        (assignment, member): (&Assignment, &Member),
        tail: usize,
        follow: bool,
    ) -> Vec<Output>;
}

/// Observes a service's placement on a cluster. Never returns `Absent`, because the agent would
/// then recreate the object without being asked to.
pub async fn observe(
    folder: &Folder,
    connections: &Connections,
    share: &Entry,
    vault: &Vault,
) -> Observation {
    let read = async {
        let assignment = Assignment::recorded(share).ok_or("cannot parse the stored entry")?;
        let connection = connections.to(&assignment.cluster);
        let found = connection.client(folder, vault).await?.read(&assignment).await?;
        Ok::<_, String>((assignment.instances, found))
    };
    let (applied, found) = match read.await {
        Ok(both) => both,
        Err(why) => return Observation::unknown(why),
    };
    let now = found.as_ref().map(|found| found.count);
    let drift = (now != Some(applied)).then(|| Difference {
        field: "instances".to_owned(),
        from: Some(applied.into()),
        to: now.map(Value::from),
    });
    let short = found.filter(|found| found.healthy() < found.count as usize);
    Observation::Present {
        drift: drift.into_iter().collect(),
        outputs: Fields::new(),
        problems: short
            .iter()
            .map(|it| format!("{} of {} ready", it.healthy(), it.count))
            .collect(),
    }
}

pub struct Clusters(pub Folder);

#[async_trait]
impl Provider for Clusters {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    /// Moving a job or Deployment recreates it, which loses everything that others have set on it.
    fn recreates(&self, edits: &[Difference]) -> bool {
        let is_move = |it: &&Difference| it.from.is_some() && it.to.is_some();
        edits.iter().filter(is_move).any(|it| assignment::WHERE.contains(&it.field.as_str()))
    }

    async fn read(&self, entry: &Entry, call: &Call) -> Observation {
        let asked = async { connect(&self.0, &entry.inputs, call.vault).await?.survey().await };
        asked
            .await
            .map_or_else(Observation::unknown, |_| Observation::present(Vec::new(), Fields::new()))
    }

    fn default_timeout(&self) -> Duration {
        TIMEOUT
    }

    /// Steps do not contact the cluster, so one that is down does not block a service's other hosts
    /// and clusters.
    fn editor(&self) -> Option<&dyn Editor> {
        Some(&Inert { outputs: &[], secret: &["token"] })
    }
}

impl Kind for Clusters {
    fn name(&self) -> &'static str {
        KIND
    }

    fn fields(&self) -> &'static [Field] {
        spec::FIELDS
    }

    fn needs_on(&self) -> bool {
        false
    }

    fn rules(&self, spec: &Fields) -> Vec<Problem> {
        spec::rules(&kind::own_fields(spec))
    }

    fn portable(&self) -> &'static [&'static str] {
        &["namespace", "region", "context"]
    }

    /// Fills in unset fields from the operator's environment, once, and stores them. A different
    /// shell or current context then cannot move services to another cluster.
    fn gather(&self, record: &mut Record, _: &Keys) -> Result<(), Problem> {
        let mut found =
            surroundings(&self.0, &record.spec).map_err(|why| Problem::at("kind", why))?;
        found.extend(std::mem::take(&mut record.extra));
        found.retain(|field, _| {
            !record.spec.contains_key(field) && spec::takes(&record.spec, field)
        });
        record.extra = found;
        Ok(())
    }
}
