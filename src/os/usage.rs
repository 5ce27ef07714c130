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
const RECOUNT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Of one core.
    pub cpu_percent: f64,
    /// Resident, summed over the processes.
    pub memory_bytes: u64,
}

/// Follows launches over time. A look at all of the machine's processes is dear, so it goes on with
/// the members that it found for as long as the launches stay the same, up to [`RECOUNT`].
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

/// The time that processes have run, with that of the children that they have reaped, and their memory.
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
    /// The next reading is of these, from now on.
    pub async fn aim(&mut self, leaders: &[ProcessId]) {
        let same = self.launches.iter().map(|launch| &launch.leader).eq(leaders);
        if same && (leaders.is_empty() || self.counted.is_some_and(|at| at.elapsed() < RECOUNT)) {
            return;
        }
        let census = Census::take().await;
        let metered = |leader: &ProcessId| {
            let members: Vec<_> =
                census.of(leader, Reach::Tree, false).iter().map(|it| it.pid).collect();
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

    /// Since the last reading, by the pid of each leader that is alive.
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

/// One reading, by the pid of each leader that is alive.
pub async fn measure(leaders: &[ProcessId]) -> BTreeMap<i32, Usage> {
    let mut meter = Meter::default();
    if !leaders.is_empty() {
        meter.aim(leaders).await;
        sleep(SAMPLE).await;
    }
    meter.read()
}
