//! Runs the console's own operations as tasks, and relays their prompts and progress.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{oneshot, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Context, UPDATE_INTERVAL};
use crate::{
    console::{message::Message, state::JobId},
    model::{Operation, Verb},
    ops::{self, Error, Operator, Question, Request, Summary, state},
    render::Severity,
};

/// How long running steps get to finish when the console exits. The next operation resolves any
/// that are interrupted.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(1200);

#[derive(Default)]
pub struct OperationTasks {
    running: BTreeMap<JobId, (Arc<OperationTask>, JoinHandle<()>)>,
    /// The `written` token of the latest scale request. Each is stored before the next starts,
    /// because the next may build on it.
    last_count: Option<CancellationToken>,
}

struct OperationTask {
    context: Arc<Context>,
    job: JobId,
    confirmed: bool,
    cancel: CancellationToken,
    /// Cancelled once the operation's change is stored, or can no longer be.
    written: CancellationToken,
    answer: Mutex<Option<oneshot::Sender<bool>>>,
    reporter: Mutex<Option<JoinHandle<()>>>,
}

impl OperationTasks {
    pub fn start(&mut self, context: Arc<Context>, job: JobId, request: Request, confirmed: bool) {
        self.running.retain(|_, (_, handle)| !handle.is_finished());
        let (cancel, written) = Default::default();
        let (answer, reporter) = Default::default();
        let task =
            Arc::new(OperationTask { context, job, confirmed, cancel, written, answer, reporter });
        let is_count = request.verb() == Verb::Scale;
        let before = is_count.then(|| self.last_count.replace(task.written.clone())).flatten();
        let own = task.clone();
        own.context.running_operations.fetch_add(1, Ordering::SeqCst);
        let handle = tokio::spawn(async move {
            if let Some(before) = before {
                own.cancel.run_until_cancelled(before.cancelled()).await;
            }
            let result = own.perform(&request).await;
            own.context.running_operations.fetch_sub(1, Ordering::SeqCst);
            own.written.cancel();
            // The last progress message must arrive before `Finished`.
            let reporter = own.reporter.lock().take();
            join_all(reporter).await;
            own.context.send(Message::Finished(job, Box::new(result))).await;
        });
        self.running.insert(job, (task, handle));
    }

    pub fn answer(&self, job: JobId, yes: bool) {
        if let Some(answer) = self.running.get(&job).and_then(|(task, _)| task.answer.lock().take())
        {
            let _ = answer.send(yes);
        }
    }

    pub fn cancel(&self, job: JobId) {
        self.running.get(&job).into_iter().for_each(|(task, _)| task.cancel.cancel());
    }

    pub async fn shut_down(mut self) {
        self.running.values().for_each(|(task, _)| task.cancel.cancel());
        let _ = timeout(
            SHUTDOWN_TIMEOUT,
            join_all(self.running.values_mut().map(|(_, handle)| handle)),
        )
        .await;
        self.running.values().for_each(|(_, handle)| handle.abort());
    }
}

impl OperationTask {
    async fn perform(self: &Arc<Self>, request: &Request) -> ops::Result<Summary> {
        let connection = &self.context.connection;
        let stack = match request {
            Request::Apply { .. } => connection.connect().await?,
            Request::Import(export) => {
                let (stack, set_aside) = state::open_for_import(&connection.source, export).await?;
                if let Some(path) = set_aside {
                    let told = format!("the damaged store was moved to {}", path.display());
                    self.context.send(Message::Notice(Severity::Warning, told)).await;
                }
                stack
            }
            _ => connection.stack().await?,
        };
        ops::perform(&stack, request, self.context.limits, self.clone(), self.cancel.clone()).await
    }
}

#[async_trait]
impl Operator for OperationTask {
    fn is_asked(&self) -> bool {
        !self.confirmed
    }

    fn reviews(&self) -> bool {
        true
    }

    async fn confirm(&self, question: Question) -> ops::Result<()> {
        let (sender, answer) = oneshot::channel();
        *self.answer.lock() = Some(sender);
        self.context.send(Message::Asked(self.job, Box::new(question))).await;
        if answer.await == Ok(true) { Ok(()) } else { Err(Error::Declined) }
    }

    fn begun(&self, mut operation: watch::Receiver<Operation>) {
        let (job, context, written) = (self.job, self.context.clone(), self.written.clone());
        operation.mark_changed();
        *self.reporter.lock() = Some(tokio::spawn(async move {
            while operation.changed().await.is_ok() {
                let now = Box::new(operation.borrow_and_update().clone());
                let has_ended = now.ending.is_some();
                // An operation gets its subject once its change is stored.
                if !now.subject.is_empty() {
                    written.cancel();
                }
                context.send(Message::Progress(job, now)).await;
                if has_ended {
                    break;
                }
                sleep(2 * UPDATE_INTERVAL).await;
            }
        }));
    }
}
