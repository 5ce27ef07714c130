//! Limits on a launch's memory, CPU time and open files.
//!
//! The kernel enforces the first two in a cgroup. Without one, memory is measured instead.

use std::{
    convert::Infallible,
    fs, io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};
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
        let Some(wanted) = self.open_files else { return Ok(()) };
        let may_raise =
            capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::SYS_RESOURCE));
        let (most, remedy) = if may_raise {
            let most = fs::read_to_string("/proc/sys/fs/nr_open")
                .ok()
                .and_then(|it| it.trim().parse().ok());
            (most, "raise fs.nr_open with sysctl")
        } else {
            (
                getrlimit(Resource::Nofile).maximum,
                "raise the hard limit, as with LimitNOFILE= in the agent's unit",
            )
        };
        most.filter(|&most| wanted > most).map_or(Ok(()), |most| {
            Err(format!("open_files is {wanted}, and this user may have {most}; {remedy}"))
        })
    }

    /// Returns whether the cgroup now has a memory limit.
    fn write_to(&self, cgroup: &Cgroup) -> bool {
        let _ = self.cpu.map(|cores| cgroup.limit_cpu(cores));
        self.memory.is_some_and(|bytes| cgroup.limit_memory(bytes).is_ok())
    }
}

/// Returns the error for a reason that [`cgroup::cpu_refusal`] gave.
pub fn cpu_refused(why: &str) -> String {
    format!("trueup cannot enforce `cpu`, because {why}")
}

/// Enforces the limits on one launch.
pub struct Enforcer {
    leader: ProcessId,
    limits: ResourceLimits,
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
        let is_counted = cgroup.as_ref().is_some_and(|it| limits.write_to(it)) && is_new;
        Self {
            leader: leader.clone(),
            limits: *limits,
            cgroup,
            is_counted,
            was_exceeded: false.into(),
        }
    }

    pub fn cgroup(&self) -> Option<&Cgroup> {
        self.cgroup.as_ref()
    }

    /// Measures the launch's memory unless the kernel does, and kills the launch if it has too much.
    pub async fn watch(&self) -> Infallible {
        let (ResourceLimits { memory, cpu, .. }, mut is_counted) = (self.limits, self.is_counted);
        if memory.is_none() && cpu.is_none() {
            return std::future::pending().await;
        }
        let (began, mut members, mut scanned) = (Instant::now(), Vec::new(), None);
        loop {
            // All launches wake at the same times, and so share their scans.
            let step = if is_counted || memory.is_none() { RESCAN_EVERY } else { MEASURE_EVERY };
            let now = clock::now();
            sleep((now.floor(step) + step).since(now)).await;
            // A task's runner outlives a restart of the agent's unit, which may reset the cgroup.
            let file = if memory.is_some() { "memory.max" } else { "cpu.max" };
            if let Some(cgroup) = self.cgroup.as_ref().filter(|it| !it.has_limit(file)) {
                self.limits.write_to(cgroup);
                is_counted = false;
            }
            let Some(limit) = memory.filter(|_| !is_counted) else { continue };
            let period = Some(clock::now().floor(RESCAN_EVERY));
            if period != scanned || began.elapsed() < RESCAN_EVERY {
                let processes = ProcessScan::take().await;
                members =
                    processes.of(&self.leader, Reach::Tree, true).iter().map(|it| it.pid).collect();
                scanned = period;
            }
            if resident(&members) > limit {
                let pids = members.clone();
                if super::blocking(move || pids.into_iter().map(proportional_size).sum::<u64>())
                    .await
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
        self.limits.memory.filter(|_| has_died)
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
fn proportional_size(pid: i32) -> u64 {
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
