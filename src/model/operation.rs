//! An operation and its steps, as published to everyone who watches the store.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Address, Id, TargetReport, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    pub id: Id,
    pub verb: Verb,
    /// What the operation acts on, in a few words.
    pub subject: String,
    pub actor: String,
    pub started: Timestamp,
    pub stage: Option<Stage>,
    /// The records for which the operation waits on the agent. The agent's steps on them are
    /// attributed to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub follows: Vec<Address>,
    /// Steps that are running or waiting.
    pub active: Vec<StepReport>,
    /// The latest steps to finish, oldest first.
    pub recent: VecDeque<StepReport>,
    /// How many steps have ever been added to `recent`, so that a reader can tell which ones it has
    /// not seen.
    pub logged: usize,
    /// What a check found on each target.
    pub targets: Vec<TargetReport>,
    /// Whether the operation was cancelled, so that no more steps start.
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

    /// Returns the steps that finished after the first `seen`, as far as they are still kept.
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
    Reload,
    Pause,
    Resume,
    /// A run of a task that an operator asked for.
    Run,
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
    Promote,
    /// A change of a count by the autoscaler.
    Autoscale,
    /// The agent's own operation, which lasts as long as the agent runs.
    Agent,
}

impl Verb {
    /// Returns a title such as `scale service.web`, or the verb alone if there is no subject.
    pub fn with(self, subject: &str) -> String {
        format!("{} {subject}", self.name()).trim_end().to_owned()
    }

    /// Whether an operation of this kind runs steps itself, rather than only reading or waiting.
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
                | Self::Run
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
            Self::Reload => "reload",
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Run => "run",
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
            Self::Promote => "promote",
            Self::Autoscale => "autoscale",
            Self::Agent => "agent",
        }
    }
}

/// A group of steps whose number is known in advance.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub started: Timestamp,
    pub total: u32,
    pub done: u32,
}

impl Stage {
    /// Returns the average number of steps per second so far.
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
    /// A step was interrupted, and an operator has to resolve it.
    Undecided,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepReport {
    pub address: Address,
    pub action: Action,
    pub state: StepState,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    /// What the step is waiting for, what it found, or why it failed.
    pub note: Option<String>,
}

impl StepReport {
    /// The maximum length of a note that is stored with the operation.
    pub const MAX_NOTE_CHARS: usize = 400;
    /// How the note of a step that waits for a canary begins.
    pub const FOR_CANARY: &str = "for the canary";

    pub fn waits_for_canary(&self) -> bool {
        self.note.as_ref().is_some_and(|it| it.starts_with(Self::FOR_CANARY))
    }

    pub fn running(address: Address, action: Action, started: Timestamp) -> Self {
        Self { address, action, state: StepState::Running, started, ended: None, note: None }
    }

    #[must_use]
    pub fn ended(self, state: StepState, at: Timestamp, note: Option<String>) -> Self {
        Self { state, ended: Some(at), note, ..self }
    }

    /// Like [`Self::status`], but for display: an instance is "stopped" rather than "deleted".
    pub fn word(&self) -> &'static str {
        let is_instance = self.address.kind() == "service" && self.address.index().is_some();
        match self.status() {
            "deleting" if is_instance => "stopping",
            "deleted" if is_instance => "stopped",
            other => other,
        }
    }

    /// Returns the step's status as one word, such as `creating`, `created` or `failed`.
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
    /// A read that succeeded and found drift or a problem.
    Noted,
    Failed,
    Skipped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Create,
    /// Takes over an existing resource by its id.
    Import,
    Update,
    /// A create, and a delete of the old copy: in a later step, or first if both cannot exist
    /// together.
    Replace,
    Read,
    Delete,
    /// Determines the outcome of a step that was in flight, then does the remaining work.
    Resume,
    /// Updates an entry's bookkeeping without touching the resource.
    Record,
    /// The create or update of a run-once kind.
    Run,
    /// Gets a container's image, before the records are written.
    Pull,
    Build,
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
            Self::Import => ("import", "importing", "imported"),
            Self::Update => ("update", "updating", "updated"),
            Self::Replace => ("replace", "replacing", "replaced"),
            Self::Read => ("read", "reading", "read"),
            Self::Delete => ("delete", "deleting", "deleted"),
            Self::Resume => ("resume", "resuming", "resumed"),
            Self::Record => ("record", "recording", "recorded"),
            Self::Run => ("run", "running", "ran"),
            Self::Pull => ("pull", "pulling", "pulled"),
            Self::Build => ("build", "building", "built"),
        }
    }
}
