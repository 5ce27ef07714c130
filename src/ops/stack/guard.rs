//! The view of a record that callers get, and the preconditions that they can put on a change.

use serde::Serialize;

use super::error::{Error, Result};
use crate::{
    model::{Address, Fields, Hash, Record, Revision, Timestamp},
    store::Stored,
};

/// The shortest hash prefix that is accepted in place of the full hash.
pub const HASH_PREFIX: usize = 12;

pub fn is_hash(given: &str, hash: &Hash) -> bool {
    given.len() >= HASH_PREFIX && hash.as_str().starts_with(&given.to_lowercase())
}

#[derive(Clone, Debug, Serialize)]
pub struct RecordView {
    pub address: Address,
    pub revision: Revision,
    pub hash: Hash,
    pub spec: Fields,
    pub changed_by: String,
    pub changed_at: Timestamp,
}

impl From<&Stored<Record>> for RecordView {
    fn from(record: &Stored<Record>) -> Self {
        let Record { address, spec, hash, changed_by, changed_at, .. } = record.value.clone();
        Self { address, revision: record.revision, hash, spec, changed_by, changed_at }
    }
}

/// The revision and hash that the caller expects a record to have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guard {
    pub revision: Option<Revision>,
    pub hash: Option<String>,
}

impl Guard {
    pub fn check(&self, record: &Stored<Record>) -> Result<()> {
        let Record { address, hash, changed_by, .. } = &record.value;
        let differs = |expected: &&String| !is_hash(expected, hash);
        if let Some(expected) = self.revision.filter(|&expected| expected != record.revision) {
            Err(Error::Conflict(format!(
                "{address} is at revision {}, not {expected} (last changed by {changed_by})",
                record.revision
            )))
        } else if let Some(expected) = self.hash.as_ref().filter(differs) {
            Err(Error::Conflict(format!(
                "{address} has hash {hash:.12}, not {expected:.12} (last changed by {changed_by})"
            )))
        } else {
            Ok(())
        }
    }

    /// Turns a missing record into a conflict if the caller expected a specific revision or hash.
    pub fn explain(&self, error: Error) -> Error {
        match error {
            Error::Missing(cause) if *self != Self::default() => Error::Conflict(cause),
            other => other,
        }
    }
}

pub fn refuse_if_protected(record: &Record) -> Result<()> {
    let address = &record.address;
    if record.is_protected() {
        return Err(Error::Invalid(format!(
            "{address} is protected; first run `trueup set {address} protect=false`"
        )));
    }
    Ok(())
}
