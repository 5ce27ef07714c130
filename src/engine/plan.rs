//! The planner: a pure function from records, snapshot and observations to steps.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{
    Providers,
    decide::{self, Cause, Decision},
    graph::{self, Cycle},
    resolve::{self, DIGEST, Predictions},
};
use crate::{
    model::{Action, Address, Difference, Fields, Record},
    store::State,
};

/// Deletes come last. Within each half, `after` gives the order.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Step {
    pub address: Address,
    pub action: Action,
    pub cause: Cause,
    pub edits: Vec<Difference>,
    pub repairs: Vec<Difference>,
    /// A delete of what a replacement left behind, and not of the address as a whole.
    pub old_copy: bool,
    /// Whether its action is sure, or turns on what is only known after apply.
    pub certain: bool,
    /// The agent does the work, and the step waits for it.
    #[serde(skip)]
    pub delegated: bool,
    /// The steps that have to succeed first, by position.
    #[serde(skip)]
    pub after: BTreeSet<usize>,
}

impl Step {
    fn new(address: &Address, decision: Decision, delegated: bool) -> Self {
        let Decision { action, cause, edits, repairs } = decision;
        let (address, after) = (address.clone(), BTreeSet::new());
        Self {
            address,
            action,
            cause,
            edits,
            repairs,
            old_copy: false,
            certain: true,
            delegated,
            after,
        }
    }

    /// Stands in a preview for a change to a record that leads to no step.
    pub fn of_record(address: &Address, action: Action, edits: Vec<Difference>) -> Self {
        Self::new(address, Decision::new(action, Cause::Edit, edits), false)
    }

    /// Bookkeeping, and clean-ups that are planned just in case, are not worth an operator's eye.
    pub fn is_shown(&self) -> bool {
        self.action != Action::Record && (self.certain || !self.old_copy)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(transparent)]
    Cycle(Cycle),
    #[error("{0}: {1}")]
    Unresolved(Address, String),
    #[error("{0} is protected, and this would replace it; set `protect = false` first")]
    Protected(Address),
}

/// The steps that bring the addresses in `scope` to their records, or remove what has none.
/// With `retry`, that includes whatever the agent has given up on.
pub fn plan(
    state: &State,
    providers: &dyn Providers,
    scope: &BTreeSet<Address>,
    retry: bool,
) -> Result<Plan, PlanError> {
    let records = scope.iter().filter_map(|address| state.records.get(address));
    let order =
        graph::order(records.map(|record| (&record.value.address, &record.value.dependencies)))
            .map_err(|mut cycles| PlanError::Cycle(cycles.swap_remove(0)))?;
    let mut planner = Planner {
        state,
        providers,
        retry,
        steps: Vec::new(),
        awaits: BTreeMap::new(),
        predictions: Predictions::new(),
    };
    for address in order {
        planner.converge(&state.records[address])?;
    }
    planner.clean_up(scope);
    Ok(Plan { steps: planner.steps })
}

struct Planner<'a> {
    state: &'a State,
    providers: &'a dyn Providers,
    retry: bool,
    steps: Vec<Step>,
    /// What a dependent of each address waits for: its step, or else its own dependencies' steps.
    awaits: BTreeMap<&'a Address, BTreeSet<usize>>,
    predictions: Predictions,
}

impl<'a> Planner<'a> {
    fn converge(&mut self, record: &'a Record) -> Result<(), PlanError> {
        let (address, state) = (&record.address, self.state);
        let provider = self.providers.provider(address.kind());
        let resolved = resolve::predicted(provider, record, state, &self.predictions)
            .map_err(|cause| PlanError::Unresolved(address.clone(), cause))?;
        let decision = match provider.editor() {
            Some(editor) => decide::edited(editor, record, &resolved, state),
            None => decide::delegated(record, &resolved, state, self.retry),
        };
        let after = record.dependencies.iter().filter_map(|need| self.awaits.get(need));
        let after: BTreeSet<usize> = after.flatten().copied().collect();
        // Where an unknown value stands in the inputs they differ, so there is always a decision.
        let Some(decision) = decision else {
            self.awaits.insert(address, after);
            return Ok(());
        };
        let mut step = Step { after, ..Step::new(address, decision, provider.editor().is_none()) };
        step.certain = resolved.known && step.action != Action::Resume;
        if step.action == Action::Replace && step.certain && record.is_protected() {
            return Err(PlanError::Protected(address.clone()));
        }
        if !step.edits.is_empty() || !step.certain || resolve::settled(state, address).is_none() {
            let mut outputs = Fields::new();
            if resolved.known && !record.is_external() {
                outputs.extend(
                    provider.editor().into_iter().flat_map(|e| e.predict(&resolved.inputs)),
                );
                outputs.insert(DIGEST.to_owned(), resolve::digest(&resolved.inputs));
            }
            self.predictions.insert(address.clone(), outputs);
        }
        self.awaits.insert(address, BTreeSet::from([self.steps.len()]));
        self.steps.push(step);
        Ok(())
    }

    /// Deletes what has no record, and old copies, each after whatever depended on it.
    fn clean_up(&mut self, scope: &BTreeSet<Address>) {
        let state = self.state;
        let forward: BTreeMap<Address, usize> =
            self.steps.iter().enumerate().map(|(at, step)| (step.address.clone(), at)).collect();
        let mut deletes = BTreeMap::new();
        for address in scope.iter().filter(|address| state.family(address).next().is_some()) {
            let delegated = self.providers.provider(address.kind()).editor().is_none();
            let mut step = Step::new(
                address,
                Decision::new(Action::Delete, Cause::Edit, Vec::new()),
                delegated,
            );
            if state.copies(address).all(|copy| copy.external) && !delegated {
                step.cause = Cause::LetGo;
            }
            if state.records.contains_key(address) {
                let own = forward.get(address).map(|&at| &self.steps[at]);
                let leftover = state.copies(address).filter(|copy| copy.step.is_none()).count() > 1;
                let replaces =
                    own.is_some_and(|own| matches!(own.action, Action::Replace | Action::Resume));
                if delegated || !(leftover || replaces) {
                    continue;
                }
                step.old_copy = true;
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
