//! Records how a process exited or failed to start, and computes the restart backoff.

use std::time::Duration;

use super::{STABLE_AFTER, Shared};
use crate::{
    model::{ProcessState, SlowCrashes},
    monitor::EventKind,
    os::clock,
    runtime::{Exit, StartError},
};

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// Failures after runs shorter than this can still be a crash loop, as when memory runs out.
const SLOW_CRASH_WITHIN: Duration = Duration::from_mins(5);

/// The reason reported for a process that had to be killed.
pub const KILLED: &str = "killed after stop_timeout";

pub enum End {
    Exited(Exit),
    NotStarted(String),
    PortTaken(u16, String),
    /// The process was stopped because it kept failing its health check.
    Unhealthy(String),
}

impl From<StartError> for End {
    fn from(error: StartError) -> Self {
        match error {
            StartError::PortTaken(port, why) => Self::PortTaken(port, why),
            StartError::Failed(why) | StartError::Unknown(why) => Self::NotStarted(why),
        }
    }
}

impl Shared {
    /// Reports that the runtime cannot tell what runs. That is no crash, and delays no start.
    pub(super) fn note_unknown(&self, why: String) {
        if self.report.lock().state != ProcessState::Unknown {
            tracing::warn!("{}: {why}", self.id.address);
            self.record(EventKind::Failed, why.clone());
        }
        self.update(|report| {
            (report.state, report.reason, report.next_try) =
                (ProcessState::Unknown, Some(why), None);
        });
    }

    /// Reports an unexpected exit or a failed start, and returns the pause before the next start.
    pub(super) fn note(&self, end: &End, lasted: Duration) -> Duration {
        let (End::Exited(Exit { reason, .. })
        | End::NotStarted(reason)
        | End::PortTaken(_, reason)
        | End::Unhealthy(reason)) = end;
        tracing::warn!("{}: {reason}", self.id.address);
        match end {
            End::Exited(Exit { output, .. }) => {
                self.record(EventKind::Crash, format!("{reason}\n{output}"));
            }
            End::NotStarted(_) | End::PortTaken(..) => {
                self.record(EventKind::Failed, reason.clone());
            }
            End::Unhealthy(_) => {}
        }
        let (state, crashes) = match end {
            End::Unhealthy(_) => (ProcessState::Starting, 0),
            _ if lasted >= STABLE_AFTER => (ProcessState::Crashed, 1),
            _ => (ProcessState::Crashed, self.report.lock().crashes + 1),
        };
        let back_off = |attempt| clock::back_off(attempt, FIRST_BACK_OFF, LONGEST_BACK_OFF);
        let pause = crashes.checked_sub(2).map(back_off);
        // Some workers exit on purpose after a number of jobs.
        let is_slow_crash = (STABLE_AFTER..SLOW_CRASH_WITHIN).contains(&lasted)
            && !matches!(end, End::Exited(Exit { is_clean: true, .. }));
        self.update(|report| {
            let count = report.slow_crashes.map_or(1, |it| it.count + 1);
            report.slow_crashes = is_slow_crash
                .then(|| SlowCrashes { count, over_at: self.system.now() + 2 * lasted });
            (report.state, report.process, report.crashes) = (state, None, crashes);
            report.is_short_lived = crashes > 1 || (report.is_short_lived && lasted < STABLE_AFTER);
            report.reason = Some(reason.clone());
            report.next_try = pause.map(|pause| self.system.now() + pause);
            report.port_taken = if let End::PortTaken(port, _) = end { Some(*port) } else { None };
            if matches!(end, End::Exited(_) | End::Unhealthy(_)) {
                report.last_exit = Some(reason.clone());
            }
        });
        pause.unwrap_or_default()
    }
}
