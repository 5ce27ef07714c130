//! What the agent's steps are committed through, by its rounds and by the tasks beside them.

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
    /// All of its steps are one operation, which goes by the session's lease.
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

    /// False where the store had moved on; the change that did it brings about the next round.
    pub async fn commit_moves(&self, txn: Txn, finished: Vec<StepReport>) -> store::Result<bool> {
        let done = self.session.commit(txn).await?.revision().is_some();
        if done {
            for step in finished {
                self.progress.log(step);
            }
        }
        Ok(done)
    }

    /// `None` where the store had moved on. A failure is worded for a link's or a share's report.
    pub async fn commit(&self, txn: Txn) -> Result<Option<Revision>, String> {
        Ok(self.session.commit(txn).await.map_err(|error| error.to_string())?.revision())
    }

    /// Commits a step's `result` and gives up its claim. With no result, the step is left interrupted.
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
