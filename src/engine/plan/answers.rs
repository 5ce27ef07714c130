//! Fits the answers of kinds that plan their own changes into a plan. See [`consult`].

use std::collections::{BTreeMap, BTreeSet};

use super::{PlanError, Planner};
use crate::{
    engine::{
        consult::{self, ACCESS_DIGEST, Answer, Question, ResourcePlanner},
        decision::Cause,
        planned_step::Step,
        resolve::{self, DIGEST, Resolved},
    },
    model::{Action, Address, Fields, Planned, Record, secret_ref},
};

impl<'a> Planner<'a> {
    /// Replaces the guess in `step` by the answer, and returns the outputs that follow from that.
    /// Without an answer it lists the question, if that can be asked yet.
    pub(super) fn consult(
        &mut self,
        planner: &dyn ResourcePlanner,
        (record, resolved): (&'a Record, &Resolved),
        step: &mut Step,
    ) -> Option<Planned> {
        let guess = step.decision();
        step.edits = consult::without_digest(std::mem::take(&mut step.edits));
        step.unknown.retain(|field| field != ACCESS_DIGEST);
        if !consult::is_needed(&guess) || step.rename.is_some() || step.problem.is_some() {
            return None;
        }
        let access = planner.access(&resolved.inputs)?;
        // A step that comes first may start the server, or make what is to be read.
        let is_own =
            |at: usize| self.steps[at].address == access && self.steps[at].after.is_empty();
        let is_early = !step.after.iter().copied().all(is_own);
        let entry = self.state.entry(&record.address).map(|it| &it.value);
        let start =
            consult::start(planner, (record, &resolved.inputs), entry, guess.cause != Cause::Drift);
        if let consult::Start::Import(_) = start {
            step.action = Action::Import;
        }
        step.certain = false;
        match self.answers.get(&record.address) {
            Some((question, Ok(answer))) => {
                let refusal = answer.refusal(question, &guess);
                step.take(answer.decision(question, guess));
                step.edits = consult::without_digest(std::mem::take(&mut step.edits));
                step.forced_by.clone_from(&answer.forced_by);
                step.problem = refusal;
                step.certain = step.unknown.is_empty();
                step.loses_data = step.action == Action::Replace;
                return Some(self.outputs(answer, record, resolved));
            }
            Some((_, Err(why))) => step.problem = (!is_early).then(|| why.cause(&record.address)),
            None if self.unanswered.contains(&record.address) => {}
            None if record.is_external() && (is_early || !step.unknown.is_empty()) => {}
            None => {
                let access = self.wanted_access(&access)?;
                self.unanswered.insert(&record.address);
                self.questions.push(Question {
                    address: record.address.clone(),
                    inputs: resolved.inputs.clone(),
                    unknown: step.unknown.clone(),
                    start,
                    is_external: record.is_external(),
                    access: Some(access),
                });
            }
        }
        None
    }

    /// Refuses to import what another entry has. Deleting either would delete the other's too.
    pub(super) fn refuse_imports_of_managed(&self) -> Result<(), PlanError> {
        let mut imports = BTreeMap::new();
        for Step { address, .. } in self.steps.iter().filter(|step| step.action == Action::Import) {
            let (Some(planner), Some(record)) =
                (self.planner_of(address), self.state.records.get(address))
            else {
                continue;
            };
            let answer =
                self.answers.get(address).and_then(|(_, it)| it.as_ref().ok()?.current.as_ref());
            let ids = [
                planner.import_id(&record.spec),
                answer.and_then(|(outputs, _)| planner.id(outputs)),
            ];
            for id in ids.into_iter().flatten() {
                let key = (planner.type_name(&record.spec), id);
                imports
                    .entry(key)
                    .or_insert_with(Vec::new)
                    .push((address, planner.access(&record.spec)));
            }
        }
        for old in self.state.entries.values().filter(|it| !imports.is_empty() && !it.external) {
            let Some(planner) = self.planner_of(&old.address) else { continue };
            let same = planner
                .id(&old.outputs)
                .and_then(|id| imports.get(&(planner.type_name(&old.inputs), id)));
            // The provider may be getting a new name too.
            let is_removed = !self.state.records.contains_key(&old.address);
            if let Some(&(new, _)) = same
                .into_iter()
                .flatten()
                .find(|(_, access)| is_removed || *access == planner.access(&old.inputs))
            {
                return Err(PlanError::AlreadyManaged {
                    new: new.clone(),
                    old: old.address.clone(),
                });
            }
        }
        Ok(())
    }

    /// Refuses to replace a resource without those that depend on it. They would either keep it from
    /// being deleted, or go with it unnoticed.
    pub(super) fn refuse_if_dependent_is_left_out(
        &self,
        scope: &BTreeSet<Address>,
    ) -> Result<(), PlanError> {
        let replaced = self.steps.iter().filter(|it| it.action == Action::Replace && it.certain);
        let replaced: BTreeSet<_> =
            replaced.map(|it| &it.address).filter(|it| self.answers.contains_key(it)).collect();
        for entry in self.state.entries.values().filter(|it| !replaced.is_empty() && !it.external) {
            if let Some(need) = entry.dependencies.iter().find(|it| replaced.contains(it))
                && !scope.contains(&entry.address)
                && self.planner_of(&entry.address).is_some()
            {
                let (replaced, dependent) = (need.clone(), entry.address.clone());
                return Err(PlanError::DependentLeftOut { replaced, dependent });
            }
        }
        Ok(())
    }

    fn planner_of(&self, address: &Address) -> Option<&'a dyn ResourcePlanner> {
        self.providers.provider(address.kind()).editor()?.planner()
    }

    /// Returns the inputs that the record at `address` will have, if they are known.
    fn wanted_access(&self, address: &Address) -> Option<Fields> {
        let record = self.state.records.get(address).filter(|_| self.awaits.contains_key(address));
        let Some(record) = record else {
            return resolve::settled(self.state, address).map(|it| it.inputs.clone());
        };
        let provider = self.providers.provider(address.kind());
        let wanted = resolve::predicted(provider, record, self.state, &self.predictions);
        wanted.partial.is_none().then_some(wanted.inputs)
    }

    fn outputs(&self, answer: &Answer, record: &Record, resolved: &Resolved) -> Planned {
        let Planned::Map(mut outputs) = answer.outputs.clone() else { return Planned::unknown() };
        let shown = |all: &Planned| all.shown().as_object().map(Fields::from).unwrap_or_default();
        let digested =
            if record.is_external() { shown(&answer.outputs) } else { resolved.inputs.clone() };
        // Until a key is stored, whatever is encrypted differs from plan to plan.
        let is_stable =
            |value: &Planned| self.state.has_key() || secret_ref::within(&value.shown()).is_empty();
        outputs.values_mut().filter(|it| !is_stable(it)).for_each(|it| *it = Planned::unknown());
        let is_known = resolved.partial.is_none() && is_stable(&digested.clone().into());
        let digest =
            if is_known { Planned::Known(resolve::digest(&digested)) } else { Planned::unknown() };
        outputs.entry(DIGEST.to_owned()).or_insert(digest);
        Planned::Map(outputs)
    }
}
