//! Plans, runs and journals steps, and reads resources. The engine does not depend on any
//! particular kind.
//!
//! [`plan`] makes every decision, from records, snapshot and observations alone. [`execute`] runs
//! the steps in parallel, and [`Journal`] is the only way in which a step changes the snapshot.

mod asking;
mod call;
mod caller;
pub mod consult;
mod decide;
mod decision;
mod dispatch;
pub mod edges;
mod execute;
mod fan_out;
pub mod graph;
pub mod identity;
mod journal;
pub mod once;
mod outcome;
mod ownership;
mod plan;
mod planned_step;
mod progress;
mod provider;
mod provider_call;
mod refresh;
pub mod resolve;
mod step;
mod step_context;
mod step_result;
#[cfg(test)]
mod tests;
pub mod verify;

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use self::dispatch::Dispatcher;
pub use self::{
    asking::answer_questions,
    call::{Before, Call, HIDDEN},
    caller::{Caller, revealed_inputs},
    decision::Cause,
    dispatch::{Remote, is_ready_on},
    execute::{Delegate, execute},
    fan_out::fan_out,
    journal::Journal,
    once::RunPolicy,
    outcome::{StepOutcome, decision_needed},
    plan::{Plan, PlanError, plan},
    planned_step::Step,
    progress::Progress,
    provider::{Applied, Editor, Fault, Method, Provider, Providers, ReadCapability},
    provider_call::{Left, ProviderAction, ProviderCall, Reply},
    refresh::{Findings, read_once, refresh},
    step_context::settle,
    step_result::StepResult,
};
use crate::{
    model::{Entry, Observation, Record, Span},
    secrets::Vault,
    store::{Session, State},
};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many steps or reads run at once.
    pub parallel: usize,
    /// How many light steps count as one.
    pub light: usize,
    /// Overrides the timeout of every step, read or target.
    pub timeout: Option<Duration>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { parallel: 32, light: 8, timeout: None }
    }
}

impl Limits {
    /// Returns the timeout from the flag, or else from the record. The entry's copy is used once
    /// the record is deleted.
    pub fn stated(&self, record: Option<&Record>, entry: Option<&Entry>) -> Option<Duration> {
        self.timeout.or_else(|| record.map_or_else(|| Some(entry?.timeout?.0), Record::timeout))
    }

    fn timeout_for(
        &self,
        provider: &dyn Provider,
        record: Option<&Record>,
        entry: Option<&Entry>,
    ) -> Duration {
        self.stated(record, entry).unwrap_or_else(|| provider.default_timeout())
    }
}

/// Runs `work` with a timeout of `limit`. The error is a message for the operator.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, String> {
    tokio::time::timeout(limit, work).await.map_err(|_| no_answer(limit))
}

fn no_answer(limit: Duration) -> String {
    format!("no answer within {}", Span(limit))
}

/// The context shared by one operation's steps and reads.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub session: &'a Session,
    pub journal: &'a Journal,
    pub providers: &'a dyn Providers,
    pub remote: Option<&'a dyn Remote>,
    pub vault: &'a Vault,
    pub progress: &'a Progress,
    pub limits: Limits,
    /// On cancellation, steps in flight finish, reads are dropped, and nothing more starts.
    pub cancel: &'a CancellationToken,
}

impl<'a> Context<'a> {
    /// `state` has the entry that says how to reach this one, if there is such an entry.
    fn caller(&self, record: Option<&Record>, entry: &Entry, state: &State) -> Dispatcher<'a> {
        let provider = self.providers.provider(entry.address.kind());
        let limit = self.limits.timeout_for(provider, record, Some(entry));
        let needs = record.map_or(&entry.dependencies, |it| &it.dependencies);
        let has_planner = provider.editor().and_then(Editor::planner).is_some();
        let caller = Caller {
            secrets: resolve::secrets_around(state, needs.iter().filter(|_| has_planner)),
            progress: Some(self.progress),
            access: resolve::access(provider, state, &entry.inputs),
            ..Caller::new(provider, self.vault, limit, self.cancel)
        };
        Dispatcher { caller, remote: self.remote, adopts: record.is_some_and(Record::adopts) }
    }

    /// Cleans up, as far as possible, after the dead owner of this entry's step.
    pub async fn abandon(&self, entry: &Entry) -> Left {
        self.caller(None, entry, &State::default()).abandon(entry).await
    }

    pub async fn read(&self, record: Option<&Record>, entry: &Entry, state: &State) -> Observation {
        self.caller(record, entry, state).read(entry).await
    }

    /// Returns the resource with this id, which the entry's interrupted create has made.
    pub async fn find_created(
        &self,
        entry: &Entry,
        id: String,
        state: &State,
    ) -> Result<Applied, String> {
        let caller = self.caller(None, entry, state).caller;
        let question = consult::Question {
            address: entry.address.clone(),
            inputs: entry.inputs.clone(),
            unknown: Vec::new(),
            start: consult::Start::Created(id),
            is_external: false,
            access: caller.access.clone(),
        };
        let answer = caller.consult(&question).await.map_err(|why| why.cause(&entry.address))?;
        let (outputs, private) = answer.current.unwrap_or_default();
        Ok(Applied { outputs, private, ..Applied::default() })
    }
}
