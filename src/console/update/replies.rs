//! What this console's operations ask, and how they end.

use crate::{
    console::state::{Choice, Conflict, Console, Dialog, JobId, Then},
    model::{Outcome, Verb, text},
    ops::{self, Error, Question, Summary, Tone},
};

impl Console {
    pub(super) fn asked(&mut self, job: JobId, Question { prompt, preview }: Question) {
        let Some(verb) = self.jobs.get(&job).map(|job| job.request.verb()) else { return };
        let label = if verb == Verb::Rollback { "roll back" } else { verb.name() };
        let label = label[..1].to_uppercase() + &label[1..];
        let title = format!("{label}: {}", preview.tally());
        let choices = vec![Choice::new('y', label, Then::Answer(job))];
        self.dialogs.push_back(Dialog::question(title, preview.lines(), prompt, choices));
    }

    pub(super) fn finished(&mut self, id: JobId, result: ops::Result<Summary>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.finished = true;
        let (verb, edited) = (job.request.verb(), job.edited.take());
        // An error that came before any write is in a notice or a dialog, and is no operation.
        if !matches!(result, Ok(_) | Err(Error::Failed(_) | Error::Store(_))) {
            job.operation = None;
        }
        self.dialogs.retain(|dialog| dialog.asker() != Some(id));
        // Whoever was about to leave has to see that it went wrong.
        let outcome = result.as_ref().map(|summary| summary.outcome);
        if !matches!(
            outcome,
            Ok(Outcome::Done | Outcome::Differs | Outcome::Cancelled) | Err(Error::Declined)
        ) {
            self.leaving = None;
            self.dialogs.retain(|dialog| dialog.exit().is_none());
        }
        let failed = |error: &Error| format!("{}: {error}", verb.name());
        match (result, edited) {
            (Err(Error::Collision(collision)), edited) => {
                let conflict = Conflict {
                    collision: *collision,
                    chosen: Vec::new(),
                    edited: edited.is_some(),
                };
                self.dialogs.push_back(Dialog::Conflict(Box::new(conflict)));
            }
            (Err(Error::Invalid(why)), Some(address)) => {
                self.refuse_edit(
                    &address,
                    why.lines().map(|line| (None, line.to_owned())).collect(),
                );
            }
            (Err(error), Some(address)) => self.keep_edit(&address, &failed(&error)),
            (Err(error @ Error::Declined), None) => self.notify(Tone::Plain, failed(&error)),
            (Err(error), None)
                if error.to_string().contains('\n') || matches!(error, Error::Manifest(_)) =>
            {
                let lines =
                    error.to_string().lines().map(|line| (Tone::Bad, line.to_owned())).collect();
                self.dialogs.push_back(Dialog::text(format!("{} failed", verb.name()), lines));
            }
            (Err(error), None) => self.notify(Tone::Bad, failed(&error)),
            (Ok(summary), edited) => {
                if let Some(address) = &edited {
                    self.drop_edit(address);
                }
                self.sum_up(verb, &summary);
            }
        }
    }

    fn sum_up(&mut self, verb: Verb, summary: &Summary) {
        let cause = summary.failures.first().map(|it| match summary.undecided.first() {
            Some(address) => {
                format!("select {address} and press {} to settle it", self.key_for("confirm"))
            }
            None => format!("{}: {}", it.address, it.error),
        });
        let (tone, remark) = match (summary.outcome, cause.or(summary.warnings.first().cloned())) {
            (Outcome::Failed | Outcome::Undecided, remark) => (Tone::Bad, remark),
            (_, Some(warning)) => (Tone::Warning, Some(warning)),
            (Outcome::Done | Outcome::Differs, _)
                if verb != Verb::Reconcile && !summary.drifted.is_empty() =>
            {
                let drifted = text::listed(&summary.drifted);
                let advice = format!("{} repairs {drifted}", self.key_for("reconcile"));
                (Tone::Warning, Some(if self.settings.read_only { drifted } else { advice }))
            }
            (Outcome::Done, None) => (Tone::Good, None),
            (Outcome::Differs | Outcome::Cancelled, None) => (Tone::Warning, None),
        };
        let remark = remark.map(|remark| format!("; {remark}")).unwrap_or_default();
        self.notify(tone, format!("{}: {}{remark}", verb.name(), summary.message));
    }
}
