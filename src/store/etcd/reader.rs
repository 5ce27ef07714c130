//! Lists keys in pages, all read at the same revision.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    client::{CallError, Client},
    layout::{self, MAX_OPS},
    wire::{self, Kind, Outcome, Read, Transaction},
};
use crate::{
    model::Revision,
    store::{Listing, Range, Result},
};

const PAGE: u64 = 1000;
/// With more ranges than this, whole groups of keys are read, and the unwanted ones dropped.
const SEPARATE_RANGES: usize = 8 * MAX_OPS;
/// How many times a list is tried if its revision gets compacted.
const TRIES: usize = 3;

/// A set of ranges, indexed for fast key lookup.
pub struct KeyFilter {
    keys: BTreeSet<String>,
    /// No prefix in this set starts with another.
    prefixes: BTreeSet<String>,
}

impl KeyFilter {
    pub fn new(ranges: &[Range]) -> Self {
        let mut key_filter = Self { keys: BTreeSet::new(), prefixes: BTreeSet::new() };
        let mut prefixes = BTreeSet::new();
        for range in ranges {
            match range {
                Range::Key(key) => key_filter.keys.insert(key.clone()),
                Range::Prefix(prefix) => prefixes.insert(prefix.clone()),
            };
        }
        for prefix in prefixes {
            if key_filter.prefixes.last().is_none_or(|last| !prefix.starts_with(last)) {
                key_filter.prefixes.insert(prefix);
            }
        }
        key_filter
    }

    pub fn passes(&self, key: &String) -> bool {
        let nearest = self.prefixes.range::<String, _>(..=key).next_back();
        self.keys.contains(key)
            || (nearest.is_some_and(|prefix| key.starts_with(prefix)) && key != layout::FORMAT_KEY)
    }
}

pub async fn list(client: &Client, ranges: &[Range], keys_only: bool) -> Result<Listing> {
    let mut listed = attempt(client, ranges, keys_only).await;
    for _ in 1..TRIES {
        if listed.as_ref().is_err_and(|error| error.says("compacted")) {
            listed = attempt(client, ranges, keys_only).await;
        }
    }
    listed.map_err(|error| client.error(error))
}

async fn attempt(client: &Client, ranges: &[Range], keys_only: bool) -> Result<Listing, CallError> {
    let root = &client.access.prefix;
    let mut spans: Vec<_> = if ranges.len() > SEPARATE_RANGES {
        layout::hulls(root, ranges, layout::group).into_values().collect()
    } else {
        ranges.iter().map(|range| layout::span(root, range)).collect()
    };
    if spans.is_empty() {
        // Read a dummy key, because only a read returns the revision.
        spans.push(layout::span(root, &Range::Key(String::new())));
    }
    let (key_filter, mut items, mut revision) = (KeyFilter::new(ranges), BTreeMap::new(), 0);
    while !spans.is_empty() {
        let batch = spans.split_off(spans.len().saturating_sub(MAX_OPS));
        let read = |(key, end): &layout::Span| {
            let (key, end) = (key.clone(), end.clone());
            Kind::Read(Read { key, end, limit: PAGE, revision, keys_only }).into()
        };
        let reads = Transaction { tests: Vec::new(), ops: batch.iter().map(read).collect() };
        let outcome: Outcome = client.call_idempotent(wire::TXN, reads).await?;
        if revision == 0 {
            revision = outcome.header.unwrap_or_default().revision;
        }
        for ((_, end), result) in batch.into_iter().zip(outcome.results) {
            let page = result.page.unwrap_or_default();
            if let Some(last) = page.pairs.last().filter(|_| page.more) {
                spans.push((wire::after(last.key.clone()), end));
            }
            let found = page.pairs.into_iter().filter_map(|pair| layout::item(root, pair));
            items.extend(
                found.filter(|it| key_filter.passes(&it.key)).map(|it| (it.key.clone(), it)),
            );
        }
    }
    Ok(Listing { revision: Revision(revision), items: items.into_values().collect() })
}
