//! The change history: who changed what, and when.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Address, Difference, Fields, Id, Outcome, Place, Record, Revision, Timestamp, Verb};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Author {
    pub operation: Id,
    pub verb: Verb,
    pub actor: String,
    pub at: Timestamp,
}

/// One write to a record. It is stored in the same transaction as the record, so both have the same
/// revision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub address: Address,
    /// The sequence number of this change at its address. The autoscaler's are counted separately.
    pub serial: u64,
    /// The original revision, set only for a change imported from another store.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<Revision>,
    #[serde(flatten)]
    pub author: Author,
    /// The new spec, or `None` if the record was deleted.
    pub spec: Option<Fields>,
    /// The differences from the previous spec, with long values truncated. Empty for a new record.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub edits: Vec<Difference>,
    /// The secrets whose values changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rotated: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub created: bool,
    /// The record's manifest form, if it differs from the spec.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifest: Option<Fields>,
    /// How many other records were written in the same change.
    #[serde(default)]
    pub others: usize,
    /// Whether the replaced spec had not yet taken effect, in this record or in one that depends on
    /// it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub over_unfinished: bool,
    /// For a deletion: the record's `home`, where a rollback recreates it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<Place>,
    /// Why the autoscaler made the change, or what the change did to the autoscaler.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Change {
    pub fn is_autoscaled(&self) -> bool {
        self.author.verb == Verb::Autoscale
    }

    /// Whether the change goes beyond the routine fields (`instances`, `state` and `annotation`).
    pub fn is_substantial(&self) -> bool {
        self.created
            || self.spec.is_none()
            || self.edits.iter().any(|edit| !Record::is_routine(&edit.field))
    }
}

/// The outcome of a change, stored when its operation finishes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

/// An operation that changed resources or the snapshot without changing their records.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OperationEvent {
    #[serde(flatten)]
    pub author: Author,
    /// The first few addresses that it affected.
    pub addresses: BTreeSet<Address>,
    #[serde(flatten)]
    pub verdict: Verdict,
}
