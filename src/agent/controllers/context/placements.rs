//! Coordinates the agents of a service that runs in several places.
//!
//! Each agent has a placement: an entry with its rollout state and what it has applied. The service
//! is applied once every placement is, and the first agent to see that records it.

use std::collections::BTreeSet;

use super::{Blocker, Context, Reconciled};
use crate::{
    engine::{Journal, resolve},
    kinds::{
        placement,
        service::{self, RolloutState},
    },
    model::{Address, Entry, Fields, Phase, Place, Record, fields},
    store::{Compare, Stored, keys},
};

/// The placement output that contains the digest of its applied inputs.
const APPLIED: &str = "applied";

pub fn mark_placement_applied(placement_entry: &mut Entry, record: &Record, inputs: &Fields) {
    placement_entry.applied = Some(record.stamp());
    placement_entry.outputs.insert(APPLIED.to_owned(), resolve::digest(inputs));
}

impl<'a> Context<'a> {
    /// Returns the entry with this place's rollout state. On a machine that is not a host, that is
    /// the service's own entry.
    pub fn placement_entry(&self, service: &Address) -> Entry {
        if !self.place.is_host() {
            return self.group(service);
        }
        let address = self.place.placement_of(service);
        let blank = || Entry {
            group: true,
            home: self.place.home(),
            ..Entry::new(address.clone(), 1, Fields::new())
        };
        let mut placement_entry =
            self.state.entry(&address).map_or_else(blank, |it| it.value.clone());
        placement_entry.dependencies = self.edges(&placement_entry, [self.place.address()]);
        placement_entry
    }

    /// Returns the service's instances in this place.
    pub fn instances(
        &self,
        service: &'a Address,
    ) -> impl Iterator<Item = &'a Stored<Entry>> + use<'a> {
        let place = self.place.clone();
        self.state.parts(service).filter(move |entry| !entry.group && entry.place() == place)
    }

    fn has_applied(&self, record: &Record, place: &Place) -> Option<&'a Entry> {
        let has_placement = place.is_host() || place.is_cluster();
        let placement_entry = if has_placement {
            place.placement_of(&record.address)
        } else {
            record.address.clone()
        };
        resolve::settled(self.state, &placement_entry).filter(|it| record.is_applied_in(it))
    }

    /// Marks the service as applied if all its places have applied it.
    pub fn mark_applied_if_complete(&self, out: &mut Reconciled, record: &Record, inputs: Fields) {
        let digest = resolve::digest(&inputs);
        let is_done = |place: &Place| {
            placement::is_drained(self.state, place)
                || self
                    .has_applied(record, place)
                    .is_some_and(|it| it.outputs.get(APPLIED) == Some(&digest))
        };
        if !record.places().iter().all(is_done) {
            return;
        }
        let mut group = self.group(&record.address);
        self.mark_record_applied(&mut group, record, inputs);
        let mut serving = self
            .state
            .parts(&record.address)
            .filter(|it| it.step.is_none() && it.place().is_host());
        if let Some(first) = serving.find_map(|entry| service::endpoint_of(entry)) {
            group.outputs = service::outputs(first);
        }
        group.private = fields::of(&RolloutState {
            good_spec: Some(record.hash.clone()),
            ..RolloutState::of(&group)
        });
        self.save(out, &group);
    }

    /// Removes the empty placements on hosts that the record no longer names.
    pub fn remove_empty_placements(&self, out: &mut Reconciled, record: &Record) {
        let (state, service, wanted) = (self.state, &record.address, record.places());
        let is_empty =
            |place: &Place| state.parts(service).all(|it| it.group || it.place() != *place);
        let placements = state.parts(service).filter(|part| part.group);
        for placement_entry in
            placements.filter(|it| !wanted.contains(&it.place()) && is_empty(&it.place()))
        {
            Journal::guard(&mut out.txn, state, &placement_entry.address);
            out.txn.require(Compare::NoneNewer(keys::parts(service), state.revision));
            Journal::remove(&mut out.txn, state, &[placement_entry]);
        }
    }

    /// Returns a blocker for waiting on another place. It will not resolve by itself if that place
    /// is stuck or unreachable.
    fn waiting_on(&self, service: &Address, other: &Place, what: &str) -> Blocker {
        let report = self.state.convergence.get(&other.placement_of(service));
        let is_stuck = report.is_some_and(|it| {
            it.value.revision >= self.state.asked(service) && it.phase.is_stuck()
        });
        let is_stuck = is_stuck || placement::is_unreachable(self.state, other);
        (
            if is_stuck { Phase::Blocked } else { Phase::Working },
            format!("waiting for {other} to {what}"),
        )
    }

    /// Returns why an instance that now belongs to another place must keep running here.
    pub fn handover(&self, record: &Record, instance: &Entry) -> Option<Blocker> {
        let (state, places) = (self.state, record.places());
        let index = instance.address.index().filter(|&it| it < service::desired(&record.spec))?;
        let successor =
            placement::of_index(&places, index).filter(|&successor| *successor != self.place)?;
        let is_up = |copy: &&Stored<Entry>| {
            copy.place() == *successor && copy.step.is_none() && copy.problems.is_empty()
        };
        let has_taken_over = state.copies(&instance.address).any(|copy| is_up(&copy))
            || (successor.is_cluster() && self.has_applied(record, successor).is_some());
        let boot = |place: &Place| state.presences.get(place.address()).map(|it| &it.value.boot);
        let is_beside = self.here.serves(successor)
            || (boot(successor).is_some() && boot(successor) == boot(&self.place));
        let running = self.processes.get(instance).and_then(|it| it.instance.as_ref());
        let is_exclusive =
            running.is_some_and(|it| it.version.image().is_some() && it.version.stops_first());
        let is_in_the_way = is_beside && (record.spec["port"].is_number() || is_exclusive);
        let is_down_for_maintenance =
            [successor, &self.place].iter().any(|place| placement::is_drained(state, place));
        let stays = instance.step.is_none()
            && !(has_taken_over || is_in_the_way || is_down_for_maintenance);
        stays.then(|| self.waiting_on(&record.address, successor, "take over"))
    }

    /// Returns why a cluster must keep running a service that has moved elsewhere.
    pub fn cluster_handover(&self, record: &Record) -> Option<Blocker> {
        let is_due = |place: &Place| {
            !placement::is_drained(self.state, place) && self.has_applied(record, place).is_none()
        };
        Some(self.waiting_on(
            &record.address,
            &record.places().into_iter().find(is_due)?,
            "take over",
        ))
    }

    /// Returns the indices on which another place has a step in flight, each with a blocker naming
    /// that place.
    pub fn busy_elsewhere(&self, service: &'a Address) -> impl Iterator<Item = (u32, Blocker)> {
        let busy =
            self.state.parts(service).filter(|it| it.step.is_some() && it.place() != self.place);
        busy.filter_map(|entry| {
            let what = format!("finish its step on {}", entry.address);
            Some((entry.address.index()?, self.waiting_on(service, &entry.place(), &what)))
        })
    }

    fn other_hosts(&self, record: &Record) -> BTreeSet<Place> {
        record.places().into_iter().filter(|it| it.is_host() && *it != self.place).collect()
    }

    /// Returns a blocker while it is another host's turn. If an instance must stop before its
    /// replacement starts, hosts roll out one at a time. Two may have begun if one was unreachable
    /// for a while; the first by name then continues.
    pub fn rollout_turn_blocker(&self, record: &Record, has_begun: bool) -> Option<Blocker> {
        let (state, service) = (self.state, &record.address);
        let goes_first = |host: &Place| {
            let placement_entry = state.entry(&host.placement_of(service));
            let is_rolling = placement_entry
                .is_some_and(|it| RolloutState::of(it).batch.is_some_and(|it| it.replaces));
            let is_busy =
                || state.parts(service).any(|it| it.step.is_some() && it.place() == *host);
            is_rolling
                && !placement::is_unreachable(state, host)
                && (!has_begun || *host < self.place || is_busy())
        };
        let first = self.other_hosts(record).into_iter().find(goes_first)?;
        Some(self.waiting_on(service, &first, "finish its rollout"))
    }

    /// Makes the round's commit fail if another host has taken its turn in the meantime.
    pub fn take_turn(&self, out: &mut Reconciled, record: &Record) {
        for host in self.other_hosts(record) {
            let prefix = keys::copies(&host.placement_of(&record.address));
            out.txn.require(Compare::NoneNewer(prefix, self.state.revision));
        }
    }
}
