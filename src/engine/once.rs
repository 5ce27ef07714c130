//! Kinds that stand for something done, as a migration, and for no thing that could be read.
//!
//! Such a record runs when its inputs are not those of its last success. A failure is remembered
//! beside that success, so that only someone who has seen it can have it tried again.

use super::{
    Editor,
    decide::{Cause, Decision},
    identity,
};
use crate::model::{Action, Entry, FailedRun, Fields, Hash, Record, Runs, fields};

/// Two for each version, and so as far back as a record's history goes.
const REMEMBERED: usize = 100;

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

/// What a rollback can put back. The two count apart, since it may put back either alone.
fn version(record: &Record) -> [Hash; 2] {
    [record.hash.clone(), Hash::of_fields(&fields::of(&record.vars))]
}

/// What the entry remembers once `record` counts as done.
pub fn with_success(old: Option<&Entry>, record: &Record) -> Runs {
    let version = version(record);
    let earlier = old.iter().flat_map(|old| &old.runs.succeeded).filter(|it| !version.contains(it));
    let succeeded = version.iter().chain(earlier).take(REMEMBERED).cloned().collect();
    Runs { succeeded, failed: None }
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
    // A rollback vouches for a version that has succeeded, and only until the entry has taken that on.
    let is_vouched_for = record.rolled_back.is_some_and(|rollback| match done {
        Some(done) if record.is_applied_in(done) => false,
        Some(done) => version(record).iter().all(|part| done.runs.succeeded.contains(part)),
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
            Some("it has not run as it now stands; `trueup apply` runs it".to_owned())
        }
        _ => None,
    }
}
