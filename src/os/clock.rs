//! Clock, random ids and backoff.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::model::{Id, ProcessId, Timestamp};

pub fn now() -> Timestamp {
    Timestamp(0) + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Returns the CPU time that this thread has used.
pub fn thread_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

/// Returns the current time for use in a file name. Such names sort chronologically.
pub fn file_stamp() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace([':', '-'], "")
}

/// Returns an id from the system's randomness, so processes that start together do not collide.
#[expect(clippy::expect_used, reason = "Linux always has random bytes once it has booted")]
pub fn fresh_id() -> Id {
    Id(getrandom::u64().expect("the system has no source of random bytes"))
}

/// Returns the delay before retry number `attempt`. It doubles from `first` up to `longest`, minus
/// a jitter of up to half.
pub fn back_off(attempt: u32, first: Duration, longest: Duration) -> Duration {
    let full = first.saturating_mul(1 << attempt.min(20)).min(longest);
    full.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Returns when a process of this boot was started.
pub fn start_of(process: &ProcessId) -> Timestamp {
    let uptime = nix::time::ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default();
    let started = process.started.saturating_mul(1000) / rustix::param::clock_ticks_per_second();
    now() - uptime.saturating_sub(Duration::from_millis(started))
}
