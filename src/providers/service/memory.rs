//! What a service's group entry remembers of its rollouts.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Health, Version};
use crate::model::{Entry, Hash, Revision, fields};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub good: Option<Version>,
    /// The hash of the record that the good version came from.
    pub good_spec: Option<Hash>,
    pub halted: Option<Halt>,
    pub batch: Option<Batch>,
    pub refused: Option<Refusal>,
}

/// A health check that failed on a healthy instance, and so was not taken on.
#[derive(Serialize, Deserialize)]
pub struct Refusal {
    pub health: Health,
    pub at: Revision,
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
pub struct Halt {
    /// Of the version and of how it was judged, a change of which is worth another try.
    pub attempt: Hash,
    /// Only a request made after this revision resumes the rollout.
    pub at: Revision,
    pub reason: String,
}

/// The indices that a rollout has last taken on.
#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub version: Hash,
    pub indices: BTreeSet<u32>,
    /// They had instances before.
    pub replaces: bool,
}

impl Memory {
    pub fn of(group: &Entry) -> Self {
        fields::parse(&group.private).unwrap_or_default()
    }
}
