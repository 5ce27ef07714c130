//! One round's look at the records, and what services, balancers and routes share in it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
};

use super::{
    clusters::Keepers,
    links::{Links, ServiceLinks},
    probes::Probes,
    processes::Processes,
};
use crate::{
    engine::{Journal, Providers, graph, is_ready_on, resolve, revealed_inputs},
    model::{
        Address, Entry, Fields, Here, InFlight, Phase, Place, Record, StepReport, StepState,
        StepStatus, Timestamp,
    },
    providers::{
        Kinds,
        balancer::builtin,
        placement::{self, Joint},
        route, service,
    },
    store::{Compare, State, Stored, Txn, keys},
};

pub struct Pass<'a> {
    pub kinds: &'a Kinds,
    pub state: &'a State,
    pub journal: &'a Journal,
    pub processes: &'a mut Processes,
    pub links: &'a mut Links,
    pub keepers: &'a mut Keepers,
    pub probes: &'a Probes,
    pub now: Timestamp,
    pub here: &'a Here,
    /// The one in which the record at hand is being tended.
    pub place: Place,
    /// In bytes, of one record's moves in one round, where the store has a limit.
    pub room: Option<usize>,
    /// By each record's share of a place.
    pub tended: BTreeMap<Address, Tending>,
}

/// What a round makes of one record.
pub struct Tending {
    pub txn: Txn,
    /// The steps that end if `txn` is committed.
    pub finished: Vec<StepReport>,
    pub active: Vec<StepReport>,
    pub phase: Phase,
    pub message: Option<String>,
    pub at_count: bool,
}

/// Why a record cannot go on, and whether that will pass by itself.
pub type Obstacle = (Phase, String);

impl Tending {
    pub fn stand(&mut self, (phase, message): Obstacle) {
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

impl Pass<'_> {
    pub fn tend_all(&mut self, kind: &str, tend: fn(&mut Self, &Address, &mut Tending)) {
        let state = self.state;
        let recorded = state.records_of(kind).map(|record| record.address.clone());
        let entered = state.entries_of(kind).map(|entry| entry.address.root());
        for address in recorded.chain(entered).collect::<BTreeSet<_>>() {
            for place in placement::all(state, &address) {
                if !placement::is_ours(state, self.here, &place) {
                    continue;
                }
                let mut tending = Tending {
                    txn: Txn::default(),
                    finished: Vec::new(),
                    active: Vec::new(),
                    phase: Phase::Working,
                    message: None,
                    at_count: false,
                };
                self.place = place;
                tend(self, &address, &mut tending);
                if !tending.txn.is_empty() {
                    let revision = state.records.get(&address).map(|record| record.revision);
                    tending.txn.expect(keys::record(&address), revision);
                    tending.phase = Phase::Working;
                }
                self.tended.insert(self.place.share_of(&address), tending);
            }
        }
    }

    /// Whether further moves had better wait for the next round.
    pub fn is_full(&self, tending: &Tending) -> bool {
        self.room.is_some_and(|room| tending.txn.size() > room)
    }

    pub fn links_of<'b>(&'b self, service: &'b Address) -> ServiceLinks<'b> {
        ServiceLinks::of(self.links, self.state, self.here, service.name())
    }

    /// How a record that has had its turn in this round stands in this place.
    pub fn phase_of(&self, address: &Address) -> Option<Phase> {
        self.tended.get(&self.place.share_of(address)).map(|tending| tending.phase)
    }

    /// Whether its agents get no further with a record by themselves.
    pub fn is_stuck(&self, address: &Address) -> bool {
        let joint = Joint::of(self.state, address);
        let phase = joint.since(self.state.asked(address)).map(|report| report.phase);
        phase.is_some_and(|it| it.is_stuck() || (it == Phase::Settled && !joint.missed.is_empty()))
    }

    fn waiting_for(&self, other: &Address, what: &str) -> Obstacle {
        let will_pass = self.kinds.is_delegated(other) && !self.is_stuck(other);
        let phase = if will_pass { Phase::Working } else { Phase::Blocked };
        (phase, format!("waiting for {other} to {what}"))
    }

    /// The first of `needs` that has not been applied as it stands.
    pub fn unmet<'b>(&self, needs: impl IntoIterator<Item = &'b Address>) -> Option<Obstacle> {
        self.gravest(needs.into_iter().filter(|need| !resolve::is_ready(self.state, need)))
    }

    /// A step that is still due somewhere beneath the record. A rollout waits for those too, or it
    /// would go ahead of a task whose inputs have only just changed.
    pub fn due_beneath(&self, record: &Record) -> Option<Obstacle> {
        let onward = |from: &Address| {
            self.state.records.get(from).into_iter().flat_map(|it| it.dependencies.clone())
        };
        let all = graph::closure(record.dependencies.clone(), onward);
        self.gravest(all.iter().filter(|need| !resolve::is_current(self.kinds, self.state, need)))
    }

    /// What no agent can bring about comes first, and of that a run.
    fn gravest<'b>(&self, unmet: impl Iterator<Item = &'b Address>) -> Option<Obstacle> {
        let obstacle = |need| {
            let runs = self.kinds.runs_once(need);
            (self.waiting_for(need, if runs { "succeed" } else { "be applied" }), runs)
        };
        let unmet = unmet.filter(|need| !is_ready_on(self.state, need, &self.place));
        let gravest =
            unmet.map(obstacle).max_by_key(|((phase, _), runs)| (phase.is_stuck(), *runs));
        gravest.map(|(obstacle, _)| obstacle)
    }

    /// Dependents are deleted first.
    pub fn dependent(&self, address: &Address) -> Option<Obstacle> {
        let dependent =
            self.state.entries.values().find(|entry| entry.dependencies.contains(address))?;
        Some(self.waiting_for(&dependent.address.root(), "let go of it"))
    }

    /// A deleted route that cannot reach a balancer holds the instances only until `drain_timeout`.
    pub fn has_only_stuck_routes(&self, service: &Address) -> bool {
        let mut dependents =
            self.state.entries.values().filter(|it| it.dependencies.contains(service));
        dependents.all(|Stored { value: Entry { address, .. }, .. }| {
            let has_failed = || {
                self.phase_of(address)
                    .map_or_else(|| self.is_stuck(address), |it| it == Phase::Failed)
            };
            address.kind() == route::KIND
                && !self.state.records.contains_key(address)
                && has_failed()
        })
    }

    /// A record's inputs, once all that it depends on is there. That includes its secrets, so
    /// nothing is stopped for a version that could not start.
    pub fn inputs(&self, record: &Record) -> Result<Fields, Obstacle> {
        self.unmet(&record.dependencies).map_or(Ok(()), Err)?;
        let provider = self.kinds.provider(record.address.kind());
        let checked = resolve::inputs(provider, record, self.state).and_then(|inputs| {
            let vault = self.processes.keyring().vault_for(&inputs);
            if self.place.is_host() {
                vault.refuse_others(&inputs)?;
            }
            revealed_inputs(provider, &vault, &inputs, false).map(|_| inputs)
        });
        checked.map_err(|cause| (Phase::Failed, cause))
    }

    /// The entry that groups a record's parts, with edges to all that it needs or still uses.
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
        // So that some agent is there to remove it.
        if let Some(record) = self.state.records.get(address) {
            group.home = placement::wanted(self.state, record).first().and_then(Place::home);
        }
        group
    }

    /// Marks the entry as the record applied in full.
    pub fn fulfil(&self, entry: &mut Entry, record: &Record, inputs: Fields) {
        entry.inputs = inputs;
        entry.applied = Some(record.stamp());
        entry.dependencies = self.edges(entry, &record.dependencies);
    }

    /// Those of `needs` that the entry may have edges to. One that still has an old edge back to
    /// it is left out until that has gone, since nothing in a cycle could ever be deleted.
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

    /// Whether some record wants a port that this address's processes have. With no record of its
    /// own, it then stops without waiting for its dependents, which may be waiting for the other.
    pub fn is_in_the_way(&self, address: &Address) -> bool {
        let held = self.state.family(address).filter_map(|entry| self.processes.get(entry)?.listen);
        let spellings =
            |listen: SocketAddr| [builtin::reachable(listen), service::endpoint(listen.port())];
        let held: BTreeSet<_> = held.flat_map(spellings).map(|listen| listen.to_string()).collect();
        let records = self.kinds.delegated().flat_map(|kind| self.state.records_of(kind));
        let ours = records.filter(|record| record.places().iter().any(|it| self.here.serves(it)));
        ours.flat_map(|record| self.kinds.claims(record)).any(|claim| held.contains(&claim))
    }

    /// An automatic port that no record has as a fixed one, as a stopped service may.
    pub fn free_port(&mut self, ip: IpAddr) -> io::Result<u16> {
        let kinds = self.kinds.all().filter(|kind| kind.editor().is_none());
        let listens = kinds.flat_map(|kind| {
            self.state.records_of(kind.name()).flat_map(|it| kind.listens(&it.spec, None))
        });
        let fixed: BTreeSet<_> = listens.map(|(_, listen)| listen.port()).collect();
        loop {
            let port = self.processes.free_port(ip)?;
            if !fixed.contains(&port) {
                return Ok(port);
            }
        }
    }

    /// Stores an entry's bookkeeping, where it has changed.
    pub fn save(&self, tending: &mut Tending, entry: &Entry) {
        if self.state.entries.get(&entry.id()).is_none_or(|stored| stored.value != *entry) {
            Journal::amend(&mut tending.txn, self.state, entry);
        }
    }

    /// Removes the groups of a record that is gone, once it has neither real parts nor dependents.
    pub fn dissolve(&self, tending: &mut Tending, address: &Address) {
        let (state, txn) = (self.state, &mut tending.txn);
        let real: Vec<_> = state.parts(address).filter(|part| !part.group).collect();
        if real.is_empty() {
            txn.require(Compare::NoneNewer(keys::parts(address), state.revision));
            Journal::guard_dependents(txn, state, address);
            for group in state.family(address) {
                Journal::guard(txn, state, &group.address);
                Journal::remove(txn, state, &[group]);
            }
        } else if real.iter().all(|part| part.place() != self.place) {
            tending.phase = Phase::Settled;
        }
    }

    pub fn begin(&self, tending: &mut Tending, entry: Entry, status: StepStatus) {
        let entry = Entry { home: self.place.home(), ..entry };
        let entry = self.journal.begin(&mut tending.txn, self.state, entry, status, self.now);
        // Another agent may get ahead of this commit, so there the next round shows the step.
        if !self.here.shared {
            tending.show(&entry, StepState::Running, None);
        }
    }

    /// Takes over the steps that an earlier agent left in flight, and tells whether there were any.
    pub fn resume<'b>(
        &self,
        tending: &mut Tending,
        entries: impl Iterator<Item = &'b Stored<Entry>>,
    ) -> bool {
        let mut any = false;
        for entry in
            entries.filter(|entry| self.state.is_interrupted(entry) && entry.place() == self.place)
        {
            if self.is_full(tending) {
                break;
            }
            if let Some(status) = entry.status() {
                self.begin(tending, entry.value.clone(), status);
            }
            any = true;
        }
        any
    }

    /// Ends the entry's step with the entry as it is given; `state` and `note` are for the operator.
    pub fn finish(
        &self,
        tending: &mut Tending,
        entry: Entry,
        superseded: &[&Entry],
        state: StepState,
        note: Option<String>,
    ) {
        let (Some(step), Some(claim)) = (&entry.step, self.state.claims.get(&entry.address)) else {
            return;
        };
        let report = StepReport::running(entry.address.clone(), step.status.action(), step.since);
        tending.finished.push(report.ended(state, self.now, note));
        Journal::release(&mut tending.txn, &entry.address, claim.revision);
        Journal::guard_copies(&mut tending.txn, self.state, &entry.address);
        Journal::guard_dependents(&mut tending.txn, self.state, &entry.address);
        Journal::succeed(&mut tending.txn, self.state, entry, superseded);
    }
}
