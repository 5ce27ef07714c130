//! Writes a count that the autoscaler has chosen.

use crate::{
    kinds::service::{self, autoscale},
    model::{Author, Change, Outcome, Record, Timestamp, Verb, Verdict, fields},
    os::clock,
    store::{Stored, Txn, keys},
};

/// Adds the new count and its history item to `txn`, provided that the record is unchanged.
pub fn write_autoscaled(
    txn: &mut Txn,
    record: &Stored<Record>,
    count: u32,
    reason: String,
    at: Timestamp,
) {
    let (address, mut after) = (&record.address, record.value.clone());
    service::set_count_within_bounds(&mut after.spec, count);
    after.sign(Some(record), autoscale::ACTOR, at);
    after.autoscaling.serial += 1;
    let actor = autoscale::ACTOR.to_owned();
    let change = Change {
        address: address.clone(),
        serial: after.autoscaling.serial,
        revision: None,
        author: Author { operation: clock::fresh_id(), verb: Verb::Autoscale, actor, at },
        spec: Some(after.spec.clone()),
        edits: fields::diff(&record.spec, &after.spec),
        rotated: Vec::new(),
        created: false,
        manifest: None,
        others: 0,
        over_unfinished: false,
        home: None,
        reason: Some(reason),
    };
    txn.expect(keys::record(address), Some(record.revision)).put(keys::record(address), &after);
    txn.put(keys::of_change(keys::CHANGES, &change), &change);
    let verdict = Verdict { outcome: Outcome::Done, message: None };
    txn.put(keys::of_change(keys::VERDICTS, &change), &verdict);
}
