//! A running operation: its session, and the progress that it publishes.

pub mod confirm;
pub mod execute;
pub mod follow;
pub mod operator;
pub mod summary;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::{
    follow::Follower,
    operator::{Operator, Question},
    summary::Summary,
};
use super::{
    query::places,
    remote::Relay,
    stack::{
        Stack,
        error::{Error, Result},
        key_exchange,
    },
    write::{
        batch::{Batch, Committed},
        history_writer::{self, Ended, Written},
        secrets::SecretRecorder,
    },
};
use crate::{
    engine::{self, Context, Journal, Limits, Plan, Progress, RunPolicy, Step},
    model::{
        Action, Address, Author, Ending, Id, Operation, Outcome, Owner, StepReport, StepState,
        Verb, text,
    },
    os::clock,
    secrets::{Reader, Vault},
    store::{self, Range, Session, State, Store, StoreError, Txn, keys},
};

/// The minimum interval between writes of progress to the store.
const PUBLISH_EVERY: Duration = Duration::from_millis(40);
/// How often an operation checks whether someone else has cancelled it.
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_PAUSE: Duration = Duration::from_secs(3);
/// How many finished operations the store keeps with their steps.
const FINISHED_KEPT: usize = 24;
const FAILURES_KEPT: usize = 20;

pub struct Run<'a> {
    pub stack: &'a Stack,
    pub session: Arc<Session>,
    pub relay: Relay,
    pub progress: Progress,
    pub limits: Limits,
    pub cancel: CancellationToken,
    journal: Journal,
    operator: Arc<dyn Operator>,
    announced: CancellationToken,
    written: Mutex<Vec<Written>>,
    /// The addresses shown to the operator as deleted and recreated. Declining ends the operation,
    /// so these count as confirmed.
    recreates: Mutex<BTreeSet<Address>>,
    /// The services with `on` that the operation has waited for.
    placed_services: Mutex<BTreeSet<Address>>,
}

impl<'a> Run<'a> {
    pub async fn open(
        stack: &'a Stack,
        verb: Verb,
        limits: Limits,
        operator: Arc<dyn Operator>,
        cancel: CancellationToken,
    ) -> Result<Self> {
        let session = Arc::new(Session::open(stack.store.clone()).await?);
        let owner = Owner { actor: stack.actor.clone(), operation: session.lease() };
        let operation =
            Operation::new(owner.operation, verb, String::new(), owner.actor.clone(), clock::now());
        let listener = operator.clone();
        let progress = Progress::new(operation, move |report| listener.step(report));
        operator.begun(progress.watch());
        let journal = Journal { lease: session.lease(), owner };
        Ok(Self {
            stack,
            relay: Relay::within(stack, Some(session.clone())),
            session,
            progress,
            limits,
            cancel,
            journal,
            operator,
            announced: CancellationToken::new(),
            written: Mutex::default(),
            recreates: Mutex::default(),
            placed_services: Mutex::default(),
        })
    }

    /// Returns the current secrets.
    pub async fn vault(&self) -> Result<Vault> {
        self.stack.vault(Reader::Command).await
    }

    /// Returns the current secrets with a key, which steps need to encrypt their outputs. If the
    /// stack's key is unavailable, the stack gets a new one.
    pub async fn keyed_vault(&self) -> Result<Vault> {
        loop {
            let vault = self.vault().await?;
            if !vault.keys.is_missing() {
                key_exchange::offer(self.stack, &vault.keys).await;
                return Ok(vault);
            }

            let mut txn = Txn::default();
            SecretRecorder::open(self.stack, []).await?.note(&mut txn, &[]).await?;
            let _ = self.session.commit(txn).await?;
        }
    }

    pub fn author(&self) -> Author {
        let Owner { actor, operation } = self.journal.owner.clone();
        Author { operation, verb: self.progress.watch().borrow().verb, actor, at: clock::now() }
    }

    /// Commits a batch. Returns `None` if the store had changed and nothing was written.
    pub async fn commit(&self, batch: Batch) -> Result<Option<Committed>> {
        let written: Vec<_> = batch.written().cloned().collect();
        let committed = batch.commit(&self.session).await?;
        self.written.lock().extend(written.into_iter().filter(|_| committed.is_some()));
        Ok(committed)
    }

    /// Makes the summary list the service's status on each of its hosts and clusters.
    pub fn report_placements(&self, service: &Address) {
        self.placed_services.lock().insert(service.clone());
    }

    pub fn context<'b>(&'b self, vault: &'b Vault) -> Context<'b> {
        Context {
            vault,
            session: &self.session,
            journal: &self.journal,
            providers: &*self.stack.kinds,
            remote: Some(&self.relay),
            progress: &self.progress,
            limits: self.limits,
            cancel: &self.cancel,
        }
    }

    pub fn store(&self) -> &dyn Store {
        &*self.stack.store
    }

    pub fn describe(&self, subject: String) {
        self.progress.edit(|operation| operation.subject = subject);
    }

    /// Starts publishing the operation. Until this is called, it leaves no trace in the store.
    pub fn announce(&self) {
        self.announced.cancel();
    }

    /// Runs work that may pull or build images. That can be cancelled, and is published once it starts.
    pub async fn fetching<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut operation = self.progress.watch();
        let publish = async {
            drop(operation.wait_for(|it| !it.active.is_empty()).await);
            self.announce();
            self.cancel.cancelled().await;
        };
        tokio::select! {
            result = work => result,
            () = publish => Err(Error::Declined),
        }
    }

    pub fn asks(&self) -> bool {
        self.operator.is_asked()
    }

    pub fn reviews(&self) -> bool {
        self.asks() && self.operator.reviews()
    }

    pub fn prunes(&self) -> bool {
        self.operator.prunes()
    }

    /// Refuses an unconfirmed plan that would delete and recreate a resource, unless `--prune` was
    /// given. A replacement that is only discovered later is refused by its step.
    pub fn refuse_if_recreates(&self, plan: &Plan) -> Result<()> {
        match confirm::addresses_where(plan, Step::recreates) {
            remade if remade.is_empty() || self.prunes() => Ok(()),
            remade => Err(Error::Invalid(format!(
                "this would delete {remade}, with all its data, and recreate it; to delete without a prompt, add --prune"
            ))),
        }
    }

    pub fn may_recreate(&self, address: &Address) -> bool {
        self.prunes() || self.recreates.lock().contains(address)
    }

    pub async fn confirm(&self, question: Question) -> Result<()> {
        if !self.asks() {
            return Ok(());
        }
        let recreates = question.preview.steps.iter().filter(|step| step.loses_data);
        self.recreates.lock().extend(recreates.map(|step| step.address.clone()));
        let answer = self.cancel.run_until_cancelled(self.operator.confirm(question)).await;
        // Time spent at the prompt does not count as the operation's.
        if !self.announced.is_cancelled() {
            self.progress.edit(|operation| operation.started = clock::now());
        }
        answer.unwrap_or(Err(Error::Declined))
    }

    pub fn plan(
        &self,
        state: &State,
        scope: &BTreeSet<Address>,
        policy: RunPolicy,
    ) -> Result<Plan, engine::PlanError> {
        engine::plan(state, &*self.stack.kinds, scope, policy)
    }

    /// Makes the plan exact where only a provider can, by asking it.
    pub async fn with_answers(
        &self,
        plan: Plan,
        state: &State,
        scope: &BTreeSet<Address>,
    ) -> Result<Plan> {
        if plan.questions.is_empty() {
            return Ok(plan);
        }
        let secrets = scope
            .iter()
            .filter_map(|it| state.records.get(it))
            .flat_map(|it| it.value.secrets.keys());
        let vault = SecretRecorder::open(self.stack, secrets.collect::<Vec<_>>()).await?.vault;
        let asking = engine::answer_questions(
            plan,
            (state, scope),
            &*self.stack.kinds,
            (&vault, self.limits),
        );
        Ok(self.cancel.run_until_cancelled(Box::pin(asking)).await.ok_or(Error::Declined)??)
    }

    pub async fn execute(
        &self,
        plan: &Plan,
        state: &State,
        follower: &Follower<'_>,
        summary: &mut Summary,
    ) -> Result<()> {
        let makes = |step: &Step| !step.delegated && step.action != Action::Delete;
        let vault = if plan.steps.iter().any(makes) {
            self.keyed_vault().await?
        } else {
            self.vault().await?
        };
        self.stack.kinds.pool.forget_failures();
        let results = engine::execute(self.context(&vault), plan, state, follower).await;
        summary.count(plan, results);
        if self.cancel.is_cancelled() {
            let is_left = |it: &Step| it.delegated && summary.passed_over.contains_key(&it.address);
            let left = confirm::addresses_where(plan, is_left);
            summary.warnings.extend((!left.is_empty()).then(|| format!(
                "the records are stored, so the agent still converges {left} once nothing blocks it"
            )));
        }
        if self.session.has_hit_full_disk() && summary.skipped > 0 {
            summary.warnings.push("the disk is full, so no more steps were started".to_owned());
        }
        Ok(())
    }

    /// Runs the work while publishing its progress, then records how it ended.
    pub async fn run_to_end(&self, work: BoxFuture<'_, Result<Summary>>) -> Result<Summary> {
        let done = CancellationToken::new();
        let work = async {
            let _done = done.clone().drop_guard();
            work.await
        };
        let (mut result, (), canceller) = tokio::join!(
            work,
            self.publish(&done),
            done.run_until_cancelled(self.watch_for_cancel())
        );
        if let Ok(summary) = &mut result {
            summary.warnings.extend(
                canceller.flatten().map(|actor| format!("cancelled by {actor} from a console")),
            );
            summary.warnings.extend(self.progress.take_warnings());
            let placed_services = std::mem::take(&mut *self.placed_services.lock());
            for (service, row) in places::of_all(self.stack, &placed_services).await {
                summary.add_place(service, row);
            }
            summary.conclude(self.progress.snapshot().verb, self.cancel.is_cancelled());
            summary.id = Some(self.session.lease());
            summary.is_reversible = self.written.lock().iter().any(|written| written.is_deploy);
        }
        let ended = ended(&result);
        let verdict = history_writer::verdict(ended.outcome, &ended.message);
        self.progress.edit(|operation| {
            let (outcome, message) = (verdict.outcome, verdict.message.unwrap_or_default());
            operation.active.clear();
            if let Ok(summary) = &result {
                add_failures(operation, summary);
            }
            operation.ending = Some(Ending { at: clock::now(), outcome, message });
        });
        // The work itself is already stored, so failing to write its history does not fail the
        // operation.
        let is_unreachable = matches!(result, Err(Error::Store(StoreError::Unreachable { .. })));
        if self.announced.is_cancelled() && !is_unreachable {
            let written = std::mem::take(&mut *self.written.lock());
            let author = Author { at: self.progress.snapshot().started, ..self.author() };
            let _ = history_writer::conclude(&self.session, author, &written, &ended).await;
            if let Ok(txn) = store_finished(self.store(), &self.progress.snapshot()).await {
                let _ = self.session.commit(txn).await;
            }
        }
        if !is_unreachable {
            self.session.close().await;
        }
        let changes = !matches!(self.progress.snapshot().verb, Verb::Refresh | Verb::Check);
        if let Ok(summary) = &mut result
            && changes
        {
            summary.warnings.extend(self.stack.ensure_agent().await.err());
        }
        result
    }

    /// Waits until the operation is cancelled. Returns who cancelled it, if that was someone else.
    async fn watch_for_cancel(&self) -> Option<String> {
        let other = self.cancel.run_until_cancelled(self.await_canceller()).await;
        self.cancel.cancel();
        self.progress.edit(|operation| operation.cancelled = true);
        other
    }

    async fn await_canceller(&self) -> String {
        self.announced.cancelled().await;
        let key = keys::cancel(self.session.lease());
        let mut began = Instant::now();
        loop {
            sleep(self.pause(CANCEL_POLL_INTERVAL, began)).await;
            began = Instant::now();
            if let Ok(Some(actor)) = store::read(self.store(), &key).await {
                return actor.value;
            }
        }
    }

    async fn publish(&self, done: &CancellationToken) {
        let mut operation = self.progress.watch();
        operation.mark_changed();
        done.run_until_cancelled(self.announced.cancelled()).await;
        let mut published = None;
        while done.run_until_cancelled(operation.changed()).await.is_some() {
            let (now, began) = (operation.borrow_and_update().clone(), Instant::now());
            if published.as_ref() != Some(&now) {
                let (mut txn, lease) = (Txn::default(), self.session.lease());
                txn.put_leased(lease, keys::operation(lease), &now);
                published = self.session.commit(txn).await.ok().map(|_| now);
            }
            done.run_until_cancelled(sleep(self.pause(PUBLISH_EVERY, began))).await;
        }
    }

    /// Returns the pause between store calls that only serve observers. A shared store that was
    /// slow since `began` gets a longer one.
    fn pause(&self, least: Duration, began: Instant) -> Duration {
        if self.stack.here.shared { (10 * began.elapsed()).clamp(least, MAX_PAUSE) } else { least }
    }
}

fn ended(result: &Result<Summary>) -> Ended<'_> {
    let (outcome, message) = match result {
        Ok(summary) => (summary.outcome, summary.message.clone()),
        Err(Error::Declined) => (Outcome::Cancelled, "declined".to_owned()),
        Err(error) => (Outcome::Failed, error.to_string()),
    };
    Ended {
        outcome,
        message,
        is_complete: result.is_ok(),
        unsuccessful: result.as_ref().map(Summary::unsuccessful).unwrap_or_default(),
        touched: result.iter().flat_map(|summary| &summary.touched).collect(),
    }
}

/// Adds failures that came from no step, such as a service that never converged, so that observers
/// see them too.
fn add_failures(operation: &mut Operation, summary: &Summary) {
    let now = clock::now();
    let action = if matches!(operation.verb, Verb::Refresh | Verb::Check) {
        Action::Read
    } else {
        Action::Update
    };
    for failure in summary.failures.iter().take(FAILURES_KEPT) {
        if operation.recent.iter().all(|it| it.address != failure.address || it.note.is_none()) {
            let step = StepReport::running(failure.address.clone(), action, operation.started);
            let note = Some(text::shorten(&failure.error, StepReport::MAX_NOTE_CHARS));
            operation.recent.push_back(step.ended(StepState::Failed, now, note));
            operation.logged += 1;
        }
    }
}

/// Asks another process to cancel its operation. The request expires with that operation.
pub async fn cancel(stack: &Stack, operation: Id) -> Result<()> {
    let mut txn = Txn::default();
    txn.put_leased(operation, keys::cancel(operation), &stack.actor);
    match stack.store.commit(Arc::new(txn)).await {
        Ok(_) | Err(StoreError::LeaseEnded) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Returns a transaction that stores a finished operation and drops the oldest ones.
pub async fn store_finished(store: &dyn Store, finished: &Operation) -> store::Result<Txn> {
    #[derive(serde::Deserialize)]
    struct Head {
        ending: Option<serde::de::IgnoredAny>,
    }
    let mut kept = store.list(&[Range::prefix(keys::OPERATIONS)]).await?.items;
    kept.sort_by_key(|item| std::cmp::Reverse(item.revision));
    let mut txn = Txn::default();
    for old in kept.into_iter().skip(FINISHED_KEPT) {
        if old.decode::<Head>()?.ending.is_some() {
            txn.remove(old.key);
        }
    }
    txn.put(keys::operation(finished.id), finished);
    Ok(txn)
}
