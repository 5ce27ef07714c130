//! A combined view of a service's route bindings, on this agent's balancers and on other machines'.

use std::{net::SocketAddr, time::Duration};

use super::{Bindings, remote::RemoteBindings};
use crate::{
    model::{Address, Here},
    rollout::BalancerRejection,
    store::State,
};

pub struct ServiceBindings<'a> {
    service: &'a str,
    own: &'a Bindings,
    remote: RemoteBindings<'a>,
}

impl<'a> ServiceBindings<'a> {
    pub fn of(own: &'a Bindings, state: &'a State, here: &Here, service: &'a str) -> Self {
        Self { service, own, remote: RemoteBindings::of(state, here, service) }
    }

    pub fn have_joined(&self, endpoint: SocketAddr) -> bool {
        self.own.have_joined(self.service, endpoint) && self.remote.have_joined(endpoint)
    }

    pub fn rejection(&self, endpoint: SocketAddr) -> Option<BalancerRejection> {
        self.own.rejection(self.service, endpoint).or_else(|| self.remote.rejection())
    }

    pub fn holders(&self, endpoint: SocketAddr) -> impl Iterator<Item = (&'a Address, Duration)> {
        self.own.holders(self.service, endpoint).chain(self.remote.holders(endpoint))
    }
}
