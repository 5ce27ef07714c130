//! Reconciles one service in one cluster: computes what the cluster should run, and reports the
//! status.

mod worker;
mod writes;

use std::{sync::Arc, time::Duration};

use serde::Deserialize;

use self::worker::{ClusterWorker, Desired, Placement, Status};
use super::context::{Blocker, Context, Reconciled, placements};
use crate::{
    agent::{reports, supervisor::SupervisorContext, workers::Workers, writer::Writer},
    engine::{Limits, resolve},
    kinds::{cluster, placement, service},
    model::{
        Address, Ask, ClusterReport, Fields, Id, Phase, Place, ProcessState, Record, Span,
        StepState, fields,
    },
    runtime::{
        cluster::{Assignment, Connections, Owner, Workload},
        spec::Rollout,
    },
    store::{Txn, keys},
};

/// Extra time for the cluster to fail a rollout by itself, and possibly roll it back.
const CLUSTER_FAILURE_MARGIN: Duration = Duration::from_secs(5);

/// One worker for each service in each cluster, so that a hung cluster delays no other.
pub struct Clusters {
    pub workers: Workers<Address, Desired, Placement>,
    context: Arc<SupervisorContext>,
    writer: Arc<Writer>,
    connections: Arc<Connections>,
}

impl Clusters {
    pub fn new(context: &Arc<SupervisorContext>, writer: &Arc<Writer>) -> Self {
        let (workers, connections) = (Workers::new(&context.wake), Arc::default());
        Self { workers, context: context.clone(), writer: writer.clone(), connections }
    }

    /// Sets a placement's desired state. Returns its status once the worker has acted on that
    /// state.
    fn want(&mut self, at: &Address, place: &Place, desired: &Desired) -> Option<Status> {
        let Self { workers, context, writer, connections } = self;
        let worker = workers.want(at.clone(), desired.clone(), || {
            let shared = (context.clone(), writer.clone(), connections.clone());
            Placement::new(ClusterWorker::new(shared, at, place))
        });
        worker.start_if_due(|desired, placement| placement.job(desired));
        // A request that disappeared when its command exited needs no new work.
        let is_answered = worker.answered().is_some_and(|old| {
            (&old.assignment, old.is_wanted) == (&desired.assignment, desired.is_wanted)
                && old.asked >= desired.asked
        });
        worker.status.last.clone().filter(|_| is_answered)
    }

    /// Reports each placement's instances. A cluster that cannot be read keeps its last ones.
    pub fn publish(&self, cx: &Context, txn: &mut Txn) {
        let stored = &cx.state.cluster_reports;
        let report = |at: &Address, Status { found, read_error, .. }: &Status| {
            let earlier = || Some(stored.get(at).filter(|_| read_error.is_some())?.members.clone());
            let members = found.as_ref().map(|found| found.members.clone()).or_else(earlier);
            ClusterReport { members: members.unwrap_or_default(), error: read_error.clone() }
        };
        let used = self.workers.all.iter().filter(|(_, worker)| worker.is_used);
        let current = used.map(|(at, it)| (at, it.status.last.as_ref().map(|it| report(at, it))));
        let is_theirs = |at: &Address| reports::is_their_placement(cx.state, cx.here, at);
        reports::sync(txn, (stored, is_theirs), current.collect(), keys::cluster_report);
    }
}

pub fn reconcile(
    cx: &mut Context,
    clusters: &mut Clusters,
    address: &Address,
    out: &mut Reconciled,
) {
    let (state, at) = (cx.state, cx.place.placement_of(address));
    let record = state.records.get(address).map(|record| &record.value);
    if record.is_some() && state.entry(address).is_none() {
        return cx.save(out, &cx.group(address));
    }
    let recorded = state.entry(&at).and_then(|share| Assignment::recorded(share));
    let placed = record.filter(|record| record.places().contains(&cx.place));
    let desired = placed.map(|record| desired(cx, record, recorded.as_ref()));
    let (wanted, blocker) = match (&desired, record) {
        (Some(Ok((assignment, _))), _) => (Some(assignment.clone()), None),
        // Only a new version has to wait; a change of count never does.
        (Some(Err(blocker)), Some(record)) => {
            let instances = count(cx, record);
            (recorded.clone().map(|it| Assignment { instances, ..it }), Some(blocker.clone()))
        }
        (_, record) => {
            let held = match record {
                Some(record) => cx.cluster_handover(record),
                None => cx.dependent(address).filter(|_| !cx.has_only_stuck_routes(address)),
            };
            (recorded.clone().filter(|_| held.is_some()), held)
        }
    };
    let Some(watched) = wanted.clone().or(recorded.clone()) else {
        return match (
            blocker.or_else(|| record.map_or_else(|| cx.dependent(address), |_| None)),
            record,
        ) {
            (Some(blocker), _) => out.report(blocker),
            (None, None) => cx.remove_group(out, address),
            (None, Some(_)) => cx.save(out, &cx.group(address)),
        };
    };
    let asked = |kinds: &[Ask]| {
        state
            .requests_for(address)
            .filter(|it| kinds.contains(&it.value))
            .map(|it| it.revision)
            .max()
    };
    let of_cluster = cx.place.address();
    let stated = Limits::default().stated(
        state.records.get(of_cluster).map(|it| &**it),
        state.entry(of_cluster).map(|it| &**it),
    );
    let target = Desired {
        is_due: wanted != recorded || state.in_flight(&at).is_some(),
        is_wanted: wanted.is_some(),
        keeps_workload: recorded.as_ref().is_some_and(|made| is_attached_to(cx, made)),
        assignment: watched,
        adopts: record.is_some_and(Record::adopts),
        asked: state.asked(address),
        repair: asked(&[Ask::Repair, Ask::Retry]),
        resume: asked(&[Ask::Resume]),
        timeout: stated.unwrap_or(cluster::TIMEOUT),
    };
    let status = clusters.want(&at, &cx.place, &target);
    if let Some(open) = state.in_flight(&at).filter(|open| !state.is_interrupted(open)) {
        out.show(open, StepState::Running, None);
    }
    let Some(status) = status else { return };
    match (&status.error, target.is_due) {
        (Some(error), _) => return out.report((Phase::Failed, error.clone())),
        (None, true) => return,
        (None, false) => {}
    }
    let is_up = update_status(cx, address, &target.assignment, &status, out);
    let Some(mut share) = state.entry(&at).filter(|_| is_up).map(|it| it.value.clone()) else {
        return;
    };
    match (desired, placed, blocker) {
        (Some(Ok((_, inputs))), Some(record), _) => {
            placements::mark_placement_applied(&mut share, record, &inputs);
            cx.save(out, &share);
            cx.remove_empty_placements(out, record);
            cx.mark_applied_if_complete(out, record, inputs);
        }
        (_, Some(record), Some(_)) if record.is_applied_in(&share) => {}
        (.., Some(blocker)) => out.report(blocker),
        _ => {}
    }
}

fn count(cx: &Context, record: &Record) -> u32 {
    placement::indices(cx.state, record, &cx.place).iter().map(|_| 1).sum()
}

fn desired(
    cx: &Context,
    record: &Record,
    recorded: Option<&Assignment>,
) -> Result<(Assignment, Fields), Blocker> {
    cx.pending_dependency(record).map_or(Ok(()), Err)?;
    let inputs = cx.inputs(record)?;
    let cluster = resolve::settled(cx.state, cx.place.address()).map(|it| it.inputs.clone());
    let stack = recorded.map(|it| it.owner.stack).or(cx.state.mark).unwrap_or(Id(0));
    let owner = Owner { stack, placement: cx.place.placement_of(&record.address) };
    Ok((Assignment::new(owner, &inputs, cluster.unwrap_or_default(), count(cx, record)), inputs))
}

/// Returns whether a service now attaches to the workload that this one created, which must then be
/// kept.
fn is_attached_to(cx: &Context, made: &Assignment) -> bool {
    let mut all = cx.state.records_of(service::KIND);
    all.any(|it| {
        it.spec.get("attach").is_some_and(|name| *name == made.name)
            && it.places().contains(&cx.place)
    })
}

/// Sets the status. Returns whether everything that the cluster should run is healthy and in the
/// balancers.
fn update_status(
    cx: &Context,
    service: &Address,
    assignment: &Assignment,
    status: &Status,
    out: &mut Reconciled,
) -> bool {
    let (name, noun) = (&assignment.name, status.noun);
    let Some(found) = &status.found else {
        let remedy = if assignment.workload.is_some() {
            "; run `trueup reconcile` to recreate it"
        } else {
            ""
        };
        out.report((Phase::Failed, format!("{noun} {name} is missing{remedy}")));
        return false;
    };
    let (count, healthy) = (found.count as usize, found.healthy());
    let bindings = cx.bindings_of(service);
    let serving = found.members.iter().filter(|it| it.state == ProcessState::Healthy);
    let has_joined = |at| bindings.have_joined(at);
    let are_up = healthy == count && found.members.len() == count;
    out.at_count = are_up && serving.filter_map(|member| member.endpoint).all(has_joined);
    let workload = assignment.workload.as_ref().and_then(|it| fields::parse::<Workload>(it).ok());
    let stated = cx.state.records.get(service).and_then(|it| it.spec.get("rollout"));
    let stated = stated.and_then(|it| Rollout::deserialize(it).ok()).unwrap_or_default();
    let deadline =
        workload.as_ref().map_or(stated.timeout.0, |it| it.deadline() + CLUSTER_FAILURE_MARGIN);
    let failure = if workload.is_some() && found.version != assignment.version() {
        Some(format!(
            "{noun} {name} is not running this version: it was rolled back or stopped in the cluster"
        ))
    } else if out.at_count && (workload.is_none() || found.is_rolled_out) {
        out.phase = Phase::Settled;
        out.message = (found.count != assignment.instances).then(|| {
            format!("scaled to {count} outside trueup (desired {})", assignment.instances)
        });
        return true;
    } else {
        let late = format!("{healthy} of {count} ready; no progress for {}", Span(deadline));
        found.failure.clone().or((status.since.elapsed() >= deadline).then_some(late))
    };
    let failure_reason = found.members.iter().find_map(|it| {
        Some(format!(
            "; {}: {} (see `trueup logs {}`)",
            it.handle(),
            it.reason.as_ref()?,
            service.name()
        ))
    });
    if let Some(failure) = failure {
        out.report((Phase::Failed, failure + &failure_reason.unwrap_or_default()));
    }
    false
}
