//! What changes in records and entries that come from another store.

use std::collections::{BTreeMap, BTreeSet};

use super::Export;
use crate::{
    model::{Address, Entry, EntryId, Place, Record, Revision, fields, place::MACHINE, text},
    ops::{Error, Result, Stack, source},
    providers::{
        Kind, route,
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

/// An embedded store has one machine, which would also start what runs on the export's others.
/// Returns a warning where the export's one machine is not this folder.
pub fn strangers(stack: &Stack, export: &Export) -> Result<Option<String>> {
    let homes = export.records.iter().map(|exported| &exported.record);
    let homes = homes.filter(|it| !stack.here.shared && it.address.kind() != route::KIND);
    let machines: BTreeSet<_> = homes.filter_map(|record| record.home.as_ref()).collect();
    let all = text::listed(&machines);
    if machines.len() > 1 {
        return Err(Error::Invalid(format!(
            "this export has records on {all}, and an embedded store has one machine; delete the others' first"
        )));
    }
    let own = source::here(&stack.folder, true).machine;
    let is_other = machines.first().is_some_and(|&only| Some(only) != own.as_ref());
    Ok(is_other
        .then(|| format!("what was on {all} is now this folder's; stop whatever still runs there")))
}
