//! One step on one resource, from its claim to its result.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{
    Applied, Context, Editor, Fault, Journal, Step, StepResult, decide, ownership, recover,
    resolve::{self, Resolved},
    within,
};
use crate::{
    model::{Action, Address, Entry, Observation, Record, Revision, Sighting, Span, StepStatus},
    os::clock,
    store::{Commit, Compare, Mirror, Range, State, Store, StoreError, Stored, Txn, keys},
};

/// Ends a step early. `StepResult` is the outcome either way; this only lets `?` carry it.
type Attempt<T> = Result<T, StepResult>;

impl From<StoreError> for StepResult {
    fn from(error: StoreError) -> Self {
        Self::Failed(error.to_string())
    }
}

pub struct Runner<'a> {
    context: Context<'a>,
    editor: &'a dyn Editor,
    step: &'a Step,
    /// The record that the step was planned for; `None` where it had none.
    record: Option<&'a Stored<Record>>,
    limit: Duration,
}

impl<'a> Runner<'a> {
    pub fn new(
        context: Context<'a>,
        editor: &'a dyn Editor,
        step: &'a Step,
        planned: &'a State,
    ) -> Self {
        let record = planned.records.get(&step.address);
        let limit = context.limits.timeout_for(record.map(|record| &record.value));
        Self { context, editor, step, record, limit }
    }

    pub async fn run(&self) -> StepResult {
        let ran = match self.record {
            Some(record) if self.step.action != Action::Delete => self.converge(record).await,
            _ => self.clean_up().await,
        };
        ran.unwrap_or_else(|early| early)
    }

    fn address(&self) -> &Address {
        &self.step.address
    }

    async fn commit(&self, txn: Txn) -> Attempt<Option<Revision>> {
        Ok(self.context.session.commit(txn).await.map(Commit::revision)?)
    }

    /// The store's present view of this address, once nothing on it is in flight.
    async fn at_rest(&self) -> Attempt<State> {
        let deadline = Instant::now() + self.limit;
        let mut ranges = keys::about(self.address()).to_vec();
        let needs = self.record.iter().flat_map(|record| &record.dependencies);
        ranges.extend(needs.map(|need| Range::Prefix(keys::copies(need))));
        loop {
            let state = State::load(self.store(), &ranges).await?;
            if state.records.get(self.address()).map(|r| r.revision)
                != self.record.map(|r| r.revision)
            {
                return Err(StepResult::Skipped(
                    "its record has changed since the plan".to_owned(),
                ));
            }
            let interrupted = state.copies(self.address()).find(|copy| copy.step.is_some());
            if let Some(claim) = state.claims.get(self.address()) {
                self.wait_for(&claim.actor, deadline).await?;
            } else if let Some(entry) = interrupted {
                let seen = self.read(entry).await;
                self.commit(
                    recover::settle(self.editor, &state, entry, seen)
                        .map_err(StepResult::Failed)?,
                )
                .await?;
            } else {
                return Ok(state);
            }
        }
    }

    async fn wait_for(&self, holder: &str, deadline: Instant) -> Attempt<()> {
        let progress = self.context.progress;
        progress.wait(self.address(), self.step.action, format!("for {holder}"));
        let claim = [Range::Key(keys::claim(self.address()))];
        let mut mirror = Mirror::open(self.store(), &claim).await?;
        while !mirror.state.claims.is_empty() {
            match self
                .context
                .cancel
                .run_until_cancelled(timeout_at(deadline, mirror.advance()))
                .await
            {
                Some(Ok(advanced)) => drop(advanced?),
                Some(Err(_)) => {
                    return Err(StepResult::Failed(format!(
                        "{holder} still holds it after {}",
                        Span(self.limit)
                    )));
                }
                None => return Err(StepResult::cancelled()),
            }
        }
        progress.start(self.address(), self.step.action);
        Ok(())
    }

    async fn read(&self, entry: &Entry) -> Observation {
        self.context.providers.provider(self.address().kind()).read_within(entry, self.limit).await
    }

    fn guarded(&self) -> Txn {
        let mut txn = Txn::default();
        txn.expect(keys::record(self.address()), self.record.map(|record| record.revision));
        txn
    }

    fn store(&self) -> &dyn Store {
        &**self.context.session.store()
    }

    async fn converge(&self, record: &Record) -> Attempt<StepResult> {
        let provider = self.context.providers.provider(self.address().kind());
        loop {
            let mut state = self.at_rest().await?;
            if self.step.action == Action::Record {
                // Bookkeeping never turns into the repair of drift that nobody was shown.
                state.sightings.clear();
            }
            let inputs = resolve::inputs(provider, record, &state).map_err(StepResult::Failed)?;
            let resolved = Resolved { inputs, known: true };
            let Some(decision) = decide::edited(self.editor, record, &resolved, &state) else {
                return Ok(StepResult::Unneeded);
            };
            let action = decision.action;
            let is_planned = !self.step.certain || self.step.old_copy || action == self.step.action;
            if !is_planned && action != Action::Record {
                return Ok(StepResult::Skipped("it has changed since the plan".to_owned()));
            }
            if action == Action::Replace && record.is_protected() {
                return Ok(StepResult::Failed("it is protected, and would be replaced".to_owned()));
            }
            let old = state.entry(self.address()).map(|old| &old.value);
            let mut new = match old {
                Some(old) if action == Action::Record => {
                    Entry { problems: Vec::new(), ..old.clone() }
                }
                _ => Entry::new(
                    self.address().clone(),
                    state.next_generation(self.address()),
                    resolved.inputs,
                ),
            };
            new.dependencies = resolve::in_snapshot(&state, &record.dependencies);
            new.applied = Some(record.hash.clone());
            new.external = record.is_external();
            new.owns = match action {
                Action::Create | Action::Replace => Some(self.editor.locate(&new.inputs).await),
                Action::Read => None,
                _ => old.and_then(|old| old.owns.clone()),
            };
            let mut txn = self.guarded();
            for need in new.dependencies.iter().filter_map(|need| state.entry(need)) {
                txn.require(Compare::Exists(keys::entry(&need.id())));
            }
            let result = if action == Action::Record {
                Journal::amend(&mut txn, &state, &new);
                self.commit(txn).await?.map(|_| StepResult::Unneeded)
            } else {
                self.change(txn, &state, action, new, record.adopts()).await?
            };
            if let Some(result) = result {
                return Ok(result);
            }
        }
    }

    /// `None` where the store had moved on, and nothing was done.
    async fn change(
        &self,
        mut txn: Txn,
        state: &State,
        action: Action,
        new: Entry,
        adopt: bool,
    ) -> Attempt<Option<StepResult>> {
        let status = match action {
            Action::Read => StepStatus::Reading,
            Action::Update => StepStatus::Updating,
            _ => StepStatus::Creating,
        };
        let (mut overwrite, mut undo) = (adopt, Txn::default());
        if status == StepStatus::Creating {
            let taken = ownership::take(self.store(), self.editor, &mut txn, &new).await?;
            (overwrite, undo) = (adopt || taken.inherited, taken.undo);
        }
        let new = self.context.journal.begin(&mut txn, state, new, status, clock::now());
        let Some(claim) = self.commit(txn).await? else { return Ok(None) };
        let effect = async {
            match (status, state.entry(self.address())) {
                (StepStatus::Reading, _) => imported(self.read(&new).await),
                (StepStatus::Updating, Some(old)) => {
                    self.bounded(self.editor.update(old, &new)).await
                }
                _ => self.bounded(self.editor.create(&new, overwrite)).await,
            }
        };
        let mut txn = Txn::default();
        let result = match effect.await {
            Ok(Applied { outputs, private, problems }) => {
                let result = match &problems[..] {
                    [] => StepResult::Done(action),
                    _ => StepResult::Failed(format!(
                        "it exists but is not healthy: {}",
                        problems.join("; ")
                    )),
                };
                let superseded = recover::superseded(self.editor, state, &new);
                Journal::succeed(&mut txn, Entry { outputs, private, problems, ..new }, superseded);
                result
            }
            Err(fault) => {
                if matches!(fault, Fault::Failed(_)) {
                    txn = undo;
                }
                failure(&mut txn, new, fault)
            }
        };
        self.finish(txn, claim).await.map(|()| Some(result))
    }

    /// Deletes every copy that the record does not want.
    async fn clean_up(&self) -> Attempt<StepResult> {
        let mut result = StepResult::Unneeded;
        loop {
            let state = self.at_rest().await?;
            let wanted = usize::from(self.record.is_some());
            let Some(doomed) = state.copies(self.address()).rev().nth(wanted) else {
                if result == StepResult::Done(Action::Delete) {
                    self.restore_if_twin(&state).await?;
                }
                return Ok(result);
            };
            let mut txn = self.guarded();
            let ours = ownership::holds(self.store(), &mut txn, doomed).await?;
            let (doomed, status) = (doomed.value.clone(), StepStatus::Deleting);
            let doomed = self.context.journal.begin(&mut txn, &state, doomed, status, clock::now());
            let Some(claim) = self.commit(txn).await? else { continue };
            let effect =
                if ours { self.bounded(self.editor.delete(&doomed)).await } else { Ok(()) };
            let mut txn = Txn::default();
            if let Err(fault) = effect {
                let result = failure(&mut txn, doomed, fault);
                return self.finish(txn, claim).await.map(|()| result);
            }
            if let Some(key) = ownership::key(&doomed).filter(|_| ours) {
                txn.remove(key);
            }
            Journal::succeed(&mut txn, doomed, []);
            self.finish(txn, claim).await?;
            result = if ours { StepResult::Done(Action::Delete) } else { StepResult::LetGo };
        }
    }

    /// The old copy may have been the new one under a name that nothing gave away, such as another
    /// host name of one server. Then its delete took both, and the new one is made again.
    async fn restore_if_twin(&self, state: &State) -> Attempt<()> {
        let (Some(record), Some(kept)) = (self.record, state.entry(self.address())) else {
            return Ok(());
        };
        let observation = self.read(kept).await;
        if observation != Observation::Absent {
            return Ok(());
        }
        let mut txn = Txn::default();
        Journal::guard(&mut txn, state, self.address());
        txn.put(
            keys::sighting(self.address()),
            &Sighting { generation: kept.generation, at: clock::now(), observation },
        );
        self.commit(txn).await?;
        Some(self.converge(record).await?).filter(|result| !result.succeeded()).map_or(Ok(()), Err)
    }

    async fn bounded<T>(&self, effect: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        within(self.limit, effect).await.map_err(Fault::Unknown)?
    }

    async fn finish(&self, mut txn: Txn, claim: Revision) -> Attempt<()> {
        Journal::release(&mut txn, self.address(), claim);
        let lost =
            || StepResult::Failed("its claim was lost before its result was recorded".to_owned());
        self.commit(txn).await?.map(drop).ok_or_else(lost)
    }
}

fn failure(txn: &mut Txn, entry: Entry, fault: Fault) -> StepResult {
    StepResult::Failed(match fault {
        Fault::Failed(cause) => {
            Journal::fail(txn, entry);
            cause
        }
        Fault::Unknown(cause) => {
            format!("{cause}; the next apply or reconcile finds out whether it happened")
        }
    })
}

fn imported(seen: Observation) -> Result<Applied, Fault> {
    match seen {
        Observation::Present { outputs, problems, .. } => {
            Ok(Applied { outputs, problems, ..Applied::default() })
        }
        Observation::Absent => Err(Fault::Failed("it is external, and does not exist".to_owned())),
        Observation::Unknown { reason } => Err(Fault::Failed(reason)),
    }
}
