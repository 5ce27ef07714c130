//! The parts of a step for a kind that plans its own changes. See [`consult`].

use super::Runner;
use crate::{
    engine::{
        consult::{self, Answer, Change, Question, Start},
        decision::{Cause, Decision},
        edges,
        journal::Journal,
        resolve,
        step_context::Attempt,
        step_result::StepResult,
    },
    model::{Action, Entry, Fields, Generation, Observation, Record, StoredObservation},
    os::clock,
    store::{State, Txn, keys},
};

impl Runner<'_> {
    /// Returns the decision that the kind's planner makes of `guess`, with its answer. An external
    /// resource needs none, because its step only reads.
    pub(super) async fn consult(
        &self,
        (record, inputs): (&Record, &Fields),
        state: &State,
        guess: Decision,
    ) -> Attempt<(Decision, Option<Answer>)> {
        let planner = self
            .site
            .editor
            .planner()
            .filter(|_| consult::is_needed(&guess) && !record.is_external());
        let Some(planner) = planner else { return Ok((guess, None)) };
        let (address, entry) = (self.address(), state.entry(self.address()).map(|it| &it.value));
        let may_import = self.step.action == Action::Import && guess.cause != Cause::Drift;
        let question = Question {
            address: address.clone(),
            inputs: inputs.clone(),
            unknown: Vec::new(),
            start: consult::start(planner, (record, inputs), entry, may_import),
            is_external: false,
            access: resolve::access(self.site.provider(), state, inputs),
        };
        // A create that depends on nothing else would be planned the same again. So would a
        // resource that is left as it is.
        let is_alone = record.dependencies.len() == 1 && question.start == Start::Nothing;
        let answer = match self.answers.get(address) {
            Some((asked, Ok(answer)))
                if *asked == question
                    && (is_alone
                        || (answer.change == Change::None
                            && self.step.cause != Cause::Recheck)) =>
            {
                answer.clone()
            }
            _ => {
                let new = Entry::new(address.clone(), 0, inputs.clone());
                let asking = Box::pin(self.site.caller(&new, state).caller.consult(&question));
                let answer = self.site.context.cancel.run_until_cancelled(asking).await;
                answer
                    .ok_or_else(StepResult::cancelled)?
                    .map_err(|why| StepResult::Failed(why.cause(address)))?
            }
        };
        match answer.refusal(&question, &guess) {
            Some(why) => Err(StepResult::Failed(why)),
            None => Ok((answer.decision(&question, guess), Some(answer))),
        }
    }

    /// Stores the resource as the answer found it, which has no side effect. Returns false if the
    /// store changed concurrently.
    pub(super) async fn store_as_found(
        &self,
        mut txn: Txn,
        state: &State,
        new: Entry,
        answer: Option<Answer>,
    ) -> Attempt<bool> {
        let doubtful = answer.as_ref().is_some_and(|it| it.change != Change::None);
        let (outputs, private) = answer.and_then(|it| it.current).unwrap_or_default();
        let new = Entry { outputs, private, doubtful, problems: Vec::new(), ..new };
        let external = state.copies(self.address()).filter(|it| it.external);
        Journal::guard(&mut txn, state, self.address());
        Journal::succeed(&mut txn, state, new, &external.map(|it| &it.value).collect::<Vec<_>>());
        Ok(self.site.commit(txn).await?.is_some())
    }

    /// Drops the entry of a resource that is missing, as a refresh does. Left as an old copy, it
    /// would later be deleted, and might by then name the new resource.
    pub(super) async fn drop_missing(&self, state: &State, old: &Entry) -> Attempt<()> {
        let mut txn = self.guarded();
        Journal::guard(&mut txn, state, self.address());
        edges::remove(self.site.store(), &mut txn, state, &[old]).await?;
        self.note_missing(txn, old.generation).await
    }

    pub(super) async fn note_missing(&self, mut txn: Txn, generation: Generation) -> Attempt<()> {
        let seen = StoredObservation {
            generation,
            at: clock::now(),
            observation: Observation::Absent,
            earlier: None,
        };
        txn.put(keys::stored_observation(self.address()), &seen);
        self.site.commit(txn).await.map(drop)
    }
}
