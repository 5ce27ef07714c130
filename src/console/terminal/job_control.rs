//! Handles job control signals that stop or continue the console.

use std::{io, sync::atomic::Ordering};

use rustix::process::Signal;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc::Sender,
};

use super::{QUIET, Screen, TAKEN};
use crate::{
    console::message::Message,
    os::{self, suspend, terminal},
};

pub fn follow(screen: Screen, messages: Sender<Message>) -> io::Result<()> {
    let listen = |it: Signal| signal(SignalKind::from_raw(it.as_raw()));
    let (mut tstp, mut ttin) = (listen(Signal::TSTP)?, listen(Signal::TTIN)?);
    let (mut ttou, mut cont) = (listen(Signal::TTOU)?, listen(Signal::CONT)?);
    tokio::spawn(async move {
        let mut stopped_in_background = false;
        loop {
            let is_stop = tokio::select! {
                biased;
                _ = cont.recv() => false,
                _ = tstp.recv() => true,
                _ = ttin.recv() => true,
                _ = ttou.recv() => true,
            };
            if is_stop {
                stopped_in_background = terminal::is_in_background();
            }
            let own = screen.clone();
            let _ = os::blocking(move || if is_stop { own.stop() } else { own.resume() }).await;
            // Each use of the terminal from the background raised another SIGTTIN or SIGTTOU. After
            // a stop in the foreground, a pending one is a new request.
            if stopped_in_background {
                for stops in [&mut ttin, &mut ttou] {
                    futures_util::FutureExt::now_or_never(stops.recv());
                }
            }
            let _ = messages.send(Message::Resized).await;
        }
    });
    Ok(())
}

impl Screen {
    /// Restores the terminal, unless another program has it, and blocks until the process is
    /// continued.
    fn stop(&self) -> io::Result<()> {
        if !TAKEN.load(Ordering::SeqCst) || terminal::is_in_background() {
            suspend::stop_alone();
            return Ok(());
        }
        self.leave();
        terminal::suspend_until_foreground(suspend::stop_alone);
        self.enter(QUIET)
    }

    /// Sets the terminal modes again. SIGSTOP cannot be caught, and the shell may have reset the
    /// terminal after it.
    fn resume(&self) -> io::Result<()> {
        let mut hold = self.0.lock();
        if hold.keyboard.is_none() || terminal::is_in_background() {
            return Ok(());
        }
        crossterm::terminal::disable_raw_mode()?;
        hold.set_modes()
    }
}
