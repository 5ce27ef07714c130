//! Groups steps by the operation that they belong to.

use std::cmp::Reverse;

use super::Console;
use crate::model::{Action, Address, Operation, Outcome, StepReport, StepState, Timestamp, Verb};

pub struct Group<'a> {
    pub operation: &'a Operation,
    /// Running steps first, then waiting ones.
    pub active: Vec<&'a StepReport>,
    /// Steps with problems first, then newest first.
    pub ended: Vec<&'a StepReport>,
    /// The number of finished steps that are no longer recorded.
    pub forgotten: usize,
}

pub fn is_running(operation: &Operation) -> bool {
    operation.ending.is_none() && operation.verb != Verb::Agent
}

pub fn is_moving(operation: &Operation) -> bool {
    is_running(operation) || (operation.ending.is_none() && !operation.active.is_empty())
}

pub fn has_problem(step: &StepReport) -> bool {
    matches!(step.state, StepState::Failed | StepState::Warned | StepState::Noted)
}

pub fn has_failed(operation: &Operation) -> bool {
    let outcome = operation.ending.as_ref().map(|ending| ending.outcome);
    matches!(outcome, Some(Outcome::Failed | Outcome::Undecided | Outcome::Cancelled))
}

/// Returns whether the agent ran this step while the operation was waiting for it.
fn was_waiting_for(operation: &Operation, step: &StepReport) -> bool {
    operation.started <= step.started
        && operation.ending.as_ref().is_none_or(|ending| step.started <= ending.at)
        && operation.follows.iter().any(|followed| step.address.is_within(followed))
}

impl Group<'_> {
    pub fn latest(&self) -> Timestamp {
        match &self.operation.ending {
            None if is_running(self.operation) => self.operation.started,
            Some(ending) if self.operation.verb != Verb::Agent => ending.at,
            _ => self.ended.iter().filter_map(|step| step.ended).max().unwrap_or_default(),
        }
    }

    pub fn is_moving(&self) -> bool {
        is_running(self.operation) || !self.active.is_empty()
    }
}

/// Returns the groups: running ones first, then newest first. An agent's group contains the steps
/// that no operation waited for.
pub fn groups<'a>(console: &'a Console) -> Vec<Group<'a>> {
    let mut operations: Vec<_> = console.operations().collect();
    operations.sort_by_key(|operation| Reverse((operation.started, operation.id)));
    let group = |operation: &'a Operation| {
        let Operation { logged, recent, verb, .. } = operation;
        let forgotten = if *verb == Verb::Agent { 0 } else { logged.saturating_sub(recent.len()) };
        Group { operation, active: Vec::new(), ended: Vec::new(), forgotten }
    };
    let mut groups: Vec<_> = operations.iter().copied().map(group).collect();
    for (own, operation) in operations.iter().enumerate() {
        for step in operation.active.iter().chain(operation.recent.iter().rev()) {
            let is_delegated = operation.verb == Verb::Agent;
            let asker =
                is_delegated.then(|| operations.iter().position(|it| was_waiting_for(it, step)));
            let group = &mut groups[asker.flatten().unwrap_or(own)];
            if step.ended.is_some() { &mut group.ended } else { &mut group.active }.push(step);
        }
    }
    for group in &mut groups {
        group.active.sort_by_key(|step| {
            (step.state == StepState::Waiting, console.kinds.rank(&step.address), &step.address)
        });
        // An agent runs for a long time, so its old failures are not sorted to the top.
        let is_asked = group.operation.verb != Verb::Agent;
        group.ended.sort_by_key(|step| {
            Reverse((
                is_asked && step.state == StepState::Failed,
                is_asked && has_problem(step),
                step.ended,
            ))
        });
        // Keep only the last of consecutive failures; it shows the attempt number.
        group.ended.dedup_by(|a, b| {
            a.address == b.address && [a.state, b.state] == [StepState::Failed; 2]
        });
    }
    groups.retain(|it| {
        it.operation.verb != Verb::Agent || !it.active.is_empty() || !it.ended.is_empty()
    });
    groups.sort_by_key(|it| Reverse((is_running(it.operation), it.is_moving(), it.latest())));
    groups
}

/// Returns the step's attempt number: one more than the failures at its address since the last
/// success, among the recorded operations. An instance's own restarts count too.
pub fn attempt(console: &Console, step: &StepReport) -> usize {
    // Successful reads are not recorded, so the count would never reset.
    if step.action == Action::Read {
        return 1;
    }
    let same = |other: &&StepReport| {
        other.address == step.address
            && have_same_goal(other.action, step.action)
            && other.state != StepState::Skipped
            && *other != step
    };
    let earlier = console.operations().flat_map(|operation| &operation.recent).filter(same);
    let mut earlier: Vec<_> = earlier.filter(|other| other.ended <= Some(step.started)).collect();
    earlier.sort_by_key(|other| Reverse(other.ended));
    let failures = earlier.iter().take_while(|other| other.state == StepState::Failed).count();
    1 + failures
        + if step.ended.is_none() && step.action == Action::Create {
            crashes(console, &step.address)
        } else {
            0
        }
}

/// Returns whether two actions count as attempts at the same goal. Deleting an instance that failed
/// to start is neither another attempt at that start nor a success.
fn have_same_goal(earlier: Action, later: Action) -> bool {
    match (earlier, later) {
        (Action::Read, _) => false,
        (Action::Resume, _) | (_, Action::Resume) => true,
        _ => (earlier == Action::Delete) == (later == Action::Delete),
    }
}

fn crashes(console: &Console, address: &Address) -> usize {
    let report = console.store.entry(address).and_then(|it| console.store.processes.get(&it.id()));
    report.map_or(0, |report| report.crashes as usize)
}
