//! The lines of the open log, and the scroll position.

use std::{collections::VecDeque, ops::Range};

use ansi_to_tui::IntoText;
use ratatui::style::Style;
use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

use crate::{
    console::settings::Role,
    model::{Address, Timestamp, text},
    ops::{LogFilter, LogLine},
    render::json_line,
};

const MAX_LINES: usize = 10_000;
const MAX_BYTES: usize = 8 << 20;

/// One log line, sanitised for display.
#[derive(Debug)]
pub struct Entry {
    pub address: Option<Address>,
    pub index: Option<u32>,
    pub at: Timestamp,
    pub text: String,
    /// The line's own styles, each with the byte offset where it starts.
    pub styles: Vec<(usize, Role)>,
}

impl Entry {
    /// A line that is a JSON object is shown as its level, message and fields, unless `is_raw`.
    pub fn new(line: &LogLine, is_raw: bool) -> Self {
        // Parse only lines whose escapes are all colours. Other escapes must be shown literally,
        // and the parser would drop them.
        let only_colours = !line.text.contains(|c| text::is_terminal_control(c) && c != '\t');
        let parsed =
            line.coloured.as_ref().filter(|_| only_colours).and_then(|it| it.into_text().ok());
        let spans = parsed.iter().flat_map(|text| &text.lines).flat_map(|line| &line.spans);
        let mut pieces: Vec<_> = spans.map(|span| (span.style, &*span.content)).collect();
        if pieces.iter().map(|(_, piece)| *piece).collect::<String>() != line.text {
            pieces = vec![(Style::new(), &line.text)];
        }
        let fields = if is_raw { None } else { json_line::pieces(&line.text) };
        let pieces: Vec<_> = match &fields {
            Some(fields) => {
                fields.iter().map(|(severity, text)| (Role::from(*severity), &**text)).collect()
            }
            None => pieces.into_iter().map(|(style, text)| (Role::Own(style), text)).collect(),
        };
        let (address, index, at) = (line.address.clone(), line.index, line.at);
        let mut entry = Self { address, index, at, text: String::new(), styles: Vec::new() };
        for (style, piece) in pieces {
            entry.styles.push((entry.text.len(), style));
            entry.text += &text::printable(&piece.replace('\t', "    "));
        }
        entry
    }

    /// Returns the name of the instance or record that wrote the line.
    pub fn source(&self) -> &str {
        self.address.as_ref().map_or("agent", Address::short)
    }
}

/// The size of the log view: columns available for text, and rows.
#[derive(Clone, Copy)]
pub struct Window {
    pub width: usize,
    pub height: usize,
}

/// A line number, counted since the log was opened, and a wrapped row within that line.
pub type Place = (usize, usize);

/// A saved scroll position.
#[derive(Clone, Copy)]
pub struct Bookmark(Option<Place>, usize);

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "each is a setting of its own")]
pub struct Logs {
    /// The names of the logs, as given to `trueup logs`. Lines that arrive late for another log are
    /// dropped.
    pub name: Option<String>,
    /// The log to show instead of following the selection.
    pub pinned: Option<String>,
    /// The number of logs opened so far, which identifies the current one.
    pub opened: u64,
    /// `None` until the first read finishes.
    pub outcome: Option<Result<(), String>>,
    lines: VecDeque<Entry>,
    dropped: usize,
    bytes: usize,
    /// Whether new lines are being dropped, because they would evict the lines that the view is
    /// paused on. The log is reopened when following resumes.
    pub is_full: bool,
    pub highest_index: Option<u32>,
    /// The width of the longest name among the lines' instances and records.
    pub widest_source: usize,
    /// The filter that the operator has set, and the one that the lines were read with.
    pub filter: LogFilter,
    pub read_with: LogFilter,
    /// Whether JSON lines are shown as they were written.
    pub is_raw: bool,
    /// The first visible row, or `None` while following the end.
    top: Option<Place>,
    pub wrap: bool,
    pub times: bool,
    /// The horizontal scroll offset in columns, when lines are not wrapped.
    pub shift: usize,
    pub query: String,
    /// The line number of the current match.
    pub found: Option<usize>,
}

impl Logs {
    pub fn open(&mut self, name: Option<String>) {
        let Self { pinned, opened, wrap, times, query, filter, is_raw, .. } = std::mem::take(self);
        *self = Self {
            name,
            pinned,
            opened: opened + 1,
            wrap,
            times,
            query,
            filter,
            is_raw,
            ..Self::default()
        };
    }

    pub fn add(&mut self, entries: Vec<Entry>) {
        self.outcome = Some(Ok(()));
        for entry in entries {
            self.is_full |= self.is_over(entry.text.len())
                && self.top.is_some_and(|(top, _)| top <= self.dropped);
            if self.is_full {
                return;
            }
            while self.is_over(entry.text.len()) && !self.lines.is_empty() {
                self.bytes -= self.lines.pop_front().map_or(0, |entry| entry.text.len());
                self.dropped += 1;
            }
            self.bytes += entry.text.len();
            self.highest_index = self.highest_index.max(entry.index);
            self.widest_source = self.widest_source.max(entry.source().len());
            self.lines.push_back(entry);
        }
    }

    fn is_over(&self, more: usize) -> bool {
        self.lines.len() >= MAX_LINES || self.bytes + more > MAX_BYTES
    }

    pub fn numbers(&self) -> Range<usize> {
        self.dropped..self.dropped + self.lines.len()
    }

    pub fn bookmark(&self) -> Bookmark {
        Bookmark(self.top, self.shift)
    }

    /// Starts a new search at `from`. The view stays at `from` if nothing matches.
    pub fn search(&mut self, text: &str, from: Bookmark, window: Window) {
        Bookmark(self.top, self.shift) = from;
        (self.query, self.found) = (text.to_owned(), None);
        self.seek(true, window);
    }

    pub fn is_following(&self) -> bool {
        self.top.is_none()
    }

    pub fn line(&self, number: usize) -> Option<&Entry> {
        self.lines.get(number.checked_sub(self.dropped)?)
    }

    /// Returns the byte range of the line's text on each of its rows.
    fn rows(&self, number: usize, width: usize) -> Vec<Range<usize>> {
        let Some(Entry { text, .. }) = self.line(number) else { return Vec::new() };
        let (mut starts, mut used) = (vec![0], 0);
        for (at, piece) in text.grapheme_indices(true) {
            used += piece.width();
            if self.wrap && used > width && at > 0 {
                starts.push(at);
                used = piece.width();
            } else if !self.wrap && used <= self.shift {
                starts[0] = at + piece.len();
            } else if !self.wrap {
                break;
            }
        }
        let ends = starts.iter().skip(1).copied().chain([text.len()]);
        starts.iter().zip(ends).map(|(&start, end)| start..end).collect()
    }

    fn rows_from(
        &self,
        (first, row): Place,
        width: usize,
    ) -> impl Iterator<Item = (Place, Range<usize>)> {
        let of = move |number| {
            self.rows(number, width)
                .into_iter()
                .enumerate()
                .map(move |(row, part)| ((number, row), part))
        };
        let rows = (first.max(self.dropped)..self.numbers().end).flat_map(of);
        rows.skip_while(move |(place, _)| *place < (first, row))
    }

    /// Returns the position `rows` rows before `place`, stopping at the first row.
    fn before(&self, place: Place, rows: usize, width: usize) -> Place {
        let of = |number| (0..self.rows(number, width).len()).rev().map(move |row| (number, row));
        let earlier = (self.dropped..=place.0).rev().flat_map(of).filter(|other| *other < place);
        earlier.take(rows).last().unwrap_or(place)
    }

    fn last_page(&self, window: Window) -> Place {
        self.before((self.numbers().end, 0), window.height, window.width)
    }

    fn first(&self, window: Window) -> Place {
        let last = self.last_page(window);
        self.top.map_or(last, |top| top.max((self.dropped, 0)).min(last))
    }

    pub fn in_view(&self, window: Window) -> impl Iterator<Item = (Place, Range<usize>)> {
        self.rows_from(self.first(window), window.width).take(window.height)
    }

    pub fn set_following(&mut self, follow: bool, window: Window) {
        self.top = (!follow).then(|| self.first(window));
    }

    /// Scrolls the view. Scrolling to the end resumes following.
    pub fn scroll(&mut self, rows: isize, window: Window) {
        let (first, steps) = (self.first(window), rows.unsigned_abs());
        self.top = match rows {
            isize::MAX => None,
            isize::MIN => Some((self.dropped, 0)),
            _ if rows < 0 => Some(self.before(first, steps, window.width)),
            _ => (self.rows_from(first, window.width).nth(steps).map(|(place, _)| place))
                .filter(|place| *place < self.last_page(window)),
        };
    }

    /// Returns the byte ranges that match the query. The search is case-sensitive only if the query
    /// has an upper-case letter.
    pub fn matches(&self, text: &str) -> Vec<Range<usize>> {
        if self.query.is_empty() {
            return Vec::new();
        }
        let exact = self.query.contains(|c: char| c.is_ascii_uppercase());
        let text = if exact { text.to_owned() } else { text.to_ascii_lowercase() };
        text.match_indices(&self.query).map(|(at, found)| at..at + found.len()).collect()
    }

    /// Jumps to the next match, wrapping around if needed. Returns whether there is a match.
    pub fn seek(&mut self, older: bool, window: Window) -> bool {
        let all = self.numbers();
        let below = self.in_view(window).last().map_or(all.end, |((number, _), _)| number + 1);
        let from = self.found.map_or(below, |found| found + usize::from(!older));
        let from = from.clamp(all.start, all.end);
        let mut round = (from..all.end).chain(all.start..from);
        let hit = |number| Some((number, self.matches(&self.line(number)?.text).first()?.start));
        let found = if older { round.rev().find_map(hit) } else { round.find_map(hit) };
        self.found = found.map(|(number, _)| number);
        let Some((number, at)) = found else { return false };
        let column = self.line(number).map_or(0, |entry| entry.text[..at].width());
        let is_off = column + self.query.width() >= window.width;
        self.shift = if is_off { column.saturating_sub(window.width / 2) } else { 0 };
        let row = self.rows(number, window.width).iter().rposition(|part| part.start <= at);
        self.top = Some(self.before((number, row.unwrap_or(0)), window.height / 2, window.width));
        true
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entry(written: &str) -> Entry {
        let text = text::without_colours(written).into_owned();
        let coloured = Some(written.to_owned());
        Entry::new(
            &LogLine { address: None, index: None, at: Timestamp::default(), text, coloured },
            true,
        )
    }

    #[test]
    fn fuzzed_lines_contain_no_control_characters() {
        let samples =
            ["\x1b[1;31mred\x1b[m\té\x1b[K", "\x1b[38;2;1;2;3ma\x1b]0;t\x07\x1b[2J\x1b[38:5:9m"];
        crate::fuzz::run(&samples, |written| {
            let Entry { text, styles, .. } = entry(written);
            assert!(!text.contains(text::is_terminal_control));
            assert!(styles.is_sorted_by_key(|(at, _)| at));
            assert!(styles.iter().all(|&(at, _)| text.is_char_boundary(at)));
            true
        });
    }

    proptest! {
        #[test]
        fn colours_change_no_text(pieces in prop::collection::vec(("[0-9;]{0,8}", "[amé\\[ ]{0,4}"), 0..5)) {
            let written: Vec<_> = pieces.iter().map(|(code, it)| format!("\x1b[{code}m{it}")).collect();
            let plain: String = pieces.iter().map(|(_, piece)| &**piece).collect();
            prop_assert_eq!(entry(&written.concat()).text, plain);
        }
    }
}
