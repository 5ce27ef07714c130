//! Writes the history and trims it to its limits.

use std::{cmp::Reverse, collections::BTreeSet};

use futures_util::future::try_join_all;

use super::{Error, Result, Summary, history, undo};
use crate::{
    kinds::var,
    model::{Address, Author, Change, Deed, Outcome, Record, Verdict, fields, text},
    store::{self, Commit, Compare, Item, Range, Session, State, Txn, keys},
};

const CHANGES_PER_RECORD: u64 = 50;
/// How many deleted records keep their history.
const GRAVES: usize = 1000;
const DEEDS: usize = 200;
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
    let (before, grave) = (state.records.get(address), state.graves.get(address));
    let last = before.map(|record| record.serial).or(grave.map(|grave| grave.value));
    // Only an imported record arrives with its own serial number.
    let serial = last.or(after.map(|record| record.serial)).unwrap_or(0).saturating_add(1);
    let both = before.zip(after);
    let edits = both.into_iter().flat_map(|(before, after)| {
        fields::diff(&before.spec, &after.spec).into_iter().chain(after.vars_since(before))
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
    }
}

/// Adds a change to the history as part of `txn`.
pub fn add(txn: &mut Txn, state: &State, change: &Change) -> Written {
    let (address, serial, is_deletion) = (&change.address, change.serial, change.spec.is_none());
    let grave = state.graves.get(address);
    txn.put(keys::in_history(keys::CHANGES, address, serial), change);
    if let Some(old) = serial.checked_sub(CHANGES_PER_RECORD) {
        for section in [keys::CHANGES, keys::VERDICTS] {
            txn.remove(keys::in_history(section, address, old));
        }
    }
    if change.created {
        txn.expect(keys::grave(address), grave.map(|grave| grave.revision));
    }
    if is_deletion {
        txn.put(keys::grave(address), &serial);
    } else if grave.is_some() {
        txn.remove(keys::grave(address));
    }
    let is_deploy = undo::is_deploy(change.author.verb, address, &change.edits)
        && change.is_substantial()
        && !change.created;
    Written { address: address.clone(), serial, is_deletion, is_deploy }
}

pub fn verdict(result: &Result<Summary>) -> Verdict {
    let (outcome, message) = match result {
        Ok(summary) => (summary.outcome, summary.message.clone()),
        Err(Error::Declined) => (Outcome::Cancelled, "declined".to_owned()),
        Err(error) => (Outcome::Failed, error.to_string()),
    };
    Verdict { outcome, message: Some(text::shorten(&message, MAX_MESSAGE_CHARS)) }
}

/// Stores the outcome of each of an operation's changes, and an event for the other addresses that
/// it touched.
pub async fn conclude(
    session: &Session,
    author: Author,
    written: &[Written],
    result: &Result<Summary>,
) -> store::Result<()> {
    let unsuccessful = result.as_ref().map(Summary::unsuccessful).unwrap_or_default();
    let judge = |address: &Address| match (unsuccessful.get(address), result) {
        (Some((outcome, why)), _) => {
            Verdict { outcome: *outcome, message: Some(text::shorten(why, MAX_MESSAGE_CHARS)) }
        }
        // If the change was the only one, or was to a variable, any failure of the operation is
        // attributed to it.
        (None, Ok(summary))
            if summary.outcome == Outcome::Done
                || (written.len() > 1 && address.kind() != var::KIND) =>
        {
            Verdict { outcome: Outcome::Done, message: None }
        }
        (None, _) => verdict(result),
    };
    let txns: Vec<_> = (written.iter())
        .map(|Written { address, serial, .. }| {
            let mut txn = Txn::default();
            txn.require(Compare::Exists(keys::in_history(keys::CHANGES, address, *serial)));
            txn.put(keys::in_history(keys::VERDICTS, address, *serial), &judge(address));
            txn
        })
        .collect();
    try_join_all(txns.chunks(BATCH).map(|batch| session.commit_each(batch))).await?;

    let changed: BTreeSet<_> = written.iter().map(|written| &written.address).collect();
    let touched = result.iter().flat_map(|summary| &summary.touched);
    let others = touched.filter(|address| !changed.contains(address)).take(MAX_ADDRESSES_PER_EVENT);
    let deed = Deed { author, addresses: others.cloned().collect(), verdict: verdict(result) };
    if !deed.addresses.is_empty() {
        let mut txn = Txn::default();
        for old in all_but_newest(session, keys::DEEDS, DEEDS - 1).await? {
            txn.remove(old.key);
        }
        txn.put(keys::deed(deed.author.operation), &deed);
        let _: Commit = session.commit(txn).await?;
    }
    if written.iter().any(|written| written.is_deletion) {
        let old = all_but_newest(session, keys::GRAVES, GRAVES).await?;
        try_join_all(old.chunks(BATCH).map(|graves| purge_history(session, graves))).await?;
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
async fn purge_history(session: &Session, graves: &[Item]) -> store::Result<()> {
    let (mut txn, mut ranges) = (Txn::default(), Vec::new());
    for grave in graves {
        txn.expect(grave.key.clone(), Some(grave.revision)).remove(grave.key.clone());
        let address = grave.key.strip_prefix(keys::GRAVES).and_then(|rest| rest.parse().ok());
        ranges.extend(address.iter().flat_map(|at| history::ranges_of(Some(at))));
    }
    for item in session.store().list(&ranges).await?.items {
        txn.remove(item.key);
    }
    session.commit(txn).await.map(drop)
}
