//! Limits on a launch's memory, CPU time and open files.
//!
//! The kernel enforces the first two in a cgroup. Without one, memory is measured instead.

use std::{
    convert::Infallible,
    fs, io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use rustix::process::{Resource, geteuid, getrlimit};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    cgroup::{self, Cgroup},
    clock,
    process::{self, Reach},
    process_scan::ProcessScan,
    stat::stat,
};
use crate::model::{
    ProcessId,
    text::{root_cause, size},
};

const MEASURE_EVERY: Duration = Duration::from_millis(250);
/// How often a launch's processes are looked for again, which costs far more than measuring them.
const RESCAN_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ResourceLimits {
    /// In bytes.
    pub memory: Option<u64>,
    /// In cores.
    pub cpu: Option<f64>,
    pub open_files: Option<u64>,
}

impl ResourceLimits {
    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    /// Returns why this process could not enforce the limits on a program that it starts.
    pub fn check(&self) -> Result<(), String> {
        if let Some(why) = self.cpu.and_then(|_| cgroup::cpu_refusal()) {
            return Err(cpu_refused(&why));
        }
        self.check_open_files()
    }

    pub(super) fn check_open_files(&self) -> Result<(), String> {
        let hard = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        match self.open_files.filter(|&wanted| wanted > hard && !geteuid().is_root()) {
            Some(wanted) => Err(format!(
                "open_files is {wanted}, and this user may have {hard}; raise the hard limit, as with LimitNOFILE= in the agent's unit"
            )),
            None => Ok(()),
        }
    }
}

/// Words a reason from [`cgroup::cpu_refusal`].
pub fn cpu_refused(why: &str) -> String {
    format!("trueup cannot enforce `cpu`, because {why}")
}

/// Enforces the limits on one launch.
pub struct Enforcer {
    leader: ProcessId,
    memory: Option<u64>,
    cgroup: Option<Cgroup>,
    /// Whether the kernel has counted all of the launch's memory from its start.
    is_counted: bool,
    was_exceeded: AtomicBool,
}

impl Enforcer {
    /// Confines a process that has not yet run its program. A `cpu` limit that cannot be enforced is
    /// the caller's to refuse or report.
    pub fn start(label: &str, leader: &ProcessId, limits: &ResourceLimits) -> io::Result<Self> {
        let cgroup = cgroup::tree().map(|tree| tree.admit(label, leader)).transpose();
        let cgroup = cgroup
            .map_err(|it| io::Error::other(format!("cannot make a cgroup: {}", root_cause(&it))))?;
        Ok(Self::new(leader, limits, cgroup, true))
    }

    /// Takes over a running launch. Its cgroup may have lost its limits and its count of memory
    /// when the agent was restarted.
    pub fn resume(leader: &ProcessId, limits: &ResourceLimits, cgroup: Option<Cgroup>) -> Self {
        Self::new(leader, limits, cgroup, false)
    }

    fn new(
        leader: &ProcessId,
        limits: &ResourceLimits,
        cgroup: Option<Cgroup>,
        is_new: bool,
    ) -> Self {
        let is_limited = cgroup.as_ref().is_some_and(|cgroup| {
            let _ = limits.cpu.map(|cores| cgroup.limit_cpu(cores));
            limits.memory.is_some_and(|bytes| cgroup.limit_memory(bytes).is_ok())
        });
        let (leader, memory) = (leader.clone(), limits.memory);
        Self {
            leader,
            memory,
            cgroup,
            is_counted: is_new && is_limited,
            was_exceeded: false.into(),
        }
    }

    pub fn cgroup(&self) -> Option<&Cgroup> {
        self.cgroup.as_ref()
    }

    /// Measures the launch's memory unless the kernel does, and kills the launch if it has too much.
    pub async fn watch(&self) -> Infallible {
        let Some(limit) = self.memory.filter(|_| !self.is_counted) else {
            return std::future::pending().await;
        };
        let (began, mut members, mut scanned) = (Instant::now(), Vec::new(), None);
        loop {
            // All launches wake at the same times, and so share their scans.
            let now = clock::now();
            sleep((now.floor(MEASURE_EVERY) + MEASURE_EVERY).since(now)).await;
            let period = Some(clock::now().floor(RESCAN_EVERY));
            if period != scanned || began.elapsed() < RESCAN_EVERY {
                let processes = ProcessScan::take().await;
                members =
                    processes.of(&self.leader, Reach::Tree, true).iter().map(|it| it.pid).collect();
                scanned = period;
            }
            if resident(&members) > limit {
                let pids = members.clone();
                if super::blocking(move || pids.into_iter().map(own_share).sum::<u64>()).await
                    > limit
                {
                    self.was_exceeded.store(true, Relaxed);
                    process::kill_leftovers(&self.leader, Reach::Tree).await;
                    return std::future::pending().await;
                }
            }
        }
    }

    /// Returns the memory limit, if that has killed the launch.
    pub fn exceeded(&self) -> Option<u64> {
        let has_died =
            self.was_exceeded.load(Relaxed) || self.cgroup.iter().any(Cgroup::ran_out_of_memory);
        self.memory.filter(|_| has_died)
    }
}

pub fn out_of_memory(limit: u64) -> String {
    format!("out of memory ({})", size(limit).replace(".0 ", " "))
}

/// Returns the sum of the resident sizes. It is quick to get, but counts shared pages many times.
fn resident(pids: &[i32]) -> u64 {
    let pages: u64 = pids.iter().filter_map(|&pid| Some(stat(pid).ok()?.resident_pages)).sum();
    pages * rustix::param::page_size() as u64
}

/// Returns a process's share of the memory that the kernel cannot drop, which leaves out the pages
/// of files.
fn own_share(pid: i32) -> u64 {
    let sum = |file: &str, names: [&str; 2]| {
        let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
        let lines = text
            .lines()
            .filter_map(|line| line.split_once(':'))
            .filter(|(name, _)| names.contains(name));
        lines
            .map(|(_, it)| Some(it.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10))
            .reduce(|a, b| Some(a? + b?))?
    };
    // A process can make the first file unreadable.
    let shared = sum("smaps_rollup", ["Pss_Anon", "Pss_Shmem"]);
    shared.or_else(|| sum("status", ["RssAnon", "RssShmem"])).unwrap_or(0)
}
