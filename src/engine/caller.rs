//! Wraps every call to a provider: applies a timeout, substitutes secret values into the
//! arguments, and masks them in the result.

use super::{
    call::{Before, Call, SavedPlan},
    consult::{Answer, Mistake, NoAnswer, Question, Start},
    no_answer,
    progress::Progress,
    provider::{Applied, Editor, Fault, Provider},
    provider_call::{Left, ProviderAction, Reply},
};
use crate::{
    model::{
        Difference, Entry, Fields, Observation, StepStatus, fields,
        quoting::Syntax,
        secret_ref::{self, SecretRef},
    },
    secrets::{Vault, keys},
};
use parking_lot::Mutex;
use std::{borrow::Cow, time::Duration};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

pub struct Caller<'a> {
    pub provider: &'a dyn Provider,
    pub vault: &'a Vault,
    pub limit: Duration,
    pub cancel: &'a CancellationToken,
    pub progress: Option<&'a Progress>,
    /// See [`Call::access`].
    pub access: Option<Fields>,
    pub saved: Option<SavedPlan>,
    /// Secrets to mask, besides those of the call's own entries.
    pub secrets: Vec<SecretRef>,
}

/// Returns the inputs with secret values substituted. Fails if a secret that the step needs is
/// unavailable.
pub fn revealed_inputs(
    provider: &dyn Provider,
    vault: &Vault,
    inputs: &Fields,
    deleting: bool,
) -> Result<Fields, String> {
    let editor = provider.editor().filter(|_| deleting);
    let is_unused = |field: &str| editor.is_some_and(|it| it.field_flags(field).payload);
    vault.reveal(inputs, |field| (!is_unused(field)).then(|| provider.syntax(field)))
}

impl<'a> Caller<'a> {
    pub fn new(
        provider: &'a dyn Provider,
        vault: &'a Vault,
        limit: Duration,
        cancel: &'a CancellationToken,
    ) -> Self {
        Self {
            provider,
            vault,
            limit,
            cancel,
            progress: None,
            access: None,
            saved: None,
            secrets: Vec::new(),
        }
    }

    /// Whether the kind encrypts its own results, which replace the earlier ones whole.
    fn has_planner(&self) -> bool {
        self.provider.editor().and_then(Editor::planner).is_some()
    }

    fn call(&self, entries: &[&Entry]) -> Call<'a> {
        let all =
            entries.iter().flat_map(|entry| [&entry.inputs, &entry.outputs]).chain(&self.access);
        Call {
            limit: self.limit,
            deadline: Instant::now() + self.limit,
            overwrite: false,
            before: Before::Unknown,
            warnings: Mutex::default(),
            cancel: self.cancel,
            has_secrets: entries
                .last()
                .is_some_and(|new| !secret_ref::all_in(&new.inputs).is_empty()),
            mask: self
                .vault
                .mask(all.flat_map(secret_ref::all_in).chain(self.secrets.clone()).collect()),
            vault: self.vault,
            progress: self.progress,
            planned: None,
            access: self.access.clone(),
            saved: self.saved.clone(),
        }
    }

    /// Returns the entry with secret values substituted. Kinds that the agent manages resolve their
    /// own secrets.
    fn revealed<'b>(&self, entry: &'b Entry, deleting: bool) -> Result<Cow<'b, Entry>, String> {
        let all = [&entry.inputs, &entry.outputs, &entry.private];
        let has_secrets = all.into_iter().any(|fields| !secret_ref::all_in(fields).is_empty());
        if !has_secrets || self.provider.editor().is_none() {
            return Ok(Cow::Borrowed(entry));
        }
        let inputs = revealed_inputs(self.provider, self.vault, &entry.inputs, deleting)?;
        if self.has_planner() {
            return Ok(Cow::Owned(Entry { inputs, ..entry.clone() }));
        }
        // The call may not need a secret that appears in an output, so an unavailable one is left
        // as a reference.
        let reveal_or_keep = |text: &str| {
            self.vault.reveal_text(text, Syntax::Plain).unwrap_or_else(|_| secret_ref::bare(text))
        };
        Ok(Cow::Owned(Entry {
            inputs,
            outputs: fields::map_all_text(&entry.outputs, &reveal_or_keep),
            private: fields::map_all_text(&entry.private, &reveal_or_keep),
            ..entry.clone()
        }))
    }

    async fn bounded<T>(
        &self,
        call: &Call<'_>,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        match timeout_at(call.deadline + self.provider.grace(), work).await {
            Ok(Ok(done)) => Ok(done),
            Ok(Err(Fault::Failed(cause))) => Err(Fault::Failed(call.message(&cause))),
            Ok(Err(Fault::Unknown(cause))) => Err(Fault::Unknown(call.message(&cause))),
            Ok(Err(Fault::Partway(cause))) => Err(Fault::Partway(call.message(&cause))),
            Err(_) => Err(Fault::Unknown(no_answer(self.limit))),
        }
    }

    /// Masks the outputs. Those derived from the inputs are computed with secret references
    /// unresolved, as in the planner.
    fn outputs(&self, call: &Call, entry: &Entry, outputs: &Fields) -> Fields {
        let mut outputs = call.mask.sealed(outputs, &entry.outputs);
        if let Some(editor) = self.provider.editor().filter(|_| !entry.external) {
            let so_far = fields::overlaid(&entry.outputs, outputs.clone());
            outputs.extend(editor.predict(&entry.inputs, &so_far));
        }
        outputs
    }

    fn applied(&self, call: &Call, entry: &Entry, applied: &Applied) -> Applied {
        if self.has_planner() {
            let (problems, warnings) =
                (call.messages(&applied.problems), call.messages(&call.warnings.lock()));
            return Applied { problems, warnings, ..applied.clone() };
        }
        Applied {
            outputs: fields::overlaid(&entry.outputs, self.outputs(call, entry, &applied.outputs)),
            private: call
                .mask
                .value(&applied.private.clone().into(), true)
                .as_object()
                .map(Fields::from)
                .unwrap_or_default(),
            problems: call.messages(&applied.problems),
            found: applied.found,
            warnings: call.warnings.lock().clone(),
        }
    }

    /// Drops outputs that should contain a rotated secret but do not, because they may contain an
    /// earlier value that the mask would not recognise. Returns a problem for each output in which
    /// an outdated value is recognised.
    fn withhold_earlier_values(&self, entry: &Entry, seen: &mut Fields) -> Vec<String> {
        let (given, mut problems) = (secret_ref::all_in(&entry.inputs), Vec::new());
        for (name, had) in entry.outputs.iter().filter(|_| !entry.external) {
            let is_rotated = |secret: &SecretRef| {
                given.iter().any(|given| given.name == secret.name)
                    && self.vault.has_rotated(&secret.name)
            };
            let Some(wanted) = secret_ref::within(had).into_iter().find(is_rotated) else {
                continue;
            };
            let mut found = seen.get(name).map(secret_ref::within).unwrap_or_default();
            found.retain(|secret| secret.name == wanted.name);
            if !found.iter().any(|secret| self.vault.knows(secret)) {
                seen.remove(name);
                if !found.is_empty() && self.vault.knows(&wanted) {
                    problems.push(format!(
                        "output `{name}` still contains an earlier value of the secret {}",
                        wanted.name
                    ));
                }
            }
        }
        problems
    }

    pub async fn run(&self, act: ProviderAction, entry: &Entry) -> Result<Reply, Fault> {
        match (act, self.provider.editor()) {
            (ProviderAction::Read, _) => Ok(Reply::Seen(self.read(entry).await)),
            (_, None) => Err(Fault::Failed("only the agent can change this resource".to_owned())),
            (ProviderAction::Create { overwrite, before }, Some(editor)) => {
                self.create(editor, entry, overwrite, before).await.map(Reply::Applied)
            }
            (ProviderAction::Update { old, drift }, Some(editor)) => {
                self.update(editor, (&old, &drift), entry).await.map(Reply::Applied)
            }
            (ProviderAction::Delete, Some(editor)) => {
                self.delete(editor, entry).await.map(Reply::Applied)
            }
            (ProviderAction::Abandon, Some(editor)) => {
                editor.abandon(entry).await;
                Ok(Reply::Left(editor.leftover_process(entry).map_or(Left::Nothing, Left::Running)))
            }
        }
    }

    async fn read(&self, entry: &Entry) -> Observation {
        let call = self.call(&[entry]);
        let read = async {
            // Content that uses a replaced secret value is not compared, so its secrets are not
            // needed.
            let is_replaced = |secret: &SecretRef| secret.pinned && !self.vault.knows(secret);
            let without_content = entry.status() == Some(StepStatus::Deleting)
                || secret_ref::all_in(&entry.inputs).iter().any(is_replaced);
            let revealed = self.revealed(entry, without_content)?;
            match self.provider.read(&revealed, &call).await {
                Observation::Unknown { reason } => Err(Fault::Unknown(reason)),
                known => Ok(known),
            }
        };
        match self.bounded(&call, read).await {
            Ok(Observation::Present { drift, outputs, problems, private })
                if self.has_planner() =>
            {
                Observation::Present { drift, outputs, problems: call.messages(&problems), private }
            }
            Ok(Observation::Present { drift, outputs, problems, .. }) => {
                let (mut outputs, mut problems) =
                    (self.outputs(&call, entry, &outputs), call.messages(&problems));
                problems.extend(self.withhold_earlier_values(entry, &mut outputs));
                Observation::Present {
                    drift: call.drift(entry, drift),
                    outputs,
                    problems,
                    private: Fields::new(),
                }
            }
            Ok(absent) => absent,
            Err(fault) => Observation::unknown(fault.cause()),
        }
    }

    /// Asks the kind's planner.
    pub async fn consult(mut self, question: &Question) -> Result<Answer, NoAnswer> {
        let planner = self.provider.editor().and_then(Editor::planner);
        let planner =
            planner.ok_or_else(|| "this kind does not plan its own changes".to_owned())?;
        self.access.clone_from(&question.access);
        let new = Entry::new(question.address.clone(), 0, question.inputs.clone());
        let old = if let Start::Entry(old) = &question.start { old } else { &new };
        let call = self.call(&[old, &new]);
        let inputs = revealed_inputs(self.provider, self.vault, &question.inputs, false)?;
        let revealed = Question { inputs, ..question.clone() };
        let masked = |it: Mistake| Mistake { message: call.message(&it.message), ..it };
        match timeout_at(call.deadline + self.provider.grace(), planner.plan(&revealed, &call))
            .await
        {
            Ok(Ok(answer)) => Ok(Answer { warnings: call.messages(&answer.warnings), ..answer }),
            Ok(Err(NoAnswer::Invalid(all))) => {
                Err(NoAnswer::Invalid(all.into_iter().map(masked).collect()))
            }
            Ok(Err(NoAnswer::Failed(why))) => Err(call.message(&why).into()),
            Err(_) => Err(no_answer(self.limit).into()),
        }
    }

    /// Checks the preconditions on secrets before a create or an update.
    fn check(&self, applied: &Fields, new: &Entry) -> Result<(), String> {
        if new.owns.is_none() && self.vault.keys.is_missing() {
            return Err(format!("cannot encrypt the command's output: {}", keys::KEY_MISSING));
        }
        self.vault.check_urls(&new.inputs, applied, |field| self.provider.syntax(field))
    }

    async fn create(
        &self,
        editor: &dyn Editor,
        new: &Entry,
        overwrite: bool,
        before: Before,
    ) -> Result<Applied, Fault> {
        let (call, revealed) =
            (Call { overwrite, before, ..self.call(&[new]) }, self.revealed(new, false)?);
        self.check(&Fields::new(), new)?;
        let applied = self.bounded(&call, editor.create(&revealed, &call)).await?;
        Ok(self.applied(&call, new, &applied))
    }

    async fn update(
        &self,
        editor: &dyn Editor,
        (old, drift): (&Entry, &[Difference]),
        new: &Entry,
    ) -> Result<Applied, Fault> {
        let revealed = self.revealed(new, false)?;
        let call = Call { planned: Some((old, drift)), ..self.call(&[old, new]) };
        self.check(&old.inputs, new)?;
        // The old inputs may refer to a secret that the new ones no longer use.
        let before = self.revealed(old, false).unwrap_or(Cow::Borrowed(old));
        let applied = self.bounded(&call, editor.update(&before, &revealed, &call)).await?;
        Ok(self.applied(&call, new, &applied))
    }

    async fn delete(&self, editor: &dyn Editor, entry: &Entry) -> Result<Applied, Fault> {
        let revealed = self.revealed(entry, true)?;
        let call = Call { planned: Some((entry, &[])), ..self.call(&[entry]) };
        self.bounded(&call, editor.delete(&revealed, &call)).await?;
        let warnings = call.warnings.lock().iter().map(|it| call.mask.text(it)).collect();
        Ok(Applied { warnings, ..Applied::default() })
    }
}
