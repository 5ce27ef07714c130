//! Checks the invariants that records and snapshot must satisfy after every commit, independently
//! of the code that writes them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::graph;
use crate::{
    model::{Address, Entry, Record, StepStatus},
    store::{Item, keys},
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Flaw {
    pub kind: FlawKind,
    pub address: Option<Address>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FlawKind {
    DuplicateAddress,
    MissingParent,
    MissingDependency,
    MissingBalancer,
    Cycle,
    BadHash,
    BadSpec,
    BadStep,
    TwoOwners,
    BadIndex,
    Damaged,
}

impl Flaw {
    pub fn at(address: &Address, kind: FlawKind, message: impl Into<String>) -> Self {
        Self { kind, address: Some(address.clone()), message: message.into() }
    }
}

impl std::fmt::Display for Flaw {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.address.iter().try_for_each(|address| write!(f, "{address}: "))?;
        f.write_str(&self.message)
    }
}

type Edges = BTreeMap<Address, BTreeSet<Address>>;

/// Returns every violation, not only the first. `missing` gives the flaw kind and the noun for a
/// dangling edge to an address.
pub fn flaws(
    records: &[&Record],
    entries: &[&Entry],
    missing: impl Fn(&Address) -> (FlawKind, &'static str),
) -> Vec<Flaw> {
    let mut found = Vec::new();
    for (edges, noun) in
        [(of_records(records, &mut found), "record"), (of_entries(entries, &mut found), "resource")]
    {
        for (address, needs) in &edges {
            for need in needs.iter().filter(|need| !edges.contains_key(need)) {
                let (kind, word) = missing(need);
                let message =
                    format!("missing {word}: the {noun} needs {need}, which has no {noun}");
                found.push(Flaw::at(address, kind, message));
            }
        }
        for cycle in graph::order(&edges).err().into_iter().flatten() {
            let message = format!("cycle among {noun}s: {}", cycle.path());
            found.push(Flaw { kind: FlawKind::Cycle, address: cycle.0.first().cloned(), message });
        }
    }
    found
}

fn of_records(records: &[&Record], found: &mut Vec<Flaw>) -> Edges {
    let mut edges = Edges::new();
    for Record { address, spec, hash, dependencies, .. } in records {
        if edges.contains_key(address) {
            let message = "duplicate address: it has two records";
            found.push(Flaw::at(address, FlawKind::DuplicateAddress, message));
        }
        edges.entry(address.clone()).or_default().extend(dependencies.iter().cloned());
        let real = Record::hash_of(spec);
        if real != *hash {
            let message =
                format!("bad hash: the record says {hash:.12}, and its spec gives {real}");
            found.push(Flaw::at(address, FlawKind::BadHash, message));
        }
    }
    edges
}

fn of_entries(entries: &[&Entry], found: &mut Vec<Flaw>) -> Edges {
    let mut copies: BTreeMap<&Address, Vec<&Entry>> = BTreeMap::new();
    let mut owners = BTreeMap::new();
    for &entry in entries {
        let address = &entry.address;
        copies.entry(address).or_default().push(entry);
        let Some((key, thing)) = keys::owner(entry).zip(entry.owns.as_ref()) else { continue };
        let owner = *owners.entry(key).or_insert(address);
        if owner != address {
            let message = format!("two owners: {thing} also belongs to {owner}");
            found.push(Flaw::at(address, FlawKind::TwoOwners, message));
        }
    }
    for (&address, own) in &copies {
        let mut note = |broken: bool, kind, message: &str| {
            found.extend(broken.then(|| Flaw::at(address, kind, message)));
        };
        let generations: BTreeSet<_> = own.iter().map(|copy| copy.generation).collect();
        let settled = || own.iter().filter(|copy| copy.step.is_none());
        let things: BTreeSet<_> = settled().filter_map(|copy| copy.owns.as_ref()).collect();
        note(
            generations.len() < own.len()
                || things.len() < settled().filter(|copy| copy.owns.is_some()).count(),
            FlawKind::DuplicateAddress,
            "duplicate address: two resources share it, and neither is an old copy of the other",
        );
        let root = address.root();
        note(
            !copies.contains_key(&root),
            FlawKind::MissingParent,
            &format!("missing parent: there is no resource {root}"),
        );
        let is_new = |copy: &&&Entry| copy.status().is_some_and(|s| s != StepStatus::Deleting);
        note(
            own.len() - settled().count() > 1
                || own.iter().filter(is_new).any(|new| generations.last() != Some(&new.generation)),
            FlawKind::BadStep,
            "bad step: two steps are in flight at once, or one is on a copy that is not the newest",
        );
    }
    let needs = |own: &[&Entry]| own.iter().flat_map(|copy| copy.dependencies.clone()).collect();
    copies.iter().map(|(&address, own)| (address.clone(), needs(own))).collect()
}

/// Returns the index keys, with their values, that the records and entries imply.
pub fn index(records: &[&Record], entries: &[&Entry]) -> BTreeMap<String, serde_json::Value> {
    let mut index = BTreeMap::new();
    for Record { address, dependencies, .. } in records {
        let keys = dependencies.iter().map(|need| keys::referrer(need, address));
        index.extend(keys.map(|key| (key, address.as_str().into())));
    }
    for entry in entries {
        let id = entry.id();
        let keys = entry.dependencies.iter().map(|need| keys::dependent(need, &id));
        index.extend(keys.map(|key| (key, serde_json::json!(id))));
        index.extend(keys::owner(entry).map(|key| (key, entry.address.as_str().into())));
    }
    index
}

/// Returns the differences between the `stored` index keys and those that the records and entries
/// imply.
pub fn index_flaws(records: &[&Record], entries: &[&Entry], stored: &[Item]) -> Vec<Flaw> {
    let mut wanted = index(records, entries);
    let mut wrong = Vec::new();
    for item in stored {
        let value = item.decode().ok().map(|stored| stored.value);
        if value.is_none() || wanted.remove(&item.key) != value {
            wrong.push(format!("bad index: {} matches no record or entry", item.key));
        }
    }
    let missing = wanted.into_keys().map(|key| format!("bad index: {key} is missing"));
    let flaw = |message| Flaw { kind: FlawKind::BadIndex, address: None, message };
    wrong.into_iter().chain(missing).map(flaw).collect()
}
