//! Reads from the store the status of a service's route bindings on other machines' balancers.

use std::{net::SocketAddr, time::Duration};

use crate::{
    kinds::{
        placement,
        route::{self, Link},
    },
    model::{Address, Endpoints, Entry, Here, StepStatus, TargetReport},
    rollout::BalancerRejection,
    store::{State, Stored},
};

struct Far<'a> {
    address: &'a Address,
    patience: Duration,
    owned: Endpoints,
    report: Option<&'a TargetReport>,
    /// Set if its agent is unreachable, with the explanation.
    silence: Option<String>,
    is_going: bool,
}

pub struct Distant<'a> {
    state: &'a State,
    links: Vec<Far<'a>>,
}

impl<'a> Distant<'a> {
    pub fn of(state: &'a State, here: &Here, service: &str) -> Self {
        let is_newest = |at: &Address, generation| state.next_generation(at) == generation + 1;
        // A single-machine stack has no remote bindings.
        let all = here.shared.then(|| state.entries_of(route::KIND));
        let links = all.into_iter().flatten().filter(|entry| {
            !entry.group
                && !placement::is_off(state, &entry.place())
                && !here.serves(&entry.place())
                && is_newest(&entry.address, entry.generation)
        });
        let links = links.filter_map(|entry| {
            let (link, place) =
                (Link::recorded(entry).filter(|it| it.service == service)?, entry.place());
            Some(Far {
                address: &entry.value.address,
                patience: link.patience(),
                owned: route::owned(state, &entry.address),
                report: state.targets.get(&entry.address).map(|report| &report.value),
                silence: placement::unreachable_reason(state, &place),
                is_going: entry.status() == Some(StepStatus::Deleting),
            })
        });
        Self { state, links: links.collect() }
    }

    /// Returns whether every binding with a reachable agent serves the endpoint or has failed.
    pub fn have_joined(&self, endpoint: SocketAddr) -> bool {
        let mut heard = self.links.iter().filter(|link| link.silence.is_none() && !link.is_going);
        heard.all(|link| {
            link.report.is_some_and(|it| it.error.is_some() || it.serving.contains(&endpoint))
        })
    }

    /// Returns why old instances cannot be replaced yet: a route with members has no working
    /// balancer that could accept a new one.
    pub fn shutting_out(&self) -> Option<BalancerRejection> {
        let state = self.state;
        let is_at_work = |link: &Stored<Entry>| {
            !placement::is_unreachable(state, &link.place())
                && state.targets.get(&link.address).is_none_or(|report| report.error.is_none())
        };
        self.links.iter().filter(|link| !link.is_going && !link.owned.is_empty()).find_map(|link| {
            let why = link.silence.as_ref().or_else(|| link.report?.error.as_ref())?;
            let reason = format!("{} cannot add the new instance: {why}", link.address);
            let is_served = state.parts(&link.address.root()).any(is_at_work);
            (!is_served).then_some(BalancerRejection { reason, lasting: true })
        })
    }

    /// Returns the bindings that may still be using the endpoint, each with its drain timeout.
    pub fn holders(&self, endpoint: SocketAddr) -> impl Iterator<Item = (&'a Address, Duration)> {
        let holds = move |link: &&Far| {
            let uses = |it: &TargetReport| {
                it.serving.contains(&endpoint) || it.draining.contains(&endpoint)
            };
            link.owned.contains(&endpoint) || link.report.is_some_and(uses)
        };
        self.links.iter().filter(holds).map(|link| (link.address, link.patience))
    }
}
