//! Settles a step that its owner left in flight, from a read of the real thing.

use super::{Editor, Journal};
use crate::{
    model::{Entry, EntryId, Observation, StepStatus},
    store::{State, Txn},
};

/// The older copies that `new` takes the place of without their being deleted.
pub fn superseded(editor: &dyn Editor, state: &State, new: &Entry) -> Vec<EntryId> {
    let identity = editor.identity(&new.inputs);
    (state.copies(&new.address))
        .filter(|old| old.generation < new.generation)
        .filter(|old| {
            new.external
                || old.external
                || old.owns == new.owns
                || editor.identity(&old.inputs) == identity
        })
        .map(|old| old.id())
        .collect()
}

/// The step counts as done where the real thing is as it would have left it, else as not done.
pub fn settle(
    editor: &dyn Editor,
    state: &State,
    entry: &Entry,
    seen: Observation,
) -> Result<Txn, String> {
    let mut txn = Txn::default();
    Journal::guard(&mut txn, state, &entry.address);
    let deleting = entry.status() == Some(StepStatus::Deleting);
    match seen {
        Observation::Unknown { reason } => {
            return Err(format!(
                "an earlier step was interrupted, and what it did cannot be read: {reason}"
            ));
        }
        Observation::Present { drift, outputs, problems } if !deleting && drift.is_empty() => {
            let done = Entry { outputs, problems, ..entry.clone() };
            Journal::succeed(&mut txn, done, superseded(editor, state, entry));
        }
        Observation::Absent if deleting => Journal::succeed(&mut txn, entry.clone(), []),
        _ => Journal::fail(&mut txn, entry.clone()),
    }
    Ok(txn)
}
