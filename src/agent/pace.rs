//! How often the agent looks at all of its records.
//!
//! A full round costs in proportion to the stack, so the larger that is, the longer the pauses between
//! them. In between, a change in the store gets a round of its own, over only the records that it bears on.

use std::time::Duration;

use tokio::time::Instant;

/// Each pause is this long at the least, or so many times the CPU time of the last full round.
/// One is for a stack in which something waits for time to pass, and one for a quiet stack.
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
