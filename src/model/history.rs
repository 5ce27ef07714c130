//! Who changed what, and when.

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

/// One write to a record. It is stored in the same transaction, and so at the record's revision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub address: Address,
    /// Counts the changes at this address.
    pub serial: u64,
    /// Only where it came in an import, from a store with revisions of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<Revision>,
    #[serde(flatten)]
    pub author: Author,
    /// `None` where the record was deleted.
    pub spec: Option<Fields>,
    /// From the spec before, with long values cut. A new record has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub edits: Vec<Difference>,
    /// The secrets that have another value than before.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rotated: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub created: bool,
    /// The record's manifest form, where that is not the spec.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifest: Option<Fields>,
    /// How many other records were written with it.
    #[serde(default)]
    pub others: usize,
    /// What it replaced had yet to take effect, in this record or in one that depends on it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub over_unfinished: bool,
    /// Of a deletion: the record's, to which a rollback brings it back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<Place>,
}

impl Change {
    /// Whether it changed more than what operators change all day.
    pub fn is_substantial(&self) -> bool {
        self.created
            || self.spec.is_none()
            || self.edits.iter().any(|edit| !Record::is_routine(&edit.field))
    }
}

/// What came of a change, stored when its operation ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

/// An operation that changed real things or the snapshot, other than by changing their records.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deed {
    #[serde(flatten)]
    pub author: Author,
    /// The first of the addresses that it touched.
    pub addresses: BTreeSet<Address>,
    #[serde(flatten)]
    pub verdict: Verdict,
}
