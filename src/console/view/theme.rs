//! Colours and signs. Colours are the terminal's own, so they suit light and dark alike, and no
//! state is told by colour alone.

use ratatui::style::{Color, Modifier, Style};

use crate::{
    model::{ProcessState, Timestamp},
    ops::Tone,
};

const ACCENT: Color = Color::Cyan;
/// A middle grey, which can be read on black and on white.
const GREY: Color = Color::Indexed(244);

pub fn tone(tone: Tone) -> Style {
    Style::new().fg(match tone {
        Tone::Plain => Color::Reset,
        Tone::Faint => GREY,
        Tone::Good => Color::Green,
        Tone::Busy => ACCENT,
        Tone::Warning => Color::Yellow,
        Tone::Bad => Color::LightRed,
    })
}

pub fn strong(of: Tone) -> Style {
    tone(of).add_modifier(Modifier::BOLD)
}

pub fn key() -> Style {
    strong(Tone::Busy)
}

pub fn staged() -> Style {
    Style::new().fg(Color::LightMagenta).add_modifier(Modifier::BOLD)
}

pub fn brand() -> Style {
    key().add_modifier(Modifier::REVERSED)
}

pub fn selected(focused: bool) -> Style {
    if focused { brand() } else { key() }
}

pub fn title(focused: bool) -> Style {
    if focused { key() } else { strong(Tone::Plain) }
}

pub fn border(focused: bool) -> Style {
    Style::new().fg(if focused { ACCENT } else { Color::DarkGray })
}

pub fn spinner(now: Timestamp) -> char {
    const FRAMES: [char; 4] = ['◐', '◓', '◑', '◒'];
    FRAMES[usize::from((now.0 / 160).to_le_bytes()[0]) % FRAMES.len()]
}

pub fn process_sign(state: ProcessState) -> char {
    match state {
        ProcessState::Healthy => '●',
        ProcessState::Starting => '◐',
        ProcessState::Draining | ProcessState::Stopping => '◌',
        ProcessState::Unhealthy | ProcessState::Crashed => '✗',
        ProcessState::Stopped => '○',
    }
}
