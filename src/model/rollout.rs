//! A guarded rollout: its stage, which all agents share, and the traffic that each has compared.

use serde::{Deserialize, Serialize};

use super::{Hash, Revision, Span, Timestamp, traffic::Counts};

/// Identifies a version of a service on every host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VersionId {
    /// The hash of the fields that cannot change in a running process.
    pub launch: Hash,
    /// The restart counter at the last restart of all instances.
    pub restarts: u64,
}

/// It exists from the start of a rollout until the version is applied everywhere or is no longer
/// wanted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GuardedRollout {
    pub version: VersionId,
    /// The store's revision when this attempt began. It identifies the attempt.
    pub began: Revision,
    pub since: Timestamp,
    /// When the change that it rolls out was made.
    pub deployed: Timestamp,
    /// How operators know the two versions, such as `release 3`.
    pub new_name: String,
    pub old_name: String,
    pub stage: RolloutStage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RolloutStage {
    Canary(Canary),
    Rolling,
    Failed(RolloutFailure),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Canary {
    pub count: u32,
    /// The percentage of requests that the canaries get together.
    pub share: u32,
    pub watch: Span,
    pub is_manual: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolloutFailure {
    /// The hash of the version and its health and rollout settings, without its restarts. If it
    /// changes, the rollout is retried.
    pub attempt: Hash,
    /// Only a request made after this revision resumes the rollout.
    pub at: Revision,
    pub reason: String,
    /// Whether the version failed requests, so that even its healthy instances are unfit to serve.
    pub fails_requests: bool,
}

impl GuardedRollout {
    pub fn canary(&self) -> Option<&Canary> {
        if let RolloutStage::Canary(canary) = &self.stage { Some(canary) } else { None }
    }

    pub fn failure(&self) -> Option<&RolloutFailure> {
        if let RolloutStage::Failed(failure) = &self.stage { Some(failure) } else { None }
    }
}

/// The traffic of one version's instances.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct VersionTraffic {
    pub counts: Counts,
    /// The requests that were sent to it, from a balancer that counts them.
    pub sent: u64,
    pub in_flight: u64,
    /// The mean latency of the latest requests, from a balancer that has no histogram.
    pub mean_ms: Option<u64>,
}

impl VersionTraffic {
    /// Adds the traffic of the same time from another instance or balancer.
    pub fn add(&mut self, other: &Self) {
        let means = [&*self, other].map(|it| it.mean_ms.map(|mean| (mean, it.counts.requests)));
        let (total, requests) = (means.into_iter().flatten())
            .fold((0_u64, 0), |(total, all), (mean, own)| (total + mean * own, all + own));
        self.mean_ms = total.checked_div(requests);
        self.counts.add(&other.counts);
        self.sent += other.sent;
        self.in_flight += other.in_flight;
    }

    /// Returns how many requests are waiting for a reply, or were given up by their callers.
    pub fn unanswered(&self) -> u64 {
        self.sent.saturating_sub(self.counts.requests).max(self.in_flight)
    }
}

/// The traffic of a rollout's two versions while both have served.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Comparison {
    /// The attempt that this is about. See [`GuardedRollout::began`].
    pub began: Revision,
    pub new: VersionTraffic,
    pub old: VersionTraffic,
    /// How long the new version has served while an agent was watching.
    pub watched_ms: u64,
    /// The evidence that the new version fails more often, as the logarithm of a likelihood ratio.
    pub score: f64,
    /// How long the new version has had a request open and has replied to none.
    pub silent_ms: u64,
    /// Whether either version has had a request lately, even if they are far apart.
    pub is_in_use: bool,
    /// The service's requests in the last few seconds, up to a small number.
    pub recent: u64,
}

impl Comparison {
    /// Adds what another agent has compared.
    pub fn add(&mut self, other: &Self) {
        self.new.add(&other.new);
        self.old.add(&other.old);
        self.watched_ms = self.watched_ms.max(other.watched_ms);
        // One outage can mislead all agents in the same second, so their scores do not add up.
        self.score = self.score.max(other.score);
        self.silent_ms = self.silent_ms.max(other.silent_ms);
        self.is_in_use |= other.is_in_use;
        self.recent += other.recent;
    }

    pub fn watched(&self) -> std::time::Duration {
        std::time::Duration::from_millis(self.watched_ms)
    }
}
