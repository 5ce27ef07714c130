//! Pane 4's Logs tab.

use std::ops::Range;

use super::{
    page::{Page, Scroll},
    row::{self, Row},
    size_of,
};
use crate::{
    console::{
        settings::Role,
        state::{Console, LogEntry, LogWindow, Logs, Pane},
    },
    ops::LogFilter,
    render::Severity,
};

/// The width of a timestamp such as `12:34:56.789 `.
const TIME: usize = 13;

const MAX_SOURCE: usize = 20;

fn has_several(logs: &Logs) -> bool {
    logs.name.as_ref().is_some_and(|names| names.contains(' '))
}

/// Returns the width of the instance prefix, such as `[3] `, in a log that merges several
/// instances.
fn index_width(logs: &Logs) -> usize {
    if has_several(logs) {
        return logs.widest_source.min(MAX_SOURCE) + 1;
    }
    let is_merged = logs.name.as_ref().is_some_and(|name| !name.ends_with(']'));
    logs.highest_index.filter(|_| is_merged).map_or(0, |index| index.to_string().len() + 3)
}

pub fn window(console: &Console) -> LogWindow {
    let ((width, height), logs) = (size_of(console, Pane::Detail), &console.logs);
    let margin = 1 + index_width(logs) + if logs.times { TIME } else { 0 };
    LogWindow { width: width.saturating_sub(margin).max(1), height }
}

pub fn remarks(console: &Console) -> Vec<(Role, String)> {
    let logs = &console.logs;
    let below = logs
        .in_view(window(console))
        .last()
        .map_or(0, |((number, _), _)| logs.numbers().end - number - 1);
    let place = if let Some(until) = logs.read_with.until {
        (Role::Staged, format!("until {}", until.time_of_day()))
    } else if logs.is_following() {
        (Severity::Good.into(), "following".to_owned())
    } else {
        (
            Role::Strong(Severity::Warning),
            format!("paused, {below}{} below", if logs.is_full { "+" } else { "" }),
        )
    };
    let name = logs.name.as_ref().map(|name| {
        (
            Role::Strong(Severity::Plain),
            row::elided(
                &name.replace("service.", ""),
                18 + usize::from(console.size.width.saturating_sub(80)) / 2,
            ),
        )
    });
    let query =
        (!logs.query.is_empty()).then(|| (Severity::Warning.into(), format!("/{}", logs.query)));
    let shape = [(logs.wrap, "wrap"), (logs.times, "UTC")].into_iter().filter(|(on, _)| *on);
    let shape = shape.map(|(_, word)| (Severity::Faint.into(), word.to_owned()));
    let grep = logs.filter.grep.as_ref().map(|grep| format!("&{}", row::elided(grep, 24)));
    let since = logs.filter.since.map(|since| format!("since {}", since.time_of_day()));
    let filter = grep.into_iter().chain(since).map(|text| (Role::Strong(Severity::Warning), text));
    name.into_iter().chain(filter).chain([place]).chain(query).chain(shape).collect()
}

pub fn page(console: &Console, size: (usize, usize)) -> Page {
    let logs = &console.logs;
    Page::of(size, Scroll::Line(0), |page| match &logs.outcome {
        _ if logs.name.is_none() => page.paragraph(Severity::Faint, "Nothing is selected."),
        None => page.paragraph(Severity::Faint, "Loading logs…"),
        Some(Err(cause)) => {
            page.paragraph(Severity::Plain, cause);
            page.paragraph(Severity::Faint, "Services, built-in balancers and scripts have logs. Type :logs agent for the agent's log.");
        }
        Some(Ok(())) if logs.numbers().is_empty() && logs.read_with != LogFilter::default() => {
            page.paragraph(
                Severity::Faint,
                "No lines match, or none had been written in that time.",
            );
        }
        Some(Ok(())) if logs.numbers().is_empty() => {
            page.paragraph(Severity::Faint, "No output yet. New lines will appear here.");
        }
        Some(Ok(())) => {
            for ((number, row), part) in logs.in_view(window(console)) {
                let Some(entry) = logs.line(number) else { continue };
                page.line(|line| {
                    let line = line.pointer(logs.found == Some(number) && row == 0);
                    text(margin(line, logs, entry, row == 0), logs, entry, part)
                });
            }
        }
    })
}

/// Draws the timestamp and instance index. Both are blank on the continuation rows of a wrapped
/// line.
fn margin(mut row: Row, logs: &Logs, entry: &LogEntry, is_first: bool) -> Row {
    if logs.times {
        let moment = format!("{}.{:03}", entry.at, entry.at.0 % 1000);
        let time = moment.split_once(' ').filter(|_| is_first).map_or("", |(_, time)| time);
        row = row.cell(Severity::Faint, time, TIME);
    }
    if has_several(logs) && is_first {
        let series = entry.source().bytes().map(u32::from).sum();
        return row
            .column(index_width(logs), |cell| cell.name(Role::Series(series), entry.source(), 0));
    }
    match entry.index.filter(|_| is_first) {
        Some(index) => row.cell(Role::Series(index), format!("[{index}]"), index_width(logs)),
        None => row.gap(index_width(logs)),
    }
}

fn text(mut row: Row, logs: &Logs, entry: &LogEntry, part: Range<usize>) -> Row {
    let hits = logs.matches(&entry.text);
    let ends = entry.styles.iter().skip(1).map(|(start, _)| *start).chain([entry.text.len()]);
    for (&(start, style), end) in entry.styles.iter().zip(ends) {
        let (start, end) = (start.max(part.start), end.min(part.end));
        if start < end && row.left() > 0 {
            let inside = hits.iter().filter(|hit| hit.start < end && hit.end > start);
            let inside: Vec<_> =
                inside.map(|hit| hit.start.saturating_sub(start)..hit.end - start).collect();
            row = row.marked(style, &entry.text[start..end], &inside);
        }
    }
    row
}
