//! Addresses: `kind.name`, and `kind.name[part]` for an instance or a route on one balancer.

use std::{cmp::Ordering, collections::BTreeSet, fmt, iter, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const LONGEST_NAME: usize = 100;
/// Longer than a name, because a part may be a name prefixed with its kind.
const LONGEST_PART: usize = 120;

/// Sorts by kind, name and part, so a record's parts follow it directly, indices in numeric order.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    text: Arc<str>,
    /// The first bytes of kind and name, packed in sort order. Decides most comparisons without
    /// reading the text.
    head: (u64, u32),
    dot: u16,
    name_end: u16,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("`{0}` is not an address: write kind.name, as in service.web")]
    Shape(String),
    #[error("`{0}` is not a valid name: use 1 to {LONGEST_NAME} letters, digits, `_` and `-`")]
    Name(String),
}

pub fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

fn checked(name: &str) -> Result<&str, AddressError> {
    checked_up_to(name, LONGEST_NAME)
}

fn checked_up_to(name: &str, longest: usize) -> Result<&str, AddressError> {
    if (1..=longest).contains(&name.len())
        && name.bytes().all(|byte| is_name_character(byte.into()))
    {
        Ok(name)
    } else {
        Err(AddressError::Name(name.to_owned()))
    }
}

impl Address {
    pub fn new(kind: &str, name: &str) -> Result<Self, AddressError> {
        Ok(Self::join(checked(kind)?, checked(name)?))
    }

    /// Returns an address with the valid name closest to `name` that is not in `taken`, and adds
    /// that name to `taken`.
    pub fn unused(
        kind: &str,
        name: &str,
        taken: &mut BTreeSet<String>,
    ) -> Result<Self, AddressError> {
        let plain = format!("{:.90}", name.replace(|c| !is_name_character(c), "-"));
        let mut own = plain.clone();
        for serial in 2.. {
            if taken.insert(own.clone()) {
                break;
            }
            own = format!("{plain}-{serial}");
        }
        Self::new(kind, &own)
    }

    /// Builds an address from hard-coded names, without validation.
    pub(super) fn known(kind: &'static str, name: &'static str) -> Self {
        Self::join(kind, name)
    }

    /// Returns a bound for range scans that sorts before every address of `kind`. It is not a valid
    /// address.
    pub fn before_all(kind: &str) -> Self {
        Self::join(kind, "")
    }

    fn join(kind: &str, name: &str) -> Self {
        Self::of([kind, ".", name].concat().into(), kind, name)
    }

    /// `text` begins with the kind and the name, whose lengths are within the limits.
    fn of(text: Arc<str>, kind: &str, name: &str) -> Self {
        let bytes = kind.bytes().chain([0]).chain(name.bytes()).chain(iter::repeat(0));
        let head = bytes.take(12).fold(0, |head, byte| head << 8 | u128::from(byte));
        #[expect(clippy::cast_possible_truncation, reason = "the head is split; names are short")]
        Self {
            head: ((head >> 32) as u64, head as u32),
            dot: kind.len() as u16,
            name_end: (kind.len() + 1 + name.len()) as u16,
            text,
        }
    }

    fn root_text(&self) -> &str {
        &self.text[..self.name_end.into()]
    }

    pub fn kind(&self) -> &str {
        &self.text[..self.dot.into()]
    }

    pub fn name(&self) -> &str {
        &self.root_text()[usize::from(self.dot) + 1..]
    }

    pub fn part(&self) -> Option<&str> {
        self.text[self.name_end.into()..].strip_prefix('[')?.strip_suffix(']')
    }

    pub fn index(&self) -> Option<u32> {
        self.part()?.parse().ok()
    }

    /// Returns the address of the record that this address belongs to: itself, without any part.
    pub fn root(&self) -> Self {
        match self.part() {
            Some(_) => Self::join(self.kind(), self.name()),
            None => self.clone(),
        }
    }

    pub fn is_within(&self, root: &Self) -> bool {
        self.root_text() == root.as_str()
    }

    pub fn with_part(&self, part: impl fmt::Display) -> Self {
        let text = format!("{}[{part}]", self.root_text()).into();
        Self { text, ..*self }
    }

    /// Returns a form such as `service.web.3`, which needs no quotes in a shell.
    pub fn file_stem(&self) -> String {
        self.text.trim_end_matches(']').replace('[', ".")
    }

    /// Returns the address without its kind, such as `web[3]`.
    pub fn short(&self) -> &str {
        &self.text[usize::from(self.dot) + 1..]
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl Ord for Address {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.head.cmp(&other.head).then_with(|| self.cmp_text(other))
    }
}

impl Address {
    fn cmp_text(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.text, &other.text) {
            return Ordering::Equal;
        }
        // If the kinds have the same length, two roots can be compared as plain text.
        let is_aligned = self.dot == other.dot;
        let [ours, theirs] = [self, other]
            .map(|it| &it.text.as_bytes()[..if is_aligned { it.name_end } else { it.dot }.into()]);
        ours.cmp(theirs).then_with(|| match (self.part(), other.part()) {
            (None, None) => Ordering::Equal,
            (ours, theirs) => (self.index(), ours).cmp(&(other.index(), theirs)),
        })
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
        let (name, part) = match rest.split_once('[') {
            Some((name, part)) => (name, Some(part.strip_suffix(']').ok_or_else(shape)?)),
            None => (rest, None),
        };
        let (kind, name) = (checked(kind)?, checked(name)?);
        part.map(|part| checked_up_to(part, LONGEST_PART)).transpose()?;
        Ok(Self::of(text.into(), kind, name))
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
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
    fn names_cannot_contain_separators() {
        for bad in ["web", "service.", ".web", "a.b.c", "a.b/c", "a.b[", "a.b[]", "a.b#1", "a.é"] {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }

    #[test]
    fn fuzzed_addresses_are_rejected_or_can_be_rebuilt_from_their_parts() {
        crate::fuzz::run(&["service.web", "service.web[12]", "route.a-b[host-a_1]"], |text| {
            let Ok(address) = text.parse::<Address>() else { return false };
            let root = Address::new(address.kind(), address.name()).unwrap();
            assert_eq!(address.part().map_or(root.clone(), |part| root.with_part(part)), address);
            assert!(root <= address && !address.file_stem().contains(['/', '[']));
            true
        });
    }

    proptest! {
        #[test]
        fn the_order_is_by_kind_name_index_and_part(
            texts in prop::array::uniform2(r"[a-]{1,3}\.(aaaaaaaa)?[a-]{1,3}(\[[0-2a]{1,2}\])?"),
        ) {
            let [a, b] = texts.map(|text| text.parse::<Address>().unwrap());
            let [first, second] = [&a, &b].map(|it| (it.kind(), it.name(), it.index(), it.part()));
            prop_assert_eq!(a.cmp(&b), first.cmp(&second));
        }

        #[test]
        fn whatever_parses_prints_the_same(text in r"[a-cé0-2._\[\]-]{0,10}") {
            if let Ok(address) = text.parse::<Address>() {
                prop_assert_eq!(address.to_string(), text);
                prop_assert!(address.is_within(&address.root()));
            }
        }
    }
}
