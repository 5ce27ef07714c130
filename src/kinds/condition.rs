//! A record's status in one word.

use crate::{model::Action, render::Severity};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    InSync,
    Stopped,
    /// The record has unapplied changes, and nothing is applying them.
    Pending,
    /// A task has not run with its current inputs. Reconciling does not run it; only an apply does.
    Due,
    Scaling,
    Changing(Action),
    Waiting(String),
    Drifted(String),
    Unknown(String),
    Unhealthy(String),
    /// The record is applied, but some of its processes are unhealthy or report a warning.
    Degraded(String),
    /// Some of its users' requests fail or are slow.
    Failing(String),
    /// Its users are not served.
    Down(String),
    Interrupted,
    /// A step was interrupted and no read can determine its outcome. Holds advice for the operator.
    Undecided(String),
    /// The record was removed, but deleting its resource has not succeeded yet.
    Undeleted,
    NoTargets,
    Failed(String),
}

impl Condition {
    pub fn word(&self) -> &'static str {
        match self {
            Self::InSync => "in sync",
            Self::Stopped => "stopped",
            Self::Pending | Self::Due => "pending",
            Self::Scaling => "scaling",
            Self::Changing(action) => action.ongoing(),
            Self::Waiting(_) => "waiting",
            Self::Drifted(_) => "drifted",
            Self::Unknown(_) => "unknown",
            Self::Unhealthy(_) => "unhealthy",
            Self::Degraded(_) | Self::Failing(_) => "degraded",
            Self::Down(_) => "down",
            Self::Interrupted => "interrupted",
            Self::Undecided(_) => "undecided",
            Self::Undeleted => "undeleted",
            Self::NoTargets => "no targets",
            Self::Failed(_) => "failed",
        }
    }

    pub fn detail(&self) -> Option<&str> {
        match self {
            Self::Waiting(why)
            | Self::Drifted(why)
            | Self::Unknown(why)
            | Self::Unhealthy(why)
            | Self::Degraded(why)
            | Self::Failing(why)
            | Self::Down(why)
            | Self::Undecided(why)
            | Self::Failed(why) => Some(why),
            Self::NoTargets => Some("the route lists no balancer"),
            Self::Undeleted => Some(
                "the delete has not succeeded; reconcile retries it, and apply restores the record",
            ),
            Self::Pending => Some("has unapplied changes; reconcile applies them"),
            Self::Due => Some("not run with these inputs; run `trueup apply`"),
            Self::Interrupted => {
                Some("a step was interrupted; reconcile checks its outcome and finishes it")
            }
            _ => None,
        }
    }

    pub fn severity(&self) -> Severity {
        match self {
            Self::InSync => Severity::Good,
            Self::Stopped => Severity::Faint,
            Self::Scaling | Self::Changing(_) => Severity::Busy,
            Self::Pending
            | Self::Due
            | Self::Undeleted
            | Self::NoTargets
            | Self::Waiting(_)
            | Self::Drifted(_)
            | Self::Degraded(_)
            | Self::Unknown(_) => Severity::Warning,
            Self::Unhealthy(_)
            | Self::Failing(_)
            | Self::Down(_)
            | Self::Interrupted
            | Self::Undecided(_)
            | Self::Failed(_) => Severity::Bad,
        }
    }
}
