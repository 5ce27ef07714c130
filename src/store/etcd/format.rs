//! The format of the keys under a stack's prefix. A process checks it before its first read or write.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use tokio::sync::OnceCell;

use super::{client::Client, reader};
use crate::store::{Range, Result, StoreError, Txn, Write, keys::FORMAT};

/// It is listed only for whoever asks for this very key.
pub const KEY: &str = "~format";

/// Holds whether the store is known to bear its format.
#[derive(Default)]
pub struct Format(OnceCell<AtomicBool>);

impl Format {
    pub async fn check(&self, client: &Client) -> Result<&AtomicBool> {
        let read = || async {
            let listing = reader::list(client, &[Range::Key(KEY.to_owned())], false).await?;
            let Some(item) = listing.items.first() else { return Ok(false.into()) };
            match serde_json::from_slice(&item.value) {
                Ok(FORMAT) => Ok(true.into()),
                Ok(found) if found > FORMAT => Err(StoreError::Newer { found, known: FORMAT }),
                _ => Err(StoreError::Failed(format!("its key {KEY} is no format of trueup's"))),
            }
        };
        self.0.get_or_try_init(read).await
    }

    /// The same transaction, which also writes the format where the store does not bear it yet.
    pub async fn stamped(&self, client: &Client, mut txn: Arc<Txn>) -> Result<Arc<Txn>> {
        if !self.check(client).await?.load(Ordering::Relaxed) && !txn.writes.is_empty() {
            let value = FORMAT.to_string().into_bytes();
            let stamp = Write::Put { key: KEY.to_owned(), value, lease: None };
            Arc::make_mut(&mut txn).writes.insert(0, stamp);
        }
        Ok(txn)
    }

    pub fn note_written(&self) {
        self.0.get().into_iter().for_each(|it| it.store(true, Ordering::Relaxed));
    }
}
