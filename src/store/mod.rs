//! The compare-and-swap store in which the console, the commands and the agent meet.
//!
//! [`Store`] knows only keys, bytes and revisions. [`keys`] gives them meaning, [`State`] is the
//! typed view, and all writes go through a [`Session`].

mod blank;
mod decode;
pub mod etcd;
#[cfg(test)]
pub mod faulty;
pub mod keys;
mod session;
mod sqlite;
mod state;
#[cfg(test)]
mod suite;
mod txn;

use std::sync::Arc;

use async_trait::async_trait;
pub use blank::Blank;
pub use session::Session;
pub use sqlite::Sqlite;
pub use state::{Mirror, State, Stored, read};
pub use txn::{Commit, Compare, Range, Txn, Write};

use crate::model::{Id, Revision, text};

pub type Shared = Arc<dyn Store>;
pub type Result<T, E = StoreError> = std::result::Result<T, E>;

#[async_trait]
pub trait Store: Send + Sync {
    /// Everything in `ranges`, as it was at one revision.
    async fn list(&self, ranges: &[Range]) -> Result<Listing>;

    async fn get(&self, key: &str) -> Result<Option<Item>> {
        Ok(self.list(&[Range::Key(key.to_owned())]).await?.items.pop())
    }

    /// Checks the compares and makes the writes as one step, on disk before it returns.
    async fn commit(&self, txn: Arc<Txn>) -> Result<Commit>;

    /// Follows `ranges` from just after `revision`.
    fn watch(&self, ranges: &[Range], revision: Revision) -> Box<dyn Watch>;

    /// A lease that lasts until it is revoked, or until this handle or its process is gone.
    async fn grant(&self) -> Result<Id>;

    /// Ends a lease, and removes the keys put under it.
    async fn revoke(&self, lease: Id) -> Result<()>;

    /// Marks a store of an earlier format as of this one, so that no earlier trueup opens it again.
    async fn raise_format(&self) -> Result<()> {
        Ok(())
    }

    /// The most that one transaction may weigh, by [`Txn::size`].
    fn capacity(&self) -> usize {
        usize::MAX
    }

    /// What a thorough look at the back end's own structures finds wrong with them.
    async fn damage(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

#[async_trait]
pub trait Watch: Send {
    /// Waits for the store to move on. Dropping the future loses nothing.
    async fn next(&mut self) -> Result<Update>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub key: String,
    pub value: Vec<u8>,
    /// Of the write that last put it.
    pub revision: Revision,
}

#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub revision: Revision,
    pub items: Vec<Item>,
}

/// Takes a watcher from its last revision to a later one. It holds whole transactions only, and
/// may leave out values that were overwritten in between.
#[derive(Clone, Debug, Default)]
pub struct Update {
    pub revision: Revision,
    /// The watcher fell too far behind: `put` is all that there is, and replaces what it had.
    pub reset: bool,
    pub put: Vec<Item>,
    pub removed: Vec<String>,
}

impl From<Listing> for Update {
    fn from(listing: Listing) -> Self {
        Self { revision: listing.revision, reset: true, put: listing.items, removed: Vec::new() }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// Nothing was written.
    #[error("the store failed: {0}")]
    Failed(String),
    /// Nothing was written.
    #[error("the store failed: {0}. What was stored is safe; make room, and run the command again")]
    Full(String),
    /// Nothing was written.
    #[error("the store at {store} cannot be reached: {why}")]
    Unreachable { store: String, why: String },
    #[error("this takes a write of {}, and the store takes {} at once", text::size(*size as u64), text::size(*most as u64))]
    TooLarge { size: usize, most: usize },
    #[error("the store's reply was lost ({0}); the write may have happened")]
    Unconfirmed(String),
    #[error("this operation's lease on the store has ended")]
    LeaseEnded,
    #[error("the store has format {found} and this trueup reads up to {known}; upgrade trueup")]
    Newer { found: i64, known: i64 },
    #[error(
        "the store is damaged ({0}), and was left as it is; `trueup state import FILE` restores an export"
    )]
    Damaged(String),
    #[error("the store holds something unreadable at {key}: {cause}")]
    Unreadable { key: String, cause: String },
}
