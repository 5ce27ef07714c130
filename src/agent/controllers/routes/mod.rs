//! Reconciles one route: computes each balancer's desired members, and reports the combined status.

mod certificates;
mod index;
pub mod members;
mod probes;
mod url;

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use serde_json::json;

use self::{
    certificates::Certificates,
    index::{RouteIndex, successors},
    probes::Probes,
    url::url,
};
use super::{
    Controller,
    bindings::{Desired, DrainingMembers, Progress},
    context::{Blocker, Context, Reconciled},
};
use crate::{
    agent::{
        reports,
        supervisor::SupervisorContext,
        workers::{WorkerSet, Workers},
        writer::Writer,
    },
    engine::{Limits, resolve},
    kinds::{
        balancer, placement,
        route::{self, RouteBinding, Spec},
        service,
    },
    model::{
        Address, Endpoints, Entry, Phase, ProcessState, Record, Revision, StepStatus, Timestamp,
        fields,
    },
    store::{Txn, keys},
};

/// How long a balancer that reloads waits for more instances, so as to add them all in one write.
const MEMBER_BATCH_WINDOW: Duration = Duration::from_secs(1);
/// How long a TCP route may wait for its port, which an instance may just have given up.
const PORT_FREED_WITHIN: Duration = Duration::from_secs(3);

pub struct Routes {
    probes: Probes,
    certificates: Certificates,
    /// Since when each TCP route has been without its port.
    lacks_port: BTreeMap<Address, Timestamp>,
    /// The index of the route records, built on first use at each revision.
    index: (Revision, OnceCell<RouteIndex>),
}

impl Routes {
    pub fn new(context: &Arc<SupervisorContext>, writer: &Arc<Writer>) -> Self {
        let (probes, certificates) =
            (Workers::new(&context.wake), Certificates::new(context, writer));
        Self { probes, certificates, lacks_port: BTreeMap::new(), index: Default::default() }
    }

    /// Returns what keeps a route whose bindings are in sync from working on this agent's balancers.
    fn blocker(&mut self, cx: &Context, record: &Record, is_changing: bool) -> Option<Blocker> {
        let reports = || route::bindings(record).filter_map(|at| cx.bindings.report(&at));
        let problem =
            reports().find_map(|it| Some(format!("{}: {}", it.name(), it.problem.as_ref()?)));
        let earlier = self.lacks_port.remove(&record.address).filter(|_| !is_changing);
        let Some(problem) = problem else {
            return self.certificates.blocker(cx, record, reports());
        };
        let since = earlier.unwrap_or(cx.now);
        self.lacks_port.insert(record.address.clone(), since);
        let may_pass =
            record.spec.contains_key("listen") && cx.now.since(since) < PORT_FREED_WITHIN;
        Some((if may_pass { Phase::Working } else { Phase::Failed }, problem))
    }
}

impl Controller for Routes {
    fn kind(&self) -> &str {
        route::KIND
    }

    fn begin_round(&mut self, cx: &Context) {
        self.certificates.advance(cx);
    }

    fn reconcile(&mut self, cx: &mut Context, address: &Address, out: &mut Reconciled) {
        if self.index.0 != cx.state.revision {
            self.index = (cx.state.revision, OnceCell::new());
        }
        reconcile(cx, self, address, out);
        self.certificates.next_due(address).into_iter().for_each(|at| out.wake_by(at));
    }

    fn publish(&self, cx: &Context, txn: &mut Txn) {
        let state = cx.state;
        let is_theirs = |at: &Address| {
            let route = state.records.get(&at.root());
            let is_wanted = route.is_some_and(|it| route::bindings(it).any(|it| it == *at));
            let wanted = || placement::of_binding(state, at).filter(|_| is_wanted);
            let place = state.entry(at).map(|entry| entry.place()).or_else(wanted);
            place.is_some_and(|it| !placement::is_ours(state, cx.here, &it))
        };
        reports::sync(txn, (&state.targets, is_theirs), cx.bindings.reports(), keys::target);
        self.certificates.remove_unused(cx, txn);
    }

    fn runs_without_store(&self) -> bool {
        true
    }

    fn workers(&mut self) -> Vec<&mut dyn WorkerSet> {
        vec![&mut self.probes, self.certificates.workers()]
    }
}

fn reconcile(cx: &mut Context, routes: &mut Routes, address: &Address, out: &mut Reconciled) {
    let state = cx.state;
    let record = state.records.get(address);
    let spec = record.and_then(|record| fields::parse::<Spec>(&record.spec).ok());
    let mut group = cx.group(address);
    if record.is_some() && state.entry(address).is_none() {
        return cx.save(out, &group);
    }
    if follow_balancers(cx, address, out) {
        return cx.bindings.keep_all_of(address);
    }
    // A blocked route keeps its existing bindings up to date, but creates and removes none.
    let frozen = match record.zip(spec.as_ref()) {
        Some((record, spec)) => {
            cx.unmet(record.dependencies.iter().filter(|need| !spec.uses(need)))
        }
        None => {
            cx.dependent(address).or_else(|| cx.unmet(successors(cx, &routes.index.1, address)))
        }
    };
    let unmet = frozen.clone().or_else(|| cx.unmet(&record?.dependencies));
    let wanted = spec
        .as_ref()
        .filter(|_| frozen.is_none())
        .map(|spec| wanted(cx, address, spec))
        .unwrap_or_default();
    // An old binding also stays until all its replacements are ready.
    let is_due_here =
        |at: &Address| placement::of_binding(state, at).is_none_or(|it| it == cx.place);
    let is_made = |at| {
        let place = placement::of_binding(state, at);
        state.copies(at).any(|copy| copy.step.is_none() && Some(copy.place()) == place)
    };
    let are_made = wanted.keys().all(is_made);
    let stays = |at| (unmet.is_some() || !are_made) && is_due_here(at);
    let old = (state.parts(address).filter(|entry| entry.place() == cx.place)).map(|entry| {
        (entry.address.clone(), RouteBinding::recorded(entry).filter(|_| stays(&entry.address)))
    });
    let own = wanted.iter().filter(|(at, _)| is_due_here(at));
    let bindings: BTreeMap<_, _> =
        old.chain(own.map(|(at, binding)| (at.clone(), Some(binding.clone())))).collect();

    let (mut pending, mut errors) = (false, Vec::new());
    for (at, binding) in bindings {
        let matters = binding.is_none() || wanted.contains_key(&at);
        // A balancer that moved from another host does not bring its bindings along.
        let status = desired(cx, routes, &at, binding)
            .filter(|_| state.copies(&at).all(|copy| copy.place() == cx.place))
            .map_or(Progress::Pending, |desired| cx.bindings.want(state, &at, desired));
        match status {
            Progress::Pending if matters => pending = true,
            Progress::Failed(error) if matters => {
                errors.push(format!("{}: {error}", at.part().unwrap_or_default()));
            }
            _ => {}
        }
    }
    let service = spec.as_ref().and_then(Spec::service);
    let places = service.and_then(|at| Some(state.records.get(&at)?.places())).unwrap_or_default();
    if let Some(far) =
        places.iter().find(|it| !wanted.is_empty() && members::is_out_of_reach(cx, it))
    {
        errors.push(format!("its service runs on {far}, which has no network address; set `on` for both the service and the balancer"));
    }
    let is_changing = unmet.as_ref().is_some_and(|(phase, _)| *phase == Phase::Working);
    let blocker = if errors.is_empty() {
        record.filter(|_| frozen.is_none()).and_then(|it| routes.blocker(cx, it, is_changing))
    } else {
        Some((Phase::Failed, errors.join("; ")))
    };
    match (record, unmet) {
        _ if pending => {}
        _ if blocker.is_some() => blocker.into_iter().for_each(|it| out.report(it)),
        // A service's rollout does not affect the status of a route that is already applied.
        (Some(record), Some(_)) if record.is_applied_in(&group) => {
            out.phase = Phase::Settled;
        }
        (_, Some(blocker)) => out.report(blocker),
        (None, None) => cx.remove_group(out, address),
        // The agent that creates the last binding marks the route as applied.
        (Some(_), None) if !are_made => out.phase = Phase::Settled,
        (Some(record), None) => match cx.inputs(record) {
            Err(blocker) => out.report(blocker),
            Ok(inputs) => {
                cx.mark_record_applied(&mut group, record, inputs);
                let url = spec.and_then(|spec| url(cx, &spec));
                group.outputs = fields::of(&url.map(|url| json!({ "url": url })));
                out.phase = Phase::Settled;
            }
        },
    }
    if record.is_some() {
        cx.save(out, &group);
    }
}

/// Moves bindings, unchanged, whose balancer has moved to another of this agent's places. Returns
/// whether any moved.
fn follow_balancers(cx: &Context, route: &Address, out: &mut Reconciled) -> bool {
    let state = cx.state;
    for binding in
        state.parts(route).filter(|binding| binding.place() == cx.place && binding.step.is_none())
    {
        let successor = placement::of_binding(state, &binding.address);
        if let Some(successor) =
            successor.filter(|successor| *successor != cx.place && cx.here.serves(successor))
        {
            cx.save(out, &Entry { home: successor.home(), ..binding.value.clone() });
        }
    }
    !out.txn.is_empty()
}

/// Returns the bindings that the spec requires, without members. A binding that switches service
/// keeps the old service until the new one is ready, and then switches in one write.
fn wanted(cx: &Context, route: &Address, spec: &Spec) -> BTreeMap<Address, RouteBinding> {
    let is_ready = spec.service().is_none_or(|service| resolve::is_ready(cx.state, &service));
    let binding = |name: &String| {
        let address = route.with_part(name);
        let new = spec.binding(
            cx.processes.folder(),
            &address,
            fields::parse(&balancer_of(cx, name)?.spec).ok()?,
            Endpoints::new(),
        );
        let old = cx.state.entry(&address).and_then(|entry| RouteBinding::recorded(entry));
        Some((address, old.filter(|old| !is_ready && old.service != new.service).unwrap_or(new)))
    };
    spec.balancers.iter().filter_map(binding).collect()
}

fn balancer_of<'a>(cx: &Context<'a>, name: &str) -> Option<&'a Record> {
    cx.state.records.get(&Address::new(balancer::KIND, name).ok()?).map(|record| &record.value)
}

/// Returns a binding's desired state, or `None` while its balancer has not been created yet.
fn desired(
    cx: &Context,
    routes: &mut Routes,
    at: &Address,
    binding: Option<RouteBinding>,
) -> Option<Desired> {
    let (state, name) = (cx.state, at.part()?);
    let address = Address::new(balancer::KIND, name).ok()?;
    let (record, entry) = (balancer_of(cx, name), state.entry(&address).map(|entry| &entry.value));
    let is_coming = record.is_some_and(|record| record.places().contains(&cx.place))
        && cx.phase_of(&address) == Some(Phase::Working);
    if is_coming && entry.is_none_or(|entry| entry.place() != cx.place) {
        return None;
    }
    let process = entry.and_then(|entry| cx.processes.report(entry));
    let is_up = process.as_ref().is_some_and(|process| process.state == ProcessState::Healthy);
    // During a restart the old process still serves, under the balancer's older entry.
    let may_be_up = (state.copies(&address).filter_map(|copy| cx.processes.report(copy)))
        .any(|it| !matches!(it.state, ProcessState::Stopped | ProcessState::Crashed));
    let recorded = state.entry(at).and_then(|entry| RouteBinding::recorded(entry));
    let mut binding = binding.map(|binding| members::fill(cx, &mut routes.probes, binding));
    // A pause also reaches a binding that is kept as it was.
    if let Some(rule) = binding.as_mut().and_then(|it| it.rule.as_mut()) {
        rule.is_paused = state.records.get(&at.root()).is_some_and(|it| route::is_paused(&it.spec));
    }
    let gathers = binding
        .as_ref()
        .zip(recorded.as_ref())
        .is_some_and(|(new, old)| more_are_coming(cx, old, new));
    let unset = binding
        .as_ref()
        .or(recorded.as_ref())
        .map_or(balancer::TIMEOUT, |binding| binding.balancer.timeout());
    Some(Desired {
        successors: successor_bindings(cx, routes, at, binding.as_ref()),
        binding,
        asked: state.asked(&at.root()),
        process: process.and_then(|process| process.process),
        may_be_up,
        starting: (is_coming && !is_up) || gathers,
        timeout: Limits::default().stated(record, entry).unwrap_or(unset),
        balancer: entry.map(|_| address),
        home: cx.place.home(),
    })
}

/// Returns the desired bindings that take over a pool that this binding is leaving, under another
/// route or another name for the balancer.
fn successor_bindings(
    cx: &Context,
    routes: &mut Routes,
    at: &Address,
    binding: Option<&RouteBinding>,
) -> Vec<RouteBinding> {
    let copies = || cx.state.copies(at).map(|copy| &copy.value);
    let removals =
        DrainingMembers::of(copies()).removals.into_iter().map(|removal| removal.binding);
    let mut left: Vec<_> = copies().filter_map(RouteBinding::recorded).chain(removals).collect();
    left.retain(|old| binding.is_none_or(|binding| !binding.shares_pool(old)));
    let pools: BTreeSet<_> = left.iter().map(|old| &old.pool).collect();
    let index = || routes.index.1.get_or_init(|| RouteIndex::of(cx.state));
    pools
        .into_iter()
        .filter_map(|pool| index().by_pool.get(pool))
        .flatten()
        .flat_map(|(route, spec)| wanted(cx, route, spec))
        .filter(|(other, _)| placement::of_binding(cx.state, other).as_ref() == Some(&cx.place))
        .filter(|(other, successor)| {
            other != at && left.iter().any(|old| old.shares_pool(successor))
        })
        .map(|(_, successor)| members::fill(cx, &mut routes.probes, successor))
        .collect()
}

/// Returns whether a write that only adds members to a non-empty pool should wait for more.
fn more_are_coming(cx: &Context, old: &RouteBinding, new: &RouteBinding) -> bool {
    let Ok(service) = Address::new(service::KIND, &new.service) else { return false };
    let mut steps = cx.state.parts(&service).filter_map(|entry| entry.step.as_ref());
    new.balancer.reloads()
        && !old.members.is_empty()
        && old.members.len() < new.members.len()
        && old.members.is_subset(&new.members)
        && steps.any(|step| {
            step.status == StepStatus::Creating && cx.now.since(step.since) < MEMBER_BATCH_WINDOW
        })
}
