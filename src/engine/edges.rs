//! Keeps the snapshot's dependency edges valid under concurrent changes: each edge leads to an
//! address that has an entry, and there are no cycles.

use std::collections::BTreeSet;

use super::{journal::Journal, resolve};
use crate::{
    model::{Address, Entry, EntryId},
    store::{Compare, Range, Result, State, Store, Txn, keys},
};

/// Returns the entries with an edge to `address`, and makes `txn` fail if another is added.
pub async fn dependents(store: &dyn Store, txn: &mut Txn, address: &Address) -> Result<State> {
    let listing = store.list(&[Range::Prefix(keys::dependents(address))]).await?;
    txn.require(Compare::NoneNewer(keys::dependents(address), listing.revision));
    let key = |id: EntryId| Range::Key(keys::entry(&id));
    let ranges: Vec<_> =
        listing.items.iter().map(|item| Ok(key(item.decode()?.value))).collect::<Result<_>>()?;
    if ranges.is_empty() { Ok(State::default()) } else { State::load(store, &ranges).await }
}

/// Removes copies of one address. Removing the last copy also removes every edge to the address.
pub async fn remove(
    store: &dyn Store,
    txn: &mut Txn,
    state: &State,
    gone: &[&Entry],
) -> Result<()> {
    Journal::remove(txn, state, gone);
    let Some(Entry { address, .. }) = gone.first() else { return Ok(()) };
    if state.copies(address).count() > gone.len() {
        return Ok(());
    }
    let found = dependents(store, txn, address).await?;
    for stored in found.entries.values() {
        let mut dependent = stored.value.clone();
        dependent.dependencies.remove(address);
        // A step in flight on the dependent can continue, because it rereads its entry before it
        // finishes.
        txn.expect(keys::entry(&dependent.id()), Some(stored.revision));
        Journal::put(txn, &found, &dependent);
    }
    Ok(())
}

/// Returns the subset of `needs` that an entry at `address` may have edges to. A dependency that
/// would form a cycle with old edges is left out until those are removed, because nothing in a
/// cycle could ever be deleted.
pub async fn acyclic_edges(
    store: &dyn Store,
    txn: &mut Txn,
    state: &State,
    address: &Address,
    needs: &BTreeSet<Address>,
) -> Result<BTreeSet<Address>> {
    let mut edges = resolve::in_snapshot(state, needs);
    if state.entry(address).is_none() {
        return Ok(edges);
    }
    let present = state.copies(address).flat_map(|copy| copy.dependencies.clone()).collect();
    for need in &edges - &present {
        let (mut seen, mut front) = (BTreeSet::new(), BTreeSet::from([need.clone()]));
        while !front.is_empty() && !front.contains(address) {
            let ranges: Vec<_> = front.iter().map(|at| Range::Prefix(keys::copies(at))).collect();
            let found = State::load(store, &ranges).await?;
            for at in &front {
                txn.require(Compare::NoneNewer(keys::copies(at), found.revision));
            }
            seen.append(&mut front);
            let onward = found.entries.into_values().flat_map(|entry| entry.value.dependencies);
            front = onward.filter(|next| !seen.contains(next)).collect();
        }
        if !front.is_empty() {
            edges.remove(&need);
        }
    }
    Ok(edges)
}
