//! A balancer as routes see it, whatever its kind.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::model::{Endpoints, Span, TargetReport};

/// Which requests go to a pool of a built-in balancer, and how. The others decide that by themselves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub host: Option<String>,
    pub path: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reply_timeout: Option<Span>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trusted_proxies: Vec<IpNet>,
}

/// A pool as its balancer reports it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pool {
    pub rule: Option<Rule>,
    pub serving: Endpoints,
    /// Given no new requests, and still busy with old ones.
    pub draining: Endpoints,
    /// Neither all in nor all out, so a write is due whichever they should be.
    pub partial: Endpoints,
    /// Served through entries that trueup cannot have made.
    pub foreign: Endpoints,
    /// What is amiss that no write would mend.
    pub complaint: Option<String>,
}

impl Pool {
    /// Fills in a report with this pool, and the change that was or would be made to it.
    pub fn reported(self, report: TargetReport, change: Option<PoolChange>) -> TargetReport {
        let (create, destroy) = change.map(|change| (change.add, change.drain)).unwrap_or_default();
        let serving = &self.serving | &self.foreign;
        TargetReport { serving, draining: self.draining, create, destroy, ..report }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolChange {
    pub rule: Option<Rule>,
    pub add: Endpoints,
    pub drain: Endpoints,
}

impl PoolChange {
    pub fn draining(members: &Endpoints) -> Self {
        Self { drain: members.clone(), ..Self::default() }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Trouble {
    /// The balancer is not running, or has no such pool, so it sends nothing to any member.
    #[error("{0}")]
    Absent(String),
    #[error("{0}")]
    Failed(String),
}

impl From<String> for Trouble {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

impl From<Trouble> for String {
    fn from(trouble: Trouble) -> Self {
        trouble.to_string()
    }
}

pub type Result<T> = std::result::Result<T, Trouble>;

/// By name.
pub type Pools = BTreeMap<String, Result<Pool>>;

/// Members that nobody names are left alone.
#[async_trait]
pub trait Target: Send + Sync {
    /// Whether it answers at all.
    async fn ping(&self) -> Result<()>;

    async fn read(&self, pool: &str) -> Result<Pool>;

    /// The same of several, in one exchange.
    async fn read_all(&self, pools: &BTreeSet<String>) -> Result<Pools>;

    /// One write, which returns the pool as it then is. It may be one that was cut off before.
    async fn change(&self, pool: &str, change: PoolChange) -> Result<Pool>;

    /// Lets go of a pool, of which these members are trueup's.
    async fn release(&self, pool: &str, members: &Endpoints) -> Result<()> {
        self.change(pool, PoolChange::draining(members)).await.map(drop)
    }

    /// Of members that have been taken out, those that it knows to be busy. It clears away what
    /// is left of the others.
    async fn drain(&self, pool: &str, members: &Endpoints) -> Result<Endpoints>;

    /// Clears away what is left of members that are out of time to drain.
    async fn evict(&self, _pool: &str, _members: &Endpoints) -> Result<()> {
        Ok(())
    }
}
