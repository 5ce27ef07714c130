//! Commits the agent's steps, for both its rounds and its workers.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::timeout;

use super::system::System;
use crate::{
    engine::{Journal, Progress},
    model::{
        Address, Entry, Fields, Here, Operation, Owner, Revision, StepReport, StepState,
        StepStatus, Verb,
    },
    store::{self, Compare, Session, State, Txn, keys},
};

/// A store that takes longer than this to commit counts as unreachable.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(1);

/// A step that a worker runs from start to end. An instance's steps span several rounds instead,
/// so controllers commit their two halves separately, with `Context::begin` and `Context::finish`.
pub struct Step<'a> {
    /// Has at least the address's entries and claim. If it also has the record's entry, the step
    /// begins only if that still exists.
    pub state: &'a State,
    pub entry: Entry,
    pub status: StepStatus,
    /// Whether the snapshot already covers the side effect, which therefore need not wait for a
    /// store that is unreachable.
    pub is_covered: bool,
}

/// The result of a step's side effect.
#[derive(Default)]
pub struct Success<T> {
    pub value: T,
    /// The entry's private state from now on.
    pub private: Fields,
    pub note: Option<String>,
    pub warning: Option<String>,
}

pub struct Writer {
    pub system: Arc<dyn System>,
    pub session: Session,
    pub journal: Journal,
    pub progress: Progress,
}

impl Writer {
    /// Creates the writer. All the agent's steps form one operation, identified by the session's
    /// lease.
    pub fn new(session: Session, here: &Here, system: Arc<dyn System>) -> Self {
        let name = here.host.as_ref().map(|host| format!("@{}", host.address().name()));
        let (lease, actor) = (session.lease(), format!("agent{}", name.unwrap_or_default()));
        let operation =
            Operation::new(lease, Verb::Agent, String::new(), actor.clone(), system.now());
        let progress = Progress::new(operation, |step| {
            let note = step.note.as_deref().unwrap_or_default();
            tracing::info!("{} {} {note}", step.word(), step.address);
        });
        let journal = Journal { lease, owner: Owner { actor, operation: lease } };
        Self { system, session, journal, progress }
    }

    /// Journals a step, runs its side effect, commits the result and logs it. A failed side effect
    /// may still have happened, so the step is left interrupted for the next one's read to resolve.
    /// Returns `None` if the store changed concurrently.
    pub async fn run_step<T>(
        &self,
        Step { state, entry, status, is_covered }: Step<'_>,
        effect: impl Future<Output = Result<Success<T>, String>>,
    ) -> Result<Option<T>, String> {
        let (address, mut txn) = (entry.address.clone(), Txn::default());
        let report = StepReport::running(address.clone(), status.action(), self.system.now());
        if let Some(interrupted) = state.in_flight(&address).filter(|it| it.id() != entry.id()) {
            Journal::remove(&mut txn, state, &[interrupted]);
        }
        // The record may have been deleted while the worker was reading its target.
        if let Some(parent) = state.entry(&address.root()) {
            txn.require(Compare::Exists(keys::entry(&parent.id())));
        }
        let entry = self.journal.begin(&mut txn, state, entry, status, report.started);
        let (mut effect, mut commit) = (pin!(effect), pin!(self.commit(txn)));
        let (answer, mut early) = (timeout(COMMIT_TIMEOUT, &mut commit).await.ok(), None);
        if is_covered && !matches!(answer, Some(Ok(_))) {
            early = Some(effect.as_mut().await);
        }
        let answer = if let Some(answer) = answer { answer } else { commit.await };
        let Some(claim) = answer? else { return Ok(None) };
        let result = if let Some(result) = early { result } else { effect.await };

        let mut txn = Txn::default();
        if let Ok(Success { private, .. }) = &result {
            let copies: Vec<_> = state.copies(&address).map(|copy| &copy.value).collect();
            Journal::succeed(&mut txn, state, Entry { private: private.clone(), ..entry }, &copies);
        }
        let released = self.release(txn, &address, claim).await;
        let (outcome, note) = match &result {
            Ok(Success { warning: None, note, .. }) => (StepState::Done, note.clone()),
            Ok(Success { warning, .. }) => (StepState::Warned, warning.clone()),
            Err(error) => (StepState::Failed, Some(error.clone())),
        };
        self.progress.log(report.ended(outcome, self.system.now(), note));
        released.and(result).map(|success| Some(success.value))
    }

    /// Commits a round's moves. Returns false if the store changed concurrently; that change
    /// triggers the next round.
    pub async fn commit_moves(&self, txn: Txn, finished: Vec<StepReport>) -> store::Result<bool> {
        let done = self.session.commit(txn).await?.revision().is_some();
        if done {
            for step in finished {
                self.progress.log(step);
            }
        }
        Ok(done)
    }

    /// Returns `None` if the store changed concurrently. Errors are strings, for a binding's or
    /// placement's report.
    pub async fn commit(&self, txn: Txn) -> Result<Option<Revision>, String> {
        Ok(self.session.commit(txn).await.map_err(|error| error.to_string())?.revision())
    }

    /// Commits a step's `result` and releases its claim. An empty result leaves the step
    /// interrupted.
    pub async fn release(
        &self,
        mut result: Txn,
        address: &Address,
        claim: Revision,
    ) -> Result<(), String> {
        Journal::release(&mut result, address, claim);
        self.commit(result).await.map(drop)
    }
}
