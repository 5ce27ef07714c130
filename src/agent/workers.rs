//! Runs slow I/O outside the scheduler's rounds, so that a hung server delays nothing else.
//!
//! Each key has one worker, which runs one job at a time. A controller sets the worker's desired
//! state in every round and reads its status. A job starts when the desired state has changed, or
//! when the pause that the last job asked for is over.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::{
    sync::{Notify, oneshot},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use crate::os::clock;

/// What a worker knows from its jobs so far. `D` is the desired state.
pub trait Status<D> {
    type Outcome: Send + 'static;

    /// Whether a job writes, and so must finish. A job that only reads is aborted when the desired
    /// state changes or the worker is dropped.
    const WRITES: bool;

    /// Takes in the outcome of the job that worked on `desired`.
    fn record(&mut self, desired: &D, outcome: Self::Outcome) -> Next;
}

/// When the next job starts, if the desired state stays the same.
pub enum Next {
    /// At once, because this job had no result.
    Again,
    After(Duration),
    /// After a pause that doubles with each such job in a row.
    BackOff {
        first: Duration,
        longest: Duration,
    },
    When(BoxFuture<'static, ()>),
    Never,
}

/// The scheduler's view of a set of workers.
pub trait WorkerSet {
    /// Records the outcomes of finished jobs. Statuses change only here, between rounds.
    fn collect(&mut self);

    /// Called before a full round.
    fn mark_unused(&mut self);

    /// Called after a full round: drops the workers that it did not use.
    fn drop_unused(&mut self);
}

pub struct Workers<K, D, S: Status<D>> {
    pub all: BTreeMap<K, Worker<D, S>>,
    wake: Arc<Notify>,
}

pub struct Worker<D, S: Status<D>> {
    pub desired: D,
    pub status: S,
    pub is_used: bool,
    /// The desired state of the last job that had a result.
    answered: Option<D>,
    activity: Activity<D, S::Outcome>,
    failures: u32,
    wake: Arc<Notify>,
}

enum Activity<D, T> {
    Due,
    Running(D, Task<T>),
    Pausing(Task<()>),
    Idle,
}

/// A task that wakes the scheduler once its result can be read.
struct Task<T> {
    result: oneshot::Receiver<T>,
    _handle: AbortOnDropHandle<()>,
}

impl<T: Send + 'static> Task<T> {
    fn spawn(wake: &Arc<Notify>, work: impl Future<Output = T> + Send + 'static) -> Self {
        let ((sender, result), wake) = (oneshot::channel(), wake.clone());
        let handle = tokio::spawn(async move {
            let _ = sender.send(work.await);
            wake.notify_one();
        });
        Self { result, _handle: AbortOnDropHandle::new(handle) }
    }
}

impl<K: Ord, D: PartialEq, S: Status<D>> Workers<K, D, S> {
    pub fn new(wake: &Arc<Notify>) -> Self {
        Self { all: BTreeMap::new(), wake: wake.clone() }
    }

    /// Sets a worker's desired state. A new worker starts with the status from `first`.
    pub fn want(&mut self, key: K, desired: D, first: impl FnOnce() -> S) -> &mut Worker<D, S>
    where
        D: Clone,
    {
        let worker = self.all.entry(key).or_insert_with(|| Worker {
            desired: desired.clone(),
            status: first(),
            is_used: true,
            answered: None,
            activity: Activity::Due,
            failures: 0,
            wake: self.wake.clone(),
        });
        if !S::WRITES && worker.desired != desired {
            (worker.activity, worker.answered) = (Activity::Due, None);
        }
        (worker.desired, worker.is_used) = (desired, true);
        worker
    }
}

impl<D: PartialEq, S: Status<D>> Worker<D, S> {
    /// Whether the status is the answer to the current desired state.
    pub fn is_current(&self) -> bool {
        self.answered.as_ref() == Some(&self.desired)
    }

    pub fn answered(&self) -> Option<&D> {
        self.answered.as_ref()
    }

    /// Returns the desired state that the running job is working on.
    pub fn running(&self) -> Option<&D> {
        if let Activity::Running(desired, _) = &self.activity { Some(desired) } else { None }
    }

    /// Starts the job if one is needed and none is running.
    pub fn start_if_due<F>(&mut self, job: impl FnOnce(D, &mut S) -> F)
    where
        D: Clone,
        F: Future<Output = S::Outcome> + Send + 'static,
    {
        let is_due = matches!(self.activity, Activity::Due) || !self.is_current();
        if is_due && self.running().is_none() {
            let task = Task::spawn(&self.wake, job(self.desired.clone(), &mut self.status));
            self.activity = Activity::Running(self.desired.clone(), task);
        }
    }

    fn collect(&mut self) {
        let pause = |duration| Activity::Pausing(Task::spawn(&self.wake, sleep(duration)));
        self.activity = match std::mem::replace(&mut self.activity, Activity::Due) {
            Activity::Pausing(mut task) => match task.result.try_recv() {
                Ok(()) => Activity::Due,
                Err(_) => Activity::Pausing(task),
            },
            Activity::Running(desired, mut task) => {
                let Ok(outcome) = task.result.try_recv() else {
                    return self.activity = Activity::Running(desired, task);
                };
                let failures = self.failures;
                let (next, failures) = match self.status.record(&desired, outcome) {
                    Next::Again => return,
                    Next::After(duration) => (pause(duration), 0),
                    Next::BackOff { first, longest } => {
                        (pause(clock::back_off(failures, first, longest)), failures + 1)
                    }
                    Next::When(event) => (Activity::Pausing(Task::spawn(&self.wake, event)), 0),
                    Next::Never => (Activity::Idle, 0),
                };
                (self.answered, self.failures) = (Some(desired), failures);
                next
            }
            unchanged => unchanged,
        };
    }
}

impl<K: Ord, D: PartialEq, S: Status<D>> WorkerSet for Workers<K, D, S> {
    fn collect(&mut self) {
        self.all.values_mut().for_each(Worker::collect);
    }

    fn mark_unused(&mut self) {
        self.all.values_mut().for_each(|worker| worker.is_used = false);
    }

    fn drop_unused(&mut self) {
        self.all.retain(|_, worker| worker.is_used || (S::WRITES && worker.running().is_some()));
    }
}
