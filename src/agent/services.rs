//! Tends one service: gathers the facts, has [`rollout`] decide, and sums up how it stands.

use std::net::Ipv4Addr;

use super::{
    instance_steps::{self, Steps, blame},
    pass::{Obstacle, Pass, Tending},
};
use crate::{
    model::{
        Address, Ask, Entry, Fields, Phase, ProcessState, Record, Revision, StepStatus, fields,
    },
    providers::{
        route,
        service::{self, Halt, Instance, Memory, Port, Refusal, Rollout, Version},
    },
    rollout::{self, Course, Goal, Slot, Stage, Verdict},
    store::Stored,
};

pub fn tend(pass: &mut Pass, address: &Address, tending: &mut Tending) {
    let state = pass.state;
    if pass.resume(tending, state.parts(address)) {
        return;
    }
    let record = state.records.get(address);
    let mut group = pass.group(address);
    let mut memory = Memory::of(&group);
    let needed = record.map_or_else(|| pass.dependent(address), |_| None);
    let desired = match record {
        Some(record) => desired(pass, record, &mut memory),
        None => Err((Phase::Working, "it is being deleted".to_owned())),
    };
    // A version that was applied while it had no instance is the one to hold, although never tried.
    if desired.is_err()
        && state.parts(address).next().is_none()
        && let Ok(applied) = fields::parse::<Version>(&group.inputs)
        && memory.good.as_ref().is_none_or(|good| good.fixed != applied.fixed)
    {
        (memory.good, memory.good_spec) = (Some(applied), None);
    }
    if let Ok((wanted, _)) = &desired {
        let resumed = |halt: &Halt| is_resumed(pass, address, halt.at);
        let anew = memory
            .halted
            .take_if(|halt| halt.attempt != wanted.attempt() || resumed(halt))
            .is_some();
        memory.batch.take_if(|batch| anew || batch.version != wanted.fingerprint());
    }
    let target =
        desired.as_ref().ok().filter(|_| memory.halted.is_none()).map(|(wanted, _)| wanted);
    let version = target.or(memory.good.as_ref()).filter(|_| record.is_some()).cloned();
    let count = match record {
        Some(record) => service::desired(&record.spec),
        // Its instances stay as they are until nothing needs them.
        None if needed.is_some()
            && !pass.is_in_the_way(address)
            && !has_only_stuck_routes(pass, address) =>
        {
            state
                .parts(address)
                .filter_map(|part| part.address.index())
                .max()
                .map_or(0, |last| last + 1)
        }
        None => 0,
    };
    let goal = goal(count, version.as_ref(), target.is_some(), &memory);
    let observe = |entry| observe(pass, entry, version.as_ref(), memory.good.as_ref());
    let instances: Vec<_> = state.parts(address).filter_map(observe).collect();
    let (moves, verdict) = rollout::next(&goal, &instances, pass.now);

    let mut steps = Steps { pass, address, tending, memory, version, trouble: None };
    for step in moves {
        steps.take(step);
    }
    let Steps { mut memory, version, trouble, .. } = steps;
    for entry in state.parts(address) {
        instance_steps::show(pass, entry, tending);
    }
    let Some(record) = record else {
        match needed {
            Some(_) if verdict == Verdict::Working && count == 0 => {}
            Some(obstacle) => tending.stand(obstacle),
            None => pass.dissolve(tending, address),
        }
        return;
    };

    tending.at_count = matches!(verdict, Verdict::Steady | Verdict::Rolling);
    match (trouble, verdict, desired, &memory.halted) {
        (Some(trouble), ..) => tending.stand(trouble),
        (_, Verdict::Working, ..) => {}
        (_, Verdict::Rolling, ..) => tending.stand((Phase::Working, "its rollout goes on".into())),
        (_, Verdict::Ailing { index, reason }, ..) => {
            tending.stand((Phase::Failed, blame(&address.with_part(index), &reason)));
        }
        // What it depends on matters to a rollout, and none is due.
        (_, Verdict::Steady, Err(_), None) if record.is_applied_in(&group) => {
            tending.phase = Phase::Settled;
        }
        (_, _, Err(obstacle), _) => tending.stand(obstacle),
        (_, _, _, Some(halt)) => tending.stand((
            Phase::Failed,
            format!("the rollout stopped, and the last good version stays: {}", halt.reason),
        )),
        (_, _, Ok((_, inputs)), None) => {
            tending.phase = Phase::Settled;
            pass.fulfil(&mut group, record, inputs);
            memory.batch = None;
            if let Some(first) = instances.first() {
                (memory.good, memory.good_spec) = (version.clone(), Some(record.hash.clone()));
                group.outputs = first.port.map(service::outputs).unwrap_or_default();
            }
        }
    }
    if let Some(version) = version.filter(|_| tending.txn.is_empty()) {
        retune(pass, address, tending, &version);
    }
    group.private = fields::of(&memory);
    pass.save(tending, &group);
}

/// A deleted route that cannot reach a balancer holds the instances only until `drain_timeout`.
fn has_only_stuck_routes(pass: &Pass, service: &Address) -> bool {
    let mut dependents = pass.state.entries.values().filter(|it| it.dependencies.contains(service));
    dependents.all(|Stored { value: Entry { address, .. }, .. }| {
        let has_failed = || pass.tended.get(address).is_some_and(|it| it.phase == Phase::Failed);
        address.kind() == route::KIND && !pass.state.records.contains_key(address) && has_failed()
    })
}

fn desired(
    pass: &mut Pass,
    record: &Record,
    memory: &mut Memory,
) -> Result<(Version, Fields), Obstacle> {
    let failed = |cause| (Phase::Failed, cause);
    pass.due_beneath(record).map_or(Ok(()), Err)?;
    let inputs = pass.inputs(record)?;
    let version: Version = fields::parse(&inputs).map_err(failed)?;
    match memory.good.as_ref().filter(|good| good.fixed == version.fixed) {
        None => version.vet(pass.processes.folder()).map_err(failed)?,
        Some(good) if good.health.asks_as(&version.health) => {
            pass.processes.forget_audition(&record.address);
            memory.refused = None;
        }
        Some(_) => audition(pass, &record.address, &version, &mut memory.refused)?,
    }
    Ok((version, inputs))
}

/// Whether someone has asked since `at` for what has failed to be tried again.
fn is_resumed(pass: &Pass, service: &Address, at: Revision) -> bool {
    pass.state.requests_for(service).any(|ask| ask.value == Ask::Resume && ask.revision > at)
}

/// With no healthy instance there is nobody to try the check on, and it is taken on trust, unless
/// it has been refused before. One that instances go by already is past its trial, during which
/// they would be put back on the old.
fn audition(
    pass: &mut Pass,
    service: &Address,
    version: &Version,
    refused: &mut Option<Refusal>,
) -> Result<(), Obstacle> {
    refused.take_if(|it| !it.health.asks_as(&version.health) || is_resumed(pass, service, it.at));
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
        .any(|it| it.version.fixed == version.fixed && it.version.health.asks_as(&version.health));
    if refused.is_none()
        && !is_taken_on
        && let Some((instance, on)) = state.parts(service).find_map(|entry| candidate(entry))
    {
        let result = pass.processes.audition(service, &version.health, on);
        let pending = || (Phase::Working, format!("trying its new health check on {instance}"));
        *refused = result.ok_or_else(pending)?.err().map(|cause| Refusal {
            health: version.health.clone(),
            at: pass.state.revision,
            reason: format!(
                "the old health check stays, as the new one fails on {instance}: {cause}"
            ),
        });
    }
    refused.as_ref().map_or(Ok(()), |refusal| Err((Phase::Failed, refusal.reason.clone())))
}

fn goal(count: u32, version: Option<&Version>, is_desired: bool, memory: &Memory) -> Goal {
    let course = match (version, &memory.good) {
        (None, _) => Course::Stranded,
        _ if !is_desired => Course::Holding,
        (Some(new), Some(good)) if (&new.fixed, &new.restarts) != (&good.fixed, &good.restarts) => {
            Course::Trying { fallback: new.fixed.port == good.fixed.port }
        }
        _ => Course::Rolling,
    };
    // A rollout that only has to wait keeps what it has done.
    let batch = memory.batch.as_ref().filter(|_| is_desired || memory.halted.is_some());
    Goal {
        count,
        course,
        first_port: version.and_then(|version| version.fixed_port(0)),
        stop_first: version.is_some_and(|version| version.rollout.stop_first),
        batch_replaces: batch.is_some_and(|batch| batch.replaces),
        batch_size: version.map_or(1, |version| version.rollout.batch),
        batch: batch.map(|batch| batch.indices.clone()).unwrap_or_default(),
        timeout: version.map_or(Rollout::default().timeout.0, Version::start_timeout),
        min_healthy: version.map(Version::min_healthy).unwrap_or_default(),
    }
}

fn observe(
    pass: &Pass,
    entry: &Stored<Entry>,
    current: Option<&Version>,
    good: Option<&Version>,
) -> Option<rollout::Instance> {
    let kept = pass.processes.get(entry)?;
    let (instance, index) = (kept.instance.as_ref()?, entry.address.index()?);
    let runs = |version: Option<&Version>| version.is_some_and(|it| it.is_run_by(instance, index));
    let service = entry.address.name();
    Some(rollout::Instance {
        slot: Slot { index, generation: entry.generation },
        current: runs(current),
        proven: runs(good),
        port: instance.port,
        stage: match &entry.step {
            Some(step) if step.status == StepStatus::Deleting => Stage::Deleting(step.since),
            Some(step) => Stage::Creating(step.since),
            None if entry.problems.is_empty() => Stage::Settled,
            None => Stage::Flawed,
        },
        process: kept.supervisor.report(),
        joined: kept.listen.is_none_or(|endpoint| pass.links.have_joined(service, endpoint)),
        shut_out: kept.listen.and_then(|endpoint| pass.links.shutting_out(service, endpoint)),
        held: kept.listen.and_then(|endpoint| {
            pass.links.holders(service, endpoint).map(|(_, patience)| patience).max()
        }),
    })
}

/// Passes on what needs no restart: new health checks and ways of stopping, and another automatic
/// port where one has been taken, as it may be after a reboot.
fn retune(pass: &mut Pass, address: &Address, tending: &mut Tending, version: &Version) {
    let state = pass.state;
    for entry in state.parts(address).filter(|entry| !state.claims.contains_key(&entry.address)) {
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
            && let Ok(port) = pass.processes.free_port(Ipv4Addr::LOCALHOST.into())
        {
            (new.port, differs) = (Some(port), true);
        }
        if differs {
            pass.save(tending, &Entry { inputs: fields::of(&new), ..entry.value.clone() });
        }
    }
}
