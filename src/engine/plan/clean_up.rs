//! Plans the deletion of what has no record, and of old copies.

use std::collections::{BTreeMap, BTreeSet};

use super::Planner;
use crate::{
    engine::{
        decide,
        decision::{Cause, Decision},
        planned_step::Step,
        provider::Editor,
    },
    model::{Action, Address},
};

impl Planner<'_> {
    /// Plans the deletion of addresses without a record, and of old copies, each after its
    /// dependents.
    pub(super) fn clean_up(&mut self, scope: &BTreeSet<Address>) {
        let state = self.state;
        let forward: BTreeMap<Address, usize> =
            self.steps.iter().enumerate().map(|(at, step)| (step.address.clone(), at)).collect();
        let rename_targets: BTreeMap<Address, usize> = (self.steps.iter().enumerate())
            .filter_map(|(at, step)| Some((step.rename.clone()?, at)))
            .collect();
        let mut deletes = BTreeMap::new();
        for address in scope.iter().filter(|address| state.family(address).next().is_some()) {
            let editor = self.providers.provider(address.kind()).editor();
            let cause = match (editor, state.in_flight(address)) {
                (Some(editor), Some(open)) => decide::unfinished(editor, state, open, None),
                (Some(_), _) if state.copies(address).all(|copy| copy.is_kept_on_delete()) => {
                    Cause::LetGo
                }
                _ => Cause::Edit,
            };
            let decision = Decision::new(Action::Delete, cause, Vec::new());
            let mut step = Step::new(address, decision, editor.is_none());
            let planned = editor.and_then(Editor::planner).zip(state.entry(address));
            step.resource_type = planned.map(|(planner, entry)| planner.type_name(&entry.inputs));
            let mut to_delete = state.copies(address).rev().skip(usize::from(
                state.records.contains_key(address) && state.copies(address).count() > 1,
            ));
            step.found = to_delete.all(|copy| !copy.external && copy.is_kept_on_delete())
                && editor.is_some();
            if let Some(&successor) = rename_targets.get(address) {
                (step.cause, step.rename) =
                    (Cause::LetGo, Some(self.steps[successor].address.clone()));
                step.after.insert(successor);
            }
            if state.records.contains_key(address) {
                let own = forward.get(address).map(|&at| &self.steps[at]);
                let leftover = state.copies(address).filter(|copy| copy.step.is_none()).count() > 1
                    || state.copies(address).rev().skip(1).any(|copy| copy.step.is_some());

                let replaces = own.is_some_and(|own| match own.action {
                    Action::Replace => !own.delete_first,
                    Action::Read => self.leaving.contains(address),
                    action => action == Action::Resume,
                });
                if step.delegated || !(leftover || replaces) {
                    continue;
                }
                (step.old_copy, step.cause) = (true, Cause::Edit);
                step.certain = leftover || own.is_some_and(|own| own.certain);
                step.after.extend(forward.get(address));
            }
            deletes.insert(address, self.steps.len());
            self.steps.push(step);
        }
        for entry in state.entries.values().filter(|_| !deletes.is_empty()) {
            let dependent = entry.address.root();
            for &delete in entry.dependencies.iter().filter_map(|need| deletes.get(need)) {
                self.steps[delete]
                    .after
                    .extend(forward.get(&dependent).into_iter().chain(deletes.get(&dependent)));
            }
        }
    }
}
