//! Colour themes. Views give each piece of text a role, and the theme maps roles to styles. No
//! state is shown by colour alone, so colours can be turned off.

use std::env;

use ratatui::style::{Color, Modifier, Style};
use serde::Deserialize;

use crate::render::Severity;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ThemeName {
    /// Mid-range colours on the terminal's own background, dark or light
    Neutral,
    Dark,
    Light,
    /// The terminal's own 16 colours
    Terminal,
    /// No colour at all
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Severity(Severity),
    Strong(Severity),
    /// A key to press, or the title of the focused pane or dialog.
    Key,
    /// A change that the operator has staged but not committed.
    Staged,
    /// Reverse video, for a badge or a button.
    Badge(Severity),
    /// The part of a text that matches a search, or differs from another value.
    Hit,
    Border {
        focused: bool,
    },
    /// Distinguishes instances in a merged log.
    Series(u32),
    /// A style from a log's own escape sequences.
    Own(Style),
}

impl From<Severity> for Role {
    fn from(severity: Severity) -> Self {
        Self::Severity(severity)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Theme {
    pub name: ThemeName,
    text: Color,
    background: Color,
    faint: Color,
    good: Color,
    accent: Color,
    warning: Color,
    bad: Color,
    staged: Color,
    border: Color,
    /// The background of the selected row.
    selection: Color,
}

impl ThemeName {
    /// Returns the default theme for this terminal type.
    pub fn for_terminal() -> Self {
        let term = env::var("TERM").unwrap_or_default();
        let is_basic = ["linux", "vt", "ansi"].iter().any(|basic| term.starts_with(basic));
        if is_basic { Self::Terminal } else { Self::Neutral }
    }
}

impl From<ThemeName> for Theme {
    fn from(name: ThemeName) -> Self {
        use Color::{Blue, Cyan, DarkGray, Green, Indexed, Magenta, Red, Reset, Yellow};
        let [text, background, faint, good, accent, warning, bad, staged, border, selection] =
            match name {
                ThemeName::Dark => [253, 234, 245, 114, 75, 221, 203, 177, 239, 237].map(Indexed),
                ThemeName::Light => [235, 231, 242, 28, 25, 130, 160, 91, 250, 189].map(Indexed),
                ThemeName::Neutral => {
                    let mut colours = [0, 0, 244, 35, 32, 172, 167, 134, 243, 24].map(Indexed);
                    colours[..2].fill(Reset);
                    colours
                }
                ThemeName::Terminal => {
                    [Reset, Reset, DarkGray, Green, Cyan, Yellow, Red, Magenta, DarkGray, Blue]
                }
                ThemeName::None => [Reset; 10],
            };
        Self {
            name,
            text,
            background,
            faint,
            good,
            accent,
            warning,
            bad,
            staged,
            border,
            selection,
        }
    }
}

impl Theme {
    /// Returns the colours that the settings can override, by name.
    pub fn colours(&mut self) -> [(&'static str, &mut Color); 10] {
        [
            ("text", &mut self.text),
            ("background", &mut self.background),
            ("faint", &mut self.faint),
            ("good", &mut self.good),
            ("accent", &mut self.accent),
            ("warning", &mut self.warning),
            ("bad", &mut self.bad),
            ("staged", &mut self.staged),
            ("border", &mut self.border),
            ("selection", &mut self.selection),
        ]
    }

    pub fn base_style(&self) -> Style {
        Style::new().fg(self.text).bg(self.background)
    }

    fn colour(&self, severity: Severity) -> Color {
        match severity {
            Severity::Plain => self.text,
            Severity::Faint => self.faint,
            Severity::Good => self.good,
            Severity::Busy => self.accent,
            Severity::Warning => self.warning,
            Severity::Bad => self.bad,
        }
    }

    pub fn style(&self, role: Role) -> Style {
        let on = |colour| self.base_style().fg(colour);
        match role {
            Role::Severity(severity) => on(self.colour(severity)),
            Role::Strong(severity) => on(self.colour(severity)).bold(),
            Role::Key => on(self.accent).bold(),
            Role::Staged => on(self.staged).bold(),
            Role::Badge(severity) => on(self.colour(severity)).bold().reversed(),
            Role::Hit => on(self.warning).bold().underlined(),
            Role::Border { focused } => on(if focused { self.accent } else { self.border }),
            Role::Series(number) => {
                on([self.accent, self.staged, self.good, self.warning][number as usize % 4])
            }
            Role::Own(own) => {
                let kept = |colour: Option<Color>| {
                    colour.filter(|&it| it != Color::Reset && self.name != ThemeName::None)
                };
                let legible = |it| if kept(own.bg).is_some() { it } else { self.legible(it) };
                let harmless =
                    Modifier::BOLD | Modifier::DIM | Modifier::ITALIC | Modifier::UNDERLINED;
                on(kept(own.fg).map_or(self.text, legible))
                    .bg(kept(own.bg).unwrap_or(self.background))
                    .add_modifier(own.add_modifier & harmless)
            }
        }
    }

    /// Maps a log's ANSI colour to a theme colour if the theme sets its own background. The
    /// terminal's palette is only legible on the terminal's background.
    fn legible(&self, colour: Color) -> Color {
        match colour {
            _ if self.background == Color::Reset => colour,
            Color::Red | Color::LightRed => self.bad,
            Color::Green | Color::LightGreen => self.good,
            Color::Yellow | Color::LightYellow => self.warning,
            Color::Blue | Color::LightBlue | Color::Cyan | Color::LightCyan => self.accent,
            Color::Magenta | Color::LightMagenta => self.staged,
            Color::DarkGray => self.faint,
            Color::Black | Color::Gray | Color::White => self.text,
            other => other,
        }
    }

    /// Returns the style for text in the selected row. On a saturated background it uses a lighter
    /// shade of the text's colour.
    pub fn selected(&self, role: Role, focused: bool) -> Style {
        let own = self.style(role);
        let light = match self.name {
            _ if !focused => return own.bold(),
            ThemeName::None => return own.reversed(),
            ThemeName::Dark | ThemeName::Light => return own.bg(self.selection).bold(),
            ThemeName::Neutral => [120, 221, 217, 219, 231].map(Color::Indexed),
            ThemeName::Terminal => [
                Color::LightGreen,
                Color::LightYellow,
                Color::LightRed,
                Color::LightMagenta,
                Color::White,
            ],
        };
        let at = [self.good, self.warning, self.bad, self.staged]
            .iter()
            .position(|&it| own.fg == Some(it));
        own.fg(light[at.unwrap_or(4)]).bg(self.selection).bold()
    }
}
