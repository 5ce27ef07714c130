//! Telling processes apart, waiting for them and ending them, whether or not they are our children.

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

pub use rustix::process::Signal;
use rustix::process::{self as sys, Pid, PidfdFlags};
use tokio::{
    io::unix::AsyncFd,
    time::{sleep, timeout},
};

pub use super::census::Reach;
use super::{
    census::Census,
    exit,
    stat::{Stat, boot, stat},
};
use crate::model::ProcessId;

pub fn identify(pid: u32) -> io::Result<ProcessId> {
    let pid = pid.cast_signed();
    Ok(ProcessId { boot: boot().to_owned(), pid, started: stat(pid)?.started })
}

pub fn is_alive(id: &ProcessId) -> bool {
    id.boot == boot() && stat(id.pid).is_ok_and(|stat| stat.started == id.started && !stat.ended)
}

/// A live process that leads its own process group, held by a descriptor that cannot be recycled.
pub struct Process {
    pub id: ProcessId,
    pid: Pid,
    handle: AsyncFd<OwnedFd>,
}

impl Process {
    /// `None` when that process has ended, whoever has its pid now.
    pub fn find(id: &ProcessId) -> io::Result<Option<Self>> {
        let Some(pid) = Pid::from_raw(id.pid.max(0)).filter(|_| id.boot == boot()) else {
            return Ok(None);
        };
        let handle = match sys::pidfd_open(pid, PidfdFlags::empty()) {
            Ok(handle) => handle,
            Err(_) if !fs::exists(format!("/proc/{}", id.pid))? => return Ok(None),
            // The number now names a thread of some other process.
            Err(rustix::io::Errno::INVAL | rustix::io::Errno::NOENT) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        // Checked after opening, so the descriptor is known to be of this very process.
        match stat(id.pid) {
            Ok(stat) if stat.started == id.started => {}
            Err(error) if fs::exists(format!("/proc/{}", id.pid))? => return Err(error),
            _ => return Ok(None),
        }
        let handle = super::pollable(handle)?;
        Ok(Some(Self { id: id.clone(), pid, handle }))
    }

    /// Returns once the process itself has ended.
    pub async fn ended(&self) {
        let _ = self.handle.readable().await;
    }

    /// Signals the process alone.
    pub fn signal(&self, signal: Signal) {
        let _ = sys::pidfd_send_signal(self.handle.get_ref(), signal);
    }

    /// Ends all within `reach`: `signal` first, SIGKILL after `patience`. Returns once every one
    /// of them is gone, and says how the leader ended.
    pub async fn stop(self, reach: Reach, signal: Signal, patience: Duration) -> String {
        let collect = || exit::collect(&self.id, self.handle.get_ref().as_fd());
        // The status of another's child does not keep, so it is fetched first where there is one.
        let mut status = collect();
        let mut launch = Launched { leader: &self.id, reach, watched: true, known: Vec::new() };
        launch.look().await;
        // One signal to the group reaches what is being forked in it too. A pid is not recycled
        // while a group of that number has members.
        let has_group = launch.known.iter().any(|member| member.group == self.id.pid);
        // A suspended process has to run to take the signal.
        for signal in [signal, Signal::CONT] {
            if has_group {
                let _ = sys::kill_process_group(self.pid, signal);
            }
            let others = launch.known.iter().filter(|member| member.group != self.id.pid);
            others.for_each(|member| member.signal(signal));
        }
        let gone = async {
            self.ended().await;
            status = status.or_else(collect);
            launch.until_gone(None).await;
        };
        if timeout(patience, gone).await.is_err() {
            launch.until_gone(Some(Signal::KILL)).await;
            self.ended().await;
        }
        status.or_else(collect).map_or_else(|| "exited".to_owned(), exit::describe)
    }
}

struct Member {
    pid: i32,
    started: u64,
    group: i32,
}

impl Member {
    fn is_alive(&self) -> bool {
        stat(self.pid).is_ok_and(|stat| stat.started == self.started && !stat.ended)
    }

    fn signal(&self, signal: Signal) {
        let handle =
            Pid::from_raw(self.pid).and_then(|pid| sys::pidfd_open(pid, PidfdFlags::empty()).ok());
        if let Some(handle) = handle.filter(|_| self.is_alive()) {
            let _ = sys::pidfd_send_signal(handle, signal);
        }
    }
}

/// The processes that one launch has led to.
struct Launched<'a> {
    leader: &'a ProcessId,
    reach: Reach,
    watched: bool,
    /// One that is known only by its parent stays known after that has gone.
    known: Vec<Member>,
}

impl Launched<'_> {
    async fn look(&mut self) {
        let census = Census::take().await;
        let found = census.of(self.leader, self.reach, self.watched);
        self.known.retain(|old| found.iter().all(|it| it.pid != old.pid) && old.is_alive());
        self.known.extend(found.iter().map(|&&Stat { pid, started, group, .. }| Member {
            pid,
            started,
            group,
        }));
    }

    async fn until_gone(&mut self, signal: Option<Signal>) {
        let mut pause = Duration::from_millis(2);
        while !self.known.is_empty() {
            if let Some(signal) = signal {
                self.known.iter().for_each(|member| member.signal(signal));
            }
            if self.known.iter().any(Member::is_alive) {
                sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(100));
            }
            if signal.is_some() || !self.known.iter().any(Member::is_alive) {
                self.look().await;
            }
        }
    }
}

/// Ends what is left of a launch whose leader has ended while nobody watched.
pub async fn stop_leftovers(leader: &ProcessId, reach: Reach, signal: Signal, patience: Duration) {
    let mut launch = Launched { leader, reach, watched: false, known: Vec::new() };
    launch.look().await;
    for member in &launch.known {
        member.signal(signal);
    }
    if timeout(patience, launch.until_gone(None)).await.is_err() {
        launch.until_gone(Some(Signal::KILL)).await;
    }
}

pub async fn kill_leftovers(leader: &ProcessId, reach: Reach) {
    stop_leftovers(leader, reach, Signal::KILL, Duration::ZERO).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_pid_with_another_start_time_or_boot_is_another_process() {
        let me = identify(std::process::id()).unwrap();
        assert!(is_alive(&me) && Process::find(&me).unwrap().is_some());
        for other in [
            ProcessId { started: me.started + 1, ..me.clone() },
            ProcessId { boot: "earlier".into(), ..me.clone() },
        ] {
            assert!(!is_alive(&other));
            assert!(Process::find(&other).unwrap().is_none());
        }
    }
}
