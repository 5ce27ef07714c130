//! Runs one command in a container, through a process that stands for it: that process has the
//! command's output and exit code, and stops it when it is stopped itself. So tasks, `pre_start`
//! and `run` treat a container like any other command.

use std::{env, time::Duration};

use bollard::{
    container::AttachContainerResults,
    exec::{StartExecOptions, StartExecResults},
    models::{ExecConfig, HostConfigLogConfig},
    query_parameters::{AttachContainerOptions, ResizeContainerTTYOptions, ResizeExecOptions},
};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    attach, cleanup,
    config::{Config, Role},
    engine::{self, Engine, RETRY_PAUSE},
    image, owner,
};
use crate::{
    model::{Address, EntryId, text::root_cause},
    os::{self, Folder, launch::Program, limits, run_command::KILL_DELAY},
    runtime::{container_spec::Container, failure::Failure, process::launch_file},
};

/// The start of the names of the variables that carry the order. It has secret values, and any user
/// can read a process's arguments.
const ORDER: &str = "TRUEUP_CONTAINER_";
/// Linux limits the size of each variable.
const ORDER_PART: usize = 16 << 10;
/// The exit code, as with `docker run`, if the command did not start.
const NOT_STARTED: i32 = 125;
/// The exit codes of a command that was killed or stopped, so that how far it got is not known.
const KILLED: i32 = 137;
const STOPPED: i32 = 143;
const POLL: Duration = Duration::from_millis(20);
/// Runs bash if the image has it.
const SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// The arguments go to the image's entrypoint, as an instance's do.
    Task,
    /// It replaces the entrypoint, and has the instance's own volumes.
    PreStart,
    /// It replaces the entrypoint, and reads this process's input.
    Operator,
}

#[derive(Serialize, Deserialize)]
enum Order {
    Run {
        address: Address,
        program: Box<Program>,
        container: Box<Container>,
        kind: Kind,
    },
    /// A shell in the running container with this id.
    Shell(String),
}

impl Order {
    fn program(&self) -> Program {
        let text: Vec<_> = serde_json::to_string(self).unwrap_or_default().chars().collect();
        let parts = text.chunks(ORDER_PART).enumerate();
        let mut program = Program::trueup(&["container", "-C", "."]);
        program.env =
            parts.map(|(at, part)| (format!("{ORDER}{at}"), part.iter().collect())).collect();
        program.env.extend(env::var("DOCKER_CONFIG").map(|it| ("DOCKER_CONFIG".to_owned(), it)));
        program
    }
}

/// Returns the program that runs `program` in a new container. Both have secret values.
pub fn program(address: &Address, program: Program, container: Container, kind: Kind) -> Program {
    Order::Run {
        address: address.clone(),
        program: program.into(),
        container: container.into(),
        kind,
    }
    .program()
}

/// Returns the program that opens a shell in an instance's container.
pub fn shell(folder: &Folder, instance: &EntryId) -> Result<Program, String> {
    let started = launch_file::read(folder, instance).and_then(|file| file.container);
    let started = started.ok_or(format!("{} has no container yet", instance.address))?;
    Ok(Order::Shell(started.id).program())
}

/// The code of the process that stands for the command. Returns its exit code.
pub async fn main(folder: &Folder, stop: &CancellationToken) -> i32 {
    let run = async {
        let text: String =
            (0..u16::MAX).map_while(|at| env::var(format!("{ORDER}{at}")).ok()).collect();
        let (order, engine) =
            (serde_json::from_str(&text).map_err(|it| it.to_string())?, Engine::open(folder)?);
        match order {
            Order::Run { address, program, container, kind } => {
                run(&engine, (&address, kind), (*program, *container), stop).await
            }
            Order::Shell(id) => {
                stop.run_until_cancelled(shell_in(&engine, &id)).await.unwrap_or(Ok(STOPPED))
            }
        }
    };
    run.await.unwrap_or_else(|why| {
        say(&format!("error: {why}"));
        NOT_STARTED
    })
}

fn say(line: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{}", crate::model::text::printable(line));
}

async fn run(
    engine: &Engine,
    (address, kind): (&Address, Kind),
    (mut program, mut container): (Program, Container),
    stop: &CancellationToken,
) -> Result<i32, Failure> {
    // This process is on record before it runs, and so is the name.
    let runner = os::process::identify(std::process::id()).map_err(|it| root_cause(&it))?;
    let name =
        engine.owner.name(&format!("{}-run-{}-{}", address.name(), runner.pid, runner.started));
    let is_terminal = kind == Kind::Operator && attach::has_terminal();
    if kind != Kind::Task {
        container.entrypoint = Some(std::mem::take(&mut program.argv));
    }
    program
        .env
        .extend(env::var("TERM").ok().filter(|_| is_terminal).map(|it| ("TERM".to_owned(), it)));
    let config = Config {
        name: &name,
        address,
        program: &program,
        container: &container,
        role: Role::OneOff,
    };
    let prepare = async {
        // An earlier run whose runner was killed must not overlap with this one.
        cleanup::sweep(engine).await?;
        if let Some(image) = &container.resolved_image {
            image::ensure(engine, image, &|_| ()).await?;
        }
        config.prepare(engine).await
    };
    let Some(prepared) = stop.run_until_cancelled(prepare).await else { return Ok(STOPPED) };
    let mut body = prepared?.0;
    let runner = serde_json::to_string(&runner).unwrap_or_default();
    body.labels.get_or_insert_default().insert(owner::RUNNER.to_owned(), runner);
    let reads = Some(kind == Kind::Operator);
    (body.tty, body.open_stdin, body.stdin_once, body.attach_stdin) =
        (Some(is_terminal), reads, reads, reads);
    // The output is masked before it reaches a disk.
    body.host_config.get_or_insert_default().log_config =
        Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None });
    let id = config.create(engine, body).await?;
    let stopping = async {
        stop.cancelled().await;
        let _ = engine.signal(&id, "TERM").await;
        // Whoever stops this process kills it soon after.
        sleep(KILL_DELAY / 2).await;
    };
    let code = tokio::select! {
        code = follow(engine, &id, kind == Kind::Operator, is_terminal) => code,
        () = stopping => Ok(STOPPED),
    };
    if let Err(why) = engine.remove(&id).await {
        say(&format!(
            "warning: its container is left for the next run or the agent to remove: {why}"
        ));
    }
    code
}

/// Starts the container, and returns its exit code.
async fn follow(engine: &Engine, id: &str, reads: bool, is_terminal: bool) -> Result<i32, Failure> {
    let options = AttachContainerOptions {
        stream: true,
        stdin: reads,
        stdout: true,
        stderr: true,
        ..Default::default()
    };
    let AttachContainerResults { input, output } =
        engine.read(engine.docker().attach_container(id, Some(options))).await?;
    match engine.start(id).await {
        Ok(()) => {}
        Err(failed @ Failure::Failed(_)) => return Err(failed),
        Err(Failure::Unknown(why)) => {
            say(&format!("error: {why}; the command may have started"));
            return Ok(KILLED);
        }
    }
    let resize =
        |w, h| engine.docker().resize_container_tty(id, ResizeContainerTTYOptions { h, w });
    let mut lost =
        attach::relay((reads.then_some(input), output), is_terminal.then_some(resize)).await.err();
    // As a process would on SIGPIPE.
    if lost.as_ref().is_some_and(|it| it.kind() == std::io::ErrorKind::BrokenPipe) {
        return Ok(141);
    }
    let mut has_warned = false;
    let found = loop {
        match engine.inspect(id).await {
            Ok(Some(found)) if engine::is_running(&found) => sleep(POLL).await,
            Ok(found) => break found.unwrap_or_default(),
            Err(why) => {
                if !std::mem::replace(&mut has_warned, true) {
                    say(&format!("warning: {why}; waiting for it"));
                }
                lost.get_or_insert(std::io::Error::other("the engine went away"));
                sleep(RETRY_PAUSE).await;
            }
        }
    };
    let state = found.state.unwrap_or_default();
    let code = state.exit_code.and_then(|it| it.try_into().ok()).unwrap_or(KILLED);
    if state.oom_killed == Some(true) && code != 0 {
        let memory = found.host_config.and_then(|it| it.memory?.try_into().ok());
        say(&format!("error: ran {}", limits::out_of_memory(memory.unwrap_or(0))));
    }
    match lost {
        // An operator's dump must not look complete.
        Some(error) if reads && code == 0 => {
            Err(format!("output was lost: {}", root_cause(&error)).into())
        }
        // An engine that shuts down stops the command, which may exit with 0 on that signal.
        Some(_) if has_warned => Ok(KILLED),
        _ => Ok(code),
    }
}

async fn shell_in(engine: &Engine, container: &str) -> Result<i32, Failure> {
    let (yes, tty) = (Some(true), attach::has_terminal());
    let config = ExecConfig {
        cmd: Some(["/bin/sh", "-c", SHELL].map(str::to_owned).into()),
        env: Some(env::var("TERM").iter().map(|it| format!("TERM={it}")).collect()),
        attach_stdin: yes,
        attach_stdout: yes,
        attach_stderr: yes,
        tty: Some(tty),
        ..Default::default()
    };
    let id = engine.read(engine.docker().create_exec(container, config)).await?.id;
    let options = Some(StartExecOptions { tty, ..Default::default() });
    let started = engine.read(engine.docker().start_exec(&id, options)).await?;
    if let StartExecResults::Attached { input, output } = started {
        let resize = |w, h| engine.docker().resize_exec(&id, ResizeExecOptions { h, w });
        attach::relay((Some(input), output), tty.then_some(resize))
            .await
            .map_err(|it| root_cause(&it))?;
    }
    let ended =
        timeout(KILL_DELAY, engine.docker().inspect_exec(&id)).await.ok().and_then(Result::ok);
    Ok(ended.and_then(|it| it.exit_code?.try_into().ok()).unwrap_or(0))
}
