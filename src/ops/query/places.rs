//! The status of a service on each of its hosts and clusters, and the status of each host.

use std::{collections::BTreeSet, net::IpAddr};

use serde::Serialize;

use super::instances;
use crate::{
    kinds::{host, placement, service},
    model::{Address, Phase, Place},
    ops::stack::Stack,
    render::Severity,
    store::{State, keys},
};

#[derive(Clone, Debug, Serialize)]
pub struct PlaceRow {
    pub name: Place,
    pub state: &'static str,
    pub desired: usize,
    pub ready: usize,
    /// The problem on that host or cluster.
    pub error: Option<String>,
    #[serde(skip)]
    pub severity: Severity,
}

/// Returns one row for each of the service's hosts and clusters, or none if it has no `on`.
pub fn places(state: &State, address: &Address) -> Vec<PlaceRow> {
    let record = state.records.get(address);
    let all = placement::all(state, address);
    if address.kind() != service::KIND || !all.iter().any(|it| it.is_host() || it.is_cluster()) {
        return Vec::new();
    }
    let (instances, rows) = (instances::instances(state, address), placement::rows(state, address));
    let row = |place: Place| {
        let row = rows.iter().find(|row| row.place == place);
        let asked = record.map(|record| record.revision).unwrap_or_default();
        let report = row.and_then(|row| row.report).filter(|report| report.revision >= asked);
        let message = report.and_then(|report| report.message.clone());
        let there: Vec<_> = instances.iter().filter(|it| it.place == place).cloned().collect();
        let read_error =
            state.cluster_reports.get(&place.placement_of(address)).and_then(|it| it.error.clone());
        let (severity, word, error) = match report.map(|report| report.phase) {
            _ if row.is_some_and(|row| row.is_missed) => {
                (Severity::Warning, "unknown", Some(placement::unreachable_message(state, &place)))
            }
            _ if read_error.is_some() => (Severity::Warning, "unknown", read_error),
            _ if placement::is_drained(state, &place) && there.is_empty() => {
                (Severity::Faint, "drained", None)
            }
            Some(Phase::Settled) if message.is_some() => (Severity::Warning, "drifted", message),
            Some(Phase::Settled) => (Severity::Good, "ok", None),
            Some(Phase::Blocked) => (Severity::Warning, "waiting", message),
            Some(Phase::Failed) => (Severity::Bad, "failed", message),
            Some(Phase::Working) | None => (Severity::Busy, "changing", None),
        };
        let desired = record.map_or(0, |record| placement::indices(state, record, &place).len());
        PlaceRow {
            name: place,
            state: word,
            desired,
            ready: instances::ready(&there),
            error,
            severity,
        }
    };
    all.into_iter().map(row).collect()
}

/// Returns the rows of several services for an operation's summary, or none if the store cannot be
/// read.
pub async fn of_all(stack: &Stack, services: &BTreeSet<Address>) -> Vec<(Address, PlaceRow)> {
    if services.is_empty() {
        return Vec::new();
    }
    let mut ranges = keys::of_kinds(stack.kinds.with_places());
    ranges.extend(keys::under(&[
        keys::PRESENCES,
        keys::CONVERGENCE,
        keys::PROCESSES,
        keys::CLUSTER_REPORTS,
    ]));
    let state = State::load(&*stack.store, &ranges).await.unwrap_or_default();
    let rows = |service: &Address| {
        let service = service.clone();
        places(&state, &service).into_iter().map(move |row| (service.clone(), row))
    };
    services.iter().flat_map(rows).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HostState {
    Up,
    Draining,
    Drained,
    Unknown,
}

impl HostState {
    pub fn of(state: &State, host: &Place) -> Self {
        match (placement::is_drained(state, host), state.presences.get(host.address())) {
            (true, _) if instances_on(state, host) == 0 => Self::Drained,
            (_, None) => Self::Unknown,
            (true, _) => Self::Draining,
            (false, _) => Self::Up,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Draining => "draining",
            Self::Drained => "drained",
            Self::Unknown => "unknown",
        }
    }
}

fn instances_on(state: &State, host: &Place) -> usize {
    state.entries_of(service::KIND).filter(|it| !it.group && it.home.as_ref() == Some(host)).count()
}

#[derive(Debug, Serialize)]
pub struct HostStatus {
    pub address: Address,
    pub ip: Option<IpAddr>,
    pub state: HostState,
    /// The pid of the host's agent.
    pub pid: Option<u32>,
    pub instances: usize,
}

impl HostStatus {
    pub fn all(state: &State) -> Vec<Self> {
        let hosts = state.records_of(host::KIND).filter_map(|record| Place::at(&record.address));
        let of = |host: Place| Self {
            address: host.address().clone(),
            ip: placement::address(state, &host),
            state: HostState::of(state, &host),
            pid: state.presences.get(host.address()).map(|presence| presence.pid),
            instances: instances_on(state, &host),
        };
        hosts.map(of).collect()
    }
}
