//! Scans all of the machine's processes, and finds those that belong to a launch.
//!
//! A daemon leaves its group and its session, loses its parent, and may overwrite its environment.
//! It does keep its resource limits, so a launch is marked with a value in a limit that Linux no
//! longer uses.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::{Arc, OnceLock},
    time::Instant,
};

use rustix::process::{self as sys, Resource, Rlimit};
use tokio::sync::Mutex;

use super::stat::{Stat, boot, stat};
use crate::model::ProcessId;

/// The lowest mark. No deliberately set limit is this high, except "unlimited".
const MARKED: u64 = 1 << 62;
/// A pid has at most this many bits.
const PID_BITS: u32 = 22;
/// How many times the list of pids is read, because a process may fork and exit during a scan.
const LISTINGS: usize = 3;

/// Finds the mark of a process that has reset its limits. It is set once launches get cgroups.
pub(super) static FIND_BY_CGROUP: OnceLock<fn(i32) -> Option<u64>> = OnceLock::new();

pub(super) fn mark_of(leader: &ProcessId) -> u64 {
    MARKED | ((leader.started << PID_BITS) % MARKED) | u64::from(leader.pid.cast_unsigned())
}

pub(super) fn leader_of(mark: u64) -> i32 {
    i32::try_from(mark % (1 << PID_BITS)).unwrap_or_default()
}

/// Marks this process, and so everything that it starts. Without the mark, only its session and its
/// descendants can be attributed to it.
pub(super) fn mark_self(mark: u64) {
    let limit = Rlimit { current: Some(mark), ..sys::getrlimit(Resource::Locks) };
    let _ = sys::setrlimit(Resource::Locks, limit);
}

pub(super) fn is_marked(pid: i32) -> bool {
    mark_on(pid).is_some()
}

fn mark_on(pid: i32) -> Option<u64> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    let mut values = limits.split_once("Max file locks")?.1.split_whitespace();
    values.next()?.parse().ok().filter(|&limit| limit >= MARKED)
}

pub(super) fn pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Which of a launch's processes to include.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Only its process group, which excludes any daemon that it has started.
    Group,
    Tree,
}

/// What ties a process to a launch.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Tie {
    Mark(u64),
    Session(i32),
    /// The parent of a process without a mark, as after `su`. A process with a different mark
    /// belongs to another launch.
    Parent(i32),
}

#[derive(Default)]
pub struct ProcessScan {
    alive: BTreeMap<i32, Stat>,
    tied: BTreeMap<Tie, Vec<i32>>,
}

impl ProcessScan {
    /// Returns a scan that started after this call. Concurrent callers share one.
    pub async fn take() -> Arc<Self> {
        static LAST: Mutex<Option<(Instant, Arc<ProcessScan>)>> = Mutex::const_new(None);
        let asked = Instant::now();
        let mut last = LAST.lock().await;
        if let Some((_, processes)) = last.as_ref().filter(|(begun, _)| *begun > asked) {
            return processes.clone();
        }
        // Yield, so that callers woken at the same time can share this scan.
        tokio::task::yield_now().await;
        let taken = (Instant::now(), Arc::new(super::blocking(Self::count).await));
        last.insert(taken).1.clone()
    }

    fn count() -> Self {
        let in_cgroup = |pid| FIND_BY_CGROUP.get().and_then(|find| find(pid));
        let (mut seen, mut processes) = (BTreeSet::new(), Self::default());
        for _ in 0..LISTINGS {
            let new: Vec<_> = pids().filter(|&pid| seen.insert(pid)).collect();
            if new.is_empty() {
                break;
            }
            let stats = new.into_iter().filter_map(|pid| stat(pid).ok());
            for stat in stats.filter(|stat| !stat.ended && !stat.kernel) {
                let descent = mark_on(stat.pid)
                    .or_else(|| in_cgroup(stat.pid))
                    .map_or(Tie::Parent(stat.parent), Tie::Mark);
                for tie in [descent, Tie::Session(stat.session)] {
                    processes.tied.entry(tie).or_default().push(stat.pid);
                }
                processes.alive.insert(stat.pid, stat);
            }
        }
        processes
    }

    /// Returns the live processes of a launch. Its group and its session are identified by the
    /// leader's pid, which may have been reused unless the leader was `watched` until it exited.
    pub(super) fn of(&self, leader: &ProcessId, reach: Reach, watched: bool) -> Vec<&Stat> {
        if leader.boot != boot() {
            return Vec::new();
        }
        let watched =
            self.alive.get(&leader.pid).map_or(watched, |it| it.started == leader.started);
        let mut ties = vec![Tie::Mark(mark_of(leader))];
        ties.extend(watched.then_some(Tie::Session(leader.pid)));
        let mut found = BTreeSet::new();
        while let Some(tie) = ties.pop() {
            let new = self.tied.get(&tie).into_iter().flatten().filter(|&&pid| found.insert(pid));
            ties.extend(new.map(|&pid| Tie::Parent(pid)));
        }
        let found = found.iter().filter_map(|pid| self.alive.get(pid));
        found.filter(|it| reach == Reach::Tree || it.group == leader.pid).collect()
    }
}
