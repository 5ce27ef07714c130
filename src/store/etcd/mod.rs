//! The store that several machines share: one prefix of an etcd cluster, over its gRPC API.

mod access;
mod client;
mod format;
mod layout;
mod leases;
mod reader;
#[cfg(test)]
pub mod tests;
mod watch;
mod wire;
mod writer;

use std::sync::Arc;

pub use access::Access;
use async_trait::async_trait;

use self::{client::Client, format::Format, leases::Leases};
use super::{Commit, Listing, Range, Result, Store, StoreError, Txn, Watch, Write};
use crate::model::{Id, Revision};

/// Of a transaction's writes. etcd takes 1.5 MiB, with the compares and its own framing.
const CAPACITY: usize = 1300 << 10;
/// etcd keeps every old value until it is told not to. This many revisions of them stay.
const REVISIONS_KEPT: u64 = 5000;
/// Whoever commits a revision that is a multiple of this tells it.
const COMPACT_EVERY: u64 = 128;

pub struct Etcd {
    client: Arc<Client>,
    format: Format,
    leases: Leases,
}

impl Etcd {
    /// It connects on first use, and again whenever it has to.
    pub fn open(access: Access) -> Result<Self, String> {
        let client = Arc::new(Client::new(access)?);
        Ok(Self { client, format: Format::default(), leases: Leases::default() })
    }

    async fn compact(&self, revision: u64) {
        // Someone else may have gone further, or the user may not be allowed to.
        let _ = self.client.tell::<_, ()>(wire::COMPACT, wire::Compact { revision }).await;
    }
}

#[async_trait]
impl Store for Etcd {
    async fn list(&self, ranges: &[Range]) -> Result<Listing> {
        self.format.before_read(&self.client).await?;
        reader::list(&self.client, ranges, false).await
    }

    async fn commit(&self, txn: Arc<Txn>) -> Result<Commit> {
        // A session adds its receipt to what has been measured.
        let size = txn.size();
        if size > CAPACITY + (1 << 10) {
            return Err(StoreError::TooLarge { size, most: CAPACITY });
        }
        self.format.before_write(&self.client).await?;
        let commit = writer::commit(&self.client, &txn).await?;
        match commit {
            Commit::Done(Revision(reached)) => {
                if self.client.access.compact
                    && reached > REVISIONS_KEPT
                    && reached.is_multiple_of(COMPACT_EVERY)
                {
                    self.compact(reached - REVISIONS_KEPT).await;
                }
            }
            // A compare of a key that has gone with the lease fails before etcd looks at the lease.
            Commit::Rejected => {
                if let Some(&Write::Put { lease: Some(lease), .. }) = txn.writes.last()
                    && self.leases.has_ended(&self.client, lease).await
                {
                    return Err(StoreError::LeaseEnded);
                }
            }
        }
        Ok(commit)
    }

    fn watch(&self, ranges: &[Range], revision: Revision) -> Box<dyn Watch> {
        Box::new(watch::Follower::new(self.client.clone(), ranges, revision))
    }

    async fn grant(&self) -> Result<Id> {
        self.leases.grant(&self.client).await
    }

    async fn revoke(&self, lease: Id) -> Result<()> {
        self.leases.revoke(&self.client, lease).await
    }

    async fn raise_format(&self) -> Result<()> {
        format::raise(&self.client).await
    }

    fn capacity(&self) -> usize {
        CAPACITY
    }
}
