//! Severity levels, shared by the console and the command line.

use crate::{
    model::{ProcessState, StepState},
    monitor::{EventKind, Level},
};

/// The severity of a piece of text, shown as colour. It always accompanies a word or symbol, and
/// never replaces one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Plain,
    Faint,
    Good,
    Busy,
    Warning,
    Bad,
}

pub fn step_style(state: StepState) -> (Severity, char) {
    match state {
        StepState::Waiting => (Severity::Faint, '·'),
        StepState::Running => (Severity::Busy, '…'),
        StepState::Done => (Severity::Good, '✓'),
        StepState::Warned | StepState::Noted => (Severity::Warning, '!'),
        StepState::Failed => (Severity::Bad, '✗'),
        StepState::Skipped => (Severity::Faint, '-'),
    }
}

pub fn process_severity(state: ProcessState) -> Severity {
    match state {
        ProcessState::Healthy => Severity::Good,
        ProcessState::Starting | ProcessState::Draining | ProcessState::Stopping => Severity::Busy,
        ProcessState::Unhealthy | ProcessState::Crashed => Severity::Bad,
        ProcessState::Unknown => Severity::Warning,
        ProcessState::Stopped => Severity::Faint,
    }
}

/// Only what affects users is red.
pub fn level_severity(level: Level) -> Severity {
    match level {
        Level::Starting => Severity::Busy,
        Level::Warning | Level::Unknown => Severity::Warning,
        Level::Degraded | Level::Down => Severity::Bad,
    }
}

pub fn event_style(kind: EventKind) -> (Severity, char) {
    match kind {
        EventKind::Deploy => (Severity::Busy, '▲'),
        EventKind::Change => (Severity::Busy, '•'),
        EventKind::Crash | EventKind::Failed => (Severity::Warning, '✗'),
        EventKind::Restart => (Severity::Plain, '↻'),
        EventKind::Unhealthy | EventKind::Drift | EventKind::Degraded | EventKind::Missed => {
            (Severity::Warning, '!')
        }
        EventKind::Unknown => (Severity::Warning, '?'),
        EventKind::Down => (Severity::Bad, '✗'),
        EventKind::Healthy | EventKind::Recovered | EventKind::Certificate => (Severity::Good, '✓'),
        EventKind::Joined => (Severity::Faint, '+'),
        EventKind::Left => (Severity::Faint, '−'),
        EventKind::Alert | EventKind::Reload => (Severity::Plain, '→'),
    }
}
