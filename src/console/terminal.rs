//! Taking over the terminal, and giving it back however the console ends.

use std::{
    io::{self, BufWriter, Stdout},
    mem::ManuallyDrop,
    sync::atomic::{AtomicBool, Ordering},
};

use crossterm::{
    cursor::Show,
    event::{self, DisableBracketedPaste, EnableBracketedPaste, Event, KeyEventKind},
    execute,
    style::ResetColor,
    terminal::{EnterAlternateScreen, LeaveAlternateScreen, disable_raw_mode, enable_raw_mode},
};
use ratatui::{Terminal, backend::CrosstermBackend, layout::Size};
use tokio::sync::mpsc::UnboundedSender;

use super::{state::Console, update::Message, view};

static TAKEN: AtomicBool = AtomicBool::new(false);

/// ratatui's own drop prints, and so panics, where the terminal has gone away.
pub struct Screen(ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>);

impl Screen {
    /// Also starts the thread that turns the terminal's input into messages.
    pub fn enter(messages: UnboundedSender<Message>) -> io::Result<Self> {
        let output = BufWriter::with_capacity(1 << 16, io::stdout());
        let screen = Self(ManuallyDrop::new(Terminal::new(CrosstermBackend::new(output))?));
        TAKEN.store(true, Ordering::SeqCst);
        enable_raw_mode()?;
        // A paste then arrives whole, and is never taken for keys.
        execute!(io::stdout(), EnterAlternateScreen, EnableBracketedPaste)?;
        std::thread::Builder::new().name("input".to_owned()).spawn(move || {
            loop {
                let message = match event::read() {
                    Ok(Event::Key(key)) if key.kind != KeyEventKind::Release => Message::Key(key),
                    Ok(_) => Message::Tick,
                    Err(_) => return messages.send(Message::TerminalGone),
                };
                messages.send(message)?;
            }
        })?;
        Ok(screen)
    }

    pub fn size(&self) -> io::Result<Size> {
        self.0.size()
    }

    pub fn draw(&mut self, console: &Console) -> io::Result<()> {
        self.0.draw(|frame| view::draw(frame, console)).map(drop)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

/// Does nothing unless the console has the terminal.
pub fn restore() {
    if TAKEN.swap(false, Ordering::SeqCst) {
        let _ =
            execute!(io::stdout(), DisableBracketedPaste, ResetColor, LeaveAlternateScreen, Show);
        let _ = disable_raw_mode();
    }
}
