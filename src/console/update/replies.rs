//! Handles progress, confirmation requests and results from this console's operations.

use std::collections::BTreeSet;

use crate::{
    console::state::{Choice, Conflict, Console, Dialog, JobId, Then},
    manifest::ManifestErrors,
    model::{Operation, Outcome, Verb, text},
    ops::{self, Error, Question, Request, Summary},
    render::Severity,
};

impl Console {
    /// Records a job's progress. An operation gets its subject once its change is stored, and its
    /// draft can then be dropped.
    pub(super) fn progressed(&mut self, id: JobId, operation: Operation) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let stored = job.editing.take_if(|_| !operation.subject.is_empty());
        let known = job.operation.as_ref().map_or(0, |before| before.targets.len());
        let checked = operation.targets.iter().skip(known).map(|it| it.address.root()).collect();
        job.operation = Some(operation);
        self.drop_edit(stored);
        self.revise(checked);
    }

    pub(super) fn asked(&mut self, job: JobId, Question { prompt, preview }: Question) {
        let Some(verb) = self.jobs.get(&job).map(|job| job.request.verb()) else { return };
        let label = if verb == Verb::Rollback { "roll back" } else { verb.name() };
        let label = label[..1].to_uppercase() + &label[1..];
        let title = if preview.steps.len() > 1 {
            format!("{label}: {}", preview.tally())
        } else {
            label.clone()
        };
        let choices = vec![Choice::new('y', label, Then::Answer(job))];
        self.raise(job, Dialog::question(title, preview.lines(), prompt, choices));
    }

    pub(super) fn finished(&mut self, id: JobId, result: ops::Result<Summary>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.finished = true;
        let (verb, editing) = (job.request.verb(), job.editing.take());
        // An error raised before any write is shown as a notice or dialog, and is not listed as an
        // operation.
        if !matches!(result, Ok(_) | Err(Error::Failed(_) | Error::Store(_))) {
            job.operation = None;
        }
        if let (Request::Delete { names, .. }, Ok(_)) = (&job.request, &result) {
            let deleted: BTreeSet<_> = names.iter().map(String::as_str).collect();
            self.marks.retain(|mark| !deleted.contains(mark.as_str()));
        }
        for dialogs in [&mut self.dialogs, &mut self.deferred_dialogs] {
            dialogs.retain(|dialog| dialog.waiting_job() != Some(id));
        }
        // Cancel a pending quit or suspend, so that the operator sees the failure.
        let outcome = result.as_ref().map(|summary| summary.outcome);
        if !matches!(
            outcome,
            Ok(Outcome::Done | Outcome::Differs | Outcome::Cancelled) | Err(Error::Declined)
        ) {
            self.leaving = None;
            self.dialogs.retain(|dialog| dialog.exit().is_none());
        }
        let failed = |error: &Error| format!("{}: {error}", verb.name());
        match (result, editing) {
            (Err(Error::Collision(collision)), editing) => {
                let conflict =
                    Conflict { collision: *collision, chosen: Vec::new(), scroll: None, editing };
                self.raise(id, Dialog::Conflict(Box::new(conflict)));
            }
            (Err(Error::Invalid(why)), Some(editing)) => {
                self.refuse_edit(
                    editing,
                    why.lines().map(|line| (None, line.to_owned())).collect(),
                );
            }
            (Err(error), Some(editing)) => self.keep_edit(editing, &failed(&error)),
            (Err(Error::Manifest(mistakes)), None) => {
                self.raise(id, self.manifest_errors_dialog(&mistakes));
            }
            (Err(error @ Error::Declined), None) => self.notify(Severity::Plain, failed(&error)),
            (Err(error), None) if error.to_string().contains('\n') => {
                let lines = error
                    .to_string()
                    .lines()
                    .map(|line| (Severity::Bad, line.to_owned()))
                    .collect();
                self.raise(id, Dialog::text(format!("{} failed", verb.name()), lines));
            }
            (Err(error), None) => self.notify(Severity::Bad, failed(&error)),
            (Ok(summary), editing) => {
                self.drop_edit(editing);
                self.notify_result(verb, &summary);
            }
        }
    }

    pub(super) fn manifest_errors_dialog(&self, ManifestErrors(all): &ManifestErrors) -> Dialog {
        let lines = all.iter().map(|mistake| (Severity::Bad, format!("✗ {mistake}"))).collect();
        let edit = Choice::new('M', "Edit the manifest", Then::Line("manifest".to_owned()));
        let choices = (!self.settings.read_only).then_some(edit).into_iter().collect();
        let title = format!("The manifest has {}", text::counted(all.len(), "error"));
        Dialog::question(title, lines, "Nothing was changed.".to_owned(), choices)
    }

    fn notify_result(&mut self, verb: Verb, summary: &Summary) {
        let cause = summary.failures.first().map(|it| match summary.undecided.first() {
            Some(address) => {
                format!("select {address} and press {} to resolve it", self.key_for("confirm"))
            }
            None => format!("{}: {}", it.address, it.error),
        });
        let (severity, remark) =
            match (summary.outcome, cause.or(summary.warnings.first().cloned())) {
                (Outcome::Failed | Outcome::Undecided, remark) => (Severity::Bad, remark),
                (_, Some(warning)) => (Severity::Warning, Some(warning)),
                (Outcome::Done | Outcome::Differs, _)
                    if verb != Verb::Reconcile && !summary.drifted.is_empty() =>
                {
                    let drifted = text::listed(&summary.drifted);
                    let advice = format!("press {} to repair {drifted}", self.key_for("reconcile"));
                    (
                        Severity::Warning,
                        Some(if self.settings.read_only { drifted } else { advice }),
                    )
                }
                (Outcome::Done, None) => (Severity::Good, None),
                (Outcome::Differs | Outcome::Cancelled, None) => (Severity::Warning, None),
            };
        let remark = remark.map(|remark| format!("; {remark}")).unwrap_or_default();
        let rollback_command = summary
            .rollback_command()
            .map(|_| format!(" (press {} to undo)", self.key_for("take-back")));
        let rollback_command = rollback_command.unwrap_or_default();
        self.notify(
            severity,
            format!("{}: {}{rollback_command}{remark}", verb.name(), summary.message),
        );
    }
}
