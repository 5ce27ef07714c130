//! A running container. Its first process is watched like any other, so an exit is seen at once,
//! and an engine that does not answer is never taken for one.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, sync::Arc, time::Duration};

use async_trait::async_trait;
use bollard::models::{ContainerInspectResponse, ContainerStateStatusEnum as Status};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    engine::{self, Engine, RETRY_PAUSE},
    output::Output,
};
use crate::{
    logs::LogWriter,
    model::{EntryId, ProcessId},
    os::{
        self, limits,
        process::{Process, Stopped},
    },
    runtime::{
        Exit, Instance,
        failure::Failure,
        process::{
            Launch, Reload,
            launch_file::{self, StartedContainer},
            output_since,
        },
    },
};

/// How long the engine may take to notice that a container's process has exited.
const NOTICE_TIME: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);

pub struct ContainerInstance {
    engine: Engine,
    entry: EntryId,
    container: StartedContainer,
    id: ProcessId,
    /// `None` if it had exited before it could be found.
    process: Option<Process>,
    writer: Arc<LogWriter>,
    /// The log's end offset before this run.
    log_start: u64,
    copier: AbortOnDropHandle<()>,
    done: CancellationToken,
}

/// Describes an exit code as the engine reports it, where 128 + n stands for signal n.
pub fn describe_exit(code: i64) -> String {
    let code = i32::try_from(code).unwrap_or(255);
    os::exit::describe(ExitStatus::from_raw(if (129..=159).contains(&code) {
        code - 128
    } else {
        code << 8
    }))
}

/// Whether the container exists and is not being removed.
pub fn can_start(container: &ContainerInspectResponse) -> bool {
    container
        .state
        .as_ref()
        .is_some_and(|it| !matches!(it.status, Some(Status::REMOVING | Status::DEAD)))
}

/// Stops a container with its signal, and kills it after the timeout. Returns whether it had to.
pub async fn stop(engine: &Engine, id: &str, launch: &Launch) -> Result<bool, Failure> {
    let stopped = async || {
        // The wait ends with an error for every exit code but 0, and when the engine goes away.
        while engine.inspect(id).await?.as_ref().is_some_and(engine::is_running) {
            let mut exits = std::pin::pin!(engine.docker().wait_container(id, None));
            let _ = timeout(NOTICE_TIME, futures_util::StreamExt::next(&mut exits)).await;
            sleep(POLL).await;
        }
        Ok::<_, Failure>(())
    };
    engine.signal(id, &launch.stop_signal).await?;
    if let Ok(in_time) = timeout(launch.stop_timeout, stopped()).await {
        return in_time.map(|()| false);
    }
    engine.signal(id, "KILL").await?;
    stopped().await.map(|()| true)
}

impl ContainerInstance {
    pub fn new(
        (engine, writer): (Engine, &Arc<LogWriter>),
        (entry, container): (&EntryId, StartedContainer),
        process: Option<Process>,
        log_start: u64,
    ) -> Self {
        let done = CancellationToken::new();
        let output = Output::new(&engine, writer, entry, &container.id);
        Self {
            copier: AbortOnDropHandle::new(tokio::spawn(output.follow(done.clone()))),
            id: process.as_ref().map(|it| it.id.clone()).unwrap_or_default(),
            entry: entry.clone(),
            writer: writer.clone(),
            engine,
            container,
            process,
            log_start,
            done,
        }
    }

    /// Asks the engine why the container has exited. Returns that, and whether its status was 0.
    async fn exit(&self) -> Result<(String, bool), Failure> {
        let began = Instant::now();
        let found = loop {
            match self.engine.inspect(&self.container.id).await? {
                Some(found) if engine::is_running(&found) && began.elapsed() < NOTICE_TIME => {
                    sleep(POLL).await;
                }
                found => break found.unwrap_or_default(),
            }
        };
        let Some(state) = found.state.as_ref().filter(|_| can_start(&found)) else {
            return Ok(("its container was removed".to_owned(), false));
        };
        let memory = found
            .host_config
            .as_ref()
            .and_then(|it| u64::try_from(it.memory?).ok())
            .filter(|&it| it > 0);
        let code = state.exit_code.unwrap_or_default();
        Ok(match (state.running, state.oom_killed) {
            (Some(true), _) => ("exited".to_owned(), false),
            (_, Some(true)) if code != 0 => {
                (memory.map_or("out of memory".to_owned(), limits::out_of_memory), false)
            }
            _ => (describe_exit(code), code == 0),
        })
    }
}

#[async_trait]
impl Instance for ContainerInstance {
    fn id(&self) -> &ProcessId {
        &self.id
    }

    fn container(&self) -> Option<&str> {
        Some(&self.container.name)
    }

    async fn exited(&self) {
        if let Some(process) = &self.process {
            process.ended().await;
        }
    }

    async fn reap(self: Box<Self>) -> Exit {
        let (reason, is_clean) =
            self.exit().await.unwrap_or_else(|why| (format!("exited, and {why}"), false));
        let Self { engine, entry, writer, log_start, copier, done, .. } = *self;
        done.cancel();
        let _ = copier.await;
        let log = engine.folder.log(&entry.address);
        let output = os::blocking(move || output_since(&writer, &log, log_start)).await;
        Exit { reason, output: output.unwrap_or_default(), is_clean }
    }

    async fn stop(self: Box<Self>, launch: &Launch) -> Stopped {
        let timed_out = loop {
            match stop(&self.engine, &self.container.id, launch).await {
                Ok(timed_out) => break timed_out,
                Err(_) if !os::process::is_alive(&self.id) => break false,
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        };
        Stopped { exit: self.reap().await.reason, timed_out }
    }

    async fn reload(&self, reload: &Reload) -> bool {
        let folder = &self.engine.folder;
        if !launch_file::needs_reload(folder, &self.entry, reload) {
            return false;
        }
        while self.engine.signal(&self.container.id, &reload.signal).await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
        launch_file::note_reload(folder, &self.entry, reload);
        true
    }
}
