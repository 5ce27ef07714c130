//! Stopping all the processes that one launch has led to.
//!
//! The stop signal goes to the topmost processes first. A parent that survives it, as gunicorn and
//! Postgres do, is left to stop its own workers. The children of a parent that has ended get the
//! signal next, so a shell line or a pipeline ends at once.

use std::{
    collections::BTreeMap,
    fs,
    iter::successors,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::process::{self as sys, Pid, PidfdFlags, Signal};
use tokio::time::{Instant, sleep, timeout};

use super::{
    census::{Census, Reach},
    stat::{Stat, stat},
};
use crate::model::ProcessId;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// For which a pipeline's later stage may go on after the one before it has ended.
const READ_TO_THE_END: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
pub struct Stop {
    pub signal: Signal,
    /// From the signal to SIGKILL.
    pub patience: Duration,
    /// Whether a shell's foreground command gets the signal at once, and no time to end by itself.
    pub is_urgent: bool,
}

impl Stop {
    pub const KILL: Self =
        Self { signal: Signal::KILL, patience: Duration::ZERO, is_urgent: false };
}

pub fn is_shell(program: &Path) -> bool {
    ["sh", "bash", "dash", "ash", "ksh", "zsh", "busybox"].iter().any(|it| program.ends_with(it))
}

fn link(pid: i32, name: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/{name}")).ok()
}

struct Member {
    stat: Stat,
    input: Option<PathBuf>,
    output: Option<PathBuf>,
    is_signalled: bool,
    /// It is a background job of a shell whose trap has run.
    may_have_signal: bool,
    not_before: Instant,
}

impl Member {
    fn new(stat: &Stat) -> Self {
        Self {
            stat: stat.clone(),
            input: link(stat.pid, "fd/0"),
            output: link(stat.pid, "fd/1"),
            is_signalled: false,
            may_have_signal: false,
            not_before: Instant::now(),
        }
    }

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

    /// Whether it is a shell, and if so, whether it has a trap for the signal.
    fn trap(&self, signal: Signal) -> Option<bool> {
        // Shells catch SIGINT with or without a trap.
        let has_trap = self.stat.catches(signal) && signal != Signal::INT;
        link(self.stat.pid, "exe").filter(|program| is_shell(program)).map(|_| has_trap)
    }
}

pub(super) struct Tree<'a> {
    leader: &'a ProcessId,
    reach: Reach,
    how: Stop,
    /// From when a process is signalled that has had the chance to end by itself.
    half_time: Instant,
    /// As [`Census::of`] takes it.
    watched: bool,
    /// By pid. One that is known only by its parent stays known after that has gone.
    members: BTreeMap<i32, Member>,
}

impl<'a> Tree<'a> {
    pub fn of(leader: &'a ProcessId, reach: Reach, how: Stop, watched: bool) -> Self {
        let half_time = Instant::now() + how.patience / 2;
        Self { leader, reach, how, half_time, watched, members: BTreeMap::new() }
    }

    async fn scan(&mut self) {
        let census = Census::take().await;
        self.members.retain(|_, member| member.is_alive());
        for stat in census.of(self.leader, self.reach, self.watched) {
            self.members.entry(stat.pid).or_insert_with(|| Member::new(stat));
        }
    }

    /// Returns once all are gone, and tells whether some have outlasted its patience.
    pub async fn stop(mut self) -> bool {
        self.scan().await;
        let waits = self.how.signal != Signal::KILL;
        if waits {
            self.signal_due();
            // A suspended process has to run to take the signal.
            let suspended = self.members.values().filter(|member| member.stat.suspended);
            suspended.for_each(|member| member.signal(Signal::CONT));
            if timeout(self.how.patience, self.wait_passing_on()).await.is_ok() {
                return false;
            }
            self.scan().await;
        }
        self.kill().await;
        waits
    }

    /// When the child of a parent that has had the signal is to get it too. `None` leaves it to the parent.
    fn turn_of(&self, child: &Member, parent: &Member) -> Option<Instant> {
        let (signal, now) = (self.how.signal, Instant::now());
        match parent.trap(signal) {
            _ if parent.stat.ignores(signal) => Some(now),
            None => None,
            Some(false) => Some(now),
            // One in the background has /dev/null for its input.
            Some(true) if child.input != parent.input => None,
            // A trap runs only after the command in the foreground has ended, which a job does by
            // itself, and a server does not.
            Some(true) if child.stat.name == "sleep" => Some(now),
            Some(true) if !child.stat.catches(signal) => None,
            Some(true) => Some(if self.how.is_urgent { now } else { self.half_time }),
        }
    }

    /// Whether it reads a pipe from a process that may have last words to write.
    fn is_fed(&self, reader: &Member) -> bool {
        let is_pipe = |it: &&PathBuf| it.as_os_str().as_encoded_bytes().starts_with(b"pipe:");
        let Some(pipe) = reader.input.as_ref().filter(is_pipe) else { return false };
        let is_beneath = |member| {
            let above = successors(Some(member), |it: &&Member| self.members.get(&it.stat.parent));
            above.take(self.members.len()).any(|it| it.stat.pid == reader.stat.pid)
        };
        let mut writers = self.members.values().filter(|it| it.output.as_ref() == Some(pipe));
        writers.any(|writer| !writer.stat.ignores(self.how.signal) && !is_beneath(writer))
    }

    fn is_due(&self, member: &Member) -> bool {
        let turn = match self.members.get(&member.stat.parent) {
            Some(parent) => parent.is_signalled.then(|| self.turn_of(member, parent)).flatten(),
            // Many programs take a second signal as the order to quit at once.
            None if member.may_have_signal && member.stat.catches(self.how.signal) => {
                Some(self.half_time)
            }
            None => Some(member.not_before),
        };
        turn.is_some_and(|turn| turn.max(member.not_before) <= Instant::now())
    }

    /// Signals those that no parent is going to stop, parents first. Tells whether there were any.
    fn signal_due(&mut self) -> bool {
        let (mut any, signal) = (false, self.how.signal);
        let fed = self.members.values().filter(|it| !it.is_signalled && self.is_fed(it));
        for pid in fed.map(|it| it.stat.pid).collect::<Vec<_>>() {
            self.members
                .entry(pid)
                .and_modify(|it| it.not_before = Instant::now() + READ_TO_THE_END);
        }
        loop {
            let due = self.members.values().filter(|it| !it.is_signalled && self.is_due(it));
            let due: Vec<_> = due.map(|it| it.stat.pid).collect();
            if due.is_empty() {
                return any;
            }
            for pid in due {
                let Some(member) = self.members.get_mut(&pid) else { continue };
                let (has_trap, input) = (member.trap(signal) == Some(true), member.input.clone());
                member.signal(signal);
                member.is_signalled = true;
                let children =
                    self.members.values_mut().filter(|it| has_trap && it.stat.parent == pid);
                children.for_each(|child| child.may_have_signal = child.input != input);
            }
            any = true;
        }
    }

    async fn wait_passing_on(&mut self) {
        let mut pause = FIRST_PAUSE;
        while !self.members.is_empty() {
            sleep(pause).await;
            self.members.retain(|_, member| member.is_alive());
            if self.members.is_empty() {
                self.scan().await;
            }
            let longer = (pause * 2).min(LONGEST_PAUSE);
            pause = if self.signal_due() { FIRST_PAUSE } else { longer };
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
