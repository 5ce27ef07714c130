//! Rollout decisions: a pure function from a service's goal, its instances, their status in routes
//! and the time to the next moves. It keeps no state, so a restarted agent continues where the last
//! one stopped.

pub mod guard;
mod round;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::Duration};

pub use self::round::next;
use crate::model::{Generation, ProcessReport, ProcessState, Span, Timestamp};

/// The number of crashes at which a process counts as crash-looping.
const CRASH_LOOP: u32 = 3;

#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "the flags are independent")]
pub struct Goal {
    /// The instance indices that should run on this host.
    pub indices: BTreeSet<u32>,
    /// False while it is another host's turn to stop instances.
    pub may_begin: bool,
    pub version_choice: VersionChoice,
    /// The port of instance 0, if ports are fixed.
    pub first_port: Option<u16>,
    /// Whether an old instance must stop before its replacement starts, even if their ports do not
    /// clash.
    pub stop_first: bool,
    pub batch_size: usize,
    /// The indices in the latest batch moved to the new version. Empty before a rollout starts.
    pub batch: BTreeSet<u32>,
    /// Whether the batch replaces existing instances, as opposed to adding new ones.
    pub batch_replaces: bool,
    /// While there is a canary: the only indices that may get the new version.
    pub canaries: Option<BTreeSet<u32>>,
    /// Whether the desired version has failed.
    pub is_halted: bool,
    /// Whether to return even healthy instances to the last good version.
    pub reverts: bool,
    pub timeout: Duration,
    /// How long an instance of an unproven version must stay healthy.
    pub min_healthy: Duration,
}

/// Which version is current, meaning the version that new instances start on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VersionChoice {
    /// There is no version to start instances on.
    NoVersion,
    /// The last good version, because the desired one has failed or must wait. Only failed
    /// instances are replaced.
    Holding,
    /// The desired version, with no other version to fall back to.
    Rolling,
    /// The desired version, replacing a good one. If `fallback` is set, the two can run side by
    /// side.
    Trying { fallback: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub index: u32,
    pub generation: Generation,
}

#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "the flags are independent")]
pub struct Instance {
    pub slot: Slot,
    /// Whether the instance runs the current version.
    pub current: bool,
    /// Whether the instance runs the last good version.
    pub proven: bool,
    /// Whether the instance may serve traffic but must not replace another yet: it may still crash
    /// early, or its traffic is being judged.
    pub on_trial: bool,
    /// Whether it was taken out of the balancers because its version fails requests.
    pub is_faulty: bool,
    pub port: Option<u16>,
    pub stage: Stage,
    pub process: ProcessReport,
    /// Whether the instance's membership is up to date on every reachable balancer.
    pub joined: bool,
    pub rejection: Option<BalancerRejection>,
    /// The drain timeout. Set while a balancer may still be using the instance.
    pub held: Option<Duration>,
}

/// A balancer cannot accept an instance, and would have no members left if the old instances
/// stopped.
#[derive(Clone, Debug)]
pub struct BalancerRejection {
    pub reason: String,
    /// Whether this has lasted long enough to be reported.
    pub lasting: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Creating(Timestamp),
    Settled,
    /// The create step ended without the instance becoming healthy.
    CreateFailed,
    Deleting(Timestamp),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Move {
    /// Selects the next indices to move to the current version.
    Batch {
        indices: BTreeSet<u32>,
        replaces: bool,
    },
    Start(u32),
    /// Starts an instance on the last good version.
    FallBack(u32),
    /// Completes the create step of a healthy instance, which may then receive traffic.
    Admit(Slot),
    /// Fails the create step of an instance that did not become healthy.
    Reject {
        slot: Slot,
        reason: String,
    },
    /// Stops the rollout, because the new version failed at this index.
    Halt {
        index: u32,
        reason: String,
    },
    /// Gives up on an instance that is no longer wanted, before its create step has finished.
    Abandon(Slot),
    /// Clears the failure of an instance that became healthy after its create step failed.
    MarkRecovered(Slot),
    /// Starts an instance's delete step, which removes it from the balancers.
    Retire(Slot),
    Stop {
        slot: Slot,
        drained: bool,
    },
    /// Completes the delete step of an instance that has stopped.
    Forget(Slot),
}

impl Move {
    /// Returns the index of the move's instance, or `None` if the move concerns the whole rollout.
    pub fn index(&self) -> Option<u32> {
        match self {
            Self::Batch { .. } | Self::Halt { .. } => None,
            Self::Start(index) | Self::FallBack(index) => Some(*index),
            Self::Admit(slot)
            | Self::Reject { slot, .. }
            | Self::Abandon(slot)
            | Self::MarkRecovered(slot)
            | Self::Retire(slot)
            | Self::Stop { slot, .. }
            | Self::Forget(slot) => Some(slot.index),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Working,
    /// The instance count is correct, and a rollout is in progress.
    Rolling,
    /// All desired instances are running, healthy and in the balancers.
    Steady,
    /// Some instances are missing, and there is no version to start them on.
    Short,
    Unhealthy {
        index: u32,
        reason: String,
    },
}

/// Returns why a process counts as failed, or `None` if it is healthy or may still become healthy.
pub fn failure_reason(
    process: &ProcessReport,
    timeout: Duration,
    now: Timestamp,
) -> Option<String> {
    let reason = process.reason.as_deref().unwrap_or("still starting");
    match process.state {
        ProcessState::Healthy => None,
        ProcessState::Unhealthy => Some(reason.to_owned()),
        _ if process.crashes >= CRASH_LOOP => Some(reason.to_owned()),
        _ => (now.since(process.since) >= timeout)
            .then(|| format!("not healthy within {}: {reason}", Span(timeout))),
    }
}

impl Instance {
    fn is_healthy(&self) -> bool {
        self.process.state == ProcessState::Healthy
    }

    fn is_serving(&self) -> bool {
        self.is_healthy() && self.joined && self.stage == Stage::Settled
    }

    fn can_take_over(&self) -> bool {
        self.is_serving() && self.rejection.is_none() && !self.on_trial
    }

    fn is_in_flight(&self) -> bool {
        matches!(self.stage, Stage::Creating(_) | Stage::Deleting(_))
    }
}
