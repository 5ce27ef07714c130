//! Connects this process's input, output and terminal to a command in a container.

use std::{
    io::{self, IsTerminal, Read, Write},
    pin::Pin,
};

use bollard::{container::LogOutput, errors::Error};
use crossterm::terminal;
use futures_util::{Stream, StreamExt};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

pub type Input = Pin<Box<dyn AsyncWrite + Send>>;
pub type Output = Pin<Box<dyn Stream<Item = Result<LogOutput, Error>> + Send>>;

pub fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// Restores the terminal when it is dropped.
struct RawMode;

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = terminal::disable_raw_mode();
    }
}

async fn send_input(mut input: Input) {
    let (sender, mut chunks) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            if sender.blocking_send(buffer[..length].to_vec()).is_err() {
                return;
            }
        }
    });
    while let Some(chunk) = chunks.recv().await {
        if input.write_all(&chunk).await.and(input.flush().await).is_err() {
            return;
        }
    }
    let _ = input.shutdown().await;
}

/// Relays until the output ends. On a terminal, `resize` gets its columns and rows. An error means
/// that output was lost.
pub async fn relay<F: Future>(
    (input, mut output): (Option<Input>, Output),
    resize: Option<impl Fn(i32, i32) -> F>,
) -> io::Result<()> {
    let _raw =
        resize.as_ref().map(|_| terminal::enable_raw_mode().map(|()| RawMode)).transpose()?;
    let resizing = async {
        let (resize, mut changes) = (resize?, signal(SignalKind::window_change()).ok()?);
        loop {
            let (columns, rows) = terminal::size().ok()?;
            resize(columns.into(), rows.into()).await;
            changes.recv().await?;
        }
    };
    let sending = async {
        if let Some(input) = input {
            send_input(input).await;
        }
    };
    let others = async {
        let ((), _): (_, Option<()>) = tokio::join!(sending, resizing);
        std::future::pending().await
    };
    let printing = async {
        while let Some(chunk) = output.next().await {
            match chunk.map_err(io::Error::other)? {
                LogOutput::StdErr { message } => io::stderr().write_all(&message)?,
                other => {
                    io::stdout().write_all(other.as_ref()).and_then(|()| io::stdout().flush())?;
                }
            }
        }
        Ok(())
    };
    tokio::select! {
        printed = printing => printed,
        never = others => never,
    }
}
