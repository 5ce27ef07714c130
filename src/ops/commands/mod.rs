//! The commands that change or run something, and the modules that help them. [`perform`] is the
//! entry point for those that change the stack.

pub mod apply;
pub mod change;
pub mod destroy;
pub mod explain;
pub mod hosts;
pub mod init;
pub mod promote;
pub mod reconcile;
pub mod remove;
pub mod renames;
pub mod restart_outcome;
pub mod run_task;
pub mod secret;
pub mod state;
pub mod undo;
pub mod unit;
pub mod upgrade;

use std::sync::Arc;

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use self::remove::Removal;
use super::{
    plan::proposal::Intent,
    run::{self, operator::Operator, summary::Summary},
    stack::{Stack, error::Result, guard::Guard},
    write::edit::Edit,
};
use crate::{
    engine::Limits,
    model::{Revision, Verb},
};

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
    Destroy {
        volumes: bool,
    },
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
    /// Rolls back a whole operation, given by a prefix of its id or as [`undo::LAST`].
    Undo {
        operation: String,
    },
    Promote {
        name: String,
    },
    /// Runs a task now or, with `cancel`, stops its runs.
    Run {
        name: String,
        cancel: bool,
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
            Self::Destroy { .. } => Verb::Destroy,
            Self::Refresh { check: true, .. } | Self::Reconcile { check: true, .. } => Verb::Check,
            Self::Refresh { .. } => Verb::Refresh,
            Self::Reconcile { .. } => Verb::Reconcile,
            Self::Rollback { .. } | Self::Undo { .. } => Verb::Rollback,
            Self::Promote { .. } => Verb::Promote,
            Self::Run { .. } => Verb::Run,
            Self::Import(_) => Verb::Import,
            Self::Resolve { .. } => Verb::Resolve,
            Self::Forget { .. } => Verb::Forget,
        }
    }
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
    let _providers = stack.kinds.pool.enter();
    let run = run::Run::open(stack, request.verb(), limits, operator, cancel).await?;
    let work = match request {
        Request::Apply { intent, reviewed } => {
            apply::apply(&run, intent, reviewed.as_deref()).boxed()
        }
        Request::Change { name, edit, guard } => change::change(&run, name, edit, guard).boxed(),
        Request::Delete { names, guard } => {
            remove::remove(&run, Removal::Records(names, guard)).boxed()
        }
        Request::Destroy { volumes } => destroy::destroy(&run, *volumes).boxed(),
        Request::Refresh { names, check } => reconcile::refresh(&run, names, *check).boxed(),
        Request::Reconcile { names, check: true } => reconcile::check(&run, names).boxed(),
        Request::Reconcile { names, check: false } => reconcile::reconcile(&run, names).boxed(),
        Request::Rollback { name, to, guard } => change::rollback(&run, name, *to, guard).boxed(),
        Request::Undo { operation } => undo::undo(&run, operation).boxed(),
        Request::Promote { name } => promote::promote(&run, name).boxed(),
        Request::Run { name, cancel: false } => run_task::run_task(&run, name).boxed(),
        Request::Run { name, cancel: true } => run_task::cancel_runs(&run, name).boxed(),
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
