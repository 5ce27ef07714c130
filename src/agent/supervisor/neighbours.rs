//! Works out what the containers on this machine may reach outside their network.

use std::{collections::BTreeSet, net::SocketAddr};

use super::Supervisor;
use crate::{
    kinds::{balancer, route, service, task},
    model::{EntryId, Here, ProcessState, Record},
    os::Folder,
    runtime::{container_spec::is_container, neighbours::Neighbours},
    store::State,
};

/// Returns `None` if the stack has no container here.
pub fn of<'a>(
    state: &State,
    here: &Here,
    supervised: impl Iterator<Item = (&'a EntryId, &'a Supervisor)> + Clone,
    folder: &Folder,
) -> Option<Neighbours> {
    let is_here = |record: &Record| record.places().iter().any(|it| here.serves(it));
    let mut runners = state.records_of(service::KIND).chain(state.records_of(task::KIND));
    if !runners.any(|it| is_container(&it.spec) && is_here(it))
        && !supervised.clone().any(|(_, it)| it.directive.borrow().launch.container.is_some())
    {
        return None;
    }
    let (mut names, mut endpoints) = (BTreeSet::new(), BTreeSet::new());
    for (id, supervisor) in supervised {
        let launch = &supervisor.directive.borrow().launch;
        let is_outside = launch.container.as_ref().is_none_or(|it| it.settings().network.is_some());
        if is_outside && id.address.kind() == service::KIND {
            names.insert(id.address.name().to_owned());
        }
        if matches!(supervisor.report().state, ProcessState::Healthy | ProcessState::Unhealthy) {
            endpoints.extend(launch.listens());
        }
    }
    let builtin = state.records_of(balancer::KIND).filter(|it| balancer::is_builtin(&it.spec));
    let wanted = state.records_of(route::KIND).chain(builtin);
    let wanted =
        wanted.flat_map(|it| ["listen", "tls_listen"].map(|field| it.spec[field].as_str()));
    for listen in wanted.filter_map(|it| it?.parse::<SocketAddr>().ok()) {
        if listen.ip().is_unspecified() {
            // The forwarder must let go of a port that a balancer is about to take on every address.
            endpoints.retain(|it| it.port() != listen.port());
        } else if listen.port() != 0 {
            endpoints.insert(listen);
        }
    }
    let stack = state.name.clone().unwrap_or_else(|| folder.name());
    Some(Neighbours { stack, names, endpoints })
}
