//! A route's spec, and the bindings that follow from it.

use serde::Deserialize;

use super::{PAUSED, RouteBinding};
use crate::{
    drivers::balancer::{self, Rule, rule::Maintenance, weights::Weights},
    kinds::service,
    model::{Address, Endpoints, Span},
    os::Folder,
    runtime::limits::bytes,
};

#[derive(Clone, Debug, Deserialize)]
pub struct Spec {
    /// `None` for a route with `files` or `redirect`.
    service: Option<String>,
    pub balancers: Vec<String>,
    pool: Option<String>,
    drain_timeout: Option<Span>,
    state: Option<String>,
    strip_path: Option<bool>,
    max_body: Option<String>,
    /// The fields that a rule takes as they are.
    #[serde(flatten)]
    rule: Rule,
}

impl Spec {
    pub fn rule(&self) -> Rule {
        let rule = self.rule.clone();
        Rule {
            path: if rule.path.is_empty() { "/".to_owned() } else { rule.path },
            strip_path: self.strip_path.unwrap_or(rule.files.is_some()),
            max_body: self.max_body.as_deref().and_then(bytes),
            is_paused: self.state.as_deref() == Some(PAUSED.1),
            maintenance: rule.maintenance.filter(|it| *it != Maintenance::Plain(false)),
            ..rule
        }
    }

    pub fn service(&self) -> Option<Address> {
        Address::new(service::KIND, self.service.as_ref()?).ok()
    }

    /// Returns whether `other` is the route's service or one of its balancers.
    pub fn uses(&self, other: &Address) -> bool {
        match other.kind() {
            service::KIND => Some(other.name()) == self.service.as_deref(),
            balancer::spec::KIND => self.balancers.iter().any(|name| name == other.name()),
            _ => false,
        }
    }

    pub fn pool(&self, route: &Address) -> String {
        self.pool.clone().unwrap_or_else(|| route.name().to_owned())
    }

    pub fn binding(
        &self,
        folder: &Folder,
        at: &Address,
        balancer: balancer::Spec,
        members: Endpoints,
    ) -> RouteBinding {
        let drain_timeout = self.drain_timeout.unwrap_or(Span::seconds(30));
        let rule = match &balancer {
            balancer::Spec::Builtin { trusted_proxies, access_log, .. } => Some(Rule {
                trusted_proxies: trusted_proxies.clone(),
                access_log: *access_log,
                ..self.rule()
            }),
            _ => None,
        };
        RouteBinding {
            rule,
            on: balancer.identity(folder, at.part().unwrap_or_default()),
            balancer,
            service: self.service.clone().unwrap_or_default(),
            pool: self.pool(at),
            drain_timeout,
            members,
            weights: Weights::new(),
        }
    }
}
