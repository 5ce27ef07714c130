//! Parses `.env` files, accepting the syntax of Laravel, Symfony, Node and Compose. Errors never
//! quote the file.
//!
//! Nothing is expanded in trueup's own `.env`, so a password may contain `$`, and a command and the
//! agent read the same value whatever their environments. [`super::expansion`] handles `env_file`s.

use std::{collections::BTreeMap, env, fs, path::Path};

use crate::{
    model::{
        is_name_character,
        text::{look_alike_in, root_cause},
    },
    os::{Folder, text_file},
};

pub const LARGEST: u64 = 4 << 20;

pub const NO_ASSIGNMENT: &str = "write NAME=value";

pub type Variables = BTreeMap<String, String>;

/// Reads the environment's `.env`. A missing file counts as empty.
pub fn read(folder: &Folder) -> Result<Variables, String> {
    if let Ok(false) = fs::exists(folder.dotenv()) {
        return Ok(Variables::new());
    }
    let name = folder.dotenv_name();
    parse(&load(folder, name.as_ref())?).map_err(|mistake| format!("{name}:{mistake}"))
}

/// Returns a setting from the file, or else from the environment. An empty value counts as unset.
pub fn setting(file: &Variables, name: &str) -> Option<String> {
    file.get(name).cloned().or_else(|| env::var(name).ok()).filter(|value| !value.is_empty())
}

pub fn load(folder: &Folder, name: &Path) -> Result<String, String> {
    let name = &folder.env_file(name);
    text_file::read(&folder.root().join(name), LARGEST)
        .map_err(|error| format!("cannot read {}: {}", name.display(), root_cause(&error)))
}

/// One quoted or unquoted segment of a value, without its quotes.
pub(super) enum Piece<'a> {
    Unquoted(&'a str),
    Single(String),
    Double(&'a str),
    Backticks(&'a str),
}

/// Calls `take` with each name and its value, which is `None` if the line has only a name. Errors
/// start with the line number.
pub(super) fn for_each<'a>(
    text: &'a str,
    mut take: impl FnMut(&'a str, Option<Vec<Piece<'a>>>) -> Result<(), String>,
) -> Result<(), String> {
    // No environment variable can hold one, and `expansion` uses it as a marker.
    if let Some((before, _)) = text.split_once('\0') {
        return Err(format!(
            "{}: has a NUL byte; save the file as UTF-8",
            before.split('\n').count()
        ));
    }
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (line, after) = rest.split_once('\n').unwrap_or((rest, ""));
        let mut assign = || {
            let (name, start) = name_in(line)?;
            let value = start.map(|start| value(&rest[start..])).transpose()?;
            let next = value.as_ref().map_or(after, |(_, next)| next);
            take(name, value.map(|(pieces, _)| pieces)).map(|()| next)
        };
        let next = if line.starts_with('#') { Ok(after) } else { assign() };
        let number = || text[..text.len() - rest.len()].matches('\n').count() + 1;
        rest = next.map_err(|why| format!("{}: {why}", number()))?.trim_start();
    }
    Ok(())
}

/// Returns the name that a line assigns, and the offset of its value.
fn name_in(line: &str) -> Result<(&str, Option<usize>), String> {
    // Node and Compose also accept `NAME: value`. Requiring capitals distinguishes that from a
    // sentence.
    let colon = line.find(": ").filter(|&at| !line[..at].contains(|c: char| c.is_lowercase()));
    let sign = [line.find('='), colon].into_iter().flatten().min();
    let left = sign.map_or(uncommented(line), |at| &line[..at]);
    let exported = left.strip_prefix("export");
    let exported = exported.filter(|rest| rest.starts_with([' ', '\t']) && !rest.trim().is_empty());
    let name = exported.unwrap_or(left).trim();
    if name.is_empty() || !name.chars().all(|c| is_name_character(c) || c == '.') {
        return Err([NO_ASSIGNMENT, &look_alike_in(left)].concat());
    }
    Ok((name, sign.map(|at| at + 1)))
}

/// Parses the value at the start of `text`, and returns it with the remaining lines.
fn value(text: &str) -> Result<(Vec<Piece<'_>>, &str), String> {
    let (line, after) = text.split_once('\n').unwrap_or((text, ""));
    let start = &text[line.len() - line.trim_start().len()..];
    let in_backticks = start.strip_prefix('`').and_then(|inside| inside.split_once('`'));
    match in_backticks.and_then(|(inside, rest)| Some((inside, next_lines(rest)?))) {
        Some((inside, next)) => Ok((vec![Piece::Backticks(inside)], next)),
        None if start.starts_with(['"', '\'']) => quoted(start),
        None => Ok((vec![Piece::Unquoted(uncommented(line))], after)),
    }
}

/// Returns the text after the current line, or `None` if the rest of that line is more than a
/// comment.
fn next_lines(rest: &str) -> Option<&str> {
    let (tail, following) = rest.split_once('\n').unwrap_or((rest, ""));
    (tail.starts_with('#') || uncommented(tail).is_empty()).then_some(following)
}

fn quoted(text: &str) -> Result<(Vec<Piece<'_>>, &str), String> {
    let (mut pieces, mut rest) = (Vec::new(), text);
    loop {
        let piece;
        (piece, rest) = if let Some(inside) = rest.strip_prefix('"') {
            let mut is_escaped = false;
            let is_end = |c| {
                let ends = c == '"' && !is_escaped;
                is_escaped = c == '\\' && !is_escaped;
                ends
            };
            let (inside, rest) = inside.split_once(is_end).ok_or("a quote is never closed")?;
            (Piece::Double(inside), rest)
        } else if let Some(inside) = rest.strip_prefix('\'') {
            let (inside, rest) = inside.split_once('\'').ok_or("a quote is never closed")?;
            (Piece::Single(inside.to_owned()), rest)
        } else if let Some(rest) = rest.strip_prefix(r"\'") {
            (Piece::Single("'".to_owned()), rest)
        } else if let Some(next) = next_lines(rest) {
            return Ok((pieces, next));
        } else {
            let is_inner = !rest.starts_with(char::is_whitespace);
            let whole = is_inner.then(|| with_inner_quotes(text)).flatten();
            return Ok(whole.ok_or("unexpected text after the closing quote")?);
        };
        pieces.push(piece);
    }
}

/// Reads up to the line's last matching quote, as Node does for `"{"a": 1}"` and Compose for
/// `'it\'s'`.
fn with_inner_quotes(text: &str) -> Option<(Vec<Piece<'_>>, &str)> {
    let (quote, line) = text.lines().next()?.split_at(1);
    let inside = &line[..line.rfind(quote)?];
    let piece = if quote == "'" {
        Piece::Single(inside.replace(r"\'", "'"))
    } else {
        Piece::Double(inside)
    };
    Some((vec![piece], next_lines(&text[inside.len() + 2..])?))
}

fn uncommented(text: &str) -> &str {
    let comment = [" #", "\t#"].iter().filter_map(|start| text.find(start)).min();
    text[..comment.unwrap_or(text.len())].trim()
}

/// Returns the character that a backslash followed by `c` means in double quotes, if any.
pub(super) fn escaped(c: char) -> Option<char> {
    match c {
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        '"' | '\\' | '$' => Some(c),
        _ => None,
    }
}

/// Writes a value so that [`parse`] reads it back unchanged.
pub fn written(value: &str) -> String {
    let escapes = [('\\', r"\\"), ('"', "\\\""), ('$', r"\$"), ('\n', r"\n"), ('\r', r"\r")];
    format!("\"{}\"", escapes.iter().fold(value.to_owned(), |text, (c, it)| text.replace(*c, it)))
}

fn unescaped(mut text: &str) -> String {
    let mut value = String::new();
    while let Some((before, after)) = text.split_once('\\') {
        let meant = after.chars().next().and_then(escaped);
        value += before;
        value.push(meant.unwrap_or('\\'));
        text = &after[usize::from(meant.is_some())..];
    }
    value + text
}

/// Parses a file without expanding references.
pub fn parse(text: &str) -> Result<Variables, String> {
    let literal = |piece| match piece {
        Piece::Unquoted(text) => text.to_owned(),
        Piece::Single(text) => text,
        Piece::Double(text) => unescaped(text),
        Piece::Backticks(text) => format!("`{text}`"),
    };
    let mut values = Variables::new();
    for_each(text, |name, value| {
        match value {
            Some(pieces) => {
                drop(values.insert(name.into(), pieces.into_iter().map(literal).collect()));
            }
            None if may_stand_alone(name) => {}
            None => return Err(NO_ASSIGNMENT.to_owned()),
        }
        Ok(())
    })?;
    Ok(values)
}

/// Returns whether a line may consist of just this name. Compose and Laravel accept such a line and
/// set nothing. A word that is not in capitals is more likely a typo, or a stray line of a value.
pub(super) fn may_stand_alone(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_uppercase())
        && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn files_are_read_as_people_write_them() {
        let text = "# a note\nexport A = pa$$w#rd # why\n\nB='x \\n\ny' # two lines\nC=\"q\\\"\\n\"\nD=\nE=a=b";
        let expected =
            [("A", "pa$$w#rd"), ("B", "x \\n\ny"), ("C", "q\"\n"), ("D", ""), ("E", "a=b")];
        assert_eq!(parse(text).unwrap(), expected.map(|(k, v)| (k.into(), v.into())).into());
    }

    #[test]
    fn a_mistake_gives_its_line_and_none_of_its_text() {
        assert_eq!(parse("A=1\n\nhunter2").unwrap_err(), "3: write NAME=value");
        assert_eq!(parse("A='hunter2\nB=1").unwrap_err(), "1: a quote is never closed");
        assert!(parse("A=1\nB=hunter\x002").unwrap_err().starts_with("2: has a NUL byte"));
    }

    #[test]
    fn fuzzed_files_are_refused_unquoted_or_read_the_same_when_written_again() {
        crate::fuzz::run(
            &["# a\nexport A-B = hunter2 # b\nC='x\ny'\nD=\"\\n\\\"\" # c\nE="],
            |text| {
                let read = parse(text).inspect_err(|error| assert!(!error.contains("hunter2")));
                let Ok(values) = read else { return false };
                let line = |(name, value): (&String, &String)| {
                    format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
                };
                let again: Vec<_> = values.iter().map(line).collect();
                assert_eq!(parse(&again.join("\n")).unwrap(), values);
                true
            },
        );
    }

    proptest! {
        #[test]
        fn any_quoted_value_comes_back(value in r#"[a "'\\$#=é\n]{0,12}"#) {
            let quoted = value.replace('\\', r"\\").replace('"', "\\\"");
            prop_assert_eq!(&parse(&format!("A= \"{quoted}\"\nB=1")).unwrap()["A"], &value);
        }
    }
}
