//! The operations shared by the console and the command line.

mod apply;
mod change;
mod chronicle;
mod condition;
mod draft;
mod edit;
mod error;
mod follow;
mod guard;
mod history;
mod hosts;
pub mod init;
mod instances;
mod interruption;
pub mod key_exchange;
mod launch_check;
mod lines;
mod logs;
mod look;
mod lookup;
mod migration;
mod one_off;
mod overrides;
mod parts;
mod places;
mod preview;
mod proposal;
mod realise;
mod reconcile;
mod records;
pub mod remote;
mod remove;
mod renames;
mod restart_failure;
mod restarts;
mod review;
mod run;
mod scaling;
mod secrets;
mod sharing;
mod source;
mod stack;
mod staging;
pub mod state;
mod status;
mod summary;
mod summon;
mod targets;
mod tasks;
mod tone;
mod undo;
mod unit;
mod upgrade;

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::FutureExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use self::{
    condition::Condition,
    draft::{Collision, Draft},
    edit::{Assignment, Count, Edit},
    error::{Error, Result},
    guard::{Guard, HASH_PREFIX, RecordView},
    history::{Event, history},
    instances::{InstanceView, instances, ready, surroundings},
    interruption::Interruption,
    lines::changed_lines,
    logs::{LogLine, logs},
    lookup::{get, pick, split_index},
    one_off::one_off,
    overrides::{Override, Variable, overrides, variables},
    places::{HostState, HostStatus, PlaceRow, places},
    preview::{Preview, last_deploys},
    proposal::{Intent, Setting, plan},
    run::{cancel, keep_finished},
    scaling::scaling,
    source::Source,
    stack::Stack,
    status::{Status, status},
    summary::Summary,
    summon::{own_agent, wants_agent},
    tasks::TaskStatus,
    tone::{Tone, process_tone, step_style},
    undo::{LAST as LAST_DEPLOY, is_deploy},
    unit::unit,
};
use crate::{
    engine::Limits,
    model::{Operation, Revision, StepReport, Verb},
};

#[cfg(test)]
pub use history::{EventKind, Standing};

/// An operation to perform. Names are as the operator typed them, either addresses or bare names.
/// An empty list means all records.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Apply {
        intent: Intent,
        /// The hash of the plan that the operator has reviewed. It counts as their confirmation.
        reviewed: Option<String>,
    },
    Change {
        name: String,
        edit: Edit,
        guard: Guard,
    },
    Delete {
        names: Vec<String>,
        guard: Guard,
    },
    Destroy,
    Refresh {
        names: Vec<String>,
        check: bool,
    },
    Reconcile {
        names: Vec<String>,
        check: bool,
    },
    Rollback {
        name: String,
        to: Option<Revision>,
        guard: Guard,
    },
    /// Rolls back a whole operation, given by a prefix of its id or as [`LAST_DEPLOY`].
    Undo {
        operation: String,
    },
    Import(Arc<state::Export>),
    Resolve {
        name: String,
        finding: state::Finding,
    },
    Forget {
        name: String,
        only_old: bool,
    },
}

impl Request {
    pub fn verb(&self) -> Verb {
        match self {
            Self::Apply { .. } => Verb::Apply,
            Self::Change { edit, .. } => edit.verb(),
            Self::Delete { .. } => Verb::Delete,
            Self::Destroy => Verb::Destroy,
            Self::Refresh { check: true, .. } | Self::Reconcile { check: true, .. } => Verb::Check,
            Self::Refresh { .. } => Verb::Refresh,
            Self::Reconcile { .. } => Verb::Reconcile,
            Self::Rollback { .. } | Self::Undo { .. } => Verb::Rollback,
            Self::Import(_) => Verb::Import,
            Self::Resolve { .. } => Verb::Resolve,
            Self::Forget { .. } => Verb::Forget,
        }
    }
}

/// A prompt that the operator must confirm before the operation continues.
#[derive(Clone, Debug)]
pub struct Question {
    pub prompt: String,
    pub preview: Preview,
}

/// The person or script that requested an operation.
#[async_trait]
pub trait Operator: Send + Sync {
    /// Returns `false` if all prompts were confirmed in advance.
    fn is_asked(&self) -> bool;

    /// Returns whether deletes were allowed in advance.
    fn prunes(&self) -> bool {
        false
    }

    /// Returns whether to also prompt before a rollback, a replacement or stopping a service's last
    /// instance.
    fn reviews(&self) -> bool {
        false
    }

    /// Prompts the operator. Returns `Ok` only if they confirm.
    async fn confirm(&self, question: Question) -> Result<()>;

    /// Called once, with the operation's progress.
    fn begun(&self, operation: watch::Receiver<Operation>);

    /// Called for every step that starts, waits or ends, the agent's included.
    fn step(&self, _report: &StepReport) {}
}

/// Performs a request and waits for it to finish. Failed steps are listed in the summary; an error
/// means that the operation as a whole could not continue.
pub async fn perform(
    stack: &Stack,
    request: &Request,
    limits: Limits,
    operator: Arc<dyn Operator>,
    cancel: CancellationToken,
) -> Result<Summary> {
    if !matches!(request.verb(), Verb::Import | Verb::Check) {
        stack.refuse_if_moving(request.verb() == Verb::Apply).await?;
    }
    if request.verb() != Verb::Check {
        stack.refuse_if_other_stack().await?;
    }
    if !matches!(request.verb(), Verb::Refresh | Verb::Check) {
        stack.refuse_if_copy().await?;
        stack.follow_link(request.verb())?;
    }
    let run = run::Run::open(stack, request.verb(), limits, operator, cancel).await?;
    let unguarded = Guard::default();
    let work = match request {
        Request::Apply { intent, reviewed } => {
            apply::apply(&run, intent, reviewed.as_deref()).boxed()
        }
        Request::Change { name, edit, guard } => change::change(&run, name, edit, guard).boxed(),
        Request::Delete { names, guard } => remove::remove(&run, Some(names), guard).boxed(),
        Request::Destroy => remove::remove(&run, None, &unguarded).boxed(),
        Request::Refresh { names, check } => reconcile::refresh(&run, names, *check).boxed(),
        Request::Reconcile { names, check: true } => reconcile::check(&run, names).boxed(),
        Request::Reconcile { names, check: false } => reconcile::reconcile(&run, names).boxed(),
        Request::Rollback { name, to, guard } => change::rollback(&run, name, *to, guard).boxed(),
        Request::Undo { operation } => undo::undo(&run, operation).boxed(),
        Request::Import(export) => state::import(&run, export).boxed(),
        Request::Resolve { name, finding } => state::resolve(&run, name, finding).boxed(),
        Request::Forget { name, only_old } => state::forget(&run, name, *only_old).boxed(),
    };
    let changes = !matches!(request.verb(), Verb::Refresh | Verb::Check);
    let upgraded = async {
        if changes {
            upgrade::upgrade(&run).await?;
        }
        work.await
    };
    run.run_to_end(upgraded.boxed()).await
}
