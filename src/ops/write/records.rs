//! Writes records, together with the index of which records reference which.

use std::collections::BTreeSet;

use super::{
    batch::{Batch, Changes, Committed, Part},
    history_writer,
};
use crate::{
    engine::graph,
    model::{Address, Author, Change, Record, Revision},
    ops::stack::error::Result,
    store::{Compare, Range, State, Store, Stored, Txn, keys},
};

/// Builds a batch that applies `changes`, provided that the records are still as in `state`, that
/// what they reference still exists, and that nothing has started to reference a deleted one.
pub fn write(state: &State, changes: &Changes, author: &Author) -> Batch {
    write_over(state, (changes, &ordered(state, changes)), &BTreeSet::new(), author)
}

/// Orders the writes: each kept record after its dependencies, then each deleted record before its
/// dependencies. So a reader that sees a new release in a record also sees it in every task that
/// the record depends on.
pub fn ordered(state: &State, changes: &Changes) -> Vec<Address> {
    if changes.len() < 2 {
        return changes.keys().cloned().collect();
    }
    let kept = state.needs().filter(|(address, _)| !changes.contains_key(address));
    let put = changes.values().flatten().map(|record| (&record.address, &record.dependencies));
    let gone = state.needs().filter(|(address, _)| matches!(changes.get(address), Some(None)));
    match (graph::order(kept.chain(put)), graph::order(gone)) {
        (Ok(put), Ok(gone)) => {
            let put = put.into_iter().filter(|address| changes.contains_key(address));
            put.chain(gone.into_iter().rev()).cloned().collect()
        }
        // The planner refuses a cycle.
        _ => changes.keys().cloned().collect(),
    }
}

/// Like [`write`], in a given order. For the records in `unfinished`, the history notes that their
/// previous change had not taken effect yet.
pub fn write_over(
    state: &State,
    (changes, order): (&Changes, &[Address]),
    unfinished: &BTreeSet<Address>,
    author: &Author,
) -> Batch {
    let (mut parts, nothing) = (Vec::new(), BTreeSet::new());
    for (address, after) in order.iter().filter_map(|address| changes.get_key_value(address)) {
        let (mut txn, mut needs) = (Txn::default(), Vec::new());
        let before = state.records.get(address);
        let old = before.map_or(&nothing, |record| &record.value.dependencies);
        let new = after.as_ref().map_or(&nothing, |record| &record.dependencies);
        txn.expect(keys::record(address), before.map(|record| record.revision));
        for dropped in old.difference(new) {
            txn.remove(keys::referrer(dropped, address));
        }
        for added in new.difference(old) {
            txn.put(keys::referrer(added, address), address);
            if changes.contains_key(added) {
                needs.push(added.clone());
            } else {
                txn.require(Compare::Exists(keys::record(added)));
            }
        }
        let change = Change {
            others: changes.len() - 1,
            over_unfinished: unfinished.contains(address),
            ..history_writer::change(state, address, after.as_ref(), author)
        };
        let change = history_writer::add(&mut txn, state, &change);
        if let Some(after) = after {
            txn.put(keys::record(address), &Record { serial: change.serial, ..after.clone() });
        } else {
            txn.require(Compare::NoneNewer(keys::referrers(address), state.revision));
            txn.remove(keys::record(address)).remove(keys::stored_observation(address));
        }
        parts.push(Part { txn, written: Some(change), needs });
    }
    Batch { parts, ..Batch::default() }
}

/// Guards a change that claims a port, a path or similar that was free at revision `since`.
pub fn guard_claims(txn: &mut Txn, since: Revision) {
    txn.require(Compare::NoneNewer(keys::LAST_CLAIM.to_owned(), since));
    txn.put(keys::LAST_CLAIM.to_owned(), &since);
}

/// Applies committed `changes` to `state`. Returns the part of the previous state that [`write`]
/// needs.
pub fn overlay(state: &mut State, changes: &Changes, committed: &Committed) -> State {
    let deleted = state.deleted.clone();
    let mut before = State { revision: state.revision, deleted, ..State::default() };
    for (address, after) in changes {
        let replaced = match after {
            Some(record) => {
                let revision = committed.revision(address);
                state.records.insert(address.clone(), Stored { revision, value: record.clone() })
            }
            None => state.records.remove(address),
        };
        before.records.extend(replaced.map(|record| (address.clone(), record)));
    }
    before
}

/// Returns the records that reference any of `targets`.
pub async fn referrers(
    store: &dyn Store,
    targets: &BTreeSet<Address>,
) -> Result<BTreeSet<Address>> {
    let ranges: Vec<_> =
        targets.iter().map(|target| Range::Prefix(keys::referrers(target))).collect();
    store.list(&ranges).await?.items.iter().map(|item| Ok(item.decode()?.value)).collect()
}

/// Returns `scope` and every record that references it, directly or indirectly.
pub async fn with_referrers(
    store: &dyn Store,
    mut scope: BTreeSet<Address>,
) -> Result<BTreeSet<Address>> {
    let mut newest = scope.clone();
    while !newest.is_empty() {
        newest = &referrers(store, &newest).await? - &scope;
        scope.extend(newest.iter().cloned());
    }
    Ok(scope)
}
