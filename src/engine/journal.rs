//! How a step reaches the snapshot: one commit before its side effect, and one after.
//!
//! | step | in flight | success | failure |
//! | --- | --- | --- | --- |
//! | create, update, read | a new entry with that status | status cleared, superseded copies removed | new entry removed |
//! | delete | the entry is `deleting` | entry removed | status cleared |
//!
//! These functions only add to a transaction, so that many steps can share one.

use crate::{
    model::{Address, Entry, EntryId, Id, InFlight, Owner, Revision, StepStatus, Timestamp},
    store::{Compare, State, Txn, keys},
};

pub struct Journal {
    pub lease: Id,
    pub owner: Owner,
}

impl Journal {
    /// Makes the transaction depend on the address being unclaimed, and its copies as in `state`.
    pub fn guard(txn: &mut Txn, state: &State, address: &Address) {
        txn.expect(keys::claim(address), None);
        txn.require(Compare::NoneNewer(keys::copies(address), state.revision));
        for copy in state.copies(address) {
            txn.expect(keys::entry(&copy.id()), Some(copy.revision));
        }
    }

    /// Claims the entry's address and puts the entry in flight. Once this is committed, and no
    /// sooner, the side effect may happen. The commit's revision is the claim's.
    pub fn begin(
        &self,
        txn: &mut Txn,
        state: &State,
        mut entry: Entry,
        status: StepStatus,
        now: Timestamp,
    ) -> Entry {
        entry.step = Some(InFlight { status, owner: self.owner.clone(), since: now });
        Self::guard(txn, state, &entry.address);
        txn.put_leased(self.lease, keys::claim(&entry.address), &self.owner);
        txn.put(keys::entry(&entry.id()), &entry);
        entry
    }

    /// Gives up a claim that is still the one made at `claim`. With nothing else in the
    /// transaction, this leaves the step interrupted.
    pub fn release(txn: &mut Txn, address: &Address, claim: Revision) {
        txn.expect(keys::claim(address), Some(claim)).remove(keys::claim(address));
    }

    pub fn succeed(txn: &mut Txn, entry: Entry, superseded: impl IntoIterator<Item = EntryId>) {
        txn.remove(keys::sighting(&entry.address));
        for old in superseded {
            txn.remove(keys::entry(&old));
        }
        let stays = entry.status() != Some(StepStatus::Deleting);
        Self::settle(txn, entry, stays);
    }

    pub fn fail(txn: &mut Txn, entry: Entry) {
        let stays = entry.status() == Some(StepStatus::Deleting);
        Self::settle(txn, entry, stays);
    }

    fn settle(txn: &mut Txn, entry: Entry, stays: bool) {
        let key = keys::entry(&entry.id());
        if stays {
            txn.put(key, &Entry { step: None, ..entry });
        } else {
            txn.remove(key);
        }
    }

    /// Changes an entry's bookkeeping, with no side effect to wait for.
    pub fn amend(txn: &mut Txn, state: &State, entry: &Entry) {
        Self::guard(txn, state, &entry.address);
        txn.put(keys::entry(&entry.id()), entry);
    }
}
