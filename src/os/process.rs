//! Telling processes apart, waiting for them and ending them, whether or not they are our children.

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd},
    sync::OnceLock,
    time::Duration,
};

pub use rustix::process::Signal;
use rustix::process::{self as sys, Pid, PidfdFlags, Resource};
use tokio::{
    io::unix::AsyncFd,
    time::{sleep, timeout},
};

pub use super::census::Reach;
use super::{census::Census, exit};
use crate::model::ProcessId;

pub(super) fn boot() -> &'static str {
    static BOOT: OnceLock<String> = OnceLock::new();
    BOOT.get_or_init(|| {
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
    })
}

pub(super) struct Stat {
    pub pid: i32,
    pub ended: bool,
    /// A thread of the kernel's own.
    pub kernel: bool,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    pub started: u64,
    pub children_ticks: u64,
    pub resident_pages: u64,
    /// `None` where this user may not know.
    pub wait_status: Option<i32>,
}

pub(super) fn stat(pid: i32) -> io::Result<Stat> {
    const KERNEL_THREAD: u64 = 0x0020_0000;
    let bytes = fs::read(format!("/proc/{pid}/stat"))?;
    let text = String::from_utf8_lossy(&bytes);
    let parse = || {
        // The command's name, in brackets, may hold anything; the fields after it are plain.
        let fields: Vec<&str> = text.rsplit_once(") ")?.1.split_whitespace().collect();
        // By their numbers in proc(5).
        let count = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let signed = |number: usize| fields.get(number - 3)?.parse::<i32>().ok();
        Some(Stat {
            pid,
            ended: matches!(*fields.first()?, "Z" | "X") && count(20)? <= 1,
            kernel: count(9)? & KERNEL_THREAD != 0,
            parent: signed(4)?,
            group: signed(5)?,
            session: signed(6)?,
            started: count(22)?,
            children_ticks: count(16)? + count(17)?,
            resident_pages: count(24)?,
            wait_status: signed(52).filter(|&status| status != 0 || sys::geteuid().is_root()),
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
