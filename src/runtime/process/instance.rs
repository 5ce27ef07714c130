//! A running process: keeps its output flowing to its log, and explains its exit.

use std::{
    convert::Infallible,
    env, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::sleep;

use super::{
    Launch, Reload,
    launch_file::{self, LaunchFile},
    signal_named,
};
use crate::{
    logs::{Log, LogWriter, last_state},
    model::{EntryId, ProcessId, text::root_cause},
    os::{
        self, Folder,
        cgroup::Cgroup,
        launch::Program,
        limits::{self, Enforcer},
        process::{Process, Reach, Stop, Stopped},
    },
    runtime::{Exit, Instance},
};

/// The pause between two log writers, in case each dies immediately.
const WRITER_PAUSE: Duration = Duration::from_millis(200);
/// The number of bytes at the end of the log that are kept of a crash.
const LAST_OUTPUT: u64 = 16 << 10;
/// What C, Go, Node and others print for a full disk or quota, in lower case.
const DISK_ERRORS: [&str; 4] =
    ["no space left on device", "enospc", "disk quota exceeded", "edquot"];

pub struct ProcessInstance {
    process: Process,
    enforcer: Enforcer,
    output: Arc<Output>,
}

struct Output {
    folder: Folder,
    id: EntryId,
    writer: Arc<LogWriter>,
    /// The log's end offset before this run.
    start: u64,
    /// The folders that the process is likely to write to.
    folders: [PathBuf; 3],
}

pub fn end_of(log: &Path) -> u64 {
    Log::at(log).extent().map_or(0, |extent| extent.end)
}

/// Returns the end of what was written to a log after `start`, without a line that is cut, which
/// could be cut in the middle of a secret.
pub fn output_since(writer: &LogWriter, log: &Path, start: u64) -> Option<String> {
    writer.flush();
    let end = end_of(log);
    let (from, output) = Log::at(log).read(start.max(end.saturating_sub(LAST_OUTPUT)), end).ok()?;
    let lines = output.split(|&byte| byte == b'\n').skip(usize::from(from > start));
    Some(lines.map(|line| String::from_utf8_lossy(last_state(line))).collect::<Vec<_>>().join("\n"))
}

impl ProcessInstance {
    /// Returns a constructor. Call this before the process starts, to note where its output begins.
    pub fn prepare(
        folder: &Folder,
        writer: Arc<LogWriter>,
        id: &EntryId,
        program: &Program,
    ) -> impl FnOnce(Process, Enforcer) -> Box<dyn Instance> + use<> {
        let temporary = program.env.get("TMPDIR").map_or_else(env::temp_dir, PathBuf::from);
        let output = Arc::new(Output {
            folder: folder.clone(),
            id: id.clone(),
            writer,
            start: end_of(&folder.log(&id.address)),
            folders: [
                os::paths::tidy(&folder.root().join(&program.dir)),
                folder.state(),
                temporary,
            ],
        });
        |process, enforcer| Box::new(Self { process, enforcer, output })
    }
}

#[async_trait]
impl Instance for ProcessInstance {
    fn id(&self) -> &ProcessId {
        &self.process.id
    }

    async fn exited(&self) {
        tokio::select! {
            () = self.process.ended() => {}
            never = self.enforcer.watch() => match never {},
            never = self.output.replace_dead_writers() => match never {},
        }
    }

    async fn reap(self: Box<Self>) -> Exit {
        let Self { process, enforcer, output: own } = *self;
        let mut reason = process.stop(Reach::Tree, Stop::KILL).await.exit;
        reason = enforcer.exceeded().map_or(reason, limits::out_of_memory);
        remove_cgroup(enforcer.cgroup()).await;
        let is_clean = reason == os::exit::describe(std::process::ExitStatus::default());
        os::blocking(move || {
            let output = output_since(&own.writer, &own.folder.log(&own.id.address), own.start)
                .unwrap_or_default();
            reason.extend(own.full_disk(&output).map(|it| format!("; {it}")));
            Exit { reason, output, is_clean }
        })
        .await
    }

    async fn stop(self: Box<Self>, launch: &Launch) -> Stopped {
        let stopped = tokio::select! {
            stopped = launch.stop(self.process) => stopped,
            never = self.output.replace_dead_writers() => match never {},
        };
        remove_cgroup(self.enforcer.cgroup()).await;
        stopped
    }

    async fn reload(&self, reload: &Reload) -> bool {
        let Output { folder, id, .. } = &*self.output;
        if !launch_file::needs_reload(folder, id, reload) {
            return false;
        }
        self.process.signal_program(signal_named(&reload.signal)).await;
        launch_file::note_reload(folder, id, reload);
        true
    }
}

pub async fn remove_cgroup(cgroup: Option<&Cgroup>) {
    if let Some(cgroup) = cgroup {
        cgroup.remove().await;
    }
}

impl Output {
    async fn replace_dead_writers(self: &Arc<Self>) -> Infallible {
        let mut current = launch_file::read(&self.folder, &self.id);
        while let Some(file) = current.clone()
            && let Some(output) = file.output.clone()
        {
            if let Ok(Some(writer)) = Process::find(&output.writer) {
                writer.ended().await;
            }
            let own = self.clone();
            let replaced = os::blocking(move || {
                let log = own.folder.log(&own.id.address);
                let output = own.writer.take_over(&file.process, &output, &log)?;
                io::Result::Ok(LaunchFile { output, ..file })
            });
            match replaced.await {
                Ok(replaced) => {
                    // A reload may have changed the file meanwhile.
                    let now = launch_file::read(&self.folder, &self.id)
                        .unwrap_or_else(|| replaced.clone());
                    let replaced = LaunchFile { output: replaced.output, ..now };
                    let _ = launch_file::write(&self.folder, &self.id, &replaced);
                    current = Some(replaced);
                }
                Err(error) => {
                    let (address, why) = (&self.id.address, root_cause(&error));
                    tracing::warn!("{address}: cannot start a log writer: {why}");
                }
            }
            sleep(WRITER_PAUSE).await;
        }
        std::future::pending().await
    }

    /// Returns a message if a disk is or was full. The output is searched too: the full disk may be
    /// unknown to trueup, or have space again because the program deleted its file.
    fn full_disk(&self, output: &str) -> Option<String> {
        if let Some(path) = self.folders.iter().find(|path| os::disk::is_full(path)) {
            return Some(format!("the disk is full at {}", path.display()));
        }
        let output = output.to_lowercase();
        // Node also reports ENOSPC when it runs out of inotify watches.
        let says_so =
            DISK_ERRORS.iter().any(|it| output.contains(it)) && !output.contains("watcher");
        says_so.then(|| "its output says that a disk is full".to_owned())
    }
}
