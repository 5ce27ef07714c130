//! Tracks members that were removed from a pool and may still be serving requests.
//!
//! They are stored in the route binding's entry, so a new agent continues to wait for them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    kinds::route::RouteBinding,
    model::{Endpoints, Entry, Fields, Timestamp, fields},
};

/// The minimum time for which a removed member is tracked, in case a reload brings it back.
const MIN_TRACKING_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Removal {
    /// The binding at the time of removal, with only the removed members.
    #[serde(rename = "link")]
    pub binding: RouteBinding,
    pub at: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DrainingMembers {
    #[serde(rename = "departed", skip_serializing_if = "Vec::is_empty")]
    pub removals: Vec<Removal>,
}

impl Removal {
    /// Returns the members still within the fixed wait that is used when a balancer cannot report
    /// open requests.
    pub fn in_fixed_wait(&self, now: Timestamp) -> Endpoints {
        let is_early = now.since(self.at) < self.binding.fixed_drain_wait();
        if is_early { self.binding.members.clone() } else { Endpoints::new() }
    }

    pub fn is_over(&self, busy: &Endpoints, now: Timestamp) -> bool {
        busy.is_empty() && now.since(self.at) >= MIN_TRACKING_TIME
    }
}

impl DrainingMembers {
    pub fn of<'a>(copies: impl Iterator<Item = &'a Entry>) -> Self {
        let each = copies.filter_map(|copy| fields::parse::<Self>(&copy.private).ok());
        Self { removals: each.flat_map(|all| all.removals).collect() }
    }

    pub fn add(&mut self, from: &RouteBinding, members: Endpoints, at: Timestamp) {
        self.removals.push(Removal { binding: RouteBinding { members, ..from.clone() }, at });
    }

    /// Drops the members that are back in the given binding's pool.
    pub fn outside(mut self, binding: &RouteBinding) -> Self {
        for Removal { binding: old, .. } in &mut self.removals {
            if old.shares_pool(binding) {
                old.members = &old.members - &binding.members;
            }
        }
        self.removals.retain(|removal| !removal.binding.members.is_empty());
        self
    }

    pub fn fields(&self) -> Fields {
        fields::of(self)
    }
}
