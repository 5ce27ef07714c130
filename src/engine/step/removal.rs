//! Steps that delete resources without a record, and old copies.

use super::Runner;
use crate::{
    engine::{
        caller::revealed_inputs, decide, edges, identity, journal::Journal, outcome::StepOutcome,
        step_context::Attempt, step_result::StepResult,
    },
    model::{Action, Entry, Observation, Record, StepStatus, text},
    store::{State, Txn},
};

pub(super) fn unconfirmed() -> StepResult {
    let why = "the resource would have to be deleted and recreated, which was not confirmed; `trueup plan` shows why, and `trueup apply --prune` does it";
    StepResult::Failed(why.to_owned())
}

impl Runner<'_> {
    /// Runs the first half of a replacement, as a step of its own.
    pub(super) async fn delete_early(&self, record: &Record) -> Attempt<StepResult> {
        loop {
            let state = self.load_when_idle().await?;
            let Some(old) = state.entry(self.address()).cloned() else {
                return Ok(StepResult::Unneeded);
            };
            if self.delete_before_create(record, state, old.value.clone(), &old).await? {
                return Ok(StepResult::Done(Action::Delete));
            }
        }
    }

    /// Deletes one copy; with `let_go`, only its entry. Returns false, having done nothing, if the
    /// store changed concurrently.
    pub(super) async fn delete(
        &self,
        txn: Txn,
        mut state: State,
        to_delete: Entry,
        let_go: bool,
    ) -> Attempt<bool> {
        let Some(to_delete) = self.begin(txn, &mut state, to_delete, StepStatus::Deleting).await?
        else {
            return Ok(false);
        };
        let effect = if let_go {
            Ok(())
        } else {
            self.site.caller(&to_delete, &state).delete(&to_delete).await
        };
        let (ending, result) = match effect.map_err(|fault| self.failure(&to_delete, fault)) {
            Ok(()) => (StepOutcome::Absent, Ok(true)),
            Err((ending, result)) => (ending, Err(result)),
        };
        self.site.finish(state, to_delete.revision, ending).await.and(result)
    }

    /// Deletes the old resource of a delete-first replacement. Returns false in the same case as
    /// [`Self::delete`].
    pub(super) async fn delete_before_create(
        &self,
        record: &Record,
        state: State,
        mut old: Entry,
        new: &Entry,
    ) -> Attempt<bool> {
        if let Some(why) = decide::recreate_blocker(record, &old) {
            return Err(StepResult::Failed(why));
        }
        if !self.may_recreate && old.owns.is_none() {
            return Err(unconfirmed());
        }
        // Do not delete the old resource if the new one lacks a secret and cannot be created.
        revealed_inputs(self.site.provider(), self.site.context.vault, &new.inputs, false)
            .map_err(StepResult::Failed)?;
        old.found.clear();
        let generation = old.generation;
        let is_deleted = self.delete(self.guarded(), state, old, false).await?;
        // If the create then fails, the next apply must not import the old id.
        if is_deleted
            && self.site.editor.planner().is_some_and(|it| it.import_id(&record.spec).is_some())
        {
            self.note_missing(self.guarded(), generation).await?;
        }
        Ok(is_deleted)
    }

    /// Deletes every copy that the record does not want.
    pub(super) async fn clean_up(&self) -> Attempt<StepResult> {
        let mut result = match self.step.rename {
            Some(_) => StepResult::LetGo,
            None => StepResult::Unneeded,
        };
        loop {
            let state = self.load_when_idle().await?;
            let wanted = usize::from(self.site.record.is_some());
            let Some(to_delete) = state.copies(self.address()).rev().nth(wanted).cloned() else {
                if result == StepResult::Done(Action::Delete) {
                    self.recreate_if_aliased(&state).await?;
                }
                return Ok(result);
            };
            let mut txn = self.guarded();
            if wanted == 0 {
                let found = edges::dependents(self.site.store(), &mut txn, self.address()).await?;
                if !found.entries.is_empty() {
                    return Ok(StepResult::Failed(format!(
                        "{} still depends on this resource; apply or delete that first",
                        text::listed(found.roots())
                    )));
                }
            }
            let let_go = match state.entry(self.address()).filter(|kept| kept.external) {
                _ if to_delete.is_kept_on_delete() => true,
                Some(kept) => {
                    to_delete.owns.is_some()
                        && identity::located(self.site.editor, &kept.inputs).await == to_delete.owns
                }
                None => false,
            };
            if self.delete(txn, state, to_delete.value, let_go).await? {
                result = if let_go { StepResult::LetGo } else { StepResult::Done(Action::Delete) };
            }
        }
    }

    /// Recreates the new resource if deleting the old copy removed it too. That happens when both
    /// were the same resource under an undetectable alias, such as two host names of one server.
    async fn recreate_if_aliased(&self, state: &State) -> Attempt<()> {
        let kept = state.entry(self.address()).filter(|kept| {
            kept.owns.is_some() || (self.site.editor.planner().is_some() && !kept.external)
        });
        let (Some(record), Some(kept)) = (self.site.record, kept) else { return Ok(()) };
        if self.site.caller(kept, state).read(kept).await != Observation::Absent {
            return Ok(());
        }
        let mut txn = Txn::default();
        Journal::guard(&mut txn, state, self.address());
        edges::remove(self.site.store(), &mut txn, state, &[kept]).await?;
        self.site.commit(txn).await?;
        Some(self.converge(record).await?).filter(|result| !result.succeeded()).map_or(Ok(()), Err)
    }
}
