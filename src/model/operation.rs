//! An operation and its steps, as everyone who watches the store sees them.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Address, Id, TargetReport, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    pub id: Id,
    pub verb: Verb,
    /// What it is about, in a few words.
    pub subject: String,
    pub actor: String,
    pub started: Timestamp,
    pub stage: Option<Stage>,
    /// The records for which it waits on the agent, whose steps on them are its doing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub follows: Vec<Address>,
    /// Steps that are running or waiting.
    pub active: Vec<StepReport>,
    /// The latest steps to finish, oldest first.
    pub recent: VecDeque<StepReport>,
    /// How many steps have ever joined `recent`, by which a reader tells which are new to it.
    pub logged: usize,
    /// What a check found on each target.
    pub targets: Vec<TargetReport>,
    /// No more of its steps start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cancelled: bool,
    pub ending: Option<Ending>,
}

impl Operation {
    pub fn new(id: Id, verb: Verb, subject: String, actor: String, started: Timestamp) -> Self {
        Self {
            id,
            verb,
            subject,
            actor,
            started,
            stage: None,
            follows: Vec::new(),
            active: Vec::new(),
            recent: VecDeque::new(),
            logged: 0,
            targets: Vec::new(),
            cancelled: false,
            ending: None,
        }
    }

    /// The steps that finished after the first `seen` did, as far as they are still kept.
    pub fn finished_after(&self, seen: usize) -> impl Iterator<Item = &StepReport> {
        let new = self.logged.saturating_sub(seen);
        self.recent.iter().skip(self.recent.len().saturating_sub(new))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Apply,
    Scale,
    Set,
    Start,
    Stop,
    Restart,
    Delete,
    Destroy,
    Refresh,
    Reconcile,
    Check,
    Rollback,
    Retry,
    Import,
    Resolve,
    Forget,
    /// The agent's work, which lasts as long as the agent does.
    Agent,
}

impl Verb {
    /// `scale service.web`, or the verb alone where there is no subject.
    pub fn with(self, subject: &str) -> String {
        format!("{} {subject}", self.name()).trim_end().to_owned()
    }

    /// Whether an operation of this kind takes steps itself, and does not only read or wait.
    pub fn takes_steps(self) -> bool {
        matches!(
            self,
            Self::Apply
                | Self::Set
                | Self::Restart
                | Self::Delete
                | Self::Destroy
                | Self::Reconcile
                | Self::Rollback
                | Self::Retry
        )
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Apply => "apply",
            Self::Scale => "scale",
            Self::Set => "set",
            Self::Start => "start",
            Self::Stop => "stop",
            Self::Restart => "restart",
            Self::Delete => "delete",
            Self::Destroy => "destroy",
            Self::Refresh => "refresh",
            Self::Reconcile => "reconcile",
            Self::Check => "check",
            Self::Rollback => "rollback",
            Self::Retry => "retry",
            Self::Import => "import",
            Self::Resolve => "resolve",
            Self::Forget => "forget",
            Self::Agent => "agent",
        }
    }
}

/// A run of steps whose number is known beforehand.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub started: Timestamp,
    pub total: u32,
    pub done: u32,
}

impl Stage {
    /// Steps a second so far.
    pub fn rate(&self, now: Timestamp) -> f64 {
        f64::from(self.done) / now.since(self.started).as_secs_f64().max(0.001)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub at: Timestamp,
    pub outcome: Outcome,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Done,
    /// A check found differences.
    Differs,
    Cancelled,
    Failed,
    /// A step was interrupted, and only an operator can say what it did.
    Undecided,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepReport {
    pub address: Address,
    pub action: Action,
    pub state: StepState,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    /// What it waits for, what it found, or why it failed.
    pub note: Option<String>,
}

impl StepReport {
    /// Of a step that is kept with its operation.
    pub const LONGEST_NOTE: usize = 400;

    pub fn running(address: Address, action: Action, started: Timestamp) -> Self {
        Self { address, action, state: StepState::Running, started, ended: None, note: None }
    }

    #[must_use]
    pub fn ended(self, state: StepState, at: Timestamp, note: Option<String>) -> Self {
        Self { state, ended: Some(at), note, ..self }
    }

    /// [`Self::status`] for an operator, to whom an instance is stopped and not deleted.
    pub fn word(&self) -> &'static str {
        let is_instance = self.address.kind() == "service" && self.address.index().is_some();
        match self.status() {
            "deleting" if is_instance => "stopping",
            "deleted" if is_instance => "stopped",
            other => other,
        }
    }

    /// One word for where the step stands: `creating`, `created`, `failed`.
    pub fn status(&self) -> &'static str {
        match self.state {
            StepState::Waiting => "waiting",
            StepState::Running => self.action.words().1,
            StepState::Done | StepState::Warned => self.action.words().2,
            StepState::Noted => "found",
            StepState::Failed => "failed",
            StepState::Skipped => "skipped",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepState {
    Waiting,
    Running,
    Done,
    /// Done, with a warning in its note.
    Warned,
    /// A read that succeeded and found something amiss.
    Noted,
    Failed,
    Skipped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Create,
    Update,
    /// A create, and a delete of the old copy: in a later step, or first where both cannot be.
    Replace,
    Read,
    Delete,
    /// Finds out what became of a step that was in flight, then does what is left.
    Resume,
    /// Brings an entry's bookkeeping up to date, and touches nothing real.
    Record,
    /// The create or update of a kind that runs once.
    Run,
}

impl Action {
    pub fn name(self) -> &'static str {
        self.words().0
    }

    pub fn ongoing(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Create => ("create", "creating", "created"),
            Self::Update => ("update", "updating", "updated"),
            Self::Replace => ("replace", "replacing", "replaced"),
            Self::Read => ("read", "reading", "read"),
            Self::Delete => ("delete", "deleting", "deleted"),
            Self::Resume => ("resume", "resuming", "resumed"),
            Self::Record => ("record", "recording", "recorded"),
            Self::Run => ("run", "running", "ran"),
        }
    }
}
