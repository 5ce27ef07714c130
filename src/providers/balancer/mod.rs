//! `[balancer.NAME]`: a target into which routes are reconciled.

pub mod builtin;

use std::{net::SocketAddr, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    kind::{self, Kind, Outputs},
    process,
    schema::{Field, Problem, Shape, required},
};
use crate::{
    engine::{Call, Editor, Provider},
    model::{Address, Endpoints, Entry, Fields, Observation, TargetReport, fields},
    os::Folder,
};

pub const KIND: &str = "balancer";

/// For one exchange with a balancer whose record sets no `timeout`.
pub const TIMEOUT: Duration = Duration::from_secs(5);

const FIELDS: &[Field] = &[
    required("kind", Shape::Choice(&["builtin"])),
    required(
        "listen",
        Shape::Custom(|value| match value.as_str().map(str::parse::<SocketAddr>) {
            Some(Ok(address)) => Ok(address.to_string().into()),
            _ => Err(format!(
                "must be an IP address and a port, like \"127.0.0.1:8080\", not {value}"
            )),
        }),
    ),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Spec {
    /// Port 0 stands for a free one, which is then kept.
    Builtin { listen: SocketAddr },
}

/// Which requests go to a pool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub host: Option<String>,
    pub path: String,
}

/// A pool as its balancer reports it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    /// `None` where there is no such pool.
    pub rule: Option<Rule>,
    pub serving: Endpoints,
    /// Given no new requests, and still busy with old ones.
    pub draining: Endpoints,
}

impl Pool {
    /// Fills in a report with this pool, and the change that was or would be made to it.
    pub fn reported(self, report: TargetReport, change: Option<PoolChange>) -> TargetReport {
        let (create, destroy) = change.map(|change| (change.add, change.drain)).unwrap_or_default();
        TargetReport { serving: self.serving, draining: self.draining, create, destroy, ..report }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolChange {
    pub rule: Rule,
    pub add: Endpoints,
    pub drain: Endpoints,
}

/// One balancer, as routes see it. Members that nobody names are left alone.
#[async_trait]
pub trait Target: Send + Sync {
    async fn read(&self, pool: &str) -> Result<Pool, String>;

    /// One write, which returns the pool as it then is.
    async fn change(&self, pool: &str, change: PoolChange) -> Result<Pool, String>;

    /// Lets go of a pool, and returns what is left of it, which may still be draining.
    async fn release(&self, pool: &str) -> Result<Pool, String>;
}

impl Spec {
    pub fn target(&self, folder: &Folder, name: &str) -> Box<dyn Target> {
        match self {
            Self::Builtin { .. } => Box::new(builtin::Builtin::new(folder, name)),
        }
    }
}

pub struct Balancer(pub Folder);

#[async_trait]
impl Provider for Balancer {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    async fn read(&self, entry: &Entry, call: &Call) -> Observation {
        process::observe(&self.0, &entry.id(), call.vault).await
    }

    fn editor(&self) -> Option<&dyn Editor> {
        None
    }
}

impl Kind for Balancer {
    fn name(&self) -> &'static str {
        KIND
    }

    fn fields(&self) -> &'static [Field] {
        FIELDS
    }

    fn rules(&self, _: &Fields) -> Vec<Problem> {
        Vec::new()
    }

    fn outputs(&self, _: &Fields) -> Outputs {
        Outputs::Named(&["listen", "port", "url"])
    }

    fn claims(&self, _: &Address, spec: &Fields) -> Vec<(&'static str, String)> {
        match fields::parse(spec) {
            Ok(Spec::Builtin { listen }) if listen.port() != 0 => {
                vec![("listen", builtin::reachable(listen).to_string())]
            }
            _ => Vec::new(),
        }
    }
}

/// Where clients on this machine reach the balancer.
pub fn url(entry: &Entry) -> Option<&str> {
    entry.outputs.get("url").and_then(Value::as_str)
}
