//! A route on one balancer.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    drivers::balancer::{self, BalancerDriver, Pool, PoolChange, Rule, weights::Weights},
    model::{Address, Endpoints, Entry, Span, fields},
    os::Folder,
    store::State,
};

/// The inputs of a route on one balancer. The balancer's name is the part in the entry's address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RouteBinding {
    pub balancer: balancer::Spec,
    /// The balancer's identity.
    #[serde(default)]
    pub on: String,
    /// Empty for a route with `files` or `redirect`.
    pub service: String,
    pub pool: String,
    pub rule: Option<Rule>,
    pub drain_timeout: Span,
    /// Members are recorded here before they are added. A route never removes any other member.
    pub members: Endpoints,
    /// Set while some of the members are canaries.
    #[serde(default, skip_serializing_if = "Weights::is_empty")]
    pub weights: Weights,
}

impl RouteBinding {
    pub fn recorded(entry: &Entry) -> Option<Self> {
        fields::parse(&entry.inputs).ok()
    }

    pub fn driver(&self, folder: &Folder, address: &Address) -> Box<dyn BalancerDriver> {
        self.balancer.driver(folder, address.part().unwrap_or_default())
    }

    /// Returns whether both use the same pool on the same balancer.
    pub fn shares_pool(&self, other: &Self) -> bool {
        (&self.on, &self.pool) == (&other.on, &other.pool)
    }

    /// Returns how long a removed member counts as busy, regardless of what its balancer reports.
    pub fn fixed_drain_wait(&self) -> Duration {
        let wait = self.balancer.drain_wait().min(self.drain_timeout.0);
        if self.balancer.reloads() { wait } else { Duration::ZERO }
    }

    /// Returns the maximum time that stopping an instance waits for this binding. It allows for the
    /// reload that precedes a fixed drain wait, so that the wait does not cause a timeout warning.
    pub fn drain_limit(&self) -> Duration {
        let reload = if self.balancer.reloads() { Duration::from_secs(1) } else { Duration::ZERO };
        self.drain_timeout.0.max(self.fixed_drain_wait() + reload)
    }

    /// Returns the change, if any, that gives `found` this binding's members and removes all other
    /// `owned` ones.
    pub fn change(&self, found: &Pool, owned: &Endpoints) -> Option<PoolChange> {
        let add = &self.members - &found.serving;
        let drain = &(&(&found.serving | &found.partial) & owned) - &self.members;
        let is_misweighted = |member| {
            self.weights.get(member).is_some_and(|it| found.weights.get(member) != Some(it))
        };
        let needed = !add.is_empty()
            || !drain.is_empty()
            || found.rule != self.rule
            || self.members.iter().any(is_misweighted);
        let weights = Some(self.weights.clone()).filter(|it| !it.is_empty());
        needed.then(|| PoolChange { rule: self.rule.clone(), add, drain, weights })
    }
}

/// The key under which a binding's entry keeps the members of a step whose outcome is unknown.
pub const INHERITED: &str = "inherited";

/// The key under which a binding's entry notes that its pool may have weights.
pub const WEIGHTED: &str = "weighted";

/// Returns whether the binding at `address` may have set weights, and not yet removed them.
pub fn is_weighted(state: &State, address: &Address) -> bool {
    state
        .copies(address)
        .any(|it| it.inputs.contains_key("weights") || it.private.contains_key(WEIGHTED))
}

/// Returns every member that the binding at `address` may have added, and therefore may remove.
pub fn owned(state: &State, address: &Address) -> Endpoints {
    let sets = state
        .copies(address)
        .flat_map(|copy| [copy.inputs.get("members"), copy.private.get(INHERITED)]);
    sets.flatten().filter_map(|set| Endpoints::deserialize(set).ok()).flatten().collect()
}
