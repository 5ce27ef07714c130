//! Adopts a supervisor's running process, or starts a new one.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{End, Mode, Shared};
use crate::{
    model::{ProcessId, fields},
    os::{
        self, current_process,
        launch::{self, Input, Streams},
        process::{Process, Reach},
    },
    runtime::process::{
        Launch,
        launch_file::{self, LaunchFile},
    },
};

/// File descriptors that starts must leave free, so that the agent can still check, stop and
/// report.
const SPARE_FILES: u64 = 48;

/// Adopts the process in the launch file, or else starts one if one is still needed.
pub(super) async fn obtain(
    shared: &Arc<Shared>,
    launch: Launch,
    mode: Mode,
    ended: Option<&ProcessId>,
) -> Result<Option<Process>, End> {
    let (folder, id) = (shared.folder.clone(), shared.id.clone());
    let file = launch_file::read(&folder, &id);
    let env_digest = file.as_ref().and_then(|it| it.env_digest.clone());
    if let Some(file) = file.filter(|file| Some(&file.process) != ended) {
        // A zombie would count as healthy until its exit is noticed.
        match Process::find(&file.process)?.filter(|found| os::process::is_alive(&found.id)) {
            // An entry's id can belong to another program only if the store was lost and recreated.
            Some(other) if file.launch.listen != launch.listen => {
                file.launch.stop(other).await;
            }
            Some(process) => return Ok(Some(process)),
            // The previous agent may have been in the middle of stopping it.
            None if mode != Mode::Run => launch.stop_leftovers(&file.process).await,
            None => os::process::kill_leftovers(&file.process, Reach::Tree).await,
        }
    }
    if mode != Mode::Run {
        return Ok(None);
    }
    // Otherwise another program on the port could pass the health check instead of this process.
    if let Some(listen) = launch.listen
        && let Err(error) = os::port::check(listen)
    {
        let refusal = os::blocking(move || os::port::refusal(listen, &error)).await;
        return Err(End::PortTaken(listen.port(), refusal));
    }
    start(shared, launch, env_digest.filter(|_| !shared.rereads_env.swap(false, Relaxed)))
        .await
        .map(Some)
}

/// Starts the process. `env_digest` is the digest of the variables that it was last started with.
/// If the store has no digest of its `env_file`, as on a host, those variables count as the applied
/// ones.
async fn start(
    shared: &Arc<Shared>,
    launch: Launch,
    env_digest: Option<String>,
) -> Result<Process, End> {
    let vault = shared.secrets.vault_for(&fields::of(&launch));
    let (own, secrets) = (shared.clone(), vault.clone());
    // Starts that hang, for example on a lost mount, must not block all other starts.
    let _slot = tokio::time::timeout(Duration::from_secs(1), shared.starting.acquire()).await;
    if current_process::files_left() < SPARE_FILES {
        return Err(End::out_of_files());
    }
    let started = os::blocking(move || {
        let (folder, id, mut pinned) = (&own.folder, &own.id, launch.clone());
        if let Some(file) = &mut pinned.env_file {
            file.digest = file.digest.take().or(env_digest);
            file.digest = Some(file.content(folder).map_err(io::Error::other)?.digest);
        }
        let mut program = pinned.prepared(folder, &secrets).map_err(io::Error::other)?.program;
        launch.hide_secrets(&mut program, &secrets);
        let (home, env_digest) = (folder.fingerprint()?, pinned.env_file.and_then(|it| it.digest));
        let (streams, output) = own.log_writer.streams(&folder.log(&id.address))?;
        let release = folder.release_of(&launch.program);
        let record = |process: &ProcessId| {
            launch_file::write(
                folder,
                id,
                &LaunchFile {
                    launch,
                    process: process.clone(),
                    home,
                    output: Some(output),
                    env_digest,
                    release,
                },
            )
        };
        let streams = Streams { input: Input::Endless, ..streams };
        launch::start_with(&program, folder.root(), streams, record)
    });
    let masked = |error| match End::from(error) {
        End::NotStarted(why) => End::NotStarted(vault.mask(Vec::new()).text(&why)),
        other => other,
    };
    Process::find(&started.await.map_err(masked)?.1)?
        .ok_or_else(|| End::Exited("exited immediately after starting".to_owned()))
}
