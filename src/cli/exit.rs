//! Exit codes. Scripts depend on these numbers.

use std::process::ExitCode;

use serde_json::json;

use super::output;
use crate::{model::Outcome, ops::Error, render::Severity, store::StoreError};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    Conflict = 3,
    Differs = 4,
    Undecided = 5,
    Unconfirmed = 6,
    /// `trueup run` could not execute its command. This code and the next match the shell's.
    NotRunnable = 126,
    NotFound = 127,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

impl From<Outcome> for Exit {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Done => Self::Done,
            Outcome::Differs => Self::Differs,
            Outcome::Undecided => Self::Undecided,
            Outcome::Cancelled | Outcome::Failed => Self::Failed,
        }
    }
}

/// Prints an error and returns its exit code. With `--json`, standard output still ends with a
/// summary event.
pub fn report(error: &Error, json: bool) -> Exit {
    let exit = match error {
        Error::Invalid(_) | Error::Missing(_) | Error::Manifest(_) | Error::Declined => {
            Exit::BadInput
        }
        Error::Conflict(_) | Error::Collision(_) => Exit::Conflict,
        Error::Store(StoreError::Unconfirmed(_)) => Exit::Unconfirmed,
        Error::Store(_) | Error::Failed(_) => Exit::Failed,
    };
    let message = error.to_string();
    for (at, line) in message.lines().enumerate() {
        output::message(
            if at == 0 { Severity::Bad } else { Severity::Plain },
            &format!("{}{line}", if at == 0 { "error: " } else { "" }),
        );
    }
    if json {
        let mut summary = json!({
            "event": "summary", "outcome": Outcome::Failed, "exit": exit as u8, "message": message,
        });
        if let Error::Manifest(mistakes) = error {
            summary["mistakes"] = json!(mistakes.0);
        }
        output::json(&summary);
    }
    exit
}
