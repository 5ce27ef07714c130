//! A combined view of a service's route bindings, on this agent's balancers and on other machines'.

use std::{net::SocketAddr, time::Duration};

use super::{Links, distant::Distant};
use crate::{
    model::{Address, Here},
    rollout::BalancerRejection,
    store::State,
};

pub struct ServiceLinks<'a> {
    service: &'a str,
    own: &'a Links,
    distant: Distant<'a>,
}

impl<'a> ServiceLinks<'a> {
    pub fn of(own: &'a Links, state: &'a State, here: &Here, service: &'a str) -> Self {
        Self { service, own, distant: Distant::of(state, here, service) }
    }

    pub fn have_joined(&self, endpoint: SocketAddr) -> bool {
        self.own.have_joined(self.service, endpoint) && self.distant.have_joined(endpoint)
    }

    pub fn shutting_out(&self, endpoint: SocketAddr) -> Option<BalancerRejection> {
        self.own.shutting_out(self.service, endpoint).or_else(|| self.distant.shutting_out())
    }

    pub fn holders(&self, endpoint: SocketAddr) -> impl Iterator<Item = (&'a Address, Duration)> {
        self.own.holders(self.service, endpoint).chain(self.distant.holders(endpoint))
    }
}
