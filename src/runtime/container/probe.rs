//! Runs one health check on one container.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use bollard::{
    exec::{StartExecOptions, StartExecResults},
    models::ExecConfig,
};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    engine::{self, Engine},
    instance::describe_exit,
};
use crate::{
    model::{EntryId, Fields, Observation, ProcessId, Span, text},
    os::{self, Folder, launch::Program},
    runtime::{
        failure::Failure,
        process::{
            Check, Launch, Probe, check_health,
            launch_file::{self, StartedContainer},
        },
    },
    secrets::Vault,
};

/// The health command that has timed out in each container. The engine cannot kill one, so no other
/// is started while it runs.
static HUNG: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

pub async fn check(
    (folder, container): (&Folder, &StartedContainer),
    launch: &Launch,
    process: &ProcessId,
    vault: &Vault,
) -> Result<Option<String>, Failure> {
    if !os::process::is_alive(process) {
        return Err("not running".to_owned().into());
    }
    let Some(probe) = &launch.probe else { return Ok(None) };
    let settings = launch.container.clone().unwrap_or_default();
    let has_own_network = settings.settings().network.is_none();
    let inside = |at: SocketAddr| match settings.port {
        Some(port) if !at.ip().is_unspecified() => port,
        _ => at.port(),
    };
    let mut own = launch.clone();
    match &probe.check {
        Check::Command(_) => {
            // The command would pass on the container's own loopback, or on another port.
            if let Some(at) = launch.listen.filter(|_| has_own_network) {
                listens(process, inside(at))?;
            }
            let Some(Probe { check: Check::Command(argv), .. }) = launch.revealed(vault)?.probe
            else {
                return Ok(None);
            };
            let mut program = Program::new(argv);
            launch.hide_secrets(&mut program, vault);
            let failure =
                command(&Engine::open(folder)?, &container.id, program, probe.timeout).await.err();
            let masked = |why: String| text::shorten(&vault.mask(Vec::new()).text(&why), 200);
            return failure.map_or(Ok(None), |it| Err(it.explained(masked)));
        }
        // The engine accepts connections to a published port even if nothing listens behind it.
        &Check::Tcp(at) if has_own_network => {
            listens(process, inside(at))?;
            if at.ip().is_unspecified() {
                return Ok(None);
            }
        }
        Check::Http(url) if has_own_network => {
            let (authority, path) =
                url.trim_start_matches("http://").split_once('/').unwrap_or_default();
            let at: SocketAddr = authority.parse().map_err(|_| format!("cannot check {url}"))?;
            listens(process, inside(at))?;
            if let Some(ip) = container.ip.filter(|_| at.ip().is_unspecified()) {
                let check =
                    Check::Http(format!("http://{}/{path}", SocketAddr::new(ip, at.port())));
                own.probe = Some(Probe { check, ..probe.clone() });
            } else if at.ip().is_unspecified() {
                return Err("its container has no address to check".to_owned().into());
            }
        }
        _ => {}
    }
    Ok(check_health(folder, &own, process, vault).await?)
}

fn listens(process: &ProcessId, port: u16) -> Result<(), String> {
    let mut found = os::port::listening(&process.pid.to_string());
    found.retain(|it| it.port() == port);
    match found.first() {
        _ if found.iter().any(|it| !it.ip().is_loopback()) => Ok(()),
        Some(local) => {
            Err(format!("it listens on {local} in its container, and has to listen on 0.0.0.0"))
        }
        None => Err(format!("nothing listens on port {port} in its container")),
    }
}

async fn command(
    engine: &Engine,
    container: &str,
    program: Program,
    limit: Duration,
) -> Result<(), Failure> {
    let late = || Failure::Failed(format!("health check timed out after {}", Span(limit)));
    let earlier = HUNG.lock().get(container).cloned();
    if let Some(earlier) = earlier {
        if engine
            .find(engine.docker().inspect_exec(&earlier))
            .await?
            .is_some_and(|it| it.running == Some(true))
        {
            return Err(late());
        }
        HUNG.lock().remove(container);
    }
    let config = ExecConfig {
        cmd: Some(program.argv),
        env: Some(program.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..Default::default()
    };
    let id = engine.read(engine.docker().create_exec(container, config)).await?.id;
    let start = engine.docker().start_exec(&id, None::<StartExecOptions>);
    let (started, deadline, mut last) =
        (engine.read(start).await?, Instant::now() + limit, String::new());
    if let StartExecResults::Attached { mut output, .. } = started {
        while let Ok(Some(Ok(chunk))) = timeout_at(deadline, output.next()).await {
            let said = String::from_utf8_lossy(chunk.as_ref());
            if let Some(line) = said.lines().rfind(|it| !it.trim().is_empty()) {
                last = format!(": {}", text::without_colours(line.trim()));
            }
        }
    }
    loop {
        let state = engine.read(engine.docker().inspect_exec(&id)).await?;
        match state.exit_code.filter(|_| state.running != Some(true)) {
            Some(0) => return Ok(()),
            Some(code) => {
                return Err(format!("health command {}{last}", describe_exit(code)).into());
            }
            None if Instant::now() < deadline => sleep(Duration::from_millis(10)).await,
            None => {
                HUNG.lock().insert(container.to_owned(), id);
                return Err(late());
            }
        }
    }
}

pub fn forget(container: &str) {
    HUNG.lock().remove(container);
}

/// Observes an instance's container. Never returns `Absent`, because one that is down is about to
/// be started again.
pub async fn observe(folder: &Folder, id: &EntryId, vault: &Vault) -> Observation {
    let observed = async {
        let (engine, file) = (Engine::open(folder)?, launch_file::read(folder, id));
        let started = file.as_ref().and_then(|it| it.container.clone());
        let name = started.as_ref().map_or(engine.owner.container_name(id), |it| it.id.clone());
        let is_running = engine.inspect(&name).await?.as_ref().is_some_and(engine::is_running);
        let (file, started) =
            file.zip(started).filter(|_| is_running).ok_or("not running".to_owned())?;
        check((folder, &started), &file.launch, &file.process, vault).await
    };
    match observed.await {
        Ok(_) => Observation::present(Vec::new(), Fields::new()),
        Err(Failure::Failed(why)) => Observation::unhealthy(why),
        Err(Failure::Unknown(why)) => Observation::unknown(why),
    }
}
