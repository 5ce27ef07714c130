//! Telling processes apart, waiting for them and ending them, whether or not they are our children.

use std::{
    fs, io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
    process::ExitStatus,
    sync::OnceLock,
    time::Duration,
};

pub use rustix::process::Signal;
use rustix::process::{self as sys, Pid, PidfdFlags, Resource, WaitId, WaitIdOptions};
use tokio::{
    io::unix::AsyncFd,
    time::{sleep, timeout},
};

use crate::model::ProcessId;

/// Marks the environment of a launched process, and so of what it starts.
pub const MARK: &str = "TRUEUP_LAUNCH";

fn boot() -> &'static str {
    static BOOT: OnceLock<String> = OnceLock::new();
    BOOT.get_or_init(|| {
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
    })
}

struct Stat {
    ended: bool,
    group: i32,
    started: u64,
}

fn stat(pid: i32) -> io::Result<Stat> {
    let bytes = fs::read(format!("/proc/{pid}/stat"))?;
    let text = String::from_utf8_lossy(&bytes);
    let parse = || {
        // The command's name, in brackets, may hold anything; the fields after it are plain.
        let fields: Vec<&str> = text.rsplit_once(") ")?.1.split(' ').collect();
        let threads: u32 = fields.get(17)?.parse().ok()?;
        Some(Stat {
            ended: matches!(*fields.first()?, "Z" | "X") && threads <= 1,
            group: fields.get(2)?.parse().ok()?,
            started: fields.get(19)?.parse().ok()?,
        })
    };
    parse().ok_or_else(|| io::ErrorKind::InvalidData.into())
}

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

    /// Kills the process alone, and not its group.
    pub fn kill(&self) {
        let _ = sys::pidfd_send_signal(self.handle.get_ref(), Signal::KILL);
    }

    /// Ends the whole group: `signal` first, SIGKILL after `patience`. Says how the leader ended.
    ///
    /// A pid is not recycled while a group of that number has members, so the signals reach only
    /// this group.
    pub async fn stop(self, signal: Signal, patience: Duration) -> String {
        let _ = sys::kill_process_group(self.pid, signal);
        // A suspended process has to run to take the signal.
        let _ = sys::kill_process_group(self.pid, Signal::CONT);
        let mut exit = None;
        if timeout(patience, self.group_gone(&mut exit)).await.is_err() {
            let _ = sys::kill_process_group(self.pid, Signal::KILL);
            self.group_gone(&mut exit).await;
        }
        exit.unwrap_or_else(|| "exited".to_owned())
    }

    async fn group_gone(&self, exit: &mut Option<String>) {
        self.ended().await;
        *exit = exit.take().or_else(|| self.reap());
        let mut pause = Duration::from_millis(2);
        // Unreaped orphans still answer the quick test, and only /proc tells them from the living.
        while sys::test_kill_process_group(self.pid).is_ok() {
            let group = self.id.pid;
            if super::blocking(move || members(group).next().is_none()).await {
                return;
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    }

    /// Only a parent learns how a process ended.
    fn reap(&self) -> Option<String> {
        let child = WaitId::PidFd(self.handle.get_ref().as_fd());
        let status = sys::waitid(child, WaitIdOptions::EXITED | WaitIdOptions::NOHANG).ok()??;
        Some(ending(status.exit_status(), status.terminating_signal()))
    }
}

fn ending(code: Option<i32>, signal: Option<i32>) -> String {
    match code {
        Some(code) => format!("exited with status {code}"),
        None => format!("killed by signal {}", signal.unwrap_or_default()),
    }
}

pub fn describe(status: ExitStatus) -> String {
    ending(status.code(), status.signal())
}

fn members(group: i32) -> impl Iterator<Item = i32> {
    let pids = fs::read_dir("/proc").into_iter().flatten().flatten();
    pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(move |&pid| stat(pid).is_ok_and(|stat| stat.group == group && !stat.ended))
}

/// Kills what is left of the group of a leader that ended while nobody watched. The group's number
/// may be another's by now, so only members that carry the launch's mark are signalled.
pub fn kill_leftovers(leader: &ProcessId, mark: &str) {
    let wanted = format!("{MARK}={mark}");
    for pid in members(leader.pid).filter(|_| leader.boot == boot()) {
        let handle =
            Pid::from_raw(pid).and_then(|pid| sys::pidfd_open(pid, PidfdFlags::empty()).ok());
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        if let Some(handle) = handle
            && environment.split(|&byte| byte == 0).any(|pair| pair == wanted.as_bytes())
        {
            let _ = sys::pidfd_send_signal(handle, Signal::KILL);
        }
    }
}

/// Kills the group that a child of ours leads, which must not have been reaped yet.
pub fn kill_group_of_child(pid: u32) {
    if let Some(pid) = Pid::from_raw(pid.cast_signed()) {
        let _ = sys::kill_process_group(pid, Signal::KILL);
    }
}

static FIRST_FILE_LIMIT: OnceLock<Option<u64>> = OnceLock::new();

/// Allows this process as many open files as it may have. What it launches gets the old limit.
pub fn raise_file_limit() {
    let limit = sys::getrlimit(Resource::Nofile);
    FIRST_FILE_LIMIT.get_or_init(|| limit.current);
    set_file_limit(limit.maximum);
}

pub(super) fn first_file_limit() -> Option<u64> {
    FIRST_FILE_LIMIT.get().copied().flatten()
}

pub(super) fn set_file_limit(current: Option<u64>) {
    let _ = sys::setrlimit(
        Resource::Nofile,
        sys::Rlimit { current, ..sys::getrlimit(Resource::Nofile) },
    );
}

/// A process started through `/proc/self/exe` would be listed as `exe`.
pub fn show_as_trueup() {
    let _ = rustix::thread::set_name(c"trueup");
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
