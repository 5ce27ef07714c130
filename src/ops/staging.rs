//! What has to be written together with a change of records.

use std::collections::BTreeSet;

use super::records::{self, Batch, Changes};
use crate::{
    engine::{graph, resolve},
    model::{Address, Author, Record, Revision, RolledBack, Verb},
    providers::{Kinds, var},
    store::{Compare, State, Txn, keys},
};

#[derive(Default)]
pub struct Staged {
    pub changes: Changes,
    /// The changed records and all that depends on them.
    pub reach: BTreeSet<Address>,
    /// The changed records whose last change has yet to take effect everywhere.
    unfinished: BTreeSet<Address>,
    guards: Txn,
}

impl Staged {
    /// For a change that bears on no other record.
    pub fn alone(changes: Changes) -> Self {
        Self { reach: changes.keys().cloned().collect(), changes, ..Self::default() }
    }

    /// `state` has the changed records, all that depends on them, and what any of those depend on.
    /// Who depends on what was looked up no earlier than `since`.
    pub fn new(
        kinds: &Kinds,
        (state, since): (&State, Revision),
        changes: Changes,
        author: &Author,
    ) -> Self {
        let reach = graph::with_dependents(changes.keys().cloned().collect(), state.needs());
        let mut staged = Self { changes, reach, ..Self::default() };
        staged.pin_vars(state, since, author);
        if author.verb == Verb::Rollback {
            staged.mark_runs(kinds, state, author);
        }
        let due = staged.reach.iter().filter(|address| {
            state.records.contains_key(address) && !resolve::is_current(kinds, state, address)
        });
        staged.unfinished = graph::closure(due.cloned().collect(), |address| {
            state.records.get(address).into_iter().flat_map(|it| it.dependencies.clone())
        });
        staged
    }

    /// The record as it is to be, which joins the changes if it is not among them.
    fn enlist(&mut self, state: &State, address: &Address, by: &Author) -> Option<&mut Record> {
        if !self.changes.contains_key(address) {
            let before = &state.records.get(address)?.value;
            let mut after = Record { rolled_back: None, ..before.clone() };
            after.sign(Some(before), &by.actor, by.at);
            self.changes.insert(address.clone(), Some(after));
        }
        self.changes.get_mut(address)?.as_mut()
    }

    fn record<'a>(&'a self, state: &'a State, address: &Address) -> Option<&'a Record> {
        let stored = || state.records.get(address).map(|record| &record.value);
        self.changes.get(address).map_or_else(stored, Option::as_ref)
    }

    /// Gives each record in reach the values that its variables are to have.
    fn pin_vars(&mut self, state: &State, since: Revision, author: &Author) {
        let is_var = |address: &&Address| address.kind() == var::KIND;
        for changed in self.changes.keys().filter(is_var) {
            self.guards.require(Compare::NoneNewer(keys::referrers(changed), since));
        }
        let mut read = BTreeSet::new();
        for address in self.reach.clone() {
            let Some(record) = self.record(state, &address) else { continue };
            let used: Vec<_> = record.dependencies.iter().filter(is_var).cloned().collect();
            let pin = |at: &Address| {
                Some((at.name().to_owned(), var::value(&self.record(state, at)?.spec).to_owned()))
            };
            let vars = used.iter().filter_map(pin).collect();
            if record.vars != vars
                && let Some(record) = self.enlist(state, &address, author)
            {
                record.vars = vars;
            }
            if self.changes.contains_key(&address) {
                read.extend(used);
            }
        }
        for var in read.iter().filter(|var| !self.changes.contains_key(var)) {
            self.guards.expect(keys::record(var), state.records.get(var).map(|it| it.revision));
        }
    }

    /// Tells whoever converges them, now or after a crash, that these inputs call for no run.
    fn mark_runs(&mut self, kinds: &Kinds, state: &State, author: &Author) {
        for address in self.reach.clone().iter().filter(|address| kinds.runs_once(address)) {
            let revived = !state.records.contains_key(address);
            if let Some(record) = self.enlist(state, address, author) {
                record.rolled_back = Some(RolledBack { operation: author.operation, revived });
            }
        }
    }

    /// Against the records as they were before.
    pub fn write(&self, before: &State, author: &Author) -> Batch {
        let mut batch = records::write_over(before, &self.changes, &self.unfinished, author);
        batch.txn.append(self.guards.clone());
        batch
    }
}
