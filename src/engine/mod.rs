//! Plans, runs and journals steps, and reads the real things. It knows no kind by name.
//!
//! [`plan`] makes every decision, from records, snapshot and observations alone. [`execute`] runs
//! the steps in parallel, and [`Journal`] is the only way in which a step reaches the snapshot.

mod decide;
mod execute;
mod fan_out;
pub mod graph;
mod journal;
mod ownership;
mod plan;
mod progress;
mod provider;
mod recover;
mod refresh;
pub mod resolve;
mod step;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use decide::Cause;
pub use execute::{Delegate, StepResult, execute};
pub use fan_out::fan_out;
pub use journal::Journal;
pub use plan::{Plan, PlanError, Step, plan};
pub use progress::Progress;
pub use provider::{Applied, Editor, Fault, Provider, Providers};
pub use refresh::{Findings, refresh};
use tokio_util::sync::CancellationToken;

use crate::{
    model::{Record, Span},
    store::Session,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many steps or reads run at once.
    pub parallel: usize,
    /// For each step, read or target, in place of its own.
    pub timeout: Option<Duration>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { parallel: 32, timeout: None }
    }
}

impl Limits {
    fn timeout_for(&self, record: Option<&Record>) -> Duration {
        self.timeout.or_else(|| record?.timeout()).unwrap_or(DEFAULT_TIMEOUT)
    }
}

/// Gives up on `work` after `limit`, in the words that an operator is to read.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, String> {
    tokio::time::timeout(limit, work).await.map_err(|_| format!("no answer within {}", Span(limit)))
}

/// What one operation's steps and reads have in common.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub session: &'a Session,
    pub journal: &'a Journal,
    pub providers: &'a dyn Providers,
    pub progress: &'a Progress,
    pub limits: Limits,
    /// Steps in flight finish, reads are dropped, and nothing more starts.
    pub cancel: &'a CancellationToken,
}
