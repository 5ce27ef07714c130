//! A store that loses requests and replies on demand, for tests.

use std::{collections::VecDeque, sync::Arc};

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{Commit, Listing, Range, Result, Shared, Store, StoreError, Txn, Watch};
use crate::model::{Id, Revision};

#[derive(Clone, Copy)]
pub enum Fault {
    /// The commit never arrives.
    LoseRequest,
    /// The commit takes effect, but its reply is lost.
    LoseReply,
}

pub struct Faulty {
    inner: Shared,
    /// The faults to inject, one for each of the next commits.
    pub faults: Mutex<VecDeque<Fault>>,
}

impl Faulty {
    pub fn over(inner: Shared) -> Arc<Self> {
        Arc::new(Self { inner, faults: Mutex::default() })
    }
}

#[async_trait]
impl Store for Faulty {
    async fn list(&self, ranges: &[Range]) -> Result<Listing> {
        self.inner.list(ranges).await
    }

    async fn commit(&self, txn: Arc<Txn>) -> Result<Commit> {
        let fault = self.faults.lock().pop_front();
        match fault {
            None => return self.inner.commit(txn).await,
            Some(Fault::LoseReply) => drop(self.inner.commit(txn).await),
            Some(Fault::LoseRequest) => {}
        }
        Err(StoreError::Unconfirmed("injected fault".to_owned()))
    }

    fn watch(&self, ranges: &[Range], revision: Revision) -> Box<dyn Watch> {
        self.inner.watch(ranges, revision)
    }

    async fn grant(&self) -> Result<Id> {
        self.inner.grant().await
    }

    async fn revoke(&self, lease: Id) -> Result<()> {
        self.inner.revoke(lease).await
    }
}
