//! Expands `${NAME}` and `$NAME` in an `env_file`.
//!
//! A name is looked up in the record's own variables, then earlier lines, then trueup's `.env`,
//! then the program's other variables. The first and last are known only when the program starts.
//! Until then the value contains a marker: NUL, the sign of a [`Mark`], the name, `=`, the fallback
//! text, NUL and `}`. The parser refuses NUL, so markers are unambiguous.

use super::dotenv::{self, NO_ASSIGNMENT, Piece, Variables, escaped, may_stand_alone};
use crate::os::launch::INHERITED;

/// The maximum nesting depth of defaults.
const MAX_DEPTH: usize = 16;
/// The maximum total size in bytes of the values substituted for a file's markers. No real
/// environment is this large.
const MAX_SUBSTITUTED: usize = 8 << 20;

/// Reads files in order. A later file may use and override the variables of earlier ones.
pub struct Expander {
    pub variables: Variables,
    dotenv: Variables,
    /// The remaining budget for expanded references, in bytes.
    room: u64,
}

fn name_length(text: &str, more: &str) -> usize {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_' || more.contains(c);
    let length = text.find(|c| !is_in_name(c)).unwrap_or(text.len());
    if text.starts_with(|c: char| c.is_ascii_digit()) { 0 } else { length }
}

/// Splits text that starts with `{` into the part up to the matching `}`, and the rest.
fn in_braces(text: &str) -> Option<(&str, &str)> {
    let mut depth = 0;
    let is_end = |c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        c == '}' && depth < 0
    };
    text.strip_prefix('{')?.split_once(is_end)
}

#[derive(Clone, Copy)]
#[repr(u8)]
enum Mark {
    /// The name has not been set so far.
    Required = b'{',
    WithDefault = b'[',
    /// A file has set the name, and only the record can override it.
    Set = b'(',
}

impl Mark {
    fn of(self, name: &str, text: &str) -> String {
        match self {
            // An empty value gets no marker, so that a later `:-` sees it as empty.
            Self::Set if text.is_empty() => String::new(),
            _ => format!("\0{}{name}={text}\0}}", char::from(self as u8)),
        }
    }

    fn is(self, sign: &str) -> bool {
        sign.as_bytes() == [self as u8]
    }
}

impl Expander {
    pub fn new(dotenv: Variables) -> Self {
        Self { variables: Variables::new(), dotenv, room: dotenv::LARGEST }
    }

    /// Reads one file. Errors start with the line number.
    pub fn read(&mut self, text: &str) -> Result<(), String> {
        dotenv::for_each(text, |name, pieces| {
            let value = match (pieces, self.dotenv.get(name)) {
                (Some(pieces), _) => {
                    pieces.into_iter().map(|it| self.piece(it)).collect::<Result<_, _>>()?
                }
                (None, Some(value)) => value.clone(),
                (None, None) if may_stand_alone(name) => return Ok(()),
                (None, None) => return Err(NO_ASSIGNMENT.to_owned()),
            };
            self.variables.insert(name.to_owned(), value);
            Ok(())
        })
    }

    fn piece(&mut self, piece: Piece) -> Result<String, String> {
        match piece {
            Piece::Unquoted(text) => self.expand(text, false, 0),
            Piece::Double(text) => self.expand(text, true, 0),
            Piece::Single(text) => Ok(text),
            Piece::Backticks(text) => Ok(text.to_owned()),
        }
    }

    fn take_room(&mut self, value: Option<String>) -> Result<Option<String>, String> {
        let left = self.room.checked_sub(value.as_ref().map_or(0, |it| it.len() as u64));
        self.room = left.ok_or("references expand to more than 4 MiB")?;
        Ok(value)
    }

    /// Expands references in `text`. `$$`, and a `$` that starts no reference, are kept literally,
    /// because both are common in passwords.
    fn expand(&mut self, mut text: &str, is_quoted: bool, depth: usize) -> Result<String, String> {
        let mut value = String::new();
        while let Some(at) = text.find(['\\', '$']) {
            let (sign, after) = text[at..].split_at(1);
            value += &text[..at];
            let meant = after.chars().next().and_then(escaped).filter(|&c| is_quoted || c == '$');
            let replaced = match (sign, meant) {
                ("\\", meant) => meant.map(|c| (c.to_string(), &after[1..])),
                _ if after.starts_with('$') => Some(("$$".to_owned(), &after[1..])),
                _ => self.reference(after, is_quoted, depth)?,
            };
            let (written, rest) = replaced.unwrap_or((sign.to_owned(), after));
            (value, text) = (value + &written, rest);
        }
        Ok(value + text)
    }

    /// Expands the reference that follows a `$`, and returns its value with the remaining text.
    fn reference<'a>(
        &mut self,
        text: &'a str,
        is_quoted: bool,
        depth: usize,
    ) -> Result<Option<(String, &'a str)>, String> {
        if !text.starts_with('{') {
            let (name, rest) = text.split_at(name_length(text, ""));
            let is_set_later = INHERITED.contains(&name) || ["PORT", "INSTANCE"].contains(&name);
            let later = || is_set_later.then(|| Mark::WithDefault.of(name, &format!("${name}")));
            let value = self.take_room(self.variables.get(name).cloned())?;
            return Ok(value
                .map(|it| Mark::Set.of(name, &it))
                .or_else(later)
                .map(|value| (value, rest)));
        }
        if name_length(&text[1..], "") == 0 {
            return Ok(None);
        }
        let unreadable =
            "write a reference as ${NAME} or ${NAME:-default}, or put the value in single quotes";
        let (inside, rest) = in_braces(text).filter(|_| depth < MAX_DEPTH).ok_or(unreadable)?;
        let (name, operation) = inside.split_at(name_length(inside, "."));
        let found = self.take_room(self.variables.get(name).or(self.dotenv.get(name)).cloned())?;
        let is_known = found.is_some();
        let (found, operation) = match operation.strip_prefix(':') {
            Some(operation) => (found.filter(|value| !value.is_empty()), operation),
            None => (found, operation),
        };
        let (operator, word) = operation.split_at_checked(1).unwrap_or((operation, ""));
        let value = match (operator, found) {
            ("" | "-" | "=" | "?", Some(value)) => Mark::Set.of(name, &value),
            ("", None) => Mark::Required.of(name, ""),
            ("-" | "=", None) => {
                let default = self.expand(word, is_quoted, depth + 1)?;
                let value = if is_known { Mark::Set } else { Mark::WithDefault }.of(name, &default);
                if operator == "=" {
                    self.variables.insert(name.to_owned(), value.clone());
                }
                value
            }
            ("?", None) => return Err(format!("{name} is required but not set")),
            ("+", Some(_)) => self.expand(word, is_quoted, depth + 1)?,
            ("+", None) => String::new(),
            _ => return Err(unreadable.to_owned()),
        };
        Ok(Some((value, rest)))
    }
}

/// Resolves the markers without any variables from a record or program.
pub fn alone(mut variables: Variables) -> Variables {
    complete(&mut variables, &Variables::new(), |_| None);
    variables
}

/// Replaces markers with values from `stated`, or else from `lookup`. Returns the names that had
/// neither a value nor a default.
pub fn complete(
    variables: &mut Variables,
    stated: &Variables,
    lookup: impl Fn(&str) -> Option<String>,
) -> Vec<String> {
    let (mut unset, mut filled_in) = (Vec::new(), 0);
    for value in variables.values_mut().filter(|value| value.contains('\0')) {
        let marked = std::mem::take(value);
        let (mut pieces, mut open) = (marked.split('\0'), Vec::new());
        value.extend(pieces.next());
        for (sign, text) in pieces.filter_map(|piece| piece.split_at_checked(1)) {
            if let Some((name, default)) = text.split_once('=').filter(|_| sign != "}") {
                open.push((name, sign, value.len()));
                *value += default;
                continue;
            }
            if let Some((name, sign, start)) = open.pop() {
                let other = || (!Mark::Set.is(sign)).then(|| lookup(name)).flatten();
                let found = stated.get(name).cloned().or_else(other);
                match found.filter(|found| !Mark::WithDefault.is(sign) || !found.is_empty()) {
                    Some(found) if filled_in < MAX_SUBSTITUTED => {
                        filled_in += found.len();
                        value.replace_range(start.., &found);
                    }
                    None if Mark::Required.is(sign) => unset.push(name.to_owned()),
                    _ => {}
                }
            }
            *value += text;
        }
    }
    unset.sort();
    unset.dedup();
    unset
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<(Variables, Vec<String>), String> {
        let mut expander = Expander::new([("SHARED".to_owned(), "a$b".to_owned())].into());
        expander.read(text)?;
        let own = |name: &str| ["PORT", "HOME"].contains(&name).then(|| name.to_lowercase());
        let unset = complete(&mut expander.variables, &[("DB".into(), "prod".into())].into(), own);
        Ok((expander.variables, unset))
    }

    #[test]
    fn values_are_read_as_the_loaders_of_laravel_symfony_node_and_compose_read_them() {
        for (written, meant) in [
            (r#"A="${SITE} team""#, "Shop team"),
            ("A=$SITE/${SITE}s", "Shop/Shops"),
            ("A='${SITE}'", "${SITE}"),
            (r#"A="\${SITE} \\$SITE""#, r"${SITE} \Shop"),
            (r"A=\$SITE\n", r"$SITE\n"),
            ("A=pa$$word", "pa$$word"),
            ("A=pa$$SITE", "pa$$SITE"),
            ("A=$2y$10$abc$", "$2y$10$abc$"),
            ("A=${SHARED} $SHARED", "a$b $SHARED"),
            ("A=${EMPTY:-a}${EMPTY-b}${NONE-c}${SITE:-d}", "acShop"),
            ("A=${SITE:+a}${EMPTY:+b}${EMPTY+c}${NONE+d}", "ac"),
            ("B=${C:=c}\nA=${C}", "c"),
            ("A=${NONE:-${HOME}/${SITE}}:${PORT:-80}", "home/Shop:port"),
            ("A=$HOME/bin", "home/bin"),
            ("A=1\nA=${A}2", "12"),
            ("DB=local\nB=${DB}\nA=$B/$DB", "prod/prod"),
            ("HOME=own\nA=${HOME}", "own"),
            ("FLAG\nexport OTHER\nA=${FLAG-unset}", "unset"),
            ("a.b=1\nA=${a.b}", "1"),
            ("A: yaml # style", "yaml"),
            ("A=`it's \"so\"\n$SITE`", "it's \"so\"\n$SITE"),
            (r#"A="{"a": "$SITE"}" # json"#, r#"{"a": "Shop"}"#),
            (r"A='Let\'s go'", "Let's go"),
            (r"A='C:\dir\'", r"C:\dir\"),
            (r#"A='it'\''s '"$SITE""#, "it's Shop"),
            ("A=\"a\"# note", "a"),
            ("HOME\nSHARED\nA=$SHARED", "a$b"),
        ] {
            let (variables, unset) = read(&format!("SITE=Shop\nEMPTY=\n{written}\nZ=z")).unwrap();
            assert_eq!(
                (&*variables["A"], &*variables["Z"], unset.len()),
                (meant, "z", 0),
                "{written}"
            );
        }
    }

    #[test]
    fn a_name_that_nothing_sets_is_empty_and_is_reported() {
        let (variables, unset) = read("A=<${NONE}${OTHER:-}>").unwrap();
        assert_eq!((&*variables["A"], unset), ("<>", vec!["NONE".to_owned()]));
    }

    #[test]
    fn mistakes_give_their_line() {
        let doubling = (0..40).map(|_| "A=$A$A\n").collect::<String>();
        for (text, why) in [
            ("\noops", "2: write NAME=value"),
            ("A=${B:?}", "1: B is required"),
            ("A=${B", "1: write a reference"),
            ("A=${B/x/y}", "1: write a reference"),
            ("A\u{200b}=1", "zero-width space"),
            (&format!("A=a\n{doubling}"), "more than 4 MiB"),
            (&format!("A={}{}", "${B:-".repeat(9999), "}".repeat(9999)), "1: write a reference"),
        ] {
            assert!(read(text).unwrap_err().contains(why), "{text:.40}");
        }
    }

    #[test]
    fn fuzzed_files_leave_no_mark_and_no_error_quotes_a_value() {
        crate::fuzz::run(
            &["A=hunter2\nB=\"${A}\\$ ${C:-${PORT}é}\"\nD='x'\"$B\"\nE=`y`"],
            |text| {
                let read = read(&text.replace('\0', ""))
                    .inspect_err(|why| assert!(!why.contains("hunter2")));
                read.is_ok_and(|(variables, _)| {
                    assert!(variables.values().all(|value| !value.contains('\0')));
                    true
                })
            },
        );
    }
}
