//! The I/O that a change of the state calls for, as data.

use std::path::PathBuf;

use super::{Editing, JobId, Subject};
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
    SummonAgent,
    /// Reads the whole store anew.
    Reload,
    /// In place of the log before. Its lines come with this number.
    FollowLogs(u64, Option<String>),
    ReadHistory(Subject),
    Measure(Vec<ProcessId>),
    Report(Report),
    Edit(Editing),
    DropDraft(PathBuf),
    EditManifest,
    Shell(Address),
    /// The name of a service or a task, and a command to run as that would.
    OneOff(String, Vec<String>),
    Run(Errand),
    EndErrands,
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
    /// Reads and checks the file. The import itself is an operation.
    Import(PathBuf),
    Key,
    Unit,
}

/// One run of a command of the operator's own.
#[derive(Debug, PartialEq)]
pub struct Errand {
    pub name: String,
    pub script: String,
    /// Its `$1` and on.
    pub words: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
    pub interactive: bool,
}
