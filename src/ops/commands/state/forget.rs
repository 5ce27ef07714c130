//! The `state forget` operation: stops managing entries and leaves their resources as they are.

use std::collections::BTreeSet;

use super::resolution::{conclude, idle_editor, locate};
use crate::{
    engine::{Journal, edges},
    kinds::{balancer, placement, route},
    model::{Address, Entry, Place, StepStatus, place::MACHINE, text},
    ops::{
        run::{Run, summary::Summary},
        stack::{
            error::{Error, Result},
            guard::refuse_if_protected,
        },
        write::{
            batch::{Batch, Changes},
            records,
        },
    },
    store::{State, Stored, Txn, keys},
};

/// If `address` is a route with bindings that are being deleted, forgets those bindings. The agent
/// keeps retrying them, so its claims are removed too.
async fn forget_bindings(
    run: &Run<'_>,
    state: &State,
    address: &Address,
) -> Result<Option<Summary>> {
    let is_deleting = |binding: &&Stored<Entry>| {
        address.kind() == route::KIND && binding.status() == Some(StepStatus::Deleting)
    };
    let bindings: Vec<_> =
        state.parts(address).filter(is_deleting).map(|binding| binding.address.clone()).collect();
    let mut txn = Txn::default();
    for binding in &bindings {
        Journal::guard_copies(&mut txn, state, binding);
        Journal::remove(
            &mut txn,
            state,
            &state.copies(binding).map(|it| &it.value).collect::<Vec<_>>(),
        );
        txn.remove(keys::claim(binding));
    }
    if bindings.is_empty() {
        return Ok(None);
    }
    let message =
        format!("{} is forgotten; its members stay in the balancer", text::listed(bindings));
    conclude(run, txn.into(), address.clone(), Summary { message, ..Summary::default() })
        .await
        .map(Some)
}

/// Forgets the named resource or host. With `only_old`, the newest copy and the record are kept.
pub async fn forget(run: &Run<'_>, name: &str, only_old: bool) -> Result<Summary> {
    let machine = name.parse::<Address>().ok().filter(|address| address.kind() == MACHINE);
    let (mut state, address) = match machine {
        Some(machine) => (run.stack.load().await?, machine),
        None => locate(run, name).await?,
    };
    if let Some(summary) = forget_bindings(run, &state, &address).await? {
        return Ok(summary);
    }
    let mut summary = Summary::default();
    if let Some(place) = Place::at(&address).filter(|place| !only_old && !place.is_local()) {
        let staying = state.records.values().filter(|record| record.places().contains(&place));
        let staying = text::listed(staying.map(|record| &record.address));
        if !staying.is_empty() {
            return Err(Error::Invalid(format!(
                "{staying} is still placed on {place}; move or delete that first"
            )));
        }
        let count = forget_all_in(run, &state, &place).await?;
        summary.warnings.extend((count > 0).then(|| {
            format!(
                "trueup no longer manages {} that may still exist there",
                text::counted(count, "resource")
            )
        }));
        if address.kind() == MACHINE {
            summary.message = format!("{address} is forgotten");
            return conclude(run, Batch::default(), address, summary).await;
        }
        state = run.stack.load().await?;
    }
    idle_editor(run, &state, &address, &mut summary.warnings).await?;
    let record = state.records.get(&address).filter(|_| !only_old);
    record.map_or(Ok(()), |record| refuse_if_protected(record))?;
    // An update in flight is not a replacement, so the copy next to it is not an old one.
    let is_updating =
        state.entry(&address).is_some_and(|new| new.status() == Some(StepStatus::Updating));
    let kept = if only_old { 1 + usize::from(is_updating) } else { 0 };
    let gone: Vec<_> = state.copies(&address).rev().skip(kept).map(|copy| &copy.value).collect();
    if only_old && gone.is_empty() {
        return Err(Error::Invalid(format!("{address} has no old copy")));
    }
    let referrers = records::referrers(run.store(), &[address.clone()].into()).await?;
    let mut changes = Changes::new();
    match record {
        Some(_) if referrers.is_empty() => {
            changes.insert(address.clone(), None);
            let warning = "if the manifest still has it, the next apply creates or adopts it again";
            summary.warnings.push(warning.to_owned());
        }
        Some(_) => summary.warnings.push(format!(
            "its record is kept for {}; the next apply or reconcile creates or adopts it again",
            text::listed(referrers)
        )),
        None => {}
    }
    let mut batch = records::write(&state, &changes, &run.author());
    Journal::guard(&mut batch.txn, &state, &address);
    edges::remove(run.store(), &mut batch.txn, &state, &gone).await?;
    if !only_old {
        batch.txn.remove(keys::stored_observation(&address));
    }
    let what = if only_old { format!("the old copy of {address}") } else { address.to_string() };
    summary.message = format!("{what} is forgotten; the resource is left as it is");
    conclude(run, batch, address, summary).await
}

/// Removes the agent-managed entries on a host or cluster and returns how many there were. Uses one
/// commit per address, parts first.
async fn forget_all_in(run: &Run<'_>, state: &State, place: &Place) -> Result<usize> {
    let is_there = |state: &State, address: &Address| {
        let is_kept =
            || state.parts(address).next().is_some() || state.records.contains_key(address);
        let only_groups = address.part().is_none() && address.kind() != balancer::KIND;
        run.stack.kinds.is_delegated(address)
            && state.copies(address).any(|copy| copy.place() == *place)
            && !(only_groups && is_kept())
    };
    let there = state.entries.values().filter(|entry| entry.home.as_ref() == Some(place));
    let there: BTreeSet<_> =
        there.map(|it| (it.address.part().is_none(), &it.value.address)).collect();
    let is_alive = !placement::is_unreachable(state, place) && !place.is_cluster();
    if is_alive && there.iter().any(|(_, address)| is_there(state, address)) {
        return Err(Error::Invalid(format!(
            "{place} is up and still running its instances; only an unreachable host can be forgotten"
        )));
    }
    let mut count = 0;
    for (_, address) in there {
        let ranges = [&keys::about(address)[..], &keys::under(&[&keys::parts(address)])].concat();
        let now = State::load(run.store(), &ranges).await?;
        if !is_there(&now, address) {
            continue;
        }
        let gone: Vec<_> =
            now.copies(address).map(|it| &it.value).filter(|it| it.place() == *place).collect();
        let mut txn = Txn::default();
        Journal::guard_copies(&mut txn, &now, address);
        edges::remove(run.store(), &mut txn, &now, &gone).await?;
        txn.remove(keys::convergence(&place.placement_of(&address.root())));
        for entry in &gone {
            txn.remove(keys::process(&entry.id()));
        }
        let changed =
            || Error::Failed(format!("{address} has just been changed; run the command again"));
        run.commit(txn.into()).await?.ok_or_else(changed)?;
        count += usize::from(gone.iter().any(|entry| !entry.group));
    }
    Ok(count)
}
