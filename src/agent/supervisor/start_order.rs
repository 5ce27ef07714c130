//! Makes a process wait, after a reboot, for the services that it depends on.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::sleep;

use super::{Shared, SupervisorContext};
use crate::model::{Address, ProcessState};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Waits until each of `needs` that runs here is healthy or has exceeded its start timeout. If a
/// dependency is still down, the process relies on restarts, which is better than never starting.
pub async fn wait_for(shared: &Shared, needs: &BTreeSet<Address>) {
    while let Some(need) = needs.iter().find(|need| shared.is_coming_up(need)) {
        shared.update(|report| report.reason = Some(format!("waiting for {need} to be healthy")));
        sleep(POLL_INTERVAL).await;
    }
    shared.update(|report| (report.reason, report.since) = (None, shared.system.now()));
    shared.is_waiting.store(false, Relaxed);
}

impl SupervisorContext {
    pub fn is_coming_up(&self, service: &Address) -> bool {
        let all = self.supervised(service);
        let has_healthy = all.iter().any(|it| it.report.lock().state == ProcessState::Healthy);
        all.iter().any(|it| {
            let report = it.report.lock();
            let is_due = matches!(
                report.state,
                ProcessState::Starting | ProcessState::Crashed | ProcessState::Unknown
            ) && self.system.now().since(report.since) < it.start_timeout
                && !(has_healthy && report.crashes > 0);
            is_due || it.is_waiting.load(Relaxed)
        })
    }
}
