//! Which instances of a service are to get traffic, wherever they run.
//!
//! Each agent vouches for its own. Those that nobody vouches for any more stay for as long as
//! they answer this agent.

use std::net::SocketAddr;

use super::pass::Pass;
use crate::{
    model::{Address, Endpoints, Entry, Place, ProcessState, fields, seal},
    providers::{
        placement,
        process::HttpCheck,
        service::{self, Instance},
    },
};

/// Its health check, unless that holds a secret, which this agent need not have.
pub fn http_check(entry: &Entry) -> Option<HttpCheck> {
    let instance: Instance = fields::parse(&entry.inputs).ok()?;
    instance.launch(0).probe?.http().filter(|check| seal::all_in(&fields::of(check)).is_empty())
}

/// A machine with no address has its instances on its own loopback.
pub fn is_out_of_reach(pass: &Pass, place: &Place) -> bool {
    !place.is_host() && !place.is_cluster() && !pass.here.serves(place)
}

/// An instance gets traffic from the end of its create to the start of its delete, while healthy.
pub fn of(pass: &Pass, service: &str) -> Endpoints {
    let Ok(service) = Address::new(service::KIND, service) else { return Endpoints::new() };
    let (state, mut members) = (pass.state, Endpoints::new());
    for entry in state.parts(&service).filter(|entry| !entry.group) {
        let place = entry.place();
        let is_unheard = placement::is_silent(state, &place);
        if let Some(fleet) = state.fleets.get(&entry.address) {
            let healthy = fleet.members.iter().filter(|it| it.state == ProcessState::Healthy);
            let is_unheard = is_unheard || fleet.error.is_some();
            let stays = |&at: &SocketAddr| !is_unheard || pass.probes.passes(at, true, || None);
            members.extend(healthy.filter_map(|member| member.endpoint).filter(stays));
        } else if entry.step.is_some()
            || !entry.problems.is_empty()
            || is_out_of_reach(pass, &place)
        {
        } else if let Some(kept) = pass.processes.get(entry) {
            members.extend(
                kept.listen.filter(|_| kept.supervisor.report().state == ProcessState::Healthy),
            );
        } else {
            let was = state
                .processes
                .get(&entry.id())
                .is_some_and(|it| it.state == ProcessState::Healthy);
            let is = |&at: &SocketAddr| {
                if is_unheard { pass.probes.passes(at, was, || http_check(entry)) } else { was }
            };
            members.extend(service::endpoint_of(entry).filter(is));
        }
    }
    members
}
