//! Runs a command to its end, so that it is never left running where nobody knows of it.
//!
//! A ticket on disk names the command's process, and the one that started it, before it may run.
//! Whoever next has to do with that address can find the commands whose starter is dead.

use std::{fs, io, ops::RangeInclusive, path::PathBuf, process::ExitStatus, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use crate::{
    model::{Address, ProcessId},
    os::{
        self, Folder,
        child::Child,
        clock, files,
        launch::{self, Input, Program, Streams},
        process::{Process, Reach, Signal, Stop},
        tail::Tail,
    },
};

/// From SIGTERM to SIGKILL.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// The time is too short to wait for a job under a shell to end by itself.
const STOP: Stop = Stop { signal: Signal::TERM, patience: PATIENCE, is_urgent: true };

/// How a shell reports that a signal has killed its command.
const SIGNALLED: RangeInclusive<i32> = 129..=159;

const OUTPUT_KEPT: usize = 1 << 20;
const ERRORS_KEPT: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Ticket {
    process: ProcessId,
    starter: ProcessId,
    /// The state folder that wrote it. A copy of that folder has no say over the process.
    home: (u64, u64),
}

pub struct Ran {
    /// `None` where it had to be ended at the deadline.
    pub status: Option<ExitStatus>,
    pub output: String,
    pub errors: String,
}

/// A command that has been started. It takes its whole group with it when it is dropped.
pub struct Errand {
    child: Option<Child>,
    id: ProcessId,
    ticket: PathBuf,
    outlives_caller: bool,
}

impl Drop for Errand {
    fn drop(&mut self) {
        if let Some(child) = self.child.take().filter(|_| !self.outlives_caller) {
            child.kill_group();
            // One that hangs in the kernel must not hold up whoever gave up on it.
            let ticket = std::mem::take(&mut self.ticket);
            let _ = std::thread::Builder::new().spawn(move || {
                let _ = child.wait();
                let _ = fs::remove_file(ticket);
            });
        }
    }
}

fn tickets(folder: &Folder) -> PathBuf {
    folder.run().join("scripts")
}

impl Errand {
    pub async fn start(
        folder: &Folder,
        address: &Address,
        program: Program,
        streams: Streams,
    ) -> io::Result<Self> {
        let path = tickets(folder).join(format!("{address}@{}", clock::fresh_id()));
        let folder = folder.clone();
        os::blocking(move || {
            let (starter, home) =
                (os::process::identify(std::process::id())?, folder.fingerprint()?);
            fs::create_dir_all(tickets(&folder))?;
            let launched = launch::start_with(&program, folder.root(), streams, |process| {
                let ticket = Ticket { process: process.clone(), starter, home };
                fs::write(&path, serde_json::to_vec(&ticket)?)
            });
            let (child, id) = launched.inspect_err(|_| drop(fs::remove_file(&path)))?;
            Ok(Self { child: Some(child), id, ticket: path, outlives_caller: false })
        })
        .await
    }

    /// It runs on when it is dropped, as it would if this process were killed.
    pub fn left_to_run(mut self) -> Self {
        self.outlives_caller = true;
        self
    }

    /// `None` where it had to be ended at the deadline. It may have had its effect by now, so no
    /// trouble here can pass for a failure to start.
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
        let _ = fs::remove_file(&self.ticket);
        status
    }
}

/// The status with which a command came to its own end, and was not ended by a signal.
pub fn own_code(status: ExitStatus) -> Option<i32> {
    status.code().filter(|code| !SIGNALLED.contains(code))
}

/// An error means that the command did not start.
pub async fn run(
    folder: &Folder,
    address: &Address,
    program: Program,
    input: String,
    deadline: Instant,
) -> io::Result<Ran> {
    let ((mut output, stdout), (mut errors, stderr)) =
        (Tail::pipe(OUTPUT_KEPT)?, Tail::pipe(ERRORS_KEPT)?);
    let streams = Streams { input: Input::Text(input), stdout, stderr };
    let errand = Errand::start(folder, address, program, streams).await?;
    // What it has put in the background may hold the pipes open for good, and is not waited for.
    let status = tokio::select! {
        status = errand.end(deadline) => status,
        (never, _) = async { tokio::join!(output.follow(), errors.follow()) } => match never {},
    };
    Ok(Ran { status, output: output.finish(), errors: errors.finish() })
}

fn tickets_of(folder: &Folder, address: &Address) -> impl Iterator<Item = (PathBuf, Ticket)> {
    let prefix = format!("{address}@");
    let files = fs::read_dir(tickets(folder)).into_iter().flatten().flatten();
    let own = files.filter(move |file| file.file_name().to_string_lossy().starts_with(&prefix));
    own.filter_map(|file| {
        Some((file.path(), serde_json::from_slice(&fs::read(file.path()).ok()?).ok()?))
    })
}

/// The pid of a command of this address that is still running.
pub fn running(folder: &Folder, address: &Address) -> Option<i32> {
    let here = folder.fingerprint().ok()?;
    let mut tickets = tickets_of(folder, address).map(|(_, ticket)| ticket);
    tickets
        .find(|it| it.home == here && os::process::is_alive(&it.process))
        .map(|it| it.process.pid)
}

/// Returns once no command of this address runs on without its starter.
pub async fn end_orphans(folder: &Folder, address: &Address) {
    let tickets = tickets_of(folder, address);
    join_all(tickets.map(|(path, ticket)| end_if_orphaned(folder, path, ticket))).await;
}

/// Drops the tickets of commands that have ended, and ends nothing.
pub fn tidy(folder: &Folder, address: &Address) {
    for (path, _) in
        tickets_of(folder, address).filter(|(_, it)| !os::process::is_alive(&it.process))
    {
        let _ = files::remove_if_there(&path);
    }
}

async fn end_if_orphaned(folder: &Folder, path: PathBuf, ticket: Ticket) {
    let Ticket { process, starter, home } = ticket;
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
