//! Moves a resource from an address that no longer wants it to one that does, in one commit.

use crate::{
    engine::{
        edges, identity,
        journal::Journal,
        resolve,
        step_context::{Attempt, StepContext},
        step_result::StepResult,
    },
    model::{Address, Entry, Planned, Record, StoredObservation, quoting::Syntax, template},
    store::{self, State, Stored, Txn, keys},
};

/// Unless the entry was moved, the caller must check again.
#[derive(PartialEq, Eq)]
pub enum TakeOver {
    Moved,
    /// The other address does not have the resource.
    Missing,
    /// The store changed concurrently.
    Conflict,
}

/// Moves the entry at `other` that owns the resource of `new` to the address of `new`, as its
/// newest copy.
pub async fn take_over(
    site: &StepContext<'_>,
    mut txn: Txn,
    state: &State,
    new: &Entry,
    other: &Address,
) -> Attempt<TakeOver> {
    let record = store::read::<Record>(site.store(), &keys::record(other)).await?;
    let their_site = StepContext { address: other, record: record.as_deref(), ..*site };
    let theirs = their_site.load_when_idle(|_| Ok(())).await.map_err(|result| match result {
        StepResult::Failed(cause) => {
            StepResult::Failed(format!("the resource belongs to {other}: {cause}"))
        }
        StepResult::Undecided(cause) => {
            StepResult::Undecided(format!("the resource belongs to {other}: {cause}"))
        }
        other => other,
    })?;
    txn.expect(keys::record(other), record.as_ref().map(|record| record.revision));
    Journal::guard(&mut txn, &theirs, other);
    let defining_inputs = |entry: &Entry| identity::defining_inputs(site.editor, &entry.inputs);
    let is_it = |copy: &&Stored<Entry>| match new.owns {
        Some(_) => copy.owns == new.owns,
        None => record.is_none() && !copy.external && defining_inputs(copy) == defining_inputs(new),
    };
    let Some(copy) = theirs.copies(other).rev().find(is_it) else {
        // An owner key without a matching entry only occurs in a damaged store.
        if let Some(key) = keys::owner(new) {
            txn.remove(key);
            site.commit(txn).await?;
        }
        if site.editor.planner().is_some() && theirs.entry(other).is_some() {
            return Err(StepResult::Skipped(format!("{other} has changed since the plan")));
        }
        return Ok(TakeOver::Missing);
    };
    if let Some(record) = &record
        && still_wants(&their_site, record, &theirs, copy).await
    {
        let thing = new.owns.as_deref().unwrap_or_default();
        return Err(StepResult::Failed(format!("{thing} belongs to {other}")));
    }
    edges::remove(site.store(), &mut txn, &theirs, &[copy]).await?;
    let moved = Entry {
        address: new.address.clone(),
        generation: new.generation,
        // The edge to its former address is among those that were just removed.
        dependencies: &new.dependencies - &[other.clone()].into(),
        applied: None,
        // A refresh never reads an old copy.
        doubtful: copy.doubtful || theirs.entry(other) != Some(copy),
        ..copy.value.clone()
    };
    Journal::amend(&mut txn, state, &moved);
    txn.remove(keys::stored_observation(&new.address));
    if record.is_none() {
        txn.remove(keys::stored_observation(other));
    }
    if let Some(seen) = theirs.stored_observation(copy) {
        let seen = StoredObservation { generation: moved.generation, ..seen.clone() };
        txn.remove(keys::stored_observation(other))
            .put(keys::stored_observation(&new.address), &seen);
    }
    Ok(site.commit(txn).await?.map_or(TakeOver::Conflict, |_| TakeOver::Moved))
}

/// Whether `record` still wants the resource of `copy`. Assumes so if the answer depends on an
/// unresolved reference.
pub async fn still_wants(
    site: &StepContext<'_>,
    record: &Record,
    state: &State,
    copy: &Entry,
) -> bool {
    let provider = site.provider();
    let written_out = || {
        let written = provider.inputs(&record.spec);
        let blanked =
            template::fill(&written, |_| Syntax::Plain, |_| Planned::unknown()).ok()?.fields;
        (identity::of(site.editor, &written) == identity::of(site.editor, &blanked))
            .then_some(blanked)
    };
    let Some(inputs) = resolve::inputs(provider, record, state).ok().or_else(written_out) else {
        return true;
    };
    !record.is_external()
        && (identity::of(site.editor, &inputs) == identity::of(site.editor, &copy.inputs)
            || identity::located(site.editor, &inputs).await == copy.owns)
}
