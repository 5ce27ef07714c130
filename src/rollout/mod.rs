//! A pure function from a service, its instances, its routes' view of them and the time to the
//! next moves. It remembers nothing, so an agent that starts anew carries on where the last left off.

mod round;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::Duration};

pub use round::next;

use crate::model::{Generation, ProcessReport, ProcessState, Span, Timestamp};

/// A process that has exited this often is not just unlucky.
const CRASH_LOOP: u32 = 3;

#[derive(Clone, Debug)]
pub struct Goal {
    /// Those that are to run in this place.
    pub indices: BTreeSet<u32>,
    /// False while it is another host's turn to take instances down.
    pub may_begin: bool,
    pub course: Course,
    /// The port of instance 0, where ports are fixed.
    pub first_port: Option<u16>,
    /// An index never has two instances, even where their ports would allow it.
    pub stop_first: bool,
    pub batch_size: usize,
    /// The indices that were last taken to the new version. Empty before a rollout has begun.
    pub batch: BTreeSet<u32>,
    /// They had instances before.
    pub batch_replaces: bool,
    pub timeout: Duration,
    /// For which an instance of an unproven version has to stay healthy.
    pub min_healthy: Duration,
}

/// Which version is the current one, on which instances start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Course {
    /// There is none.
    Stranded,
    /// The last good one, since the desired one has failed or has to wait. Only what has failed
    /// is replaced.
    Holding,
    /// The desired one, with no other to go back to.
    Rolling,
    /// The desired one, in place of a good one. With `fallback`, the two can run side by side.
    Trying { fallback: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub index: u32,
    pub generation: Generation,
}

#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Instance {
    pub slot: Slot,
    /// It is on the current version.
    pub current: bool,
    /// It is on the last good version.
    pub proven: bool,
    /// It may serve, but it has yet to show that it does not crash soon after its start.
    pub on_trial: bool,
    pub port: Option<u16>,
    pub stage: Stage,
    pub process: ProcessReport,
    /// Every balancer that answers has it as it should.
    pub joined: bool,
    pub shut_out: Option<ShutOut>,
    /// Set while some balancer may still be using it: the longest that it waits for that.
    pub held: Option<Duration>,
}

/// A balancer cannot take an instance, and would be left with nothing if the old ones went.
#[derive(Clone, Debug)]
pub struct ShutOut {
    pub reason: String,
    /// For long enough to be reported.
    pub lasting: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Creating(Timestamp),
    Settled,
    /// Its create ended without it being healthy.
    Flawed,
    Deleting(Timestamp),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Move {
    /// These indices are the next to go to the current version.
    Batch {
        indices: BTreeSet<u32>,
        replaces: bool,
    },
    Start(u32),
    /// Starts one on the last good version.
    FallBack(u32),
    /// It is healthy: its create succeeds, and it may get traffic.
    Admit(Slot),
    /// It did not turn healthy.
    Reject {
        slot: Slot,
        reason: String,
    },
    /// The new version has failed at this index, and the rollout stops.
    Halt {
        index: u32,
        reason: String,
    },
    /// It is no longer wanted, before its create has ended.
    Abandon(Slot),
    /// A flawed one has turned healthy after all.
    Absolve(Slot),
    /// Its delete begins, which takes it out of the balancers.
    Retire(Slot),
    Stop {
        slot: Slot,
        drained: bool,
    },
    /// It has stopped, and its delete succeeds.
    Forget(Slot),
}

impl Move {
    /// Of the instance that it is on, unless it is about the rollout as a whole.
    pub fn index(&self) -> Option<u32> {
        match self {
            Self::Batch { .. } | Self::Halt { .. } => None,
            Self::Start(index) | Self::FallBack(index) => Some(*index),
            Self::Admit(slot)
            | Self::Reject { slot, .. }
            | Self::Abandon(slot)
            | Self::Absolve(slot)
            | Self::Retire(slot)
            | Self::Stop { slot, .. }
            | Self::Forget(slot) => Some(slot.index),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Working,
    /// The count is right, and a rollout is under way.
    Rolling,
    /// The right indices are up, healthy and in the balancers.
    Steady,
    /// Some are missing, and there is no version to start them on.
    Short,
    Ailing {
        index: u32,
        reason: String,
    },
}

/// Why a process that is not healthy should no longer be waited for.
pub fn ailment(process: &ProcessReport, timeout: Duration, now: Timestamp) -> Option<String> {
    let reason = process.reason.as_deref().unwrap_or("it is still starting");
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
        self.is_serving() && self.shut_out.is_none() && !self.on_trial
    }

    fn is_in_flight(&self) -> bool {
        matches!(self.stage, Stage::Creating(_) | Stage::Deleting(_))
    }
}
