//! What the agent reports, and what it can be asked. None of it moves a record's revision.

use serde::{Deserialize, Serialize};

use super::{Address, Endpoints, Id, Place, Revision, Timestamp};

/// Names one process for good: a pid alone can be recycled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub boot: String,
    pub pid: i32,
    /// In clock ticks since boot.
    pub started: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentReport {
    pub pid: u32,
    /// The store's format that it knows. Agents of format 1 did not say.
    #[serde(default)]
    pub format: i64,
}

/// The agent of a host, or of a machine that shares a store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    pub pid: u32,
    /// As in [`AgentReport`].
    #[serde(default)]
    pub format: i64,
    /// The folder that it runs in.
    pub machine: Place,
    pub lease: Id,
    /// Agents with the same share one machine's ports.
    pub boot: String,
}

/// A request to the agent about one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Read the real things now, and report.
    Look,
    /// The same, and also put back a count that was changed in a cluster.
    Repair,
    /// The same, and also try again what has failed to start.
    Retry,
    /// The same, and also a rollout that has halted. As it comes with each rollout, it leaves a cluster's count alone.
    Resume,
}

/// How far the agent has come with one record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Convergence {
    /// The newest of the record's revision and its requests' that this answers.
    pub revision: Revision,
    pub phase: Phase,
    /// Of one that is settled: how it has drifted.
    pub message: Option<String>,
    /// The desired number of instances is up, if perhaps not all on the desired version.
    pub at_count: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Working,
    Settled,
    /// Needs a step that only an operator's command can take.
    Blocked,
    Failed,
}

impl Phase {
    /// The agent gets no further by itself.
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
    /// When it last turned healthy, or last stopped being so.
    pub since: Timestamp,
    pub restarts: u32,
    /// Exits in a row, each soon after its start.
    pub crashes: u32,
    /// It has been crashing, and no run has lasted since. Unlike `crashes`, a retry does not clear it.
    #[serde(default)]
    pub is_short_lived: bool,
    /// Why it is not healthy, or what a healthy one warns of.
    pub reason: Option<String>,
    /// How its last process ended.
    #[serde(default)]
    pub last_exit: Option<String>,
    /// When it is started again, while it backs off.
    #[serde(default)]
    pub next_try: Option<Timestamp>,
    /// Where something else listens, which keeps it from starting.
    #[serde(default)]
    pub port_taken: Option<u16>,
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
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessState {
    /// Nobody who could tell is to be heard.
    Unknown,
    Starting,
    Healthy,
    Unhealthy,
    /// Waiting for its next start.
    Crashed,
    /// Still running, while the balancers let its requests finish.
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
    /// `route.shop[edge-a]`.
    pub address: Address,
    pub at: Timestamp,
    pub took_ms: u64,
    /// The newest request that this answers.
    pub answers: Revision,
    /// Only looked: `create` and `destroy` are still to be done.
    pub check: bool,
    pub serving: Endpoints,
    pub draining: Endpoints,
    pub create: Endpoints,
    pub destroy: Endpoints,
    /// Where this is set, the sets above mean nothing, unless a check has filled them.
    pub error: Option<String>,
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
        }
    }

    pub fn name(&self) -> &str {
        self.address.part().unwrap_or_default()
    }

    pub fn differs(&self) -> bool {
        !self.create.is_empty() || !self.destroy.is_empty()
    }

    /// The input to a merged status.
    pub fn served(&self) -> (&str, Option<&Endpoints>) {
        (self.name(), self.error.is_none().then_some(&self.serving))
    }
}
