//! Stopping all the processes that one launch has led to.
//!
//! The stop signal goes to the topmost processes first. A parent that survives it, as gunicorn and
//! Postgres do, is left to stop its own workers. The children of a parent that has ended get the
//! signal next, so a shell line or a pipeline ends at once.

use std::{collections::BTreeMap, fs, path::Path, time::Duration};

use rustix::process::{self as sys, Pid, PidfdFlags, Signal};
use tokio::time::{sleep, timeout};

use super::{
    census::{Census, Reach},
    stat::{Stat, stat},
};
use crate::model::ProcessId;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub fn is_shell(program: &Path) -> bool {
    ["sh", "bash", "dash", "ash", "ksh", "zsh", "busybox"].iter().any(|it| program.ends_with(it))
}

struct Member {
    stat: Stat,
    is_signalled: bool,
}

impl Member {
    fn is_alive(&self) -> bool {
        stat(self.stat.pid).is_ok_and(|now| now.started == self.stat.started && !now.ended)
    }

    fn signal(&self, signal: Signal) {
        let handle = Pid::from_raw(self.stat.pid)
            .and_then(|pid| sys::pidfd_open(pid, PidfdFlags::empty()).ok());
        if let Some(handle) = handle.filter(|_| self.is_alive()) {
            let _ = sys::pidfd_send_signal(handle, signal);
        }
    }

    fn link(&self, name: &str) -> Option<std::path::PathBuf> {
        fs::read_link(format!("/proc/{}/{name}", self.stat.pid)).ok()
    }

    /// Whether `child` has to get the signal from trueup although this parent is still there.
    fn cannot_stop(&self, child: &Self, signal: Signal) -> bool {
        if self.stat.ignores(signal) {
            return true;
        }
        if !self.link("exe").is_some_and(|program| is_shell(&program)) {
            return false;
        }
        // Shells catch SIGINT with or without a trap.
        let has_trap = self.stat.catches(signal) && signal != Signal::INT;
        // A trap runs only after the command in the foreground has ended. That command is signalled
        // if it loses no work by it. One in the background has /dev/null for its input.
        let is_foreground = || child.link("fd/0") == self.link("fd/0");
        let loses_nothing = child.stat.catches(signal) || child.stat.name == "sleep";
        !has_trap || (loses_nothing && is_foreground())
    }
}

pub(super) struct Tree<'a> {
    leader: &'a ProcessId,
    reach: Reach,
    /// As [`Census::of`] takes it.
    watched: bool,
    /// By pid. One that is known only by its parent stays known after that has gone.
    members: BTreeMap<i32, Member>,
}

impl<'a> Tree<'a> {
    pub fn of(leader: &'a ProcessId, reach: Reach, watched: bool) -> Self {
        Self { leader, reach, watched, members: BTreeMap::new() }
    }

    async fn scan(&mut self) {
        let census = Census::take().await;
        self.members.retain(|_, member| member.is_alive());
        for stat in census.of(self.leader, self.reach, self.watched) {
            let new = || Member { stat: stat.clone(), is_signalled: false };
            self.members.entry(stat.pid).or_insert_with(new);
        }
    }

    /// Sends `signal`, and SIGKILL to whatever is left after `patience`. Returns once all are gone.
    pub async fn stop(mut self, signal: Signal, patience: Duration) {
        self.scan().await;
        if signal != Signal::KILL {
            self.signal_due(signal);
            // A suspended process has to run to take the signal.
            let suspended = self.members.values().filter(|member| member.stat.suspended);
            suspended.for_each(|member| member.signal(Signal::CONT));
            if timeout(patience, self.wait_passing_on(signal)).await.is_ok() {
                return;
            }
            self.scan().await;
        }
        self.kill().await;
    }

    /// Signals those that no parent is going to stop, parents first. Tells whether there were any.
    fn signal_due(&mut self, signal: Signal) -> bool {
        let mut any = false;
        loop {
            let is_due = |member: &&Member| {
                !member.is_signalled
                    && (self.members.get(&member.stat.parent))
                        .is_none_or(|it| it.is_signalled && it.cannot_stop(member, signal))
            };
            let due: Vec<_> = self.members.values().filter(is_due).map(|it| it.stat.pid).collect();
            if due.is_empty() {
                return any;
            }
            for pid in due {
                self.members.entry(pid).and_modify(|member| {
                    member.signal(signal);
                    member.is_signalled = true;
                });
            }
            any = true;
        }
    }

    async fn wait_passing_on(&mut self, signal: Signal) {
        let mut pause = FIRST_PAUSE;
        while !self.members.is_empty() {
            sleep(pause).await;
            self.members.retain(|_, member| member.is_alive());
            if self.members.is_empty() {
                self.scan().await;
            }
            let longer = (pause * 2).min(LONGEST_PAUSE);
            pause = if self.signal_due(signal) { FIRST_PAUSE } else { longer };
        }
    }

    async fn kill(&mut self) {
        let mut pause = FIRST_PAUSE;
        while !self.members.is_empty() {
            // One signal to the group reaches what is being forked in it too. A pid is not recycled
            // while a group of that number has members.
            let has_group = self.members.values().any(|it| it.stat.group == self.leader.pid);
            if let Some(group) = Pid::from_raw(self.leader.pid).filter(|_| has_group) {
                let _ = sys::kill_process_group(group, Signal::KILL);
            }
            self.members.values().for_each(|member| member.signal(Signal::KILL));
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
            self.scan().await;
        }
    }
}
