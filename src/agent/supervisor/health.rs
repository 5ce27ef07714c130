//! Checks the health of one running process, and decides when it should be restarted.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{Directive, Mode, Shared};
use crate::{
    model::{ProcessId, ProcessState, fields},
    runtime::{
        failure::Failure,
        process::{Launch, Probe},
    },
};

/// Without a health check, a process that has been crashing must run this long to count as healthy.
const MIN_UPTIME_AFTER_CRASHES: Duration = Duration::from_secs(1);
/// How often a container without a health check takes over a warning about its engine.
const ENGINE_INTERVAL: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);

/// The health check history of one process.
struct History {
    began: Instant,
    passed: Option<Instant>,
    /// Consecutive failures, not counting those within the grace period.
    failures: u32,
    unhealthy_since: Option<Instant>,
}

/// Checks the process until it has been unhealthy long enough and its turn to restart has come.
/// Returns the cause.
pub async fn until_restart_is_due(
    shared: &Shared,
    process: &ProcessId,
    mut directive: watch::Receiver<Directive>,
) -> String {
    let mut history =
        History { began: Instant::now(), passed: None, failures: 0, unhealthy_since: None };
    if directive.borrow().launch.probe.is_none() && shared.report.lock().crashes > 1 {
        sleep(MIN_UPTIME_AFTER_CRASHES).await;
    }
    loop {
        let Directive { launch, mode } = directive.borrow_and_update().clone();
        let vault = shared.secrets.vault_for(&fields::of(&launch));
        let result = shared.runtimes.of(&launch).probe(&launch, process, &vault).await;
        if directive.has_changed().unwrap_or(false) {
            continue;
        }
        let unchecked = if launch.container.is_some() { ENGINE_INTERVAL } else { Duration::MAX };
        let mut pause = launch.probe.as_ref().map_or(unchecked, |probe| probe.interval);
        match (result, &launch.probe) {
            (Ok(warning), _) => history.pass(shared, warning),
            // It keeps its traffic and is not restarted, but it does not become healthy either.
            (Err(Failure::Unknown(why)), _) => {
                shared.update(|report| report.reason = Some(format!("cannot be checked: {why}")));
            }
            (Err(Failure::Failed(cause)), Some(probe)) => {
                pause = history.fail(shared, probe, &cause);
                if history.is_due(shared, &launch, mode) {
                    return cause;
                }
            }
            // It has exited, which is about to be seen.
            (Err(Failure::Failed(_)), None) => {}
        }
        if let Ok(Err(_)) = timeout(pause, directive.changed()).await {
            return std::future::pending().await;
        }
    }
}

impl History {
    fn pass(&mut self, shared: &Shared, warning: Option<String>) {
        if self.passed.is_none() || self.unhealthy_since.is_some() {
            shared.restarts.lock().mark_recovered(&shared.id);
        }
        (self.passed, self.failures, self.unhealthy_since) = (Some(Instant::now()), 0, None);
        shared.update(|report| (report.state, report.reason) = (ProcessState::Healthy, warning));
    }

    /// Records a failed check, and returns the pause before the next one.
    fn fail(&mut self, shared: &Shared, probe: &Probe, cause: &str) -> Duration {
        let state = shared.report.lock().state;
        let is_starting = state == ProcessState::Starting;
        let in_grace = is_starting && self.began.elapsed() < probe.grace;
        self.failures += u32::from(!in_grace);
        if self.failures >= probe.failures || state == ProcessState::Unhealthy {
            self.unhealthy_since.get_or_insert_with(Instant::now);
            shared.update(|report| {
                (report.state, report.reason) = (ProcessState::Unhealthy, Some(cause.to_owned()));
            });
        } else if is_starting {
            // The last exit reason is more useful than "not listening yet".
            shared.update(|report| {
                if report.crashes == 0 {
                    report.reason = Some(cause.to_owned());
                }
            });
        }
        // Check often at first, so that a process that starts quickly is not kept waiting.
        let eager = (self.began.elapsed() / 4).max(SHORTEST_PAUSE);
        if in_grace { eager.min(probe.interval) } else { probe.interval }
    }

    fn is_due(&self, shared: &Shared, launch: &Launch, mode: Mode) -> bool {
        let mut restarts = shared.restarts.lock();
        let probe = launch.probe.as_ref().filter(|_| mode == Mode::Run);
        let takes = probe.zip(self.unhealthy_since).and_then(|(probe, since)| {
            (since.elapsed() >= probe.restart_after?).then_some(launch.stop_timeout + probe.grace)
        });
        if takes.is_none() {
            restarts.withdraw(&shared.id);
        }
        takes.is_some_and(|takes| restarts.ask(&shared.id, self.passed, takes))
    }
}
