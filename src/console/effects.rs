//! All of the console's I/O. Each effect runs as a task and answers with messages, so no key waits.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc::UnboundedSender, oneshot, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{state::JobId, update::Message};
use crate::{
    engine::Limits,
    model::{Operation, Revision},
    ops::{self, Error, Operator, Question, Request, Stack},
    store::keys,
};

/// The shortest pause between two updates from one source, however fast it changes.
const BREATHER: Duration = Duration::from_millis(12);
/// For which steps in flight may finish when the console quits. The next operation settles the rest.
const WIND_DOWN: Duration = Duration::from_millis(1500);

#[derive(Debug, PartialEq)]
pub enum Effect {
    Perform { job: JobId, request: Request, confirmed: bool },
    Answer(JobId, bool),
    Cancel(JobId),
    Plan,
    SummonAgent,
}

pub struct Effects {
    stack: Stack,
    limits: Limits,
    messages: UnboundedSender<Message>,
    running: BTreeMap<JobId, (Arc<Seat>, JoinHandle<()>)>,
    watcher: JoinHandle<()>,
}

/// The console, as one job's operator.
struct Seat {
    job: JobId,
    confirmed: bool,
    cancel: CancellationToken,
    messages: UnboundedSender<Message>,
    answer: Mutex<Option<oneshot::Sender<bool>>>,
}

impl Effects {
    pub fn new(
        stack: Stack,
        limits: Limits,
        messages: UnboundedSender<Message>,
        revision: Revision,
    ) -> Self {
        let (mut watch, updates) =
            (stack.store.watch(&keys::everything(), revision), messages.clone());
        let watcher = tokio::spawn(async move {
            while updates.send(Message::Store(watch.next().await)).is_ok() {
                sleep(BREATHER).await;
            }
        });
        Self { stack, limits, messages, running: BTreeMap::new(), watcher }
    }

    pub fn carry_out(&mut self, effect: Effect) {
        self.running.retain(|_, (_, task)| !task.is_finished());
        let (stack, limits, messages) = (self.stack.clone(), self.limits, self.messages.clone());
        match effect {
            Effect::Perform { job, request, confirmed } => {
                let seat = Arc::new(Seat {
                    job,
                    confirmed,
                    cancel: CancellationToken::new(),
                    messages,
                    answer: Mutex::default(),
                });
                let operator = seat.clone();
                let task = tokio::spawn(async move {
                    let result = ops::perform(
                        &stack,
                        &request,
                        limits,
                        operator.clone(),
                        operator.cancel.clone(),
                    )
                    .await;
                    let _ = operator.messages.send(Message::Finished(job, Box::new(result)));
                });
                self.running.insert(job, (seat, task));
            }
            Effect::Answer(job, yes) => {
                if let Some(answer) =
                    self.running.get(&job).and_then(|(seat, _)| seat.answer.lock().take())
                {
                    let _ = answer.send(yes);
                }
            }
            Effect::Cancel(job) => {
                self.running.get(&job).into_iter().for_each(|(seat, _)| seat.cancel.cancel());
            }
            Effect::Plan => drop(tokio::spawn(async move {
                drop(messages.send(Message::Planned(ops::plan(&stack, &[]).await.map(Box::new))));
            })),
            Effect::SummonAgent => drop(tokio::spawn(async move {
                if let Err(cause) = stack.summon_agent().await {
                    let _ = messages.send(Message::AgentFailed(cause));
                }
            })),
        }
    }

    pub async fn wind_down(mut self) {
        self.watcher.abort();
        self.running.values().for_each(|(seat, _)| seat.cancel.cancel());
        let _ = timeout(WIND_DOWN, join_all(self.running.values_mut().map(|(_, task)| task))).await;
        self.running.values().for_each(|(_, task)| task.abort());
    }
}

#[async_trait]
impl Operator for Seat {
    fn is_asked(&self) -> bool {
        !self.confirmed
    }

    async fn confirm(&self, question: Question) -> ops::Result<()> {
        let (sender, answer) = oneshot::channel();
        *self.answer.lock() = Some(sender);
        let _ = self.messages.send(Message::Asked(self.job, Box::new(question)));
        if answer.await == Ok(true) { Ok(()) } else { Err(Error::Declined) }
    }

    fn begun(&self, mut operation: watch::Receiver<Operation>) {
        let (job, messages) = (self.job, self.messages.clone());
        operation.mark_changed();
        tokio::spawn(async move {
            while operation.changed().await.is_ok() {
                let _ = messages
                    .send(Message::Progress(job, Box::new(operation.borrow_and_update().clone())));
                sleep(2 * BREATHER).await;
            }
        });
    }
}
