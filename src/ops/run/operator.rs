//! The person or script on whose behalf an operation runs.

use async_trait::async_trait;
use tokio::sync::watch;

use crate::{
    model::{Operation, StepReport},
    ops::{plan::preview::Preview, stack::error::Result},
};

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

/// The operator of an operation that asks nothing and reports no steps.
pub struct Unattended;

#[async_trait]
impl Operator for Unattended {
    fn is_asked(&self) -> bool {
        false
    }

    async fn confirm(&self, _: Question) -> Result<()> {
        Ok(())
    }

    fn begun(&self, _: watch::Receiver<Operation>) {}
}
