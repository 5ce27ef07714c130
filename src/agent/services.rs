//! Tends one service: gathers the facts, has [`rollout`] decide, and sums up how it stands.

use std::time::Duration;

use super::{
    instance_steps::{Halt, Memory, Steps, blame, waiting_note},
    pass::{Pass, Tending},
};
use crate::{
    model::{Address, Ask, Entry, Phase, StepStatus, fields},
    providers::service::{self, Instance, Rollout, Version},
    rollout::{self, Goal, Slot, Stage, Verdict},
    store::Stored,
};

/// For which a new version with no health check has to stay alive, unless its spec says otherwise.
const MIN_ALIVE: Duration = Duration::from_secs(1);

pub fn tend(pass: &mut Pass, address: &Address, tending: &mut Tending) {
    let state = pass.state;
    if pass.resume(tending, state.parts(address)) {
        return;
    }
    let record = state.records.get(address);
    let mut group = pass.group(address);
    let mut memory: Memory = fields::parse(&group.private).unwrap_or_default();
    let needed = record.map_or_else(|| pass.dependent(address), |_| None);
    let desired = match record {
        Some(record) => pass.inputs(record).and_then(|inputs| {
            Ok((fields::parse::<Version>(&inputs).map_err(|cause| (Phase::Failed, cause))?, inputs))
        }),
        None => Err((Phase::Working, "it is being deleted".to_owned())),
    };
    if let Ok((wanted, _)) = &desired {
        let resumed = |halt: &Halt| {
            state.requests_for(address).any(|ask| ask.value == Ask::Retry && ask.revision > halt.at)
        };
        memory.halted.take_if(|halt| halt.version != wanted.fingerprint() || resumed(halt));
    }
    let target =
        desired.as_ref().ok().filter(|_| memory.halted.is_none()).map(|(wanted, _)| wanted);
    let version = target.or(memory.good.as_ref()).filter(|_| record.is_some()).cloned();
    let count = match record {
        Some(record) => service::desired(&record.spec),
        // Its instances stay as they are until nothing needs them.
        None if needed.is_some() && !pass.is_in_the_way(address) => state
            .parts(address)
            .filter_map(|part| part.address.index())
            .max()
            .map_or(0, |last| last + 1),
        None => 0,
    };
    let settings: Rollout = record
        .and_then(|record| serde_json::from_value(record.spec.get("rollout")?.clone()).ok())
        .unwrap_or_default();
    let goal = goal(count, version.as_ref(), target.is_some(), &memory, settings);
    let instances: Vec<_> = state.parts(address).filter_map(|entry| observe(pass, entry)).collect();
    let (moves, verdict) = rollout::next(&goal, &instances, pass.now);

    let mut steps = Steps { pass, address, tending, memory, version, trouble: None };
    for step in moves {
        steps.take(step);
    }
    let Steps { mut memory, version, trouble, .. } = steps;
    for entry in state.parts(address) {
        tending.show(entry, waiting_note(pass, entry));
    }
    let Some(record) = record else {
        match needed {
            Some(_) if verdict == Verdict::Working && count == 0 => {}
            Some(obstacle) => tending.stand(obstacle),
            None => pass.dissolve(tending, address),
        }
        return;
    };

    tending.at_count = verdict == Verdict::Steady;
    match (trouble, verdict, desired, &memory.halted) {
        (Some(trouble), ..) => tending.stand(trouble),
        (_, Verdict::Working, ..) => {}
        (_, Verdict::Ailing { index, reason }, ..) => {
            tending.stand((Phase::Failed, blame(pass, &address.with_part(index), &reason)));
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
            if let Some(first) = instances.first() {
                memory.good.clone_from(&version);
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

fn goal(
    count: u32,
    version: Option<&Version>,
    rolling: bool,
    memory: &Memory,
    settings: Rollout,
) -> Goal {
    let unprobed = version.is_some_and(|version| !version.is_probed());
    Goal {
        count,
        version: version.map(Version::fingerprint),
        rolling,
        good: memory.good.as_ref().map(Version::fingerprint),
        first_port: version.and_then(|version| version.fixed_port(0)),
        batch: settings.batch,
        timeout: settings.timeout.0,
        min_healthy: settings
            .min_healthy
            .map_or(if unprobed { MIN_ALIVE } else { Duration::ZERO }, |span| span.0),
    }
}

fn observe(pass: &Pass, entry: &Stored<Entry>) -> Option<rollout::Instance> {
    let kept = pass.processes.get(entry)?;
    let (instance, fingerprint) = kept.instance.as_ref()?;
    let service = entry.address.name();
    Some(rollout::Instance {
        slot: Slot { index: entry.address.index()?, generation: entry.generation },
        version: fingerprint.clone(),
        port: instance.port,
        stage: match &entry.step {
            Some(step) if step.status == StepStatus::Deleting => Stage::Deleting(step.since),
            Some(step) => Stage::Creating(step.since),
            None if entry.problems.is_empty() => Stage::Settled,
            None => Stage::Flawed,
        },
        process: kept.supervisor.report(),
        joined: kept.listen.is_none_or(|endpoint| pass.links.have_joined(service, endpoint)),
        held: kept.listen.and_then(|endpoint| {
            pass.links.holders(service, endpoint).map(|(_, patience)| patience).max()
        }),
    })
}

/// Passes on new health checks and ways of stopping, which need no restart.
fn retune(pass: &Pass, address: &Address, tending: &mut Tending, version: &Version) {
    for entry in
        pass.state.parts(address).filter(|entry| !pass.state.claims.contains_key(&entry.address))
    {
        if let Some((instance, _)) =
            pass.processes.get(entry).and_then(|kept| kept.instance.as_ref())
            && instance.version.fixed == version.fixed
            && instance.version != *version
        {
            let inputs = fields::of(&Instance { version: version.clone(), port: instance.port });
            pass.save(tending, &Entry { inputs, ..entry.value.clone() });
        }
    }
}
