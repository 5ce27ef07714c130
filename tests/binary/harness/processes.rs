//! The machine's own account of which processes there are, which owes nothing to trueup's.

use std::{collections::BTreeSet, fs, path::Path};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

/// The live processes whose working folder is, or was, inside `folder`.
pub fn within(folder: &Path) -> BTreeSet<i32> {
    let pids = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| {
        fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.starts_with(folder))
    })
    .collect()
}

/// In the middle of an exec a process has none, and on a busy machine it can stay there a while.
pub fn command_line(pid: i32) -> String {
    let line = super::wait_for("the process has a command line", || {
        let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        (!line.is_empty() || !is_alive(pid)).then_some(line)
    });
    String::from_utf8_lossy(&line).replace('\0', " ")
}

/// One of the variables with which it was started.
pub fn variable(pid: i32, name: &str) -> Option<String> {
    let all = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/environ")).ok()?).into_owned();
    all.split('\0').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

pub fn is_alive(pid: i32) -> bool {
    fs::read_link(format!("/proc/{pid}/cwd")).is_ok()
}

pub fn signal(pid: i32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid).unwrap(), signal);
}

/// Returns once every thread has ended, since only then are the process's locks free.
pub fn kill(pid: i32) {
    signal(pid, Signal::KILL);
    super::wait_until("the process has died", || {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.is_empty() || (status.contains("State:\tZ") && status.contains("Threads:\t1\n"))
    });
}
