//! A task's status, for display.

use serde::Serialize;

use super::condition::Condition;
use crate::{
    engine::resolve,
    kinds::{Kinds, task::LastRun},
    model::{Address, Timestamp},
    render::Severity,
    store::State,
};

#[derive(Debug, Serialize)]
pub struct TaskStatus {
    pub address: Address,
    pub state: &'static str,
    /// The last run that succeeded.
    pub last_run: Option<LastRun>,
    /// The last failed run, if it came after the last success.
    pub last_failure: Option<LastFailure>,
    #[serde(skip)]
    pub severity: Severity,
}

#[derive(Debug, Serialize)]
pub struct LastFailure {
    pub by: String,
    pub at: Timestamp,
    pub error: String,
}

impl TaskStatus {
    pub fn of(kinds: &Kinds, state: &State, address: &Address) -> Self {
        let condition = Condition::of(kinds, state, address);
        let failed = state.entry(address).and_then(|entry| entry.value.runs.failed.clone());
        Self {
            address: address.clone(),
            state: if condition == Condition::InSync { "done" } else { condition.word() },
            last_run: resolve::settled(state, address).and_then(LastRun::of),
            last_failure: failed.map(|it| LastFailure {
                by: it.owner.actor,
                at: it.at,
                error: it.reason,
            }),
            severity: condition.severity(),
        }
    }

    /// Returns the last run's result, who started it, and when.
    pub fn latest(&self) -> Option<(String, &str, Timestamp)> {
        let failed = self.last_failure.as_ref().map(|it| ("failed".to_owned(), &*it.by, it.at));
        failed.or_else(|| self.last_run.as_ref().map(|run| (run.describe(), &*run.by, run.at)))
    }
}
