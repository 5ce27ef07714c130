//! A task's status, for display.

use serde::Serialize;

use crate::{
    engine::resolve,
    kinds::{
        Kinds,
        condition::Condition,
        task::{
            LastRun,
            schedule::{self, Timing},
            status,
        },
    },
    model::{
        Address, Timestamp,
        task_runs::{TaskRun, Trigger},
    },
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
    pub schedule: Option<String>,
    pub next_due: Option<Timestamp>,
    /// The runs that an agent has started, newest first.
    pub runs: Vec<RunStatus>,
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

#[derive(Debug, Serialize)]
pub struct RunStatus {
    pub number: u32,
    pub state: &'static str,
    pub by: String,
    pub started: Timestamp,
    pub due: Option<Timestamp>,
    pub missed: u32,
    pub skipped: u32,
    pub took_ms: Option<u64>,
    pub exit_code: Option<i32>,
    pub error: Option<String>,
    #[serde(skip)]
    pub remark: Option<String>,
}

impl RunStatus {
    fn of(run: &TaskRun) -> Self {
        let (due, missed) = match run.trigger {
            Trigger::Schedule { due, missed } => (Some(due), missed),
            Trigger::Operator { .. } => (None, 0),
        };
        let end = run.end.as_ref();
        Self {
            number: run.number,
            state: run.word(),
            by: run.by().to_owned(),
            started: run.started,
            due,
            missed,
            skipped: run.skipped,
            took_ms: end.and_then(|it| it.took_ms),
            exit_code: end.and_then(|it| it.exit_code),
            error: end.and_then(|it| it.error.clone()),
            remark: status::run_remark(run),
        }
    }
}

impl TaskStatus {
    pub fn of(kinds: &Kinds, state: &State, address: &Address, now: Timestamp) -> Self {
        let condition = Condition::of(kinds, state, address);
        let spec = state.records.get(address).map(|record| &record.value.spec);
        let runs = state.task_runs.get(address);
        // The agent may not have taken up a new schedule yet.
        let applied = resolve::settled(state, address).map(|entry| &entry.inputs);
        let next_due = applied
            .filter(|_| spec.is_some_and(|it| !schedule::is_paused(it)))
            .and_then(|inputs| match runs.filter(|it| it.timing == schedule::describe(inputs)) {
                Some(runs) => runs.next_due,
                None => Timing::of(inputs)?.next_after(now),
            });
        Self {
            address: address.clone(),
            state: match condition {
                Condition::InSync if next_due.is_some() => "scheduled",
                Condition::InSync if spec.is_some_and(schedule::is_scheduled) => schedule::MANUAL,
                Condition::InSync => "done",
                _ => condition.word(),
            },
            last_run: status::last_success(state, address),
            last_failure: status::last_failure(state, address).map(|(error, by, at)| LastFailure {
                by,
                at,
                error,
            }),
            schedule: spec.and_then(schedule::describe),
            next_due,
            runs: runs.iter().flat_map(|it| it.runs.iter().rev()).map(RunStatus::of).collect(),
            latest: status::latest_run(state, address),
            severity: condition.severity(),
        }
    }
}
