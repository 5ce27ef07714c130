//! Runs one step on one resource, from its claim to its result.

mod answers;
mod removal;
pub mod take_over;

use std::collections::BTreeSet;

use self::take_over::TakeOver;
use super::{
    Context,
    call::Before,
    consult::{Answer, Answers},
    decide,
    decision::{Cause, Decision},
    dispatch::PreCreateReads,
    edges, identity,
    journal::Journal,
    once::{self, RunPolicy},
    outcome::{StepOutcome, decision_needed},
    ownership,
    plan::Plan,
    planned_step::Step,
    provider::{Applied, Editor, Fault},
    resolve,
    step_context::{Attempt, StepContext},
    step_result::StepResult,
};
use crate::{
    model::{
        Action, Address, Entry, FailedRun, Fields, Observation, Record, Revision, Span, StepStatus,
        place::ON, secret_ref, text,
    },
    os::clock,
    store::{State, Stored, Txn, keys},
};

pub struct Runner<'a> {
    site: StepContext<'a>,
    step: &'a Step,
    /// The revision of the record that the step was planned for, or `None` if there was no record.
    revision: Option<Revision>,
    policy: RunPolicy,
    answers: &'a Answers,
    may_recreate: bool,
    /// The failed run that the plan showed.
    failed_run: Option<&'a FailedRun>,
}

impl<'a> Runner<'a> {
    pub fn new(
        context: Context<'a>,
        editor: &'a dyn Editor,
        step: &'a Step,
        plan: &'a Plan,
        planned: &'a State,
        may_recreate: bool,
    ) -> Self {
        let (address, stored) = (&step.address, planned.records.get(&step.address));
        let record = stored.map(|record| &record.value);
        let site =
            StepContext { context, editor, address, record, shown_as: (address, step.action) };
        let entry = planned.entry(step.rename.as_ref().unwrap_or(address));
        let failed_run = entry.and_then(|entry| entry.value.runs.failed.as_ref());
        Self {
            site,
            step,
            revision: stored.map(|record| record.revision),
            policy: plan.policy,
            answers: &plan.answers,
            may_recreate,
            failed_run,
        }
    }

    pub async fn run(&self) -> StepResult {
        let ran = match self.site.record {
            Some(record) if self.step.early => self.delete_early(record).await,
            Some(record) if self.step.action != Action::Delete => self.converge(record).await,
            _ => self.clean_up().await,
        };
        ran.unwrap_or_else(|early| early)
    }

    fn address(&self) -> &'a Address {
        self.site.address
    }

    async fn load_when_idle(&self) -> Attempt<State> {
        let unchanged = |state: &State| {
            let now = state.records.get(self.address()).map(|record| record.revision);
            let moved = || StepResult::Skipped("the record has changed since the plan".to_owned());
            (now == self.revision).then_some(()).ok_or_else(moved)
        };
        self.site.load_when_idle(unchanged).await
    }

    fn guarded(&self) -> Txn {
        let mut txn = Txn::default();
        txn.expect(keys::record(self.address()), self.revision);
        txn
    }

    /// Repeats the planner's decision against the current state of the store.
    fn decide(&self, record: &Record, state: &mut State) -> Attempt<Option<(Decision, Fields)>> {
        let has_interrupted_step = |need: &&Address| state.has_interrupted_step(need);
        if let Some(need) = record.dependencies.iter().find(has_interrupted_step) {
            return Err(StepResult::Failed(format!(
                "depends on {need}, which has an interrupted step; run `trueup reconcile` to resolve it"
            )));
        }
        if self.step.action == Action::Record {
            // Bookkeeping must never turn into a repair of drift that the operator was not shown.
            state.forget_drift();
        }
        let inputs =
            resolve::inputs(self.site.provider(), record, state).map_err(StepResult::Failed)?;
        let mut decision = decide::edited(self.site.editor, record, &inputs, state);
        if self.step.cause == Cause::Recheck
            && decision.as_ref().is_none_or(|it| it.action == Action::Record)
        {
            decision = Some(Decision::new(Action::Update, Cause::Retry, Vec::new()));
        }
        Ok(decision.map(|decision| (decision, inputs)))
    }

    fn named(&self, action: Action) -> Action {
        once::named(self.site.editor, action)
    }

    /// Whether the plan that the operator confirmed covers this decision.
    fn is_planned(&self, decision: &Decision) -> bool {
        let Step { action, certain, old_copy, delete_first, .. } = *self.step;
        !certain
            || old_copy
            || (decision.action, decision.delete_first) == (action, delete_first)
            || (self.named(decision.action), action) == (Action::Run, Action::Run)
            || decision.action == Action::Record
            || (decision.action, action) == (Action::Create, Action::Replace)
            // The replacement of a dependency may have removed it.
            || ((decision.action, action) == (Action::Create, Action::Update) && self.site.editor.planner().is_some())
    }

    async fn converge(&self, record: &Record) -> Attempt<StepResult> {
        let mut rename = self.step.rename.clone();
        // The result of the work done so far, which becomes the step's result if the rest succeeds.
        let mut begun = None;
        loop {
            let mut state = self.load_when_idle().await?;
            let Some((decision, inputs)) = self.decide(record, &mut state)? else {
                let is_found = self.step.action == Action::Resume
                    && state.entry(self.address()).is_some_and(|it| !it.found.is_empty());
                return Ok(begun.unwrap_or(if is_found {
                    StepResult::Found
                } else {
                    StepResult::Unneeded
                }));
            };
            let (decision, answer) = match rename {
                Some(_) if decision.action == Action::Create => (decision, None),
                _ => self.consult((record, &inputs), &state, decision).await?,
            };
            if begun.is_none() && !self.is_planned(&decision) {
                return Ok(StepResult::Skipped(
                    "the resource has changed since the plan".to_owned(),
                ));
            }
            if decision.action == Action::Replace && record.is_protected() {
                return Ok(StepResult::Failed(
                    "the resource is protected, and would be replaced".to_owned(),
                ));
            }
            let mut txn = self.guarded();
            let new = self.draft(&mut txn, &state, record, decision.action, inputs).await?;
            let result = match (decision.action, state.entry(self.address()).cloned()) {
                (action @ (Action::Record | Action::Import), _) if answer.is_some() => {
                    let is_stored = self.store_as_found(txn, &state, new, answer).await?;
                    // An imported resource is then updated as needed.
                    begun = begun
                        .or((is_stored && action == Action::Import)
                            .then_some(StepResult::Done(action)));
                    (is_stored && action == Action::Record).then_some(StepResult::Unneeded)
                }
                (Action::Create, Some(old)) if answer.is_some() && !old.external => {
                    self.drop_missing(&state, &old).await.map(|()| None)?
                }
                (Action::Replace, _) if answer.is_some() && !self.may_recreate => {
                    return Err(removal::unconfirmed());
                }
                (Action::Record, _) => {
                    Journal::amend(&mut txn, &state, &new);
                    self.site.commit(txn).await?.map(|_| StepResult::Unneeded)
                }
                (Action::Replace, Some(old)) if decision.delete_first => {
                    if self.delete_before_create(record, state, old.value, &new).await? {
                        begun = Some(StepResult::Done(Action::Replace));
                    }
                    None
                }
                (Action::Create | Action::Replace, _) => {
                    let owner = ownership::owner(self.site.store(), &mut txn, &new).await?;
                    let is_own = owner.as_ref() == Some(self.address());
                    let other = match new.owns {
                        Some(_) => owner.filter(|_| !is_own),
                        None => rename.clone(),
                    };
                    if let Some(other) = other {
                        let taken =
                            take_over::take_over(&self.site, txn, &state, &new, &other).await?;
                        rename.take_if(|_| taken != TakeOver::Conflict);
                        if taken == TakeOver::Moved {
                            begun = Some(StepResult::TookOver(other));
                        }
                        continue;
                    }
                    let overwrite =
                        record.adopts() || (is_own && decision.action == Action::Replace);
                    self.change(txn, state, decision.action, (new, answer), overwrite).await?
                }
                (action, _) => self.change(txn, state, action, (new, answer), false).await?,
            };
            if let Some(result) = result {
                return Ok(begun.filter(|_| result.succeeded()).unwrap_or(result));
            }
        }
    }

    /// Builds the entry as it will be once `action` has succeeded, except for what only the action
    /// can provide.
    async fn draft(
        &self,
        txn: &mut Txn,
        state: &State,
        record: &Record,
        action: Action,
        inputs: Fields,
    ) -> Attempt<Entry> {
        let address = self.address();
        let mut new = Entry::new(address.clone(), state.next_generation(address), inputs);
        match (action, state.entry(address)) {
            (Action::Record, Some(old)) => {
                let outputs =
                    secret_ref::following(&resolve::as_last_read(state, old), &new.inputs);
                let problems = decide::problems(state, old).to_vec();
                let private = resolve::private_as_last_read(state, old);
                new = Entry { inputs: new.inputs, outputs, private, problems, ..old.value.clone() };
            }
            (Action::Update, Some(old)) => {
                let outputs =
                    secret_ref::following(&resolve::as_last_read(state, old), &new.inputs);
                new =
                    Entry { outputs, private: old.private.clone(), owns: old.owns.clone(), ..new };
            }
            (Action::Read, _) => {}
            _ => new.owns = identity::located(self.site.editor, &new.inputs).await,
        }
        if self.site.editor.runs_once() {
            let old = state.entry(address).map(|old| &old.value);
            new.runs = once::with_success(self.site.editor, old, &new.inputs);
        }
        // A create reads the resource itself, and determines `found` again.
        let places = Entry { home: record.home.clone(), ..new.clone() }.places();
        let is_same = |old: &&Stored<Entry>| match action {
            Action::Record | Action::Update => state.entry(address) == Some(old),
            _ => action == Action::Replace && new.owns.is_some() && old.owns == new.owns,
        };
        new.found = match state.copies(address).find(is_same).filter(|_| !record.adopts()) {
            Some(old) if self.site.editor.field_flags(ON).access => old.found.clone(),
            Some(old) => places.into_iter().filter(|place| old.is_found_on(place)).collect(),
            None => BTreeSet::new(),
        };
        let needs = &record.dependencies;
        Ok(Entry {
            dependencies: edges::acyclic_edges(self.site.store(), txn, state, address, needs)
                .await?,
            applied: Some(record.stamp()),
            timeout: record.timeout().map(Span),
            external: record.is_external(),
            home: record.home.clone(),
            ..new
        })
    }

    /// Journals the entry as in flight. Returns `None`, having done nothing, if the store changed
    /// concurrently.
    async fn begin(
        &self,
        mut txn: Txn,
        state: &mut State,
        entry: Entry,
        status: StepStatus,
    ) -> Attempt<Option<Stored<Entry>>> {
        let value = self.site.context.journal.begin(&mut txn, state, entry, status, clock::now());
        let begun = self.site.commit(txn).await?.map(|revision| Stored { revision, value });
        state.entries.extend(begun.clone().map(|entry| (entry.id(), entry)));
        Ok(begun)
    }

    /// Journals and runs a create, an update or a read. Returns `None` in the same case as
    /// [`Self::begin`].
    async fn change(
        &self,
        txn: Txn,
        mut state: State,
        action: Action,
        (mut new, answer): (Entry, Option<Answer>),
        overwrite: bool,
    ) -> Attempt<Option<StepResult>> {
        let status = match action {
            Action::Read => StepStatus::Reading,
            Action::Update => StepStatus::Updating,
            _ => StepStatus::Creating,
        };
        let old = state.entry(self.address()).cloned();
        if self.named(action) == Action::Run {
            let failed =
                old.as_ref().and_then(|old| once::failure(self.site.editor, old, &new.inputs));
            if let Some(why) = once::refusal(self.policy, failed, self.failed_run) {
                return Err(StepResult::Failed(why));
            }
        }
        // An existing resource is journaled with the step, so that after a crash it is not mistaken
        // for one that trueup created.
        let mut caller = self.site.caller(&new, &state);
        if let Some(Answer { saved, current, .. }) = answer {
            caller.caller.saved = saved;
            new.private = current.filter(|_| action == Action::Update).unwrap_or_default().1;
        }
        let pre_reads = if overwrite || caller.adopts || status == StepStatus::Reading {
            PreCreateReads::new()
        } else {
            let kept = old.as_deref().filter(|_| status == StepStatus::Updating);
            caller.read_before_create(kept, &new).await.map_err(StepResult::Failed)?
        };
        let present = pre_reads.iter().filter(|(_, before)| **before == Before::Present);
        new.found.extend(present.map(|(place, _)| place.clone()));
        let Some(new) = self.begin(txn, &mut state, new, status).await? else { return Ok(None) };
        let effect = match (status, &old) {
            (StepStatus::Reading, _) => imported(caller.read(&new).await),
            (StepStatus::Updating, Some(old)) => {
                let drift = state.observation(old).map(Observation::drift).unwrap_or_default();
                caller.update(old, drift, &new).await
            }
            _ => caller.create(&new, overwrite, &pre_reads).await,
        };
        let was_absent = overwrite || pre_reads.values().any(|before| *before == Before::Absent);
        let (ending, result) = match effect {
            Ok(applied)
                if applied.problems.is_empty()
                    && status == StepStatus::Creating
                    && (applied.found || new.is_kept_on_delete()) =>
            {
                (StepOutcome::Done(applied), StepResult::Found)
            }
            Err(fault @ Fault::Partway(_)) if !was_absent => {
                (StepOutcome::OpenAndFound, self.failure(&new, fault).1)
            }
            Ok(applied) if applied.problems.is_empty() => {
                (StepOutcome::Done(applied), StepResult::Done(self.named(action)))
            }
            Ok(applied) => {
                let cause = format!("exists but is not healthy: {}", applied.problems.join("; "));
                (StepOutcome::Done(applied), StepResult::Failed(cause))
            }
            Err(fault) => self.failure(&new, fault),
        };
        let given = match &ending {
            StepOutcome::Done(applied)
                if new.owns.is_none() && !new.external && !applied.outputs.is_empty() =>
            {
                format!(
                    " (the step's outputs were {})",
                    serde_json::Value::from(applied.outputs.clone())
                )
            }
            _ => String::new(),
        };
        match self.site.finish(state, new.revision, ending).await {
            // Report the outputs, because an id that could not be stored is the only way to find
            // the resource again.
            Err(StepResult::Failed(cause)) => {
                Err(StepResult::Failed(cause + &text::shorten(&given, 400)))
            }
            finished => finished.map(|()| Some(result)),
        }
    }

    fn failure(&self, entry: &Entry, fault: Fault) -> (StepOutcome, StepResult) {
        match (fault, decision_needed(self.site.editor, entry)) {
            (Fault::Failed(cause), _) if self.site.editor.runs_once() => {
                let failed = FailedRun {
                    attempt: once::attempt(self.site.editor, &entry.inputs),
                    reason: cause.clone(),
                    owner: self.site.context.journal.owner.clone(),
                    at: clock::now(),
                };
                (StepOutcome::Failed(failed), StepResult::Failed(cause))
            }
            (Fault::Failed(cause), _) => (StepOutcome::Undone, StepResult::Failed(cause)),
            (Fault::Partway(cause), undecided) => {
                let advice = match undecided {
                    Some(_) => format!(
                        "the resource may have been created; check it, then run `trueup state resolve {} --exists` or `--absent`",
                        entry.address
                    ),
                    None => "the resource may have been created, so the next apply reads it first"
                        .to_owned(),
                };
                (StepOutcome::Open, StepResult::Failed(format!("{cause}; {advice}")))
            }
            (Fault::Unknown(cause), Some(advice)) => {
                (StepOutcome::Open, StepResult::Undecided(format!("{cause}; {advice}")))
            }
            (Fault::Unknown(cause), None) => {
                let advice = "the next apply or reconcile checks whether the change happened";
                (StepOutcome::Open, StepResult::Failed(format!("{cause}; {advice}")))
            }
        }
    }
}

fn imported(seen: Observation) -> Result<Applied, Fault> {
    match seen {
        Observation::Present { outputs, problems, .. } => {
            Ok(Applied { outputs, problems, ..Applied::default() })
        }
        Observation::Absent => {
            Err(Fault::Failed("the external resource does not exist".to_owned()))
        }
        Observation::Unknown { reason } => Err(Fault::Failed(reason)),
    }
}
