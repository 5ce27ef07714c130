//! Fills in `$NAME`, `${NAME:-default}` and their relatives, as Compose does.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use super::{
    node::{Budget, Line},
    passwords,
    text::Text,
};

/// The limit on defaults inside defaults.
const MAX_DEPTH: usize = 16;
const UNREADABLE: &str = "write a variable as ${NAME} or ${NAME:-default}, and a literal $ as $$";

pub type Variables = BTreeMap<String, Text>;
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<Text>;

/// Fills in variables, and records how each was used.
#[derive(Default)]
pub struct Interpolator {
    pub budget: Budget,
    pub uses: RefCell<BTreeMap<String, Uses>>,
}

#[derive(Default)]
pub struct Uses {
    /// What the references to the variable gave.
    pub results: BTreeSet<String>,
    /// The first line at which it had neither a value nor a default.
    pub unset_at: Option<Line>,
    /// The first line at which its value was filled in, if that is no secret.
    pub copied_at: Option<Line>,
}

/// Marks `text` as the value of a variable. A value that is made from a secret keeps its own marks,
/// so that it refers to that secret.
pub fn value_of(name: &str, text: Text) -> Text {
    if text.has_secret() {
        return text;
    }
    Text::of_variable(&text.value, name, passwords::may_be_secret(name, &text.value))
}

impl Interpolator {
    pub fn fill(&self, text: &str, lookup: Lookup, at: &Line) -> Result<Text, String> {
        self.fill_at_depth(text, lookup, at, 0)
    }

    /// Returns the value for a name that stands alone, as in `environment: [TOKEN]`.
    pub fn passed_on(&self, name: &str, lookup: Lookup, at: &Line) -> Result<Option<Text>, String> {
        let found = lookup(name);
        self.record(name, found.as_ref(), found.as_ref().unwrap_or(&Text::default()), at)?;
        Ok(found)
    }

    fn fill_at_depth(
        &self,
        mut text: &str,
        lookup: Lookup,
        at: &Line,
        depth: usize,
    ) -> Result<Text, String> {
        let mut filled = Text::default();
        while let Some((before, after)) = text.split_once('$') {
            filled.value += before;
            let (inside, rest) = match after.strip_prefix('{') {
                Some(braced) => closed(braced).ok_or_else(|| at.error(UNREADABLE))?,
                None => after.split_at(name_length(after)),
            };
            text = rest;
            if inside.is_empty() && !after.starts_with('{') {
                filled.value.push('$');
                text = rest.strip_prefix('$').unwrap_or(rest);
            } else {
                filled.append(&self.reference(inside, lookup, at, depth)?);
            }
        }
        filled.value += text;
        Ok(filled)
    }

    fn reference(
        &self,
        inside: &str,
        lookup: Lookup,
        at: &Line,
        depth: usize,
    ) -> Result<Text, String> {
        let (name, operation) = inside.split_at(name_length(inside));
        if name.is_empty() || operation == ":" || depth > MAX_DEPTH {
            return Err(at.error(UNREADABLE));
        }
        let (found, operation) = match operation.strip_prefix(':') {
            Some(operation) => (lookup(name).filter(|it| !it.value.is_empty()), operation),
            None => (lookup(name), operation),
        };
        let (operator, word) = operation.split_at_checked(1).unwrap_or((operation, ""));
        let word = || self.fill_at_depth(word, lookup, at, depth + 1);
        let result = match (operator, &found) {
            ("" | "-" | "?", Some(value)) => value.clone(),
            ("", None) => {
                let mut uses = self.uses.borrow_mut();
                uses.entry(name.to_owned()).or_default().unset_at.get_or_insert(at.clone());
                Text::default()
            }
            ("-", None) => match word()? {
                default if default.has_secret() => default,
                Text { value, .. } => {
                    Text::of_variable(&value, name, passwords::is_password(name, &value))
                }
            },
            ("?", None) => {
                return Err(
                    at.error(format!("{name} is required; set it in .env or in your shell"))
                );
            }
            ("+", Some(_)) => word()?,
            ("+", None) => Text::default(),
            _ => return Err(at.error(UNREADABLE)),
        };
        self.record(name, found.as_ref(), &result, at)?;
        Ok(result)
    }

    fn record(
        &self,
        name: &str,
        found: Option<&Text>,
        result: &Text,
        at: &Line,
    ) -> Result<(), String> {
        self.budget.spend(result.size().max(found.map_or(0, Text::size)), at)?;
        let mut all = self.uses.borrow_mut();
        let uses = all.entry(name.to_owned()).or_default();
        uses.results.insert(result.value.clone());
        if found.is_some_and(|it| !it.has_secret()) {
            uses.copied_at.get_or_insert(at.clone());
        }
        Ok(())
    }
}

fn name_length(text: &str) -> usize {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return 0;
    }
    text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len())
}

/// Splits the text after a `{` at the brace that closes it. If they do not pair up, Compose takes
/// the last one.
fn closed(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    let paired = text.split_once(|c| {
        open += i32::from(c == '{') - i32::from(c == '}');
        open == 0
    });
    paired.or_else(|| text.rsplit_once('}'))
}
