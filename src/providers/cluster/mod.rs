//! `[cluster.NAME]`: a scheduler to which services are handed. The record only says how to reach it.
//!
//! A kind of cluster is a module with a [`Cluster`], and a variant of [`spec::Spec`].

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
pub use spec::{agent_variables, connect, objection, possible_objections, surroundings};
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

/// For one exchange with a cluster whose record sets no `timeout`.
pub const TIMEOUT: Duration = Duration::from_secs(10);
/// For which an instance goes on serving after it is told to stop, so that routes can drop it first.
const LINGER: Duration = Duration::from_secs(2);
/// The longest that a cluster goes unread.
const QUIET: Duration = Duration::from_secs(5);

/// A job's task group, or a Deployment.
#[derive(Clone, Debug, Default)]
pub struct Found {
    pub count: u32,
    /// Where a stack has made it.
    pub owner: Option<Owner>,
    /// The [`Assignment::version`] that it was last given.
    pub version: Option<String>,
    pub members: Vec<Member>,
    /// The cluster has nothing of an earlier version left.
    pub is_rolled_out: bool,
    /// Why the cluster has given up on its rollout.
    pub failure: Option<String>,
    /// As it was read. A write is made of this, and holds only if nobody has changed it since.
    object: Value,
    /// From where on changes are news.
    cursor: String,
}

impl Found {
    pub fn healthy(&self) -> usize {
        self.members.iter().filter(|member| member.state == ProcessState::Healthy).count()
    }
}

#[derive(Debug)]
pub enum Refusal {
    /// It has changed since it was read.
    Stale,
    /// The cluster will take it later.
    Busy(String),
    Failed(String),
}

impl From<String> for Refusal {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

/// Something to attach to.
pub struct Running {
    pub name: String,
    /// Of a job that has several.
    pub group: Option<String>,
    pub count: u32,
    pub has_port: bool,
}

/// Of a cluster's JSON, in which a list with nothing in it may be null.
fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub type Output = BoxStream<'static, Result<Bytes, String>>;

#[async_trait]
pub trait Cluster: Send + Sync {
    /// `job` or `Deployment`.
    fn noun(&self) -> &'static str;

    async fn survey(&self) -> Result<Vec<Running>, String>;

    async fn read(&self, assignment: &Assignment) -> Result<Option<Found>, String>;

    /// Returns when it may be other than it was found.
    async fn changed(&self, assignment: &Assignment, found: &Found);

    /// Makes it, or gives it another workload. What others have added to it stays, and so does its
    /// count, unless it `sets_count`.
    async fn put(
        &self,
        assignment: &Assignment,
        workload: &Workload,
        found: Option<&Found>,
        sets_count: bool,
    ) -> Result<(), Refusal>;

    async fn scale(&self, assignment: &Assignment, found: &Found) -> Result<(), Refusal>;

    /// With its secrets, which may be there where it is not.
    async fn remove(&self, assignment: &Assignment, found: Option<&Found>) -> Result<(), Refusal>;

    /// A member's streams of output, each from at least `tail` lines before its end.
    async fn logs(
        &self,
        found: &Found,
        (assignment, member): (&Assignment, &Member),
        tail: usize,
        follow: bool,
    ) -> Vec<Output>;
}

/// Of a service's share of a cluster. It is never absent, since the agent would then make it anew
/// with nobody having asked.
pub async fn observe(
    folder: &Folder,
    connections: &Connections,
    share: &Entry,
    vault: &Vault,
) -> Observation {
    let read = async {
        let assignment = Assignment::recorded(share).ok_or("its entry cannot be read")?;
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

    /// A job or a Deployment goes with all that others have set on it.
    fn remakes(&self, edits: &[Difference]) -> bool {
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

    /// A step does not contact it, so a cluster that is down holds up no service's other places.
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

    /// What the manifest leaves to the operator's surroundings is taken from them once. Another
    /// shell, or another current context, then moves no service to another cluster.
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
