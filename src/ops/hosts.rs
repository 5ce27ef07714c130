//! Draining a host and bringing it back, and letting go of a place that is gone for good.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::{
    Error, Result, Summary,
    follow::{Follower, Until},
    records,
    run::Run,
};
use crate::{
    engine::{Journal, Mandate, Providers, edges, resolve},
    model::{Address, Ask, Place, Record, text},
    providers::{balancer, placement, route, service},
    store::{State, Txn, keys},
};

/// Waits until the services among `referrers` have their share of the host as it now should be.
pub async fn converge(
    run: &Run<'_>,
    host: &Record,
    referrers: &BTreeSet<Address>,
    summary: &mut Summary,
) -> Result<()> {
    let of_kind = |all: &BTreeSet<Address>, kind| -> BTreeSet<_> {
        all.iter().filter(|address| address.kind() == kind).cloned().collect()
    };
    let (place, services) = (Place::at(&host.address), of_kind(referrers, service::KIND));
    let routes = of_kind(&records::referrers(run.store(), &services).await?, route::KIND);
    let follower = Follower::start(run, &(&services | &routes)).await?;
    let is_draining = service::is_stopped(&host.spec);
    if !is_draining {
        // What it has missed while it was away holds up its services.
        let mut missed = &(referrers - &services) - &of_kind(referrers, balancer::KIND);
        let state = run.stack.load_around(&missed).await?;
        missed.retain(|at| !run.stack.kinds.runs_once(at) && !resolve::is_ready(&state, at));
        run.execute(&run.plan(&state, &missed, Mandate::Repair)?, &state, &follower, summary)
            .await?;
    }
    let revision = follower.ask(&services, Ask::Look).await?;
    let until = if is_draining { Until::Counted } else { Until::Settled };
    let wait = |service| follower.wait_in(place.as_ref(), service, revision, until);
    for (service, verdict) in services.iter().zip(join_all(services.iter().map(wait)).await) {
        match verdict {
            Ok(warning) => summary.warnings.extend(warning),
            Err(error) => summary.fail(service, error),
        }
    }
    if is_draining {
        let state = State::load(run.store(), &keys::of_kinds(run.stack.kinds.tended())).await?;
        let is_down =
            |it: &&Record| service::desired(&it.spec) > 0 && placement::due(&state, it) == 0;
        let down =
            services.iter().filter_map(|at| Some(&state.records.get(at)?.value)).filter(is_down);
        let down = text::listed(down.map(|record| &record.address));
        let serving = text::listed(of_kind(referrers, balancer::KIND));
        let warnings = [
            (!down.is_empty()).then(|| format!("no instance is left of {down}")),
            (!serving.is_empty()).then(|| format!("{serving} goes on serving there")),
        ];
        summary.warnings.extend(warnings.into_iter().flatten());
    }
    Ok(())
}

/// Drops the entries that an agent keeps there, and tells how many. It takes a commit for each
/// address, the parts first.
pub async fn forget_all_in(run: &Run<'_>, state: &State, place: &Place) -> Result<usize> {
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
    let is_alive = !placement::is_silent(state, place) && !place.is_cluster();
    if is_alive && there.iter().any(|(_, address)| is_there(state, address)) {
        return Err(Error::Invalid(format!(
            "{place} is up, and runs what it was given; only what is silent can be forgotten"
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
        txn.remove(keys::convergence(&place.share_of(&address.root())));
        for entry in &gone {
            txn.remove(keys::process(&entry.id()));
        }
        let changed = || Error::Failed(format!("{address} has just been changed; run it again"));
        run.commit(txn.into()).await?.ok_or_else(changed)?;
        count += usize::from(gone.iter().any(|entry| !entry.group));
    }
    Ok(count)
}
