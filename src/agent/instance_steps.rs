//! Turns a service's moves into journaled steps on its instances.

use std::{collections::BTreeSet, time::Duration};

use super::{
    pass::{Obstacle, Pass, Tending},
    supervisor::KILLED,
};
use crate::{
    kinds::service::{Batch, Halt, Instance, Memory, Version},
    model::{
        Address, Entry, EntryId, Phase, ProcessState, Span, StepState, StepStatus, fields,
        text::{listed, root_cause},
    },
    rollout::{Move, Slot},
};

/// A drain that takes longer than this is shown as waiting.
const QUICK_DRAIN: Duration = Duration::from_millis(500);

pub struct Steps<'a, 'b> {
    pub pass: &'a mut Pass<'b>,
    pub address: &'a Address,
    pub tending: &'a mut Tending,
    pub memory: Memory,
    /// The version that new instances start with.
    pub version: Option<Version>,
    pub trouble: Option<Obstacle>,
}

impl Steps<'_, '_> {
    fn entry(&self, slot: Slot) -> Entry {
        let id =
            EntryId { address: self.address.with_part(slot.index), generation: slot.generation };
        self.pass.state.entries[&id].value.clone()
    }

    fn finish(&mut self, entry: Entry, state: StepState, note: Option<String>) {
        self.pass.finish(self.tending, entry, &[], state, note);
    }

    /// Ends an unsuccessful create, keeping its entry with the reason.
    fn give_up(&mut self, slot: Slot, state: StepState, reason: String) {
        let entry = Entry { problems: vec![reason.clone()], ..self.entry(slot) };
        self.finish(entry, state, Some(reason));
    }

    pub fn take(&mut self, step: Move) {
        match step {
            Move::Batch { indices, replaces } => {
                let version = self.version.as_ref().map(Version::fingerprint);
                self.memory.batch = version.map(|version| Batch { version, indices, replaces });
            }
            Move::Start(index) => self.start(index, self.version.clone()),
            Move::FallBack(index) => self.start(index, self.memory.good.clone()),
            Move::Admit(slot) => {
                let entry = self.entry(slot);
                self.memory.good = self.memory.good.take().or_else(|| self.version.clone());
                let port = self.pass.processes.get(&entry).and_then(|kept| kept.listen);
                self.finish(
                    entry,
                    StepState::Done,
                    port.map(|listen| {
                        format!("healthy on {}", listen.to_string().replace("127.0.0.1:", ":"))
                    }),
                );
            }
            Move::Reject { slot, reason } => self.give_up(slot, StepState::Failed, reason),
            Move::Halt { index, reason } => {
                self.memory.halted = self.version.as_ref().map(|version| Halt {
                    attempt: version.attempt(),
                    at: self.pass.state.revision,
                    reason: blame(&self.address.with_part(index), &reason),
                });
            }
            Move::Abandon(slot) => {
                self.give_up(slot, StepState::Skipped, "no longer needed".to_owned());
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
                let undrained =
                    holders(self.pass, &entry).filter(|_| !drained).map(|(names, _)| names);
                self.pass.processes.stop(&entry, undrained);
            }
            Move::Forget(slot) => {
                let entry = self.entry(slot);
                let undrained =
                    self.pass.processes.get(&entry).and_then(|kept| kept.undrained.as_ref());
                let warning = undrained.map(|names| {
                    format!("stopped after drain_timeout, before {names} had drained it")
                });
                let reason = self.pass.processes.report(&entry).and_then(|report| report.reason);
                let warning = warning.or(reason.filter(|reason| reason == KILLED));
                self.finish(
                    entry,
                    if warning.is_some() { StepState::Warned } else { StepState::Done },
                    warning,
                );
            }
        }
    }

    fn start(&mut self, index: u32, version: Option<Version>) {
        let Some(version) = version.map(|version| version.at(index)) else { return };
        let address = self.address.with_part(index);
        let port = match (version.fixed.port, version.fixed_port(index)) {
            (None, _) => None,
            (_, Some(port)) if self.pass.processes.vacating(self.pass.state, port).is_some() => {
                return;
            }
            (_, Some(port)) => Some(port),
            (_, None) => match self.pass.free_port(version.ip()) {
                Ok(port) => Some(port),
                Err(error) => {
                    self.trouble = Some((
                        Phase::Failed,
                        format!(
                            "cannot allocate a port for {address} on {}: {}",
                            version.ip(),
                            root_cause(&error)
                        ),
                    ));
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

pub fn blame(instance: &Address, reason: &str) -> String {
    // The service's log says nothing about a failure of the agent itself.
    if reason.starts_with("the agent ") {
        return format!("{instance}: {reason}");
    }
    format!("{instance}: {reason} (see `trueup logs {}`)", instance.name())
}

/// Reports an instance's step, and what it is waiting for.
pub fn show(pass: &Pass, entry: &Entry, tending: &mut Tending) {
    let Some((step, report)) = entry.step.as_ref().zip(pass.processes.report(entry)) else {
        return tending.show(entry, StepState::Running, None);
    };
    let (state, note) = match (step.status, report.state) {
        (StepStatus::Deleting, ProcessState::Stopping | ProcessState::Stopped) => {
            (StepState::Running, Some("stopping".to_owned()))
        }
        (StepStatus::Deleting, _) if pass.now.since(step.since) < QUICK_DRAIN => {
            (StepState::Running, holders(pass, entry).map(|(names, _)| format!("draining {names}")))
        }
        (StepStatus::Deleting, _) => match holders(pass, entry) {
            Some((names, patience)) => {
                let note = format!("for {names} to drain it, up to {}", Span(patience));
                (StepState::Waiting, Some(note))
            }
            None => (StepState::Running, None),
        },
        (_, ProcessState::Healthy) => {
            (StepState::Running, Some("checking that it stays healthy".to_owned()))
        }
        _ if report.crashes > 0 => (StepState::Running, report.reason),
        _ => (StepState::Running, Some("health check".to_owned())),
    };
    tending.show(entry, state, note);
}

/// Returns the balancers that may still be using an instance, and their longest drain timeout.
fn holders(pass: &Pass, entry: &Entry) -> Option<(String, Duration)> {
    let endpoint = pass.processes.get(entry)?.listen?;
    let links = pass.links_of(&entry.address);
    let (names, patience): (BTreeSet<_>, BTreeSet<_>) = links
        .holders(endpoint)
        .filter_map(|(link, patience)| Some((link.part()?, patience)))
        .unzip();
    Some((listed(names), *patience.last()?))
}
