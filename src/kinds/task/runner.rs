//! Runs a task for the agent in a process of its own, the runner. That outlives the agent, so a run
//! keeps its limits and its exit status across an upgrade or a crash.
//!
//! A run has two files. The first names its runner, and is on disk before that may start, so no run
//! is started twice. The runner writes the second, with the result.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::job::{self, Finished, Job};
use crate::{
    model::{
        Address, ProcessId,
        task_runs::{RunEnd, TaskRun},
    },
    os::{
        self, Folder, clock, files,
        launch::{self, Input, Program, Streams},
        process::{Process, Signal},
        run_command,
    },
    secrets::Vault,
};

/// What the runner gets on its standard input.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub job: Job,
    pub limit: Duration,
    /// The names and values to mask.
    pub secrets: Vec<(String, String)>,
}

#[derive(Serialize, Deserialize)]
struct Started {
    runner: ProcessId,
    /// Identifies the state folder, so that a copy of it cannot control the runner.
    home: (u64, u64),
}

/// The files of one run.
#[derive(Clone)]
pub struct RunFiles {
    folder: Folder,
    task: Address,
    number: u32,
    name: String,
}

fn folder_of(folder: &Folder, task: &Address) -> PathBuf {
    folder.run().join("tasks").join(task.name())
}

/// Removes what is kept of a deleted task's runs, apart from their logs.
pub fn remove_all(folder: &Folder, task: &Address) {
    let _ = fs::remove_dir_all(folder_of(folder, task));
}

/// Stops every run in this folder, and waits for that.
pub async fn stop_all(folder: &Folder) {
    let inside = |path| fs::read_dir(path).into_iter().flatten().flatten().map(|it| it.path());
    for path in inside(folder.run().join("tasks")).flat_map(inside) {
        if let Some(runner) = runner_in(folder, &path).and_then(|it| Process::find(&it).ok()?) {
            runner.signal(Signal::TERM);
            runner.reap().await;
        }
    }
}

fn runner_in(folder: &Folder, path: &Path) -> Option<ProcessId> {
    let started: Started = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    (folder.fingerprint().ok()? == started.home).then_some(started.runner)
}

fn result_path(folder: &Folder, task: &Address, name: &str) -> PathBuf {
    folder_of(folder, task).join(format!("{name}.result"))
}

impl RunFiles {
    pub fn of(folder: &Folder, task: &Address, run: &TaskRun) -> Self {
        let name = format!("{}.{}", run.number, run.started.0);
        Self { folder: folder.clone(), task: task.clone(), number: run.number, name }
    }

    fn path(&self) -> PathBuf {
        folder_of(&self.folder, &self.task).join(&self.name)
    }

    pub fn has_started(&self) -> bool {
        self.path().exists()
    }

    fn runner(&self) -> Option<ProcessId> {
        runner_in(&self.folder, &self.path())
    }

    pub fn has_ended(&self) -> bool {
        self.has_started() && !self.runner().as_ref().is_some_and(os::process::is_alive)
    }

    /// Starts the runner, unless the run has been started or has ended. Without an `order`, the run
    /// then ends with that error. This blocks.
    pub fn start(&self, order: Result<Order, String>) -> io::Result<()> {
        static TURN: Mutex<()> = Mutex::new(());
        let (_turn, result) = (TURN.lock(), result_path(&self.folder, &self.task, &self.name));
        if self.has_started() || result.exists() {
            return Ok(());
        }
        let order = match order {
            Ok(order) => order,
            Err(why) => return save(&result, &RunEnd::failed(clock::now(), why)),
        };
        let input = Input::Text(serde_json::to_string(&(&self.task, &self.name, order))?);
        let program = Program::trueup(&["task-runner", "-C", "."]);
        let record = |runner: &ProcessId| {
            save(
                &self.path(),
                &Started { runner: runner.clone(), home: self.folder.fingerprint()? },
            )
        };
        let streams = Streams { input, ..Streams::silent()? };
        launch::start_with(&program, &self.folder, streams, record).map(drop)
    }

    /// Waits for the run to end. With `cancels`, it asks the runner to stop the command first.
    pub async fn wait(&self, cancels: bool) -> io::Result<RunEnd> {
        if let Some(runner) = self.runner().as_ref().map(Process::find).transpose()?.flatten() {
            if cancels {
                runner.signal(Signal::TERM);
            }
            runner.reap().await;
        }
        let result = fs::read(result_path(&self.folder, &self.task, &self.name)).ok();
        if let Some(end) = result.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            return Ok(end);
        }
        // If only the runner was killed, nothing limits its command or keeps the next run off it.
        run_command::kill_orphans(&self.folder, &self.task).await;
        let why = "was interrupted, as by a reboot, and may not have finished";
        Ok(RunEnd::failed(clock::now(), why.to_owned()))
    }

    /// Removes the files and logs of earlier runs, except those with the `kept` numbers. This blocks.
    pub fn remove_earlier(&self, kept: &BTreeSet<u32>) {
        let of_logs = format!("{}.", self.task.file_stem());
        for (path, prefix) in
            [(folder_of(&self.folder, &self.task), ""), (self.folder.logs(), &*of_logs)]
        {
            for file in fs::read_dir(path).into_iter().flatten().flatten() {
                let name = file.file_name().to_string_lossy().into_owned();
                let number =
                    name.strip_prefix(prefix).and_then(|it| it.split('.').next()?.parse().ok());
                if number.is_some_and(|it: u32| it < self.number && !kept.contains(&it)) {
                    let _ = fs::remove_file(file.path());
                }
            }
        }
    }
}

fn save(path: &Path, value: &impl Serialize) -> io::Result<()> {
    files::write_durably(path, &serde_json::to_vec(value)?, Some(0o600))
}

/// The runner's own code.
pub async fn main(folder: &Folder, cancel: &CancellationToken) -> io::Result<()> {
    os::current_process::show_as(c"trueup");
    let mut text = String::new();
    io::stdin().read_to_string(&mut text)?;
    let (task, name, Order { job, limit, secrets }): (Address, String, _) =
        serde_json::from_str(&text)?;
    // A release's folder may be removed during the run, while the state folder stays.
    let result = folder_of(folder, &task).canonicalize()?.join(format!("{name}.result"));
    let vault = Vault::default();
    let mask = vault.mask(Vec::new());
    for (name, value) in &secrets {
        mask.learn(name, value);
    }
    let end =
        match job.run((folder, &mask), ((Instant::now() + limit, limit), cancel), |_| ()).await {
            Ok(Finished { exit, took, tail, .. }) => RunEnd {
                at: clock::now(),
                took_ms: took.as_millis().try_into().ok(),
                exit_code: exit.code(),
                error: (exit.code() != Some(0)).then(|| format!("{}{tail}", job::phrase(exit))),
            },
            Err(why) => RunEnd::failed(clock::now(), format!("did not start: {}", mask.text(&why))),
        };
    save(&result, &end)
}
