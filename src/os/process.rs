//! Identifies, waits for and stops processes, whether or not they are our children.

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd},
};

pub use rustix::process::Signal;
use rustix::process::{self as sys, Pid, PidfdFlags};
use tokio::io::unix::AsyncFd;

use super::{
    exit,
    process_tree::Tree,
    stat::{boot, stat},
};
pub use super::{
    process_scan::Reach,
    process_tree::{Stop, is_shell},
};
use crate::model::ProcessId;

pub fn identify(pid: u32) -> io::Result<ProcessId> {
    let pid = pid.cast_signed();
    Ok(ProcessId { boot: boot().to_owned(), pid, started: stat(pid)?.started })
}

pub fn is_alive(id: &ProcessId) -> bool {
    id.boot == boot() && stat(id.pid).is_ok_and(|stat| stat.started == id.started && !stat.ended)
}

/// Unlike `!is_alive`, this is false if that cannot be read now.
pub fn has_exited(id: &ProcessId) -> bool {
    id.boot != boot()
        || match stat(id.pid) {
            Ok(stat) => stat.started != id.started || stat.ended,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
}

/// Whether it is process 1 of a namespace below ours, as a container's first process is.
pub fn is_namespace_init(id: &ProcessId) -> bool {
    let status = fs::read_to_string(format!("/proc/{}/status", id.pid)).unwrap_or_default();
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap_or_default();
    pids.split_whitespace().skip(1).last() == Some("1")
}

/// A live process that leads its own process group, held by a pidfd, which is immune to pid reuse.
pub struct Process {
    pub id: ProcessId,
    handle: AsyncFd<OwnedFd>,
}

impl Process {
    /// Opens the process. Returns `None` if it has exited, even if its pid has been reused.
    pub fn find(id: &ProcessId) -> io::Result<Option<Self>> {
        let Some(pid) = Pid::from_raw(id.pid.max(0)).filter(|_| id.boot == boot()) else {
            return Ok(None);
        };
        let handle = match sys::pidfd_open(pid, PidfdFlags::empty()) {
            Ok(handle) => handle,
            Err(_) if !fs::exists(format!("/proc/{}", id.pid))? => return Ok(None),
            // The pid now belongs to a thread of some other process.
            Err(rustix::io::Errno::INVAL | rustix::io::Errno::NOENT) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        // Checked after opening, so the descriptor is known to refer to the right process.
        match stat(id.pid) {
            Ok(stat) if stat.started == id.started => {}
            Err(error) if fs::exists(format!("/proc/{}", id.pid))? => return Err(error),
            _ => return Ok(None),
        }
        let handle = super::pollable(handle)?;
        Ok(Some(Self { id: id.clone(), handle }))
    }

    /// Waits until the process itself has exited.
    pub async fn ended(&self) {
        let _ = self.handle.readable().await;
    }

    /// Waits until the process has exited, and reaps it if it is our child.
    pub async fn reap(self) {
        self.ended().await;
        exit::collect(&self.id, self.handle.get_ref().as_fd());
    }

    /// Signals only this process, not its group.
    pub fn signal(&self, signal: Signal) {
        let _ = sys::pidfd_send_signal(self.handle.get_ref(), signal);
    }

    /// Signals the launch's program, which is not the shell that may have started it, nor a filter
    /// that only reads its output.
    pub async fn signal_program(&self, signal: Signal) {
        Tree::of(&self.id, Reach::Tree, Stop { signal, ..Stop::KILL }, true).signal_program().await;
    }

    /// Stops all processes within `reach`, and returns once they have all exited.
    pub async fn stop(self, reach: Reach, how: Stop) -> Stopped {
        let collect = || exit::collect(&self.id, self.handle.get_ref().as_fd());
        // The status of a process that is not our child is lost once it is reaped, so fetch it as
        // early as possible.
        let mut status = collect();
        let ended = async {
            self.ended().await;
            status = status.or_else(collect);
        };
        let (timed_out, ()) = tokio::join!(Tree::of(&self.id, reach, how, true).stop(), ended);
        let exit = status.or_else(collect).map_or_else(|| "exited".to_owned(), exit::describe);
        Stopped { exit, timed_out }
    }
}

pub struct Stopped {
    /// How the leader exited.
    pub exit: String,
    /// Whether the stop timed out, so that the remaining processes were killed.
    pub timed_out: bool,
}

/// Stops the remaining processes of a launch whose leader exited unobserved.
pub async fn stop_leftovers(leader: &ProcessId, reach: Reach, how: Stop) {
    Tree::of(leader, reach, how, false).stop().await;
}

pub async fn kill_leftovers(leader: &ProcessId, reach: Reach) {
    stop_leftovers(leader, reach, Stop::KILL).await;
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
