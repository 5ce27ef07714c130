//! What one resource needs. The planner asks this, and so does a step just before it acts.

use serde::Serialize;

use super::{Editor, resolve::Resolved};
use crate::{
    model::{Action, Difference, Fields, Observation, Record, fields},
    store::State,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The record, or something it refers to, is not what was applied.
    Edit,
    /// The real thing is not what was applied.
    Drift,
    /// The last attempt failed, or left it unhealthy.
    Retry,
    /// A step on it is, or was left, in flight.
    InFlight,
    /// Of a delete: the real thing is external, so only the entry goes.
    LetGo,
}

#[derive(Debug, PartialEq)]
pub struct Decision {
    pub action: Action,
    pub cause: Cause,
    /// From the applied inputs to the desired ones.
    pub edits: Vec<Difference>,
    /// From what was observed back to the applied inputs.
    pub repairs: Vec<Difference>,
}

impl Decision {
    pub fn new(action: Action, cause: Cause, edits: Vec<Difference>) -> Self {
        Self { action, cause, edits, repairs: Vec::new() }
    }
}

pub fn edited(
    editor: &dyn Editor,
    record: &Record,
    resolved: &Resolved,
    state: &State,
) -> Option<Decision> {
    let address = &record.address;
    let make = if record.is_external() { Action::Read } else { Action::Create };
    let afresh =
        |cause| Some(Decision::new(make, cause, fields::diff(&Fields::new(), &resolved.inputs)));
    let Some(entry) = state.entry(address) else {
        let seen = state.sightings.get(address).map(|sighting| &sighting.observation);
        return afresh(if seen == Some(&Observation::Absent) { Cause::Drift } else { Cause::Edit });
    };
    let mut edits = fields::diff(&entry.inputs, &resolved.inputs);
    if state.copies(address).any(|copy| copy.step.is_some()) {
        return Some(Decision::new(Action::Resume, Cause::InFlight, edits));
    }
    let observation = state.observation(entry);
    if observation == Some(&Observation::Absent) {
        return afresh(Cause::Drift);
    }
    if entry.external != record.is_external() || (entry.external && !edits.is_empty()) {
        return afresh(Cause::Edit);
    }
    let drift = observation.map(Observation::drift).unwrap_or_default();
    if entry.external && !drift.is_empty() {
        return Some(Decision::new(Action::Read, Cause::Drift, drift.to_vec()));
    }
    if editor.identity(&entry.inputs) != editor.identity(&resolved.inputs) {
        return Some(Decision::new(Action::Replace, Cause::Edit, edits));
    }
    if edits.is_empty() && !entry.external {
        // The same inputs give other outputs once the project's folder has moved.
        let predicted = editor.predict(&resolved.inputs);
        edits = fields::diff(&entry.outputs, &predicted);
        edits.retain(|edit| edit.to.is_some());
    }
    let undo = |drift: &Difference| Difference {
        field: drift.field.clone(),
        from: drift.to.clone(),
        to: drift.from.clone(),
    };
    let repairs: Vec<_> = drift.iter().map(undo).collect();
    let unhealthy = match observation {
        Some(Observation::Present { problems, .. }) => !problems.is_empty(),
        _ => !entry.problems.is_empty(),
    };
    let cause = if !edits.is_empty() {
        Some(Cause::Edit)
    } else if entry.external {
        None
    } else if !repairs.is_empty() {
        Some(Cause::Drift)
    } else {
        unhealthy.then_some(Cause::Retry)
    };
    if let Some(cause) = cause {
        return Some(Decision { action: Action::Update, cause, edits, repairs });
    }
    let outdated = entry.applied.as_ref() != Some(&record.hash)
        || entry.dependencies != record.dependencies
        || (!unhealthy && !entry.problems.is_empty());
    outdated.then(|| Decision::new(Action::Record, Cause::Edit, Vec::new()))
}

/// For kinds that the agent changes: whether there is anything to wait for.
pub fn delegated(
    record: &Record,
    resolved: &Resolved,
    state: &State,
    retry: bool,
) -> Option<Decision> {
    let Some(entry) = state.entry(&record.address).filter(|entry| entry.applied.is_some()) else {
        return Some(Decision::new(
            Action::Create,
            Cause::Edit,
            fields::diff(&Fields::new(), &resolved.inputs),
        ));
    };
    let edits = fields::diff(&entry.inputs, &resolved.inputs);
    if !edits.is_empty() || entry.applied.as_ref() != Some(&record.hash) {
        return Some(Decision::new(Action::Update, Cause::Edit, edits));
    }
    let failed =
        state.convergence.get(&record.address).is_some_and(|report| report.phase.is_stuck());
    (retry && failed).then(|| Decision::new(Action::Update, Cause::Retry, edits))
}
