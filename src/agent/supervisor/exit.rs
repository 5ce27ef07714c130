//! Records how a process exited or failed to start, and computes the restart backoff.

use std::time::Duration;

use super::{STABLE_AFTER, Shared};
use crate::{model::ProcessState, os::clock, runtime::StartError};

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);

/// The reason reported for a process that had to be killed.
pub const KILLED: &str = "killed after stop_timeout";

pub enum End {
    Exited(String),
    NotStarted(String),
    PortTaken(u16, String),
    /// The process was stopped because it kept failing its health check.
    Unhealthy(String),
}

impl From<StartError> for End {
    fn from(error: StartError) -> Self {
        match error {
            StartError::PortTaken(port, why) => Self::PortTaken(port, why),
            StartError::Failed(why) => Self::NotStarted(why),
        }
    }
}

impl Shared {
    /// Reports an unexpected exit or a failed start, and returns the pause before the next start.
    pub(super) fn note(&self, end: &End, lasted: Duration) -> Duration {
        let (End::Exited(reason)
        | End::NotStarted(reason)
        | End::PortTaken(_, reason)
        | End::Unhealthy(reason)) = end;
        tracing::warn!("{}: {reason}", self.id.address);
        let (state, crashes) = match end {
            End::Unhealthy(_) => (ProcessState::Starting, 0),
            _ if lasted >= STABLE_AFTER => (ProcessState::Crashed, 1),
            _ => (ProcessState::Crashed, self.report.lock().crashes + 1),
        };
        let back_off = |attempt| clock::back_off(attempt, FIRST_BACK_OFF, LONGEST_BACK_OFF);
        let pause = crashes.checked_sub(2).map(back_off);
        self.update(|report| {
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
