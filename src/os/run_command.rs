//! Runs a command to completion, and tracks it so that it is never left running unnoticed.
//!
//! Before the command may run, a pid file records its process and the process that started it. The
//! next operation on that address can then find commands whose starter has died.

use std::{fs, io, ops::RangeInclusive, path::PathBuf, process::ExitStatus, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use super::{
    Folder,
    child::Child,
    clock, files,
    launch::{self, Input, Program, Streams},
    process::{Process, Reach, Signal, Stop},
    tail::Tail,
};
use crate::{
    model::{Address, ProcessId},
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

pub struct CommandOutput {
    /// `None` if the command was killed at the deadline.
    pub status: Option<ExitStatus>,
    pub output: String,
    pub errors: String,
}

/// A running command. Dropping it kills its whole process group.
pub struct RunningCommand {
    child: Option<Child>,
    id: ProcessId,
    pid_file: PathBuf,
    outlives_caller: bool,
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        if let Some(child) = self.child.take().filter(|_| !self.outlives_caller) {
            child.kill_group();
            // Reap on another thread, so that a process stuck in the kernel does not block the
            // caller.
            let pid_file = std::mem::take(&mut self.pid_file);
            let _ = std::thread::Builder::new().spawn(move || {
                let _ = child.wait();
                let _ = fs::remove_file(pid_file);
            });
        }
    }
}

fn pid_files(folder: &Folder) -> PathBuf {
    folder.run().join("scripts")
}

impl RunningCommand {
    pub async fn start(
        folder: &Folder,
        address: &Address,
        program: Program,
        streams: Streams,
    ) -> io::Result<Self> {
        let path = pid_files(folder).join(format!("{address}@{}", clock::fresh_id()));
        let folder = folder.clone();
        os::blocking(move || {
            let (starter, home) =
                (os::process::identify(std::process::id())?, folder.fingerprint()?);
            fs::create_dir_all(pid_files(&folder))?;
            let launched = launch::start_with(&program, folder.root(), streams, |process| {
                let pid_file = PidFile { process: process.clone(), starter, home };
                fs::write(&path, serde_json::to_vec(&pid_file)?)
            });
            let (child, id) = launched.inspect_err(|_| drop(fs::remove_file(&path)))?;
            Ok(Self { child: Some(child), id, pid_file: path, outlives_caller: false })
        })
        .await
    }

    /// Leaves the command running when this is dropped, as would happen if this process were
    /// killed.
    pub fn detached(mut self) -> Self {
        self.outlives_caller = true;
        self
    }

    /// Waits for the command to exit. Returns `None` if it was killed at the deadline. Never
    /// returns an error: the command may already have had an effect, so a problem here must not
    /// look like a failure to start.
    pub async fn end(mut self, deadline: Instant) -> Option<ExitStatus> {
        let process = Process::find(&self.id).ok()??;
        let status = tokio::select! {
            biased;
            () = process.ended() => {
                let child = self.child.take()?;
                os::blocking(move || child.wait()).await.ok()
            }
            () = sleep_until(deadline) => {
                self.child = None;
                process.stop(Reach::Group, STOP).await;
                None
            }
        };
        let _ = fs::remove_file(&self.pid_file);
        status
    }
}

/// Returns the exit code, or `None` if the command was killed by a signal.
pub fn exit_code(status: ExitStatus) -> Option<i32> {
    status.code().filter(|code| !SIGNALLED.contains(code))
}

/// Runs a command and captures its output. An error means that it did not start.
pub async fn run(
    folder: &Folder,
    address: &Address,
    program: Program,
    input: String,
    deadline: Instant,
) -> io::Result<CommandOutput> {
    let ((mut output, stdout), (mut errors, stderr)) =
        (Tail::pipe(OUTPUT_KEPT)?, Tail::pipe(ERRORS_KEPT)?);
    let streams = Streams { input: Input::Text(input), stdout, stderr };
    let command = RunningCommand::start(folder, address, program, streams).await?;
    // Do not wait for the pipes to close: a background process may keep them open forever.
    let status = tokio::select! {
        status = command.end(deadline) => status,
        (never, _) = async { tokio::join!(output.follow(), errors.follow()) } => match never {},
    };
    Ok(CommandOutput { status, output: output.finish(), errors: errors.finish() })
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
