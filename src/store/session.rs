//! One writer's session with the store: a lease, and commits that take effect at most once.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::{Commit, Result, Shared, StoreError, Txn, keys, read};
use crate::{
    model::{Id, Revision},
    os::clock,
};

/// How many times a transaction whose reply was lost is resent before its outcome is reported as
/// unknown.
const RESENDS: u32 = 5;

/// Each commit stores its own id in a receipt key, and compares that receipt's revision, so a
/// resend can never apply twice. Receipts are reused, and stored under the lease: they do not
/// accumulate, and no commit succeeds once the lease has ended.
pub struct Session {
    store: Shared,
    lease: Id,
    receipts: Mutex<Receipts>,
}

#[derive(Default)]
struct Receipts {
    free: Vec<(usize, Option<Revision>)>,
    made: usize,
    latest: Revision,
    met_full_disk: bool,
}

impl Session {
    pub async fn open(store: Shared) -> Result<Self> {
        let lease = store.grant().await?;
        Ok(Self { store, lease, receipts: Mutex::default() })
    }

    pub fn store(&self) -> &Shared {
        &self.store
    }

    pub fn lease(&self) -> Id {
        self.lease
    }

    /// Returns the revision of this session's latest commit.
    pub fn latest(&self) -> Revision {
        self.receipts.lock().latest
    }

    /// Whether a commit has failed on a full disk. After that, a new step would probably be unable
    /// to store its result.
    pub fn has_hit_full_disk(&self) -> bool {
        self.receipts.lock().met_full_disk
    }

    pub async fn commit(&self, mut txn: Txn) -> Result<Commit> {
        let (slot, before) = {
            let mut receipts = self.receipts.lock();
            receipts.free.pop().unwrap_or_else(|| {
                receipts.made += 1;
                (receipts.made, None)
            })
        };
        let (key, id) = (keys::receipt(self.lease, slot), clock::fresh_id());
        txn.expect(key.clone(), before).put_leased(self.lease, key.clone(), &id);
        let txn = Arc::new(txn);
        let commit = match self.store.commit(txn.clone()).await {
            Err(lost @ StoreError::Unconfirmed(_)) => {
                match self.settle(txn, (&key, before), id).await.ok_or(lost)? {
                    // The receipt has been invalidated, and is not reused.
                    Commit::Rejected => return Ok(Commit::Rejected),
                    done @ Commit::Done(_) => done,
                }
            }
            Err(full @ StoreError::Full(_)) => {
                self.receipts.lock().met_full_disk = true;
                return Err(full);
            }
            Err(unwritten) => {
                self.receipts.lock().free.push((slot, before));
                return Err(unwritten);
            }
            Ok(answered) => answered,
        };
        let mut receipts = self.receipts.lock();
        receipts.free.push((slot, commit.revision().or(before)));
        receipts.latest = receipts.latest.max(commit.revision().unwrap_or_default());
        Ok(commit)
    }

    /// Commits the transactions together or, if that is rejected, one by one, so that one rejection
    /// does not block the others.
    pub async fn commit_each(&self, txns: &[Txn]) -> Result<()> {
        let mut together = Txn::default();
        for txn in txns {
            together.append(txn.clone());
        }
        if self.commit(together).await? == Commit::Rejected && txns.len() > 1 {
            try_join_all(txns.iter().map(|txn| self.commit(txn.clone()))).await?;
        }
        Ok(())
    }

    /// Determines the outcome of a transaction whose reply was lost. Returns `None` if it stays
    /// unknown.
    async fn settle(
        &self,
        txn: Arc<Txn>,
        (receipt, before): (&str, Option<Revision>),
        id: Id,
    ) -> Option<Commit> {
        for attempt in 0..RESENDS {
            let pause = clock::back_off(attempt, Duration::from_millis(10), Duration::from_secs(1));
            tokio::time::sleep(pause).await;
            match self.store.commit(txn.clone()).await {
                Ok(Commit::Rejected) => match read::<Id>(&*self.store, receipt).await {
                    Ok(Some(found)) if found.value == id => {
                        return Some(Commit::Done(found.revision));
                    }
                    Ok(Some(found)) if Some(found.revision) != before => {
                        return Some(Commit::Rejected);
                    }
                    Ok(_) if self.invalidate_receipt(receipt, before).await => {
                        return Some(Commit::Rejected);
                    }
                    _ => {}
                },
                Ok(done) => return Some(done),
                Err(StoreError::LeaseEnded) => break,
                Err(_) => {}
            }
        }
        None
    }

    /// Invalidates the receipt, so that no resend that is still in transit can ever apply. Success
    /// also shows that the lease was alive when the receipt was read; otherwise a missing receipt
    /// would prove nothing.
    async fn invalidate_receipt(&self, receipt: &str, before: Option<Revision>) -> bool {
        let mut txn = Txn::default();
        txn.expect(receipt.to_owned(), before).put_leased(self.lease, receipt.to_owned(), &Id(0));
        matches!(self.store.commit(Arc::new(txn)).await, Ok(Commit::Done(_)))
    }

    /// Revokes the lease, which releases every claim and request still held.
    pub async fn close(&self) {
        // If this fails, the lease still ends when the process exits.
        let _ = self.store.revoke(self.lease).await;
    }
}
