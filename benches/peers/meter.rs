//! Measures the resource usage of a command or a running process, as reported by the kernel.
#![expect(clippy::cast_precision_loss, reason = "figures are shown to a few digits")]

use std::{
    env, fs,
    process::{Command, ExitCode, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::resource::{UsageWho, getrusage},
    time::clock_getcpuclockid,
    unistd::Pid,
};
use serde::{Deserialize, Serialize};

use crate::report::{Samples, Unit};

const METER_FLAG: &str = "--meter";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Cost {
    pub seconds: f64,
    /// The peak resident memory of its largest process.
    pub memory: f64,
    /// The bytes passed to `write` and related system calls.
    pub written: f64,
}

pub fn seconds(costs: &[Cost]) -> Samples {
    Samples::new(Unit::Seconds, costs.iter().map(|cost| cost.seconds))
}

pub fn memory(costs: &[Cost]) -> Samples {
    Samples::new(Unit::Bytes, costs.iter().map(|cost| cost.memory))
}

/// Runs the command and measures it, discarding its output. Panics if the command fails.
///
/// A child inherits its parent's peak memory, so a fresh copy of this program acts as the parent.
pub fn cost(command: &Command) -> Cost {
    let mut parent = Command::new(env::current_exe().unwrap());
    parent.arg(METER_FLAG).arg(command.get_program()).args(command.get_args());
    parent.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let ran = parent.current_dir(command.get_current_dir().unwrap()).output().unwrap();
    assert!(ran.status.success(), "{command:?}: {}", String::from_utf8_lossy(&ran.stderr));
    serde_json::from_slice(&ran.stdout).unwrap()
}

/// Acts as the measuring parent for [`cost`], if this process was started for that.
pub fn run_as_meter() -> Option<ExitCode> {
    let mut words = env::args_os().skip(1);
    words.next().filter(|first| first == METER_FLAG)?;
    let mut command = Command::new(words.next()?);
    command.args(words).stdin(Stdio::null()).stdout(Stdio::null());
    let began = Instant::now();
    let status = command.status().expect("benches/run installs the peers");
    let seconds = began.elapsed().as_secs_f64();
    let memory = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() as f64 * 1024.0;
    let written = written(std::process::id().cast_signed());
    println!("{}", serde_json::to_string(&Cost { seconds, memory, written }).unwrap());
    Some(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Reads a number from a `/proc` file. Returns zero once the process has exited.
fn field(pid: i32, file: &str, name: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    value.map_or(0.0, |digits| digits.parse().unwrap())
}

/// Returns the bytes written by the process and by the children that it has waited for.
pub fn written(pid: i32) -> f64 {
    field(pid, "io", "wchar:")
}

pub fn resident(pid: i32) -> f64 {
    field(pid, "smaps_rollup", "Rss:") * 1024.0
}

/// Returns the proportional set size (PSS): a shared page is divided equally between its processes.
pub fn proportional(pids: &[i32]) -> f64 {
    pids.iter().map(|&pid| field(pid, "smaps_rollup", "Pss:") * 1024.0).sum()
}

/// Returns the memory that no file backs: heap, stacks and data.
pub fn anonymous(pids: &[i32]) -> f64 {
    pids.iter().map(|&pid| field(pid, "smaps_rollup", "Pss_Anon:") * 1024.0).sum()
}

pub fn open_files(pid: i32) -> f64 {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as f64
}

/// Returns the processes' total CPU time since they started.
pub fn cpu_time(pids: &[i32]) -> Duration {
    let of = |&pid: &i32| clock_getcpuclockid(Pid::from_raw(pid)).ok()?.now().ok();
    pids.iter().filter_map(of).map(Duration::from).sum()
}

/// Returns the fraction of a core that the processes use together over the next `span`.
pub fn load(pids: &[i32], span: Duration) -> f64 {
    let (before, began) = (cpu_time(pids), Instant::now());
    std::thread::sleep(span);
    cpu_time(pids).saturating_sub(before).div_duration_f64(began.elapsed())
}

/// Flushes the disk, so that no run pays for the previous run's writes.
pub fn sync_disk() {
    rustix::fs::sync();
}
