//! Writes the history and trims it to its limits.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use futures_util::future::try_join_all;

use crate::{
    kinds::{service::autoscale, var},
    model::{Address, Author, Change, OperationEvent, Outcome, Record, Verdict, fields, text},
    ops::query::history,
    runtime::container_spec,
    store::{self, Commit, Compare, Item, Range, Session, State, Txn, keys},
};

const CHANGES_PER_RECORD: u64 = 50;
/// How many deleted records keep their history.
const MAX_DELETED: usize = 1000;
const MAX_EVENTS: usize = 200;
const MAX_ADDRESSES_PER_EVENT: usize = 200;
/// The limits on stored values and messages, in characters.
const MAX_VALUE_CHARS: usize = 200;
const MAX_MESSAGE_CHARS: usize = 400;
/// The number of addresses per transaction.
const BATCH: usize = 32;

/// A change that has been written, but whose outcome is not recorded yet.
#[derive(Clone)]
pub struct Written {
    pub address: Address,
    pub serial: u64,
    pub is_deletion: bool,
    /// Whether the change is part of a deploy and replaced something that a rollback could restore.
    pub is_deploy: bool,
}

/// Builds the history item for a record changing from its value in `state` to `after`.
pub fn change(state: &State, address: &Address, after: Option<&Record>, author: &Author) -> Change {
    let (before, deleted_record) = (state.records.get(address), state.deleted.get(address));
    let last = before
        .map(|record| record.serial)
        .or(deleted_record.map(|deleted_record| deleted_record.value));
    // Only an imported record arrives with its own serial number.
    let serial = last.or(after.map(|record| record.serial)).unwrap_or(0).saturating_add(1);
    let both = before.zip(after);
    let edits = both.into_iter().flat_map(|(before, after)| {
        let mut edits = fields::diff(&before.spec, &after.spec);
        container_spec::summarise(&mut edits);
        edits.into_iter().chain(after.vars_since(before))
    });
    Change {
        address: address.clone(),
        serial,
        revision: None,
        author: author.clone(),
        spec: after.map(|record| record.spec.clone()),
        manifest: after.filter(|it| it.manifest != it.spec).map(|it| it.manifest.clone()),
        edits: edits.map(|edit| edit.abridged(MAX_VALUE_CHARS)).collect(),
        rotated: both.map(|(before, after)| after.rotated_since(before)).unwrap_or_default(),
        created: before.is_none(),
        others: 0,
        over_unfinished: false,
        home: before.filter(|_| after.is_none()).and_then(|before| before.home.clone()),
        reason: both.and_then(|(before, after)| {
            match [&before.value, after].map(|it| it.autoscaling.paused.is_some()) {
                [false, true] => Some("autoscaler paused".to_owned()),
                [true, false] if autoscale::is_set(&after.spec) => {
                    Some("autoscaler resumed".to_owned())
                }
                _ => None,
            }
        }),
    }
}

/// Adds a change to the history as part of `txn`.
pub fn add(txn: &mut Txn, state: &State, change: &Change) -> Written {
    let (address, serial, is_deletion) = (&change.address, change.serial, change.spec.is_none());
    let deleted_record = state.deleted.get(address);
    txn.put(keys::in_history(keys::CHANGES, address, serial), change);
    if let Some(old) = serial.checked_sub(CHANGES_PER_RECORD) {
        for section in [keys::CHANGES, keys::VERDICTS] {
            txn.remove(keys::in_history(section, address, old));
        }
    }
    if change.created {
        txn.expect(
            keys::deleted_record(address),
            deleted_record.map(|deleted_record| deleted_record.revision),
        );
    }
    if is_deletion {
        txn.put(keys::deleted_record(address), &serial);
    } else if deleted_record.is_some() {
        txn.remove(keys::deleted_record(address));
    }
    let is_deploy = history::is_deploy(change.author.verb, address, &change.edits)
        && change.is_substantial()
        && !change.created;
    Written { address: address.clone(), serial, is_deletion, is_deploy }
}

/// How an operation ended, as the history needs it.
pub struct Ended<'a> {
    pub outcome: Outcome,
    pub message: String,
    /// Whether the operation ran to its end, so that each address has its own outcome.
    pub is_complete: bool,
    /// The addresses that failed or were skipped, each with the reason.
    pub unsuccessful: BTreeMap<Address, (Outcome, String)>,
    pub touched: Vec<&'a Address>,
}

pub fn verdict(outcome: Outcome, message: &str) -> Verdict {
    Verdict { outcome, message: Some(text::shorten(message, MAX_MESSAGE_CHARS)) }
}

/// Stores the outcome of each of an operation's changes, and an event for the other addresses that
/// it touched.
pub async fn conclude(
    session: &Session,
    author: Author,
    written: &[Written],
    ended: &Ended<'_>,
) -> store::Result<()> {
    let overall = verdict(ended.outcome, &ended.message);
    let verdict_for = |address: &Address| match ended.unsuccessful.get(address) {
        Some((outcome, why)) => verdict(*outcome, why),
        // If the change was the only one, or was to a variable, any failure of the operation is
        // attributed to it.
        None if ended.is_complete
            && (ended.outcome == Outcome::Done
                || (written.len() > 1 && address.kind() != var::KIND)) =>
        {
            Verdict { outcome: Outcome::Done, message: None }
        }
        None => overall.clone(),
    };
    let txns: Vec<_> = (written.iter())
        .map(|Written { address, serial, .. }| {
            let mut txn = Txn::default();
            txn.require(Compare::Exists(keys::in_history(keys::CHANGES, address, *serial)));
            txn.put(keys::in_history(keys::VERDICTS, address, *serial), &verdict_for(address));
            txn
        })
        .collect();
    try_join_all(txns.chunks(BATCH).map(|batch| session.commit_each(batch))).await?;

    let changed: BTreeSet<_> = written.iter().map(|written| &written.address).collect();
    let touched = ended.touched.iter().copied();
    let others = touched.filter(|address| !changed.contains(address)).take(MAX_ADDRESSES_PER_EVENT);
    let event = OperationEvent { author, addresses: others.cloned().collect(), verdict: overall };
    if !event.addresses.is_empty() {
        let mut txn = Txn::default();
        for old in all_but_newest(session, keys::OPERATION_EVENTS, MAX_EVENTS - 1).await? {
            txn.remove(old.key);
        }
        txn.put(keys::operation_event(event.author.operation), &event);
        let _: Commit = session.commit(txn).await?;
    }
    if written.iter().any(|written| written.is_deletion) {
        let old = all_but_newest(session, keys::DELETED_RECORDS, MAX_DELETED).await?;
        try_join_all(old.chunks(BATCH).map(|deleted| purge_history(session, deleted))).await?;
    }
    Ok(())
}

/// Returns all but the newest `kept` items under a prefix.
async fn all_but_newest(session: &Session, prefix: &str, kept: usize) -> store::Result<Vec<Item>> {
    let mut items = session.store().list(&[Range::prefix(prefix)]).await?.items;
    items.sort_by_key(|item| Reverse(item.revision));
    Ok(items.split_off(kept.min(items.len())))
}

/// Removes the whole history of records that are still deleted.
async fn purge_history(session: &Session, deleted: &[Item]) -> store::Result<()> {
    let (mut txn, mut ranges) = (Txn::default(), Vec::new());
    for deleted_record in deleted {
        txn.expect(deleted_record.key.clone(), Some(deleted_record.revision))
            .remove(deleted_record.key.clone());
        let address = deleted_record
            .key
            .strip_prefix(keys::DELETED_RECORDS)
            .and_then(|rest| rest.parse().ok());
        ranges.extend(address.iter().flat_map(|at| history::ranges_of(Some(at))));
    }
    for item in session.store().list(&ranges).await?.items {
        txn.remove(item.key);
    }
    session.commit(txn).await.map(drop)
}
