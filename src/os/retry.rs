//! Repeats a read-modify-write that lost a race with another writer.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::clock;

#[derive(Clone, Copy)]
pub struct RetryPolicy {
    /// The limits on the number of attempts and on their total time.
    pub tries: u32,
    pub within: Duration,
    /// The pause doubles from `first` up to `longest`.
    pub first: Duration,
    pub longest: Duration,
    /// Whether slow attempts get longer pauses. Only one of several overlapping attempts can
    /// succeed, so on a slower server the writers must spread out further.
    pub adapts: bool,
}

impl RetryPolicy {
    /// The policy for writes to the store.
    pub const STORE: Self = Self {
        tries: 50,
        within: Duration::MAX,
        first: Duration::from_millis(2),
        longest: Duration::from_millis(200),
        adapts: false,
    };
    const MAX_ADAPTED: Duration = Duration::from_secs(8);

    fn pause(&self, attempt: u32, took: Duration) -> Duration {
        let took = if self.adapts { took } else { Duration::ZERO };
        let longest = (50 * took).min(Self::MAX_ADAPTED).max(self.longest);
        clock::back_off(attempt, took.clamp(self.first, longest), longest)
    }
}

/// Paces the attempts of a `while attempts.next().await` loop, which returns on success and goes
/// round on a conflict. It takes no closure, because the future of an async closure is not `Send`.
pub fn retry_on_conflict(policy: RetryPolicy) -> Attempts {
    Attempts { policy, made: 0, first_began: Instant::now(), last_began: Instant::now() }
}

pub struct Attempts {
    policy: RetryPolicy,
    made: u32,
    first_began: Instant,
    last_began: Instant,
}

impl Attempts {
    /// Returns whether to make another attempt, after a pause unless it is the first.
    pub async fn next(&mut self) -> bool {
        if let Some(retries) = self.made.checked_sub(1) {
            if self.made == self.policy.tries || self.first_began.elapsed() >= self.policy.within {
                return false;
            }
            sleep(self.policy.pause(retries, self.last_began.elapsed())).await;
        }
        (self.made, self.last_began) = (self.made + 1, Instant::now());
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn count(policy: RetryPolicy) -> u32 {
        let (mut attempts, mut count) = (retry_on_conflict(policy), 0);
        while attempts.next().await {
            count += 1;
        }
        count
    }

    #[tokio::test(start_paused = true)]
    async fn it_tries_at_least_once_and_stops_at_either_limit() {
        assert_eq!(count(RetryPolicy::STORE).await, 50);
        assert_eq!(count(RetryPolicy { within: Duration::ZERO, ..RetryPolicy::STORE }).await, 1);
    }
}
