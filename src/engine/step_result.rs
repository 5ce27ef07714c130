//! How a step of a plan ended.

use crate::model::{Action, Address};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StepResult {
    Done(Action),
    /// A create that took over a resource which this other address no longer wants.
    TookOver(Address),
    /// A create that found the resource already there.
    Found,
    /// A delete that removed only the entry, because the entry does not own the resource.
    LetGo,
    /// By the time the step could run, the resource needed no change.
    Unneeded,
    Failed(String),
    /// A step was interrupted, and an operator has to resolve it.
    Undecided(String),
    Skipped(String),
}

impl StepResult {
    pub fn cancelled() -> Self {
        Self::Skipped("cancelled".to_owned())
    }

    pub fn succeeded(&self) -> bool {
        matches!(
            self,
            Self::Done(_) | Self::TookOver(_) | Self::Found | Self::LetGo | Self::Unneeded
        )
    }
}
