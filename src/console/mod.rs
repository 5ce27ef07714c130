//! The terminal UI.
//!
//! Keys, store updates and replies arrive on one ordered channel. [`Console::update`] changes the
//! state and returns effects. Drawing changes nothing.
//!
//! | module | job |
//! | --- | --- |
//! | [`update`] | dispatches each message to its handler |
//! | [`effects`], [`terminal`] | all I/O |
//! | [`view`] | draws the panes, header, footer and dialogs as a frame |
//! | [`commands`] | the command table behind keys, footer, help and palette |
//! | [`actions`] | command handlers |
//! | [`panes`] | the layout, and each pane's lines |
//! | [`message`] | the messages that I/O sends to the console |
//! | [`state`] | the console's state, and the effects that it can request |
//! | [`settings`], [`fuzzy`] | the operator's keys, commands and theme; fuzzy matching |
//!
//! Modules import only those below them in this list.

mod actions;
mod commands;
mod effects;
mod fuzzy;
mod message;
mod panes;
mod settings;
mod state;
mod terminal;
#[cfg(test)]
mod tests;
mod update;
mod view;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use self::{effects::Effects, message::Message, state::Console, terminal::Screen};
pub use self::{
    settings::{Settings, ThemeName},
    state::Opening,
    terminal::restore as restore_terminal,
};
use crate::{
    engine::Limits,
    kinds::Kinds,
    ops::{Result, Source},
    os::{self, clock, current_process},
};

/// The frame interval while something is animated. `IDLE_FRAME_INTERVAL` applies when only ages change.
const ANIMATED_FRAME_INTERVAL: Duration = Duration::from_millis(80);
const IDLE_FRAME_INTERVAL: Duration = Duration::from_secs(1);
/// The minimum interval between frames. Input from the operator redraws immediately.
const FRAME: Duration = Duration::from_millis(16);
/// The message channel's capacity. Senders wait when it is full, so a stalled terminal cannot
/// exhaust memory.
const BACKLOG: usize = 64;

/// If set, the console panics after its first frame, to test that the terminal is restored.
const PANIC_ON_PURPOSE: &str = "TRUEUP_DEBUG_PANIC";

pub fn load_settings(theme: Option<ThemeName>) -> Result<Settings> {
    Settings::load(theme, commands::default_keymap())
}

pub async fn run(
    source: &Source,
    limits: Limits,
    settings: Settings,
    opening: Opening,
    stop: &CancellationToken,
) -> Result<()> {
    let failed = |error| terminal::failed(&error);
    // Each running step keeps a few files open.
    current_process::raise_file_limit();
    let (sender, mut messages) = mpsc::channel(BACKLOG);
    let screen = Screen::take(sender.clone(), settings.mouse, stop).map_err(failed)?;
    let mut effects = Effects::start(source, limits, screen.clone(), sender);
    let folder = &source.folder;
    let kinds = Arc::new(Kinds::new(folder));
    let mut console = Console::new(folder, kinds, settings, opening, clock::now());

    let (mut arrived, mut drawn) = (vec![Message::Opened], None::<Instant>);
    let shown = loop {
        console.now = clock::now();
        console.size = Screen::size().unwrap_or(console.size);
        let is_urgent = arrived.iter().any(Message::is_input);
        for message in arrived.drain(..).chain([Message::Tick]) {
            console.update(message).into_iter().for_each(|effect| effects.execute(effect));
        }
        if console.quitting {
            break Ok(());
        }
        let mut next = drawn.map_or_else(Instant::now, |drawn| drawn + FRAME);
        if console.away {
            next = Instant::now() + IDLE_FRAME_INTERVAL;
        } else if is_urgent || next <= Instant::now() {
            if let Err(error) = screen.show(|| view::draw(&console)) {
                break Err(error);
            }
            assert!(std::env::var_os(PANIC_ON_PURPOSE).is_none(), "{PANIC_ON_PURPOSE} is set");
            let pause =
                if console.is_animated() { ANIMATED_FRAME_INTERVAL } else { IDLE_FRAME_INTERVAL };
            next = *drawn.insert(Instant::now()) + pause;
        }
        let waited = timeout_at(next, messages.recv_many(&mut arrived, BACKLOG));
        if stop.run_until_cancelled(waited).await.is_none() {
            break Ok(());
        }
    };
    drop(messages);
    screen.close();
    effects.shut_down().await;
    // The process is about to exit, and freeing a large state piece by piece would only delay that.
    std::mem::forget(console);
    shown.or_else(|error| if os::terminal::is_gone(&error) { Ok(()) } else { Err(failed(error)) })
}
