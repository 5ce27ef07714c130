//! Where each thing is stored. These names, and the JSON under them, are the store's format.

use super::Range;
use crate::model::{Address, Entry, EntryId, Id, Place};

/// Of those, in every back end. A store that bears a higher one is refused.
pub const FORMAT: i64 = 2;

/// The stack's name.
pub const NAME: &str = "name";
/// A random id, by which a stack knows what it has made in a cluster from a namesake's.
pub const MARK: &str = "mark";
/// The running agent, under its lease.
pub const AGENT: &str = "agent";
/// Who made the last apply that had something to do, or last set a variable, and who last took an operation back.
pub const LAST_APPLY: &str = "last-apply";
pub const LAST_ROLLBACK: &str = "last-rollback";

/// Put by every change that gives a record a port, a path or the like, so that two such changes
/// that have not seen each other conflict.
pub const LAST_CLAIM: &str = "last-claim";
/// Exists from the first part of an import to its last. Agents hold still meanwhile.
pub const IMPORTING: &str = "importing";

/// The agent of each host and machine, under its lease.
pub const PRESENCES: &str = "presence/";
/// What an agent is asked to do for a command elsewhere, and what it says to that.
const CALLS: &str = "call/";
const ANSWERS: &str = "answer/";

pub const RECORDS: &str = "record/";
pub const ENTRIES: &str = "entry/";
pub const SIGHTINGS: &str = "seen/";
/// Who runs a step on an address, under their lease.
pub const CLAIMS: &str = "claim/";
/// What the agent has been asked, under the lease of whoever waits for the answer.
pub const REQUESTS: &str = "request/";
pub const CONVERGENCE: &str = "convergence/";
pub const PROCESSES: &str = "process/";
pub const FLEETS: &str = "fleet/";
pub const TARGETS: &str = "target/";
/// Under their owner's lease while they run.
pub const OPERATIONS: &str = "operation/";
/// Who wants an operation cancelled, under that operation's own lease.
const CANCELS: &str = "cancel/";

/// Names the key that new fingerprints and encrypted values take. A store without it has format 1.
pub const KEY_ID: &str = "key-id";
/// Who asks for keys, under their lease.
pub const KEY_REQUESTS: &str = "key-request/";
/// Where format 1 has the key itself.
pub const SECRET_KEY: &str = "secret-key";
/// The names that records have used as secrets, whose values are masked. Each holds the
/// fingerprints of its last few values.
pub const SECRETS: &str = "secret/";

pub const CHANGES: &str = "change/";
pub const VERDICTS: &str = "verdict/";
pub const DEEDS: &str = "deed/";
/// For an address that has a history and no record, the serial of its last change.
pub const GRAVES: &str = "grave/";

/// Indexes, which follow from records and entries and are written with them.
const REFERRERS: &str = "referrer/";
const DEPENDENTS: &str = "dependent/";
const OWNERS: &str = "owner/";
pub const INDEXES: [&str; 3] = [REFERRERS, DEPENDENTS, OWNERS];

pub fn is_index(key: &str) -> bool {
    INDEXES.iter().any(|prefix| key.starts_with(prefix))
}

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

/// The prefix of the entries of a record's parts.
pub fn parts(root: &Address) -> String {
    format!("{ENTRIES}{root}[")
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

pub fn fleet(share: &Address) -> String {
    format!("{FLEETS}{share}")
}

pub fn presence(place: &Place) -> String {
    format!("{PRESENCES}{place}")
}

pub fn calls(place: &Place) -> String {
    format!("{CALLS}{place}/")
}

/// The prefix of the answers to the calls of one lease.
pub fn answers(caller: Id) -> String {
    format!("{ANSWERS}{caller}/")
}

pub fn operation(id: Id) -> String {
    format!("{OPERATIONS}{id}")
}

pub fn cancel(operation: Id) -> String {
    format!("{CANCELS}{operation}")
}

/// Exists while the record at `source` refers to `target`, and holds `source`.
pub fn referrer(target: &Address, source: &Address) -> String {
    format!("{}{source}", referrers(target))
}

pub fn referrers(target: &Address) -> String {
    format!("{REFERRERS}{target}/")
}

/// Exists while the entry `source` has an edge to `target`, and holds `source`.
pub fn dependent(target: &Address, source: &EntryId) -> String {
    format!("{}{source}", dependents(target))
}

pub fn dependents(target: &Address) -> String {
    format!("{DEPENDENTS}{target}/")
}

/// Exists while an entry owns this real thing, and holds its address.
pub fn owner(entry: &Entry) -> Option<String> {
    entry.owns.as_ref().map(|thing| format!("{OWNERS}{}/{thing}", entry.address.kind()))
}

pub fn key_request(public_key: &str) -> String {
    format!("{KEY_REQUESTS}{public_key}")
}

pub fn secret(name: &str) -> String {
    format!("{SECRETS}{name}")
}

/// The key of a change, or with [`VERDICTS`] of what came of it.
pub fn in_history(section: &str, address: &Address, serial: u64) -> String {
    format!("{}{serial}", history(section, address))
}

pub fn history(section: &str, address: &Address) -> String {
    format!("{section}{address}#")
}

pub fn deed(operation: Id) -> String {
    format!("{DEEDS}{operation}")
}

pub fn grave(address: &Address) -> String {
    format!("{GRAVES}{address}")
}

pub(super) fn receipt(lease: Id, slot: usize) -> String {
    format!("receipt/{lease}/{slot}")
}

pub fn under(prefixes: &[&str]) -> Vec<Range> {
    prefixes.iter().copied().map(Range::prefix).collect()
}

/// The records and entries of some kinds.
pub fn of_kinds<'a>(kinds: impl Iterator<Item = &'a str>) -> Vec<Range> {
    let both = |kind| [RECORDS, ENTRIES].map(|section| Range::Prefix(format!("{section}{kind}.")));
    kinds.flat_map(both).collect()
}

/// All that a [`State`](super::State) can hold.
pub fn everything() -> Vec<Range> {
    under(&[
        NAME,
        MARK,
        AGENT,
        IMPORTING,
        PRESENCES,
        LAST_APPLY,
        LAST_ROLLBACK,
        RECORDS,
        ENTRIES,
        SIGHTINGS,
        CLAIMS,
        REQUESTS,
        CONVERGENCE,
        PROCESSES,
        FLEETS,
        TARGETS,
        OPERATIONS,
        KEY_ID,
        SECRET_KEY,
        SECRETS,
        GRAVES,
    ])
}

/// All that is needed to plan one address.
pub fn about(address: &Address) -> [Range; 7] {
    [
        Range::Key(record(address)),
        Range::Prefix(copies(address)),
        Range::Key(sighting(address)),
        Range::Key(claim(address)),
        Range::Key(convergence(address)),
        Range::Prefix(format!("{CONVERGENCE}{address}[")),
        Range::Key(grave(address)),
    ]
}
