//! Addresses: `kind.name`, and `kind.name[part]` for an instance or a route on one balancer.

use std::{cmp::Ordering, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

const LONGEST_NAME: usize = 100;
/// A part may be a name with its kind before it.
const LONGEST_PART: usize = 120;

/// Sorts by kind, name and part, so a record's parts follow it directly, indices in numeric order.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    text: Arc<str>,
    dot: usize,
    name_end: usize,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("`{0}` is not an address: write kind.name, as in service.web")]
    Shape(String),
    #[error("`{0}` is not a valid name: use 1 to {LONGEST_NAME} letters, digits, `_` and `-`")]
    Name(String),
}

fn checked(name: &str) -> Result<&str, AddressError> {
    checked_up_to(name, LONGEST_NAME)
}

fn checked_up_to(name: &str, longest: usize) -> Result<&str, AddressError> {
    let plain = |c: u8| c.is_ascii_alphanumeric() || c == b'_' || c == b'-';
    if (1..=longest).contains(&name.len()) && name.bytes().all(plain) {
        Ok(name)
    } else {
        Err(AddressError::Name(name.to_owned()))
    }
}

impl Address {
    pub fn new(kind: &str, name: &str) -> Result<Self, AddressError> {
        Ok(Self::join(checked(kind)?, checked(name)?))
    }

    /// Of names that the code itself gives.
    pub(super) fn known(kind: &'static str, name: &'static str) -> Self {
        Self::join(kind, name)
    }

    /// Sorts before every address of `kind`; a bound for range scans, and no real address.
    pub fn before_all(kind: &str) -> Self {
        Self::join(kind, "")
    }

    fn join(kind: &str, name: &str) -> Self {
        let text: Arc<str> = format!("{kind}.{name}").into();
        Self { dot: kind.len(), name_end: text.len(), text }
    }

    pub fn kind(&self) -> &str {
        &self.text[..self.dot]
    }

    pub fn name(&self) -> &str {
        &self.text[self.dot + 1..self.name_end]
    }

    pub fn part(&self) -> Option<&str> {
        self.text[self.name_end..].strip_prefix('[')?.strip_suffix(']')
    }

    pub fn index(&self) -> Option<u32> {
        self.part()?.parse().ok()
    }

    /// The record that this address belongs to: itself, less any part.
    pub fn root(&self) -> Self {
        match self.part() {
            Some(_) => Self::join(self.kind(), self.name()),
            None => self.clone(),
        }
    }

    pub fn is_within(&self, root: &Self) -> bool {
        self.text[..self.name_end] == *root.text
    }

    pub fn with_part(&self, part: impl fmt::Display) -> Self {
        let text = format!("{}[{part}]", &self.text[..self.name_end]).into();
        Self { text, ..*self }
    }

    /// `service.web.3`, which needs no quotes in a shell.
    pub fn file_stem(&self) -> String {
        self.text.trim_end_matches(']').replace('[', ".")
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl Ord for Address {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.kind(), self.name())
            .cmp(&(other.kind(), other.name()))
            .then_with(|| (self.index(), self.part()).cmp(&(other.index(), other.part())))
    }
}

impl PartialOrd for Address {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let shape = || AddressError::Shape(text.to_owned());
        let (kind, rest) = text.split_once('.').ok_or_else(shape)?;
        let Some((name, part)) = rest.split_once('[') else {
            return Self::new(kind, rest);
        };
        let part = part.strip_suffix(']').ok_or_else(shape)?;
        Ok(Self::new(kind, name)?.with_part(checked_up_to(part, LONGEST_PART)?))
    }
}

impl TryFrom<String> for Address {
    type Error = AddressError;

    fn try_from(text: String) -> Result<Self, AddressError> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.text.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn parts_follow_their_record_in_numeric_order() {
        let sorted = ["service.web", "service.web[2]", "service.web[10]", "service.web-2"];
        let mut addresses: Vec<Address> = sorted.iter().rev().map(|a| a.parse().unwrap()).collect();
        addresses.sort();
        assert_eq!(addresses.iter().map(Address::as_str).collect::<Vec<_>>(), sorted);
    }

    #[test]
    fn names_cannot_hold_separators() {
        for bad in ["web", "service.", ".web", "a.b.c", "a.b/c", "a.b[", "a.b[]", "a.b#1", "a.é"] {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_prints_the_same(text in r"[a-cé0-2._\[\]-]{0,10}") {
            if let Ok(address) = text.parse::<Address>() {
                prop_assert_eq!(address.to_string(), text);
                prop_assert!(address.is_within(&address.root()));
            }
        }
    }
}
