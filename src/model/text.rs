//! Text formatting shared by the commands and the console.

use std::{borrow::Cow, error::Error, fmt::Display, time::Duration};

pub fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes control characters, so that untrusted text cannot control the terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_terminal_control) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_terminal_control(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    Cow::Owned(safe)
}

/// Removes the escape sequences that only colour text or clear the rest of a line.
pub fn without_colours(text: &str) -> Cow<'_, str> {
    let mut pieces = text.split("\x1b[");
    let mut plain = Cow::Borrowed(pieces.next().unwrap_or_default());
    for piece in pieces {
        let code = piece.trim_start_matches(|c: char| c.is_ascii_digit() || ";:".contains(c));
        match code.strip_prefix(['m', 'K']) {
            Some(rest) => plain.to_mut().push_str(rest),
            None => plain.to_mut().extend(["\x1b[", piece]),
        }
    }
    plain
}

/// Returns a suffix for a syntax error message that points out the line's first invisible or
/// look-alike character, if any. Web pages and word processors often insert those.
pub fn look_alike_in(line: &str) -> String {
    let name = |c| match c {
        '\u{a0}' | '\u{202f}' | '\u{2007}' => Some("a no-break space"),
        '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => Some("a zero-width space"),
        '\u{ad}' => Some("a soft hyphen"),
        '\u{2018}'..='\u{201f}' | '«' | '»' => Some("a typographic quote"),
        '\u{2010}'..='\u{2015}' | '\u{2212}' => Some("a typographic dash"),
        '\u{ff01}'..='\u{ff5e}' => Some("a full-width character"),
        _ if c.is_whitespace() && !c.is_ascii() => Some("an unusual space"),
        _ => None,
    };
    let found =
        (1..).zip(line.chars()).find_map(|(column, c)| Some((column, name(c)?, u32::from(c))));
    let tell = |(column, name, code): (usize, _, _)| {
        format!("; column {column} has {name} (U+{code:04X})")
    };
    found.map(tell).unwrap_or_default()
}

/// Like [`look_alike_in`], for the line of `text` that contains this offset.
pub fn look_alike_at(text: &str, offset: usize) -> String {
    const LONGEST: usize = 4096;
    let offset = text.floor_char_boundary(offset);
    let near = &text[text.floor_char_boundary(offset.saturating_sub(LONGEST))..offset];
    let line = &text[offset - near.rsplit('\n').next().map_or(0, str::len)..];
    look_alike_in(line[..line.floor_char_boundary(2 * LONGEST)].lines().next().unwrap_or_default())
}

/// Formats a size, such as `512 B` or `1.5 MiB`.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// Truncates to at most `longest` characters, ending with `…` if any were cut.
pub fn shorten(text: &str, longest: usize) -> String {
    if text.chars().nth(longest).is_none() {
        return text.to_owned();
    }
    text.chars().take(longest.saturating_sub(1)).chain(['…']).collect()
}

/// Returns how many characters to skip in two texts so that the next `longest` show their first
/// difference.
pub fn diff_offset(a: &str, b: &str, longest: usize) -> usize {
    let same = a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count();
    if same > longest / 2 { same - longest / 4 } else { 0 }
}

/// Returns at most `longest` characters from `skip` on, with `…` at each end where some were cut.
pub fn excerpt(text: &str, skip: usize, longest: usize) -> String {
    let rest = (skip > 0).then_some('…').into_iter().chain(text.chars().skip(skip));
    shorten(&rest.take(longest + 1).collect::<String>(), longest)
}

/// Formats a duration in a few characters: `3ms`, `1.4s`, `12m`.
pub fn brief(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{}ms", span.as_millis()),
        1..10 => format!("{:.1}s", span.as_secs_f64()),
        s @ 10..120 => format!("{s}s"),
        s @ 120..7200 => format!("{}m", s / 60),
        s @ 7200..172_800 => format!("{}h", s / 3600),
        s => format!("{}d", s / 86400),
    }
}

/// Like [`brief`], but no finer than whole seconds.
pub fn age(span: Duration) -> String {
    if span.as_secs() < 10 { format!("{}s", span.as_secs()) } else { brief(span) }
}

/// Formats a count with its noun: `1 step`, `2 steps`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Lists the first few items, and how many more there are.
pub fn listed<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(5).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Like [`listed`], as part of a sentence: `a, b and c`.
pub fn and_listed<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut all: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    let last = match all.len() {
        0 | 1 => return all.concat(),
        2 | 3 => all.pop().unwrap_or_default(),
        _ => format!("{} more", all.split_off(2).len()),
    };
    format!("{} and {last}", all.join(", "))
}

/// Returns the valid name closest to a wrong one, if it is close enough to be a likely typo.
pub fn nearest<'a>(wrong: &str, valid: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // No valid name is that long, and each comparison costs the product of the two lengths.
    let wrong = Some(wrong).filter(|wrong| wrong.len() <= 256)?.to_lowercase();
    let distance = |name: &str| {
        let name = name.to_lowercase();
        let edits = strsim::damerau_levenshtein(&wrong, &name);
        let abbreviates = wrong.len().min(name.len()) >= 3
            && (name.starts_with(&wrong) || wrong.starts_with(&name));
        (edits <= (wrong.len() / 3).max(2).min(wrong.len() / 2) || abbreviates).then_some(edits)
    };
    valid.into_iter().filter_map(|name| Some((distance(name)?, name))).min().map(|(_, name)| name)
}

/// Returns a suffix for a message about a wrong name: the closest valid name, or else all of them.
pub fn suggestion(wrong: &str, valid: &[&str]) -> String {
    match nearest(wrong, valid.iter().copied()) {
        Some(name) => format!("; did you mean `{name}`?"),
        None if valid.is_empty() => String::new(),
        None if valid.len() <= 24 => format!("; expected one of: {}", valid.join(", ")),
        None => format!("; expected one of: {}", listed(valid)),
    }
}

/// Names an environment in a sentence.
pub fn environment(name: Option<&str>) -> String {
    name.map_or("the default environment".to_owned(), |name| format!("the environment `{name}`"))
}

/// Makes the commands that a message suggests act on the same environment.
pub fn with_environment_flag(message: &str, environment: Option<&str>) -> String {
    let with_flag = |name| message.replace("`trueup ", &format!("`trueup -e {name} "));
    environment.map_or_else(|| message.to_owned(), with_flag)
}

/// Returns the innermost cause of an error, which is the part that an operator can act on.
pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or(&text).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_spelled_out() {
        assert_eq!(printable("a\x1b[2J\u{9b}\nü"), r"a\u{1b}[2J\u{9b}\nü");
    }

    #[test]
    fn only_colours_are_left_out() {
        assert_eq!(without_colours("\x1b[1;31mred\x1b[m\x1b[K \x1b[2J\x1b["), "red \x1b[2J\x1b[");
    }

    #[test]
    fn only_a_near_name_is_suggested() {
        let valid = ["instances", "command", "port"];
        assert_eq!(nearest("instnaces", valid), Some("instances"));
        assert_eq!(nearest("comm", valid), Some("command"));
        assert_eq!(nearest("replicas", valid), None);
    }

    #[test]
    fn shortening_counts_characters() {
        assert_eq!(shorten("ééé", 3), "ééé");
        assert_eq!(shorten("éééé", 3), "éé…");
    }
}
