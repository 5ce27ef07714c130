//! Makes the call of a create, an update or a read, and records how it ended.

use super::Runner;
use crate::{
    engine::{
        call::Before,
        consult::Answer,
        dispatch::PreCreateReads,
        once,
        outcome::{StepOutcome, decision_needed},
        provider::{Applied, Fault},
        step_context::Attempt,
        step_result::StepResult,
    },
    model::{Action, Entry, FailedRun, Observation, StepStatus, text},
    os::clock,
    store::{State, Txn},
};

impl Runner<'_> {
    /// Journals and runs a create, an update or a read. Returns `None` in the same case as
    /// [`Self::begin`].
    pub(super) async fn change(
        &self,
        txn: Txn,
        mut state: State,
        action: Action,
        (mut new, answer): (Entry, Option<Answer>),
        overwrite: bool,
    ) -> Attempt<Option<StepResult>> {
        let status = match action {
            Action::Read => StepStatus::Reading,
            Action::Update => StepStatus::Updating,
            _ => StepStatus::Creating,
        };
        let old = state.entry(self.address()).cloned();
        if self.named(action) == Action::Run {
            let failed =
                old.as_ref().and_then(|old| once::failure(self.site.editor, old, &new.inputs));
            if let Some(why) = once::refusal(self.policy, failed, self.failed_run) {
                return Err(StepResult::Failed(why));
            }
        }
        // An existing resource is journaled with the step, so that after a crash it is not mistaken
        // for one that trueup created.
        let mut caller = self.site.caller(&new, &state);
        if let Some(Answer { saved, current, .. }) = answer {
            caller.caller.saved = saved;
            new.private = current.filter(|_| action == Action::Update).unwrap_or_default().1;
        }
        let pre_reads = if overwrite || caller.adopts || status == StepStatus::Reading {
            PreCreateReads::new()
        } else {
            let kept = old.as_deref().filter(|_| status == StepStatus::Updating);
            caller.read_before_create(kept, &new).await.map_err(StepResult::Failed)?
        };
        let present = pre_reads.iter().filter(|(_, before)| **before == Before::Present);
        new.found.extend(present.map(|(place, _)| place.clone()));
        let Some(new) = self.begin(txn, &mut state, new, status).await? else { return Ok(None) };
        let effect = match (status, &old) {
            (StepStatus::Reading, _) => imported(caller.read(&new).await),
            (StepStatus::Updating, Some(old)) => {
                let drift = state.observation(old).map(Observation::drift).unwrap_or_default();
                caller.update(old, drift, &new).await
            }
            _ => caller.create(&new, overwrite, &pre_reads).await,
        };
        let was_absent = overwrite || pre_reads.values().any(|before| *before == Before::Absent);
        let (ending, result) = match effect {
            Ok(applied)
                if applied.problems.is_empty()
                    && status == StepStatus::Creating
                    && (applied.found || new.is_kept_on_delete()) =>
            {
                (StepOutcome::Done(applied), StepResult::Found)
            }
            Err(fault @ Fault::Partway(_)) if !was_absent => {
                (StepOutcome::OpenAndFound, self.failure(&new, fault).1)
            }
            Ok(applied) if applied.problems.is_empty() => {
                (StepOutcome::Done(applied), StepResult::Done(self.named(action)))
            }
            Ok(applied) => {
                let cause = format!("exists but is not healthy: {}", applied.problems.join("; "));
                (StepOutcome::Done(applied), StepResult::Failed(cause))
            }
            Err(fault) => self.failure(&new, fault),
        };
        let given = match &ending {
            StepOutcome::Done(applied)
                if new.owns.is_none() && !new.external && !applied.outputs.is_empty() =>
            {
                format!(
                    " (the step's outputs were {})",
                    serde_json::Value::from(applied.outputs.clone())
                )
            }
            _ => String::new(),
        };
        match self.site.finish(state, new.revision, ending).await {
            // Report the outputs, because an id that could not be stored is the only way to find
            // the resource again.
            Err(StepResult::Failed(cause)) => {
                Err(StepResult::Failed(cause + &text::shorten(&given, 400)))
            }
            finished => finished.map(|()| Some(result)),
        }
    }

    pub(super) fn failure(&self, entry: &Entry, fault: Fault) -> (StepOutcome, StepResult) {
        match (fault, decision_needed(self.site.editor, entry)) {
            (Fault::Failed(cause), _) if self.site.editor.runs_once() => {
                let failed = FailedRun {
                    attempt: once::attempt(self.site.editor, &entry.inputs),
                    reason: cause.clone(),
                    owner: self.site.context.journal.owner.clone(),
                    at: clock::now(),
                };
                (StepOutcome::Failed(failed), StepResult::Failed(cause))
            }
            (Fault::Failed(cause), _) => (StepOutcome::Undone, StepResult::Failed(cause)),
            (Fault::Partway(cause), undecided) => {
                let advice = match undecided {
                    Some(_) => format!(
                        "the resource may have been created; check it, then run `trueup state resolve {} --exists` or `--absent`",
                        entry.address
                    ),
                    None => "the resource may have been created, so the next apply reads it first"
                        .to_owned(),
                };
                (StepOutcome::Open, StepResult::Failed(format!("{cause}; {advice}")))
            }
            (Fault::Unknown(cause), Some(advice)) => {
                (StepOutcome::Open, StepResult::Undecided(format!("{cause}; {advice}")))
            }
            (Fault::Unknown(cause), None) => {
                let advice = "the next apply or reconcile checks whether the change happened";
                (StepOutcome::Open, StepResult::Failed(format!("{cause}; {advice}")))
            }
        }
    }
}

fn imported(seen: Observation) -> Result<Applied, Fault> {
    match seen {
        Observation::Present { outputs, problems, .. } => {
            Ok(Applied { outputs, problems, ..Applied::default() })
        }
        Observation::Absent => {
            Err(Fault::Failed("the external resource does not exist".to_owned()))
        }
        Observation::Unknown { reason } => Err(Fault::Failed(reason)),
    }
}
