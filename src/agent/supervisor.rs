//! Keeps one process running and checks its health. It needs neither store nor lease.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::keyring::Keyring;
use crate::{
    model::{EntryId, ProcessId, ProcessReport, ProcessState, fields, text::root_cause},
    os::{
        self, Folder, clock, launch,
        process::{Process, Signal},
    },
    providers::process::{
        Launch, check_health,
        roster::{self, Enrolled},
    },
};

/// A process that has run for this long did not crash on account of its start.
const STABLE_AFTER: Duration = Duration::from_secs(10);
const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// With no check to ask, a process that has been crashing has to last this long to be healthy again.
const PROBATION: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Run,
    /// It is on its way out: leave it running, and do not start it again.
    Linger,
    Stop,
    /// The agent is leaving: let the process be.
    Dismiss,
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

struct Shared {
    folder: Folder,
    id: EntryId,
    report: parking_lot::Mutex<ProcessReport>,
    keyring: Arc<Keyring>,
    hurry: Notify,
    wake: Arc<Notify>,
}

impl Supervisor {
    /// `last` is what an earlier agent reported of this process.
    pub fn start(
        folder: &Folder,
        id: EntryId,
        launch: Launch,
        mode: Mode,
        last: Option<&ProcessReport>,
        keyring: Arc<Keyring>,
        wake: Arc<Notify>,
    ) -> Self {
        let report = match last {
            Some(last) if last.process.as_ref().is_some_and(os::process::is_alive) => last.clone(),
            _ => ProcessReport {
                state: ProcessState::Starting,
                process: None,
                port: launch.listen.map(|listen| listen.port()),
                since: clock::now(),
                restarts: last.map_or(0, |last| last.restarts + u32::from(last.process.is_some())),
                crashes: 0,
                reason: None,
            },
        };
        let shared = Arc::new(Shared {
            folder: folder.clone(),
            id,
            report: report.into(),
            keyring,
            hurry: Notify::new(),
            wake,
        });
        let (orders, receiver) = watch::channel(Orders { launch, mode });
        Self { orders, task: tokio::spawn(supervise(shared.clone(), receiver)), shared }
    }

    pub fn report(&self) -> ProcessReport {
        self.shared.report.lock().clone()
    }

    /// Modes only ever go forward.
    pub fn order(&self, mode: Mode) {
        self.orders.send_if_modified(|orders| {
            let is_new = mode > orders.mode;
            orders.mode = orders.mode.max(mode);
            is_new
        });
    }

    /// New health checks and ways of stopping take effect without a restart.
    pub fn relaunch_as(&self, launch: Launch) {
        self.orders.send_modify(|orders| orders.launch = launch);
    }

    /// Gives a process that is not healthy a clean slate, and its next try at once.
    pub fn retry(&self) {
        let mut report = self.shared.report.lock();
        if matches!(report.state, ProcessState::Starting | ProcessState::Crashed) {
            (report.crashes, report.since) = (0, clock::now());
            self.shared.hurry.notify_waiters();
        }
    }

    pub async fn dismiss(self) {
        self.order(Mode::Dismiss);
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
        .map_or(Mode::Dismiss, |orders| orders.mode)
}

async fn supervise(shared: Arc<Shared>, orders: watch::Receiver<Orders>) {
    let mut ended = None;
    loop {
        let Orders { launch, mode } = orders.borrow().clone();
        let began = Instant::now();
        let reason = match obtain(&shared, launch, mode, ended.as_ref()).await {
            Ok(None) => break,
            Ok(Some(process)) => {
                ended = Some(process.id.clone());
                tokio::select! {
                    exit = accompany(&shared, process, &orders) => exit,
                    _ = until(&orders, Mode::Dismiss) => return,
                }
            }
            Err(error) => root_cause(&error),
        };
        if orders.borrow().mode != Mode::Run {
            break;
        }
        tracing::warn!("{}: {reason}", shared.id.address);
        let mut crashes = 0;
        shared.update(|report| {
            crashes = if began.elapsed() >= STABLE_AFTER { 1 } else { report.crashes + 1 };
            (report.state, report.process, report.crashes, report.reason) =
                (ProcessState::Crashed, None, crashes, Some(reason));
        });
        if let Some(attempt) = crashes.checked_sub(2) {
            tokio::select! {
                () = sleep(clock::back_off(attempt, FIRST_BACK_OFF, LONGEST_BACK_OFF)) => {}
                () = shared.hurry.notified() => {}
                _ = until(&orders, Mode::Linger) => break,
            }
        }
        shared.update(|report| report.restarts += 1);
    }
    if orders.borrow().mode != Mode::Dismiss {
        let _ = roster::remove(&shared.folder, &shared.id);
        shared.update(|report| (report.state, report.process) = (ProcessState::Stopped, None));
    }
}

/// Adopts the process that the roster names, or else starts one, if one is still wanted.
async fn obtain(
    shared: &Arc<Shared>,
    launch: Launch,
    mode: Mode,
    ended: Option<&ProcessId>,
) -> io::Result<Option<Process>> {
    let (folder, id) = (shared.folder.clone(), shared.id.clone());
    if let Some(enrolled) =
        roster::read(&folder, &id).filter(|enrolled| Some(&enrolled.process) != ended)
    {
        // One that has ended and is not reaped yet would pass for healthy until its end is noticed.
        match Process::find(&enrolled.process)?.filter(|found| os::process::is_alive(&found.id)) {
            // Only a store that was lost and made anew gives an entry's name to another program.
            Some(other) if enrolled.launch.listen != launch.listen => {
                other.stop(enrolled.launch.signal(), enrolled.launch.stop_timeout).await;
            }
            Some(process) => return Ok(Some(process)),
            None => {
                os::blocking(move || {
                    os::process::kill_leftovers(&enrolled.process, &enrolled.mark);
                })
                .await;
            }
        }
    }
    if mode != Mode::Run {
        return Ok(None);
    }
    if let Some(listen) = launch.listen {
        // Otherwise a stranger on the port could pass the health check in this process's place.
        os::port::check(listen).map_err(|error| {
            io::Error::other(format!("cannot listen on {listen}: {}", root_cause(&error)))
        })?;
    }
    let vault = shared.keyring.vault_for(&fields::of(&launch));
    let mut program = launch.revealed(&vault).map_err(io::Error::other)?.program;
    let started = os::blocking(move || {
        let (mark, home) = (clock::fresh_id().to_string(), folder.fingerprint()?);

        program.env.insert(os::process::MARK.to_owned(), mark.clone());
        let enrol = |process: &ProcessId| {
            roster::write(&folder, &id, &Enrolled { launch, process: process.clone(), mark, home })
        };
        launch::start(&program, folder.root(), &roster::log(&folder, &id.address), enrol)
    });
    let masked = |error| io::Error::other(vault.mask(Vec::new()).text(&root_cause(&error)));
    Process::find(&started.await.map_err(masked)?.1)?
        .map(Some)
        .ok_or_else(|| io::Error::other("it vanished as it started"))
}

/// Stays with a process until all of its group is gone, and says how it ended.
async fn accompany(shared: &Shared, process: Process, orders: &watch::Receiver<Orders>) -> String {
    shared.update(|report| {
        if report.process.as_ref() != Some(&process.id) {
            (report.state, report.process) = (ProcessState::Starting, Some(process.id.clone()));
        }
    });
    let stop = async {
        if until(orders, Mode::Stop).await == Mode::Dismiss {
            std::future::pending::<()>().await;
        }
    };
    let (state, signal, patience) = tokio::select! {
        biased;
        () = process.ended() => (ProcessState::Crashed, Signal::KILL, Duration::ZERO),
        () = stop => {
            let launch = &orders.borrow().launch;
            (ProcessState::Stopping, launch.signal(), launch.stop_timeout)
        }
        never = check_forever(shared, orders.clone()) => match never {},
    };
    shared.update(|report| report.state = state);
    process.stop(signal, patience).await
}

async fn check_forever(shared: &Shared, mut orders: watch::Receiver<Orders>) -> Infallible {
    let (mut failures, began) = (0, Instant::now());
    if orders.borrow().launch.probe.is_none() && shared.report.lock().crashes > 1 {
        sleep(PROBATION).await;
    }
    loop {
        let launch = orders.borrow_and_update().launch.clone();
        let vault = shared.keyring.vault_for(&fields::of(&launch));
        let result = check_health(&shared.folder, &launch, &vault).await;
        failures = if result.is_ok() { 0 } else { failures + 1 };
        let (interval, allowed) = launch
            .probe
            .map_or((Duration::from_secs(3600), 1), |probe| (probe.interval, probe.failures));
        let mut pause = interval;
        shared.update(|report| match (result, report.state) {
            (Ok(()), state) => {
                report.state = ProcessState::Healthy;
                if state == ProcessState::Unhealthy || report.crashes == 0 {
                    report.reason = None;
                }
            }
            (Err(cause), ProcessState::Starting) => {
                // Asked often at first, so that a quick starter is not kept waiting.
                pause = (began.elapsed() / 4).max(Duration::from_millis(5)).min(interval);
                // Why it last exited says more than that it is not listening yet.
                if report.crashes == 0 {
                    report.reason = Some(cause);
                }
            }
            (Err(cause), _) if failures >= allowed => {
                (report.state, report.reason) = (ProcessState::Unhealthy, Some(cause));
            }
            (Err(_), _) => {}
        });
        if let Ok(Err(_)) = tokio::time::timeout(pause, orders.changed()).await {
            return std::future::pending().await;
        }
    }
}
