//! Runs one supervisor for each entry that is a process. An entry is committed before its process
//! is started, and removed after the process has stopped.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use futures_util::future::join_all;

use super::{
    Mode, Supervisor, SupervisorContext, secret_cache::SecretCache, trials::HealthCheckTrials,
};
use crate::{
    agent::last_known::LastKnown,
    drivers::balancer::builtin,
    engine::graph,
    kinds::{
        balancer,
        service::{self, Instance},
    },
    logs::LogTrimmer,
    model::{
        Address, Ask, Entry, EntryId, Here, ProcessId, ProcessReport, ProcessState, Revision,
        StepStatus, fields,
    },
    os::{
        Folder,
        port::{self, Reservation},
    },
    runtime::{
        process::{Launch, launch_file},
        spec::Health,
    },
    store::{State, Stored},
};

pub struct Supervised {
    pub supervisor: Supervisor,
    pub listen: Option<SocketAddr>,
    /// The entry's inputs, if it is an instance of a service.
    pub instance: Option<Instance>,
    /// The balancers that had not drained it when the stop was requested.
    pub undrained: Option<String>,
    /// The revision of the entry from which the fields above were read.
    revision: Revision,
}

pub struct Processes {
    context: Arc<SupervisorContext>,
    logs: LogTrimmer,
    trials: HealthCheckTrials,
    kept: BTreeMap<EntryId, Supervised>,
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

impl Processes {
    pub fn new(folder: &Folder) -> Self {
        Self {
            context: Arc::new(SupervisorContext::new(folder.clone())),
            logs: LogTrimmer::start(folder),
            trials: HealthCheckTrials::default(),
            kept: BTreeMap::new(),
            reserved: BTreeMap::new(),
            retried: Revision::default(),
        }
    }

    pub fn folder(&self) -> &Folder {
        &self.context.folder
    }

    pub fn context(&self) -> Arc<SupervisorContext> {
        self.context.clone()
    }

    pub fn secrets(&self) -> &SecretCache {
        &self.context.secrets
    }

    /// Tries a changed health check on one instance. Returns `None` until there is a result.
    pub fn try_health_check(
        &mut self,
        service: &Address,
        health: &Health,
        on: (Launch, ProcessId),
    ) -> Option<Result<(), String>> {
        self.trials.result(&self.context, service, health, on)
    }

    pub fn forget_trial(&mut self, service: &Address) {
        self.trials.forget(service);
    }

    /// Waits until a supervisor's report changes.
    pub async fn changed(&self) {
        self.context.wake.notified().await;
    }

    pub fn get(&self, entry: &Entry) -> Option<&Supervised> {
        self.kept.get(&entry.id())
    }

    pub fn report(&self, entry: &Entry) -> Option<ProcessReport> {
        self.get(entry).map(|kept| kept.supervisor.report())
    }

    /// Returns whether the entry's process has stopped. Also true for a group entry, which has no
    /// process.
    pub fn has_stopped(&self, entry: &Entry) -> bool {
        entry.group
            || self.report(entry).is_some_and(|report| report.state == ProcessState::Stopped)
    }

    pub fn reports(&self) -> impl Iterator<Item = (&EntryId, ProcessReport)> {
        self.kept.iter().map(|(id, kept)| (id, kept.supervisor.report()))
    }

    pub fn stop(&mut self, entry: &Entry, undrained: Option<String>) {
        if let Some(kept) = self.kept.get_mut(&entry.id()) {
            kept.undrained = kept.undrained.take().or(undrained);
            kept.supervisor.order(Mode::Stop);
        }
    }

    /// Returns the address of a process that is being deleted and still uses this port.
    pub fn vacating(&self, state: &State, port: u16) -> Option<&Address> {
        let is_going = |id: &EntryId| {
            !state.records.contains_key(&id.address.root())
                || state
                    .entries
                    .get(id)
                    .is_some_and(|entry| entry.status() == Some(StepStatus::Deleting))
        };
        let has_it = |kept: &Supervised| {
            kept.listen.is_some_and(|listen| listen.port() == port)
                && kept.supervisor.report().state != ProcessState::Stopped
        };
        self.kept.iter().find(|(id, kept)| has_it(kept) && is_going(id)).map(|(id, _)| &id.address)
    }

    /// Allocates a free port, which stays reserved as long as an entry uses it.
    pub fn free_port(&mut self, ip: IpAddr) -> io::Result<u16> {
        let reservation = port::reserve_free(ip)?;
        let port = reservation.port;
        self.reserved.insert(port, reservation);
        Ok(port)
    }

    /// Starts, updates and drops supervisors to match the snapshot.
    pub fn follow(&mut self, state: &State, here: &Here) {
        self.secrets().follow(state);
        self.kept.retain(|id, _| state.entries.get(id).is_some_and(|it| here.serves(&it.place())));
        let entries = state.entries_of(service::KIND).chain(state.entries_of(balancer::KIND));
        for entry in entries.filter(|entry| !entry.group && here.serves(&entry.place())) {
            let is_updating = |copy: &Entry| copy.status() == Some(StepStatus::Updating);
            // An update stops the old process before it starts the new one.
            let mode = match entry.status() {
                Some(StepStatus::Updating)
                    if !state
                        .copies(&entry.address)
                        .all(|old| is_updating(old) || self.has_stopped(old)) =>
                {
                    continue;
                }
                Some(StepStatus::Deleting) => Mode::NoRestart,
                None if state.copies(&entry.address).any(|new| is_updating(new)) => Mode::Stop,
                _ => Mode::Run,
            };
            if self.get(entry).is_none_or(|kept| kept.revision != entry.revision) {
                self.keep(state, entry, mode);
            }
            if let Some(kept) = self.get(entry) {
                kept.supervisor.order(mode);
            }
        }

        let ports: BTreeSet<u16> =
            self.kept.values().filter_map(|kept| kept.listen).map(|listen| listen.port()).collect();
        self.reserved.retain(|port, _| ports.contains(port));

        let asked = state
            .requests
            .iter()
            .filter(|(_, ask)| ask.value >= Ask::Retry && ask.revision > self.retried);
        for ((address, _), _) in asked {
            state
                .family(address)
                .filter_map(|entry| self.get(entry))
                .for_each(|kept| kept.supervisor.retry());
        }
        self.retried = state.revision;
    }

    /// Supervises the processes in the launch files, while the store is unreachable.
    pub fn follow_launch_files(&mut self, known: &LastKnown) {
        for (id, file) in launch_file::by_entry(&self.context.folder) {
            let (listen, revision) = (file.launch.listen, Revision::default());
            let needs = known.needs.get(&id.address.root()).cloned().unwrap_or_default();
            self.logs.limit(&self.context.folder.log(&id.address), file.launch.log_limit);
            self.kept.entry(id.clone()).or_insert_with(|| Supervised {
                supervisor: Supervisor::start(
                    self.context.clone(),
                    id,
                    file.launch,
                    Mode::Run,
                    None,
                    needs,
                ),
                listen,
                instance: None,
                undrained: None,
                revision,
            });
        }
    }

    fn keep(&mut self, state: &State, entry: &Stored<Entry>, mode: Mode) {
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
        self.logs.limit(&self.folder().log(&id.address), launch.log_limit);
        self.reserved.extend(
            listen
                .and_then(|listen| port::reserve(listen.port()).ok())
                .map(|held| (held.port, held)),
        );
        let supervisor = if let Some(Supervised { supervisor, .. }) = self.kept.remove(&id) {
            supervisor.relaunch_as(launch);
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
        self.kept
            .insert(id, Supervised { supervisor, listen, instance, undrained: None, revision });
    }

    /// Stops supervising all processes and leaves them running.
    pub async fn detach(self) {
        join_all(self.kept.into_values().map(|kept| kept.supervisor.detach())).await;
        self.logs.finish().await;
    }
}
