//! Runs one supervisor for each entry that is a process. An entry is committed before its process
//! is started, and removed after the process has stopped.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;

use super::{Mode, Supervisor, SupervisorContext, neighbours, secret_cache::SecretCache};
use crate::{
    agent::system::Reservation,
    drivers::balancer::builtin::{self, Lineage},
    engine::graph,
    kinds::{
        balancer,
        service::{self, Instance, Version},
    },
    model::{
        Address, Ask, Entry, EntryId, Here, ProcessReport, ProcessState, Revision, StepStatus,
        fields,
    },
    os::Folder,
    runtime::{container_spec::Container, process::Launch},
    store::{State, Stored},
};

pub struct Supervised {
    pub supervisor: Supervisor,
    pub listen: Option<SocketAddr>,
    /// That address's port, and any other that the process listens on.
    pub ports: Vec<u16>,
    /// The entry's inputs, if it is an instance of a service.
    pub instance: Option<Instance>,
    /// The balancers that had not drained it when the stop was requested.
    pub undrained: Option<String>,
    /// The revision of the entry from which the fields above were read.
    revision: Revision,
}

pub struct Processes {
    pub context: Arc<SupervisorContext>,
    supervised: BTreeMap<EntryId, Supervised>,
    reserved: BTreeMap<u16, Reservation>,
    /// The latest retry request that has been passed to the supervisors.
    retried: Revision,
}

/// Returns the services and balancers that `root` transitively depended on when it was applied.
pub fn needs(state: &State, root: &Address) -> BTreeSet<Address> {
    let onward = |from: &Address| -> Vec<_> {
        state.copies(from).flat_map(|it| it.dependencies.clone()).collect()
    };
    let mut all = graph::closure([root.clone()].into(), onward);
    all.retain(|need| need != root && [service::KIND, balancer::KIND].contains(&need.kind()));
    all
}

fn is_deleting(state: &State, id: &EntryId) -> bool {
    !state.records.contains_key(&id.address.root())
        || state.entries.get(id).is_some_and(|it| it.status() == Some(StepStatus::Deleting))
}

impl Processes {
    pub fn new(context: SupervisorContext) -> Self {
        Self {
            context: Arc::new(context),
            supervised: BTreeMap::new(),
            reserved: BTreeMap::new(),
            retried: Revision::default(),
        }
    }

    pub fn folder(&self) -> &Folder {
        &self.context.folder
    }

    pub fn secrets(&self) -> &SecretCache {
        &self.context.secrets
    }

    pub fn get(&self, entry: &Entry) -> Option<&Supervised> {
        self.supervised.get(&entry.id())
    }

    pub fn report(&self, entry: &Entry) -> Option<ProcessReport> {
        self.get(entry).map(|supervised| supervised.supervisor.report())
    }

    /// Returns whether the entry's process has stopped. Also true for a group entry, which has no
    /// process.
    pub fn has_stopped(&self, entry: &Entry) -> bool {
        entry.group
            || self.report(entry).is_some_and(|report| report.state == ProcessState::Stopped)
    }

    pub fn reports(&self) -> impl Iterator<Item = (&EntryId, ProcessReport)> {
        self.supervised.iter().map(|(id, supervised)| (id, supervised.supervisor.report()))
    }

    pub fn stop(&mut self, entry: &Entry, undrained: Option<String>) {
        if let Some(supervised) = self.supervised.get_mut(&entry.id()) {
            supervised.undrained = supervised.undrained.take().or(undrained);
            supervised.supervisor.set_mode(Mode::Stop);
        }
    }

    /// Stops a process that may take up to `limit` to exit.
    pub fn stop_within(&mut self, entry: &Entry, limit: Duration) {
        self.get(entry).iter().for_each(|it| it.supervisor.set_stop_timeout(limit));
        self.stop(entry, None);
    }

    /// Returns the address of a process that is being deleted and still uses this port.
    pub fn stopping_port_holder(&self, state: &State, port: u16) -> Option<&Address> {
        let holds =
            |(id, it): &(&EntryId, &Supervised)| it.ports.contains(&port) && is_deleting(state, id);
        self.not_stopped().find(holds).map(|(id, _)| &id.address)
    }

    /// Returns a container that has a volume or a published port that `instance` needs, and is going
    /// to give it up: the instance itself in another place, or another service that is being deleted
    /// or no longer wants it.
    pub fn rival(&self, state: &State, instance: &Address, version: &Version) -> Option<&Address> {
        let wanted = version.image().map(|_| &version.fixed.container)?;
        let is_rival = |(id, it): &(&EntryId, &Supervised)| {
            if !it.instance.as_ref().is_some_and(|it| it.version.fixed.container.excludes(wanted)) {
                return false;
            }
            if id.address.root() == instance.root() {
                return id.address == *instance && version.stops_first();
            }
            let theirs = state
                .records
                .get(&id.address.root())
                .and_then(|it| fields::parse::<Container>(&it.spec).ok());
            is_deleting(state, id)
                || theirs.is_some_and(|it| !it.has_references() && !it.excludes(wanted))
        };
        self.not_stopped().find(is_rival).map(|(id, _)| &id.address)
    }

    fn not_stopped(&self) -> impl Iterator<Item = (&EntryId, &Supervised)> {
        self.supervised
            .iter()
            .filter(|(_, it)| it.supervisor.report().state != ProcessState::Stopped)
    }

    /// Allocates a free port, which stays reserved as long as an entry uses it.
    pub fn free_port(&mut self, ip: IpAddr) -> io::Result<u16> {
        let (port, reservation) = self.context.system.reserve_free_port(ip)?;
        self.reserved.insert(port, reservation);
        Ok(port)
    }

    /// Starts, updates and drops supervisors to match the snapshot.
    pub fn follow(&mut self, state: &State, here: &Here) {
        self.secrets().follow(state, &self.context.wake);
        self.supervised
            .retain(|id, _| state.entries.get(id).is_some_and(|it| here.serves(&it.place())));
        let entries = state.entries_of(service::KIND).chain(state.entries_of(balancer::KIND));
        for entry in entries.filter(|entry| !entry.group && here.serves(&entry.place())) {
            let is_updating = |copy: &Entry| copy.status() == Some(StepStatus::Updating);
            // An update stops the old process before it starts the new one, unless that takes over.
            let takes_over = |new: &Entry| is_updating(new) && Lineage::of(new).takes_over;
            let mode = match entry.status() {
                Some(StepStatus::Updating)
                    if !takes_over(entry)
                        && !state
                            .copies(&entry.address)
                            .all(|old| is_updating(old) || self.has_stopped(old)) =>
                {
                    continue;
                }
                None if state.copies(&entry.address).any(|new| takes_over(new)) => Mode::NoRestart,
                Some(StepStatus::Deleting) => Mode::NoRestart,
                None if state.copies(&entry.address).any(|new| is_updating(new)) => Mode::Stop,
                _ => Mode::Run,
            };
            // A mode never changes back, so a balancer whose replacement failed is adopted anew.
            let was_leaving =
                self.get(entry).is_some_and(|it| it.supervisor.mode() == Mode::NoRestart);
            if mode == Mode::Run && was_leaving {
                self.supervised.remove(&entry.id());
            }
            if self.get(entry).is_none_or(|supervised| supervised.revision != entry.revision) {
                self.supervise_entry(state, entry, mode);
            }
            if let Some(supervised) = self.get(entry) {
                supervised.supervisor.set_mode(mode);
            }
        }

        let neighbours = neighbours::of(
            state,
            here,
            self.supervised.iter().map(|(id, it)| (id, &it.supervisor)),
            self.folder(),
        );
        self.context.runtimes.0.iter().for_each(|it| it.set_neighbours(neighbours.clone()));

        let ports: BTreeSet<_> = self.supervised.values().flat_map(|it| &it.ports).collect();
        self.reserved.retain(|port, _| ports.contains(port));

        let asked = state
            .requests
            .iter()
            .filter(|(_, ask)| ask.value >= Ask::Retry && ask.revision > self.retried);
        for ((address, _), _) in asked {
            state
                .family(address)
                .filter_map(|entry| self.get(entry))
                .for_each(|supervised| supervised.supervisor.retry());
        }
        self.retried = state.revision;
    }

    /// Supervises the instances that the runtimes know of, while the store is unreachable. `needs`
    /// has the services that each service waits for.
    pub fn supervise_without_store(&mut self, needs: &BTreeMap<Address, BTreeSet<Address>>) {
        for (id, launch) in self.context.runtimes.list() {
            let (listen, revision) = (launch.listen, Revision::default());
            let ports = launch.listens().map(|listen| listen.port()).collect();
            let needs = needs.get(&id.address.root()).cloned().unwrap_or_default();
            self.supervised.entry(id.clone()).or_insert_with(|| Supervised {
                supervisor: Supervisor::start(
                    self.context.clone(),
                    id,
                    launch,
                    Mode::Run,
                    None,
                    needs,
                ),
                listen,
                ports,
                instance: None,
                undrained: None,
                revision,
            });
        }
    }

    fn supervise_entry(&mut self, state: &State, entry: &Stored<Entry>, mode: Mode) {
        let instance = entry
            .address
            .index()
            .and_then(|index| Some((index, fields::parse::<Instance>(&entry.inputs).ok()?)));
        let launch: Option<Launch> = match &instance {
            Some((index, instance)) => Some(instance.launch(*index)),
            None => builtin::launch(self.folder(), entry),
        };
        let Some(launch) = launch else { return };
        let (id, listen, revision) = (entry.id(), launch.listen, entry.revision);
        let reserve = |port| Some((port, self.context.system.reserve_port(port).ok()?));
        let ports: Vec<_> = launch.listens().map(|listen| listen.port()).collect();
        self.reserved.extend(ports.iter().copied().filter_map(reserve));
        let supervisor = if let Some(Supervised { supervisor, .. }) = self.supervised.remove(&id) {
            supervisor.update_launch(launch);
            supervisor
        } else {
            let last = state.processes.get(&id).map(|report| &report.value);
            Supervisor::start(
                self.context.clone(),
                id.clone(),
                launch,
                mode,
                last,
                needs(state, &id.address.root()),
            )
        };
        let instance = instance.map(|(_, instance)| instance);
        self.supervised.insert(
            id,
            Supervised { supervisor, listen, ports, instance, undrained: None, revision },
        );
    }

    /// Stops supervising all processes and leaves them running.
    pub async fn detach(self) {
        join_all(self.supervised.into_values().map(|supervised| supervised.supervisor.detach()))
            .await;
        join_all(self.context.runtimes.0.iter().map(|runtime| runtime.close())).await;
    }
}
