//! The context of one round, and what all controllers do with it.

mod blockers;
pub mod placements;

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
};

use self::blockers::Unmet;
use super::{
    bindings::{Bindings, ServiceBindings},
    dependencies::Dependencies,
};
use crate::{
    agent::supervisor::processes::Processes,
    drivers::balancer::builtin,
    engine::{Journal, Providers, graph, resolve, revealed_inputs},
    kinds::{Kinds, placement, service},
    model::{
        Address, Ask, Entry, Fields, Here, InFlight, Phase, Place, Record, Revision, StepReport,
        StepState, StepStatus, Timestamp, fields, secret_ref,
    },
    runtime::container_spec::Container,
    store::{Compare, State, Stored, Txn, keys},
};

pub struct Context<'a> {
    pub kinds: &'a Kinds,
    pub state: &'a State,
    pub journal: &'a Journal,
    pub processes: &'a mut Processes,
    pub bindings: &'a mut Bindings,
    pub now: Timestamp,
    pub here: &'a Here,
    /// The place in which the current record is being reconciled.
    pub place: Place,
    /// The maximum size in bytes of one record's moves in one round, if the store has a limit.
    pub room: Option<usize>,
    /// This round's results, by placement.
    pub results: BTreeMap<Address, Reconciled>,
    /// Earlier rounds' results, for the records that this round skips.
    pub earlier: &'a BTreeMap<Address, Reconciled>,
    pub dependencies: &'a Dependencies,
    pub lookups: Lookups,
}

/// Values computed at most once per round and shared by all records.
#[derive(Default)]
pub struct Lookups {
    unmet: Unmet,
    claims: OnceCell<BTreeSet<String>>,
    fixed_ports: OnceCell<BTreeSet<u16>>,
}

/// The result of reconciling one record in one round.
pub struct Reconciled {
    pub txn: Txn,
    /// The steps that end if `txn` is committed.
    pub finished: Vec<StepReport>,
    pub active: Vec<StepReport>,
    pub phase: Phase,
    pub message: Option<String>,
    /// Whether a service has as many serving instances as it should.
    pub at_count: bool,
    /// Whether it is working only in that it waits for a change in the store, which may take days.
    pub is_waiting_long: bool,
    /// When to reconcile the record again, at the latest. The agent stays up until then.
    pub wake_at: Option<Timestamp>,
}

/// Why a record cannot make progress. The phase says whether that will resolve by itself.
pub type Blocker = (Phase, String);

impl Reconciled {
    pub fn new() -> Self {
        let (txn, finished, active) = Default::default();
        let phase = Phase::Working;
        Self {
            txn,
            finished,
            active,
            phase,
            message: None,
            at_count: false,
            is_waiting_long: false,
            wake_at: None,
        }
    }

    pub fn wake_by(&mut self, at: Timestamp) {
        self.wake_at = Some(self.wake_at.map_or(at, |earlier| earlier.min(at)));
    }
    pub fn report(&mut self, (phase, message): Blocker) {
        (self.phase, self.message) = (phase, Some(message));
    }

    pub fn show(&mut self, entry: &Entry, state: StepState, note: Option<String>) {
        let running = |step: &InFlight| {
            StepReport::running(entry.address.clone(), step.status.action(), step.since)
        };
        self.active.extend(entry.step.as_ref().map(|step| StepReport {
            state,
            note,
            ..running(step)
        }));
    }
}

impl Context<'_> {
    /// Returns whether a retry of the record's failure has been requested since revision `at`.
    pub fn is_resumed(&self, address: &Address, at: Revision) -> bool {
        self.state.requests_for(address).any(|ask| ask.value == Ask::Resume && ask.revision > at)
    }

    /// Returns whether the transaction is so large that further moves should wait for the next
    /// round.
    pub fn is_full(&self, out: &Reconciled) -> bool {
        self.room.is_some_and(|room| out.txn.size() > room)
    }

    pub fn bindings_of<'b>(&'b self, service: &'b Address) -> ServiceBindings<'b> {
        ServiceBindings::of(self.bindings, self.state, self.here, service.name())
    }

    /// Returns a record's phase in this place, as of its last reconcile.
    pub fn phase_of(&self, address: &Address) -> Option<Phase> {
        let placement = self.place.placement_of(address);
        self.results.get(&placement).or(self.earlier.get(&placement)).map(|out| out.phase)
    }

    /// Resolves a record's inputs once all its dependencies are ready. That includes its secrets,
    /// so nothing is stopped for a version that could not start.
    pub fn inputs(&self, record: &Record) -> Result<Fields, Blocker> {
        self.unmet(&record.dependencies).map_or(Ok(()), Err)?;
        let provider = self.kinds.provider(record.address.kind());
        let mut is_loading = false;
        let checked = resolve::inputs(provider, record, self.state).and_then(|inputs| {
            let vault = self.processes.secrets().vault_for(&inputs);
            is_loading = self.processes.secrets().is_loading()
                && !secret_ref::all_in(&inputs).iter().all(|secret| vault.knows(secret));
            if self.place.is_host() {
                vault.check_matches_applied(&inputs)?;
            }
            revealed_inputs(provider, &vault, &inputs, false).map(|_| inputs)
        });
        if is_loading {
            return Err((Phase::Working, "waiting for the secrets".to_owned()));
        }
        checked.map_err(|cause| (Phase::Failed, cause))
    }

    /// Returns the entry that groups a record's parts, with edges to everything that it needs or
    /// still uses.
    pub fn group(&self, address: &Address) -> Entry {
        let blank = || Entry { group: true, ..Entry::new(address.clone(), 1, Fields::new()) };
        let mut group = self.state.entry(address).map_or_else(blank, |entry| entry.value.clone());
        let needs = self
            .state
            .records
            .get(address)
            .into_iter()
            .flat_map(|record| &record.value.dependencies);
        group.dependencies = self.edges(&group, group.dependencies.iter().chain(needs));
        // Give the group a home, so that some agent is responsible for removing it.
        if let Some(record) = self.state.records.get(address) {
            group.home = placement::wanted(self.state, record).first().and_then(Place::home);
        }
        group
    }

    /// Marks the entry as having the record fully applied.
    pub fn mark_record_applied(&self, entry: &mut Entry, record: &Record, inputs: Fields) {
        entry.inputs = inputs;
        entry.applied = Some(record.stamp());
        entry.dependencies = self.edges(entry, &record.dependencies);
    }

    /// Returns the `needs` that the entry may have edges to. One that still has an old edge back to
    /// the entry is omitted until that edge is removed, since nothing in a cycle could ever be
    /// deleted.
    pub fn edges<'b>(
        &self,
        entry: &Entry,
        needs: impl IntoIterator<Item = &'b Address>,
    ) -> BTreeSet<Address> {
        let onward = |from: &Address| -> Vec<Address> {
            self.state.copies(from).flat_map(|copy| copy.dependencies.clone()).collect()
        };
        let leads_back =
            |need: &Address| graph::closure([need.clone()].into(), onward).contains(&entry.address);
        let mut edges = resolve::in_snapshot(self.state, needs);
        edges.retain(|need| entry.dependencies.contains(need) || !leads_back(need));
        edges
    }

    /// Returns whether a record needs a port that this address's processes use. If this address has
    /// no record, it then stops without waiting for its dependents, which may be waiting for that
    /// other record.
    pub fn holds_needed_port(&self, address: &Address) -> bool {
        let held = self.state.family(address).filter_map(|entry| self.processes.get(entry)?.listen);
        let spellings =
            |listen: SocketAddr| [builtin::reachable(listen), service::endpoint(listen.port())];
        let held: BTreeSet<_> = held.flat_map(spellings).map(|listen| listen.to_string()).collect();
        let claims = || {
            let records = self.kinds.delegated().flat_map(|kind| self.state.records_of(kind));
            let ours =
                records.filter(|record| record.places().iter().any(|it| self.here.serves(it)));
            ours.flat_map(|record| self.kinds.claims(record)).collect()
        };
        held.iter().any(|port| self.lookups.claims.get_or_init(claims).contains(port))
    }

    /// Like [`Self::holds_needed_port`], for what only one container can have.
    pub fn holds_needed_volume(&self, address: &Address) -> bool {
        let running =
            self.state.family(address).filter_map(|it| self.processes.get(it)?.instance.as_ref());
        running.filter(|it| it.version.image().is_some()).any(|held| {
            let wanted = self.state.records_of(service::KIND);
            let wanted = wanted
                .filter(|it| it.places().contains(&self.place) && service::desired(&it.spec) > 0);
            let inputs =
                |it: &Record| resolve::inputs(self.kinds.provider(service::KIND), it, self.state);
            let mut wanted = wanted.filter_map(|it| {
                fields::parse::<Container>(&inputs(it).unwrap_or_else(|_| it.spec.clone())).ok()
            });
            wanted.any(|it| it.excludes(&held.version.fixed.container))
        })
    }

    /// Allocates an automatic port, avoiding all records' fixed ports: a stopped service's port
    /// looks free.
    pub fn free_port(&mut self, ip: IpAddr) -> io::Result<u16> {
        let fixed = self.lookups.fixed_ports.get_or_init(|| {
            let kinds = self.kinds.all().filter(|kind| kind.editor().is_none());
            let listens = kinds.flat_map(|kind| {
                self.state.records_of(kind.name()).flat_map(|it| kind.listens(&it.spec, None))
            });
            listens.map(|(_, listen)| listen.port()).collect()
        });
        loop {
            let port = self.processes.free_port(ip)?;
            if !fixed.contains(&port) {
                return Ok(port);
            }
        }
    }

    /// Stores an entry if it has changed, without a step.
    pub fn save(&self, out: &mut Reconciled, entry: &Entry) {
        if self.state.entries.get(&entry.id()).is_none_or(|stored| stored.value != *entry) {
            Journal::amend(&mut out.txn, self.state, entry);
        }
    }

    /// Removes a deleted record's group entries, once it has no other parts and no dependents.
    pub fn remove_group(&self, out: &mut Reconciled, address: &Address) {
        let (state, txn) = (self.state, &mut out.txn);
        let real: Vec<_> = state.parts(address).filter(|part| !part.group).collect();
        if real.is_empty() {
            txn.require(Compare::NoneNewer(keys::parts(address), state.revision));
            Journal::guard_dependents(txn, state, address);
            for group in state.family(address) {
                Journal::guard(txn, state, &group.address);
                Journal::remove(txn, state, &[group]);
            }
        } else if real.iter().all(|part| part.place() != self.place) {
            out.phase = Phase::Settled;
        }
    }

    pub fn begin(&self, out: &mut Reconciled, entry: Entry, status: StepStatus) {
        let entry = Entry { home: self.place.home(), ..entry };
        let entry = self.journal.begin(&mut out.txn, self.state, entry, status, self.now);
        // On a shared store another agent may commit first, so the step is shown only in the next
        // round.
        if !self.here.shared {
            out.show(&entry, StepState::Running, None);
        }
    }

    /// Takes over the steps that an earlier agent left in flight. Returns whether there were any.
    pub fn resume<'b>(
        &self,
        out: &mut Reconciled,
        entries: impl Iterator<Item = &'b Stored<Entry>>,
    ) -> bool {
        let mut any = false;
        for entry in
            entries.filter(|entry| self.state.is_interrupted(entry) && entry.place() == self.place)
        {
            if self.is_full(out) {
                break;
            }
            if let Some(status) = entry.status() {
                self.begin(out, entry.value.clone(), status);
            }
            any = true;
        }
        any
    }

    /// Ends the entry's step and stores the entry as given. `state` and `note` are shown to the
    /// operator.
    pub fn finish(
        &self,
        out: &mut Reconciled,
        entry: Entry,
        superseded: &[&Entry],
        state: StepState,
        note: Option<String>,
    ) {
        if self.end_step(out, &entry, state, note) {
            Journal::guard_dependents(&mut out.txn, self.state, &entry.address);
            Journal::succeed(&mut out.txn, self.state, entry, superseded);
        }
    }

    /// Ends the entry's update as failed, and removes the entry. The older copy stays.
    pub fn abandon(&self, out: &mut Reconciled, entry: &Entry, reason: String) {
        if self.end_step(out, entry, StepState::Failed, Some(reason)) {
            Journal::remove(&mut out.txn, self.state, &[entry]);
        }
    }

    /// Reports the entry's step and releases its claim. Returns false if it has none.
    fn end_step(
        &self,
        out: &mut Reconciled,
        entry: &Entry,
        state: StepState,
        note: Option<String>,
    ) -> bool {
        let (Some(step), Some(claim)) = (&entry.step, self.state.claims.get(&entry.address)) else {
            return false;
        };
        let report = StepReport::running(entry.address.clone(), step.status.action(), step.since);
        out.finished.push(report.ended(state, self.now, note));
        Journal::release(&mut out.txn, &entry.address, claim.revision);
        Journal::guard_copies(&mut out.txn, self.state, &entry.address);
        true
    }
}
