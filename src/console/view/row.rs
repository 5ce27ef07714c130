//! Builds one line of a given width. All text reaches the screen through here, made printable.

use ratatui::{
    style::Style,
    text::{Line, Span},
};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::theme;
use crate::{model::text::printable, ops::Tone};

pub struct Row {
    spans: Vec<Span<'static>>,
    left: usize,
}

/// At most `width` columns, ending in `…` where something was cut.
fn cut(text: &str, width: usize) -> String {
    let text = printable(text);
    if text.width() <= width {
        return text.into_owned();
    }
    let mut used = 1;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= width
    };
    text.chars().take_while(fits).chain((width > 0).then_some('…')).collect()
}

impl Row {
    pub fn new(width: usize) -> Self {
        Self { spans: Vec::new(), left: width }
    }

    /// The columns that are still free.
    pub fn left(&self) -> usize {
        self.left
    }

    pub fn styled(mut self, style: Style, text: impl AsRef<str>) -> Self {
        let text = cut(text.as_ref(), self.left);
        self.left = self.left.saturating_sub(text.width());
        self.spans.push(Span::styled(text, style));
        self
    }

    pub fn text(self, tone: Tone, text: impl AsRef<str>) -> Self {
        self.styled(theme::tone(tone), text)
    }

    pub fn gap(self, width: usize) -> Self {
        let blank = " ".repeat(width.min(self.left));
        self.styled(Style::new(), blank)
    }

    /// Takes exactly `width` columns, of which the last stays blank.
    pub fn styled_cell(self, style: Style, text: impl AsRef<str>, width: usize) -> Self {
        let text = cut(text.as_ref(), width.saturating_sub(1));
        let blank = width.saturating_sub(text.width());
        self.styled(style, text).gap(blank)
    }

    pub fn cell(self, tone: Tone, text: impl AsRef<str>, width: usize) -> Self {
        self.styled_cell(theme::tone(tone), text, width)
    }

    /// Like [`Self::cell`], with the text at the right.
    pub fn number(self, tone: Tone, text: impl AsRef<str>, width: usize) -> Self {
        let blank = width.saturating_sub(text.as_ref().width() + 1);
        self.gap(blank).cell(tone, text, width - blank)
    }

    /// Fills with blanks until only `left` columns are free.
    pub fn until(self, left: usize) -> Self {
        let blank = self.left.saturating_sub(left);
        self.gap(blank)
    }

    pub fn join(mut self, other: Self) -> Self {
        for span in other.spans {
            self = self.styled(span.style, span.content);
        }
        self
    }

    /// Puts `other` at the right edge, where it fits.
    pub fn flush_right(self, other: Self) -> Self {
        let width: usize = other.spans.iter().map(Span::width).sum();
        if width < self.left { self.until(width).join(other) } else { self }
    }

    /// One style over the whole width.
    pub fn highlight(self, style: Style) -> Self {
        let mut row = self.until(0);
        row.spans.iter_mut().for_each(|span| span.style = style);
        row
    }

    pub fn line(self) -> Line<'static> {
        Line::from(self.spans)
    }
}

/// Text over as many lines as it takes, broken between words where that can be done.
pub fn wrap(tone: Tone, text: &str, width: usize) -> Vec<Line<'static>> {
    let text = printable(text);
    let lines = textwrap::wrap(
        &text,
        textwrap::Options::new(width.max(1)).word_splitter(textwrap::WordSplitter::NoHyphenation),
    );
    lines.into_iter().map(|line| Row::new(width).text(tone, line).line()).collect()
}
