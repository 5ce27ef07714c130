//! Replaces passwords with references to secrets, and collects the values that `.env` must get.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{
    node::Line,
    passwords,
    text::{END_OF_WORD, Text},
    variables::Uses,
};
use crate::{
    model::template::{self, Reference},
    secrets::dotenv::Variables,
};

const MAX_ADDED: usize = 1000;
/// The limit on the passwords that every text is searched for.
const MAX_KNOWN: usize = 200;
/// Passwords that mean something else wherever else they appear.
const COMMON_WORDS: [&str; 12] = [
    "admin",
    "debug",
    "default",
    "demo",
    "development",
    "example",
    "local",
    "password",
    "root",
    "secret",
    "test",
    "user",
];
/// Names that trueup, Compose or Docker would read from `.env` as settings.
const RESERVED: [&str; 3] = ["TRUEUP_", "COMPOSE_", "DOCKER_"];

pub struct Secrets<'a> {
    /// trueup's `.env`, as trueup reads it.
    existing: &'a Variables,
    uses: &'a BTreeMap<String, Uses>,
    /// The new secrets by name, each with its value and the line that had it.
    pub added: BTreeMap<String, (String, Line)>,
    /// The secret that was first given each value. Services that share a password share a secret.
    names: BTreeMap<String, String>,
    /// The passwords that are replaced wherever they appear.
    known: BTreeSet<String>,
}

/// Where a text is used.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub service: &'a str,
    /// The variable whose value the text is. `None` for a command.
    pub variable: Option<&'a str>,
    pub at: &'a Line,
}

impl<'a> Secrets<'a> {
    pub fn new(existing: &'a Variables, uses: &'a BTreeMap<String, Uses>) -> Self {
        let (added, names, known) = Default::default();
        Self { existing, uses, added, names, known }
    }

    /// Takes note of a variable that is a password, so that other texts can be searched for it.
    /// `is_ordinary` says whether the value is also a name, as when a user and its password are both
    /// `postgres`.
    pub fn learn(&mut self, text: &Text, place: Place, is_ordinary: bool) -> Result<(), String> {
        if place.variable.is_some_and(|name| passwords::is_password(name, &text.value)) {
            self.template(text, place)?;
            let is_ordinary = is_ordinary || COMMON_WORDS.contains(&&*text.value.to_lowercase());
            if !is_ordinary && text.value.len() >= 4 && self.known.len() < MAX_KNOWN {
                self.known.insert(text.value.clone());
            }
        }
        Ok(())
    }

    /// Returns whether a value for a field that takes no secrets has a password.
    pub fn is_in(&self, name: &str, text: &Text) -> bool {
        let mut spans = text.spans.iter().map(|it| (&it.variable, &text.value[it.range.clone()]));
        passwords::is_password(name, &text.value)
            || spans.any(|(name, value)| passwords::is_password(name, value))
            || !passwords::within(&text.value).is_empty()
            || !self.known_in(&text.value).is_empty()
    }

    /// Returns the template that gives exactly `text`.
    pub fn template(&mut self, text: &Text, place: Place) -> Result<String, String> {
        let (mut written, mut done) = (String::new(), 0);
        for range in self.ranges(text, place) {
            let before = text.spans.partition_point(|span| span.range.start < range.start);
            let span = text.spans.get(before).filter(|span| span.range == range);
            let is_whole = range.len() == text.value.len();
            let variable = span.map(|span| &*span.variable);
            let name = self.name(&text.value[range.clone()], variable, place, is_whole)?;
            written += &template::escaped(&text.value[done..range.start]);
            written += &Reference::Secret(name).to_string();
            done = range.end;
        }
        if self.added.len() > MAX_ADDED {
            return Err(too_many(place.at));
        }
        Ok(written + &template::escaped(&text.value[done..]))
    }

    /// Returns the parts to replace, in order. None overlaps another or spans two arguments.
    fn ranges(&self, text: &Text, place: Place) -> Vec<Range<usize>> {
        let value = text.value.as_str();
        let mut all = passwords::within(value);
        all.extend(self.known_in(value));
        all.extend(text.spans.iter().filter(|it| it.is_secret).map(|it| it.range.clone()));
        let is_password = place.variable.is_some_and(|name| passwords::is_password(name, value));
        // So many parts are not worth telling apart.
        if is_password || all.len() > MAX_KNOWN {
            all = Vec::from_iter(Some(0..value.len()));
        }
        let mut all: Vec<_> = all.into_iter().map(|range| widened(value, range)).collect();
        all.sort_by_key(|range| range.start);
        all.dedup_by(|next, kept| {
            let touches = next.start < kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
        let mut parts = Vec::new();
        for Range { mut start, end } in all {
            for word in value[start..end].split(END_OF_WORD) {
                parts.extend((!word.is_empty()).then_some(start..start + word.len()));
                start += word.len() + 1;
            }
        }
        parts
    }

    /// Finds the known passwords. One that could be an ordinary word counts only as a whole value.
    fn known_in(&self, text: &str) -> Vec<Range<usize>> {
        let is_gap = |c: char| c.is_whitespace() || "\0\"'=:@,;".contains(c);
        let mut found = Vec::new();
        for known in &self.known {
            let is_distinct = known.len() >= 8
                && known.contains(|c: char| !c.is_alphabetic() && c != '_' && c != '-');
            for (start, _) in text.match_indices(known).take(MAX_KNOWN + 1) {
                let (before, after) = (&text[..start], &text[start + known.len()..]);
                let starts = before.chars().next_back().is_none_or(is_gap);
                let ends = after.chars().next().is_none_or(|c| is_gap(c) && c != '=' && c != ':');
                found.extend(
                    (is_distinct || (starts && ends)).then_some(start..start + known.len()),
                );
            }
        }
        found
    }

    /// Returns the name of a secret with this value, and adds one if there is none.
    fn name(
        &mut self,
        value: &str,
        variable: Option<&str>,
        place: Place,
        is_whole: bool,
    ) -> Result<String, String> {
        let own = variable.filter(|name| self.can_hold(name, value));
        let name = if let Some(name) = own.or_else(|| self.names.get(value).map(String::as_str)) {
            name.to_owned()
        } else {
            let plain = variable.or(place.variable.filter(|_| is_whole)).map(identifier);
            let long = match (&plain, place.variable) {
                (Some(plain), _) => format!("{}_{plain}", place.service),
                (None, Some(name)) => format!("{name}_PASSWORD"),
                (None, None) => format!("{}_PASSWORD", place.service),
            };
            let long = match identifier(&long) {
                name if is_usable(&name) => name,
                name => format!("SECRET_{name}"),
            };
            let numbered = (2..2 * MAX_ADDED).map(|serial| format!("{long}_{serial}"));
            let mut names = plain.into_iter().chain([long.clone()]).chain(numbered);
            names.find(|name| self.can_hold(name, value)).ok_or_else(|| too_many(place.at))?
        };
        if !self.existing.contains_key(&name) {
            self.added.entry(name.clone()).or_insert_with(|| (value.to_owned(), place.at.clone()));
        }
        self.names.entry(value.to_owned()).or_insert_with(|| name.clone());
        Ok(name)
    }

    /// Returns whether the name has this value, or can get it without changing what Compose would
    /// make of the same files.
    fn can_hold(&self, name: &str, value: &str) -> bool {
        let held = self.existing.get(name).or(self.added.get(name).map(|(value, _)| value));
        let is_harmless = |uses: &Uses| uses.results.iter().all(|result| result == value);
        match held {
            _ if name.contains('.') => false,
            Some(held) => held == value,
            None => is_usable(name) && self.uses.get(name).is_none_or(is_harmless),
        }
    }
}

fn too_many(at: &Line) -> String {
    at.error("the files have more than 1,000 passwords; move them to .env")
}

fn identifier(name: &str) -> String {
    name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

fn is_usable(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !RESERVED.iter().any(|start| name.starts_with(start))
}

/// Widens a range where a reference would not do. A `$` before it would make it literal, and `plan`
/// refuses a secret that has a URL's own punctuation inside a URL.
fn widened(text: &str, Range { mut start, mut end }: Range<usize>) -> Range<usize> {
    let is_gap = |c: char| c.is_ascii_whitespace() || "\0\"'<>".contains(c);
    let word = text[..start].rfind(is_gap).map_or(0, |at| at + 1);
    let value = &text[start..end];
    let is_escape = |it: &str| it.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let punctuation = if text[word..start].contains('?') { "&#+" } else { "@/?#[]\\" };
    let is_unsafe = value.contains(|c: char| c.is_whitespace() || punctuation.contains(c))
        || !value.split('%').skip(1).all(is_escape);
    if is_unsafe && text[word..start].contains("://") {
        (start, end) = (word, text[end..].find(is_gap).map_or(text.len(), |at| end + at));
    }
    text[..start].trim_end_matches('$').len()..end
}
