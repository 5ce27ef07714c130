//! Effects: the I/O that a state change requests, as data.

use std::path::PathBuf;

use super::{Editing, Subject};
use crate::{
    model::{Address, Id, ProcessId},
    ops::{Intent, Request},
};

#[derive(Debug, PartialEq)]
pub enum Effect {
    Perform {
        job: JobId,
        request: Request,
        confirmed: bool,
    },
    Answer(JobId, bool),
    Cancel(JobId),
    CancelOther(Id),
    StartAgent,
    /// Reloads the whole store.
    Reload,
    /// Follows this log instead of the previous one. Its lines arrive tagged with the number.
    FollowLogs(u64, Option<String>),
    ReadHistory(Subject),
    Measure(Vec<ProcessId>),
    Report(Report),
    Edit(Editing),
    DropDraft(PathBuf),
    EditManifest,
    Shell(Address),
    /// The name of a service or task, and a command to run in its environment.
    OneOff(String, Vec<String>),
    Run(UserCommand),
    CancelUserCommands,
    Suspend,
    Copy(String),
    Mouse(bool),
    Redraw,
}

#[derive(Debug, PartialEq)]
pub enum Report {
    Plan(Intent),
    Status,
    Verify(Option<PathBuf>),
    Export(PathBuf),
    /// Reads and validates the file. The import itself is an operation.
    Import(PathBuf),
    Key,
    Unit,
}

/// One run of a user-defined command.
#[derive(Debug, PartialEq)]
pub struct UserCommand {
    pub name: String,
    pub script: String,
    /// The positional arguments: `$1`, `$2` and so on.
    pub words: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
    pub interactive: bool,
}

pub type JobId = u64;
