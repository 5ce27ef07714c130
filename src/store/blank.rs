//! An empty, read-only store for a folder where nothing has been applied, so that reading creates
//! no files there.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Commit, Listing, Range, Result, Store, StoreError, Txn, Update, Watch};
use crate::model::{Id, Revision};

pub struct Blank;

#[async_trait]
impl Store for Blank {
    async fn list(&self, _: &[Range]) -> Result<Listing> {
        Ok(Listing::default())
    }

    async fn commit(&self, _: Arc<Txn>) -> Result<Commit> {
        Err(StoreError::Failed("there is no store here yet; `trueup apply` creates it".to_owned()))
    }

    fn watch(&self, _: &[Range], _: Revision) -> Box<dyn Watch> {
        Box::new(Self)
    }

    async fn grant(&self) -> Result<Id> {
        Ok(Id(0))
    }

    async fn revoke(&self, _: Id) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Watch for Blank {
    async fn next(&mut self) -> Result<Update> {
        std::future::pending().await
    }
}
