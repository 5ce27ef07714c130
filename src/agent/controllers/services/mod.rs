//! Reconciles one service: gathers its state, lets [`rollout`] decide the moves, and reports the
//! status.

mod autoscalers;
mod comparisons;
mod guard;
mod instances;
mod preflights;
mod reloads;
mod status;
mod steps;
mod trials;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use self::{
    autoscalers::Autoscalers,
    comparisons::Comparisons,
    guard::Guard,
    instances::{observe, update_in_place},
    preflights::Preflights,
    reloads::Reloads,
    status::{Outcome, conclude},
    steps::Steps,
    trials::HealthCheckTrials,
};
use super::{
    Controller,
    clusters::{self, Clusters},
    context::{Blocker, Context, Reconciled},
};
use crate::{
    agent::{
        supervisor::SupervisorContext,
        workers::{WorkerSet, Workers},
        writer::Writer,
    },
    engine::resolve,
    kinds::{
        placement,
        service::{self, Halt, Label, Restarts, RolloutState, Version},
    },
    model::{Address, Entry, Fields, Phase, ProcessState, Record, Timestamp, fields},
    rollout::{self, Goal, Move, Verdict, VersionChoice},
    runtime::spec::{self, Rollout},
    store::{Stored, Txn},
};

pub struct Services {
    checks: Checks,
    clusters: Clusters,
    comparisons: Comparisons,
    autoscalers: Autoscalers,
}

/// What a new version has to pass before it is wanted.
struct Checks {
    trials: HealthCheckTrials,
    preflights: Preflights,
}

impl Services {
    pub fn new(context: &Arc<SupervisorContext>, writer: &Arc<Writer>) -> Self {
        Self {
            checks: Checks {
                trials: Workers::new(&context.wake),
                preflights: Workers::new(&context.wake),
            },
            clusters: Clusters::new(context, writer),
            comparisons: Workers::new(&context.wake),
            autoscalers: Workers::new(&context.wake),
        }
    }
}

impl Controller for Services {
    fn kind(&self) -> &str {
        service::KIND
    }

    fn begin_round(&mut self, cx: &Context) {
        comparisons::update(cx, &mut self.comparisons);
    }

    fn reconcile(&mut self, cx: &mut Context, address: &Address, out: &mut Reconciled) {
        if cx.place.is_cluster() {
            clusters::reconcile(cx, &mut self.clusters, address, out);
        } else {
            reconcile(cx, &mut self.checks, address, out);
        }
        autoscalers::reconcile(cx, &mut self.autoscalers, address, out);
    }

    fn publish(&self, cx: &Context, txn: &mut Txn) {
        self.clusters.publish(cx, txn);
        comparisons::publish(cx, &self.comparisons, txn);
    }

    fn workers(&mut self) -> Vec<&mut dyn WorkerSet> {
        vec![
            &mut self.checks.trials,
            &mut self.checks.preflights,
            &mut self.clusters.workers,
            &mut self.comparisons,
            &mut self.autoscalers,
        ]
    }
}

fn reconcile(cx: &mut Context, checks: &mut Checks, address: &Address, out: &mut Reconciled) {
    let state = cx.state;
    let record = state.records.get(address).map(|record| &record.value);
    if cx.place.is_host() && record.is_some() && state.entry(address).is_none() {
        return cx.save(out, &cx.group(address));
    }
    if cx.resume(out, state.parts(address)) {
        return;
    }
    let mut placement_entry = cx.placement_entry(address);
    let mut rollout_state = RolloutState::of(&placement_entry);
    let needed = record.map_or_else(|| cx.dependent(address), |_| None);
    let placed = record.filter(|record| record.places().contains(&cx.place));
    let desired = match placed {
        Some(_) => desired(cx, checks, &state.records[address], &mut rollout_state),
        None => Err((Phase::Working, "being removed from this host".to_owned())),
    };
    let restarted = restart_of_good(placed, &desired, &rollout_state);
    let wanted = desired.as_ref().ok().map(|(wanted, _)| wanted.clone()).or(restarted.clone());
    drop_obsolete_rollout_state(cx, &placement_entry, &mut rollout_state, wanted.as_ref());
    let mut guard = Guard::stored(cx, address);
    if let (Some(record), Ok((wanted, inputs))) = (record, &desired) {
        guard.advance(cx, record, (wanted, inputs), &rollout_state);
        guard.share_failure(wanted, &mut placement_entry, &mut rollout_state);
    }
    let target = wanted.as_ref().filter(|_| rollout_state.halted.is_none());
    let mut version = target.or(rollout_state.good.as_ref()).filter(|_| placed.is_some()).cloned();
    // `reload` also reaches instances that a failed deploy has left on the good version.
    if let Some((version, record)) = version.as_mut().zip(record) {
        version.reloading.reloads = record.extra[spec::RELOADS].as_u64();
    }
    let indices = match record {
        Some(record) => placement::indices(state, record, &cx.place),
        // Its instances keep running until nothing depends on them.
        None if needed.is_some()
            && !cx.holds_needed_port(address)
            && !cx.holds_needed_volume(address)
            && !cx.has_only_stuck_routes(address) =>
        {
            cx.instances(address).filter_map(|part| part.address.index()).collect()
        }
        None => BTreeSet::new(),
    };
    let goal = Goal {
        canaries: guard.canaries(cx, address).filter(|_| target.is_some()),
        reverts: target.is_none()
            && wanted.as_ref().is_some_and(|it| it.rollout.revert || guard.fails_requests()),
        ..goal(indices, version.as_ref(), target.is_some(), &rollout_state)
    };
    let is_emptying = goal.indices.is_empty();
    let mut steps = Steps { cx, address, out, rollout_state, version, blocker: None };
    let (verdict, first) = advance(&mut steps, record, goal, &guard);
    let Steps { mut rollout_state, version, blocker, .. } = steps;
    let Some(record) = record else {
        match needed {
            Some(_) if verdict == Verdict::Working && is_emptying => {}
            Some(blocker) => out.report(blocker),
            None => cx.remove_group(out, address),
        }
        return;
    };
    cx.remove_empty_placements(out, record);
    if placed.is_none() {
        // This place is finished with the service once none of its instances is left here.
        if let Some(blocker) = blocker {
            out.report(blocker);
        }
        return cx.save(out, &cx.group(address));
    }
    if let Some((wanted, halt)) = target.zip(rollout_state.halted.as_ref()) {
        guard.note_halt(cx, wanted, halt);
    }
    let reloads = version.as_ref().map(|it| Reloads::of(cx, address, it)).unwrap_or_default();
    let outcome = Outcome { verdict, desired, restarted, reload: reloads.status, first };
    conclude(cx, (record, &guard), outcome, (&mut placement_entry, &mut rollout_state), out);
    blocker.filter(|_| !out.phase.is_stuck()).into_iter().for_each(|it| out.report(it));
    if let Some(version) = version.filter(|_| out.txn.is_empty()) {
        update_in_place(cx, address, out, (&version, &reloads.waiting));
    }
    placement_entry.private = fields::of(&rollout_state);
    cx.save(out, &placement_entry);
    guard.save(cx, address, out);
}

/// Returns the good version with the record's restart counter, if a restart was requested while
/// something such as a failed migration holds up the next version.
fn restart_of_good(
    record: Option<&Record>,
    desired: &Result<(Version, Fields), Blocker>,
    rollout_state: &RolloutState,
) -> Option<Version> {
    desired.as_ref().err().filter(|(phase, _)| phase.is_stuck())?;
    let restarts = Restarts::of(record?);
    let good = rollout_state.good.as_ref().filter(|good| good.restarts != restarts)?;
    Some(Version { restarts, ..good.clone() })
}

/// Drops the rollout state that the `wanted` version makes obsolete.
fn drop_obsolete_rollout_state(
    cx: &Context,
    placement_entry: &Entry,
    rollout_state: &mut RolloutState,
    wanted: Option<&Version>,
) {
    let service = placement_entry.address.root();
    if let Some(wanted) = wanted {
        let good = rollout_state.good.as_ref();
        let is_over =
            |halt: &mut Halt| !halt.is_about(wanted, good) || cx.is_resumed(&service, halt.at);
        let anew = rollout_state.halted.take_if(is_over).is_some();
        rollout_state.batch.take_if(|batch| anew || batch.version != wanted.fingerprint());
    } else if cx.instances(&service).next().is_none()
        && let Ok(applied) = version_of(cx, &placement_entry.inputs)
        && rollout_state.good.as_ref().is_none_or(|good| good.fixed != applied.fixed)
    {
        // A version applied with zero instances becomes the fallback, although it has never run.
        (rollout_state.good, rollout_state.good_spec) = (Some(applied), None);
    }
}

/// Makes the next moves. Returns the rollout's status and the first instance.
fn advance(
    steps: &mut Steps,
    record: Option<&Record>,
    mut goal: Goal,
    guard: &Guard,
) -> (Verdict, Option<rollout::Instance>) {
    let (cx, address) = (&*steps.cx, steps.address);
    let (version, good) = (steps.version.as_ref(), steps.rollout_state.good.as_ref());
    let bindings = cx.bindings_of(address);
    let mut instances = Vec::new();
    for entry in cx.instances(address) {
        match record.and_then(|record| cx.handover(record, entry)) {
            Some(blocker) => steps.blocker = Some(blocker),
            None => instances.extend(observe(cx, (&bindings, guard), entry, version, good)),
        }
    }
    let is_new = goal.version_choice != VersionChoice::Holding && !has_rolled_out_before(steps);
    put_on_trial(&mut instances, is_new, version.map(Version::trial).unwrap_or_default(), cx.now);
    if guard.holds && goal.version_choice != VersionChoice::Holding {
        instances.iter_mut().filter(|it| it.current).for_each(|it| it.on_trial = true);
    }
    let taking_turns = record.filter(|_| goal.stops_old_first() && cx.place.is_host());
    if let Some(blocker) =
        taking_turns.and_then(|record| cx.rollout_turn_blocker(record, goal.batch_replaces))
        && goal.version_choice != VersionChoice::Holding
        && instances.iter().any(|instance| !instance.current)
    {
        (goal.may_begin, steps.blocker) = (false, Some(blocker));
    }
    let busy: BTreeMap<_, _> = cx.busy_elsewhere(address).collect();
    let (moves, verdict) = rollout::next(&goal, &instances, cx.now);
    for step in moves {
        match (&step, step.index()) {
            (Move::Batch { replaces: true, .. }, _) => {
                if let Some(record) = taking_turns {
                    steps.cx.take_turn(steps.out, record);
                }
            }
            (
                Move::Start(_) | Move::FallBack(_) | Move::Retire(_) | Move::MarkRecovered(_),
                Some(index),
            ) if busy.contains_key(&index) => {
                steps.blocker = busy.get(&index).cloned();
                continue;
            }
            (_, Some(_)) if steps.cx.is_full(steps.out) => continue,
            _ => {}
        }
        steps.take(step);
    }
    for entry in steps.cx.instances(address) {
        steps::show(steps.cx, entry, steps.out);
    }
    (verdict, instances.into_iter().next())
}

/// Returns whether a rollout of the current version has completed, here or on the service's other
/// hosts.
fn has_rolled_out_before(Steps { cx, address, rollout_state, version, .. }: &Steps) -> bool {
    let is_good = rollout_state
        .good
        .as_ref()
        .zip(version.as_ref())
        .is_some_and(|(good, it)| good.fingerprint() == it.fingerprint());
    let mut elsewhere = cx.state.parts(address).filter(|it| !it.group && it.place() != cx.place);
    (is_good && rollout_state.good_spec.is_some())
        || (resolve::is_ready(cx.state, address) && elsewhere.any(|it| it.step.is_none()))
}

/// Marks the instances that must stay healthy for the minimum healthy time: those of a new version
/// until one of them has done so, and any that has been crashing.
fn put_on_trial(
    instances: &mut [rollout::Instance],
    is_new: bool,
    trial: Duration,
    now: Timestamp,
) {
    let has_lasted = |it: &rollout::Instance| {
        it.process.state == ProcessState::Healthy && now.since(it.process.since) >= trial
    };
    let is_untried = is_new && !instances.iter().any(|it| it.current && has_lasted(it));
    for instance in instances.iter_mut().filter(|it| it.current && !trial.is_zero()) {
        instance.on_trial =
            is_untried || (instance.process.is_short_lived && !has_lasted(instance));
    }
}

/// Returns the version as it runs in this place.
fn version_of(cx: &Context, inputs: &Fields) -> Result<Version, String> {
    let mut version = Version::of(inputs)?;
    version.fixed.address = placement::address(cx.state, &cx.place);
    Ok(version)
}

fn desired(
    cx: &Context,
    checks: &mut Checks,
    record: &Stored<Record>,
    rollout_state: &mut RolloutState,
) -> Result<(Version, Fields), Blocker> {
    let failed = |cause| (Phase::Failed, cause);
    cx.pending_dependency(record).map_or(Ok(()), Err)?;
    let inputs = cx.inputs(record)?;
    let mut version = version_of(cx, &inputs).map_err(failed)?;
    version.label = Some(label(cx, record, &version, rollout_state.good.as_ref()));
    match rollout_state.good.as_ref().filter(|good| good.fixed == version.fixed) {
        None => {
            version.preflight(cx.processes.folder()).map_err(failed)?;
            let (vault, good) =
                (cx.processes.secrets().vault_for(&inputs), fields::of(&rollout_state.good));
            vault.check_urls(&inputs, &good, spec::syntax).map_err(failed)?;
            preflights::pass(cx, &mut checks.preflights, (record, &version), rollout_state)?;
        }
        Some(good) if good.health.is_same_check(&version.health) => {
            rollout_state.refused = None;
        }
        Some(_) => trials::try_health_check(
            cx,
            &mut checks.trials,
            (&record.address, &version),
            &mut rollout_state.refused,
        )?,
    }
    Ok((version, inputs))
}

/// Returns the label that the version already has, or else a new one.
fn label(
    cx: &Context,
    record: &Stored<Record>,
    version: &Version,
    good: Option<&Version>,
) -> Label {
    let running =
        cx.instances(&record.address).filter_map(|it| cx.processes.get(it)?.instance.as_ref());
    let known = good.into_iter().chain(running.map(|instance| &instance.version));
    if let Some(label) =
        known.filter(|it| it.fixed == version.fixed).find_map(|it| it.label.clone())
    {
        return label.with_vars(record);
    }
    let previous = good.filter(|good| good.fixed != version.fixed);
    Label::new(record, previous.is_some(), previous.and_then(|it| it.label.as_ref()))
}

fn goal(
    indices: BTreeSet<u32>,
    version: Option<&Version>,
    is_desired: bool,
    rollout_state: &RolloutState,
) -> Goal {
    let version_choice = match (version, &rollout_state.good) {
        (None, _) => VersionChoice::NoVersion,
        _ if !is_desired => VersionChoice::Holding,
        (Some(new), Some(good)) if (&new.fixed, &new.restarts) != (&good.fixed, &good.restarts) => {
            VersionChoice::Trying { fallback: new.fixed.port == good.fixed.port }
        }
        _ => VersionChoice::Rolling,
    };
    // A rollout that is merely waiting keeps its progress.
    let batch =
        rollout_state.batch.as_ref().filter(|_| is_desired || rollout_state.halted.is_some());
    Goal {
        indices,
        may_begin: true,
        version_choice,
        first_port: version.and_then(|version| version.fixed_port(0)),
        stop_first: version.is_some_and(Version::stops_first),
        batch_replaces: batch.is_some_and(|batch| batch.replaces),
        batch_size: version.map_or(1, |version| version.rollout.batch),
        batch: batch.map(|batch| batch.indices.clone()).unwrap_or_default(),
        canaries: None,
        is_halted: rollout_state.halted.is_some(),
        reverts: false,
        timeout: version.map_or(Rollout::default().timeout.0, Version::start_timeout),
        min_healthy: version.map(Version::min_healthy).unwrap_or_default(),
    }
}
