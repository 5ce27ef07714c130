//! Turns a service's moves into journaled steps on its instances.

use std::{collections::BTreeSet, net::Ipv4Addr};

use serde::{Deserialize, Serialize};

use super::pass::{Obstacle, Pass, Tending};
use crate::{
    model::{
        Address, Entry, EntryId, Hash, Phase, ProcessState, Revision, StepState, StepStatus,
        fields,
        text::{listed, root_cause},
    },
    providers::{
        process::roster,
        service::{Instance, Version},
    },
    rollout::{Move, Slot},
};

/// What a service's group entry remembers.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub good: Option<Version>,
    pub halted: Option<Halt>,
}

#[derive(Serialize, Deserialize)]
pub struct Halt {
    pub version: Hash,
    /// Only a request made after this revision resumes the rollout.
    pub at: Revision,
    pub reason: String,
}

pub struct Steps<'a, 'b> {
    pub pass: &'a mut Pass<'b>,
    pub address: &'a Address,
    pub tending: &'a mut Tending,
    pub memory: Memory,
    /// On which instances start.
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

    pub fn take(&mut self, step: Move) {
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

pub fn blame(pass: &Pass, instance: &Address, reason: &str) -> String {
    let folder = pass.links.folder();
    let log = roster::log(folder, instance);
    format!(
        "{instance}: {reason} (its log is {})",
        log.strip_prefix(folder.root()).unwrap_or(&log).display()
    )
}

pub fn waiting_note(pass: &Pass, entry: &Entry) -> Option<String> {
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
    let names: BTreeSet<_> = pass
        .links
        .holders(entry.address.name(), endpoint)
        .filter_map(|(link, _)| link.part())
        .collect();
    (!names.is_empty()).then(|| listed(names))
}
