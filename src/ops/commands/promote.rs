//! The `promote` operation: lets a canary's rollout go on, and waits for it.

use std::collections::BTreeSet;

use crate::{
    kinds::service,
    model::{
        Address, Ask, Record,
        rollout::{GuardedRollout, RolloutStage},
    },
    ops::{
        run::{
            Run,
            follow::{Follower, Until},
            summary::Summary,
        },
        stack::{
            error::{Error, Result},
            lookup,
        },
    },
    os::retry::{RetryPolicy, retry_on_conflict},
    store::{Range, State, Txn, keys},
};

pub async fn promote(run: &Run<'_>, name: &str) -> Result<Summary> {
    let address = lookup::find(run.stack, name, Some(service::KIND)).await?;
    let follower = Follower::start(run, &BTreeSet::from([address.clone()])).await?;
    let (record, version) = commit(run, &address).await?;
    let mut summary = Summary { message: format!("{address} to {version}"), ..Summary::default() };
    summary.touched.insert(address.clone());
    run.describe(summary.message.clone());
    run.announce();
    let asked = follower.ask([&address], Ask::Look).await.map_err(Error::after_commit)?;
    summary.add_wait(&address, follower.wait(&address, asked, Until::Settled).await);
    if let Some(superseded) = follower.superseded_warning(&record) {
        summary.fail(&address, superseded);
        summary.is_overtaken = true;
    }
    Ok(summary)
}

/// Ends the canary stage. Returns the record, and the name of the version.
async fn commit(run: &Run<'_>, address: &Address) -> Result<(Record, String)> {
    let (record_key, key) = (keys::record(address), keys::rollout(address));
    let mut attempts = retry_on_conflict(RetryPolicy::STORE);
    while attempts.next().await {
        let state =
            State::load(run.store(), &[record_key.clone(), key.clone()].map(Range::Key)).await?;
        let stored = state.records.get(address).zip(state.rollouts.get(address));
        let Some((record, rollout)) = stored.filter(|(_, it)| it.canary().is_some()) else {
            let why = stored.map(|(_, it)| match it.failure() {
                Some(failure) => format!("; its rollout has failed: {}", failure.reason),
                None => format!("; {} is already being rolled out", it.new_name),
            });
            return Err(Error::Invalid(format!(
                "{address} has no canary to promote{}",
                why.unwrap_or_default()
            )));
        };
        let mut txn = Txn::default();
        txn.expect(record_key.clone(), Some(record.revision))
            .expect(key.clone(), Some(rollout.revision));
        txn.put(
            key.clone(),
            &GuardedRollout { stage: RolloutStage::Rolling, ..rollout.value.clone() },
        );
        if run.commit(txn.into()).await?.is_some() {
            return Ok((record.value.clone(), rollout.new_name.clone()));
        }
    }
    Err(Error::Conflict(format!("{address} keeps being changed by others")))
}
