//! Inspects processes through `/proc`, independently of what trueup reports.

use std::{collections::BTreeSet, fs, path::Path};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

/// Returns the live processes whose working directory is, or was, inside `folder`.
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

/// Waits for the command line, which is empty during an exec. On a busy machine that can take a
/// while.
pub fn command_line(pid: i32) -> String {
    let line = super::wait_for("the process has a command line", || {
        let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        (!line.is_empty() || !is_alive(pid)).then_some(line)
    });
    String::from_utf8_lossy(&line).replace('\0', " ")
}

/// Returns a variable from the environment that the process started with.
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

/// Kills a process and waits until every thread has exited, since only then are its locks released.
pub fn kill(pid: i32) {
    signal(pid, Signal::KILL);
    super::wait_until("the process has died", || {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.is_empty() || (status.contains("State:\tZ") && status.contains("Threads:\t1\n"))
    });
}
