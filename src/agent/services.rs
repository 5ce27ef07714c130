//! Tends one service: gathers the facts, has [`rollout`] decide, and turns its moves into steps.

use std::{net::Ipv4Addr, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::pass::{Obstacle, Pass, Tending};
use crate::{
    model::{
        Address, Ask, Entry, EntryId, Hash, Phase, ProcessState, Revision, StepState, StepStatus,
        fields, text::root_cause,
    },
    providers::{
        process::roster,
        service::{self, Instance, Rollout, Version},
    },
    rollout::{self, Goal, Move, Slot, Stage, Verdict},
    store::Stored,
};

/// For which a new version with no health check has to stay alive, unless its spec says otherwise.
const MIN_ALIVE: Duration = Duration::from_secs(1);

/// What a service's group entry remembers.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Memory {
    good: Option<Version>,
    halted: Option<Halt>,
}

#[derive(Serialize, Deserialize)]
struct Halt {
    version: Hash,
    /// Only a request made after this revision resumes the rollout.
    at: Revision,
    reason: String,
}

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
        None if needed.is_some() => state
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
    moves.into_iter().for_each(|step| steps.take(step));
    let Steps { mut memory, version, trouble, .. } = steps;
    for entry in state.parts(address) {
        tending.show(entry, waiting_note(pass, entry));
    }
    let Some(record) = record else {
        match needed {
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
            tending.stand((Phase::Failed, blame(pass, &address.with_part(index), &reason)))
        }
        // What it depends on matters to a rollout, and none is due.
        (_, Verdict::Steady, Err(_), None) if group.applied.as_ref() == Some(&record.hash) => {
            tending.phase = Phase::Settled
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
                let outputs = first.port.map(|port| json!({ "port": port, "url": format!("http://{}", service::endpoint(port)) }));
                group.outputs = fields::of(&outputs);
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

fn blame(pass: &Pass, instance: &Address, reason: &str) -> String {
    let folder = pass.links.folder();
    let log = roster::log(folder, instance);
    format!(
        "{instance}: {reason} (its log is {})",
        log.strip_prefix(folder.root()).unwrap_or(&log).display()
    )
}

fn waiting_note(pass: &Pass, entry: &Entry) -> Option<String> {
    let kept = pass.processes.get(entry)?;
    let report = kept.supervisor.report();
    Some(match (entry.status()?, report.state) {
        (StepStatus::Deleting, ProcessState::Stopping | ProcessState::Stopped) => {
            "stopping".to_owned()
        }
        (StepStatus::Deleting, _) => format!("draining {}", holders(pass, entry)?),
        (_, ProcessState::Healthy) => "has to stay up".to_owned(),
        _ if report.crashes > 0 => report.reason?,
        _ => "health check".to_owned(),
    })
}

/// The balancers that may still be using an instance.
fn holders(pass: &Pass, entry: &Entry) -> Option<String> {
    let endpoint = pass.processes.get(entry)?.listen?;
    let names: std::collections::BTreeSet<_> = pass
        .links
        .holders(entry.address.name(), endpoint)
        .filter_map(|(link, _)| link.part())
        .collect();
    (!names.is_empty()).then(|| crate::model::text::listed(names))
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

struct Steps<'a, 'b> {
    pass: &'a mut Pass<'b>,
    address: &'a Address,
    tending: &'a mut Tending,
    memory: Memory,
    /// On which instances start.
    version: Option<Version>,
    trouble: Option<Obstacle>,
}

impl Steps<'_, '_> {
    fn entry(&self, slot: Slot) -> Entry {
        let id =
            EntryId { address: self.address.with_part(slot.index), generation: slot.generation };
        self.pass.state.entries[&id].value.clone()
    }

    fn finish(&mut self, entry: Entry, state: StepState, note: Option<String>) {
        self.pass.finish(self.tending, entry, Vec::new(), state, note);
    }

    fn take(&mut self, step: Move) {
        match step {
            Move::Start(index) => self.start(index),
            Move::Admit(slot) => {
                let entry = self.entry(slot);
                self.memory.good = self.memory.good.take().or_else(|| self.version.clone());
                let port = self.pass.processes.get(&entry).and_then(|kept| kept.listen);
                self.finish(
                    entry,
                    StepState::Done,
                    port.map(|listen| format!("healthy on :{}", listen.port())),
                );
            }
            Move::Reject { slot, reason, halt } => {
                let entry = Entry { problems: vec![reason.clone()], ..self.entry(slot) };
                if let Some(version) = self.version.as_ref().filter(|_| halt) {
                    let reason = blame(self.pass, &entry.address, &reason);
                    self.memory.halted = Some(Halt {
                        version: version.fingerprint(),
                        at: self.pass.state.revision,
                        reason,
                    });
                }
                self.finish(entry, StepState::Failed, Some(reason));
            }
            Move::Abandon(slot) => {
                let reason = "no longer wanted".to_owned();
                self.finish(
                    Entry { problems: vec![reason.clone()], ..self.entry(slot) },
                    StepState::Skipped,
                    Some(reason),
                );
            }
            Move::Absolve(slot) => {
                let entry = Entry { problems: Vec::new(), ..self.entry(slot) };
                self.pass.save(self.tending, &entry);
            }
            Move::Retire(slot) => {
                let entry = self.entry(slot);
                self.pass.begin(self.tending, entry, StepStatus::Deleting);
            }
            Move::Stop { slot, drained } => {
                let entry = self.entry(slot);
                let undrained = holders(self.pass, &entry).filter(|_| !drained);
                self.pass.processes.stop(&entry, undrained);
            }
            Move::Forget(slot) => {
                let entry = self.entry(slot);
                let undrained =
                    self.pass.processes.get(&entry).and_then(|kept| kept.undrained.as_ref());
                let warning = undrained.map(|names| {
                    format!("stopped after drain_timeout, before {names} had drained it")
                });
                self.finish(
                    entry,
                    if warning.is_some() { StepState::Warned } else { StepState::Done },
                    warning,
                );
            }
        }
    }

    fn start(&mut self, index: u32) {
        let Some(version) = self.version.clone() else { return };
        let address = self.address.with_part(index);
        let port = match (version.fixed.port, version.fixed_port(index)) {
            (None, _) => None,
            (_, Some(port)) if self.pass.processes.vacating(self.pass.state, port).is_some() => {
                return;
            }
            (_, Some(port)) => Some(port),
            (_, None) => match self.pass.processes.free_port(Ipv4Addr::LOCALHOST.into()) {
                Ok(port) => Some(port),
                Err(error) => {
                    self.trouble =
                        Some((Phase::Failed, format!("{address}: {}", root_cause(&error))));
                    return;
                }
            },
        };
        let generation = self.pass.state.next_generation(&address);
        self.pass.begin(
            self.tending,
            Entry::new(address, generation, fields::of(&Instance { version, port })),
            StepStatus::Creating,
        );
    }
}
