//! How a service stands in each of its hosts and clusters, and how each host does.

use std::{collections::BTreeSet, net::IpAddr};

use serde::Serialize;

use super::{Stack, Tone, instances};
use crate::{
    model::{Address, Phase, Place},
    providers::{host, placement, service},
    store::{State, keys},
};

#[derive(Clone, Debug, Serialize)]
pub struct PlaceRow {
    pub name: Place,
    pub state: &'static str,
    pub desired: usize,
    pub ready: usize,
    /// What is amiss there.
    pub error: Option<String>,
    #[serde(skip)]
    pub tone: Tone,
}

/// None for a service that says no `on`.
pub fn places(state: &State, address: &Address) -> Vec<PlaceRow> {
    let record = state.records.get(address);
    let all = placement::all(state, address);
    if address.kind() != service::KIND || !all.iter().any(|it| it.is_host() || it.is_cluster()) {
        return Vec::new();
    }
    let (instances, rows) = (instances(state, address), placement::rows(state, address));
    let row = |place: Place| {
        let row = rows.iter().find(|row| row.place == place);
        let asked = record.map(|record| record.revision).unwrap_or_default();
        let report = row.and_then(|row| row.report).filter(|report| report.revision >= asked);
        let message = report.and_then(|report| report.message.clone());
        let there: Vec<_> = instances.iter().filter(|it| it.place == place).cloned().collect();
        let unread = state.fleets.get(&place.share_of(address)).and_then(|it| it.error.clone());
        let (tone, word, error) = match report.map(|report| report.phase) {
            _ if row.is_some_and(|row| row.is_missed) => {
                (Tone::Warning, "unknown", Some(placement::silence(state, &place)))
            }
            _ if unread.is_some() => (Tone::Warning, "unknown", unread),
            _ if placement::is_drained(state, &place) && there.is_empty() => {
                (Tone::Faint, "drained", None)
            }
            Some(Phase::Settled) if message.is_some() => (Tone::Warning, "drifted", message),
            Some(Phase::Settled) => (Tone::Good, "ok", None),
            Some(Phase::Blocked) => (Tone::Warning, "waiting", message),
            Some(Phase::Failed) => (Tone::Bad, "failed", message),
            Some(Phase::Working) | None => (Tone::Busy, "changing", None),
        };
        let desired = record.map_or(0, |record| placement::indices(state, record, &place).len());
        PlaceRow { name: place, state: word, desired, ready: instances::ready(&there), error, tone }
    };
    all.into_iter().map(row).collect()
}

/// For an operation's summary, which does without them if the store cannot be read.
pub(super) async fn of_all(
    stack: &Stack,
    services: &BTreeSet<Address>,
) -> Vec<(Address, PlaceRow)> {
    if services.is_empty() {
        return Vec::new();
    }
    let mut ranges = keys::of_kinds(stack.kinds.tended());
    ranges.extend(keys::under(&[
        keys::PRESENCES,
        keys::CONVERGENCE,
        keys::PROCESSES,
        keys::FLEETS,
    ]));
    let state = State::load(&*stack.store, &ranges).await.unwrap_or_default();
    let rows = |service: &Address| {
        let service = service.clone();
        places(&state, &service).into_iter().map(move |row| (service.clone(), row))
    };
    services.iter().flat_map(rows).collect()
}

#[derive(Debug, Serialize)]
pub struct HostStatus {
    pub address: Address,
    pub ip: Option<IpAddr>,
    /// `up`, `drained` or `unknown`.
    pub state: &'static str,
    /// Of its agent.
    pub pid: Option<u32>,
    pub instances: usize,
}

impl HostStatus {
    pub fn of(state: &State, place: &Place) -> Self {
        let presence = state.presences.get(place.address());
        let there = state
            .entries_of(service::KIND)
            .filter(|it| !it.group && it.home.as_ref() == Some(place));
        let instances = there.count();
        Self {
            address: place.address().clone(),
            ip: placement::address(state, place),
            state: match (placement::is_drained(state, place), presence) {
                (true, _) if instances == 0 => "drained",
                (_, None) => "unknown",
                (true, _) => "draining",
                (false, _) => "up",
            },
            pid: presence.map(|presence| presence.pid),
            instances,
        }
    }

    pub fn all(state: &State) -> Vec<Self> {
        let hosts = state.records_of(host::KIND).filter_map(|record| Place::at(&record.address));
        hosts.map(|place| Self::of(state, &place)).collect()
    }
}
