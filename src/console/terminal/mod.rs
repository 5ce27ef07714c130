//! Takes over the terminal, hands it to other programs, and restores it however the console exits.

mod job_control;
mod keyboard;

use std::{
    io::{self, Write, stdout},
    process::{Command, ExitStatus},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use crossterm::{
    cursor::{Hide, MoveTo, Show},
    event::{DisableBracketedPaste, EnableBracketedPaste},
    execute, queue,
    style::{Print, ResetColor, force_color_output},
    terminal::{
        self, BeginSynchronizedUpdate, Clear, ClearType, DisableLineWrap, EnableLineWrap,
        EndSynchronizedUpdate, EnterAlternateScreen, LeaveAlternateScreen,
    },
};
use parking_lot::Mutex;
use ratatui::{
    backend::{Backend, CrosstermBackend},
    buffer::Buffer,
    layout::Size,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc::Sender,
};
use tokio_util::sync::CancellationToken;

use self::keyboard::Keyboard;
use super::{message::Message, view::Frame};
use crate::{
    model::text::root_cause,
    ops::Error,
    os::{self, terminal::Modes},
};

/// Enables reporting of clicks and the wheel only. crossterm's own command also enables movement
/// events.
const MOUSE_ON: &str = "\x1b[?1000h\x1b[?1006h";
const MOUSE_OFF: &str = "\x1b[?1006l\x1b[?1000l";

/// How long input must be idle before the console starts reading it again.
const QUIET: Duration = Duration::from_millis(30);

static TAKEN: AtomicBool = AtomicBool::new(false);

#[derive(Clone)]
pub struct Screen(Arc<Mutex<ScreenState>>);

struct ScreenState {
    messages: Sender<Message>,
    /// `None` while another program has the terminal.
    keyboard: Option<Keyboard>,
    /// The frame on the terminal, if known.
    shown: Option<Frame>,
    mouse: bool,
    closed: bool,
}

impl ScreenState {
    fn set_modes(&mut self) -> io::Result<()> {
        terminal::enable_raw_mode()?;
        TAKEN.store(true, Ordering::SeqCst);
        self.shown = None;
        // With bracketed paste, a paste arrives as one event and is never mistaken for key presses.
        let mouse = Print(if self.mouse { MOUSE_ON } else { "" });
        execute!(stdout(), EnterAlternateScreen, EnableBracketedPaste, DisableLineWrap, mouse)
    }
}

impl Screen {
    /// Takes over the terminal. Cancels `stop` when the terminal hangs up.
    pub fn take(
        messages: Sender<Message>,
        mouse: bool,
        stop: &CancellationToken,
    ) -> io::Result<Self> {
        // The theme handles `NO_COLOR`.
        force_color_output(true);
        let hold = ScreenState {
            messages: messages.clone(),
            keyboard: None,
            shown: None,
            mouse,
            closed: false,
        };
        let (screen, stop) = (Self(Arc::new(Mutex::new(hold))), stop.clone());
        std::thread::Builder::new().name("hang-up".to_owned()).spawn(move || {
            os::terminal::await_hang_up();
            stop.cancel();
        })?;
        let (mut resizes, own) = (signal(SignalKind::window_change())?, screen.clone());
        os::fatal_signals::reset_terminal_first(&TAKEN, reset_escapes(), Modes::now()?);
        screen.enter(Duration::ZERO).inspect_err(|_| restore())?;
        job_control::follow(screen.clone(), messages.clone()).inspect_err(|_| restore())?;
        tokio::spawn(async move {
            while resizes.recv().await.is_some() {
                // A resize reflows the terminal's text, even if it ends at the original size, so
                // redraw everything.
                own.invalidate();
                let _ = messages.send(Message::Resized).await;
            }
        });
        Ok(screen)
    }

    /// Sets the terminal modes and starts reading input. Pending input is discarded, because a
    /// paste in it would be read as key presses.
    fn enter(&self, quiet: Duration) -> io::Result<()> {
        let mut hold = self.0.lock();
        if hold.closed {
            return Ok(());
        }
        hold.set_modes()?;
        os::terminal::discard_input(quiet);
        hold.keyboard = Some(Keyboard::start(hold.messages.clone())?);
        Ok(())
    }

    fn leave(&self) {
        let keyboard = self.0.lock().keyboard.take();
        keyboard.into_iter().for_each(Keyboard::stop);
        restore();
    }

    /// Runs a program on the terminal, and blocks until it exits.
    pub fn run_on_terminal(
        &self,
        command: &mut Command,
        greeting: &str,
        may_suspend: impl Fn() -> bool,
    ) -> io::Result<ExitStatus> {
        self.leave();
        let modes = Modes::now();
        let _ = execute!(stdout(), Print(greeting));
        let ended = os::terminal::run_in_foreground(command, may_suspend);
        modes.iter().for_each(Modes::put_back);
        self.enter(QUIET).and(ended)
    }

    /// Blocks until the process is continued.
    pub fn suspend(&self) -> io::Result<()> {
        self.leave();
        os::terminal::suspend_until_foreground(os::suspend::suspend);
        self.enter(QUIET)
    }

    pub fn close(&self) {
        let mut hold = self.0.lock();
        (hold.closed, hold.keyboard) = (true, None);
        restore();
    }

    pub fn size() -> Option<Size> {
        terminal::window_size()
            .ok()
            .filter(|it| it.columns > 0 && it.rows > 0)
            .map(|it| Size::new(it.columns, it.rows))
    }

    /// Forces the next frame to be drawn in full.
    pub fn invalidate(&self) {
        self.0.lock().shown = None;
    }

    pub fn set_mouse(&self, on: bool) {
        self.0.lock().mouse = on;
        let _ = execute!(stdout(), Print(if on { MOUSE_ON } else { MOUSE_OFF }));
    }

    /// Copies text to the clipboard with OSC 52, which also works over ssh.
    pub fn copy(text: &str) {
        let _ =
            execute!(stdout(), Print(format!("\x1b]52;c;{}\x07", BASE64_STANDARD.encode(text))));
    }

    /// Writes the cells that changed since the last frame. Writes nothing if none changed.
    pub fn show(&self, draw: impl FnOnce() -> Frame) -> io::Result<()> {
        let mut hold = self.0.lock();
        let frame = hold.keyboard.is_some().then(draw);
        let Some(frame) = frame.filter(|frame| hold.shown.as_ref() != Some(frame)) else {
            return Ok(());
        };
        let mut bytes = Vec::new();
        queue!(bytes, BeginSynchronizedUpdate, Hide)?;
        let before = match hold.shown.take() {
            Some(Frame { cells, .. }) if cells.area == frame.cells.area => cells,
            _ => queue!(bytes, ResetColor, Clear(ClearType::All))
                .map(|()| Buffer::empty(frame.cells.area))?,
        };
        CrosstermBackend::new(&mut bytes).draw(before.diff(&frame.cells).into_iter())?;
        if let Some(cursor) = frame.cursor {
            queue!(bytes, MoveTo(cursor.x, cursor.y), Show)?;
        }
        queue!(bytes, EndSynchronizedUpdate)?;
        hold.shown = Some(frame);
        let mut terminal = stdout().lock();
        terminal.write_all(&bytes).and_then(|()| terminal.flush())
    }
}

pub fn failed(error: &io::Error) -> Error {
    Error::Failed(format!("terminal error: {}", root_cause(error)))
}

fn reset_escapes() -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = queue!(
        bytes,
        EndSynchronizedUpdate,
        Print(MOUSE_OFF),
        DisableBracketedPaste,
        EnableLineWrap,
        ResetColor,
        LeaveAlternateScreen,
        Show
    );
    bytes
}

/// Restores the terminal. Does nothing unless the console, or a program that it started, has the
/// terminal.
pub fn restore() {
    os::terminal::hang_up_foreground();
    if TAKEN.swap(false, Ordering::SeqCst) {
        let _ = stdout().write_all(&reset_escapes()).and_then(|()| stdout().flush());
        let _ = terminal::disable_raw_mode();
    }
}
