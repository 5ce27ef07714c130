//! Runs a command to completion, and tracks it so that it is never left running unnoticed.
//!
//! Before a command that belongs to an address may run, a pid file records its process and the
//! process that started it. The next operation on that address can then find commands whose starter
//! has died.

use std::{fmt, fs, io, ops::RangeInclusive, path::PathBuf, process::ExitStatus, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{
    Folder,
    child::Child,
    clock, files,
    launch::{self, Input, Program, Streams},
    limits::{self, Enforcer, ResourceLimits},
    process::{Process, Reach, Signal, Stop},
    tail::Tail,
};
use crate::{
    model::{Address, ProcessId, Span},
    os,
};

/// The delay between SIGTERM and SIGKILL.
pub const KILL_DELAY: Duration = Duration::from_secs(2);
/// Urgent, because the delay is too short to wait for a shell's child to exit by itself.
const STOP: Stop = Stop { signal: Signal::TERM, timeout: KILL_DELAY, is_urgent: true };

/// The exit codes with which a shell reports that its command was killed by a signal.
const SIGNALLED: RangeInclusive<i32> = 129..=159;

const OUTPUT_KEPT: usize = 1 << 20;
const ERRORS_KEPT: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct PidFile {
    process: ProcessId,
    starter: ProcessId,
    /// Identifies the state folder that wrote this file, so that a copy of the folder cannot
    /// control the process.
    home: (u64, u64),
}

/// How a command ended. Its text is a phrase such as `exited with status 1`.
#[derive(Clone, Copy)]
pub enum Exit {
    Status(ExitStatus),
    /// It was killed at its deadline, this long after the start of its step.
    TimedOut(Duration),
    /// It was killed for using more than this many bytes of memory.
    OutOfMemory(u64),
    /// It was stopped on request.
    Cancelled,
    /// Waiting for it failed, as when no file descriptor is left.
    Lost,
}

impl Exit {
    /// Returns the exit code, or `None` if the command was killed.
    pub fn code(self) -> Option<i32> {
        let Self::Status(status) = self else { return None };
        status.code().filter(|code| !SIGNALLED.contains(code))
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Status(status) => f.write_str(&os::exit::describe(status)),
            Self::TimedOut(limit) => write!(f, "timed out after {} and was killed", Span(limit)),
            Self::OutOfMemory(limit) => write!(f, "ran {}", limits::out_of_memory(limit)),
            Self::Cancelled => f.write_str("was cancelled"),
            Self::Lost => f.write_str("could not be waited for"),
        }
    }
}

/// When to kill a command, and the timeout that this came from.
pub type Deadline = (Instant, Duration);

pub struct CommandOutput {
    pub exit: Exit,
    pub output: String,
    pub errors: String,
}

/// A running command. Dropping it kills its whole process group.
pub struct RunningCommand {
    child: Option<Child>,
    id: ProcessId,
    pid_file: Option<PathBuf>,
    enforcer: Option<Enforcer>,
    outlives_caller: bool,
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        if let Some(child) = self.child.take().filter(|_| !self.outlives_caller) {
            child.kill_group();
            // Reap on another thread, so that a process stuck in the kernel does not block the
            // caller.
            let pid_file = self.pid_file.take();
            let _ = std::thread::Builder::new().spawn(move || {
                let _ = child.wait();
                let _ = pid_file.map(fs::remove_file);
            });
        }
    }
}

fn pid_files(folder: &Folder) -> PathBuf {
    folder.run().join("scripts")
}

impl RunningCommand {
    /// Starts a command. One with no address gets no pid file, and so everything in its process
    /// group is killed when it exits.
    pub async fn start(
        folder: &Folder,
        address: Option<&Address>,
        program: Program,
        streams: Streams,
    ) -> io::Result<Self> {
        let pid_file =
            address.map(|at| pid_files(folder).join(format!("{at}@{}", clock::fresh_id())));
        let (folder, label) = (folder.clone(), address.map(Address::file_stem).unwrap_or_default());
        os::blocking(move || {
            let mut enforcer = None;
            let record = |process: &ProcessId| {
                let ResourceLimits { memory, cpu, .. } = program.limits;
                if program.part_of.is_none() && (memory.is_some() || cpu.is_some()) {
                    enforcer = Some(Enforcer::start(&label, process, &program.limits)?);
                }
                let Some(path) = &pid_file else { return Ok(()) };
                let starter = os::process::identify(std::process::id())?;
                let content =
                    PidFile { process: process.clone(), starter, home: folder.fingerprint()? };
                fs::create_dir_all(pid_files(&folder))?;
                fs::write(path, serde_json::to_vec(&content)?)
            };
            let launched = launch::start_with(&program, &folder, streams, record);
            let (child, id) =
                launched.inspect_err(|_| _ = pid_file.as_ref().map(fs::remove_file))?;
            Ok(Self { child: Some(child), id, pid_file, enforcer, outlives_caller: false })
        })
        .await
    }

    pub fn id(&self) -> &ProcessId {
        &self.id
    }

    /// Leaves the command running when this is dropped, as would happen if this process were
    /// killed.
    pub fn detached(mut self) -> Self {
        self.outlives_caller = true;
        self
    }

    /// Waits for the command to exit, or kills it at the deadline. Never returns an error: the
    /// command may already have had an effect, so a problem here must not look like a failure to
    /// start.
    pub async fn end(self, deadline: Option<Deadline>) -> Exit {
        self.end_or_cancel(deadline, &CancellationToken::new(), Reach::Group).await
    }

    /// Like [`Self::end`], and also stops the command if `cancel` says so.
    pub async fn end_or_cancel(
        mut self,
        deadline: Option<Deadline>,
        cancel: &CancellationToken,
        reach: Reach,
    ) -> Exit {
        let (at, limit) = deadline.unwrap_or((Instant::now() + Span::LONGEST, Span::LONGEST));
        let Ok(Some(process)) = Process::find(&self.id) else { return Exit::Lost };
        let watch = async {
            match &self.enforcer {
                Some(enforcer) => enforcer.watch().await,
                None => std::future::pending().await,
            }
        };
        let in_time = tokio::select! {
            ended = timeout_at(at, process.ended()) => ended.is_ok(),
            () = cancel.cancelled() => false,
            never = watch => match never {},
        };
        let exit = if let Some(child) = self.child.take().filter(|_| in_time) {
            if self.pid_file.is_none() {
                child.kill_group();
            }
            os::blocking(move || child.wait()).await.map_or(Exit::Lost, Exit::Status)
        } else {
            process.stop(reach, STOP).await;
            if cancel.is_cancelled() { Exit::Cancelled } else { Exit::TimedOut(limit) }
        };
        let exceeded = self.enforcer.as_ref().and_then(Enforcer::exceeded);
        // Nothing would enforce the limits on what it has left running.
        if let Some(enforcer) = &self.enforcer {
            os::process::kill_leftovers(&self.id, Reach::Tree).await;
            if let Some(cgroup) = enforcer.cgroup() {
                cgroup.remove().await;
            }
        }
        let _ = self.pid_file.as_ref().map(fs::remove_file);
        exceeded.map_or(exit, Exit::OutOfMemory)
    }
}

/// Runs a command and captures its output. An error means that it did not start.
pub async fn run_command(
    folder: &Folder,
    address: &Address,
    program: Program,
    input: String,
    deadline: Option<Deadline>,
) -> io::Result<CommandOutput> {
    let ((mut output, stdout), (mut errors, stderr)) =
        (Tail::pipe(OUTPUT_KEPT)?, Tail::pipe(ERRORS_KEPT)?);
    let streams = Streams { input: Input::Text(input), stdout, stderr };
    let command = RunningCommand::start(folder, Some(address), program, streams).await?;
    // Do not wait for the pipes to close: a background process may keep them open forever.
    let exit = tokio::select! {
        exit = command.end(deadline) => exit,
        (never, _) = async { tokio::join!(output.follow(), errors.follow()) } => match never {},
    };
    Ok(CommandOutput { exit, output: output.finish(), errors: errors.finish() })
}

fn pid_files_of(folder: &Folder, address: &Address) -> impl Iterator<Item = (PathBuf, PidFile)> {
    let prefix = format!("{address}@");
    let files = fs::read_dir(pid_files(folder)).into_iter().flatten().flatten();
    let own = files.filter(move |file| file.file_name().to_string_lossy().starts_with(&prefix));
    own.filter_map(|file| {
        Some((file.path(), serde_json::from_slice(&fs::read(file.path()).ok()?).ok()?))
    })
}

/// Returns the pid of a command that is still running for this address.
pub fn running(folder: &Folder, address: &Address) -> Option<i32> {
    let here = folder.fingerprint().ok()?;
    let mut pid_files = pid_files_of(folder, address).map(|(_, pid_file)| pid_file);
    pid_files
        .find(|it| it.home == here && os::process::is_alive(&it.process))
        .map(|it| it.process.pid)
}

/// Stops this address's commands whose starter has died, and waits for them to exit.
pub async fn kill_orphans(folder: &Folder, address: &Address) {
    let pid_files = pid_files_of(folder, address);
    join_all(pid_files.map(|(path, pid_file)| kill_if_orphaned(folder, path, pid_file))).await;
}

/// Deletes the pid files of commands that have exited. Kills nothing.
pub fn tidy(folder: &Folder, address: &Address) {
    for (path, _) in
        pid_files_of(folder, address).filter(|(_, it)| !os::process::is_alive(&it.process))
    {
        let _ = files::remove_if_there(&path);
    }
}

async fn kill_if_orphaned(folder: &Folder, path: PathBuf, pid_file: PidFile) {
    let PidFile { process, starter, home } = pid_file;
    if folder.fingerprint().is_ok_and(|here| here == home) {
        if os::process::is_alive(&starter) {
            return;
        }
        match Process::find(&process) {
            Ok(Some(leader)) => drop(leader.stop(Reach::Group, STOP).await),
            _ => os::process::kill_leftovers(&process, Reach::Group).await,
        }
    }
    let _ = files::remove_if_there(&path);
}
