//! Reads a service's guarded rollout from the state.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::{
    placement, route,
    service::{self, Version},
};
use crate::{
    model::{
        Address, Entry, Place, ProcessState,
        rollout::{Comparison, GuardedRollout},
    },
    store::State,
};

/// Returns whether the instance runs the version that is being rolled out.
pub fn is_new(rollout: &GuardedRollout, instance: &Entry) -> bool {
    Version::deserialize(&instance.inputs["version"]).is_ok_and(|it| it.has(&rollout.version))
}

/// Returns whether the instance is healthy and between its create and its delete, as its agent last
/// reported.
pub fn is_serving(state: &State, instance: &Entry) -> bool {
    instance.step.is_none()
        && instance.problems.is_empty()
        && state.processes.get(&instance.id()).is_some_and(|it| it.state == ProcessState::Healthy)
}

/// Returns how many instances of the new version are serving, and how many others.
pub fn serving(state: &State, service: &Address, rollout: &GuardedRollout) -> (usize, usize) {
    let serving = state.parts(service).filter(|it| is_serving(state, it));
    let (new, old): (Vec<_>, Vec<_>) = serving.partition(|it| is_new(rollout, it));
    (new.len(), old.len())
}

/// Returns the indices that get a canary, while the rollout has one: those that have one already,
/// and then the first whose hosts can start one.
pub fn canary_indices(
    state: &State,
    service: &Address,
    rollout: &GuardedRollout,
) -> Option<BTreeSet<u32>> {
    let (count, record) = (rollout.canary()?.count as usize, state.records.get(service)?);
    let (places, desired) = (record.places(), service::desired(&record.spec));
    let is_reachable = |place: &Place| !placement::is_unreachable(state, place);
    let place_of =
        |index| placement::of_index(&places, index).filter(|it| !placement::is_drained(state, it));
    let existing = state
        .parts(service)
        .filter(|it| (it.step.is_none() || is_reachable(&it.place())) && is_new(rollout, it));
    let existing = existing
        .filter_map(|it| it.address.index())
        .filter(|&it| it < desired && place_of(it).is_some());
    let mut indices = BTreeSet::new();
    for index in existing.chain((0..desired).filter(|&it| place_of(it).is_some_and(is_reachable))) {
        if indices.len() == count {
            break;
        }
        indices.insert(index);
    }
    Some(indices)
}

/// Returns the places of the balancers that send traffic to the service.
pub fn balancer_places<'a>(state: &'a State, service: &'a Address) -> impl Iterator<Item = Place> {
    let bindings = state.entries_of(route::KIND).filter(|it| !it.group);
    bindings.filter(|it| it.inputs["service"] == service.name()).map(|it| it.place())
}

/// Returns each agent's comparison for this rollout, with the agent's host or machine.
pub fn comparisons<'a>(
    state: &'a State,
    service: &'a Address,
    rollout: &'a GuardedRollout,
) -> impl Iterator<Item = (Place, &'a Comparison)> {
    let own = state
        .comparisons
        .iter()
        .filter(move |((at, _), it)| at == service && it.began == rollout.began);
    own.filter_map(|((_, agent), it)| Some((Place::at(agent)?, &it.value)))
}

/// Returns what all agents together have compared.
pub fn comparison(state: &State, service: &Address, rollout: &GuardedRollout) -> Comparison {
    let mut all = Comparison { began: rollout.began, ..Comparison::default() };
    for (agent, own) in comparisons(state, service, rollout) {
        // An agent that is gone has no news of the traffic to wait for.
        if placement::is_unreachable(state, &agent) {
            all.add(&Comparison { recent: 0, is_in_use: false, silent_ms: 0, ..own.clone() });
        } else {
            all.add(own);
        }
    }
    all
}
