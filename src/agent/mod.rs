//! The background process that keeps one machine's services, balancers and routes as recorded.
//!
//! It works in rounds. Each looks at the store and at the processes, commits the next moves, and
//! publishes how things stand. No round depends on an earlier one, so a new agent needs no recovery
//! beyond taking over the claims of the last. Crashes are handled apart, by each process's supervisor.

mod auditions;
mod balancers;
mod instance_steps;
mod keyring;
mod links;
mod pass;
mod processes;
mod reports;
mod routes;
mod services;
mod supervisor;
mod tenure;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
pub use tenure::{Stay, end_everything, run};
use tokio::time::sleep;

use self::{
    links::Links,
    pass::{Pass, Tending},
    processes::Processes,
};
use crate::{
    engine::{Journal, Progress},
    model::{Ending, Operation, Outcome, Owner, Phase, Verb},
    ops::{self, Stack},
    os::clock,
    providers::{balancer, route, service},
    store::{Mirror, Result, Session, keys},
};

/// Between rounds while something waits for time to pass.
const BUSY_TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_secs(2);

/// What the agent's steps are committed through.
struct Writer {
    session: Session,
    journal: Journal,
    progress: Progress,
}

struct Agent<'a> {
    stack: &'a Stack,
    writer: Arc<Writer>,
    mirror: Mirror,
    processes: &'a mut Processes,
    links: Links,
    published: Option<Operation>,
}

enum Round {
    /// It wrote to the store, so the next is due at once.
    Wrote,
    Waiting,
    Quiet,
}

impl<'a> Agent<'a> {
    async fn start(stack: &'a Stack, processes: &'a mut Processes) -> Result<Self> {
        let session = Session::open(stack.store.clone()).await?;
        let owner = Owner { actor: "agent".to_owned(), operation: session.lease() };
        let operation = Operation::new(
            owner.operation,
            Verb::Agent,
            String::new(),
            owner.actor.clone(),
            clock::now(),
        );
        let progress = Progress::new(operation, |step| {
            tracing::info!(
                "{} {} {}",
                step.status(),
                step.address,
                step.note.as_deref().unwrap_or_default()
            );
        });
        let writer = Arc::new(Writer {
            journal: Journal { lease: session.lease(), owner },
            session,
            progress,
        });
        let mut ranges = keys::everything();
        ranges
            .retain(|range| !range.contains(keys::OPERATIONS) && !range.contains(keys::SIGHTINGS));
        let mirror = Mirror::open(&*stack.store, &ranges).await?;
        let links = Links::new(stack.folder.clone(), writer.clone());
        Ok(Self { stack, writer, mirror, processes, links, published: None })
    }

    async fn round(&mut self) -> Result<Round> {
        self.links.collect();
        self.mirror.catch_up(self.writer.session.latest()).await?;
        let state = &self.mirror.state;
        self.processes.follow(state);
        let mut pass = Pass {
            kinds: &self.stack.kinds,
            state,
            journal: &self.writer.journal,
            processes: self.processes,
            links: &mut self.links,
            now: clock::now(),
            tended: BTreeMap::new(),
        };
        // Routes need to know how their balancers stand, and services what their routes hold.
        pass.tend_all(balancer::KIND, balancers::tend);
        pass.tend_all(route::KIND, routes::tend);
        pass.tend_all(service::KIND, services::tend);
        let tended = pass.tended;
        self.links.forget_others();

        let waiting = tended.values().any(|tending| tending.phase == Phase::Working);
        let mut active: Vec<_> =
            tended.values().flat_map(|tending| tending.active.iter().cloned()).collect();
        active.extend(self.links.active());
        self.writer.progress.edit(|operation| operation.active = active);
        let operation = self.writer.progress.snapshot();
        let changed =
            Some(&operation).filter(|&operation| self.published.as_ref() != Some(operation));
        let reports = reports::changed(
            state,
            &tended,
            self.processes,
            &self.links,
            changed,
            self.writer.session.lease(),
        );

        let moves = tended.into_values().filter(|tending| !tending.txn.is_empty());
        let moves = try_join_all(moves.map(|tending| self.writer.commit_moves(tending)));
        let publish = async {
            if reports.is_empty() {
                Ok(())
            } else {
                self.writer.session.commit(reports).await.map(drop)
            }
        };
        let (committed, published) = tokio::join!(moves, publish);
        published?;
        self.published = Some(operation);
        Ok(if committed?.contains(&true) {
            Round::Wrote
        } else if waiting {
            Round::Waiting
        } else {
            Round::Quiet
        })
    }

    /// Returns when another round may have something to do.
    async fn rest(&mut self, round: &Round) -> Result<()> {
        let tick = match round {
            Round::Wrote => return Ok(()),
            Round::Waiting => BUSY_TICK,
            Round::Quiet => IDLE_TICK,
        };
        let store_changed = async {
            while !self.mirror.advance().await? {}
            Ok(())
        };
        tokio::select! {
            changed = store_changed => return changed,
            () = self.processes.changed() => {}
            () = self.links.attention() => {}
            () = sleep(tick) => {}
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        !ops::wants_agent(&self.stack.kinds, &self.mirror.state)
    }

    /// Leaves the account of its steps behind. The processes run on.
    async fn leave(self) {
        drop(self.links);
        let mut operation = self.writer.progress.snapshot();
        operation.active.clear();
        operation.ending = Some(Ending {
            at: clock::now(),
            outcome: Outcome::Done,
            message: "it has exited".to_owned(),
        });
        if operation.logged > 0
            && let Ok(txn) = ops::keep_finished(&*self.stack.store, &operation).await
        {
            let _ = self.writer.session.commit(txn).await;
        }
        self.writer.session.close().await;
    }
}

impl Writer {
    /// False where the store had moved on; the change that did it brings about the next round.
    async fn commit_moves(&self, tending: Tending) -> Result<bool> {
        let done = self.session.commit(tending.txn).await?.revision().is_some();
        if done {
            tending.finished.into_iter().for_each(|step| self.progress.log(step));
        }
        Ok(done)
    }
}
