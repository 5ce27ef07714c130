//! Measures the CPU and memory use of a launch and everything that it has started.

use std::{collections::BTreeMap, time::Duration};

use nix::{time::clock_getcpuclockid, unistd::Pid};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    process,
    process_scan::{ProcessScan, Reach},
};
use crate::model::ProcessId;

/// The interval over which CPU time is measured.
const SAMPLE: Duration = Duration::from_millis(100);
/// The time between two scans grows by this much for each launch, within the limits below.
const RECOUNT_PER_LAUNCH: Duration = Duration::from_millis(400);
const MIN_RECOUNT: Duration = Duration::from_secs(10);
const MAX_RECOUNT: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// CPU use, in percent of one core.
    pub cpu_percent: f64,
    /// Resident memory, summed over the processes.
    pub memory_bytes: u64,
}

/// Measures launches over time. Scanning all of the machine's processes is expensive, so the
/// members found are reused while the launches stay the same, for up to [`MAX_RECOUNT`].
#[derive(Default)]
pub struct Meter {
    launches: Vec<Metered>,
    counted: Option<Instant>,
}

struct Metered {
    leader: ProcessId,
    members: Vec<i32>,
    at: Instant,
    time: Duration,
}

/// Returns the processes' total CPU time, including that of their reaped children, and their total
/// memory.
fn totals(members: &[i32]) -> (Duration, u64) {
    let one = |&pid: &i32| {
        let own = clock_getcpuclockid(Pid::from_raw(pid)).ok()?.now().ok()?;
        let stat = super::stat::stat(pid).ok()?;
        let reaped = stat.children_ticks * 1000 / rustix::param::clock_ticks_per_second();
        let memory = stat.resident_pages * rustix::param::page_size() as u64;
        Some((Duration::from(own) + Duration::from_millis(reaped), memory))
    };
    let found = members.iter().filter_map(one);
    found.fold((Duration::ZERO, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
}

impl Meter {
    /// Sets the launches that the next reading measures.
    pub async fn set_targets(&mut self, leaders: &[ProcessId]) {
        let same = self.launches.iter().map(|launch| &launch.leader).eq(leaders);
        let recount = RECOUNT_PER_LAUNCH
            .saturating_mul(leaders.len().try_into().unwrap_or(u32::MAX))
            .clamp(MIN_RECOUNT, MAX_RECOUNT);
        if same && (leaders.is_empty() || self.counted.is_some_and(|at| at.elapsed() < recount)) {
            return;
        }
        let processes = ProcessScan::take().await;
        let metered = |leader: &ProcessId| {
            let members: Vec<_> =
                processes.of(leader, Reach::Tree, false).iter().map(|it| it.pid).collect();
            Metered {
                leader: leader.clone(),
                at: Instant::now(),
                time: totals(&members).0,
                members,
            }
        };
        (self.launches, self.counted) =
            (leaders.iter().map(metered).collect(), Some(Instant::now()));
    }

    /// Returns the usage since the last reading, by the pid of each live leader.
    pub fn read(&mut self) -> BTreeMap<i32, Usage> {
        let alive = self.launches.iter_mut().filter(|launch| process::is_alive(&launch.leader));
        alive
            .map(|launch| {
                let ((time, memory_bytes), now) = (totals(&launch.members), Instant::now());
                let share = time.saturating_sub(launch.time).div_duration_f64(now - launch.at);
                (launch.at, launch.time) = (now, time);
                let cpu_percent = (share * 1000.0).round() / 10.0;
                (launch.leader.pid, Usage { cpu_percent, memory_bytes })
            })
            .collect()
    }
}

/// Takes a single reading, by the pid of each live leader.
pub async fn measure(leaders: &[ProcessId]) -> BTreeMap<i32, Usage> {
    let mut meter = Meter::default();
    if !leaders.is_empty() {
        meter.set_targets(leaders).await;
        sleep(SAMPLE).await;
    }
    meter.read()
}
