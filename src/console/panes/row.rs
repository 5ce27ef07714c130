//! Builds one line of a given width. All text passes through this module, which escapes control
//! characters.

use std::{borrow::Cow, ops::Range};

use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

use crate::{console::settings::Role, model::text::printable, render::Severity};

#[derive(Clone)]
pub struct Row {
    pub pieces: Vec<(Role, String)>,
    /// Set on the selected row. The value is whether its pane has the focus.
    pub selected: Option<bool>,
    left: usize,
}

/// Truncates text to `width` columns, ending in `…` if anything was cut.
fn cut(text: &str, width: usize) -> String {
    // Bound the work on very long text: no more than this can be visible.
    let text = printable(&text[..text.floor_char_boundary(32 * (width + 1))]);
    if text.width() <= width {
        return text.into_owned();
    }
    let mut used = 1;
    let fits = |piece: &&str| {
        used += piece.width();
        used <= width
    };
    text.graphemes(true).take_while(fits).chain((width > 0).then_some("…")).collect()
}

/// Shortens a long name by cutting out its middle, because the end distinguishes it from similar
/// names.
pub fn elided(name: &str, width: usize) -> String {
    let characters: Vec<_> = name.chars().collect();
    if characters.len() <= width || width < 6 {
        return name.to_owned();
    }
    let (head, tail) = ((width - 1).div_ceil(2), (width - 1) / 2);
    characters[..head].iter().chain(&['…']).chain(&characters[characters.len() - tail..]).collect()
}

impl Row {
    pub fn new(width: usize) -> Self {
        Self { pieces: Vec::new(), selected: None, left: width }
    }

    /// Returns the number of free columns.
    pub fn left(&self) -> usize {
        self.left
    }

    pub fn used(&self) -> usize {
        self.pieces.iter().map(|(_, text)| text.width()).sum()
    }

    pub fn text(mut self, role: impl Into<Role>, text: impl AsRef<str>) -> Self {
        let text = cut(text.as_ref(), self.left);
        self.left = self.left.saturating_sub(text.width());
        self.pieces.push((role.into(), text));
        self
    }

    /// Appends a name, shortened to leave `kept` columns free.
    pub fn name(self, role: impl Into<Role>, name: &str, kept: usize) -> Self {
        let name = elided(name, self.left.saturating_sub(kept));
        self.text(role, name)
    }

    /// Appends the text only if all of it fits.
    pub fn fitting(self, role: impl Into<Role>, text: impl AsRef<str>) -> Self {
        if text.as_ref().width() <= self.left { self.text(role, text) } else { self }
    }

    /// Appends text with the byte ranges in `hits` highlighted. The ranges must be sorted.
    pub fn marked(mut self, role: impl Into<Role>, text: &str, hits: &[Range<usize>]) -> Self {
        let (role, mut done) = (role.into(), 0);
        for hit in hits {
            let [start, end] =
                [hit.start, hit.end].map(|at| text.floor_char_boundary(at).max(done));
            self =
                self.text(role, &text[done..start]).text(Role::Hit, &text[start..end.max(start)]);
            done = end.max(start);
        }
        self.text(role, &text[done..])
    }

    pub fn gap(self, width: usize) -> Self {
        let blank = " ".repeat(width.min(self.left));
        self.text(Severity::Plain, blank)
    }

    /// Appends a column of exactly `width` cells, the last of which is blank.
    pub fn column(self, width: usize, fill: impl FnOnce(Self) -> Self) -> Self {
        let rest = self.left.saturating_sub(width);
        let inner = fill(Self::new(width.saturating_sub(1).min(self.left)));
        self.join(inner).until(rest)
    }

    pub fn cell(self, role: impl Into<Role>, text: impl AsRef<str>, width: usize) -> Self {
        self.column(width, |cell| cell.text(role, text))
    }

    /// Like [`Self::cell`], but right-aligned.
    pub fn number(self, role: impl Into<Role>, text: impl AsRef<str>, width: usize) -> Self {
        self.column(width, |cell| cell.until(text.as_ref().width()).text(role, text))
    }

    /// Pads with spaces until only `left` columns are free.
    pub fn until(self, left: usize) -> Self {
        let blank = self.left.saturating_sub(left);
        self.gap(blank)
    }

    pub fn join(self, other: Self) -> Self {
        other.pieces.into_iter().fold(self, |row, (role, text)| row.text(role, text))
    }

    /// Appends `other` at the right edge, if it fits.
    pub fn flush_right(self, other: Self) -> Self {
        let width = other.used();
        if width < self.left { self.until(width).join(other) } else { self }
    }

    /// Appends the first of these texts that fits, dimmed, at the right edge.
    pub fn aside(self, texts: impl IntoIterator<Item = String>) -> Self {
        let text = texts.into_iter().find(|text| text.width() + 1 < self.left).unwrap_or_default();
        self.until(text.width()).text(Severity::Faint, text)
    }

    pub fn select(self, is_selected: bool, focused: bool) -> Self {
        if is_selected { Self { selected: Some(focused), ..self.until(0) } } else { self }
    }

    /// Appends the pointer for the selected row, or a space for any other.
    pub fn pointer(self, is_selected: bool) -> Self {
        self.text(Role::Key, if is_selected { "▸" } else { " " })
    }
}

/// Wraps text, breaking between words where possible. Continuation lines keep the first line's
/// indent.
pub fn wrap(text: &str, width: usize) -> Vec<Cow<'_, str>> {
    if text.len() <= width && !text.contains(char::is_control) {
        return vec![Cow::Borrowed(text)];
    }
    let text = printable(text);
    let indent = &text[..(text.len() - text.trim_start_matches(' ').len()).min(width / 2)];
    let options = textwrap::Options::new(width.max(1))
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .subsequent_indent(indent);
    textwrap::wrap(&text, options).into_iter().map(|line| Cow::Owned(line.into_owned())).collect()
}

/// Like [`wrap`], but returns at most `most` lines. The last contains all remaining text, which its
/// row truncates.
pub fn wrap_within(text: &str, width: usize, most: usize) -> Vec<Cow<'_, str>> {
    let mut lines = wrap(text, width);
    let rest = lines.split_off(lines.len().min(most - 1));
    lines.extend((!rest.is_empty()).then(|| rest.join(" ").into()));
    lines
}

pub fn cells(count: usize) -> u16 {
    u16::try_from(count).unwrap_or(u16::MAX)
}
