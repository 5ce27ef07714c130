//! The runs of a task that an agent starts: on its schedule, or when an operator asks.

use serde::{Deserialize, Serialize};

use super::{Id, Place, Timestamp};

/// How many finished runs are kept, besides the last success and the last failure.
const KEPT: usize = 20;

/// A due time is claimed by the compare-and-swap that adds its run here, before anything starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskRuns {
    /// The schedule that `next_due` follows. `None` while the task is paused or has none.
    pub timing: Option<String>,
    pub next_due: Option<Timestamp>,
    /// No due time up to this one is run again.
    pub handled_until: Timestamp,
    /// The number of the newest run.
    pub count: u32,
    /// Oldest first.
    pub runs: Vec<TaskRun>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskRun {
    pub number: u32,
    pub place: Place,
    pub started: Timestamp,
    pub trigger: Trigger,
    /// How many later due times were skipped because this run was still going.
    #[serde(default)]
    pub skipped: u32,
    /// Whether it has kept the schedule waiting for so long that it may hang.
    #[serde(default)]
    pub is_overdue: bool,
    pub cancelled_by: Option<String>,
    pub end: Option<RunEnd>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    Schedule {
        /// The first due time that the run stands for.
        due: Timestamp,
        /// How many due times passed while no agent could start it.
        missed: u32,
    },
    Operator {
        actor: String,
        /// The run starts only while this operation still waits for it.
        operation: Id,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunEnd {
    pub at: Timestamp,
    /// `None` if the command did not start, or its end was not seen.
    pub took_ms: Option<u64>,
    /// `None` if the command did not exit by itself.
    pub exit_code: Option<i32>,
    /// A phrase such as `exited with status 1`, and the last output. `None` after a success.
    pub error: Option<String>,
}

impl RunEnd {
    pub fn failed(at: Timestamp, error: String) -> Self {
        Self { at, took_ms: None, exit_code: None, error: Some(error) }
    }
}

impl TaskRun {
    pub fn by(&self) -> &str {
        match &self.trigger {
            Trigger::Schedule { .. } => "schedule",
            Trigger::Operator { actor, .. } => actor,
        }
    }

    pub fn has_succeeded(&self) -> bool {
        self.end.as_ref().is_some_and(|end| end.error.is_none())
    }

    /// Returns why it failed. A run that an operator has cancelled has not failed.
    pub fn failure(&self) -> Option<&str> {
        self.end.as_ref()?.error.as_deref().filter(|_| self.cancelled_by.is_none())
    }

    pub fn word(&self) -> &'static str {
        match &self.end {
            None => "running",
            Some(_) if self.has_succeeded() => "done",
            Some(_) if self.cancelled_by.is_some() => "cancelled",
            Some(_) => "failed",
        }
    }
}

impl TaskRuns {
    pub fn running(&self) -> impl Iterator<Item = &TaskRun> {
        self.runs.iter().filter(|run| run.end.is_none())
    }

    /// Whether another run may start now.
    pub fn has_room(&self, may_overlap: bool) -> bool {
        self.running().count() < if may_overlap { KEPT } else { 1 }
    }

    /// Returns the run that last succeeded or failed.
    pub fn last_result(&self) -> Option<&TaskRun> {
        let decided = self.runs.iter().filter(|run| run.has_succeeded() || run.failure().is_some());
        decided.max_by_key(|run| run.end.as_ref().map(|end| end.at))
    }

    /// Adds a run, forgets old ones, and returns the new one's number.
    pub fn add(&mut self, place: Place, trigger: Trigger, started: Timestamp) -> u32 {
        self.count = self.count.wrapping_add(1);
        let last = |is_it: fn(&TaskRun) -> bool| {
            self.runs.iter().rfind(|it| is_it(it)).map(|it| it.number)
        };
        let notable = [last(TaskRun::has_succeeded), last(|run| run.failure().is_some())];
        let (oldest, mut at) = ((self.runs.len() + 1).saturating_sub(KEPT), 0);
        self.runs.retain(|run| {
            at += 1;
            at > oldest || run.end.is_none() || notable.contains(&Some(run.number))
        });
        let (skipped, is_overdue, cancelled_by, end) = Default::default();
        self.runs.push(TaskRun {
            number: self.count,
            place,
            started,
            trigger,
            skipped,
            is_overdue,
            cancelled_by,
            end,
        });
        self.count
    }
}
