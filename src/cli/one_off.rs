//! The `run` command with a command of the operator's. On this machine trueup execs it, so it
//! inherits the terminal and signals and sets the exit code.

use std::{
    ffi::OsString,
    io::{self, ErrorKind, IsTerminal, Read, Write},
    os::unix::{ffi::OsStrExt, process::CommandExt},
};

use crossterm::terminal;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::{exit::Exit, options::Options, output};
use crate::{
    model::{Address, Place, text::root_cause},
    ops::{
        self, Error, OneOff, Result, Stack,
        remote::{
            Relay,
            exec::{Bytes, CHUNK, Input, Output},
        },
    },
    os::signals,
    render::Severity,
};

pub async fn run(options: &Options, name: &str, argv: &[OsString]) -> Result<Exit> {
    let stack = options.stack().await?;
    let mut command = match ops::one_off(&stack, name, argv).await? {
        OneOff::Here(command) => command,
        OneOff::On(place, address) => {
            std::process::exit(run_on(&stack, (&place, &address), argv).await?)
        }
    };
    let error = command.exec();
    let program = command.get_program().to_string_lossy();
    output::stderr_line(
        Severity::Bad,
        &format!("error: cannot run {program}: {}", root_cause(&error)),
    );
    Ok(if error.kind() == ErrorKind::NotFound { Exit::NotFound } else { Exit::NotRunnable })
}

/// Runs the command on another machine, on a terminal if this process has one.
async fn run_on(
    stack: &Stack,
    (place, address): (&Place, &Address),
    argv: &[OsString],
) -> Result<i32> {
    let stop = signals::stop_requests(true).map_err(super::failed)?;
    let size =
        terminal::size().ok().filter(|_| io::stdin().is_terminal() && io::stdout().is_terminal());
    let (sink, inputs) = mpsc::channel(1);
    let argv = argv.iter().map(|word| Bytes(word.as_bytes().to_vec())).collect();
    let terminal = size.map(|size| (std::env::var("TERM").unwrap_or_default(), size));
    let _ = sink.send(Input::Start { argv, terminal }).await;
    if size.is_some() {
        terminal::enable_raw_mode().map_err(super::failed)?;
        tokio::spawn(send_sizes(sink.clone()));
    }
    std::thread::spawn(move || send_input(&sink));
    let print = |output| {
        let written = match output {
            Output::Stdout(bytes) => {
                io::stdout().write_all(&bytes.0).and_then(|()| io::stdout().flush())
            }
            Output::Stderr(bytes) => io::stderr().write_all(&bytes.0),
            Output::Ready(_) | Output::Exit(_) => Ok(()),
        };
        written.map_err(|error| format!("cannot write the output: {}", root_cause(&error)))
    };
    let relay = Relay::new(stack);
    let code = stop.run_until_cancelled(relay.exec((place, address), inputs, print)).await;
    let _ = terminal::disable_raw_mode();
    relay.close().await;
    let code =
        code.transpose().map_err(|why| Error::Failed(format!("{address} on {place}: {why}")))?;
    Ok(code.map_or(signals::INTERRUPTED, i32::from))
}

fn send_input(sink: &mpsc::Sender<Input>) {
    let mut buffer = vec![0; CHUNK];
    while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
        if sink.blocking_send(Input::Data(Bytes(buffer[..length].to_vec()))).is_err() {
            return;
        }
    }
    let _ = sink.blocking_send(Input::End);
}

async fn send_sizes(sink: mpsc::Sender<Input>) -> Option<()> {
    let mut changes = signal(SignalKind::window_change()).ok()?;
    loop {
        changes.recv().await?;
        sink.send(Input::Resize(terminal::size().ok()?)).await.ok()?;
    }
}
