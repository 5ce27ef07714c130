//! Orders the deletes that a replacement has to wait for.

use std::collections::{BTreeMap, BTreeSet};

use super::Planner;
use crate::{
    engine::{
        consult::Change,
        decision::{Cause, Decision},
        planned_step::Step,
    },
    model::Action,
};

impl Planner<'_> {
    /// Makes a replaced resource wait for the deletion of those that depend on it and go anyway. A
    /// server refuses to delete a network that still has a machine in it.
    pub(super) fn delete_dependents_early(&mut self) {
        let is_replaced = |step: &Step| {
            let answer = self.answers.get(&step.address).and_then(|(_, it)| it.as_ref().ok());
            step.action == Action::Replace
                && answer.is_some_and(|it| it.change == Change::Replace { delete_first: true })
        };
        let replaced: BTreeMap<_, _> = (self.steps.iter().enumerate())
            .filter(|(_, step)| is_replaced(step))
            .map(|(at, step)| (step.address.clone(), at))
            .collect();
        // The step that deletes each address, and those whose dependents have yet to be looked at.
        let mut deleting = BTreeMap::new();
        let mut due: Vec<_> =
            replaced.values().copied().filter(|&at| self.steps[at].certain).collect();
        if due.is_empty() {
            return;
        }
        let mut dependents = BTreeMap::<_, Vec<_>>::new();
        for entry in self.state.entries.values() {
            for need in entry.value.dependencies.iter().filter(|&it| replaced.contains_key(it)) {
                dependents.entry(need).or_default().push(&entry.value.address);
            }
        }
        let removals: BTreeMap<_, _> = (self.steps.iter().enumerate())
            .filter(|(_, step)| step.removes())
            .map(|(at, step)| (step.address.clone(), at))
            .collect();
        while let Some(waiting) = due.pop() {
            for &dependent in dependents.get(&self.steps[waiting].address).into_iter().flatten() {
                let early = match (deleting.get(dependent), replaced.get(dependent)) {
                    (Some(&early), _) => Some(early),
                    (None, Some(&own)) => {
                        let early = self.split_replacement(own);
                        deleting.insert(dependent, early);
                        due.push(early);
                        Some(early)
                    }
                    (None, None) => {
                        removals.get(dependent).copied().filter(|&at| self.remove_early(at))
                    }
                };
                self.steps[waiting].after.extend(early);
            }
        }
        self.wait_for_prerequisites();
    }

    /// Makes an early delete wait for all that has to come before the replacements that need it,
    /// such as a backup or new credentials, unless that in turn waits for an early delete.
    fn wait_for_prerequisites(&mut self) {
        // The steps that wait for an early delete, each with its prerequisites that do not.
        let mut waiting = BTreeMap::<usize, BTreeSet<usize>>::new();
        for (at, step) in
            self.steps.iter().enumerate().filter(|(_, it)| !it.early && it.action != Action::Delete)
        {
            let (early, other): (Vec<usize>, Vec<_>) =
                step.after.iter().partition(|&&it| self.steps[it].early);
            if !early.is_empty() || other.iter().any(|it| waiting.contains_key(it)) {
                let needs = other
                    .into_iter()
                    .flat_map(|it| waiting.get(&it).cloned().unwrap_or([it].into()));
                waiting.insert(at, needs.collect());
            }
        }
        for (at, needs) in waiting {
            let (mut due, mut seen) = (vec![at], BTreeSet::new());
            while let Some(next) = due.pop() {
                due.extend(
                    self.steps[next]
                        .after
                        .iter()
                        .filter(|&&it| self.steps[it].early && seen.insert(it)),
                );
            }
            for early in seen {
                self.steps[early].after.extend(&needs);
            }
        }
    }

    /// Adds a step for the delete that begins the replacement at `own`, and returns its position.
    fn split_replacement(&mut self, own: usize) -> usize {
        let decision = Decision {
            delete_first: true,
            ..Decision::new(Action::Replace, Cause::Edit, Vec::new())
        };
        let early = Step { early: true, ..Step::new(&self.steps[own].address, decision, false) };
        let at = self.steps.len();
        self.steps.push(early);
        self.steps[own].after.insert(at);
        self.steps[own].certain = true;
        at
    }

    /// Moves a removal, and those that it waits for, among the other steps. Returns false if it
    /// waits for any other kind of step, which might in turn wait for it.
    fn remove_early(&mut self, removal: usize) -> bool {
        let (mut all, mut due) = (BTreeSet::from([removal]), vec![removal]);
        while let Some(at) = due.pop() {
            due.extend(self.steps[at].after.iter().filter(|&&before| all.insert(before)));
        }
        let can = all.iter().all(|&at| self.steps[at].removes());
        all.iter().filter(|_| can).for_each(|&at| self.steps[at].early = true);
        can
    }
}
