//! Keys: conversion from terminal events, parsing from the settings file, and display.

use std::{fmt, str::FromStr};

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use serde::Deserialize;

use crate::model::text;

const NAMED: [(&str, KeyCode); 16] = [
    ("Space", KeyCode::Char(' ')),
    ("Enter", KeyCode::Enter),
    ("Esc", KeyCode::Esc),
    ("Tab", KeyCode::Tab),
    ("Shift-Tab", KeyCode::BackTab),
    ("Backspace", KeyCode::Backspace),
    ("Delete", KeyCode::Delete),
    ("Insert", KeyCode::Insert),
    ("Up", KeyCode::Up),
    ("Down", KeyCode::Down),
    ("Left", KeyCode::Left),
    ("Right", KeyCode::Right),
    ("Home", KeyCode::Home),
    ("End", KeyCode::End),
    ("PgUp", KeyCode::PageUp),
    ("PgDn", KeyCode::PageDown),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Key {
    pub code: KeyCode,
    /// The Control and Alt modifiers. Shift is part of `code`.
    pub held: KeyModifiers,
}

impl Key {
    /// Ctrl-C. It always cancels or quits, so it cannot be bound.
    pub const INTERRUPT: Self = Self { code: KeyCode::Char('c'), held: KeyModifiers::CONTROL };

    pub fn letter(self) -> Option<char> {
        self.code.as_char().filter(|_| self.held.is_empty())
    }
}

impl From<KeyEvent> for Key {
    fn from(event: KeyEvent) -> Self {
        Self {
            code: event.code,
            held: event.modifiers & (KeyModifiers::CONTROL | KeyModifiers::ALT),
        }
    }
}

impl FromStr for Key {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let prefixed = written.split_once(['-', '+']).filter(|(_, rest)| !rest.is_empty());
        let (held, name) = match prefixed {
            Some((held, rest)) if held.eq_ignore_ascii_case("ctrl") => {
                (KeyModifiers::CONTROL, rest)
            }
            Some((held, rest)) if held.eq_ignore_ascii_case("alt") => (KeyModifiers::ALT, rest),
            _ => (KeyModifiers::NONE, written),
        };
        let lower = name.to_lowercase().replace("pageup", "pgup").replace("pagedown", "pgdn");
        let named = NAMED.iter().find(|(known, _)| known.eq_ignore_ascii_case(&lower));
        let function = lower.strip_prefix('f').and_then(|number| number.parse().ok());
        let code = match (name.parse::<char>(), named, function) {
            (Ok(letter), ..) if held == KeyModifiers::CONTROL => {
                KeyCode::Char(letter.to_ascii_lowercase())
            }
            (Ok(letter), ..) if !text::is_terminal_control(letter) => KeyCode::Char(letter),
            (_, Some((_, code)), _) => *code,
            (_, _, Some(number @ 1..=12)) => KeyCode::F(number),
            _ => {
                return Err(format!(
                    "`{written}` is not a key; examples: x, X, ctrl-x, alt-x, f5, enter"
                ));
            }
        };
        match (Self { code, held }) {
            Self::INTERRUPT => {
                Err("Ctrl-C always cancels or quits, and cannot be bound".to_owned())
            }
            Self { code: KeyCode::Char('i' | 'm' | '['), held: KeyModifiers::CONTROL } => Err(
                format!("a terminal sends `{written}` as Tab, Enter or Esc; choose another key"),
            ),
            key => Ok(key),
        }
    }
}

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        written.parse()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let control = self.held.contains(KeyModifiers::CONTROL);
        f.write_str(if control { "Ctrl-" } else { "" })?;
        f.write_str(if self.held.contains(KeyModifiers::ALT) { "Alt-" } else { "" })?;
        match (NAMED.iter().find(|(_, code)| *code == self.code), self.code) {
            (Some((name, _)), _) => f.write_str(name),
            (_, KeyCode::Char(letter)) if control => letter.to_ascii_uppercase().fmt(f),
            (_, code) => code.fmt(f),
        }
    }
}
