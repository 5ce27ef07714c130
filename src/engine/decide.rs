//! Decides what action one resource needs. Used by the planner, and again by each step just before
//! it acts.

use super::{
    decision::{Cause, Decision},
    identity,
    once::{self, RunPolicy},
    outcome::decision_needed,
    provider::{Editor, Method},
    resolve::{self, Resolved},
};
use crate::{
    model::{Action, Difference, Entry, Fields, Observation, Place, Record, fields},
    store::State,
};

/// Returns the problems of the entry's resource, from the latest observation or else from the
/// entry.
pub fn problems<'a>(state: &'a State, entry: &'a Entry) -> &'a [String] {
    state.observation(entry).map_or(&entry.problems, Observation::problems)
}

/// Returns the changes that would take the observed resource back to the entry's inputs.
pub fn repairs(state: &State, entry: &Entry) -> Vec<Difference> {
    let drift = state.observation(entry).map(Observation::drift).unwrap_or_default();
    let undo = |Difference { field, from, to }| Difference { field, from: to, to: from };
    drift.iter().cloned().map(undo).collect()
}

/// Returns the cause for resuming the unfinished step on `open`: `Undecided` if it needs manual
/// resolution, else `InFlight`.
pub fn unfinished(
    editor: &dyn Editor,
    state: &State,
    open: &Entry,
    wanted: Option<&Fields>,
) -> Cause {
    let needs_decision =
        || decision_needed(editor, &identity::with_access_fields(editor, open, wanted));
    if state.is_interrupted(open) && needs_decision().is_some() {
        Cause::Undecided
    } else {
        Cause::InFlight
    }
}

pub fn edited(
    editor: &dyn Editor,
    record: &Record,
    inputs: &Fields,
    state: &State,
) -> Option<Decision> {
    let address = &record.address;
    let make = if record.is_external() { Action::Read } else { Action::Create };
    let from_scratch =
        |cause| Some(Decision::new(make, cause, fields::diff(&Fields::new(), inputs)));
    if editor.runs_once()
        && state.in_flight(address).is_none()
        && let Some(due) =
            once::decide(editor, record, inputs, state.entry(address).map(|it| &**it))
    {
        return Some(due);
    }
    let Some(entry) = state.entry(address) else {
        let seen = state
            .observations
            .get(address)
            .map(|stored_observation| &stored_observation.observation);
        return from_scratch(if seen == Some(&Observation::Absent) {
            Cause::Drift
        } else {
            Cause::Edit
        });
    };
    let edits = fields::diff(&entry.inputs, inputs);
    if let Some(open) = state.in_flight(address) {
        let cause = unfinished(editor, state, open, Some(inputs));
        return Some(Decision::new(Action::Resume, cause, edits));
    }
    if entry.external != record.is_external() || (entry.external && !edits.is_empty()) {
        return from_scratch(Cause::Edit);
    }
    if !entry.external && moves(editor, state, entry, record) {
        return Some(Decision {
            delete_first: true,
            ..Decision::new(Action::Replace, Cause::Edit, edits)
        });
    }
    // A refresh drops the entry of a missing resource, but the read-only check before a plan
    // cannot.
    if !entry.external
        && state.observation(entry) == Some(&Observation::Absent)
        && identity::of(editor, &entry.inputs) == identity::of(editor, inputs)
    {
        return Some(Decision::new(Action::Create, Cause::Drift, edits));
    }
    let is_outdated = || {
        !edits.is_empty()
            || !record.is_applied_in(entry)
            || entry.dependencies != record.dependencies
            || (problems(state, entry).is_empty() && !entry.problems.is_empty())
            || resolve::as_last_read(state, entry) != entry.outputs
            || entry.runs.failed.is_some()
    };
    let needed =
        if entry.external { external(state, entry) } else { managed(editor, state, entry, inputs) };
    needed.or_else(|| is_outdated().then(|| Decision::new(Action::Record, Cause::Edit, Vec::new())))
}

/// Whether the record moves its resource to a different folder. A folder that joins as a host still
/// counts as the same folder.
pub fn moves(editor: &dyn Editor, state: &State, entry: &Entry, record: &Record) -> bool {
    let folders = |places: Vec<Place>| -> Vec<Place> {
        let folder = |place: Place| {
            state.presences.get(place.address()).map_or(place, |it| it.machine.clone())
        };
        places.into_iter().map(folder).collect()
    };
    editor.is_bound_to_place() && folders(entry.places()) != folders(record.places())
}

/// Returns the reason why a replacement may not delete this resource, if there is one.
pub fn recreate_blocker(record: &Record, old: &Entry) -> Option<String> {
    (!old.found.is_empty() && !record.adopts()).then(|| format!(
        "the resource would have to be deleted and recreated, but trueup may not have created it; if it is yours, set `adopt = true`, otherwise run `trueup state forget {}`",
        old.address
    ))
}

fn external(state: &State, entry: &Entry) -> Option<Decision> {
    match state.observation(entry).map(Observation::drift) {
        Some(drift @ [_, ..]) => Some(Decision::new(Action::Read, Cause::Drift, drift.to_vec())),
        _ if problems(state, entry).is_empty() => None,
        _ => Some(Decision::new(Action::Read, Cause::Retry, Vec::new())),
    }
}

/// Returns the action, other than bookkeeping, that brings a resource owned by trueup to `inputs`.
pub fn managed(
    editor: &dyn Editor,
    state: &State,
    entry: &Entry,
    inputs: &Fields,
) -> Option<Decision> {
    let mut edits = fields::diff(&entry.inputs, inputs);
    if edits.is_empty() {
        // The same inputs give different outputs after the project's folder has moved.
        edits = fields::diff(&entry.outputs, &editor.predict(inputs, &entry.outputs));
        edits.retain(|edit| edit.to.is_some());
    }
    let mut repairs = repairs(state, entry);
    for repair in &mut repairs {
        if let Some(edit) = edits.iter().find(|edit| edit.field == repair.field) {
            repair.to.clone_from(&edit.to);
        }
    }
    let method = || identity::method(editor, &entry.inputs, inputs);
    // A resource that was created successfully is not recreated because of one bad read.
    let is_worth_retrying = || {
        !problems(state, entry).is_empty()
            && (!entry.problems.is_empty() || method() == Method::Update)
    };
    let cause = if edits.iter().any(|edit| !identity::is_bookkeeping(editor, edit)) {
        Cause::Edit
    } else if !repairs.is_empty() {
        Cause::Drift
    } else if entry.doubtful || is_worth_retrying() {
        Cause::Retry
    } else {
        return None;
    };
    let method = method();
    let action = if method == Method::Update { Action::Update } else { Action::Replace };
    Some(Decision { action, cause, edits, repairs, delete_first: method == Method::DeleteFirst })
}

/// For kinds that the agent manages: returns the change to wait for, if any.
pub fn delegated(
    record: &Record,
    resolved: &Resolved,
    state: &State,
    policy: RunPolicy,
) -> Option<Decision> {
    let Some(entry) = state.entry(&record.address).filter(|entry| entry.applied.is_some()) else {
        return Some(Decision::new(
            Action::Create,
            Cause::Edit,
            fields::diff(&Fields::new(), &resolved.inputs),
        ));
    };
    let edits = fields::diff(&entry.inputs, &resolved.inputs);
    if !edits.is_empty() || !record.is_applied_in(entry) {
        return Some(Decision::new(Action::Update, Cause::Edit, edits));
    }
    // In a cluster, the agent repairs drift only on request.
    let placements = state.parts(&record.address).filter(|part| part.place().is_cluster());
    let repairs: Vec<_> = placements.flat_map(|placement| repairs(state, placement)).collect();
    if !repairs.is_empty() {
        return Some(Decision { repairs, ..Decision::new(Action::Update, Cause::Drift, edits) });
    }
    let failed = state.reports(&record.address).any(|report| report.phase.is_stuck());
    (policy == RunPolicy::Retry && failed)
        .then(|| Decision::new(Action::Update, Cause::Retry, edits))
}
