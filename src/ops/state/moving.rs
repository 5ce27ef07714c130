//! What changes in records and entries that come from another store.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{Address, Entry, EntryId, Place, Record, Revision, fields, place::MACHINE},
    ops::Stack,
    providers::{
        Kind,
        service::{self, Memory},
    },
};

/// The embedded store's one machine becomes this folder by name, or each named one becomes that.
/// The entries of `running` are this store's own, and stay as they are.
pub fn settle_in(
    stack: &Stack,
    records: &mut BTreeMap<Address, Record>,
    entries: &mut BTreeMap<EntryId, Entry>,
    running: &BTreeSet<Address>,
) {
    let Stack { kinds, here, .. } = stack;
    for record in records.values_mut() {
        let before = record.clone();
        kinds.house(record, Some(&before), here);
    }
    for entry in entries.values_mut().filter(|entry| !running.contains(&entry.address.root())) {
        let has_home = kinds.get(entry.address.kind()).is_some_and(Kind::has_home);
        if !here.shared {
            entry.home.take_if(|home| home.address().kind() == MACHINE);
        } else if has_home && entry.places().iter().all(Place::is_local) {
            entry.home.clone_from(&here.machine);
        }
        // A request resumes what has halted if it is the later, and this store may count lower.
        if entry.group && entry.address.kind() == service::KIND {
            let mut memory = Memory::of(entry);
            let halted = memory.halted.iter_mut().map(|halt| &mut halt.at);
            let since: Vec<_> =
                halted.chain(memory.refused.iter_mut().map(|it| &mut it.at)).collect();
            if !since.is_empty() {
                for at in since {
                    *at = Revision::default();
                }
                entry.private = fields::of(&memory);
            }
        }
    }
}
