//! One job on one link: read the balancer, and change it in a journaled step where it differs.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{Writer, links::Wish};
use crate::{
    engine::{Journal, within},
    model::{
        Action, Address, Endpoints, Entry, Revision, StepReport, StepState, StepStatus,
        TargetReport, fields,
    },
    os::{Folder, clock},
    providers::{
        balancer::{Pool, PoolChange},
        route::{self, Link},
    },
    store::{State, Txn},
};

pub struct Job {
    folder: Folder,
    writer: Arc<Writer>,
    address: Address,
    wish: Wish,
    /// Pools that the link had before, whose draining members count as its own.
    former: BTreeSet<String>,
    /// The link's own entries and claim.
    state: State,
}

/// The pool in the end, and the write that was made; `None` where the store had moved on.
type Attempt = Result<Option<(Pool, Option<PoolChange>)>, String>;

impl Job {
    pub fn new(
        folder: &Folder,
        writer: Arc<Writer>,
        whole: &State,
        address: &Address,
        wish: Wish,
        former: BTreeSet<String>,
    ) -> Self {
        let state = State {
            revision: whole.revision,
            entries: whole.copies(address).map(|copy| (copy.id(), copy.clone())).collect(),
            claims: whole
                .claims
                .get(address)
                .map(|claim| (address.clone(), claim.clone()))
                .into_iter()
                .collect(),
            ..State::default()
        };
        Self { folder: folder.clone(), writer, address: address.clone(), wish, former, state }
    }

    /// The step that the snapshot alone calls for. Drift may call for one besides.
    pub fn expected(&self) -> Option<Action> {
        let Some(link) = &self.wish.link else { return Some(Action::Delete) };
        match self.state.entries.values().collect::<Vec<_>>()[..] {
            [only] if only.step.is_none() && only.inputs == fields::of(link) => None,
            ref copies if copies.iter().all(|copy| copy.step.is_some()) => Some(Action::Create),
            _ => Some(Action::Update),
        }
    }

    pub async fn run(self) -> Option<TargetReport> {
        let started = Instant::now();
        let attempt = match (self.state.claims.get(&self.address), &self.wish.link) {
            // An earlier job could not commit its result. Letting go leaves its step interrupted.
            (Some(claim), _) => self.finish(Txn::default(), claim.revision).await.map(|()| None),
            (None, Some(link)) => self.sync_all_pools(link).await,
            (None, None) => self.remove().await,
        };
        let took_ms = started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        let report = TargetReport {
            took_ms,
            answers: self.wish.asked,
            ..TargetReport::empty(self.address, clock::now())
        };
        match attempt {
            Ok(done) => done.map(|(pool, change)| pool.reported(report, change)),
            Err(error) => Some(TargetReport { error: Some(error), ..report }),
        }
    }

    async fn ask(&self, call: impl Future<Output = Result<Pool, String>>) -> Result<Pool, String> {
        within(self.wish.timeout, call).await?
    }

    fn recorded(&self) -> impl Iterator<Item = Link> {
        self.state.entries.values().filter_map(|copy| Link::recorded(copy))
    }

    async fn sync_all_pools(&self, link: &Link) -> Attempt {
        let Some((mut pool, change)) = self.sync(link).await? else { return Ok(None) };
        let target = link.target(&self.folder, &self.address);
        for former in &self.former {
            pool.draining.extend(self.ask(target.read(former)).await?.draining);
        }
        Ok(Some((pool, change)))
    }

    async fn sync(&self, link: &Link) -> Attempt {
        let target = link.target(&self.folder, &self.address);
        let found = self.ask(target.read(&link.pool)).await?;
        let owned = route::owned(&self.state, &self.address);
        let change = link.change(&found, &owned);
        let Some(action) = self.expected().or(change.as_ref().map(|_| Action::Update)) else {
            return Ok(Some((found, None)));
        };
        let mut entry = Entry::new(
            self.address.clone(),
            self.state.next_generation(&self.address),
            fields::of(link),
        );
        entry.dependencies.extend(self.wish.balancer.clone());
        entry.private.insert(route::INHERITED.to_owned(), serde_json::json!(owned));
        let mut txn = Txn::default();
        if let Some(interrupted) = self.state.in_flight(&self.address) {
            Journal::remove(&mut txn, &self.state, &[interrupted]);
        }
        let status =
            if action == Action::Create { StepStatus::Creating } else { StepStatus::Updating };
        let effect = async {
            let pool = match &change {
                Some(change) => self.ask(target.change(&link.pool, change.clone())).await?,
                None => found,
            };
            for old in self.recorded().filter(|old| old.pool != link.pool) {
                self.ask(target.release(&old.pool)).await?;
            }
            Ok(pool)
        };
        let note =
            change.as_ref().map(|change| format!("+{} −{}", change.add.len(), change.drain.len()));
        Ok(self.step(txn, entry, status, note, effect).await?.map(|pool| (pool, change)))
    }

    /// Waits for the pool's requests to finish, since the route's service may be the next to go.
    async fn remove(&self) -> Attempt {
        let Some(newest) = self.state.entry(&self.address) else { return Ok(None) };
        let effect = async {
            for link in self.recorded() {
                let target = link.target(&self.folder, &self.address);
                let deadline = Instant::now() + link.drain_timeout.0;
                let owned = route::owned(&self.state, &self.address);
                let mut pool = match &self.wish.heir {
                    Some(heir) => {
                        let change = PoolChange {
                            rule: heir.rule.clone(),
                            add: Endpoints::new(),
                            drain: &owned - &heir.members,
                        };
                        self.ask(target.change(&link.pool, change)).await?
                    }
                    None => self.ask(target.release(&link.pool)).await?,
                };
                while !pool.draining.is_empty() && Instant::now() < deadline {
                    sleep(Duration::from_millis(20)).await;
                    pool = self.ask(target.read(&link.pool)).await?;
                }
            }
            Ok(Pool::default())
        };
        let removed = self
            .step(Txn::default(), newest.value.clone(), StepStatus::Deleting, None, effect)
            .await?;
        Ok(removed.map(|pool| (pool, None)))
    }

    /// A write that fails may still have reached the balancer, so its step is left interrupted, and
    /// the next job's read settles it.
    async fn step(
        &self,
        mut txn: Txn,
        entry: Entry,
        status: StepStatus,
        note: Option<String>,
        effect: impl Future<Output = Result<Pool, String>>,
    ) -> Result<Option<Pool>, String> {
        let Writer { session, journal, progress } = &*self.writer;
        let report = StepReport::running(self.address.clone(), status.action(), clock::now());
        let mut entry = journal.begin(&mut txn, &self.state, entry, status, report.started);
        let Some(claim) = session.commit(txn).await.map_err(|error| error.to_string())?.revision()
        else {
            return Ok(None);
        };
        let result = effect.await;
        let mut txn = Txn::default();
        if result.is_ok() {
            entry.private.clear();
            let copies: Vec<_> = self.state.copies(&self.address).map(|copy| &copy.value).collect();
            Journal::succeed(&mut txn, &self.state, entry, &copies);
        }
        self.finish(txn, claim).await?;
        progress.log(match &result {
            Ok(_) => report.ended(StepState::Done, clock::now(), note),
            Err(error) => report.ended(StepState::Failed, clock::now(), Some(error.clone())),
        });
        result.map(Some)
    }

    async fn finish(&self, mut txn: Txn, claim: Revision) -> Result<(), String> {
        Journal::release(&mut txn, &self.address, claim);
        self.writer.session.commit(txn).await.map(drop).map_err(|error| error.to_string())
    }
}
