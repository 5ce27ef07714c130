//! Schedulers that run a service's instances themselves: Nomad and Kubernetes.
//!
//! To add a kind of cluster, write a module that implements [`ClusterRuntime`] and add a variant to
//! [`spec::Spec`].

pub mod assignment;
pub mod connections;
mod kubernetes;
mod main_program;
pub mod nomad;
pub mod spec;
pub mod workload;

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use serde_json::Value;

pub use self::{
    assignment::{Assignment, Owner, object_name},
    connections::{Connection, Connections},
    spec::{agent_variables, connect, settings_from_env},
    workload::Workload,
};
use crate::model::{Member, ProcessState};

/// How long an instance keeps serving after it is asked to stop, so that routes can remove it
/// first.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(2);
/// The maximum interval between two reads of a cluster.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The observed state of a job's task group or of a Deployment.
#[derive(Clone, Debug, Default)]
pub struct Observed {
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

impl Observed {
    pub fn healthy(&self) -> usize {
        self.members.iter().filter(|member| member.state == ProcessState::Healthy).count()
    }
}

#[derive(Debug)]
pub enum RuntimeError {
    /// The object has changed since it was read.
    Conflict,
    /// The cluster cannot accept the write yet; retry later.
    Busy(String),
    Failed(String),
}

impl From<String> for RuntimeError {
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
pub trait ClusterRuntime: Send + Sync {
    /// Returns `job` or `Deployment`.
    fn noun(&self) -> &'static str;

    async fn list(&self) -> Result<Vec<Running>, String>;

    async fn read(&self, assignment: &Assignment) -> Result<Option<Observed>, String>;

    /// Waits until the object may have changed since it was read.
    async fn changed(&self, assignment: &Assignment, found: &Observed);

    /// Creates the object or updates its workload. Fields added by others are preserved, and so is
    /// the count unless `sets_count` is true.
    async fn apply(
        &self,
        assignment: &Assignment,
        workload: &Workload,
        found: Option<&Observed>,
        sets_count: bool,
    ) -> Result<(), RuntimeError>;

    async fn scale(&self, assignment: &Assignment, found: &Observed) -> Result<(), RuntimeError>;

    /// Deletes the object and its secrets, which may exist even if the object does not.
    async fn remove(
        &self,
        assignment: &Assignment,
        found: Option<&Observed>,
    ) -> Result<(), RuntimeError>;

    /// Returns a member's output streams, each starting at least `tail` lines before its end.
    async fn logs(
        &self,
        found: &Observed,
        (assignment, member): (&Assignment, &Member),
        tail: usize,
        follow: bool,
    ) -> Vec<Output>;
}
