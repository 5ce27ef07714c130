//! An agent's account of the present, and the socket on which it gives it.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{Figures, Incident};
use crate::{
    model::{Address, Revision, Timestamp},
    os::Folder,
};

/// Each connection carries one [`ReportRequest`] and one [`Report`], as JSON.
pub fn socket(folder: &Folder) -> PathBuf {
    folder.run().join("monitor.sock")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReportRequest {
    /// Makes the agent catch up with the store to this revision and ask its balancers again.
    /// Otherwise the figures may be a second old.
    pub fresh_at: Option<Revision>,
}

/// What a service's autoscaler last read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Load {
    Known(f64),
    Missing { why: String, since: Timestamp },
}

/// Whether a balancer answers its agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contact {
    Answers,
    /// It answers, or is not asked, and gives no figures. The text says why not.
    NoFigures(String),
    /// It is late, or has failed in a way that does not show whether it serves.
    Doubtful(String),
    /// It is not running, or it hangs.
    Dead(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub figures: Figures,
    pub balancers: BTreeMap<Address, Contact>,
    pub loads: BTreeMap<Address, Load>,
    /// When the trouble with each record began.
    pub onsets: BTreeMap<Address, Timestamp>,
    /// The worst recent incident that affected users and is over.
    pub last_incident: Option<Incident>,
    /// Since when the agent has seen nothing wrong.
    pub serving_since: Option<Timestamp>,
    /// How many events the agent has recorded, so that a reader can tell when there are new ones.
    pub events: u64,
    /// Why an agent's report is not part of this one.
    pub missing: Option<String>,
}

impl Report {
    pub fn missing(why: String) -> Self {
        Self { missing: Some(why), ..Self::default() }
    }

    /// Adds another agent's report.
    pub fn merge(&mut self, mut other: Self) {
        self.figures.merge(other.figures);
        self.balancers.append(&mut other.balancers);
        self.loads.append(&mut other.loads);
        for (address, since) in other.onsets {
            self.onsets.entry(address).and_modify(|it| *it = since.min(*it)).or_insert(since);
        }
        let incidents = self.last_incident.take().into_iter().chain(other.last_incident);
        self.last_incident = incidents.max_by_key(|it| (it.cause.level, it.until));
        self.serving_since = self.serving_since.max(other.serving_since);
        self.events += other.events;
        self.missing = self.missing.take().or(other.missing);
    }
}
