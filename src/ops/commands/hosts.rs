//! Drains a host, or puts it back in use.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use crate::{
    engine::{Providers, RunPolicy, resolve},
    kinds::{balancer, placement, route, service},
    model::{Address, Ask, Place, Record, text},
    ops::{
        run::{
            Run,
            follow::{Follower, Until},
            summary::Summary,
        },
        stack::error::Result,
        write::records,
    },
    store::{State, keys},
};

/// Waits until each service among `referrers` has converged on the host.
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
        // Changes that the host missed while it was out of use would block its services, so apply
        // them first.
        let mut missed = &(referrers - &services) - &of_kind(referrers, balancer::KIND);
        let state = run.stack.load_around(&missed).await?;
        missed.retain(|at| !run.stack.kinds.runs_once(at) && !resolve::is_ready(&state, at));
        run.execute(&run.plan(&state, &missed, RunPolicy::Repair)?, &state, &follower, summary)
            .await?;
    }
    let revision = follower.ask(&services, Ask::Look).await?;
    let until = if is_draining { Until::Counted } else { Until::Settled };
    let wait = |service| follower.wait_in(place.as_ref(), service, revision, until);
    for (service, verdict) in services.iter().zip(join_all(services.iter().map(wait)).await) {
        summary.add_wait(service, verdict);
    }
    if is_draining {
        let state =
            State::load(run.store(), &keys::of_kinds(run.stack.kinds.with_places())).await?;
        let is_down =
            |it: &&Record| service::desired(&it.spec) > 0 && placement::due(&state, it) == 0;
        let down =
            services.iter().filter_map(|at| Some(&state.records.get(at)?.value)).filter(is_down);
        let down = text::listed(down.map(|record| &record.address));
        let serving = text::listed(of_kind(referrers, balancer::KIND));
        let warnings = [
            (!down.is_empty()).then(|| format!("no instances of {down} are running any more")),
            (!serving.is_empty()).then(|| format!("{serving} is still serving on this host")),
        ];
        summary.warnings.extend(warnings.into_iter().flatten());
    }
    Ok(())
}
