//! What a launch and all that it has started take of the machine.

use std::{collections::BTreeMap, time::Duration};

use nix::{time::clock_getcpuclockid, unistd::Pid};
use tokio::time::{Instant, sleep};

use super::{
    census::{Census, Reach},
    process,
};
use crate::model::ProcessId;

/// Over which CPU time is measured.
const SAMPLE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Of one core.
    pub cpu_percent: f64,
    /// Resident, summed over the processes.
    pub memory_bytes: u64,
}

/// The time that a process has run, with that of the children that it has reaped.
fn cpu_time(pid: i32) -> Option<Duration> {
    let own = clock_getcpuclockid(Pid::from_raw(pid)).ok()?.now().ok()?;
    let ticks = process::stat(pid).ok()?.children_ticks;
    let reaped = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    Some(Duration::from(own) + reaped)
}

async fn sample(leaders: &[ProcessId]) -> Vec<(Instant, Duration, u64)> {
    let census = Census::take().await;
    let total = |leader| {
        let members = census.of(leader, Reach::Tree, false);
        let time = members.iter().filter_map(|it| cpu_time(it.pid)).sum();
        let pages: u64 = members.iter().map(|it| it.resident_pages).sum();
        (Instant::now(), time, pages * rustix::param::page_size() as u64)
    };
    leaders.iter().map(total).collect()
}

/// By the pid of each leader that is alive.
pub async fn measure(leaders: &[ProcessId]) -> BTreeMap<i32, Usage> {
    if leaders.is_empty() {
        return BTreeMap::new();
    }
    let before = sample(leaders).await;
    sleep(SAMPLE).await;
    let samples = leaders.iter().zip(before.into_iter().zip(sample(leaders).await));
    let alive = samples.filter(|(leader, _)| process::is_alive(leader));
    alive
        .map(|(leader, ((then, had, _), (now, has, memory_bytes)))| {
            let share = has.saturating_sub(had).div_duration_f64(now - then);
            (leader.pid, Usage { cpu_percent: (share * 1000.0).round() / 10.0, memory_bytes })
        })
        .collect()
}
