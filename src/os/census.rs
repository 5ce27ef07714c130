//! One look at all of the machine's processes, and which of them belong to a launch.
//!
//! A daemon leaves its group and its session, loses its parent, and may overwrite its environment.
//! What it keeps is its resource limits, so a launch is marked in one that Linux no longer uses.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::Arc,
    time::Instant,
};

use rustix::process::{self as sys, Resource, Rlimit};
use tokio::sync::Mutex;

use super::stat::{Stat, boot, stat};
use crate::model::ProcessId;

/// No limit that anyone sets on purpose is this high, short of "unlimited".
const MARKED: u64 = 1 << 62;
/// A pid has at most this many bits.
const PID_BITS: u32 = 22;
/// How often the list of pids is read, since a process may fork and exit while it is gone through.
const LISTINGS: usize = 3;

pub(super) fn mark_of(leader: &ProcessId) -> u64 {
    MARKED | ((leader.started << PID_BITS) % MARKED) | u64::from(leader.pid.cast_unsigned())
}

/// Marks this process, and so all that it starts. Without the mark, only its session and its
/// descendants are known as its own.
pub(super) fn mark_self(mark: u64) {
    let limit = Rlimit { current: Some(mark), ..sys::getrlimit(Resource::Locks) };
    let _ = sys::setrlimit(Resource::Locks, limit);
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

/// Which of the processes that a launch has led to are meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Its process group, which leaves alone a daemon that it has started.
    Group,
    Tree,
}

/// What ties a process to a launch.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Tie {
    Mark(u64),
    Session(i32),
    /// Of a process with no mark, as `su` leaves it. One with another mark is another launch.
    Parent(i32),
}

#[derive(Default)]
pub struct Census {
    alive: BTreeMap<i32, Stat>,
    tied: BTreeMap<Tie, Vec<i32>>,
}

impl Census {
    /// As things are now or a moment later. Those who ask together share one.
    pub async fn take() -> Arc<Self> {
        static LAST: Mutex<Option<(Instant, Arc<Census>)>> = Mutex::const_new(None);
        let asked = Instant::now();
        let mut last = LAST.lock().await;
        if let Some((_, census)) = last.as_ref().filter(|(begun, _)| *begun > asked) {
            return census.clone();
        }
        // Those who were woken with this caller get to ask before it begins.
        tokio::task::yield_now().await;
        let taken = (Instant::now(), Arc::new(super::blocking(Self::count).await));
        last.insert(taken).1.clone()
    }

    fn count() -> Self {
        let (mut seen, mut census) = (BTreeSet::new(), Self::default());
        for _ in 0..LISTINGS {
            let new: Vec<_> = pids().filter(|&pid| seen.insert(pid)).collect();
            if new.is_empty() {
                break;
            }
            let stats = new.into_iter().filter_map(|pid| stat(pid).ok());
            for stat in stats.filter(|stat| !stat.ended && !stat.kernel) {
                let descent = mark_on(stat.pid).map_or(Tie::Parent(stat.parent), Tie::Mark);
                for tie in [descent, Tie::Session(stat.session)] {
                    census.tied.entry(tie).or_default().push(stat.pid);
                }
                census.alive.insert(stat.pid, stat);
            }
        }
        census
    }

    /// The live processes of a launch. Its group and its session are known by the leader's pid,
    /// which may be another's by now unless the leader has been `watched` to its end.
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
