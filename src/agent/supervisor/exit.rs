//! Records how a process exited or failed to start, and computes the restart backoff.

use std::{io, time::Duration};

use rustix::io::Errno;

use super::{STABLE_AFTER, Shared};
use crate::{
    model::{ProcessState, text::root_cause},
    os::{clock, current_process},
};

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

impl End {
    pub fn out_of_files() -> Self {
        Self::NotStarted(format!(
            "the agent has reached its limit of {} open files; raise it with `ulimit -n`, or with LimitNOFILE= in its systemd unit, and restart the agent",
            current_process::file_limit()
        ))
    }
}

impl From<io::Error> for End {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::MFILE) => Self::out_of_files(),
            _ => Self::NotStarted(root_cause(&error)),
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
            report.next_try = pause.map(|pause| clock::now() + pause);
            report.port_taken = if let End::PortTaken(port, _) = end { Some(*port) } else { None };
            if matches!(end, End::Exited(_) | End::Unhealthy(_)) {
                report.last_exit = Some(reason.clone());
            }
        });
        pause.unwrap_or_default()
    }
}
