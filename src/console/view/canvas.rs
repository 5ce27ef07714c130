//! Draws rows and borders into the screen buffer, in the theme's colours.

use ratatui::{
    buffer::Buffer,
    layout::{Position, Rect},
    style::Modifier,
    widgets::{Block, BorderType, Borders, Widget},
};
use unicode_width::UnicodeWidthStr;

use crate::{
    console::{
        panes::row::{Row, cells},
        settings::{Role, Theme, ThemeName},
    },
    render::Severity,
};

#[derive(PartialEq)]
pub struct Frame {
    pub cells: Buffer,
    /// The cursor position, while text is being typed.
    pub cursor: Option<Position>,
}

/// Which colours may be used for the state of the stack.
#[derive(Clone, Copy)]
pub struct Tone {
    /// Red says that users are affected. Otherwise a failure is amber.
    pub has_red: bool,
    /// Green takes fresh evidence. Otherwise what was last known to be good is faint.
    pub has_green: bool,
}

impl Tone {
    pub const FULL: Self = Self { has_red: true, has_green: true };

    fn apply(self, role: Role) -> Role {
        let toned = |severity| match severity {
            Severity::Bad if !self.has_red => Severity::Warning,
            Severity::Good if !self.has_green => Severity::Faint,
            other => other,
        };
        match role {
            Role::Severity(severity) => Role::Severity(toned(severity)),
            Role::Strong(severity) => Role::Strong(toned(severity)),
            Role::Badge(severity) => Role::Badge(toned(severity)),
            other => other,
        }
    }
}

pub struct Canvas<'a> {
    pub frame: Frame,
    theme: &'a Theme,
    /// Applies to the rows that are put from now on.
    pub tone: Tone,
}

impl<'a> Canvas<'a> {
    pub fn new(screen: Rect, theme: &'a Theme) -> Self {
        let mut cells = Buffer::empty(screen);
        cells.set_style(screen, theme.base_style());
        Self { frame: Frame { cells, cursor: None }, theme, tone: Tone::FULL }
    }

    pub fn put(&mut self, area: Rect, rows: impl IntoIterator<Item = Row>) {
        let area = area.intersection(self.frame.cells.area);
        for (y, row) in (area.top()..area.bottom()).zip(rows) {
            let mut x = area.left();
            for (role, text) in row.pieces.iter().filter(|_| !area.is_empty()) {
                let role = self.tone.apply(*role);
                let selected = row.selected.map(|focused| self.theme.selected(role, focused));
                let style = selected.unwrap_or_else(|| self.theme.style(role));
                (x, _) = self.frame.cells.set_stringn(x, y, text, (area.right() - x).into(), style);
            }
        }
    }

    /// Clears an area for an overlay.
    pub fn clear(&mut self, area: Rect) {
        let area = area.intersection(self.frame.cells.area);
        for y in area.top()..area.bottom() {
            // Also clear a wide character that straddles the left edge, because half of one cannot
            // be shown.
            let before = area
                .left()
                .checked_sub(1)
                .filter(|&x| self.frame.cells[(x, y)].symbol().width() > 1);
            for x in before.unwrap_or(area.left())..area.right() {
                self.frame.cells[(x, y)].reset();
                self.frame.cells[(x, y)].set_style(self.theme.base_style());
            }
        }
    }

    /// Dims an area that is behind a dialog.
    pub fn dim(&mut self, area: Rect) {
        let faint = self.theme.style(Role::Border { focused: false });
        self.frame.cells.set_style(area, faint.remove_modifier(Modifier::all()));
    }

    /// Draws a border. Without colours, the focused border is drawn thicker instead.
    pub fn border(&mut self, area: Rect, sides: Borders, focused: bool) {
        let heavy = focused && self.theme.name == ThemeName::None;
        Block::new()
            .borders(sides)
            .border_type(if heavy { BorderType::Thick } else { BorderType::Rounded })
            .border_style(self.theme.style(Role::Border { focused }))
            .render(area.intersection(self.frame.cells.area), &mut self.frame.cells);
    }

    /// Draws labels on a border line: `left` at the left, and `right` at the right if both fit.
    pub fn label(&mut self, line: Rect, left: Row, right: Row) {
        let (used, width) = (cells(left.used()), cells(right.used()));
        let line = Rect { x: line.x + 2, width: line.width.saturating_sub(4), height: 1, ..line };
        self.put(line, [left]);
        if used.saturating_add(width) <= line.width {
            self.put(Rect { x: line.right() - width, width, ..line }, [right]);
        }
    }

    pub fn place_cursor(&mut self, line: Rect, column: usize) {
        let x = line.x + cells(column).min(line.width.saturating_sub(1));
        self.frame.cursor =
            Some(Position::new(x, line.y)).filter(|&at| self.frame.cells.area.contains(at));
    }
}
