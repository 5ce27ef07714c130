//! The rollout state, stored in a service's group entry or, on a host, in its placement.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Version;
use crate::{
    model::{Entry, Hash, Revision, fields},
    runtime::spec::Health,
};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RolloutState {
    pub good: Option<Version>,
    /// The hash of the record that the last good version came from.
    pub good_spec: Option<Hash>,
    pub halted: Option<Halt>,
    pub batch: Option<Batch>,
    pub refused: Option<RejectedCheck>,
    /// The good version and spec before these, while the rollout may still fail on another host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<(Version, Option<Hash>)>,
}

/// A new health check that was rejected because it failed on a healthy instance.
#[derive(Serialize, Deserialize)]
pub struct RejectedCheck {
    pub health: Health,
    pub at: Revision,
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
pub struct Halt {
    /// The hash of the version and its health and rollout settings. If it changes, the rollout is
    /// retried.
    pub attempt: Hash,
    /// See [`Version::settings`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub settings: Option<Hash>,
    /// Only a request made after this revision resumes the rollout.
    pub at: Revision,
    pub reason: String,
}

/// The instance indices in a rollout's latest batch.
#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub version: Hash,
    pub indices: BTreeSet<u32>,
    /// Whether these indices already had instances.
    pub replaces: bool,
    /// Whether those instances stop before their replacements start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_gap: bool,
}

impl Halt {
    pub fn new(version: &Version, at: Revision, reason: String) -> Self {
        Self { attempt: version.attempt(), settings: Some(version.settings()), at, reason }
    }

    /// Returns whether `wanted` is what has failed. A restart retries a failed version by a request,
    /// so that withdrawing the restart does not retry it once more.
    pub fn is_about(&self, wanted: &Version, good: Option<&Version>) -> bool {
        let is_new = good.is_some_and(|good| good.fixed != wanted.fixed);
        self.attempt == wanted.attempt() || (is_new && self.settings == Some(wanted.settings()))
    }
}

impl RolloutState {
    pub fn of(group: &Entry) -> Self {
        fields::parse(&group.private).unwrap_or_default()
    }
}
