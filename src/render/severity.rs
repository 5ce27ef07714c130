//! Severity levels, shared by the console and the command line.

use crate::model::{ProcessState, StepState};

/// The severity of a piece of text, shown as colour. It always accompanies a word or symbol, and
/// never replaces one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Plain,
    Faint,
    Good,
    Busy,
    Warning,
    Bad,
}

pub fn step_style(state: StepState) -> (Tone, char) {
    match state {
        StepState::Waiting => (Tone::Faint, '·'),
        StepState::Running => (Tone::Busy, '…'),
        StepState::Done => (Tone::Good, '✓'),
        StepState::Warned | StepState::Noted => (Tone::Warning, '!'),
        StepState::Failed => (Tone::Bad, '✗'),
        StepState::Skipped => (Tone::Faint, '-'),
    }
}

pub fn process_tone(state: ProcessState) -> Tone {
    match state {
        ProcessState::Healthy => Tone::Good,
        ProcessState::Starting | ProcessState::Draining | ProcessState::Stopping => Tone::Busy,
        ProcessState::Unhealthy | ProcessState::Crashed => Tone::Bad,
        ProcessState::Unknown => Tone::Warning,
        ProcessState::Stopped => Tone::Faint,
    }
}
