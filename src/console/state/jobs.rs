//! The operations that this console has started.

use super::Console;
use crate::{
    console::effects::Effect,
    model::{Address, Id, Operation, Record},
    ops::{Edit, Request},
    providers::service,
};

/// How many of its finished jobs the console keeps showing.
const KEPT: usize = 16;

pub type JobId = u64;

pub struct Job {
    pub request: Request,
    /// Fresher than the store's copy, and a check has no other.
    pub operation: Option<Operation>,
    /// The record whose editor it came from.
    pub edited: Option<Address>,
    pub finished: bool,
}

impl Console {
    /// With `confirmed`, it asks nothing.
    pub fn perform(&mut self, request: Request, confirmed: bool) -> JobId {
        let job = self.jobs.last_key_value().map_or(0, |(last, _)| last + 1);
        if self.jobs.len() >= KEPT
            && let Some((&oldest, _)) = self.jobs.iter().find(|(_, job)| job.finished)
        {
            self.jobs.remove(&oldest);
        }
        let started =
            Job { request: request.clone(), operation: None, edited: None, finished: false };
        self.jobs.insert(job, started);
        self.effects.push(Effect::Perform { job, request, confirmed });
        job
    }

    pub fn running_jobs(&self) -> impl DoubleEndedIterator<Item = (&JobId, &Job)> {
        self.jobs.iter().filter(|(_, job)| !job.finished)
    }

    pub fn job_of(&self, operation: Id) -> Option<(&JobId, &Job)> {
        self.jobs
            .iter()
            .find(|(_, job)| job.operation.as_ref().is_some_and(|it| it.id == operation))
    }

    /// Everyone's operations, with this console's own at their freshest.
    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        let stored = self.store.operations.values().map(|stored| &stored.value);
        let own = self.jobs.values().filter_map(|job| job.operation.as_ref());
        stored.filter(|operation| self.job_of(operation.id).is_none()).chain(own)
    }

    /// The service's count, once the counts that this console has just sent have arrived.
    pub fn expected_count(&self, record: &Record) -> u32 {
        let sent = self.running_jobs().filter_map(|(_, job)| match &job.request {
            Request::Change { name, edit: Edit::Merge(draft), .. }
                if name == record.address.as_str() =>
            {
                draft.as_count()
            }
            _ => None,
        });
        sent.fold(
            service::count(&record.spec),
            |count, (from, to)| if count == from { to } else { count },
        )
    }
}
