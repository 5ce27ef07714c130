//! The process runtime: starts instances as plain processes, and adopts them from launch files.

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use rustix::io::Errno;
use tokio::{sync::Semaphore, time::timeout};

use super::{
    Launch,
    instance::ProcessInstance,
    launch_file::{self, LaunchFile},
    probe::check_health,
};
use crate::{
    logs::{LogTrimmer, LogWriter},
    model::{EntryId, ProcessId, text::root_cause},
    os::{
        self, Folder, current_process,
        launch::{self, Input, Streams},
        process::{Process, Reach},
    },
    runtime::{Instance, Runtime, StartError},
    secrets::Vault,
};

/// File descriptors that starts must leave free, so that the agent can still check, stop and
/// report.
const SPARE_FILES: u64 = 48;
/// The number of concurrent starts per core. Each needs a thread.
const STARTS_PER_CORE: usize = 4;

pub struct ProcessRuntime {
    folder: Folder,
    starting: Semaphore,
    log_writer: Arc<LogWriter>,
    log_trimmer: LogTrimmer,
}

impl ProcessRuntime {
    pub fn new(folder: &Folder) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            folder: folder.clone(),
            starting: Semaphore::new(cores * STARTS_PER_CORE),
            log_writer: Arc::new(LogWriter::new(folder, Vec::new())),
            log_trimmer: LogTrimmer::start(folder),
        }
    }

    fn instance(&self, id: &EntryId, launch: &Launch) -> impl FnOnce(Process) -> Box<dyn Instance> {
        ProcessInstance::prepare(&self.folder, self.log_writer.clone(), id, &launch.program)
    }
}

fn out_of_files() -> StartError {
    StartError::Failed(format!(
        "the agent has reached its limit of {} open files; raise it with `ulimit -n`, or with LimitNOFILE= in its systemd unit, and restart the agent",
        current_process::file_limit()
    ))
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::MFILE) => out_of_files(),
            _ => Self::Failed(root_cause(&error)),
        }
    }
}

/// Starts the process once its launch file is written. `env_digest` identifies the variables that
/// it was last started with. If the store has no digest of its `env_file`, as on a host, those
/// count as the applied ones.
fn spawn(
    (folder, log_writer): (&Folder, &LogWriter),
    (id, launch): (&EntryId, Launch),
    vault: &Vault,
    env_digest: Option<String>,
) -> io::Result<ProcessId> {
    let mut pinned = launch.clone();
    if let Some(file) = &mut pinned.env_file {
        file.digest = file.digest.take().or(env_digest);
        file.digest = Some(file.content(folder).map_err(io::Error::other)?.digest);
    }
    let mut program = pinned.prepared(folder, vault).map_err(io::Error::other)?.program;
    launch.hide_secrets(&mut program, vault);
    let (home, env_digest) = (folder.fingerprint()?, pinned.env_file.and_then(|it| it.digest));
    let (streams, output) = log_writer.streams(&folder.log(&id.address))?;
    let release = folder.release_of(&launch.program);
    let record = |process: &ProcessId| {
        let (process, output) = (process.clone(), Some(output));
        let file = LaunchFile { launch, process, home, output, env_digest, release };
        launch_file::write(folder, id, &file)
    };
    let streams = Streams { input: Input::Endless, ..streams };
    Ok(launch::start_with(&program, folder.root(), streams, record)?.1)
}

#[async_trait]
impl Runtime for ProcessRuntime {
    fn accepts(&self, _: &Launch) -> bool {
        true
    }

    fn list(&self) -> Vec<(EntryId, Launch)> {
        launch_file::by_entry(&self.folder).into_iter().map(|(id, it)| (id, it.launch)).collect()
    }

    fn read(&self, id: &EntryId) -> Option<ProcessId> {
        launch_file::read(&self.folder, id).map(|file| file.process)
    }

    fn is_running(&self, process: &ProcessId) -> bool {
        os::process::is_alive(process)
    }

    fn configure(&self, id: &EntryId, launch: &Launch) {
        let folder = &self.folder;
        self.log_trimmer.limit(&folder.log(&id.address), launch.log_limit);
        // Read the `env_file` now, while it is still as applied, even if the process is only
        // adopted.
        if let Some(env) = launch.env_file.as_ref().and_then(|it| it.content(folder).ok())
            && let Some(file) = launch_file::read(folder, id).filter(|it| it.env_digest.is_none())
        {
            let pinned = LaunchFile { env_digest: Some(env.digest), ..file };
            let _ = launch_file::write(folder, id, &pinned);
        }
    }

    async fn adopt(
        &self,
        id: &EntryId,
        launch: &Launch,
        was_stopping: bool,
    ) -> Result<Option<Box<dyn Instance>>, StartError> {
        let Some(file) = launch_file::read(&self.folder, id) else { return Ok(None) };
        // A zombie would count as healthy until its exit is noticed.
        match Process::find(&file.process)?.filter(|found| os::process::is_alive(&found.id)) {
            // An entry's id can belong to another program only if the store was lost and recreated.
            Some(other) if file.launch.listen != launch.listen => _ = file.launch.stop(other).await,
            Some(process) => return Ok(Some(self.instance(id, launch)(process))),
            None if was_stopping => launch.stop_leftovers(&file.process).await,
            None => os::process::kill_leftovers(&file.process, Reach::Tree).await,
        }
        Ok(None)
    }

    async fn start(
        &self,
        id: &EntryId,
        launch: &Launch,
        vault: Arc<Vault>,
        rereads_env: bool,
    ) -> Result<Box<dyn Instance>, StartError> {
        // Otherwise another program on the port could pass the health check instead of this one.
        if let Some(listen) = launch.listen
            && let Err(error) = os::port::check(listen)
        {
            let refusal = os::blocking(move || os::port::refusal(listen, &error)).await;
            return Err(StartError::PortTaken(listen.port(), refusal));
        }
        // Starts that hang, for example on a lost mount, must not block all other starts.
        let _slot = timeout(Duration::from_secs(1), self.starting.acquire()).await;
        if current_process::files_left() < SPARE_FILES {
            return Err(out_of_files());
        }
        let instance = self.instance(id, launch);
        let last = launch_file::read(&self.folder, id).filter(|_| !rereads_env);
        let (folder, writer) = (self.folder.clone(), self.log_writer.clone());
        let (id, launch, secrets) = (id.clone(), launch.clone(), vault.clone());
        let env_digest = last.and_then(|file| file.env_digest);
        let started =
            os::blocking(move || spawn((&folder, &writer), (&id, launch), &secrets, env_digest));
        let masked = |error| match StartError::from(error) {
            StartError::Failed(why) => StartError::Failed(vault.mask(Vec::new()).text(&why)),
            other @ StartError::PortTaken(..) => other,
        };
        let gone = || StartError::Failed("exited immediately after starting".to_owned());
        Process::find(&started.await.map_err(masked)?)?.map(instance).ok_or_else(gone)
    }

    async fn probe(
        &self,
        launch: &Launch,
        process: &ProcessId,
        vault: &Vault,
    ) -> Result<Option<String>, String> {
        check_health(&self.folder, launch, process, vault).await
    }

    fn remove(&self, id: &EntryId) {
        let _ = launch_file::remove(&self.folder, id);
    }

    async fn close(&self) {
        self.log_trimmer.finish().await;
    }
}
