//! Commits the agent's steps, for both its rounds and its workers.

use crate::{
    engine::{Journal, Progress},
    model::{Address, Here, Operation, Owner, Revision, StepReport, Verb},
    os::clock,
    store::{self, Session, Txn},
};

pub struct Writer {
    pub session: Session,
    pub journal: Journal,
    pub progress: Progress,
}

impl Writer {
    /// Creates the writer. All the agent's steps form one operation, identified by the session's
    /// lease.
    pub fn new(session: Session, here: &Here) -> Self {
        let name = here.host.as_ref().map(|host| format!("@{}", host.address().name()));
        let (lease, actor) = (session.lease(), format!("agent{}", name.unwrap_or_default()));
        let operation =
            Operation::new(lease, Verb::Agent, String::new(), actor.clone(), clock::now());
        let progress = Progress::new(operation, |step| {
            let note = step.note.as_deref().unwrap_or_default();
            tracing::info!("{} {} {note}", step.word(), step.address);
        });
        let journal = Journal { lease, owner: Owner { actor, operation: lease } };
        Self { session, journal, progress }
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
