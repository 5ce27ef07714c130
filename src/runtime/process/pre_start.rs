//! Runs an instance's `pre_start` command, with its output in the instance's log.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Launch, instance};
use crate::{
    logs::LogWriter,
    model::{
        Address,
        text::{root_cause, shorten, without_colours},
    },
    os::{
        self, Folder,
        launch::Program,
        process::Reach,
        run_command::{self, RunningCommand},
    },
    runtime::container_spec::Container,
    secrets::Vault,
};

/// `launch` has its `env_file` pinned. The error has the secrets masked. For a container,
/// `in_container` returns the program that runs the command there.
pub async fn run(
    (folder, writer): (&Folder, &Arc<LogWriter>),
    (address, launch): (&Address, &Launch),
    vault: &Vault,
    in_container: impl FnOnce(Program, Container) -> Program,
) -> Result<(), String> {
    let prepared = launch.prepared(folder, vault)?;
    let Some(pre_start) = prepared.pre_start else { return Ok(()) };
    let mut program = Program { argv: pre_start.argv, ..prepared.program };
    launch.hide_secrets(&mut program, vault);
    if let Some(container) = prepared.container {
        program = in_container(program, container);
    }
    run_command::kill_orphans(folder, address).await;
    let (log, mask) = (folder.log(address), vault.mask(Vec::new()));
    let start = instance::end_of(&log);
    let started = async {
        let (writer, log) = (writer.clone(), log.clone());
        let (streams, _) = os::blocking(move || writer.streams(&log)).await?;
        RunningCommand::start(folder, Some(address), program, streams).await
    };
    let command =
        started.await.map_err(|it| format!("pre_start: {}", mask.text(&root_cause(&it))))?;
    let id = command.id().clone();
    let exit = command.end(Some((Instant::now() + pre_start.timeout, pre_start.timeout))).await;
    os::process::kill_leftovers(&id, Reach::Tree).await;
    if exit.code() == Some(0) {
        return Ok(());
    }
    let writer = writer.clone();
    let output = os::blocking(move || instance::output_since(&writer, &log, start))
        .await
        .unwrap_or_default();
    let last = output.lines().rfind(|line| !line.trim().is_empty());
    let said = last.map(|it| format!(": {}", shorten(&mask.line(&without_colours(it)), 200)));
    Err(format!("pre_start {exit}{}", said.unwrap_or_default()))
}
