//! Keeps one process running and checks its health. It needs neither store nor lease.

mod exit;
mod health;
mod neighbours;
pub mod processes;
mod reload;
mod restart_queue;
pub mod secret_cache;
mod start_order;
pub mod supervise;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::JoinHandle,
};

pub use self::exit::KILLED;
use self::{restart_queue::RestartQueue, secret_cache::SecretCache, supervise::supervise};
use super::system::System;
use crate::{
    model::{Address, EntryId, ProcessId, ProcessReport, ProcessState},
    monitor::{Event, EventKind},
    os::Folder,
    runtime::{Runtimes, process::Launch},
};

/// A crash after running this long does not count as a failed start.
const STABLE_AFTER: Duration = Duration::from_secs(10);
const UNSEEN_EXIT: &str = "exited while no agent was running";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Run,
    /// The process is being deleted: leave it running, but do not restart it.
    NoRestart,
    Stop,
    /// The agent is exiting: leave the process running.
    Detach,
}

#[derive(Clone)]
pub struct Directive {
    launch: Launch,
    mode: Mode,
}

pub struct Supervisor {
    directive: watch::Sender<Directive>,
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

/// State shared by all of an agent's supervisors.
pub struct SupervisorContext {
    pub folder: Folder,
    pub system: Arc<dyn System>,
    pub runtimes: Runtimes,
    pub secrets: SecretCache,
    /// Starts the agent's next round. Notified when a report changes or a worker needs attention.
    pub wake: Arc<Notify>,
    restarts: Mutex<RestartQueue>,
    all: Mutex<BTreeMap<EntryId, Weak<Shared>>>,
}

impl SupervisorContext {
    pub fn new(folder: &Folder, system: Arc<dyn System>, runtimes: Runtimes) -> Self {
        let (wake, restarts, all) = Default::default();
        let secrets = SecretCache::new(folder.clone());
        Self { folder: folder.clone(), system, runtimes, secrets, wake, restarts, all }
    }

    pub fn state_of(&self, id: &EntryId) -> Option<ProcessState> {
        let shared = self.all.lock().get(id).and_then(Weak::upgrade)?;
        Some(shared.report.lock().state)
    }

    fn supervised(&self, root: &Address) -> Vec<Arc<Shared>> {
        let all = self.all.lock();
        let own = all.range(EntryId { address: root.clone(), generation: 0 }..);
        own.take_while(|(id, _)| id.address.is_within(root))
            .filter_map(|(_, it)| it.upgrade())
            .collect()
    }
}

pub struct Shared {
    context: Arc<SupervisorContext>,
    id: EntryId,
    report: Mutex<ProcessReport>,
    skip_backoff: Notify,
    /// Whether the process is waiting for the services that it depends on.
    is_waiting: AtomicBool,
    /// How long dependents wait for this process to become healthy.
    start_timeout: Duration,
    /// Set when an operator requests a retry, since the `env_file` may have been fixed.
    rereads_env: AtomicBool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut all = self.context.all.lock();
        if all.get(&self.id).is_some_and(|it| it.strong_count() == 0) {
            all.remove(&self.id);
        }
    }
}

impl Deref for Shared {
    type Target = SupervisorContext;

    fn deref(&self) -> &SupervisorContext {
        &self.context
    }
}

impl Supervisor {
    /// Starts supervising. `last` is an earlier agent's report on this process. If the process has
    /// exited since, it restarts only after the services that it `needs`.
    pub fn start(
        context: Arc<SupervisorContext>,
        id: EntryId,
        launch: Launch,
        mode: Mode,
        last: Option<&ProcessReport>,
        needs: BTreeSet<Address>,
    ) -> Self {
        let runtime = context.runtimes.of(&launch);
        let fresh = ProcessReport::starting(launch.port(), context.system.now());
        // A copy of a folder has the reports on the original's processes, but no launch file for them.
        let is_running = |it: &ProcessId| runtime.is_running(it) && runtime.read(&id).is_some();
        let report = match last {
            // Time without health checks does not count towards a starting process's timeout.
            Some(last) if last.process.as_ref().is_some_and(is_running) => ProcessReport {
                since: if last.state == ProcessState::Starting { fresh.since } else { last.since },
                ..last.clone()
            },
            Some(last) if last.process.is_some() => ProcessReport {
                restarts: last.restarts + 1,
                last_exit: Some(UNSEEN_EXIT.to_owned()),
                ..fresh
            },
            Some(last) => ProcessReport {
                restarts: last.restarts,
                last_exit: last.last_exit.clone(),
                ..fresh
            },
            None => fresh,
        };
        runtime.configure(&id, &launch);
        let has_ended = runtime.read(&id).map_or(last.is_some(), |it| !runtime.is_running(&it));
        let needs = Some(needs).filter(|it| has_ended && mode == Mode::Run && !it.is_empty());
        let has_crashed =
            mode == Mode::Run && last.is_some_and(|last| report.restarts > last.restarts);
        let shared = Arc::new(Shared {
            context,
            id,
            report: report.into(),
            skip_backoff: Notify::new(),
            is_waiting: needs.is_some().into(),
            start_timeout: launch
                .probe
                .as_ref()
                .map_or(STABLE_AFTER, |probe| probe.grace.max(STABLE_AFTER)),
            rereads_env: false.into(),
        });
        shared.all.lock().insert(shared.id.clone(), Arc::downgrade(&shared));
        if has_crashed {
            shared.record(EventKind::Crash, UNSEEN_EXIT.to_owned());
        }
        let (directive, receiver) = watch::channel(Directive { launch, mode });
        Self { directive, task: tokio::spawn(supervise(shared.clone(), receiver, needs)), shared }
    }

    pub fn report(&self) -> ProcessReport {
        self.shared.report.lock().clone()
    }

    pub fn mode(&self) -> Mode {
        self.directive.borrow().mode
    }

    /// Sets the mode. A mode never changes back to an earlier one.
    pub fn set_mode(&self, mode: Mode) {
        self.directive.send_if_modified(|directive| {
            let is_new = mode > directive.mode;
            directive.mode = directive.mode.max(mode);
            is_new
        });
    }

    /// Sets how long a stop that has not begun yet waits before it kills.
    pub fn set_stop_timeout(&self, timeout: Duration) {
        self.directive.send_if_modified(|directive| {
            directive.launch.stop_timeout = timeout;
            false
        });
    }

    /// Updates the launch settings. New health checks and stop settings take effect without a
    /// restart, as does a new port for a process whose port was taken.
    pub fn update_launch(&self, launch: Launch) {
        let check = |launch: &Launch| launch.probe.as_ref().map(|probe| probe.check.clone());
        let (port, is_new) =
            (launch.port(), check(&launch) != check(&self.directive.borrow().launch));
        self.shared.runtimes.of(&launch).configure(&self.shared.id, &launch);
        self.directive.send_modify(|directive| directive.launch = launch);
        // The old check's result no longer applies.
        self.shared.update(|report| {
            if is_new && report.state == ProcessState::Unhealthy {
                (report.state, report.since) = (ProcessState::Starting, self.shared.system.now());
            }
        });
        if self.report().port != port {
            self.shared.update(|report| report.port = port);
            self.retry();
        }
    }

    /// Resets the crash count of a starting or crashed process, and skips its backoff. Also lets a
    /// reload go on that has failed on this process, if it has been healthy since its restart.
    pub fn retry(&self) {
        let mut report = self.shared.report.lock();
        if report.state == ProcessState::Healthy && report.crashes <= 1 {
            report.reload.iter_mut().for_each(|reload| reload.error = None);
        }
        if matches!(report.state, ProcessState::Starting | ProcessState::Crashed) {
            (report.crashes, report.since) = (0, self.shared.system.now());
            self.shared.rereads_env.store(true, Relaxed);
            self.shared.skip_backoff.notify_waiters();
        }
    }

    pub async fn detach(self) {
        self.set_mode(Mode::Detach);
        let _ = self.task.await;
    }
}

impl Shared {
    fn record(&self, kind: EventKind, message: String) {
        self.system.record(Event::new(self.system.now(), &self.id.address, kind, message));
    }

    fn update(&self, change: impl FnOnce(&mut ProcessReport)) {
        let mut report = self.report.lock();
        let before = report.clone();
        change(&mut report);
        if (before.state == ProcessState::Healthy) != (report.state == ProcessState::Healthy) {
            report.since = self.system.now();
        }
        match report.state {
            same if same == before.state => {}
            ProcessState::Healthy => self.record(EventKind::Healthy, "became healthy".to_owned()),
            ProcessState::Unhealthy => {
                self.record(EventKind::Unhealthy, report.reason.clone().unwrap_or_default());
            }
            _ => {}
        }
        if *report != before {
            self.wake.notify_one();
        }
    }
}
