//! Jobs: the operations that this console has started.

use super::{Console, Dialog, Editing, Effect, effect::JobId};
use crate::{
    kinds::route,
    model::{Address, Id, Operation, Record, TargetReport},
    ops::Request,
};

/// How many of its finished jobs the console keeps showing.
const KEPT: usize = 16;

pub struct Job {
    pub request: Request,
    /// Newer than the store's copy. A check is not stored, so this is its only copy.
    pub operation: Option<Operation>,
    /// The edit that started this job, kept until the change is stored.
    pub editing: Option<Editing>,
    /// The key press count when the job started. If it has grown since, the operator has moved on.
    pub keys: u64,
    pub finished: bool,
}

impl Console {
    /// Starts a job. If `confirmed` is set, the operation does not ask for confirmation.
    pub fn perform(&mut self, request: Request, confirmed: bool) -> JobId {
        let job = self.jobs.last_key_value().map_or(0, |(last, _)| last + 1);
        if self.jobs.len() >= KEPT
            && let Some((&oldest, _)) = self.jobs.iter().find(|(_, job)| job.finished)
        {
            self.jobs.remove(&oldest);
        }
        let started = Job {
            request: request.clone(),
            operation: None,
            editing: None,
            keys: self.keys_pressed,
            finished: false,
        };
        self.jobs.insert(job, started);
        self.effects.push(Effect::Perform { job, request, confirmed });
        job
    }

    /// Shows a job's dialog. If keys were pressed since the job started, waits for a pause in
    /// typing, so that the dialog does not take a key meant for the panes.
    pub fn raise(&mut self, job: JobId, dialog: Dialog) {
        // A question is about the present.
        self.return_to_now();
        let is_expected = self.jobs.get(&job).is_some_and(|job| job.keys == self.keys_pressed);
        if is_expected { &mut self.dialogs } else { &mut self.deferred_dialogs }.push_back(dialog);
    }

    pub fn is_asking(&self, job: JobId) -> bool {
        self.dialogs
            .iter()
            .chain(&self.deferred_dialogs)
            .any(|dialog| dialog.waiting_job() == Some(job))
    }

    pub fn running_jobs(&self) -> impl DoubleEndedIterator<Item = (&JobId, &Job)> {
        self.jobs.iter().filter(|(_, job)| !job.finished)
    }

    pub fn job_of(&self, operation: Id) -> Option<(&JobId, &Job)> {
        self.jobs
            .iter()
            .find(|(_, job)| job.operation.as_ref().is_some_and(|it| it.id == operation))
    }

    /// Returns all operations, using the newer local copy for this console's own.
    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        let stored = self.store.operations.values().map(|stored| &stored.value);
        let is_now = self.shown_past().is_none();
        let own =
            self.jobs.values().filter_map(move |job| job.operation.as_ref().filter(|_| is_now));
        stored.filter(move |operation| !is_now || self.job_of(operation.id).is_none()).chain(own)
    }

    /// Returns the latest report for each of the route's balancers: the agent's, or that of a more
    /// recent check.
    pub fn answers(&self, route: &Record) -> Vec<(Address, Option<&TargetReport>)> {
        let checks = || {
            self.jobs.values().filter_map(|job| job.operation.as_ref()).flat_map(|it| &it.targets)
        };
        let latest = |binding: Address| {
            let check = checks()
                .filter(|it| it.address == binding && self.shown_past().is_none())
                .max_by_key(|it| it.at);
            // If a write fails with the same error as the check, prefer the check's report, which
            // has more detail.
            let adds_information = |report: &&TargetReport| {
                report.error.is_none() || check.is_none_or(|check| check.error != report.error)
            };
            let stored = self
                .store
                .targets
                .get(&binding)
                .map(|report| &report.value)
                .filter(adds_information);
            (binding, stored.into_iter().chain(check).max_by_key(|it| it.at))
        };
        route::bindings(route).map(latest).collect()
    }
}
