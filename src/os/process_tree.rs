//! Stops all the processes that belong to one launch.
//!
//! The stop signal goes to the topmost processes first. A parent that survives it, as gunicorn and
//! Postgres do, is left to stop its own workers. The children of a parent that has exited get the
//! signal next, so a shell command or a pipeline stops promptly.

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
    process_scan::{ProcessScan, Reach},
    stat::{Stat, stat},
};
use crate::model::ProcessId;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// How long a later stage of a pipeline may keep running after the previous stage has exited.
const PIPE_DRAIN_TIME: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
pub struct Stop {
    pub signal: Signal,
    /// The time from the signal until SIGKILL.
    pub timeout: Duration,
    /// Whether a shell's foreground command is signalled immediately, with no time to finish by
    /// itself.
    pub is_urgent: bool,
}

impl Stop {
    pub const KILL: Self = Self { signal: Signal::KILL, timeout: Duration::ZERO, is_urgent: false };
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
    /// Whether this is a background job of a shell whose trap has run, and may have forwarded the
    /// signal.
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

    /// Returns `None` if the process is not a shell, and otherwise whether it has a trap for the
    /// signal.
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
    /// Halfway to the timeout, when processes that were given time to exit by themselves are
    /// signalled.
    half_time: Instant,
    /// Passed to [`ProcessScan::of`].
    watched: bool,
    /// The processes, by pid. One that was found only through its parent stays here after the
    /// parent exits.
    members: BTreeMap<i32, Member>,
}

impl<'a> Tree<'a> {
    pub fn of(leader: &'a ProcessId, reach: Reach, how: Stop, watched: bool) -> Self {
        let half_time = Instant::now() + how.timeout / 2;
        Self { leader, reach, how, half_time, watched, members: BTreeMap::new() }
    }

    async fn scan(&mut self) {
        let processes = ProcessScan::take().await;
        self.members.retain(|_, member| member.is_alive());
        for stat in processes.of(self.leader, self.reach, self.watched) {
            self.members.entry(stat.pid).or_insert_with(|| Member::new(stat));
        }
    }

    /// Returns once all processes have exited. The result is whether some had to be killed after
    /// the timeout.
    pub async fn stop(mut self) -> bool {
        self.scan().await;
        let waits = self.how.signal != Signal::KILL;
        if waits {
            self.signal_due();
            // A suspended process must be continued to handle the signal.
            let suspended = self.members.values().filter(|member| member.stat.suspended);
            suspended.for_each(|member| member.signal(Signal::CONT));
            if timeout(self.how.timeout, self.wait_and_forward_signal()).await.is_ok() {
                return false;
            }
            self.scan().await;
        }
        self.kill().await;
        waits
    }

    /// Signals the topmost processes that are not shells without a trap: those that handle the
    /// signal, or else the first.
    pub async fn signal_program(mut self) {
        self.scan().await;
        let signal = self.how.signal;
        let (mut open, mut topmost) =
            (Vec::from_iter(self.members.get(&self.leader.pid)), Vec::new());
        while let Some(member) = open.pop() {
            let children: Vec<_> =
                self.members.values().filter(|it| it.stat.parent == member.stat.pid).collect();
            if member.trap(signal) == Some(false) && !children.is_empty() {
                open.extend(children);
            } else {
                topmost.push(member);
            }
        }
        let handlers: Vec<_> =
            topmost.iter().copied().filter(|it| it.stat.catches(signal)).collect();
        let first = topmost.into_iter().min_by_key(|it| (it.stat.started, it.stat.pid));
        for member in if handlers.is_empty() { Vec::from_iter(first) } else { handlers } {
            member.signal(signal);
        }
    }

    /// Returns when to signal the child of a parent that has been signalled. `None` leaves that to
    /// the parent.
    fn signal_time(&self, child: &Member, parent: &Member) -> Option<Instant> {
        let (signal, now) = (self.how.signal, Instant::now());
        match parent.trap(signal) {
            _ if parent.stat.ignores(signal) => Some(now),
            None => None,
            Some(false) => Some(now),
            // A background job has /dev/null as its input.
            Some(true) if child.input != parent.input => None,
            // A trap runs only after the foreground command has exited, which a short job does by
            // itself, but a server does not.
            Some(true) if child.stat.name == "sleep" => Some(now),
            Some(true) if !child.stat.catches(signal) => None,
            Some(true) => Some(if self.how.is_urgent { now } else { self.half_time }),
        }
    }

    /// Whether `reader` reads a pipe from a process that may still write its final output.
    fn has_pipe_writer(&self, reader: &Member) -> bool {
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
            Some(parent) => parent.is_signalled.then(|| self.signal_time(member, parent)).flatten(),
            // Many programs quit immediately on a second signal.
            None if member.may_have_signal && member.stat.catches(self.how.signal) => {
                Some(self.half_time)
            }
            None => Some(member.not_before),
        };
        turn.is_some_and(|turn| turn.max(member.not_before) <= Instant::now())
    }

    /// Signals the processes that no parent is going to stop, parents first. Returns whether there
    /// were any.
    fn signal_due(&mut self) -> bool {
        let (mut any, signal) = (false, self.how.signal);
        let fed = self.members.values().filter(|it| !it.is_signalled && self.has_pipe_writer(it));
        for pid in fed.map(|it| it.stat.pid).collect::<Vec<_>>() {
            self.members
                .entry(pid)
                .and_modify(|it| it.not_before = Instant::now() + PIPE_DRAIN_TIME);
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

    async fn wait_and_forward_signal(&mut self) {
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
            // A signal to the group also reaches processes that are being forked in it. A pid is
            // not reused while a group with that number has members.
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
