//! Wraps the real store so that the seed decides the order of calls, and checks invariants after
//! every commit.
//!
//! A whole run is one task on a paused clock. Each call first sleeps for a seeded time and then
//! runs without yielding, so thread timing has no effect.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::resources::Things;
use crate::{
    engine::verify::{self, FlawKind},
    fuzz::block_on,
    model::{Id, Revision},
    store::{
        Commit, Item, Listing, Range, Result, Sqlite, State, Store, StoreError, Txn, Update, Watch,
        Write, keys,
    },
};

/// The simulation state that outlives every operator.
pub struct Stage {
    pub store: Sqlite,
    pub things: Mutex<Things>,
    pub rng: Mutex<Rng>,
    pub trace: Mutex<Vec<String>>,
    /// The first invariant that was violated.
    pub broken: Mutex<Option<String>>,
    /// Deliberately breaks the journal's order: a step's first commit is acknowledged before it is
    /// written.
    pub writes_behind: bool,
}

impl Stage {
    pub fn chance(&self, percent: u32) -> bool {
        self.rng.lock().u32(..100) < percent
    }

    pub fn log(&self, line: String) {
        self.trace.lock().push(line);
    }

    pub fn require(&self, holds: bool, otherwise: impl FnOnce() -> String) {
        if !holds {
            let what = otherwise();
            self.log(format!("BROKEN: {what}"));
            self.broken.lock().get_or_insert(what);
        }
    }

    /// Lists everything except leases and receipts.
    pub fn listing(&self) -> Listing {
        let sections = [keys::RECORDS, keys::ENTRIES, keys::OBSERVATIONS, keys::CLAIMS];
        block_on(self.store.list(&keys::under(&[&sections[..], &keys::INDEXES].concat()))).unwrap()
    }

    pub fn state(&self) -> State {
        let Listing { revision, items } = self.listing();
        State { revision, ..State::of(&items).unwrap() }
    }

    pub fn restore(&self, items: &[Item]) {
        let mut txn = Txn::default();
        for item in self.listing().items {
            txn.remove(item.key);
        }
        let put = |Item { key, value, .. }| Write::Put { key, value, lease: None };
        txn.writes.extend(items.iter().cloned().map(put));
        block_on(self.store.commit(Arc::new(txn))).unwrap().revision().unwrap();
    }

    /// Checks that the snapshot verifies and accounts for every resource.
    pub fn check(&self) {
        let mut items = self.listing().items;
        let state = State::of(&items).unwrap();
        let records: Vec<_> = state.records.values().map(|record| &record.value).collect();
        let entries: Vec<_> = state.entries.values().map(|entry| &entry.value).collect();
        items.retain(|item| keys::is_index(&item.key));
        let mut flaws =
            verify::flaws(&records, &entries, |_| (FlawKind::MissingDependency, "dependency"));
        flaws.extend(verify::index_flaws(&[], &entries, &items));
        self.require(flaws.is_empty(), || format!("the snapshot does not verify: {flaws:?}"));
        let lost = self.things.lock().unaccounted(&entries);
        self.require(lost.is_empty(), || format!("the snapshot does not know of {lost:?}"));
    }
}

/// One operator's process, as seen by the store and the resources.
#[derive(Clone)]
pub struct Process(pub Arc<Life>);

pub struct Life {
    pub name: &'static str,
    pub stage: Arc<Stage>,
    /// Counts down at each crash point (before or after a commit or a side effect). The process
    /// dies at zero.
    pub fuse: Mutex<Option<u32>>,
    pub dead: CancellationToken,
    /// The fault rate, in percent of all calls.
    pub faults: u32,
    pub behind: Mutex<Option<Arc<Txn>>>,
}

impl Life {
    pub async fn turn(&self) {
        let pause = Duration::from_millis(self.stage.rng.lock().u64(1..8));
        tokio::time::sleep(pause).await;
        if self.dead.is_cancelled() {
            std::future::pending::<()>().await;
        }
    }

    pub async fn may_crash(&self, at: &str) {
        self.turn().await;
        let left =
            self.fuse.lock().as_mut().map(|fuse| std::mem::replace(fuse, fuse.wrapping_sub(1)));
        if left == Some(0) {
            self.stage.log(format!("{} crashes {at}", self.name));
            self.dead.cancel();
            std::future::pending::<()>().await;
        }
    }

    fn store(&self) -> &Sqlite {
        if let Some(txn) = self.behind.lock().take() {
            drop(block_on(self.stage.store.commit(txn)));
        }
        &self.stage.store
    }
}

#[async_trait]
impl Store for Process {
    async fn list(&self, ranges: &[Range]) -> Result<Listing> {
        self.0.turn().await;
        block_on(self.0.store().list(ranges))
    }

    async fn commit(&self, txn: Arc<Txn>) -> Result<Commit> {
        let (life, stage) = (&self.0, &self.0.stage);
        let lost = || StoreError::Unconfirmed("by the seed".to_owned());
        life.may_crash("before a commit").await;
        if stage.chance(life.faults / 8) {
            return Err(lost());
        }
        let claims = |write: &Write| matches!(write, Write::Put { key, .. } if key.starts_with(keys::CLAIMS));
        if stage.writes_behind && txn.writes.iter().any(claims) {
            let next = block_on(life.store().list(&[]))?.revision.0 + 1;
            *life.behind.lock() = Some(txn);
            return Ok(Commit::Done(Revision(next)));
        }
        let commit = block_on(life.store().commit(txn.clone()))?;
        if commit != Commit::Rejected {
            let shown = |write: &Write| match write {
                Write::Put { key, .. } => format!("+{key}"),
                Write::Remove(key) => format!("-{key}"),
            };
            let mut written: Vec<_> = txn.writes.iter().map(shown).collect();
            written.retain(|key| {
                [keys::ENTRIES, keys::CLAIMS].iter().any(|at| key[1..].starts_with(at))
            });
            stage.log(format!("{} commits {}", life.name, written.join(" ")));
            stage.check();
        }
        life.may_crash("after a commit").await;
        if stage.chance(life.faults / 8) { Err(lost()) } else { Ok(commit) }
    }

    fn watch(&self, ranges: &[Range], seen: Revision) -> Box<dyn Watch> {
        Box::new(Poller { process: self.clone(), ranges: ranges.to_vec(), seen })
    }

    async fn grant(&self) -> Result<Id> {
        block_on(self.0.stage.store.grant())
    }

    async fn revoke(&self, lease: Id) -> Result<()> {
        block_on(self.0.stage.store.revoke(lease))
    }
}

struct Poller {
    process: Process,
    ranges: Vec<Range>,
    seen: Revision,
}

#[async_trait]
impl Watch for Poller {
    async fn next(&mut self) -> Result<Update> {
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            let listing = self.process.list(&self.ranges).await?;
            if std::mem::replace(&mut self.seen, listing.revision) != listing.revision {
                return Ok(listing.into());
            }
        }
    }
}
