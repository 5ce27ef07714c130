//! What `status` prints. Scripts depend on the names of its JSON fields.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    kinds::route::certificates::CertificateView,
    model::{Action, Address, Author, Merged, ProcessState, StepStatus, Timestamp, text},
    monitor::Traffic,
    ops::query::{
        autoscalers::AutoscalerView,
        instances::InstanceView,
        overrides::{Override, Variable},
        places::{HostStatus, PlaceRow},
        rollouts::RolloutView,
        tasks::TaskStatus,
        verdict::Verdict,
    },
    os::clock,
    render::Severity,
};

#[derive(Debug, Serialize)]
pub struct Status {
    pub name: Option<String>,
    /// `None` for the default environment.
    pub environment: Option<String>,
    pub verdict: Verdict,
    /// The time that it describes, if that is in the past.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at: Option<Timestamp>,
    /// `embedded`, or the store's URL.
    pub store: String,
    #[serde(skip)]
    pub(super) is_shared: bool,
    /// This folder's agent.
    pub agent: Option<AgentStatus>,
    pub hosts: Vec<HostStatus>,
    pub last_apply: Option<Author>,
    /// The last rollback, if it came after the last apply.
    pub last_rollback: Option<Author>,
    pub vars: Vec<Variable>,
    pub services: Vec<ServiceStatus>,
    pub tasks: Vec<TaskStatus>,
    pub balancers: Vec<BalancerStatus>,
    pub routes: Vec<RouteStatus>,
    pub steps: Vec<StepInFlight>,
    pub overrides: Vec<Override>,
    pub records: usize,
    /// Everything that is wrong, whether or not users notice.
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize)]
pub struct AgentStatus {
    pub pid: u32,
}

#[derive(Debug, Serialize)]
pub struct ServiceStatus {
    pub address: Address,
    pub state: &'static str,
    pub desired: u32,
    pub ready: usize,
    pub traffic: Option<Traffic>,
    pub rollout: Option<RolloutView>,
    pub autoscale: Option<AutoscalerView>,
    pub instances: Vec<InstanceView>,
    /// The service's status on each of its hosts and clusters.
    pub places: Vec<PlaceRow>,
}

#[derive(Debug, Serialize)]
pub struct BalancerStatus {
    pub address: Address,
    pub kind: &'static str,
    pub state: ProcessState,
    pub url: Option<String>,
    pub tls_url: Option<String>,
    pub pid: Option<i32>,
    /// The address of a balancer that trueup does not run.
    pub at: Option<String>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct RouteStatus {
    pub address: Address,
    pub url: Option<String>,
    /// What the route does in place of sending requests to a service.
    #[serde(skip)]
    pub instead: Option<String>,
    /// The endpoints that every balancer serves, or `None` if that is unknown or there is no
    /// balancer.
    pub serving: Option<BTreeMap<String, Vec<u16>>>,
    pub balancers: Vec<TargetStatus>,
    pub paused: bool,
    pub maintenance: bool,
    pub certificates: Vec<CertificateView>,
    pub traffic: Option<Traffic>,
    #[serde(skip)]
    pub merged: Merged,
}

#[derive(Debug, Serialize)]
pub struct TargetStatus {
    pub name: String,
    pub state: TargetState,
    pub error: Option<String>,
    pub serving: Option<BTreeMap<String, Vec<u16>>>,
    pub traffic: Option<Traffic>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TargetState {
    Ok,
    Drifted,
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct StepInFlight {
    pub address: Address,
    pub status: StepStatus,
    pub action: Action,
    pub owner: String,
    pub since: Timestamp,
    pub interrupted: bool,
    /// Whether no read can determine the step's outcome, so that it waits for `state resolve`.
    pub undecided: bool,
}

#[derive(Debug, Serialize)]
pub struct Problem {
    pub address: Option<Address>,
    pub message: String,
}

impl Status {
    /// Returns a summary line, such as `4 records, agent up (pid 7)`.
    pub fn headline(&self) -> String {
        let store = if self.is_shared { format!(" in {}", self.store) } else { String::new() };
        let agent = match &self.agent {
            Some(agent) => format!(", agent up (pid {})", agent.pid),
            None if self.is_shared => String::new(),
            None => ", no agent".to_owned(),
        };
        let at = self.at.map(|at| format!(", as of {at} UTC")).unwrap_or_default();
        format!("{}{store}{agent}{at}", text::counted(self.records, "record"))
    }

    /// Returns the time that the status describes.
    pub fn time(&self) -> Timestamp {
        self.at.unwrap_or_else(clock::now)
    }

    /// Returns the verdict as one line.
    pub fn verdict_line(&self) -> (Severity, String) {
        let verdict = &self.verdict;
        let more = match self.problems.len() {
            count @ 1.. if verdict.causes.is_empty() => {
                format!("; {} that users do not notice", text::counted(count, "problem"))
            }
            _ => String::new(),
        };
        (
            verdict.severity(),
            format!("{} · {}{more}", verdict.heading(self.time()), verdict.message),
        )
    }
}
