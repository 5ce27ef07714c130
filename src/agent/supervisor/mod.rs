//! Keeps one process running and checks its health. It needs neither store nor lease.

mod exit;
mod full_disk;
mod health;
mod launching;
mod output;
pub mod processes;
mod restart_queue;
pub mod secret_cache;
mod start_order;
pub mod trials;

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
    sync::{Notify, Semaphore, watch},
    task::JoinHandle,
    time::{Instant, sleep},
};

pub use self::exit::KILLED;
use self::{exit::End, restart_queue::RestartQueue, secret_cache::SecretCache};
use crate::{
    logs::LogWriter,
    model::{Address, EntryId, ProcessReport, ProcessState},
    os::{
        self, Folder, clock,
        process::{Process, Reach, Stop, Stopped},
    },
    runtime::process::{
        Launch,
        launch_file::{self, LaunchFile},
    },
};

/// A crash after running this long does not count as a failed start.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// The number of concurrent starts per core. Each needs a thread.
const STARTS_PER_CORE: usize = 4;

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
struct Orders {
    launch: Launch,
    mode: Mode,
}

pub struct Supervisor {
    orders: watch::Sender<Orders>,
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

/// State shared by all of an agent's supervisors.
pub struct SupervisorContext {
    pub folder: Folder,
    pub secrets: SecretCache,
    /// Notified whenever a report changes.
    pub wake: Notify,
    restarts: Mutex<RestartQueue>,
    starting: Semaphore,
    log_writer: LogWriter,
    all: Mutex<BTreeMap<EntryId, Weak<Shared>>>,
}

impl SupervisorContext {
    pub fn new(folder: Folder) -> Self {
        let secrets = SecretCache::new(folder.clone());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let starting = Semaphore::new(cores * STARTS_PER_CORE);
        let (log_writer, all) = (LogWriter::new(&folder, Vec::new()), Mutex::default());
        Self {
            folder,
            secrets,
            wake: Notify::new(),
            restarts: Mutex::default(),
            starting,
            log_writer,
            all,
        }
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

struct Shared {
    context: Arc<SupervisorContext>,
    id: EntryId,
    report: Mutex<ProcessReport>,
    hurry: Notify,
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
        let fresh = ProcessReport::starting(launch.port(), clock::now());
        let report = match last {
            // Time without health checks does not count towards a starting process's timeout.
            Some(last) if last.process.as_ref().is_some_and(os::process::is_alive) => {
                ProcessReport {
                    since: if last.state == ProcessState::Starting {
                        fresh.since
                    } else {
                        last.since
                    },
                    ..last.clone()
                }
            }
            Some(last) if last.process.is_some() => ProcessReport {
                restarts: last.restarts + 1,
                last_exit: Some("exited while no agent was running".to_owned()),
                ..fresh
            },
            Some(last) => ProcessReport {
                restarts: last.restarts,
                last_exit: last.last_exit.clone(),
                ..fresh
            },
            None => fresh,
        };
        // Read the `env_file` now, while it is still as applied, even if the process is only
        // adopted.
        let file = launch_file::read(&context.folder, &id);
        let env = launch.env_file.as_ref().and_then(|file| file.content(&context.folder).ok());
        if let Some((file, env)) = file.clone().filter(|it| it.env_digest.is_none()).zip(env) {
            let _ = launch_file::write(
                &context.folder,
                &id,
                &LaunchFile { env_digest: Some(env.digest), ..file },
            );
        }
        let has_ended = file.map_or(last.is_some(), |it| !os::process::is_alive(&it.process));
        let needs = Some(needs).filter(|it| has_ended && mode == Mode::Run && !it.is_empty());
        let shared = Arc::new(Shared {
            context,
            id,
            report: report.into(),
            hurry: Notify::new(),
            is_waiting: needs.is_some().into(),
            start_timeout: launch
                .probe
                .as_ref()
                .map_or(STABLE_AFTER, |probe| probe.grace.max(STABLE_AFTER)),
            rereads_env: false.into(),
        });
        shared.all.lock().insert(shared.id.clone(), Arc::downgrade(&shared));
        let (orders, receiver) = watch::channel(Orders { launch, mode });
        Self { orders, task: tokio::spawn(supervise(shared.clone(), receiver, needs)), shared }
    }

    pub fn report(&self) -> ProcessReport {
        self.shared.report.lock().clone()
    }

    /// Sets the mode. A mode never changes back to an earlier one.
    pub fn order(&self, mode: Mode) {
        self.orders.send_if_modified(|orders| {
            let is_new = mode > orders.mode;
            orders.mode = orders.mode.max(mode);
            is_new
        });
    }

    /// Updates the launch settings. New health checks and stop settings take effect without a
    /// restart, as does a new port for a process whose port was taken.
    pub fn relaunch_as(&self, launch: Launch) {
        let check = |launch: &Launch| launch.probe.as_ref().map(|probe| probe.check.clone());
        let (port, is_new) = (launch.port(), check(&launch) != check(&self.orders.borrow().launch));
        self.orders.send_modify(|orders| orders.launch = launch);
        // The old check's result no longer applies.
        self.shared.update(|report| {
            if is_new && report.state == ProcessState::Unhealthy {
                (report.state, report.since) = (ProcessState::Starting, clock::now());
            }
        });
        if self.report().port != port {
            self.shared.update(|report| report.port = port);
            self.retry();
        }
    }

    /// Resets the crash count of a starting or crashed process, and skips its backoff.
    pub fn retry(&self) {
        let mut report = self.shared.report.lock();
        if matches!(report.state, ProcessState::Starting | ProcessState::Crashed) {
            (report.crashes, report.since) = (0, clock::now());
            self.shared.rereads_env.store(true, Relaxed);
            self.shared.hurry.notify_waiters();
        }
    }

    pub async fn detach(self) {
        self.order(Mode::Detach);
        let _ = self.task.await;
    }
}

impl Shared {
    fn update(&self, change: impl FnOnce(&mut ProcessReport)) {
        let mut report = self.report.lock();
        let before = report.clone();
        change(&mut report);
        if (before.state == ProcessState::Healthy) != (report.state == ProcessState::Healthy) {
            report.since = clock::now();
        }
        if *report != before {
            self.wake.notify_one();
        }
    }
}

async fn until(orders: &watch::Receiver<Orders>, mode: Mode) -> Mode {
    orders
        .clone()
        .wait_for(|orders| orders.mode >= mode)
        .await
        .map_or(Mode::Detach, |orders| orders.mode)
}

async fn supervise(
    shared: Arc<Shared>,
    orders: watch::Receiver<Orders>,
    needs: Option<BTreeSet<Address>>,
) {
    if let Some(needs) = needs {
        tokio::select! {
            () = start_order::wait_for(&shared, &needs) => {}
            _ = until(&orders, Mode::NoRestart) => shared.is_waiting.store(false, Relaxed),
        }
    }
    let mut ended = None;
    loop {
        let Orders { launch, mode } = orders.borrow().clone();
        let (began, port, logged) = (Instant::now(), launch.port(), full_disk::log_end(&shared));
        let mut end = match launching::obtain(&shared, launch, mode, ended.as_ref()).await {
            Ok(None) => break,
            Ok(Some(process)) => {
                ended = Some(process.id.clone());
                tokio::select! {
                    end = monitor(&shared, process, port, &orders) => end,
                    never = output::keep_written(&shared) => match never {},
                    _ = until(&orders, Mode::Detach) => return,
                }
            }
            Err(end) => end,
        };
        if orders.borrow().mode != Mode::Run {
            break;
        }
        if let End::Exited(how) = &mut end {
            let program = orders.borrow().launch.program.clone();
            let cause = full_disk::cause(&shared, &program, logged).await;
            how.extend(cause.map(|cause| format!("; {cause}")));
        }
        let pause = shared.note(&end, began.elapsed());
        if !pause.is_zero() {
            tokio::select! {
                () = sleep(pause) => {}
                () = shared.hurry.notified() => {}
                _ = until(&orders, Mode::NoRestart) => break,
            }
        }
        shared.update(|report| (report.restarts, report.next_try) = (report.restarts + 1, None));
    }
    shared.restarts.lock().mark_recovered(&shared.id);
    if orders.borrow().mode != Mode::Detach {
        let _ = launch_file::remove(&shared.folder, &shared.id);
        shared.update(|report| {
            (report.state, report.process, report.next_try) = (ProcessState::Stopped, None, None);
        });
    }
}

/// Monitors a process until it and everything that it started have exited.
async fn monitor(
    shared: &Shared,
    process: Process,
    port: Option<u16>,
    orders: &watch::Receiver<Orders>,
) -> End {
    shared.update(|report| {
        report.port_taken = None;
        if report.process.as_ref() != Some(&process.id) {
            (report.state, report.process) = (ProcessState::Starting, Some(process.id.clone()));
        }
    });
    let stop = async {
        if until(orders, Mode::Stop).await == Mode::Detach {
            std::future::pending::<()>().await;
        }
    };
    // Its old port may have become free just as it was assigned a new one.
    let moved = async {
        if orders.clone().wait_for(|orders| orders.launch.port() != port).await.is_err() {
            std::future::pending::<()>().await;
        }
    };
    let (state, failure_reason) = tokio::select! {
        biased;
        () = process.ended() => (ProcessState::Crashed, None),
        () = stop => (ProcessState::Stopping, None),
        () = moved => (ProcessState::Starting, None),
        cause = health::until_restart_is_due(shared, &process.id, orders.clone()) => (ProcessState::Unhealthy, Some(cause)),
    };
    shared.restarts.lock().withdraw(&shared.id);
    shared.update(|report| report.state = state);
    if state == ProcessState::Crashed {
        return End::Exited(process.stop(Reach::Tree, Stop::KILL).await.exit);
    }
    let launch = orders.borrow().launch.clone();
    let Stopped { exit, timed_out } = launch.stop(process).await;
    if timed_out {
        shared.update(|report| report.reason = Some(KILLED.to_owned()));
    }
    failure_reason.map_or(End::Exited(exit), |cause| End::Unhealthy(format!("unhealthy: {cause}")))
}
