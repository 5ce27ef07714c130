//! The `status` operation: the stored state, checked against the running processes, the balancers
//! and the agents' figures.

mod document;
mod problems;

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, future::join_all};

pub use self::document::Status;
use self::document::{
    AgentStatus, BalancerStatus, Problem, RouteStatus, ServiceStatus, StepInFlight, TargetState,
    TargetStatus,
};
use super::{
    autoscalers::AutoscalerView,
    history,
    instances::{self, InstanceView},
    interruption,
    observer::Observer,
    overrides::{self, variables},
    places::{self, HostStatus},
    rollouts::RolloutView,
    targets,
    tasks::TaskStatus,
    verdict::Verdict,
};
use crate::{
    engine::Limits,
    kinds::{balancer, condition::Condition, placement, route, service, task},
    model::{
        Address, Endpoints, Merged, Place, ProcessState, Record, TargetReport, Timestamp, fields,
        merge,
    },
    monitor::{Figures, Load, Moment, ReportRequest, Sample, Subject},
    ops::{
        remote::{Relay, RemoteRequest},
        stack::{Stack, error::Result, start_agent::own_agent},
    },
    os::{clock, usage},
    store::{State, Stored},
};

/// What a status is made of, besides the state.
struct Findings {
    verdict: Verdict,
    figures: Figures,
    loads: BTreeMap<Address, Load>,
    targets: Vec<TargetReport>,
    balancers: Vec<BalancerStatus>,
    /// `None` for the present, in which reports are checked against the running processes.
    at: Option<Timestamp>,
}

pub async fn status(stack: &Stack, limits: Limits) -> Result<Status> {
    let state = stack.load().await?;
    let routes: BTreeSet<_> =
        state.records_of(route::KIND).map(|record| record.address.clone()).collect();
    let running = state.entries_of(service::KIND).filter(|entry| stack.here.serves(&entry.place()));
    let (ids, running): (Vec<_>, Vec<_>) = running
        .filter_map(|it| Some((it.id(), state.processes.get(&it.id())?.process.clone()?)))
        .unzip();
    let relay = Relay::new(stack);
    let balancers = roots_of(&state, balancer::KIND);
    let (targets, balancers, usage) = tokio::join!(
        targets::check(stack, &relay, &state, &routes, limits).collect::<Vec<_>>(),
        join_all(balancers.iter().map(|at| check_balancer(&relay, &state, at, limits))),
        usage::measure(&running),
    );
    relay.close().await;

    // The agents are asked last, so that they too have met any balancer that hangs.
    let kinds = [service::KIND, route::KIND, balancer::KIND];
    let newest = kinds.iter().flat_map(|kind| state.entries_of(kind)).map(|it| it.revision).max();
    let observer = Observer::new(stack);
    let report =
        observer.report(ReportRequest { fresh_at: Some(newest.unwrap_or_default()) }).await;
    observer.close().await;
    let verdict = Verdict::of(&stack.kinds, &state, &report, clock::now());
    let (mut figures, loads) = (report.figures, report.loads);
    for (id, process) in ids.iter().zip(running) {
        let sample = figures.0.entry(Subject::copy(&id.address, id.generation)).or_default();
        sample.usage = usage.get(&process.pid).copied();
    }
    let mut status = Status::of(
        stack,
        &state,
        Findings { verdict, figures, loads, targets, balancers, at: None },
    );
    if let Err(error) = stack.refuse_if_other_store(false).await {
        status.problems.push(Problem { address: None, message: error.to_string() });
    }
    Ok(status)
}

/// Returns the status as the agents recorded it at a time in the past.
pub async fn status_at(stack: &Stack, at: Timestamp) -> Result<Status> {
    let observer = Observer::new(stack);
    let moment = observer.moment(at).await;
    observer.close().await;
    let moment = moment?;
    let (state, Moment { figures, causes, .. }) = (moment.state()?, moment);
    let verdict = Verdict::recorded(&state, &figures, causes);
    let balancer = |address: &Address| {
        let mut status =
            balancer_status(&state, address, instances::instances(&state, address).pop());
        let cause = verdict.causes.iter().find(|cause| cause.address.as_ref() == Some(address));
        if status.at.is_some() {
            status.set_answer(cause.map(|cause| cause.message.clone()));
        }
        status
    };
    let balancers = roots_of(&state, balancer::KIND).iter().map(balancer).collect();
    // An agent's report lists the changes that it made, which are no longer to be done.
    let (create, destroy) = (Endpoints::new(), Endpoints::new());
    let done = |it: &Stored<TargetReport>| TargetReport {
        create: create.clone(),
        destroy: destroy.clone(),
        ..it.value.clone()
    };
    let targets = state.targets.values().map(done).collect();
    Ok(Status::of(
        stack,
        &state,
        Findings { verdict, figures, loads: BTreeMap::new(), targets, balancers, at: Some(at) },
    ))
}

/// Returns the addresses of a kind, including any that is being deleted and may still be running.
fn roots_of(state: &State, kind: &str) -> BTreeSet<Address> {
    let recorded = state.records_of(kind).map(|record| record.address.clone());
    recorded.chain(state.entries_of(kind).map(|entry| entry.address.root())).collect()
}

fn service_status(
    stack: &Stack,
    state: &State,
    address: Address,
    found: &Findings,
) -> ServiceStatus {
    let with_figures = |instance: InstanceView| {
        let sample = found.figures.get(&instance.subject(&address));
        let usage = sample.and_then(|sample| sample.usage);
        let (cpu_percent, memory_bytes) = usage.map(|it| (it.cpu_percent, it.memory_bytes)).unzip();
        let instance = if found.at.is_none() { instance.confirmed() } else { instance };
        InstanceView {
            traffic: sample.and_then(Sample::traffic),
            cpu_percent,
            memory_bytes,
            ..instance
        }
    };
    let instances: Vec<_> =
        instances::instances(state, &address).into_iter().map(with_figures).collect();
    let desired = state.records.get(&address).map_or(0, |record| placement::due(state, record));
    let (places, ready) = (places::places(state, &address), instances::ready(&instances));
    let traffic = found.figures.traffic(&Subject::of(&address));
    let rollout = RolloutView::of(state, &address);
    let autoscale = state
        .records
        .get(&address)
        .and_then(|it| AutoscalerView::of(it, found.loads.get(&address)));
    let state = match Condition::of(&stack.kinds, state, &address) {
        Condition::InSync if ready < desired as usize => "degraded",
        condition => condition.word(),
    };
    ServiceStatus { address, state, desired, ready, traffic, rollout, autoscale, instances, places }
}

impl Status {
    fn of(stack: &Stack, state: &State, mut found: Findings) -> Self {
        found.targets.sort_by(|a, b| a.address.cmp(&b.address));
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
                undecided: interruption::decision_needed(&stack.kinds, state, entry).is_some(),
            })
        });
        let services = roots_of(state, service::KIND).into_iter();
        let tasks = roots_of(state, task::KIND);
        let mut status = Self {
            name: state.name.clone(),
            environment: stack.folder.environment().map(str::to_owned),
            at: found.at,
            store: stack.location.name(),
            is_shared: stack.location.is_shared(),
            agent: own_agent(state, &stack.here).map(|pid| AgentStatus { pid }),
            hosts: HostStatus::all(state),
            last_apply: state.last_apply.clone(),
            last_rollback: history::rollback_in_effect(state),
            vars: variables(state),
            services: services.map(|at| service_status(stack, state, at, &found)).collect(),
            tasks: tasks
                .iter()
                .map(|at| {
                    TaskStatus::of(&stack.kinds, state, at, found.at.unwrap_or_else(clock::now))
                })
                .collect(),
            routes: state
                .records_of(route::KIND)
                .map(|it| route_status(state, it, &found))
                .collect(),
            balancers: found.balancers,
            verdict: found.verdict,
            steps: steps.collect(),
            overrides: overrides::overrides(&stack.kinds, state.records.values()),
            records: state.records.len(),
            problems: Vec::new(),
        };
        status.problems = problems::find(&status, stack, state);
        status
    }
}

fn spec_of(state: &State, balancer: &Address) -> Option<balancer::Spec> {
    let record = state.records.get(balancer).map(|record| &record.value.spec);
    fields::parse(record.or(state.entry(balancer).map(|entry| &entry.value.inputs))?).ok()
}

/// Returns a balancer's status, as far as its process shows it.
fn balancer_status(
    state: &State,
    address: &Address,
    process: Option<InstanceView>,
) -> BalancerStatus {
    let spec = spec_of(state, address);
    BalancerStatus {
        address: address.clone(),
        kind: spec.as_ref().map_or("", balancer::Spec::kind),
        state: process.as_ref().map_or(ProcessState::Stopped, |process| process.state),
        url: output(state, address, "url"),
        tls_url: output(state, address, "tls_url"),
        pid: process.as_ref().and_then(|process| process.pid),
        at: spec.as_ref().and_then(balancer::Spec::place).map(|(_, place)| place.to_owned()),
        error: process.and_then(|process| process.reason),
    }
}

impl BalancerStatus {
    /// A balancer that trueup does not run is healthy if it answers.
    fn set_answer(&mut self, error: Option<String>) {
        self.state = if error.is_some() { ProcessState::Unhealthy } else { ProcessState::Healthy };
        self.error = error;
    }
}

async fn check_balancer(
    relay: &Relay,
    state: &State,
    address: &Address,
    limits: Limits,
) -> BalancerStatus {
    let process = instances::instances(state, address).pop().map(InstanceView::confirmed);
    let mut status = balancer_status(state, address, process);
    if let Some(spec) = spec_of(state, address).filter(|spec| !spec.is_builtin()) {
        let record = state.records.get(address).map(|record| &record.value);
        let limit = limits.stated(record, None).unwrap_or(balancer::TIMEOUT);
        let place = placement::all(state, address).pop_first().unwrap_or_else(Place::local);
        let order = RemoteRequest::Ping { address: address.clone(), spec: spec.into(), limit };
        status.set_answer(relay.ask::<()>(&place, order, limit).await.err());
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

fn output(state: &State, address: &Address, name: &str) -> Option<String> {
    Some(state.entry(address)?.outputs.get(name)?.as_str()?.to_owned())
}

fn route_status(state: &State, record: &Record, found: &Findings) -> RouteStatus {
    let route = &record.address;
    let reports = || found.targets.iter().filter(|report| report.address.is_within(route));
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
        traffic: found.figures.traffic(&Subject::of(&report.address)),
    };
    RouteStatus {
        address: route.clone(),
        serving: if let Merged::Serving(endpoints) = &merged {
            Some(by_address(endpoints))
        } else {
            None
        },
        balancers: reports().map(target).collect(),
        url: output(state, route, "url"),
        instead: route::instead_of_service(&record.spec),
        paused: route::is_paused(&record.spec),
        maintenance: route::is_in_maintenance(&record.spec),
        certificates: route::certificates::of(state, record, reports()),
        traffic: found.figures.traffic(&Subject::of(route)),
        merged,
    }
}
