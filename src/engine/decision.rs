//! What one resource needs, and why.

use crate::model::{Action, Difference};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The record, or something it refers to, differs from what was applied.
    Edit,
    /// The resource differs from what was applied.
    Drift,
    /// The last attempt failed, or left the resource unhealthy.
    Retry,
    /// A step on the resource is in flight, or was interrupted.
    InFlight,
    /// A step on the resource was interrupted, and a read cannot determine its outcome.
    Undecided,
    /// For a delete: the resource is external, already existed, or moves to another record, so only
    /// the entry is removed.
    LetGo,
    /// A rollback restored inputs that have already run successfully, so the task is not run again.
    RolledBack,
    /// The task has a schedule, so its inputs are only stored for its next runs.
    Scheduled,
    /// A dependency is replaced, which may remove the resource too. It is then created again.
    Recheck,
}

#[derive(Debug, PartialEq)]
pub struct Decision {
    pub action: Action,
    pub cause: Cause,
    /// The changes from the applied inputs to the desired ones.
    pub edits: Vec<Difference>,
    /// The changes from the observed state back to the applied inputs.
    pub repairs: Vec<Difference>,
    /// For a replacement: whether the old resource is deleted before the new one is created.
    pub delete_first: bool,
}

impl Decision {
    pub fn new(action: Action, cause: Cause, edits: Vec<Difference>) -> Self {
        Self { action, cause, edits, repairs: Vec::new(), delete_first: false }
    }
}
