//! Wraps the real store to inject faults and crashes, and checks the invariants after each commit.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::time::{sleep, timeout};

use super::{
    invariants,
    world::{Caller, Model, SECRET, World},
};
use crate::{
    fuzz::block_on,
    model::{Id, Revision},
    store::{
        Commit, Item, Listing, Range, Result, Store, StoreError, Txn, Update, Watch, Write, keys,
    },
};

/// Returns the update from `old` to the items in `new`.
fn changes<'a>(
    old: &BTreeMap<String, Revision>,
    new: impl Iterator<Item = &'a Item> + Clone,
    revision: Revision,
) -> Update {
    let put = new.clone().filter(|it| old.get(&it.key) != Some(&it.revision)).cloned().collect();
    let mut removed = old.clone();
    new.for_each(|item| _ = removed.remove(&item.key));
    Update { revision, reset: false, put, removed: removed.into_keys().collect() }
}

fn revisions<'a>(items: impl Iterator<Item = &'a Item>) -> BTreeMap<String, Revision> {
    items.map(|item| (item.key.clone(), item.revision)).collect()
}

impl World {
    /// Brings the model's copy of the store up to date, and checks the change.
    fn note_write(&self, model: &mut Model) {
        let Listing { revision, items } = block_on(self.store.list(&[Range::prefix("")])).unwrap();
        let update = changes(&revisions(model.items.values()), items.iter(), revision);
        let keys = update.put.iter().map(|item| &item.key).chain(&update.removed);
        let changes_snapshot = keys.clone().any(|key| key.starts_with(keys::ENTRIES));
        let before = changes_snapshot.then(|| model.state.clone());
        model.items = items.into_iter().map(|item| (item.key.clone(), item)).collect();
        model.state.apply(&update).unwrap();
        if let Some(before) = before {
            invariants::check_commit(model, &before);
        }
        self.written.notify_waiters();
    }

    pub fn expire_agent_leases(&self) {
        let mut model = self.model();
        for lease in std::mem::take(&mut model.agent_leases) {
            block_on(self.store.revoke(lease)).unwrap();
            model.expired.insert(lease);
        }
        self.note_write(&mut model);
    }
}

impl Caller {
    async fn reach_store(&self) -> Result<()> {
        self.turn().await;
        if self.is_agent && self.world.model().store_is_down {
            sleep(Duration::from_millis(1500)).await;
            return Err(StoreError::Unreachable { store: "sim".into(), why: "down".into() });
        }
        Ok(())
    }
}

#[async_trait]
impl Store for Caller {
    async fn list(&self, ranges: &[Range]) -> Result<Listing> {
        self.reach_store().await?;
        block_on(self.world.store.list(ranges))
    }

    async fn commit(&self, txn: Arc<Txn>) -> Result<Commit> {
        self.reach_store().await?;
        let commit = |model: &mut Model| {
            let lost = || StoreError::Unconfirmed("by the seed".to_owned());
            if self.is_agent && model.has_fault() {
                return Err(lost());
            }
            let commit = block_on(self.world.store.commit(txn.clone()))?;
            for write in txn.writes.iter().filter(|_| commit != Commit::Rejected) {
                let Write::Put { key, value, lease } = write else { continue };
                let is_expired = lease.is_some_and(|lease| model.expired.contains(&lease));
                model.require(!is_expired, || format!("an expired lease commits {key}"));
                let leaks = memchr::memmem::find(value, SECRET.as_bytes()).is_some();
                model.require(!leaks, || format!("{key} contains the secret"));
            }
            self.world.note_write(model);
            if self.is_agent && model.has_fault() { Err(lost()) } else { Ok(commit) }
        };
        self.effect("a commit", commit).await
    }

    fn watch(&self, ranges: &[Range], revision: Revision) -> Box<dyn Watch> {
        Box::new(Watcher { caller: self.clone(), ranges: ranges.to_vec(), revision, seen: None })
    }

    async fn grant(&self) -> Result<Id> {
        self.reach_store().await?;
        let lease = block_on(self.world.store.grant())?;
        self.world.model().agent_leases.extend(self.is_agent.then_some(lease));
        Ok(lease)
    }

    async fn revoke(&self, lease: Id) -> Result<()> {
        self.reach_store().await?;
        block_on(self.world.store.revoke(lease))?;
        self.world.note_write(&mut self.world.model());
        Ok(())
    }
}

struct Watcher {
    caller: Caller,
    ranges: Vec<Range>,
    revision: Revision,
    /// What the last update left the watcher with. The first update replaces everything.
    seen: Option<BTreeMap<String, Revision>>,
}

#[async_trait]
impl Watch for Watcher {
    async fn next(&mut self) -> Result<Update> {
        let world = &self.caller.world;
        loop {
            let is_behind = world.model().state.revision > self.revision;
            if !is_behind {
                let _ = timeout(Duration::from_secs(2), world.written.notified()).await;
            }
            self.caller.reach_store().await?;
            if world.model().state.revision > self.revision {
                break;
            }
        }
        let model = self.caller.world.model();
        let items = model
            .items
            .values()
            .filter(|it| self.ranges.iter().any(|range| range.contains(&it.key)));
        self.revision = model.state.revision;
        let old = self.seen.replace(revisions(items.clone()));
        Ok(Update {
            reset: old.is_none(),
            ..changes(&old.unwrap_or_default(), items, self.revision)
        })
    }
}
