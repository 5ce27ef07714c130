//! The thread that turns the terminal's input into messages.

use std::{
    io::{self, PipeWriter},
    thread::{self, JoinHandle},
    time::Duration,
};

use crossterm::event::{self, Event, KeyEventKind};
use tokio::sync::mpsc::Sender;

use crate::{console::message::Message, os::terminal};

/// The poll timeout. With a zero timeout, crossterm does not check for input at all.
const POLL_TIMEOUT: Duration = Duration::from_millis(2);

pub struct Keyboard {
    /// Closing this pipe stops the thread.
    alive: PipeWriter,
    thread: JoinHandle<()>,
}

impl Keyboard {
    pub fn start(messages: Sender<Message>) -> io::Result<Self> {
        let (until, alive) = io::pipe()?;
        // Wait outside crossterm, so that the thread can be stopped and notices when the terminal
        // closes.
        let listen = move || while terminal::await_input(&until) && relay(&messages).is_some() {};
        Ok(Self { alive, thread: thread::Builder::new().name("input".to_owned()).spawn(listen)? })
    }

    /// Stops the thread. No more input is read after this returns.
    pub fn stop(self) {
        drop(self.alive);
        let _ = self.thread.join();
    }
}

fn relay(messages: &Sender<Message>) -> Option<()> {
    while event::poll(POLL_TIMEOUT).ok()? {
        let message = match event::read().ok()? {
            Event::Key(key) if key.kind != KeyEventKind::Release => Message::Key(key),
            Event::Paste(text) => Message::Paste(text),
            Event::Mouse(event) => Message::Mouse(event),
            _ => continue,
        };
        messages.blocking_send(message).ok()?;
    }
    Some(())
}
