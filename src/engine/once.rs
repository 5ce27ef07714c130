//! Kinds that stand for something done, as a migration, and for no thing that could be read.
//!
//! Such a record runs when its inputs are not those of its last success. A failure is remembered
//! beside that success, so that only someone who has seen it can have it tried again.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    Editor, Providers,
    decide::{Cause, Decision},
    graph, identity, resolve,
};
use crate::{
    model::{Action, Address, Entry, FailedRun, Fields, Hash, Record, Runs, fields},
    store::State,
};

/// Beside those of the last success. It is a few for each change that a record's history keeps.
const REMEMBERED: usize = 200;

/// How far an operation may go with what runs once, and with what the agent has given up on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mandate {
    /// It runs nothing.
    #[default]
    Repair,
    /// It runs what is due, unless that has failed before.
    Change,
    /// It also tries again what has failed.
    Retry,
}

/// A digest of each value among the inputs, and one of their names. They count apart, since a
/// rollback puts back only some: not a later edit, and not what an external file has become.
fn traits(editor: &dyn Editor, inputs: &Fields) -> Vec<String> {
    let mut values = Vec::new();
    let _ = fields::rewrite(&identity::substance(editor, inputs), &mut |field, text| {
        values.push((field.to_owned(), text.to_owned()));
        Ok(Value::Null)
    });
    let names: Vec<_> = values.iter().map(|(field, _)| field).collect();
    let all = values.iter().map(|value| json!(value)).chain([json!({ "names": names })]);
    all.map(|it| format!("{:.16}", Hash::of_bytes(it.to_string().as_bytes()))).collect()
}

/// What the entry remembers once it counts as done with these inputs.
pub fn with_success(editor: &dyn Editor, old: Option<&Entry>, inputs: &Fields) -> Runs {
    let own = traits(editor, inputs);
    let earlier = old.iter().flat_map(|old| &old.runs.succeeded).filter(|it| !own.contains(it));
    Runs { succeeded: own.iter().chain(earlier.take(REMEMBERED)).cloned().collect(), failed: None }
}

pub fn attempt(editor: &dyn Editor, inputs: &Fields) -> Hash {
    Hash::of_fields(&identity::substance(editor, inputs))
}

/// The last run, if it had these inputs and failed.
pub fn failure<'a>(
    editor: &dyn Editor,
    entry: &'a Entry,
    inputs: &Fields,
) -> Option<&'a FailedRun> {
    entry.runs.failed.as_ref().filter(|failed| failed.attempt == attempt(editor, inputs))
}

/// `None` where it has succeeded with these inputs last.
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
    let has_failed = entry.is_some_and(|entry| failure(editor, entry, inputs).is_some());
    // A rollback vouches for inputs that have succeeded, and only until the entry has taken that on.
    let is_vouched_for = record.rolled_back.is_some_and(|rollback| match done {
        Some(done) if record.is_applied_in(done) => false,
        Some(done) => traits(editor, inputs).iter().all(|part| done.runs.succeeded.contains(part)),
        None => rollback.revived,
    });
    let action = if entry.is_some() { Action::Update } else { Action::Create };
    Some(match (has_failed, is_vouched_for) {
        (true, _) => Decision::new(action, Cause::Retry, edits),
        (_, true) => Decision::new(Action::Record, Cause::RolledBack, edits),
        _ => Decision::new(action, Cause::Edit, edits),
    })
}

/// What a create or an update is called.
pub fn named(editor: &dyn Editor, action: Action) -> Action {
    let runs = editor.runs_once() && matches!(action, Action::Create | Action::Update);
    if runs { Action::Run } else { action }
}

/// Why a run that is due is not to happen. `seen` is the failure that the plan knew of.
pub fn refusal(
    mandate: Mandate,
    failed: Option<&FailedRun>,
    seen: Option<&FailedRun>,
) -> Option<String> {
    match failed {
        Some(FailedRun { owner, reason, .. }) if mandate != Mandate::Retry || failed != seen => {
            Some(format!("{} ran it, and only a new apply runs it again: {reason}", owner.actor))
        }
        None if mandate == Mandate::Repair => {
            Some("it has not run as it now stands; `trueup apply` runs it, and `trueup state resolve --exists` on it lets what waits go on without a run".to_owned())
        }
        _ => None,
    }
}

/// What depends on a run that is due and outside `scope`, each with that run's address.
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
