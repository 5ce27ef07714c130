//! Determines which agents manage a service, balancer or route, and combines their reports.

use std::{collections::BTreeSet, net::IpAddr};

use super::{host, route, service};
use crate::{
    model::{Address, Convergence, Here, Member, Phase, Place, Record, Revision},
    store::State,
};

/// Returns the host or machine whose agent manages a place. For a cluster, that is the agent that
/// connects to it.
pub fn manager(state: &State, place: &Place) -> Place {
    if !place.is_cluster() {
        return place.clone();
    }
    let of_record = state.records.get(place.address()).map(|record| record.places());
    let places = of_record.or_else(|| Some(state.entry(place.address())?.places()));
    places.and_then(|mut places| places.pop()).unwrap_or_else(Place::local)
}

/// Returns whether this folder's agent manages the place.
pub fn is_ours(state: &State, here: &Here, place: &Place) -> bool {
    here.serves(&manager(state, place))
}

/// Returns whether the place's agent is unreachable. An embedded store's own agent never is,
/// because any command can start it.
pub fn is_unreachable(state: &State, place: &Place) -> bool {
    let manager = manager(state, place);
    !manager.is_local() && !state.presences.contains_key(manager.address())
}

pub fn unreachable_message(state: &State, place: &Place) -> String {
    match manager(state, place) {
        manager if manager == *place => format!("{place} is unreachable"),
        manager => format!("{place} is managed by {manager}, which is unreachable"),
    }
}

pub fn unreachable_reason(state: &State, place: &Place) -> Option<String> {
    is_unreachable(state, place).then(|| unreachable_message(state, place))
}

pub fn is_drained(state: &State, place: &Place) -> bool {
    place.is_host()
        && state.records.get(place.address()).is_some_and(|host| service::is_stopped(&host.spec))
}

/// Returns whether a host is down for maintenance (drained and unreachable), in which case nothing
/// waits for it.
pub fn is_down_for_maintenance(state: &State, place: &Place) -> bool {
    is_drained(state, place) && is_unreachable(state, place)
}

pub fn address(state: &State, place: &Place) -> Option<IpAddr> {
    host::address(&state.records.get(place.address()).filter(|_| place.is_host())?.spec)
}

/// Returns the place of a route binding, which is that of its balancer.
pub fn of_binding(state: &State, binding: &Address) -> Option<Place> {
    state.records.get(&route::balancer_of(binding)?)?.places().pop()
}

/// Returns the places where the record should be, in the order in which it lists them.
pub fn wanted(state: &State, record: &Record) -> Vec<Place> {
    let bindings = (record.address.kind() == route::KIND).then(|| route::bindings(record));
    let of_bindings: Vec<_> =
        bindings.into_iter().flatten().filter_map(|at| of_binding(state, &at)).collect();
    if of_bindings.is_empty() { record.places() } else { of_bindings }
}

/// Returns the record's desired places, plus any where it still has entries.
pub fn all(state: &State, address: &Address) -> BTreeSet<Place> {
    let wanted = state.records.get(address).map(|record| wanted(state, record));
    wanted.into_iter().flatten().chain(state.family(address).map(|entry| entry.place())).collect()
}

/// Returns the place of the instance at `index`.
pub fn of_index(places: &[Place], index: u32) -> Option<&Place> {
    places.get((index as usize).checked_rem(places.len())?)
}

/// Returns the instance indices that should run in a place. A drained host's indices run nowhere.
pub fn indices(state: &State, record: &Record, place: &Place) -> BTreeSet<u32> {
    let count = if is_drained(state, place) { 0 } else { service::desired(&record.spec) };
    let places = record.places();
    (0..count).filter(|&index| of_index(&places, index) == Some(place)).collect()
}

/// Returns the total number of instances of a service that should run.
pub fn due(state: &State, record: &Record) -> u32 {
    let places = record.places();
    let drained = places.iter().filter(|place| is_drained(state, place)).collect::<Vec<_>>();
    let is_due = |&index: &u32| of_index(&places, index).is_some_and(|it| !drained.contains(&it));
    (0..service::desired(&record.spec)).filter(is_due).map(|_| 1).sum()
}

/// A record's status in one place.
pub struct Row<'a> {
    pub place: Place,
    pub report: Option<&'a Convergence>,
    /// Whether the place's agent is unreachable and has something to do or report.
    pub is_missed: bool,
}

/// Returns the record's status in each place. Omits an unreachable place if it has and needs
/// nothing of the record, or nothing there has to change.
pub fn rows<'a>(state: &'a State, address: &Address) -> Vec<Row<'a>> {
    let (places, record) = (all(state, address), state.records.get(address));
    let wanted = record.map(|record| wanted(state, record)).unwrap_or_default();
    let is_any_reachable = places.iter().any(|place| !is_unreachable(state, place));
    let row = |place: Place| {
        let is_missed = is_unreachable(state, &place);
        let report = state.convergence.get(&place.placement_of(address)).map(|it| &it.value);
        let is_empty = || state.family(address).all(|entry| entry.group || entry.place() != place);
        let is_spared = || match record {
            _ if !wanted.contains(&place) => is_any_reachable && is_empty(),
            _ if !is_down_for_maintenance(state, &place) => false,
            _ if address.kind() == service::KIND => is_empty(),
            _ => report
                .zip(record)
                .is_some_and(|(report, record)| report.revision >= record.revision),
        };
        (!is_missed || !is_spared()).then_some(Row { place, report, is_missed })
    };
    places.into_iter().filter_map(row).collect()
}

/// The combined report of all agents that manage a record.
pub struct CombinedReport {
    /// The combined report of the reachable agents. `None` until all of them have reported.
    pub report: Option<Convergence>,
    pub missed: Vec<Place>,
}

impl CombinedReport {
    pub fn of(state: &State, address: &Address) -> Self {
        Self::within(state, address, None)
    }

    /// Combines the reports, using only the place `only` if it is given.
    pub fn within(state: &State, address: &Address, only: Option<&Place>) -> Self {
        let rows =
            rows(state, address).into_iter().filter(|it| only.is_none_or(|only| it.place == *only));
        let (missed, heard): (Vec<_>, Vec<_>) = rows.partition(|row| row.is_missed);
        let is_spread = missed.len() + heard.len() > 1;
        let nothing = Convergence {
            revision: Revision(u64::MAX),
            phase: Phase::Settled,
            message: None,
            at_count: true,
        };
        let add = |all: Convergence, Row { place, report, .. }: &Row| {
            let report = (*report)?;
            let with_place = |it| {
                if is_spread || place.is_cluster() {
                    format!("{place}: {it}")
                } else {
                    String::clone(it)
                }
            };
            let messages =
                [all.message, report.message.as_ref().map(with_place)].into_iter().flatten();
            let order = [Phase::Working, Phase::Failed, Phase::Blocked];
            let phase = order.into_iter().find(|it| [all.phase, report.phase].contains(it));
            Some(Convergence {
                revision: all.revision.min(report.revision),
                phase: phase.unwrap_or(Phase::Settled),
                message: messages.reduce(|all, next| format!("{all}; {next}")),
                at_count: all.at_count && report.at_count,
            })
        };
        let report = heard.iter().try_fold(nothing, add);
        Self { report, missed: missed.into_iter().map(|row| row.place).collect() }
    }

    /// Returns the report, unless it predates `revision`.
    pub fn since(&self, revision: Revision) -> Option<&Convergence> {
        self.report.as_ref().filter(|report| report.revision >= revision)
    }

    pub fn unreachable_message(&self, state: &State) -> Option<String> {
        let each = self.missed.iter().map(|place| unreachable_message(state, place));
        each.reduce(|all, next| format!("{all}; {next}"))
    }
}

/// Maps a cluster member's own index to the service's. Indices are dealt out in turn among the
/// service's hosts and clusters.
pub fn index_of(state: &State, service: &Address, place: &Place, member: &Member) -> u32 {
    let places = state.records.get(service).map(|record| record.places()).unwrap_or_default();
    let first = (0..).zip(&places).find(|(_, other)| *other == place).map_or(0, |(at, _)| at);
    let step = u32::try_from(places.len()).unwrap_or(1).max(1);
    member.rank.saturating_mul(step).saturating_add(first)
}
