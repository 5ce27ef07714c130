//! How the store's keys lie in etcd: each under the stack's prefix, beside the back end's own marks.

use std::collections::BTreeMap;

use super::wire::{self, Pair};
use crate::{
    model::Revision,
    store::{Item, Range},
};

/// Compares, or operations, in one of etcd's transactions.
pub const MOST_OPS: usize = 128;

/// Followed by a group's name. It is put whenever a key of that group is removed, which no
/// compare over a range would notice otherwise.
const REMOVALS: &str = "~removed/";

/// From a key up to, and not including, another.
pub type Span = (Vec<u8>, Vec<u8>);

pub fn key(root: &str, key: &str) -> Vec<u8> {
    [root, key].concat().into_bytes()
}

pub fn removals(root: &str, group: &str) -> Vec<u8> {
    [root, REMOVALS, group].concat().into_bytes()
}

pub fn span(root: &str, range: &Range) -> Span {
    match range {
        Range::Key(only) => (key(root, only), wire::after(key(root, only))),
        Range::Prefix(prefix) => (key(root, prefix), wire::past(key(root, prefix))),
    }
}

pub fn item(root: &str, Pair { key, revision, value }: Pair) -> Option<Item> {
    let key = str::from_utf8(&key).ok()?.strip_prefix(root)?;
    let item = || Item { key: key.to_owned(), value, revision: Revision(revision) };
    (!key.starts_with(REMOVALS)).then(item)
}

/// `entry/`, or nothing for a key with no slash.
pub fn section(key: &str) -> &str {
    &key[..key.find('/').map_or(0, |slash| slash + 1)]
}

/// `entry/service.`, or the section where no kind follows it. There are few groups.
pub fn group(key: &str) -> &str {
    let section = section(key);
    let rest = &key[section.len()..];
    match rest.find(|c: char| !c.is_ascii_lowercase()) {
        Some(end) if !section.is_empty() && rest[end..].starts_with(['.', '/']) => {
            &key[..=section.len() + end]
        }
        _ => section,
    }
}

/// The smallest span around the ranges that share a name.
pub fn hulls<'a>(
    root: &str,
    ranges: &'a [Range],
    name: fn(&str) -> &str,
) -> BTreeMap<&'a str, Span> {
    let mut hulls = BTreeMap::<_, Span>::new();
    for range in ranges {
        let (Range::Key(text) | Range::Prefix(text)) = range;
        let (first, end) = span(root, range);
        let name = if section(text).is_empty() { text } else { name(text) };
        let hull = hulls.entry(name).or_insert_with(|| (first.clone(), end.clone()));
        *hull = (first.min(hull.0.clone()), end.max(hull.1.clone()));
    }
    hulls
}
