//! The visible part of a pane's lines. Lines outside the view are counted but never built.

use std::ops::Range;

use super::row::{Row, wrap};
use crate::console::settings::Role;

/// A page's scroll position.
#[derive(Clone, Copy)]
pub enum Scroll {
    Line(usize),
    /// Scrolls just far enough to show this item.
    Item(usize),
}

#[derive(Clone, Copy)]
pub enum Move {
    Lines(isize),
    Pages(isize),
}

impl Move {
    pub const TOP: Self = Self::Lines(isize::MIN);
    pub const BOTTOM: Self = Self::Lines(isize::MAX);

    pub fn lines(self, page: usize) -> isize {
        match self {
            Self::Lines(lines) => lines,
            Self::Pages(pages) => pages * page.max(1).cast_signed(),
        }
    }

    pub fn from(self, position: usize, page: usize, last: usize) -> usize {
        position.min(last).saturating_add_signed(self.lines(page)).min(last)
    }
}

pub struct Page {
    pub width: usize,
    pub height: usize,
    pub first: usize,
    /// The total number of lines, including those outside the view.
    pub length: usize,
    pub rows: Vec<Row>,
    /// The first line of each selectable item.
    items: Vec<usize>,
    shown: Range<usize>,
}

impl Page {
    pub fn of((width, height): (usize, usize), scroll: Scroll, fill: impl Fn(&mut Self)) -> Self {
        let filled = |first: usize| {
            let (rows, items, shown) =
                (Vec::new(), Vec::new(), first..first.saturating_add(height));
            let mut page = Self { width, height, first, length: 0, rows, items, shown };
            fill(&mut page);
            page
        };
        let top = filled(0);
        let wanted = match scroll {
            Scroll::Line(line) => line,
            Scroll::Item(at) => {
                let end = top.items.get(at + 1).copied().unwrap_or(top.length);
                top.items.get(at).map_or(0, |&start| start.min(end.saturating_sub(height)))
            }
        };
        match wanted.min(top.length.saturating_sub(height)) {
            0 => top,
            first => filled(first),
        }
    }

    pub fn line(&mut self, build: impl FnOnce(Row) -> Row) {
        if self.shown.contains(&self.length) {
            self.rows.push(build(Row::new(self.width)));
        }
        self.length += 1;
    }

    /// Skips the next `lines` lines if none of them is visible. Returns whether it skipped them.
    pub fn skips(&mut self, lines: usize) -> bool {
        let unseen = self.length + lines <= self.shown.start || self.length >= self.shown.end;
        self.length += if unseen { lines } else { 0 };
        unseen
    }

    pub fn blank(&mut self) {
        self.line(|row| row);
    }

    pub fn paragraph(&mut self, role: impl Into<Role>, text: &str) {
        let role = role.into();
        for line in wrap(text, self.width) {
            self.line(|row| row.text(role, line));
        }
    }

    pub fn begin_item(&mut self) {
        self.items.push(self.length);
    }

    /// Returns the item on this row of the view.
    pub fn item_at(&self, row: usize) -> Option<usize> {
        let line = Some(self.first + row).filter(|&line| line < self.length)?;
        self.items.partition_point(|&start| start <= line).checked_sub(1)
    }

    /// Returns the first visible line after a move.
    pub fn scrolled(&self, step: Move) -> usize {
        step.from(self.first, self.height, self.length.saturating_sub(self.height))
    }

    /// Returns the visible range, such as `1-5 of 9`, or `None` if all lines fit.
    pub fn place(&self) -> Option<String> {
        let last = self.first + self.height;
        (self.length > self.height).then(|| format!("{}-{last} of {}", self.first + 1, self.length))
    }
}
