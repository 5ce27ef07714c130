//! How a step reaches the snapshot: one commit before its side effect, and one after.
//!
//! | step | in flight | success | failure |
//! | --- | --- | --- | --- |
//! | create, update, read | a new entry with that status | status cleared, superseded copies removed | new entry removed |
//! | delete | the entry is `deleting` | entry removed | status cleared |
//!
//! Every write of an entry but an import's goes through here, with the index keys that follow from
//! it. These functions only add to a transaction, so that many steps can share one.

use std::collections::BTreeSet;

use crate::{
    model::{Address, Entry, Id, InFlight, Owner, Revision, StepStatus, Timestamp},
    store::{Compare, State, Txn, keys},
};

pub struct Journal {
    pub lease: Id,
    pub owner: Owner,
}

impl Journal {
    /// Makes the transaction require that the address is unclaimed and that its copies are
    /// unchanged since `state`.
    pub fn guard(txn: &mut Txn, state: &State, address: &Address) {
        txn.expect(keys::claim(address), None);
        txn.require(Compare::NoneNewer(keys::copies(address), state.revision));
        Self::guard_copies(txn, state, address);
    }

    pub fn guard_copies(txn: &mut Txn, state: &State, address: &Address) {
        for copy in state.copies(address) {
            txn.expect(keys::entry(&copy.id()), Some(copy.revision));
        }
    }

    /// Makes the transaction require that no edge to the address is newer than `state`.
    pub fn guard_dependents(txn: &mut Txn, state: &State, address: &Address) {
        txn.require(Compare::NoneNewer(keys::dependents(address), state.revision));
    }

    /// Claims the address. The commit's revision identifies the claim.
    pub fn claim(&self, txn: &mut Txn, state: &State, address: &Address) {
        Self::guard(txn, state, address);
        txn.put_leased(self.lease, keys::claim(address), &self.owner);
    }

    /// Claims the entry's address and marks the entry as in flight. The side effect may happen only
    /// after this is committed.
    pub fn begin(
        &self,
        txn: &mut Txn,
        state: &State,
        mut entry: Entry,
        status: StepStatus,
        now: Timestamp,
    ) -> Entry {
        entry.step = Some(InFlight { status, owner: self.owner.clone(), since: now });
        self.claim(txn, state, &entry.address);
        Self::put(txn, state, &entry);
        entry
    }

    /// Releases the claim, provided it is still the one made at revision `claim`. With nothing else
    /// in the transaction, this leaves the step interrupted.
    pub fn release(txn: &mut Txn, address: &Address, claim: Revision) {
        txn.expect(keys::claim(address), Some(claim)).remove(keys::claim(address));
    }

    pub fn succeed(txn: &mut Txn, state: &State, entry: Entry, superseded: &[&Entry]) {
        txn.remove(keys::stored_observation(&entry.address));
        if entry.status() == Some(StepStatus::Deleting) {
            Self::remove(txn, state, &[superseded, &[&entry]].concat());
        } else {
            Self::remove(txn, state, superseded);
            Self::put(txn, state, &Entry { step: None, ..entry });
        }
    }

    /// Changes an entry's bookkeeping, with no side effect to wait for.
    pub fn amend(txn: &mut Txn, state: &State, entry: &Entry) {
        Self::guard(txn, state, &entry.address);
        Self::put(txn, state, entry);
    }

    /// Writes an entry and its index keys. For each new edge, the transaction requires that the
    /// target still exists.
    pub fn put(txn: &mut Txn, state: &State, entry: &Entry) {
        let (id, nothing) = (entry.id(), BTreeSet::new());
        let stored = state.entries.get(&id);
        let before = stored.map_or(&nothing, |stored| &stored.value.dependencies);
        for dropped in before.difference(&entry.dependencies) {
            txn.remove(keys::dependent(dropped, &id));
        }
        for added in entry.dependencies.difference(before) {
            txn.put(keys::dependent(added, &id), &id);
            if let Some(target) = state.entry(added) {
                txn.require(Compare::Exists(keys::entry(&target.id())));
            }
        }
        if stored.is_none_or(|stored| stored.owns != entry.owns) {
            // A resource identified by its outputs gets its name, or a new one, only when its step
            // finishes.
            if let Some(former) = stored.and_then(|stored| keys::owner(stored)) {
                txn.remove(former);
            }
            if let Some(key) = keys::owner(entry) {
                txn.put(key, &entry.address);
            }
        }
        txn.put(keys::entry(&id), entry);
    }

    /// Removes copies of one address. If none remains, the caller must remove the edges to the
    /// address.
    pub fn remove(txn: &mut Txn, state: &State, gone: &[&Entry]) {
        let stays = |copy: &Entry| gone.iter().all(|entry| entry.generation != copy.generation);
        for entry in gone {
            let id = entry.id();
            for need in &entry.dependencies {
                txn.remove(keys::dependent(need, &id));
            }
            if let Some(key) = keys::owner(entry)
                && !state.copies(&entry.address).any(|copy| stays(copy) && copy.owns == entry.owns)
            {
                txn.remove(key);
            }
            txn.remove(keys::entry(&id));
        }
    }
}
