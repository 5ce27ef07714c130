//! The thread that turns the terminal's input into messages.

use std::{
    io::{self, PipeWriter},
    thread::{self, JoinHandle},
    time::Duration,
};

use crossterm::event::{self, Event, KeyEventKind};
use tokio::sync::mpsc::Sender;

use crate::{console::message::Message, os::terminal};

/// crossterm does not look at all when it is given no time.
const GLANCE: Duration = Duration::from_millis(2);

pub struct Keyboard {
    /// The thread ends when this is closed.
    alive: PipeWriter,
    thread: JoinHandle<()>,
}

impl Keyboard {
    pub fn start(messages: Sender<Message>) -> io::Result<Self> {
        let (until, alive) = io::pipe()?;
        // It waits outside of crossterm, where it can be stopped and sees the terminal go.
        let listen = move || while terminal::await_input(&until) && relay(&messages).is_some() {};
        Ok(Self { alive, thread: thread::Builder::new().name("input".to_owned()).spawn(listen)? })
    }

    /// Nothing more is read once this returns.
    pub fn stop(self) {
        drop(self.alive);
        let _ = self.thread.join();
    }
}

fn relay(messages: &Sender<Message>) -> Option<()> {
    while event::poll(GLANCE).ok()? {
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
