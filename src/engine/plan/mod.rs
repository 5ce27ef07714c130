//! The planner: a pure function from records, snapshot and observations to steps.

mod answers;
mod clean_up;
mod early_deletes;
mod renames;

use std::collections::{BTreeMap, BTreeSet};

use self::renames::{GivenName, Outgoing, given_name, outgoing};
use super::{
    consult::{Answers, Mistake, Question},
    decide,
    decision::{Cause, Decision},
    graph::{self, Cycle},
    identity,
    once::{self, RunPolicy},
    planned_step::Step,
    provider::{Editor, Providers},
    resolve::{self, DIGEST, Predictions, Resolved},
};
use crate::{
    model::{
        Action, Address, Fields, Observation, Planned, Record, fields,
        limits::{MAX_STACK_BYTES, RECORD_TOO_LARGE, stack_too_large},
        secret_ref,
    },
    store::State,
};

/// The steps of one operation. Deletes come after all other steps, unless they are `early`; within
/// each of the two groups, `after` gives the order.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub policy: RunPolicy,
    /// What would make the plan exact. Until it is answered, those steps are not certain.
    pub questions: Vec<Question>,
    pub answers: Answers,
}

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(transparent)]
    Cycle(Cycle),

    #[error("{0} is protected, and this would replace it; set `protect = false` first")]
    Protected(Address),

    #[error(
        "it is unclear which resource {0} takes over, if any, because several records with the same inputs are renamed, added or removed; apply one of those changes at a time"
    )]
    UnclearRename(Address),

    #[error(
        "{new} would import the resource of {old}; to rename a record, change nothing else in that apply, or run `trueup state forget {old}` first"
    )]
    AlreadyManaged { new: Address, old: Address },

    #[error(
        "this would replace {replaced}, and {dependent} depends on it; name that too, or name nothing"
    )]
    DependentLeftOut { replaced: Address, dependent: Address },

    #[error(
        "{new} has the same name as {old}, whose delete may then remove both; to rename the record, change nothing else in that apply, or else run `trueup apply {old} --prune` first"
    )]
    SameName { new: Address, old: Address },

    #[error("{0}.{1}")]
    RecordTooLarge(Address, String),

    #[error("{0} {why}", why = stack_too_large())]
    StackTooLarge(Address),

    #[error("{}", .0.iter().map(|it| format!("{}.{}: {}", it.address, it.path.join("."), it.message)).collect::<Vec<_>>().join("\n"))]
    Invalid(Vec<Mistake>),
}

/// Plans the steps that bring the addresses in `scope` in line with their records, and remove those
/// without a record.
pub fn plan(
    state: &State,
    providers: &dyn Providers,
    scope: &BTreeSet<Address>,
    policy: RunPolicy,
) -> Result<Plan, PlanError> {
    plan_from(state, providers, scope, policy, Answers::new())
}

pub(super) fn plan_from(
    state: &State,
    providers: &dyn Providers,
    scope: &BTreeSet<Address>,
    policy: RunPolicy,
    answers: Answers,
) -> Result<Plan, PlanError> {
    let records = scope.iter().filter_map(|address| state.records.get(address));
    let order =
        graph::order(records.map(|record| (&record.value.address, &record.value.dependencies)))
            .map_err(|mut cycles| PlanError::Cycle(cycles.swap_remove(0)))?;
    let mut planner = Planner {
        state,
        providers,
        policy,
        steps: Vec::new(),
        awaits: BTreeMap::new(),
        predictions: Predictions::new(),
        outgoing: outgoing(state, providers, scope),
        new_names: BTreeMap::new(),
        leaving: BTreeSet::new(),
        size: 0,
        held: once::held_back(providers, state, scope),
        answers,
        questions: Vec::new(),
        unanswered: BTreeSet::new(),
    };
    for address in order {
        planner.converge(&state.records[address])?;
    }
    planner.refuse_imports_of_managed()?;
    planner.refuse_namesakes()?;
    planner.refuse_if_dependent_is_left_out(scope)?;
    planner.clean_up(scope);
    planner.delete_dependents_early();
    let Planner { steps, questions, answers, .. } = planner;
    let is_protected = |address| state.records.get(address).is_some_and(|it| it.is_protected());
    match steps.iter().find(|step| step.early && is_protected(&step.address)) {
        Some(step) => Err(PlanError::Protected(step.address.clone())),
        None => Ok(Plan { steps, policy, questions, answers }),
    }
}

struct Planner<'a> {
    state: &'a State,
    providers: &'a dyn Providers,
    policy: RunPolicy,
    steps: Vec<Step>,
    /// What a dependent of each address waits for: its step, or else its own dependencies' steps.
    awaits: BTreeMap<&'a Address, BTreeSet<usize>>,
    predictions: Predictions,
    outgoing: Outgoing<'a>,
    /// The names of the resources that are created while others are removed.
    new_names: BTreeMap<GivenName, &'a Address>,
    /// Records that become external and point to a different resource from the one they own.
    leaving: BTreeSet<&'a Address>,
    held: BTreeMap<Address, &'a Address>,
    /// The total size of the inputs of the records planned so far.
    size: u64,
    answers: Answers,
    questions: Vec<Question>,
    /// The addresses in `questions`, and those whose inputs depend on the answers.
    unanswered: BTreeSet<&'a Address>,
}

impl<'a> Planner<'a> {
    fn converge(&mut self, record: &'a Record) -> Result<(), PlanError> {
        let (address, state) = (&record.address, self.state);
        let provider = self.providers.provider(address.kind());
        let resolved = resolve::predicted(provider, record, state, &self.predictions);
        self.count_size(record, &resolved)?;
        let after = record.dependencies.iter().filter_map(|need| self.awaits.get(need));
        let after: BTreeSet<usize> = after.flatten().copied().collect();
        let is_cut = after.iter().any(|&at| self.cuts(&self.steps[at]));
        let decision = match provider.editor() {
            // An edge is removed whenever its target has no entry, even briefly, so it may need
            // restoring.
            Some(editor) => decide::edited(editor, record, &resolved.inputs, state)
                .or_else(|| is_cut.then(|| Decision::new(Action::Record, Cause::Edit, Vec::new()))),
            None => decide::delegated(record, &resolved, state, self.policy),
        };
        // Inputs with an unknown value always differ from the applied ones, so they always get a
        // decision.
        let Some(decision) = decision else {
            self.awaits.insert(address, after);
            return Ok(());
        };
        let mut step = Step { after, ..Step::new(address, decision, provider.editor().is_none()) };
        step.certain = resolved.partial.is_none() && step.action != Action::Resume;
        step.unknown = resolved.partial.iter().flat_map(|it| it.unknown_parts("")).collect();
        step.problem.clone_from(&resolved.lack);
        step.inputs = step.delegated.then(|| resolved.inputs.clone());
        step.loses_data = provider.recreates(&step.edits);
        if !step.certain && record.dependencies.iter().any(|it| self.unanswered.contains(it)) {
            self.unanswered.insert(address);
        }
        let mut answered = None;
        if let Some(editor) = provider.editor() {
            if step.action == Action::Create && !self.outgoing.is_empty() {
                self.find_former(editor, record, &mut step, &resolved.inputs)?;
                let name = given_name(editor, &resolved.inputs).filter(|_| step.rename.is_none());
                self.new_names.extend(name.map(|it| (it, address)));
            }
            answered =
                editor.planner().and_then(|it| self.consult(it, (record, &resolved), &mut step));
        }
        if let Some(old) = state.entry(address).filter(|_| step.delete_first) {
            step.loses_data = old.owns.is_none();
            step.problem = step
                .problem
                .or_else(|| decide::recreate_blocker(record, old).filter(|_| step.certain));
        }
        if let Some(editor) = provider.editor() {
            let leaves_own = step.action == Action::Read
                && state.entry(address).is_some_and(|own| {
                    own.owns.is_some()
                        && identity::of(editor, &own.inputs)
                            != identity::of(editor, &resolved.inputs)
                });
            let replaces = leaves_own
                || (step.action == Action::Replace
                    && (step.cause == Cause::Edit || answered.is_some()));
            if replaces && (step.certain || leaves_own) && record.is_protected() {
                return Err(PlanError::Protected(address.clone()));
            }
            self.leaving.extend(leaves_own.then_some(address));
        }
        if let Some(outputs) = answered {
            self.predictions.insert_complete(address, outputs);
        } else if let Some(outputs) = self.predict(record, &step, &resolved) {
            self.predictions.insert(address, outputs);
        }
        let planner = provider.editor().and_then(Editor::planner).filter(|_| !record.is_external());
        // An earlier operation may have deleted the dependency, and got no further.
        let was_cut = || {
            state.entry(address).is_some_and(|it| {
                record.is_applied_in(it) && it.dependencies != record.dependencies
            })
        };
        if planner.is_some() && step.action == Action::Record && (is_cut || was_cut()) {
            (step.action, step.cause, step.certain) = (Action::Read, Cause::Recheck, false);
        }
        step.resource_type = planner.map(|it| it.type_name(&resolved.inputs));
        if let Some(editor) = provider.editor().filter(|_| step.rename.is_none()) {
            step.action = once::named(editor, step.action);
        }
        if step.action == Action::Run && step.certain {
            let failed = state.entry(address).and_then(|entry| entry.value.runs.failed.as_ref());
            let failed = failed.filter(|_| step.cause == Cause::Retry);
            step.problem = once::refusal(self.policy, failed, failed);
        }
        // The agent blocks delegated steps itself.
        if let Some(due) = self.held.get(address).filter(|_| !step.delegated && step.is_shown()) {
            (step.held, step.problem) = (true, Some(format!("waiting for {due} to succeed")));
        }
        self.awaits.insert(address, BTreeSet::from([self.steps.len()]));
        self.steps.push(step);
        Ok(())
    }

    /// Whether the step may leave its address without a resource for a while.
    fn cuts(&self, step: &Step) -> bool {
        match step.action {
            Action::Create => self.state.entry(&step.address).is_some(),
            action => {
                matches!(action, Action::Replace | Action::Resume) || step.cause == Cause::Recheck
            }
        }
    }

    fn count_size(&mut self, record: &Record, resolved: &Resolved) -> Result<(), PlanError> {
        if let Some(why) = resolved.lack.as_ref().filter(|why| why.ends_with(RECORD_TOO_LARGE)) {
            return Err(PlanError::RecordTooLarge(record.address.clone(), why.clone()));
        }
        if !record.dependencies.is_empty() {
            self.size += fields::size(&resolved.inputs);
        }
        if self.size > MAX_STACK_BYTES {
            return Err(PlanError::StackTooLarge(record.address.clone()));
        }
        Ok(())
    }

    /// Returns the outputs that can be predicted before the step runs, or `None` if they do not
    /// change.
    fn predict(&self, record: &Record, step: &Step, resolved: &Resolved) -> Option<Planned> {
        let (state, address) = (self.state, &step.address);
        let provider = self.providers.provider(address.kind());
        let editor = provider.editor();
        let is_applied = resolve::settled(state, address).is_some();
        let stay = editor.is_none() || (record.is_external() && step.action == Action::Record);
        if stay && is_applied && step.edits.is_empty() && step.certain {
            return None;
        }
        let entry = state.entry(step.rename.as_ref().unwrap_or(address));
        let so_far = entry.map(|entry| resolve::as_last_read(state, entry)).unwrap_or_default();
        let so_far = secret_ref::following(&so_far, &resolved.inputs);
        // A changed external resource takes the outputs that were last observed.
        if let Some(Observation::Present { outputs, .. }) =
            entry.and_then(|it| state.observation(it))
            && (step.action, step.cause) == (Action::Read, Cause::Drift)
        {
            let digest = (DIGEST.to_owned(), resolve::digest(outputs));
            return Some(outputs.clone().into_iter().chain([digest]).collect::<Fields>().into());
        }
        // A resource that is taken over is then updated as needed.
        let follows = editor.zip(entry).filter(|_| step.rename.is_some() && step.certain).map(
            |(editor, entry)| {
                decide::managed(editor, state, entry, &resolved.inputs)
                    .map_or(Action::Record, |next| next.action)
            },
        );
        let action = follows.unwrap_or(step.action);
        let untouched = action == Action::Record
            || (is_applied && provider.keeps_outputs(&resolved.inputs, &step.edits));
        let mut outputs = if untouched { so_far.clone() } else { Fields::new() };
        // Until a key is stored, a fingerprint and everything derived from it differ from plan to
        // plan.
        let is_stable = state.has_key() || secret_ref::all_in(&resolved.inputs).is_empty();
        if !is_stable || record.is_external() {
            return Some(outputs.into());
        }
        let is_same = untouched
            || action == Action::Update
            || (action, step.cause) == (Action::Create, Cause::Drift);
        let kept = if is_same { so_far } else { Fields::new() };
        if let Some(inputs) = &resolved.partial {
            let predicted = editor.and_then(|editor| editor.predict_partial(inputs, &kept));
            return predicted.or_else(|| Some(outputs.into()));
        }
        outputs.extend(editor.into_iter().flat_map(|it| it.predict(&resolved.inputs, &kept)));
        outputs.insert(DIGEST.to_owned(), resolve::digest(&resolved.inputs));
        Some(outputs.into())
    }
}
