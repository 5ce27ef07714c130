//! Tracks members that were removed from a pool and may still be serving requests.
//!
//! They are stored in the route binding's entry, so a new agent continues to wait for them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    kinds::route::Link,
    model::{Endpoints, Entry, Fields, Timestamp, fields},
};

/// The minimum time for which a removed member is tracked, in case a reload brings it back.
const FOLLOWED_FOR: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departure {
    /// The binding at the time of removal, with only the removed members.
    pub link: Link,
    pub at: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Departures {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub departed: Vec<Departure>,
}

impl Departure {
    /// Returns the members still within the fixed wait that is used when a balancer cannot report
    /// open requests.
    pub fn waited_for(&self, now: Timestamp) -> Endpoints {
        let is_early = now.since(self.at) < self.link.fixed_drain_wait();
        if is_early { self.link.members.clone() } else { Endpoints::new() }
    }

    pub fn is_over(&self, busy: &Endpoints, now: Timestamp) -> bool {
        busy.is_empty() && now.since(self.at) >= FOLLOWED_FOR
    }
}

impl Departures {
    pub fn of<'a>(copies: impl Iterator<Item = &'a Entry>) -> Self {
        let each = copies.filter_map(|copy| fields::parse::<Self>(&copy.private).ok());
        Self { departed: each.flat_map(|all| all.departed).collect() }
    }

    pub fn add(&mut self, from: &Link, members: Endpoints, at: Timestamp) {
        self.departed.push(Departure { link: Link { members, ..from.clone() }, at });
    }

    /// Drops the members that are back in the given binding's pool.
    pub fn outside(mut self, link: &Link) -> Self {
        for Departure { link: old, .. } in &mut self.departed {
            if old.shares_pool(link) {
                old.members = &old.members - &link.members;
            }
        }
        self.departed.retain(|departure| !departure.link.members.is_empty());
        self
    }

    pub fn fields(&self) -> Fields {
        fields::of(self)
    }
}
