//! Where each thing is stored. These names, and the JSON under them, are the store's format.

use super::Range;
use crate::model::{Address, EntryId, Id};

/// The stack's name.
pub const NAME: &str = "name";
/// The running agent, under its lease.
pub const AGENT: &str = "agent";

pub const RECORDS: &str = "record/";
pub const ENTRIES: &str = "entry/";
pub const SIGHTINGS: &str = "seen/";
/// Who runs a step on an address, under their lease.
pub const CLAIMS: &str = "claim/";
/// What the agent has been asked, under the lease of whoever waits for the answer.
pub const REQUESTS: &str = "request/";
pub const CONVERGENCE: &str = "convergence/";
pub const PROCESSES: &str = "process/";
pub const TARGETS: &str = "target/";
/// Under their owner's lease while they run.
pub const OPERATIONS: &str = "operation/";

pub fn record(address: &Address) -> String {
    format!("{RECORDS}{address}")
}

pub fn entry(id: &EntryId) -> String {
    format!("{ENTRIES}{id}")
}

/// The prefix of every copy of exactly this address.
pub fn copies(address: &Address) -> String {
    format!("{ENTRIES}{address}#")
}

pub fn sighting(address: &Address) -> String {
    format!("{SIGHTINGS}{address}")
}

pub fn claim(address: &Address) -> String {
    format!("{CLAIMS}{address}")
}

pub fn request(address: &Address, asker: Id) -> String {
    format!("{REQUESTS}{address}#{asker}")
}

pub fn convergence(address: &Address) -> String {
    format!("{CONVERGENCE}{address}")
}

pub fn process(id: &EntryId) -> String {
    format!("{PROCESSES}{id}")
}

pub fn target(address: &Address) -> String {
    format!("{TARGETS}{address}")
}

pub fn operation(id: Id) -> String {
    format!("{OPERATIONS}{id}")
}

/// Exists while the record at `source` refers to `target`, and holds `source`.
pub fn referrer(target: &Address, source: &Address) -> String {
    format!("{}{source}", referrers(target))
}

pub fn referrers(target: &Address) -> String {
    format!("referrer/{target}/")
}

/// Holds the address that owns the real thing with this identity.
pub fn owner(kind: &str, identity: &str) -> String {
    format!("owner/{kind}/{identity}")
}

pub(super) fn receipt(lease: Id, slot: usize) -> String {
    format!("receipt/{lease}/{slot}")
}

pub fn under(prefixes: &[&str]) -> Vec<Range> {
    prefixes.iter().copied().map(Range::prefix).collect()
}

/// All that a [`State`](super::State) can hold.
pub fn everything() -> Vec<Range> {
    under(&[
        NAME,
        AGENT,
        RECORDS,
        ENTRIES,
        SIGHTINGS,
        CLAIMS,
        REQUESTS,
        CONVERGENCE,
        PROCESSES,
        TARGETS,
        OPERATIONS,
    ])
}

/// All that is needed to plan one address.
pub fn about(address: &Address) -> [Range; 5] {
    [
        Range::Key(record(address)),
        Range::Prefix(copies(address)),
        Range::Key(sighting(address)),
        Range::Key(claim(address)),
        Range::Key(convergence(address)),
    ]
}
