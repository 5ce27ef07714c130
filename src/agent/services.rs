//! Reconciles one service: gathers its state, lets [`rollout`] decide the moves, and reports the
//! status.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    clusters,
    instance_steps::{self, Steps, blame},
    links::ServiceLinks,
    pass::{Obstacle, Pass, Tending},
    shares,
};
use crate::{
    engine::resolve,
    kinds::{
        placement,
        service::{self, Halt, Instance, Memory, Refusal, Version},
    },
    model::{
        Address, Ask, Entry, Fields, Phase, ProcessState, Record, Revision, StepStatus, Timestamp,
        fields,
    },
    rollout::{self, Goal, Move, Slot, Stage, Verdict, VersionChoice},
    runtime::spec::{self, Port, Rollout},
    store::Stored,
};

pub fn tend(pass: &mut Pass, address: &Address, tending: &mut Tending) {
    let state = pass.state;
    let record = state.records.get(address).map(|record| &record.value);
    if pass.place.is_cluster() {
        return clusters::tend(pass, address, tending);
    }
    if pass.place.is_host() && record.is_some() && state.entry(address).is_none() {
        return pass.save(tending, &pass.group(address));
    }
    if pass.resume(tending, state.parts(address)) {
        return;
    }
    let mut share = pass.share(address);
    let mut memory = Memory::of(&share);
    let needed = record.map_or_else(|| pass.dependent(address), |_| None);
    let placed = record.filter(|record| record.places().contains(&pass.place));
    let desired = match placed {
        Some(record) => desired(pass, record, &mut memory),
        None => Err((Phase::Working, "being removed from this host".to_owned())),
    };
    revise(pass, &share, &mut memory, desired.as_ref().ok().map(|(wanted, _)| wanted));
    let target =
        desired.as_ref().ok().filter(|_| memory.halted.is_none()).map(|(wanted, _)| wanted);
    let version = target.or(memory.good.as_ref()).filter(|_| placed.is_some()).cloned();
    let indices = match record {
        Some(record) => placement::indices(state, record, &pass.place),
        // Its instances keep running until nothing depends on them.
        None if needed.is_some()
            && !pass.is_in_the_way(address)
            && !pass.has_only_stuck_routes(address) =>
        {
            pass.instances(address).filter_map(|part| part.address.index()).collect()
        }
        None => BTreeSet::new(),
    };
    let goal = goal(indices, version.as_ref(), target.is_some(), &memory);
    let is_emptying = goal.indices.is_empty();
    let mut steps = Steps { pass, address, tending, memory, version, trouble: None };
    let (verdict, first) = advance(&mut steps, record, goal);
    let Steps { mut memory, version, trouble, .. } = steps;
    let Some(record) = record else {
        match needed {
            Some(_) if verdict == Verdict::Working && is_emptying => {}
            Some(obstacle) => tending.stand(obstacle),
            None => pass.dissolve(tending, address),
        }
        return;
    };
    pass.tidy_shares(tending, record);
    if placed.is_none() {
        // This place is finished with the service once none of its instances is left here.
        if let Some(trouble) = trouble {
            tending.stand(trouble);
        }
        return pass.save(tending, &pass.group(address));
    }

    tending.at_count = matches!(verdict, Verdict::Steady | Verdict::Rolling);
    match (&verdict, desired, &memory.halted) {
        (Verdict::Working, ..) => {}
        (Verdict::Rolling, ..) => tending.stand((Phase::Working, "rollout in progress".into())),
        (Verdict::Unhealthy { index, reason }, ..) => {
            tending.stand((Phase::Failed, blame(&address.with_part(index), reason)));
        }
        // Dependencies matter only for a rollout, and none is pending.
        (Verdict::Steady, Err(_), None) if record.is_applied_in(&share) => {
            tending.phase = Phase::Settled;
        }
        (_, Err(obstacle), _) => tending.stand(obstacle),
        (_, _, Some(halt)) => tending.stand((
            Phase::Failed,
            format!("rollout failed; keeping the last good version: {}", halt.reason),
        )),
        (_, Ok((_, inputs)), None) => {
            (tending.phase, memory.batch) = (Phase::Settled, None);
            if first.is_some() {
                (memory.good, memory.good_spec) = (version.clone(), Some(record.hash.clone()));
            }
            if pass.place.is_host() {
                shares::mark_applied(&mut share, record, &inputs);
                share.inputs.clone_from(&inputs);
                pass.complete(tending, record, inputs);
            } else {
                pass.fulfil(&mut share, record, inputs);
                if let Some(first) = first {
                    share.outputs =
                        first.port.map(service::endpoint).map(service::outputs).unwrap_or_default();
                }
            }
        }
    }
    trouble.filter(|_| !tending.phase.is_stuck()).into_iter().for_each(|it| tending.stand(it));
    if let Some(version) = version.filter(|_| tending.txn.is_empty()) {
        retune(pass, address, tending, &version);
    }
    share.private = fields::of(&memory);
    pass.save(tending, &share);
}

/// Drops the rollout state that the `wanted` version makes obsolete.
fn revise(pass: &Pass, share: &Entry, memory: &mut Memory, wanted: Option<&Version>) {
    let service = share.address.root();
    if let Some(wanted) = wanted {
        let is_over = |halt: &mut Halt| {
            halt.attempt != wanted.attempt() || is_resumed(pass, &service, halt.at)
        };
        let anew = memory.halted.take_if(is_over).is_some();
        memory.batch.take_if(|batch| anew || batch.version != wanted.fingerprint());
    } else if pass.instances(&service).next().is_none()
        && let Ok(applied) = version_of(pass, &share.inputs)
        && memory.good.as_ref().is_none_or(|good| good.fixed != applied.fixed)
    {
        // A version applied with zero instances becomes the fallback, although it has never run.
        (memory.good, memory.good_spec) = (Some(applied), None);
    }
}

/// Makes the next moves. Returns the rollout's status and the first instance.
fn advance(
    steps: &mut Steps,
    record: Option<&Record>,
    mut goal: Goal,
) -> (Verdict, Option<rollout::Instance>) {
    let (pass, address) = (&*steps.pass, steps.address);
    let (version, good) = (steps.version.as_ref(), steps.memory.good.as_ref());
    let links = pass.links_of(address);
    let mut instances = Vec::new();
    for entry in pass.instances(address) {
        match record.and_then(|record| pass.handover(record, entry)) {
            Some(obstacle) => steps.trouble = Some(obstacle),
            None => instances.extend(observe(pass, &links, entry, version, good)),
        }
    }
    let is_new = goal.course != VersionChoice::Holding && !has_worked(steps);
    put_on_trial(&mut instances, is_new, version.map(Version::trial).unwrap_or_default(), pass.now);
    let taking_turns = record.filter(|_| goal.stops_old_first() && pass.place.is_host());
    if let Some(obstacle) = taking_turns.and_then(|record| pass.turn(record, goal.batch_replaces))
        && goal.course != VersionChoice::Holding
        && instances.iter().any(|instance| !instance.current)
    {
        (goal.may_begin, steps.trouble) = (false, Some(obstacle));
    }
    let busy: BTreeMap<_, _> = pass.busy_elsewhere(address).collect();
    let (moves, verdict) = rollout::next(&goal, &instances, pass.now);
    for step in moves {
        match (&step, step.index()) {
            (Move::Batch { replaces: true, .. }, _) => {
                if let Some(record) = taking_turns {
                    steps.pass.take_turn(steps.tending, record);
                }
            }
            (
                Move::Start(_) | Move::FallBack(_) | Move::Retire(_) | Move::Absolve(_),
                Some(index),
            ) if busy.contains_key(&index) => {
                steps.trouble = busy.get(&index).cloned();
                continue;
            }
            (_, Some(_)) if steps.pass.is_full(steps.tending) => continue,
            _ => {}
        }
        steps.take(step);
    }
    for entry in steps.pass.instances(address) {
        instance_steps::show(steps.pass, entry, steps.tending);
    }
    (verdict, instances.into_iter().next())
}

/// Returns whether a rollout of the current version has completed, here or on the service's other
/// hosts.
fn has_worked(Steps { pass, address, memory, version, .. }: &Steps) -> bool {
    let is_good = memory
        .good
        .as_ref()
        .zip(version.as_ref())
        .is_some_and(|(good, it)| good.fingerprint() == it.fingerprint());
    let mut elsewhere =
        pass.state.parts(address).filter(|it| !it.group && it.place() != pass.place);
    (is_good && memory.good_spec.is_some())
        || (resolve::is_ready(pass.state, address) && elsewhere.any(|it| it.step.is_none()))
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
fn version_of(pass: &Pass, inputs: &Fields) -> Result<Version, String> {
    let mut version: Version = fields::parse(inputs)?;
    version.fixed.address = placement::address(pass.state, &pass.place);
    Ok(version)
}

fn desired(
    pass: &mut Pass,
    record: &Record,
    memory: &mut Memory,
) -> Result<(Version, Fields), Obstacle> {
    let failed = |cause| (Phase::Failed, cause);
    pass.due_beneath(record).map_or(Ok(()), Err)?;
    let inputs = pass.inputs(record)?;
    let version = version_of(pass, &inputs).map_err(failed)?;
    match memory.good.as_ref().filter(|good| good.fixed == version.fixed) {
        None => {
            version.preflight(pass.processes.folder()).map_err(failed)?;
            let (vault, good) =
                (pass.processes.keyring().vault_for(&inputs), fields::of(&memory.good));
            vault.check_urls(&inputs, &good, spec::syntax).map_err(failed)?;
        }
        Some(good) if good.health.is_same_check(&version.health) => {
            pass.processes.forget_audition(&record.address);
            memory.refused = None;
        }
        Some(_) => audition(pass, &record.address, &version, &mut memory.refused)?,
    }
    Ok((version, inputs))
}

/// Returns whether a retry of the failure has been requested since revision `at`.
fn is_resumed(pass: &Pass, service: &Address, at: Revision) -> bool {
    pass.state.requests_for(service).any(|ask| ask.value == Ask::Resume && ask.revision > at)
}

/// Tries a changed health check on one healthy instance. If there is none, the check is accepted
/// untested, unless it was rejected before. A check that instances already use is not tried again,
/// since they would revert to the old one during the trial.
fn audition(
    pass: &mut Pass,
    service: &Address,
    version: &Version,
    refused: &mut Option<Refusal>,
) -> Result<(), Obstacle> {
    refused.take_if(|it| {
        !it.health.is_same_check(&version.health) || is_resumed(pass, service, it.at)
    });
    let state = pass.state;
    let candidate = |entry: &Entry| {
        let kept = pass.processes.get(entry)?;
        let (old, report) = (kept.instance.as_ref()?, kept.supervisor.report());
        let is_fit = entry.step.is_none()
            && report.state == ProcessState::Healthy
            && old.version.fixed == version.fixed;
        let process = report.process.filter(|_| is_fit)?;
        let new = Instance { version: version.clone(), port: old.port };
        Some((entry.address.clone(), (new.launch(entry.address.index()?), process)))
    };
    let is_taken_on = (state.parts(service))
        .filter_map(|entry| pass.processes.get(entry)?.instance.as_ref())
        .any(|it| {
            it.version.fixed == version.fixed && it.version.health.is_same_check(&version.health)
        });
    if refused.is_none()
        && !is_taken_on
        && let Some((instance, on)) = state.parts(service).find_map(|entry| candidate(entry))
    {
        let result = pass.processes.audition(service, &version.health, on);
        let pending = || (Phase::Working, format!("testing the new health check on {instance}"));
        *refused = result.ok_or_else(pending)?.err().map(|cause| Refusal {
            health: version.health.clone(),
            at: pass.state.revision,
            reason: format!(
                "the new health check fails on {instance}: {cause}; keeping the old check"
            ),
        });
    }
    refused.as_ref().map_or(Ok(()), |refusal| Err((Phase::Failed, refusal.reason.clone())))
}

fn goal(
    indices: BTreeSet<u32>,
    version: Option<&Version>,
    is_desired: bool,
    memory: &Memory,
) -> Goal {
    let course = match (version, &memory.good) {
        (None, _) => VersionChoice::NoVersion,
        _ if !is_desired => VersionChoice::Holding,
        (Some(new), Some(good)) if (&new.fixed, &new.restarts) != (&good.fixed, &good.restarts) => {
            VersionChoice::Trying { fallback: new.fixed.port == good.fixed.port }
        }
        _ => VersionChoice::Rolling,
    };
    // A rollout that is merely waiting keeps its progress.
    let batch = memory.batch.as_ref().filter(|_| is_desired || memory.halted.is_some());
    Goal {
        indices,
        may_begin: true,
        course,
        first_port: version.and_then(|version| version.fixed_port(0)),
        stop_first: version.is_some_and(Version::stops_first),
        batch_replaces: batch.is_some_and(|batch| batch.replaces),
        batch_size: version.map_or(1, |version| version.rollout.batch),
        batch: batch.map(|batch| batch.indices.clone()).unwrap_or_default(),
        timeout: version.map_or(Rollout::default().timeout.0, Version::start_timeout),
        min_healthy: version.map(Version::min_healthy).unwrap_or_default(),
    }
}

fn observe(
    pass: &Pass,
    links: &ServiceLinks,
    entry: &Stored<Entry>,
    current: Option<&Version>,
    good: Option<&Version>,
) -> Option<rollout::Instance> {
    let kept = pass.processes.get(entry)?;
    let (instance, index) = (kept.instance.as_ref()?, entry.address.index()?);
    let runs = |version: Option<&Version>| version.is_some_and(|it| it.is_run_by(instance, index));
    Some(rollout::Instance {
        slot: Slot { index, generation: entry.generation },
        current: runs(current),
        proven: runs(good),
        on_trial: false,
        port: instance.port,
        stage: match &entry.step {
            Some(step) if step.status == StepStatus::Deleting => Stage::Deleting(step.since),
            Some(step) => Stage::Creating(step.since),
            None if entry.problems.is_empty() => Stage::Settled,
            None => Stage::CreateFailed,
        },
        process: kept.supervisor.report(),
        joined: kept.listen.is_none_or(|at| links.have_joined(at)),
        rejection: kept.listen.and_then(|at| links.shutting_out(at)),
        held: (kept.listen.filter(|_| entry.status() == Some(StepStatus::Deleting)))
            .and_then(|at| links.holders(at).map(|(_, patience)| patience).max()),
    })
}

/// Applies changes that need no restart: health checks, stop settings, and a new automatic port if
/// the old one is taken, as can happen after a reboot.
fn retune(pass: &mut Pass, address: &Address, tending: &mut Tending, version: &Version) {
    let state = pass.state;
    for entry in pass.instances(address).filter(|it| !state.claims.contains_key(&it.address)) {
        let Some((kept, index)) = pass.processes.get(entry).zip(entry.address.index()) else {
            continue;
        };
        let Some(old) = kept.instance.as_ref().filter(|old| version.is_run_by(old, index)) else {
            continue;
        };
        let mut new = Instance { version: version.at(index), port: old.port };
        let mut differs = new != *old;
        if version.fixed.port == Some(Port::Auto)
            && kept.supervisor.report().port_taken == old.port
            && let Ok(port) = pass.free_port(version.ip())
        {
            (new.port, differs) = (Some(port), true);
        }
        if differs && !pass.is_full(tending) {
            pass.save(tending, &Entry { inputs: fields::of(&new), ..entry.value.clone() });
        }
    }
}
