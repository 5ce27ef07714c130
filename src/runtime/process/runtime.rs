//! The process runtime: starts instances as plain processes, and adopts them from launch files.

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use rustix::io::Errno;
use tokio::{sync::Semaphore, time::timeout};

use super::{
    Launch,
    instance::{ProcessInstance, remove_cgroup},
    launch_file::{self, LaunchFile},
    pre_start,
    probe::check_health,
};
use crate::{
    logs::{LogTrimmer, LogWriter},
    model::{EntryId, ProcessId, text::root_cause},
    os::{
        self, Folder,
        cgroup::{self, Cgroup},
        current_process,
        launch::{self, Input, Streams},
        limits::{self, Enforcer},
        process::{Process, Reach},
    },
    runtime::{Instance, Runtime, StartError, failure::Failure},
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
        // Take over the cgroup before the log writer is started in it.
        cgroup::tree();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            folder: folder.clone(),
            starting: Semaphore::new(cores * STARTS_PER_CORE),
            log_writer: Arc::new(LogWriter::new(folder, Vec::new())),
            log_trimmer: LogTrimmer::start(folder),
        }
    }

    pub fn log_writer(&self) -> &Arc<LogWriter> {
        &self.log_writer
    }

    fn instance(
        &self,
        id: &EntryId,
        launch: &Launch,
    ) -> impl FnOnce(Process, Enforcer) -> Box<dyn Instance> {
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
/// it was last started with.
fn spawn(
    (folder, log_writer): (&Folder, &LogWriter),
    (id, launch): (&EntryId, Launch),
    vault: &Vault,
    env_digest: Option<String>,
) -> io::Result<(ProcessId, Enforcer)> {
    let pinned = launch.pinned(folder, env_digest).map_err(io::Error::other)?;
    let mut program = pinned.prepared(folder, vault).map_err(io::Error::other)?.program;
    launch.hide_secrets(&mut program, vault);
    let (home, env_digest) = (folder.fingerprint()?, pinned.env_file.and_then(|it| it.digest));
    let (streams, output) = log_writer.streams(&folder.log(&id.address))?;
    let release = folder.release_of(&launch.program);
    let mut enforcer = None;
    let record = |process: &ProcessId| {
        let started = Enforcer::start(&id.address.file_stem(), process, &launch.program.limits)?;
        let cgroup = enforcer.insert(started).cgroup().cloned();
        let (process, output) = (process.clone(), Some(output));
        let file = LaunchFile {
            launch,
            process,
            home,
            output,
            env_digest,
            release,
            cgroup,
            container: None,
        };
        launch_file::write(folder, id, &file)
    };
    let streams = Streams { input: Input::Endless, ..streams };
    let started = launch::start_with(&program, folder, streams, record);
    if started.is_err() {
        let _ = enforcer.as_ref().and_then(Enforcer::cgroup).map(Cgroup::remove_if_empty);
    }
    Ok((started?.1, enforcer.ok_or(io::ErrorKind::NotFound)?))
}

#[async_trait]
impl Runtime for ProcessRuntime {
    fn accepts(&self, _: &Launch) -> bool {
        true
    }

    fn list(&self) -> Vec<(EntryId, Launch)> {
        let all = launch_file::by_entry(&self.folder).into_iter();
        all.map(|(id, it)| (id, it.launch)).filter(|(_, it)| it.container.is_none()).collect()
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
            Some(process) => {
                let enforcer = Enforcer::resume(&process.id, &launch.program.limits, file.cgroup);
                return Ok(Some(self.instance(id, launch)(process, enforcer)));
            }
            None if was_stopping => launch.stop_leftovers(&file.process).await,
            None => os::process::kill_leftovers(&file.process, Reach::Tree).await,
        }
        remove_cgroup(file.cgroup.as_ref()).await;
        Ok(None)
    }

    async fn prepare(
        &self,
        id: &EntryId,
        launch: &Launch,
        vault: &Vault,
        rereads_env: bool,
    ) -> Result<(), Failure> {
        let last = launch_file::read(&self.folder, id).filter(|_| !rereads_env);
        let pinned = launch.pinned(&self.folder, last.and_then(|file| file.env_digest))?;
        let logs = (&self.folder, &self.log_writer);
        Ok(pre_start::run(logs, (&id.address, &pinned), vault, |program, _| program).await?)
    }

    async fn start(
        &self,
        id: &EntryId,
        launch: &Launch,
        vault: Arc<Vault>,
        rereads_env: bool,
    ) -> Result<Box<dyn Instance>, StartError> {
        let has_predecessor = launch.takes_over
            && launch_file::by_entry(&self.folder).iter().any(|(other, file)| {
                other.address == id.address && os::process::is_alive(&file.process)
            });
        // Otherwise another program on the port could pass the health check instead of this one.
        for listen in launch.listens().filter(|_| !has_predecessor) {
            if let Err(error) = os::port::check(listen) {
                let refusal = os::blocking(move || os::port::refusal(listen, &error)).await;
                return Err(StartError::PortTaken(listen.port(), refusal));
            }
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
            other => other,
        };
        let gone = || StartError::Failed("exited immediately after starting".to_owned());
        let (process, enforcer) = started.await.map_err(masked)?;
        Process::find(&process)?.map(|process| instance(process, enforcer)).ok_or_else(gone)
    }

    async fn probe(
        &self,
        launch: &Launch,
        process: &ProcessId,
        vault: &Vault,
    ) -> Result<Option<String>, Failure> {
        let warning = check_health(&self.folder, launch, process, vault).await?;
        // After a reboot, an agent without a cgroup starts the instance all the same.
        let is_unlimited = launch.program.limits.cpu.is_some() && !cgroup::limits_cpu_of(process);
        Ok(warning.or_else(|| {
            is_unlimited.then(|| match cgroup::cpu_refusal() {
                Some(why) => limits::cpu_refused(&why),
                None => "it was started without its `cpu` limit; restart it".to_owned(),
            })
        }))
    }

    async fn remove(&self, id: &EntryId, _: &Launch) -> Result<(), Failure> {
        let _ = launch_file::remove(&self.folder, id);
        Ok(())
    }

    async fn close(&self) {
        self.log_trimmer.finish().await;
    }
}
