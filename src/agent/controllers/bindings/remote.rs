//! Reads from the store the status of a service's route bindings on other machines' balancers.

use std::{net::SocketAddr, time::Duration};

use crate::{
    kinds::{
        placement,
        route::{self, RouteBinding},
    },
    model::{Address, Endpoints, Entry, Here, StepStatus, TargetReport},
    rollout::BalancerRejection,
    store::{State, Stored},
};

struct RemoteBinding<'a> {
    address: &'a Address,
    drain_limit: Duration,
    owned: Endpoints,
    report: Option<&'a TargetReport>,
    /// Set if its agent is unreachable, with the explanation.
    unreachable: Option<String>,
    is_deleting: bool,
}

pub struct RemoteBindings<'a> {
    state: &'a State,
    bindings: Vec<RemoteBinding<'a>>,
}

impl<'a> RemoteBindings<'a> {
    pub fn of(state: &'a State, here: &Here, service: &str) -> Self {
        let is_newest = |at: &Address, generation| state.next_generation(at) == generation + 1;
        // A single-machine stack has no remote bindings.
        let all = here.shared.then(|| state.entries_of(route::KIND));
        let bindings = all.into_iter().flatten().filter(|entry| {
            !entry.group
                && !placement::is_down_for_maintenance(state, &entry.place())
                && !here.serves(&entry.place())
                && is_newest(&entry.address, entry.generation)
        });
        let bindings = bindings.filter_map(|entry| {
            let (binding, place) =
                (RouteBinding::recorded(entry).filter(|it| it.service == service)?, entry.place());
            Some(RemoteBinding {
                address: &entry.value.address,
                drain_limit: binding.drain_limit(),
                owned: route::owned(state, &entry.address),
                report: state.targets.get(&entry.address).map(|report| &report.value),
                unreachable: placement::unreachable_reason(state, &place),
                is_deleting: entry.status() == Some(StepStatus::Deleting),
            })
        });
        Self { state, bindings: bindings.collect() }
    }

    /// Returns whether every binding with a reachable agent serves the endpoint or has failed.
    pub fn have_joined(&self, endpoint: SocketAddr) -> bool {
        let mut heard = self
            .bindings
            .iter()
            .filter(|binding| binding.unreachable.is_none() && !binding.is_deleting);
        heard.all(|binding| {
            binding.report.is_some_and(|it| it.error.is_some() || it.serving.contains(&endpoint))
        })
    }

    /// Returns why old instances cannot be replaced yet: a route with members has no working
    /// balancer that could accept a new one.
    pub fn rejection(&self) -> Option<BalancerRejection> {
        let state = self.state;
        let is_at_work = |binding: &Stored<Entry>| {
            !placement::is_unreachable(state, &binding.place())
                && state.targets.get(&binding.address).is_none_or(|report| report.error.is_none())
        };
        self.bindings
            .iter()
            .filter(|binding| !binding.is_deleting && !binding.owned.is_empty())
            .find_map(|binding| {
                let why =
                    binding.unreachable.as_ref().or_else(|| binding.report?.error.as_ref())?;
                let reason = format!("{} cannot add the new instance: {why}", binding.address);
                let is_served = state.parts(&binding.address.root()).any(is_at_work);
                (!is_served).then_some(BalancerRejection { reason, lasting: true })
            })
    }

    /// Returns the bindings that may still be using the endpoint, each with its drain timeout.
    pub fn holders(&self, endpoint: SocketAddr) -> impl Iterator<Item = (&'a Address, Duration)> {
        let holds = move |binding: &&RemoteBinding| {
            let uses = |it: &TargetReport| {
                it.serving.contains(&endpoint) || it.draining.contains(&endpoint)
            };
            binding.owned.contains(&endpoint) || binding.report.is_some_and(uses)
        };
        self.bindings.iter().filter(holds).map(|binding| (binding.address, binding.drain_limit))
    }
}
