//! Decides how often the agent reconciles all of its records.
//!
//! The cost of a full round grows with the stack, so larger stacks get longer pauses between them.
//! In between, a store change triggers a partial round over only the affected records.

use std::time::Duration;

use tokio::time::Instant;

/// The minimum pause, and the pause as a multiple of the last full round's CPU time; the longer
/// applies. `BUSY` is used while something is waiting on a timer, and `IDLE` otherwise.
const BUSY: (Duration, u32) = (Duration::from_millis(50), 10);
const IDLE: (Duration, u32) = (Duration::from_secs(2), 500);
const LONGEST: Duration = Duration::from_mins(1);
/// Full rounds take at most a quarter of the agent's time.
const SHORTEST: u32 = 3;

pub struct Pace {
    last_full: Instant,
    cost: Duration,
}

impl Pace {
    pub fn new() -> Self {
        Self { last_full: Instant::now(), cost: Duration::ZERO }
    }

    pub fn note_full_round(&mut self, cost: Duration) {
        *self = Self { last_full: Instant::now(), cost };
    }

    pub fn until_full_round(&self) -> Duration {
        (self.cost * SHORTEST).saturating_sub(self.last_full.elapsed())
    }

    pub fn pause(&self, is_busy: bool) -> Duration {
        let (least, factor) = if is_busy { BUSY } else { IDLE };
        (self.cost * factor).clamp(least, LONGEST)
    }
}
