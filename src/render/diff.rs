//! Formats differences between values, for plans, the history and the console.

use std::{ops::Range, time::Duration};

use serde_json::Value;
use similar::{ChangeTag, TextDiff};

use super::severity::Severity;
use crate::{
    engine::HIDDEN,
    model::{Difference, fields, text},
};

const NOT_SET: &str = "(not set)";
const MAX_LINES: usize = 60;
const MAX_LINE_CHARS: usize = 200;
/// After this long, the diff settles for a coarser result.
const DIFF_TIMEOUT: Duration = Duration::from_millis(20);

/// Returns each changed line with one line of context. Returns nothing if a side is not text, or if
/// neither has several lines.
pub fn changed_lines(from: Option<&Value>, to: Option<&Value>) -> Vec<(Severity, String)> {
    let sides = [from, to].map(|side| side.and_then(Value::as_str));
    let [Some(from), Some(to)] = sides else { return Vec::new() };
    if to == HIDDEN || [from, to].iter().all(|side| side.lines().nth(1).is_none()) {
        return Vec::new();
    }
    let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(from, to);
    let mut lines = Vec::new();
    for hunk in diff.grouped_ops(1) {
        lines.extend((!lines.is_empty()).then(|| (Severity::Faint, "  ⋮".to_owned())));
        lines.extend(hunk.iter().flat_map(|op| diff.iter_changes(op)).map(|change| {
            let (severity, sign) = match change.tag() {
                ChangeTag::Delete => (Severity::Bad, '-'),
                ChangeTag::Insert => (Severity::Good, '+'),
                ChangeTag::Equal => (Severity::Faint, ' '),
            };
            let line = text::shorten(change.value().trim_end_matches('\n'), MAX_LINE_CHARS);
            let is_unended = change.missing_newline() && from.ends_with('\n') != to.ends_with('\n');
            (
                severity,
                format!(
                    "{sign} {line}{}",
                    if is_unended { " (no newline at the end)" } else { "" }
                ),
            )
        }));
    }
    let more = lines.len().saturating_sub(MAX_LINES);
    lines.truncate(MAX_LINES);
    lines.extend(
        (more > 0)
            .then(|| (Severity::Faint, format!("  and {} more", text::counted(more, "line")))),
    );
    let is_cut = [from, to].iter().any(|side| side.ends_with('…'));
    lines.extend(is_cut.then(|| {
        (Severity::Warning, "  the stored text is truncated; more may differ".to_owned())
    }));
    lines
}

const MAX_VALUE_WIDTH: usize = 72;

/// Formats one changed field. Multi-line text is compared line by line.
pub fn change(severity: Severity, cause: &str, difference: &Difference) -> Vec<(Severity, String)> {
    let head = format!("    {} ({cause}):", difference.field);
    match changed_lines(difference.from.as_ref(), difference.to.as_ref()) {
        none if none.is_empty() => vec![(severity, format!("{head} {}", arrow(difference)))],
        lines => [(severity, head)]
            .into_iter()
            .chain(lines.into_iter().map(|(severity, line)| (severity, format!("      {line}"))))
            .collect(),
    }
}

/// Formats `from → to`. Long values are shown from just before their first difference.
fn arrow(change: &Difference) -> String {
    let [from, to] = [&change.from, &change.to]
        .map(|value| value.as_ref().map(Value::to_string).unwrap_or_default());
    let skip = text::diff_offset(&from, &to, MAX_VALUE_WIDTH);
    format!("{} → {}", shown(change.from.as_ref(), skip), shown(change.to.as_ref(), skip))
}

pub fn shown(value: Option<&Value>, skip: usize) -> String {
    let Some(value) = value else { return NOT_SET.to_owned() };
    text::excerpt(&value.to_string(), skip, MAX_VALUE_WIDTH)
}

/// Formats a changed value as `from → to` for a table, with text unquoted and cut to `width`.
pub fn brief(difference: &Difference, width: usize) -> String {
    let Difference { from, to, .. } = difference.clone().abridged(width);
    let [from, to] = [from, to].map(|it| it.as_ref().map_or(NOT_SET.into(), fields::show));
    format!("{from} → {to}")
}

/// Returns the byte range of `own` that differs from `other`. It covers whole words, because a
/// single changed letter is easy to miss.
pub fn changed_words(own: &str, other: &str) -> Range<usize> {
    let is_word = |c: char| c.is_alphanumeric();
    let same = |pairs: &mut dyn Iterator<Item = (char, char)>| -> usize {
        pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
    };
    let start = own[..same(&mut own.chars().zip(other.chars()))].trim_end_matches(is_word).len();
    let tail = same(&mut own[start..].chars().rev().zip(other[start..].chars().rev()));
    start..own.len() - own[own.len() - tail..].trim_start_matches(is_word).len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(from: &str, to: &str) -> Vec<String> {
        changed_lines(Some(&from.into()), Some(&to.into()))
            .into_iter()
            .map(|(_, line)| line)
            .collect()
    }

    #[test]
    fn every_changed_hunk_is_shown() {
        let lines = changed("a\nb\nc\nd\ne\nf\n", "A\nb\nc\nd\ne\nF\n");
        assert_eq!(lines, ["- a", "+ A", "  b", "  ⋮", "  e", "- f", "+ F"]);
        assert_eq!(changed("a\nb\n", "a\nb")[2], "+ b (no newline at the end)");
        assert_eq!(changed("a\n", "b\n"), [""; 0]);
    }
}
