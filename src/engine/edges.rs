//! Keeps the snapshot's edges sound, whatever runs at the same time: each leads to an address that
//! has an entry, and they form no cycle.

use std::collections::BTreeSet;

use super::{Journal, resolve};
use crate::{
    model::{Address, Entry, EntryId},
    store::{Compare, Range, Result, State, Store, Txn, keys},
};

/// The entries with an edge to `address`. `txn` is made to depend on there being no others.
pub async fn dependents(store: &dyn Store, txn: &mut Txn, address: &Address) -> Result<State> {
    let listing = store.list(&[Range::Prefix(keys::dependents(address))]).await?;
    txn.require(Compare::NoneNewer(keys::dependents(address), listing.revision));
    let key = |id: EntryId| Range::Key(keys::entry(&id));
    let ranges: Vec<_> =
        listing.items.iter().map(|item| Ok(key(item.decode()?.value))).collect::<Result<_>>()?;
    if ranges.is_empty() { Ok(State::default()) } else { State::load(store, &ranges).await }
}

/// Removes copies of one address, and with the last of them every edge to it.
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
        // A step in flight on it goes on, and reads it again before it ends.
        txn.expect(keys::entry(&dependent.id()), Some(stored.revision));
        Journal::put(txn, &found, &dependent);
    }
    Ok(())
}

/// Those of `needs` that an entry at `address` may have edges to. One from which old edges lead
/// back is left out until they have gone, since nothing in a cycle could ever be deleted.
pub async fn admissible(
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
