//! One look at all of the machine's processes, and which of them belong to a launch.
//!
//! A daemon leaves its group and its session, loses its parent, and may overwrite its environment.
//! What it keeps is its resource limits, so a launch is marked in one that Linux no longer uses.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    sync::Arc,
    time::Instant,
};

use rustix::process::{self as sys, Resource, Rlimit};
use tokio::sync::Mutex;

use super::process::{self, Stat};
use crate::model::ProcessId;

/// No limit that anyone sets on purpose is this high, short of "unlimited".
const MARKED: u64 = 1 << 62;
/// A pid has at most this many bits.
const PID_BITS: u32 = 22;
/// How often the list of pids is read, since a process may fork and exit while it is gone through.
const LISTINGS: usize = 3;

fn mark_of(leader: &ProcessId) -> u64 {
    MARKED | ((leader.started << PID_BITS) % MARKED) | u64::from(leader.pid.cast_unsigned())
}

/// Marks this process, and so all that it starts. Without the mark, only its session and its
/// descendants are known as its own.
pub(super) fn mark_self() -> io::Result<()> {
    let mark = mark_of(&process::identify(std::process::id())?);
    let limit = Rlimit { current: Some(mark), ..sys::getrlimit(Resource::Locks) };
    Ok(sys::setrlimit(Resource::Locks, limit)?)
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

pub(super) struct Counted {
    pub stat: Stat,
    mark: Option<u64>,
}

pub struct Census(BTreeMap<i32, Counted>);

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
        let (mut seen, mut alive) = (BTreeSet::new(), BTreeMap::new());
        for _ in 0..LISTINGS {
            let new: Vec<_> = pids().filter(|&pid| seen.insert(pid)).collect();
            if new.is_empty() {
                break;
            }
            for pid in new {
                if let Some(stat) =
                    process::stat(pid).ok().filter(|stat| !stat.ended && !stat.kernel)
                {
                    alive.insert(pid, Counted { stat, mark: mark_on(pid) });
                }
            }
        }
        Self(alive)
    }

    /// The live processes of a launch. Its group and its session are known by the leader's pid,
    /// which may be another's by now unless the leader has been `watched` to its end.
    pub(super) fn of(&self, leader: &ProcessId, reach: Reach, watched: bool) -> Vec<&Counted> {
        if leader.boot != process::boot() {
            return Vec::new();
        }
        let mark = Some(mark_of(leader));
        let watched =
            self.0.get(&leader.pid).map_or(watched, |it| it.stat.started == leader.started);
        let belongs = |it: &&Counted| match reach {
            Reach::Group => it.stat.group == leader.pid && (watched || it.mark == mark),
            Reach::Tree => it.mark == mark || (watched && it.stat.session == leader.pid),
        };
        let mut found: BTreeMap<_, _> =
            self.0.values().filter(belongs).map(|it| (it.stat.pid, it)).collect();
        // `su` resets the limits. A process with another mark is another launch, as an agent is.
        let unmarked: Vec<_> =
            self.0.values().filter(|it| reach == Reach::Tree && it.mark.is_none()).collect();
        let mut known = 0;
        while known < found.len() {
            known = found.len();
            for &it in &unmarked {
                if found.contains_key(&it.stat.parent) {
                    found.insert(it.stat.pid, it);
                }
            }
        }
        found.into_values().collect()
    }
}
