//! Run-once kinds: those that represent an action, such as a migration, rather than a resource that
//! can be read.
//!
//! Such a record runs when its inputs differ from those of its last success. A failure is stored
//! alongside that success, so that only an operator who has seen the failure can retry it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    decision::{Cause, Decision},
    graph, identity,
    provider::{Editor, Providers},
    resolve,
};
use crate::{
    model::{Action, Address, Entry, FailedRun, Fields, Hash, Record, Runs, fields},
    store::State,
};

/// How many input digests are kept in addition to those of the last success. This allows a few for
/// each change in a record's history.
const REMEMBERED: usize = 200;

/// Whether an operation may run run-once records, and retry what has failed or what the agent has
/// given up on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RunPolicy {
    /// Runs nothing.
    #[default]
    Repair,
    /// Runs what is pending, unless it has failed before.
    Change,
    /// Also retries what has failed.
    Retry,
}

/// Returns a digest of each input value, and one of the field names. They are tracked separately
/// because a rollback restores only some inputs: not a later edit, and not the current content of
/// an external file.
fn input_digests(editor: &dyn Editor, inputs: &Fields) -> Vec<String> {
    let mut values = Vec::new();
    let _ = fields::rewrite(&identity::defining_inputs(editor, inputs), &mut |field, text| {
        values.push((field.to_owned(), text.to_owned()));
        Ok(Value::Null)
    });
    let names: Vec<_> = values.iter().map(|(field, _)| field).collect();
    let all = values.iter().map(|value| json!(value)).chain([json!({ "names": names })]);
    all.map(|it| format!("{:.16}", Hash::of_bytes(it.to_string().as_bytes()))).collect()
}

/// Returns the entry's run history after a success with these inputs.
pub fn with_success(editor: &dyn Editor, old: Option<&Entry>, inputs: &Fields) -> Runs {
    let own = input_digests(editor, inputs);
    let earlier = old.iter().flat_map(|old| &old.runs.succeeded).filter(|it| !own.contains(it));
    Runs { succeeded: own.iter().chain(earlier.take(REMEMBERED)).cloned().collect(), failed: None }
}

pub fn attempt(editor: &dyn Editor, inputs: &Fields) -> Hash {
    Hash::of_fields(&identity::defining_inputs(editor, inputs))
}

/// Returns the last run, if it had these inputs and failed.
pub fn failure<'a>(
    editor: &dyn Editor,
    entry: &'a Entry,
    inputs: &Fields,
) -> Option<&'a FailedRun> {
    entry.runs.failed.as_ref().filter(|failed| failed.attempt == attempt(editor, inputs))
}

/// Decides what a run-once record needs. Returns `None` if its last success had these inputs.
pub fn decide(
    editor: &dyn Editor,
    record: &Record,
    inputs: &Fields,
    entry: Option<&Entry>,
) -> Option<Decision> {
    let (nothing, done) = (Fields::new(), entry.filter(|entry| !entry.runs.succeeded.is_empty()));
    let edits = fields::diff(done.map_or(&nothing, |done| &done.inputs), inputs);
    if done.is_some() && edits.iter().all(|edit| identity::is_bookkeeping(editor, edit)) {
        return None;
    }
    if editor.is_scheduled(inputs) {
        return Some(Decision::new(Action::Record, Cause::Scheduled, edits));
    }
    let has_failed = entry.is_some_and(|entry| failure(editor, entry, inputs).is_some());
    // A rollback skips the run only for inputs that have succeeded before, and only until the entry
    // records the rollback.
    let is_covered_by_rollback = record.rolled_back.is_some_and(|rollback| match done {
        Some(done) if record.is_applied_in(done) => false,
        Some(done) => {
            input_digests(editor, inputs).iter().all(|part| done.runs.succeeded.contains(part))
        }
        None => rollback.revived,
    });
    let action = if entry.is_some() { Action::Update } else { Action::Create };
    Some(match (has_failed, is_covered_by_rollback) {
        (true, _) => Decision::new(action, Cause::Retry, edits),
        (_, true) => Decision::new(Action::Record, Cause::RolledBack, edits),
        _ => Decision::new(action, Cause::Edit, edits),
    })
}

/// Returns `Action::Run` for a create or an update of a run-once kind, and otherwise `action`.
pub fn named(editor: &dyn Editor, action: Action) -> Action {
    let runs = editor.runs_once() && matches!(action, Action::Create | Action::Update);
    if runs { Action::Run } else { action }
}

/// Returns the reason why a pending run may not start, if there is one. `seen` is the failure that
/// the plan showed.
pub fn refusal(
    policy: RunPolicy,
    failed: Option<&FailedRun>,
    seen: Option<&FailedRun>,
) -> Option<String> {
    match failed {
        Some(FailedRun { owner, reason, .. }) if policy != RunPolicy::Retry || failed != seen => {
            Some(format!("failed when {} ran it, and only a new apply runs it again: {reason}", owner.actor))
        }
        None if policy == RunPolicy::Repair => {
            Some("not run with these inputs; run `trueup apply`, or `trueup state resolve --exists` on it to unblock its dependents without running it".to_owned())
        }
        _ => None,
    }
}

/// Returns the addresses blocked by a pending run outside `scope`, each with that run's address.
pub fn held_back<'a>(
    providers: &dyn Providers,
    state: &'a State,
    scope: &BTreeSet<Address>,
) -> BTreeMap<Address, &'a Address> {
    let is_due = |address: &&Address| {
        !scope.contains(address)
            && providers.runs_once(address)
            && !resolve::is_current(providers, state, address)
    };
    let above = |due: &'a Address| {
        graph::with_dependents([due.clone()].into(), state.needs())
            .into_iter()
            .map(move |at| (at, due))
    };
    state.records.keys().filter(is_due).flat_map(above).collect()
}
