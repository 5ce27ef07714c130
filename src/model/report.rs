//! The agent's reports, and requests to the agent. Neither changes a record's revision.

use serde::{Deserialize, Serialize};

use super::{
    Address, Endpoints, Hash, Id, Place, Revision, Timestamp, certificate::ServedCertificate,
};

/// Identifies one process permanently, unlike a pid, which can be reused.
/// The default is no process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub boot: String,
    pub pid: i32,
    /// In clock ticks since boot.
    pub started: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentReport {
    pub pid: u32,
    /// The store format that the agent supports. Agents of format 1 do not report it.
    #[serde(default)]
    pub format: i64,
    /// Why the agent cannot enforce `cpu`, if it cannot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_refusal: Option<String>,
}

/// Announces the running agent of a host, or of a machine that shares a store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    pub pid: u32,
    /// As in [`AgentReport`].
    #[serde(default)]
    pub format: i64,
    /// The folder that the agent runs in.
    pub machine: Place,
    pub lease: Id,
    /// The boot id. Agents with the same one share one machine's ports.
    pub boot: String,
    /// As in [`AgentReport`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_refusal: Option<String>,
}

/// A request to the agent about one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Read the resources now, and report.
    Look,
    /// Like `Look`, and also restore an instance count that was changed in a cluster.
    Repair,
    /// Like `Repair`, and also retry what has failed to start.
    Retry,
    /// Like `Retry`, and also resume a halted rollout. It is sent with every rollout, so it leaves
    /// a cluster's count alone.
    Resume,
}

/// The agent's progress in reconciling one record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Convergence {
    /// The newest revision, of the record or of a request about it, that this report covers.
    pub revision: Revision,
    pub phase: Phase,
    /// Details of the phase. For a converged record, describes its drift.
    pub message: Option<String>,
    /// Whether the desired number of instances is up, though perhaps not all on the desired
    /// version.
    pub at_count: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Working,
    Settled,
    /// Needs a step that only an operator's command can run.
    Blocked,
    Failed,
}

impl Phase {
    /// Whether the agent cannot make progress without an operator.
    pub fn is_stuck(self) -> bool {
        matches!(self, Self::Blocked | Self::Failed)
    }
}

/// One supervised process: an instance, or a built-in balancer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessReport {
    pub state: ProcessState,
    pub process: Option<ProcessId>,
    pub port: Option<u16>,
    /// When the process last became healthy, or last stopped being healthy.
    pub since: Timestamp,
    pub restarts: u32,
    /// The number of consecutive exits shortly after a start.
    pub crashes: u32,
    /// Whether the process has been crashing, with no stable run since. Unlike `crashes`, a retry
    /// does not clear it.
    #[serde(default)]
    pub is_short_lived: bool,
    /// Why the process is not healthy, or a warning about a healthy one.
    pub reason: Option<String>,
    /// How the previous process exited.
    #[serde(default)]
    pub last_exit: Option<String>,
    /// The time of the next start, while backing off.
    #[serde(default)]
    pub next_try: Option<Timestamp>,
    /// A port that another process listens on, which prevents this one from starting.
    #[serde(default)]
    pub port_taken: Option<u16>,
    /// When the current process was started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started: Option<Timestamp>,
    /// The failures in a row that each came within minutes of a start, if they were not quick ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slow_crashes: Option<SlowCrashes>,
    /// The outcome of the last reload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reload: Option<ReloadReport>,
    /// The name of its container.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReloadReport {
    pub token: Hash,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlowCrashes {
    pub count: u32,
    /// The time at which the process has run twice as long as it did before the last one.
    pub over_at: Timestamp,
}

impl ProcessReport {
    pub fn starting(port: Option<u16>, since: Timestamp) -> Self {
        Self {
            state: ProcessState::Starting,
            process: None,
            port,
            since,
            restarts: 0,
            crashes: 0,
            is_short_lived: false,
            reason: None,
            last_exit: None,
            next_try: None,
            port_taken: None,
            started: None,
            slow_crashes: None,
            reload: None,
            container: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessState {
    /// No agent that could report the state is reachable, or its container engine does not answer.
    Unknown,
    Starting,
    Healthy,
    Unhealthy,
    /// Waiting for its next start.
    Crashed,
    /// Still running, while the balancers let its in-flight requests finish.
    Draining,
    Stopping,
    Stopped,
}

impl ProcessState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Starting => "starting",
            Self::Healthy => "healthy",
            Self::Unhealthy => "unhealthy",
            Self::Crashed => "crashed",
            Self::Draining => "draining",
            Self::Stopping => "stopping",
            Self::Stopped => "stopped",
        }
    }
}

/// The result of checking or reconciling one route on one balancer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TargetReport {
    /// The route binding, such as `route.shop[edge-a]`.
    pub address: Address,
    pub at: Timestamp,
    pub took_ms: u64,
    /// The revision of the newest request that this report covers.
    pub answers: Revision,
    /// Whether this was only a check, so that `create` and `destroy` are still to be done.
    pub check: bool,
    pub serving: Endpoints,
    pub draining: Endpoints,
    pub create: Endpoints,
    pub destroy: Endpoints,
    /// If set, the sets above are meaningless, unless a check filled them.
    pub error: Option<String>,
    /// What keeps the route from working on a built-in balancer, whatever members it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub certificates: Vec<ServedCertificate>,
}

impl TargetReport {
    pub fn empty(address: Address, at: Timestamp) -> Self {
        Self {
            address,
            at,
            took_ms: 0,
            answers: Revision::default(),
            check: false,
            serving: Endpoints::new(),
            draining: Endpoints::new(),
            create: Endpoints::new(),
            destroy: Endpoints::new(),
            error: None,
            problem: None,
            certificates: Vec::new(),
        }
    }

    pub fn name(&self) -> &str {
        self.address.part().unwrap_or_default()
    }

    pub fn differs(&self) -> bool {
        !self.create.is_empty() || !self.destroy.is_empty()
    }

    /// Returns this target's input to a merged status.
    pub fn served(&self) -> (&str, Option<&Endpoints>) {
        (self.name(), self.error.is_none().then_some(&self.serving))
    }
}
