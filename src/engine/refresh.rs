//! Reads the real things in parallel, and stores what was seen beside the snapshot.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, future::try_join_all, stream};
use tokio::sync::mpsc;

use super::{Context, Journal, ownership};
use crate::{
    model::{Action, Address, Entry, Observation, Sighting, StepState, fields},
    os::clock,
    store::{Commit, Range, Result, State, Stored, Txn, keys},
};

/// Sightings per transaction.
const BATCH: usize = 32;

#[derive(Debug, Default)]
pub struct Findings {
    pub read: usize,
    /// Changed or gone.
    pub drifted: BTreeSet<Address>,
    pub unhealthy: BTreeSet<Address>,
    pub unknown: BTreeMap<Address, String>,
}

type Seen<'a> = (&'a Stored<Entry>, Sighting);

/// Reads the entries of the records in `scope`, and with `keep` stores what it saw. A step in
/// flight is about to say more than a read could, so its address is left out.
pub async fn refresh(
    context: Context<'_>,
    state: &State,
    scope: &BTreeSet<Address>,
    keep: bool,
) -> Result<Findings> {
    let is_read = |entry: &&Stored<Entry>| {
        let newest =
            state.entry(&entry.address).is_some_and(|new| new.generation == entry.generation);
        newest && !entry.group && entry.step.is_none()
    };
    let entries: Vec<_> =
        scope.iter().flat_map(|root| state.family(root)).filter(is_read).collect();
    context.progress.stage(entries.len());
    let (sender, receiver) = mpsc::unbounded_channel();
    let read_all = async move {
        let mut findings = Findings::default();
        let reads = stream::iter(0..entries.len()).map(|at| read(context, state, entries[at]));
        let mut reads = std::pin::pin!(
            reads.buffer_unordered(context.limits.parallel).take_until(context.cancel.cancelled())
        );
        while let Some((entry, sighting)) = reads.next().await {
            findings.add(&entry.address, &sighting.observation);
            if keep {
                let _ = sender.send((entry, sighting));
            }
        }
        context
            .progress
            .edit(|operation| operation.active.retain(|step| step.action != Action::Read));
        Ok(findings)
    };
    Ok(tokio::try_join!(read_all, store_all(context, state, receiver))?.0)
}

async fn read<'a>(context: Context<'_>, state: &State, entry: &'a Stored<Entry>) -> Seen<'a> {
    let address = &entry.address;
    context.progress.start(address, Action::Read);
    let limit = context.limits.timeout_for(state.records.get(&address.root()).map(|r| &r.value));
    let mut observation =
        context.providers.provider(address.kind()).read_within(entry, limit).await;
    // An external thing has no wanted content, so its drift is from what was last taken from it.
    if let Observation::Present { drift, outputs, .. } = &mut observation
        && entry.external
    {
        *drift = fields::diff(&entry.outputs, outputs);
    }
    let finding = observation.finding();
    let outcome = match (&observation, &finding) {
        (Observation::Unknown { .. }, _) => StepState::Failed,
        (_, Some(_)) => StepState::Noted,
        (_, None) => StepState::Done,
    };
    context.progress.finish(address, Action::Read, outcome, finding);
    context.progress.advance();
    (entry, Sighting { generation: entry.generation, at: clock::now(), observation })
}

impl Findings {
    fn add(&mut self, address: &Address, observation: &Observation) {
        self.read += 1;
        if let Observation::Unknown { reason } = observation {
            self.unknown.insert(address.clone(), reason.clone());
        } else if *observation == Observation::Absent || !observation.drift().is_empty() {
            self.drifted.insert(address.clone());
        } else if !observation.problems().is_empty() {
            self.unhealthy.insert(address.clone());
        }
    }
}

async fn store_all(
    context: Context<'_>,
    state: &State,
    mut results: mpsc::UnboundedReceiver<Seen<'_>>,
) -> Result<()> {
    let mut dependents: BTreeMap<&Address, BTreeSet<&Address>> = BTreeMap::new();
    for entry in state.entries.values() {
        for need in &entry.value.dependencies {
            dependents.entry(need).or_default().insert(&entry.value.address);
        }
    }
    let (mut arrived, mut absent_but_needed) = (Vec::new(), Vec::new());
    while results.recv_many(&mut arrived, 32 * BATCH).await > 0 {
        let mut txns = Vec::new();
        for (entry, sighting) in arrived.drain(..) {
            let mut txn = Txn::default();
            Journal::guard(&mut txn, state, &entry.address);
            txn.put(keys::sighting(&entry.address), &sighting);
            if sighting.observation == Observation::Absent {
                match dependents.get(&entry.address) {
                    Some(dependents) => absent_but_needed.push((entry, dependents)),
                    None => drop_entry(&mut txn, state, entry),
                }
            }
            txns.push(txn);
        }
        try_join_all(txns.chunks(BATCH).map(|batch| commit_each(context, batch))).await?;
    }
    // Dropping edges moves the dependents' revisions, so it waits until their own results are in.
    for (entry, dependents) in absent_but_needed {
        drop_with_edges(context, state, entry, dependents).await?;
    }
    Ok(())
}

/// Commits all together, or else one by one, so that a stale result spoils no other.
async fn commit_each(context: Context<'_>, batch: &[Txn]) -> Result<()> {
    let mut together = Txn::default();
    for txn in batch {
        together.append(txn.clone());
    }
    if context.session.commit(together).await? == Commit::Rejected {
        try_join_all(batch.iter().map(|txn| context.session.commit(txn.clone()))).await?;
    }
    Ok(())
}

fn drop_entry(txn: &mut Txn, state: &State, entry: &Entry) {
    txn.remove(keys::entry(&entry.id()));
    if let Some(key) = ownership::key(entry) {
        txn.remove(key);
    }
    if !state.records.contains_key(&entry.address) {
        txn.remove(keys::sighting(&entry.address));
    }
}

/// Where a dependent is busy the entry stays, and its sighting alone tells the planner that it is gone.
async fn drop_with_edges(
    context: Context<'_>,
    state: &State,
    gone: &Entry,
    dependents: &BTreeSet<&Address>,
) -> Result<()> {
    let ranges: Vec<_> =
        dependents.iter().map(|address| Range::Prefix(keys::copies(address))).collect();
    let fresh = State::load(&**context.session.store(), &ranges).await?;
    let mut txn = Txn::default();
    Journal::guard(&mut txn, state, &gone.address);
    drop_entry(&mut txn, state, gone);
    for dependent in fresh.entries.values() {
        let mut dependent = dependent.value.clone();
        if dependent.dependencies.remove(&gone.address) {
            Journal::amend(&mut txn, &fresh, &dependent);
        }
    }
    context.session.commit(txn).await.map(drop)
}
