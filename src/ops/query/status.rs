//! The `status` operation: the stored state, checked against the running processes and the
//! balancers.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, future::join_all};
use serde::Serialize;

use super::{
    history,
    instances::{self, InstanceView},
    interruption,
    overrides::{self, Override, Variable, variables},
    places::{self, HostStatus, PlaceRow},
    targets,
    tasks::TaskStatus,
};
use crate::{
    engine::Limits,
    kinds::{balancer, condition::Condition, placement, route, service, task},
    model::{
        Action, Address, Author, Endpoints, Merged, Place, ProcessState, StepStatus, TargetReport,
        Timestamp, fields, merge, text,
    },
    ops::{
        remote::{Relay, RemoteRequest},
        stack::{
            Stack,
            error::Result,
            start_agent::{own_agent, wants_agent},
        },
    },
    os::{clock, usage},
    render::Severity,
    store::State,
};

#[derive(Debug, Serialize)]
pub struct Status {
    pub name: Option<String>,
    /// `embedded`, or the store's URL.
    pub store: String,
    #[serde(skip)]
    is_shared: bool,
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
    /// Everything that is wrong. If there is any problem, the stack is degraded.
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
    pub pid: Option<i32>,
    /// The address of a balancer that trueup does not run.
    pub at: Option<String>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct RouteStatus {
    pub address: Address,
    /// The endpoints that every balancer serves, or `None` if that is unknown or there is no
    /// balancer.
    pub serving: Option<BTreeMap<String, Vec<u16>>>,
    pub balancers: Vec<TargetStatus>,
    #[serde(skip)]
    pub merged: Merged,
}

#[derive(Debug, Serialize)]
pub struct TargetStatus {
    pub name: String,
    pub state: TargetState,
    pub error: Option<String>,
    pub serving: Option<BTreeMap<String, Vec<u16>>>,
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

pub async fn status(stack: &Stack, limits: Limits) -> Result<Status> {
    let state = stack.load().await?;
    let routes: BTreeSet<_> =
        state.records_of(route::KIND).map(|record| record.address.clone()).collect();
    // Use all roots, because a resource that is being deleted has no record but may still be
    // running.
    let roots = state.roots();
    let of_kind = |kind| roots.iter().filter(move |address| address.kind() == kind);
    let running = state.entries_of(service::KIND).filter(|entry| stack.here.serves(&entry.place()));
    let running: Vec<_> =
        running.filter_map(|it| state.processes.get(&it.id())?.process.clone()).collect();
    let relay = Relay::new(stack);
    let (mut reports, balancers, usage) = tokio::join!(
        targets::check(stack, &relay, &state, &routes, limits).collect::<Vec<_>>(),
        join_all(of_kind(balancer::KIND).map(|at| balancer_status(&relay, &state, at, limits))),
        usage::measure(&running),
    );
    relay.close().await;
    reports.sort_by(|a, b| a.address.cmp(&b.address));
    let services = of_kind(service::KIND).map(|address| {
        let mut instances = confirmed(&state, address);
        for instance in instances.iter_mut().filter(|it| stack.here.serves(&it.place)) {
            let used = instance.pid.and_then(|pid| usage.get(&pid));
            (instance.cpu_percent, instance.memory_bytes) =
                used.map(|it| (it.cpu_percent, it.memory_bytes)).unzip();
        }
        let desired = state.records.get(address).map_or(0, |record| placement::due(&state, record));
        let places = places::places(&state, address);
        let ready = instances::ready(&instances);
        let state = match Condition::of(&stack.kinds, &state, address) {
            Condition::InSync if ready < desired as usize => "degraded",
            condition => condition.word(),
        };
        ServiceStatus { address: address.clone(), state, desired, ready, instances, places }
    });
    let steps = state.entries.values().filter_map(|entry| {
        let step = entry.step.as_ref()?;
        let (address, owner) = (entry.address.clone(), step.owner.actor.clone());
        Some(StepInFlight {
            action: stack.kinds.named(&address, step.status.action()),
            address,
            status: step.status,
            owner,
            since: step.since,
            interrupted: state.is_interrupted(entry),
            undecided: interruption::decision_needed(&stack.kinds, &state, entry).is_some(),
        })
    });
    let mut status = Status {
        name: state.name.clone(),
        store: stack.location.name(),
        is_shared: stack.location.is_shared(),
        agent: own_agent(&state, &stack.here).map(|pid| AgentStatus { pid }),
        hosts: HostStatus::all(&state),
        last_apply: state.last_apply.clone(),
        last_rollback: history::rollback_in_effect(&state),
        vars: variables(&state),
        services: services.collect(),
        tasks: of_kind(task::KIND).map(|at| TaskStatus::of(&stack.kinds, &state, at)).collect(),
        balancers,
        routes: routes.iter().map(|route| route_status(route, &reports)).collect(),
        steps: steps.collect(),
        overrides: overrides::overrides(&stack.kinds, state.records.values()),
        records: state.records.len(),
        problems: Vec::new(),
    };
    status.problems = status.find_problems(stack, &state);
    if let Err(error) = stack.refuse_if_other_store(false).await {
        status.problems.push(Problem { address: None, message: error.to_string() });
    }
    Ok(status)
}

fn confirmed(state: &State, address: &Address) -> Vec<InstanceView> {
    instances::instances(state, address).into_iter().map(InstanceView::confirmed).collect()
}

/// Returns a balancer's status. A built-in one has the status of its process; any other is healthy
/// if it responds.
async fn balancer_status(
    relay: &Relay,
    state: &State,
    address: &Address,
    limits: Limits,
) -> BalancerStatus {
    let record = state.records.get(address).map(|record| &record.value);
    let (entry, process) = (state.entry(address), confirmed(state, address).pop());
    let spec = record.map(|record| &record.spec).or(entry.map(|entry| &entry.value.inputs));
    let spec = spec.and_then(|spec| fields::parse::<balancer::Spec>(spec).ok());
    let mut status = BalancerStatus {
        address: address.clone(),
        kind: spec.as_ref().map_or("", balancer::Spec::kind),
        state: process.as_ref().map_or(ProcessState::Stopped, |process| process.state),
        url: entry.and_then(|entry| balancer::url(entry)).map(str::to_owned),
        pid: process.as_ref().and_then(|process| process.pid),
        at: spec.as_ref().and_then(balancer::Spec::place).map(|(_, place)| place.to_owned()),
        error: process.and_then(|process| process.reason),
    };
    if let Some(spec) = spec.filter(|spec| !spec.is_builtin()) {
        let limit = limits.stated(record, None).unwrap_or(balancer::TIMEOUT);
        let place = placement::all(state, address).pop_first().unwrap_or_else(Place::local);
        let order = RemoteRequest::Ping { address: address.clone(), spec: spec.into(), limit };
        status.error = relay.ask::<()>(&place, order, limit).await.err();
        status.state =
            if status.error.is_some() { ProcessState::Unhealthy } else { ProcessState::Healthy };
    }
    status
}

fn by_address(endpoints: &Endpoints) -> BTreeMap<String, Vec<u16>> {
    let mut ports: BTreeMap<String, Vec<u16>> = BTreeMap::new();
    for endpoint in endpoints {
        ports.entry(endpoint.ip().to_string()).or_default().push(endpoint.port());
    }
    ports
}

fn route_status(route: &Address, reports: &[TargetReport]) -> RouteStatus {
    let reports = || reports.iter().filter(|report| report.address.is_within(route));
    let merged = merge(reports().map(TargetReport::served));
    let target = |report: &TargetReport| TargetStatus {
        name: report.name().to_owned(),
        state: match report.error {
            Some(_) => TargetState::Unknown,
            None if report.differs() => TargetState::Drifted,
            None => TargetState::Ok,
        },
        error: report.error.clone(),
        serving: report.served().1.map(by_address),
    };
    RouteStatus {
        address: route.clone(),
        serving: if let Merged::Serving(endpoints) = &merged {
            Some(by_address(endpoints))
        } else {
            None
        },
        balancers: reports().map(target).collect(),
        merged,
    }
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
        format!("{}{store}{agent}", text::counted(self.records, "record"))
    }

    /// Returns at most one problem per address: the most informative one.
    fn find_problems(&self, stack: &Stack, state: &State) -> Vec<Problem> {
        let mut found = BTreeMap::new();
        let mut note = |address: &Address, message: String| {
            found.entry(Some(address.clone())).or_insert(message);
        };
        let (now, mut minor) = (clock::now(), Vec::new());
        for address in state.roots() {
            let condition = Condition::of(&stack.kinds, state, &address);
            if condition.severity() >= Severity::Warning {
                let (word, detail) = (condition.word(), condition.detail().unwrap_or_default());
                let leftover_process =
                    interruption::leftover_process(&stack.kinds, state, &address);
                let detail = leftover_process.as_deref().unwrap_or(detail);
                let lead =
                    if detail.starts_with(word) { String::new() } else { format!("{word}: ") };
                note(&address, lead + detail);
                continue;
            }
            // A crash-looping process may be up right now, and a record that lags behind its inputs
            // has no step to show it.
            let seen = condition.into_watched(&stack.kinds, state, &address, now);
            if matches!(seen, Condition::Degraded(_) | Condition::Pending) {
                minor.push((address, seen));
            }
        }
        for service in
            self.services.iter().filter(|service| service.ready < service.desired as usize)
        {
            note(&service.address, format!("{} of {} ready", service.ready, service.desired));
        }
        for record in state.records_of(service::KIND) {
            if service::desired(&record.spec) > 0 && placement::due(state, record) == 0 {
                note(
                    &record.address,
                    "every host that would run an instance is drained".to_owned(),
                );
            }
        }
        for balancer in
            self.balancers.iter().filter(|balancer| balancer.state != ProcessState::Healthy)
        {
            note(&balancer.address, balancer.error.clone().unwrap_or(balancer.state.name().into()));
        }
        for route in &self.routes {
            for target in route.balancers.iter().filter(|target| target.state != TargetState::Ok) {
                note(
                    &route.address,
                    format!(
                        "{}: {}",
                        target.name,
                        target
                            .error
                            .as_deref()
                            .unwrap_or("its members do not match the healthy instances")
                    ),
                );
            }
        }
        for (address, seen) in minor {
            note(&address, format!("{}: {}", seen.word(), seen.detail().unwrap_or_default()));
        }
        if self.agent.is_none() && wants_agent(&stack.kinds, state, &stack.here) {
            found.insert(
                None,
                "no agent is running, so crashed instances are not restarted; run `trueup reconcile` to start one"
                    .to_owned(),
            );
        }
        found.into_iter().map(|(address, message)| Problem { address, message }).collect()
    }
}
