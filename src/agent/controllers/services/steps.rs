//! Turns a service's moves into journaled steps on its instances.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    agent::{
        controllers::context::{Blocker, Context, Reconciled},
        supervisor::{KILLED, supervise::IN_PRE_START},
    },
    kinds::service::{Batch, Halt, Instance, RolloutState, Version},
    model::{
        Address, Entry, EntryId, Phase, ProcessState, Span, StepState, StepStatus, fields,
        text::{listed, root_cause},
    },
    rollout::{Move, Slot},
};

/// A drain that takes longer than this is shown as waiting.
const QUICK_DRAIN: Duration = Duration::from_millis(500);

pub struct Steps<'a, 'b> {
    pub cx: &'a mut Context<'b>,
    pub address: &'a Address,
    pub out: &'a mut Reconciled,
    pub rollout_state: RolloutState,
    /// The version that new instances start with.
    pub version: Option<Version>,
    pub blocker: Option<Blocker>,
}

impl Steps<'_, '_> {
    fn entry(&self, slot: Slot) -> Entry {
        let id =
            EntryId { address: self.address.with_part(slot.index), generation: slot.generation };
        self.cx.state.entries[&id].value.clone()
    }

    fn finish(&mut self, entry: Entry, state: StepState, note: Option<String>) {
        self.cx.finish(self.out, entry, &[], state, note);
    }

    /// Ends an unsuccessful create, keeping its entry with the reason.
    fn give_up(&mut self, slot: Slot, state: StepState, reason: String) {
        let entry = Entry { problems: vec![reason.clone()], ..self.entry(slot) };
        self.finish(entry, state, Some(reason));
    }

    pub fn take(&mut self, step: Move) {
        match step {
            Move::Batch { indices, replaces } => {
                self.rollout_state.batch = self.version.as_ref().map(|version| {
                    let has_gap =
                        replaces && (version.stops_first() || version.fixed_port(0).is_some());
                    Batch { version: version.fingerprint(), indices, replaces, has_gap }
                });
            }
            Move::Start(index) => self.start(index, self.version.clone()),
            Move::FallBack(index) => self.start(index, self.rollout_state.good.clone()),
            Move::Admit(slot) => {
                let entry = self.entry(slot);
                self.rollout_state.good =
                    self.rollout_state.good.take().or_else(|| self.version.clone());
                let port = self.cx.processes.get(&entry).and_then(|supervised| supervised.listen);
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
                let reason = instance_failure_message(&self.address.with_part(index), &reason);
                let at = self.cx.state.revision;
                self.rollout_state.halted =
                    self.version.as_ref().map(|version| Halt::new(version, at, reason));
            }
            Move::Abandon(slot) => {
                self.give_up(slot, StepState::Skipped, "no longer needed".to_owned());
            }
            Move::MarkRecovered(slot) => {
                let entry = Entry { problems: Vec::new(), ..self.entry(slot) };
                self.cx.save(self.out, &entry);
            }
            Move::Retire(slot) => {
                let entry = self.entry(slot);
                self.cx.begin(self.out, entry, StepStatus::Deleting);
            }
            Move::Stop { slot, drained } => {
                let entry = self.entry(slot);
                let undrained =
                    holders(self.cx, &entry).filter(|_| !drained).map(|(names, _)| names);
                self.cx.processes.stop(&entry, undrained);
            }
            Move::Forget(slot) => {
                let entry = self.entry(slot);
                let undrained = self
                    .cx
                    .processes
                    .get(&entry)
                    .and_then(|supervised| supervised.undrained.as_ref());
                let warning = undrained.map(|names| {
                    format!("stopped after drain_timeout, before {names} had drained it")
                });
                let reason = self.cx.processes.report(&entry).and_then(|report| report.reason);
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
        if let Some(rival) = self.cx.processes.rival(self.cx.state, &address, &version) {
            self.blocker = Some((Phase::Working, format!("waiting for {rival} to stop")));
            return;
        }
        let port = match (version.fixed.port, version.fixed_port(index)) {
            (None, _) => None,
            (_, Some(port))
                if self.cx.processes.stopping_port_holder(self.cx.state, port).is_some() =>
            {
                return;
            }
            (_, Some(port)) => Some(port),
            (_, None) => match self.cx.free_port(version.ip()) {
                Ok(port) => Some(port),
                Err(error) => {
                    self.blocker = Some((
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
        let generation = self.cx.state.next_generation(&address);
        self.cx.begin(
            self.out,
            Entry::new(address, generation, fields::of(&Instance { version, port })),
            StepStatus::Creating,
        );
    }
}

pub fn instance_failure_message(instance: &Address, reason: &str) -> String {
    // The service's log says nothing about a failure of the agent itself.
    if reason.starts_with("the agent ") {
        return format!("{instance}: {reason}");
    }
    format!("{instance}: {reason} (see `trueup logs {}`)", instance.name())
}

/// Reports an instance's step, and what it is waiting for.
pub fn show(cx: &Context, entry: &Entry, out: &mut Reconciled) {
    let Some((step, report)) = entry.step.as_ref().zip(cx.processes.report(entry)) else {
        return out.show(entry, StepState::Running, None);
    };
    let (state, note) = match (step.status, report.state) {
        (StepStatus::Deleting, ProcessState::Stopping | ProcessState::Stopped) => {
            (StepState::Running, Some("stopping".to_owned()))
        }
        (StepStatus::Deleting, _) if cx.now.since(step.since) < QUICK_DRAIN => {
            (StepState::Running, holders(cx, entry).map(|(names, _)| format!("draining {names}")))
        }
        (StepStatus::Deleting, _) => match holders(cx, entry) {
            Some((names, drain_limit)) => {
                out.wake_by(step.since + drain_limit);
                let note = format!("for {names} to drain it, up to {}", Span(drain_limit));
                (StepState::Waiting, Some(note))
            }
            None => (StepState::Running, None),
        },
        (_, ProcessState::Healthy) => {
            (StepState::Running, Some("checking that it stays healthy".to_owned()))
        }
        _ if report.crashes > 0 || report.reason.as_deref() == Some(IN_PRE_START) => {
            (StepState::Running, report.reason)
        }
        _ => (StepState::Running, Some("health check".to_owned())),
    };
    out.show(entry, state, note);
}

/// Returns the balancers that may still be using an instance, and their longest drain timeout.
fn holders(cx: &Context, entry: &Entry) -> Option<(String, Duration)> {
    let endpoint = cx.processes.get(entry)?.listen?;
    let bindings = cx.bindings_of(&entry.address);
    let (names, drain_limit): (BTreeSet<_>, BTreeSet<_>) = bindings
        .holders(endpoint)
        .filter_map(|(binding, drain_limit)| Some((binding.part()?, drain_limit)))
        .unzip();
    Some((listed(names), *drain_limit.last()?))
}
