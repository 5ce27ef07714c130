//! Writing records, together with the index of who refers to whom.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Result, chronicle,
    parts::{Batch, Landed, Part},
};
use crate::{
    engine::graph,
    model::{Address, Author, Change, Record, Revision},
    os::clock,
    store::{Compare, Range, State, Store, Stored, Txn, keys},
};

/// Records as they are to be; `None` for one that goes.
pub type Changes = BTreeMap<Address, Option<Record>>;

/// Makes `changes`, provided that the records are still as in `state`, that what they refer to
/// still exists, and that nothing has come to refer to one that goes.
pub fn write(state: &State, changes: &Changes, author: &Author) -> Batch {
    write_over(state, (changes, &ordered(state, changes)), &BTreeSet::new(), author)
}

/// Each record that stays after all that it needs, and then each that goes before all that it
/// needed. So whoever sees a record with a new release also sees every task beneath it with that.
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

/// The same in a given order, where the history is to say that the last changes of some had yet
/// to take effect.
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
            ..chronicle::change(state, address, after.as_ref(), author)
        };
        let change = chronicle::add(&mut txn, state, &change);
        if let Some(after) = after {
            txn.put(keys::record(address), &Record { serial: change.serial, ..after.clone() });
        } else {
            txn.require(Compare::NoneNewer(keys::referrers(address), state.revision));
            txn.remove(keys::record(address)).remove(keys::sighting(address));
        }
        parts.push(Part { txn, written: Some(change), needs });
    }
    Batch { parts, ..Batch::default() }
}

/// For a change that gives a record a port, a path or the like, which was free at revision `since`.
pub fn guard_claims(txn: &mut Txn, since: Revision) {
    txn.require(Compare::NoneNewer(keys::LAST_CLAIM.to_owned(), since));
    txn.put(keys::LAST_CLAIM.to_owned(), &since);
}

/// The pause after a write has met another, before it is tried again.
pub async fn make_way(attempt: u32) {
    make_way_after(attempt, Duration::ZERO).await;
}

/// The same after a try that took this long. Only one of those that overlap can succeed, so on a
/// slower store a crowd has to spread out further.
pub async fn make_way_after(attempt: u32, took: Duration) {
    let longest = (50 * took).clamp(Duration::from_millis(200), Duration::from_secs(8));
    let first = took.clamp(Duration::from_millis(2), longest);
    tokio::time::sleep(clock::back_off(attempt, first, longest)).await;
}

/// Puts `changes` into `state`, as they have landed. Returns all that [`write`] needs of the
/// state as it was.
pub fn overlay(state: &mut State, changes: &Changes, landed: &Landed) -> State {
    let graves = state.graves.clone();
    let mut before = State { revision: state.revision, graves, ..State::default() };
    for (address, after) in changes {
        let replaced = match after {
            Some(record) => {
                let revision = landed.revision(address);
                state.records.insert(address.clone(), Stored { revision, value: record.clone() })
            }
            None => state.records.remove(address),
        };
        before.records.extend(replaced.map(|record| (address.clone(), record)));
    }
    before
}

/// The records that refer to any of `targets`.
pub async fn referrers(
    store: &dyn Store,
    targets: &BTreeSet<Address>,
) -> Result<BTreeSet<Address>> {
    let ranges: Vec<_> =
        targets.iter().map(|target| Range::Prefix(keys::referrers(target))).collect();
    store.list(&ranges).await?.items.iter().map(|item| Ok(item.decode()?.value)).collect()
}

/// `scope`, and all that refers to it, however indirectly.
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
