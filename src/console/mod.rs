//! The terminal UI.
//!
//! Keys, store updates and replies arrive on one ordered channel. [`Console::update`] changes the
//! state and returns effects, [`effects`] does all the I/O, and drawing changes nothing.

mod actions;
mod commands;
mod effects;
mod state;
mod terminal;
#[cfg(test)]
mod tests;
mod update;
mod view;

use std::time::Duration;

pub use terminal::restore as restore_terminal;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;

use self::{effects::Effects, state::Console, update::Message};
use crate::{
    engine::Limits,
    model::text::root_cause,
    ops::{Error, Result, Stack},
    os::clock,
    store::{State, keys},
};

/// Between frames while something moves on the screen, and while only ages do.
const ANIMATED: Duration = Duration::from_millis(80);
const STILL: Duration = Duration::from_secs(1);

/// Set to make the console panic after its first frame, which shows that the terminal survives that.
const PANIC_ON_PURPOSE: &str = "TRUEUP_DEBUG_PANIC";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opening {
    Stack,
    /// Applies the manifest at once, and shows where the stack is.
    Demo,
}

pub async fn run(
    stack: Stack,
    limits: Limits,
    opening: Opening,
    stop: &CancellationToken,
) -> Result<()> {
    let failed = |error| Error::Failed(format!("the terminal: {}", root_cause(&error)));
    let state = State::load(&*stack.store, &keys::everything()).await?;
    let (sender, mut messages) = mpsc::unbounded_channel();
    let mut effects = Effects::new(stack.clone(), limits, sender.clone(), state.revision);
    let mut console =
        Console::new(&stack.folder, stack.kinds.clone(), state, opening, clock::now());
    let mut screen = terminal::Screen::enter(sender).map_err(failed)?;

    let mut arrived = vec![Message::Opened];
    let shown = loop {
        console.now = clock::now();
        match screen.size() {
            Ok(size) => console.size = size,
            Err(error) => break Err(error),
        }
        for message in arrived.drain(..) {
            console.update(message).into_iter().for_each(|effect| effects.carry_out(effect));
        }
        if console.quitting {
            break Ok(());
        }
        if let Err(error) = screen.draw(&console) {
            break Err(error);
        }
        assert!(std::env::var_os(PANIC_ON_PURPOSE).is_none(), "{PANIC_ON_PURPOSE} is set");
        let pause = if console.is_animated() { ANIMATED } else { STILL };
        match stop.run_until_cancelled(timeout(pause, messages.recv_many(&mut arrived, 4096))).await
        {
            Some(_) => arrived.push(Message::Tick),
            None => break Ok(()),
        }
    };
    drop(screen);
    effects.wind_down().await;
    shown.map_err(failed)
}
