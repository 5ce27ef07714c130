//! Publishes status to the store. Only changes are written, so an idle agent writes nothing.

use std::{collections::BTreeMap, time::Duration};

use serde::Serialize;

use crate::{
    kinds::placement,
    model::{Address, Here, Operation, StepReport, Timestamp},
    store::{State, Stored, Txn, keys},
};

/// A shared store sends the agent's operation to every watcher on each step, so the operation keeps
/// only recent steps and a few older ones.
const RECENT_FOR: Duration = Duration::from_secs(3);
const OLD_STEPS: usize = 24;

pub fn put_operation(txn: &mut Txn, mut operation: Operation, here: &Here, now: Timestamp) {
    let is_old = |step: &&StepReport| step.ended.is_some_and(|at| now.since(at) > RECENT_FOR);
    let spare = if here.shared { operation.recent.len().saturating_sub(OLD_STEPS) } else { 0 };
    let old = operation.recent.iter().take(spare).take_while(is_old).count();
    operation.recent.drain(..old);
    txn.put_leased(operation.id, keys::operation(operation.id), &operation);
}

/// Returns whether another agent manages this placement of a record.
pub fn is_their_placement(state: &State, here: &Here, address: &Address) -> bool {
    let root = address.root();
    placement::all(state, &root)
        .iter()
        .any(|it| !placement::is_ours(state, here, it) && it.placement_of(&root) == *address)
}

/// Makes this agent's part of `stored` equal to `current`. A `None` in `current` keeps the stored
/// value, and so does a report for which `is_theirs` holds: that is another agent's to remove.
pub fn sync<K: Ord, T: PartialEq + Serialize>(
    txn: &mut Txn,
    (stored, is_theirs): (&BTreeMap<K, Stored<T>>, impl Fn(&K) -> bool),
    current: BTreeMap<&K, Option<T>>,
    key: fn(&K) -> String,
) {
    for gone in stored.keys().filter(|id| !current.contains_key(id) && !is_theirs(id)) {
        txn.remove(key(gone));
    }
    for (id, value) in current {
        if let Some(value) = value.filter(|it| stored.get(id).is_none_or(|old| old.value != *it)) {
            txn.put(key(id), &value);
        }
    }
}
