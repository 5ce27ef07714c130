//! No real thing has two owners. An entry names the thing that it owns, and a key in the store
//! names that thing's owner; both are written before the create's side effect.

use super::{Editor, StepResult};
use crate::{
    model::{Address, Entry},
    store::{self, State, Store, Stored, Txn, keys},
};

pub fn key(entry: &Entry) -> Option<String> {
    entry.owns.as_ref().map(|thing| keys::owner(entry.address.kind(), thing))
}

pub struct Taken {
    /// The thing is an outgoing copy's, as after a rename, so it is trueup's to overwrite.
    pub inherited: bool,
    /// Gives it back, for a create that fails.
    pub undo: Txn,
}

/// Adds to `txn` what makes `new` the owner of the thing that it names.
pub async fn take(
    store: &dyn Store,
    editor: &dyn Editor,
    txn: &mut Txn,
    new: &Entry,
) -> Result<Taken, StepResult> {
    let mut taken = Taken { inherited: false, undo: Txn::default() };
    let (Some(key), Some(thing)) = (key(new), &new.owns) else { return Ok(taken) };
    let owner = store::read::<Address>(store, &key).await?;
    txn.expect(key.clone(), owner.as_ref().map(|owner| owner.revision))
        .put(key.clone(), &new.address);
    let Some(Stored { value: owner, .. }) = owner else {
        taken.undo.remove(key);
        return Ok(taken);
    };
    taken.undo.put(key, &owner);
    let theirs = State::load(store, &keys::about(&owner)).await?;
    for copy in theirs.copies(&owner).filter(|copy| copy.owns == new.owns) {
        // A record keeps what it was applied as, and what it still spells out.
        let is_kept = theirs.records.get(&owner).is_some_and(|record| {
            copy.applied.as_ref() == Some(&record.hash)
                || editor.identity(&record.spec) == editor.identity(&copy.inputs)
        });
        let is_busy = copy.step.is_some() && !theirs.is_interrupted(copy);
        if owner != new.address && (is_kept || is_busy) {
            return Err(StepResult::Failed(format!("{thing} belongs to {owner}")));
        }
        txn.expect(keys::entry(&copy.id()), Some(copy.revision));
        taken.inherited = true;
    }
    Ok(taken)
}

/// Whether the real thing is still this entry's to delete. `txn` is made to depend on the answer.
pub async fn holds(store: &dyn Store, txn: &mut Txn, entry: &Entry) -> store::Result<bool> {
    let Some(key) = key(entry) else { return Ok(false) };
    let owner = store::read::<Address>(store, &key).await?;
    txn.expect(key, owner.as_ref().map(|owner| owner.revision));
    Ok(owner.is_none_or(|owner| owner.value == entry.address))
}
