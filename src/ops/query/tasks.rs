//! A task's status, for display.

use serde::Serialize;

use crate::{
    engine::resolve,
    kinds::{
        Kinds,
        condition::Condition,
        task::{self, LastRun},
    },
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
    /// The result of the last run, who started it, and when.
    #[serde(skip)]
    pub latest: Option<(String, String, Timestamp)>,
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
            latest: task::latest_run(state, address),
            severity: condition.severity(),
        }
    }
}
