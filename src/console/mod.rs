//! The terminal UI.
//!
//! Keys, store updates and replies arrive on one ordered channel. [`Console::update`] changes the
//! state and returns effects, and drawing changes nothing.
//!
//! | module | job |
//! | --- | --- |
//! | [`update`] | from a message to the handler that it is for |
//! | [`commands`] | the one table behind keys, footer, help, palette and the read-only gate |
//! | [`actions`] | what each command does to the state |
//! | [`view`] | from the state to a frame |
//! | [`effects`], [`terminal`] | all of the I/O |
//! | [`message`] | what those tell the console |
//! | [`state`] | all that the console knows, and the effects that it can call for |
//! | [`settings`], [`fuzzy`] | the operator's keys, commands and theme; matching what is typed |
//!
//! Imports point down this list, except to the table of commands: the settings hold it, and the
//! view shows it.

mod actions;
mod commands;
mod effects;
mod fuzzy;
mod message;
mod settings;
mod state;
mod terminal;
#[cfg(test)]
mod tests;
mod update;
mod view;

use std::{sync::Arc, time::Duration};

pub use settings::{Settings, ThemeName};
pub use terminal::restore as restore_terminal;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use self::{effects::Effects, message::Message, state::Console, terminal::Screen};
use crate::{
    engine::Limits,
    ops::{Result, Source},
    os::{self, clock},
    providers::Kinds,
};

/// Between frames while something moves on the screen, and while only ages do.
const ANIMATED: Duration = Duration::from_millis(80);
const STILL: Duration = Duration::from_secs(1);
/// Between frames at the least, unless the operator has done something.
const FRAME: Duration = Duration::from_millis(16);
/// Of quiet, after which the memory that a burst of work has needed is given back.
const RELEASE_AFTER: Duration = Duration::from_secs(4);
/// Whoever has more to tell than this waits, so a stalled terminal fills no memory.
const BACKLOG: usize = 64;

/// Set to make the console panic after its first frame, which shows that the terminal survives that.
const PANIC_ON_PURPOSE: &str = "TRUEUP_DEBUG_PANIC";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opening {
    Stack,
    /// Applies the manifest at once, and shows where the stack is.
    Demo,
}

pub async fn run(
    source: &Source,
    limits: Limits,
    settings: Settings,
    opening: Opening,
    stop: &CancellationToken,
) -> Result<()> {
    let failed = |error| terminal::failed(&error);
    // Each step in flight holds a few files open.
    os::myself::raise_file_limit();
    let (sender, mut messages) = mpsc::channel(BACKLOG);
    let screen = Screen::take(sender.clone(), settings.mouse, stop).map_err(failed)?;
    let mut effects = Effects::start(source, limits, screen.clone(), sender);
    let folder = &source.folder;
    let kinds = Arc::new(Kinds::new(folder));
    let mut console = Console::new(folder, kinds, settings, opening, clock::now());

    let (mut arrived, mut drawn) = (vec![Message::Opened], None::<Instant>);
    let mut release_at = None;
    let shown = loop {
        console.now = clock::now();
        console.size = Screen::size().unwrap_or(console.size);
        let is_urgent = arrived.iter().any(Message::is_input);
        if arrived.iter().any(Message::is_bulky) {
            release_at = Some(Instant::now() + RELEASE_AFTER);
        } else if release_at.take_if(|at| *at <= Instant::now()).is_some() {
            tokio::task::spawn_blocking(os::memory::release);
        }
        for message in arrived.drain(..).chain([Message::Tick]) {
            console.update(message).into_iter().for_each(|effect| effects.carry_out(effect));
        }
        if console.quitting {
            break Ok(());
        }
        let mut next = drawn.map_or_else(Instant::now, |drawn| drawn + FRAME);
        if console.away {
            next = Instant::now() + STILL;
        } else if is_urgent || next <= Instant::now() {
            if let Err(error) = screen.show(|| view::draw(&console)) {
                break Err(error);
            }
            assert!(std::env::var_os(PANIC_ON_PURPOSE).is_none(), "{PANIC_ON_PURPOSE} is set");
            let pause = if console.is_animated() { ANIMATED } else { STILL };
            next = *drawn.insert(Instant::now()) + pause;
        }
        let waited = timeout_at(next, messages.recv_many(&mut arrived, BACKLOG));
        if stop.run_until_cancelled(waited).await.is_none() {
            break Ok(());
        }
    };
    drop(messages);
    screen.close();
    effects.wind_down().await;
    // The process is about to end, and freeing a large stack piece by piece would only delay that.
    std::mem::forget(console);
    shown.or_else(|error| if os::terminal::is_gone(&error) { Ok(()) } else { Err(failed(error)) })
}
