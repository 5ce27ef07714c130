//! Adapts records and entries that are imported from another store.

use std::collections::{BTreeMap, BTreeSet};

use super::Export;
use crate::{
    kinds::{
        Kind, route,
        service::{self, RolloutState},
    },
    model::{Address, Entry, EntryId, Place, Record, Revision, fields, place::MACHINE, text},
    ops::stack::{
        Stack,
        error::{Error, Result},
        source,
    },
};

/// Reassigns homes. In a shared store, the embedded store's single machine becomes this folder's
/// named machine; in an embedded store, named machines become the single one. The entries of
/// `running` already belong to this store and are left alone.
pub fn rehome(
    stack: &Stack,
    records: &mut BTreeMap<Address, Record>,
    entries: &mut BTreeMap<EntryId, Entry>,
    running: &BTreeSet<Address>,
) {
    let Stack { kinds, here, .. } = stack;
    for record in records.values_mut() {
        let before = record.clone();
        kinds.set_home(record, Some(&before), here);
    }
    for entry in entries.values_mut().filter(|entry| !running.contains(&entry.address.root())) {
        let has_home = kinds.get(entry.address.kind()).is_some_and(Kind::has_home);
        if !here.shared {
            entry.home.take_if(|home| home.address().kind() == MACHINE);
        } else if has_home && entry.places().iter().all(Place::is_local) {
            entry.home.clone_from(&here.machine);
        }
        // A request resumes a halted rollout only if its revision is later, and this store's
        // revisions may be lower.
        if entry.group && entry.address.kind() == service::KIND {
            let mut rollout_state = RolloutState::of(entry);
            let halted = rollout_state.halted.iter_mut().map(|halt| &mut halt.at);
            let since: Vec<_> =
                halted.chain(rollout_state.refused.iter_mut().map(|it| &mut it.at)).collect();
            if !since.is_empty() {
                for at in since {
                    *at = Revision::default();
                }
                entry.private = fields::of(&rollout_state);
            }
        }
    }
}

/// Refuses to import records of several machines into an embedded store, whose one machine would
/// start them all. Returns a warning if the export's only machine is not this folder.
pub fn other_machine_warning(stack: &Stack, export: &Export) -> Result<Option<String>> {
    let homes = export.records.iter().map(|exported| &exported.record);
    let homes = homes.filter(|it| !stack.here.shared && it.address.kind() != route::KIND);
    let machines: BTreeSet<_> = homes.filter_map(|record| record.home.as_ref()).collect();
    let all = text::listed(&machines);
    if machines.len() > 1 {
        return Err(Error::Invalid(format!(
            "this export has records on {all}, but an embedded store has only one machine; delete the other machines' records first"
        )));
    }
    let own = source::here(&stack.folder, true).machine;
    let is_other = machines.first().is_some_and(|&only| Some(only) != own.as_ref());
    Ok(is_other.then(|| {
        format!("what was on {all} now runs from this folder; stop whatever still runs there")
    }))
}
