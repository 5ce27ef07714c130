//! The interface through which routes use any kind of balancer.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Rule, weights::Weights};
use crate::model::{Endpoints, TargetReport, certificate::ServedCertificate, traffic::PoolTraffic};

/// A pool as its balancer reports it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pool {
    pub rule: Option<Rule>,
    pub serving: Endpoints,
    /// Members that receive no new requests but are still serving earlier ones.
    pub draining: Endpoints,
    /// Members that are only partly added or removed, and so need a write either way.
    pub partial: Endpoints,
    /// Members served through entries that trueup cannot have created.
    pub foreign: Endpoints,
    /// The members' weights, if the balancer reports any.
    #[serde(skip_serializing_if = "Weights::is_empty")]
    pub weights: Weights,
    /// A problem that no write can fix.
    #[serde(rename = "complaint")]
    pub warning: Option<String>,
    /// As in [`TargetReport`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub certificates: Vec<ServedCertificate>,
}

impl Pool {
    /// Fills in a report with this pool and its applied or planned change.
    pub fn reported(self, report: TargetReport, change: Option<PoolChange>) -> TargetReport {
        let (create, destroy) = change.map(|change| (change.add, change.drain)).unwrap_or_default();
        let serving = &self.serving | &self.foreign;
        let Self { draining, problem, certificates, .. } = self;
        TargetReport { serving, draining, create, destroy, problem, certificates, ..report }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolChange {
    pub rule: Option<Rule>,
    pub add: Endpoints,
    pub drain: Endpoints,
    /// If set, these members get these weights, and trueup's other members their usual one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<Weights>,
}

impl PoolChange {
    pub fn draining(members: &Endpoints) -> Self {
        Self { drain: members.clone(), ..Self::default() }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum BalancerError {
    /// The balancer is not running or has no such pool, so no member receives traffic.
    #[error("{0}")]
    Absent(String),
    #[error("{0}")]
    Failed(String),
}

impl From<String> for BalancerError {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

impl From<BalancerError> for String {
    fn from(error: BalancerError) -> Self {
        error.to_string()
    }
}

pub type Result<T> = std::result::Result<T, BalancerError>;

/// Pools by name.
pub type Pools = BTreeMap<String, Result<Pool>>;

/// A balancer's traffic, by pool.
#[derive(Debug, PartialEq)]
pub enum Measured {
    /// The requests since the last call, which was this long ago. A pool or member that is left out
    /// had none.
    Since(Duration, BTreeMap<String, PoolTraffic>),
    /// Running totals. Nothing is known about a pool or member that is left out.
    Totals(BTreeMap<String, PoolTraffic>),
    /// The balancer gives no figures, for this reason.
    Nothing(&'static str),
}

/// Reads and changes one balancer's pools. Members that a call does not name are left untouched.
#[async_trait]
pub trait BalancerDriver: Send + Sync {
    /// Checks that the balancer responds.
    async fn ping(&self) -> Result<()>;

    async fn read(&self, pool: &str) -> Result<Pool>;

    /// Reads several pools in one request.
    async fn read_all(&self, pools: &BTreeSet<String>) -> Result<Pools>;

    /// Applies a change in one write and returns the resulting pool. Must be safe to repeat after
    /// an interrupted attempt.
    async fn change(&self, pool: &str, change: PoolChange) -> Result<Pool>;

    /// Stops managing a pool, and removes trueup's `members` from it.
    async fn release(&self, pool: &str, members: &Endpoints) -> Result<()> {
        self.change(pool, PoolChange::draining(members)).await.map(drop)
    }

    /// Returns which of these removed members are known to be still busy, and cleans up the others.
    async fn drain(&self, pool: &str, members: &Endpoints) -> Result<Endpoints>;

    /// Reads the traffic of these pools. Only the agent may call this, because a balancer may count
    /// from one call to the next.
    async fn traffic(&self, _pools: &BTreeSet<String>) -> Result<Measured> {
        Ok(Measured::Nothing("a balancer of this kind reports no traffic"))
    }

    /// Forcibly cleans up members whose drain timeout has expired.
    async fn evict(&self, _pool: &str, _members: &Endpoints) -> Result<()> {
        Ok(())
    }
}
