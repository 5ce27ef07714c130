//! The context that a provider gets with each call.

use std::{any::Any, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::progress::Progress;
use crate::{
    model::{Address, Difference, Entry, Fields, fields, quoting::Syntax, secret_ref, text},
    secrets::{Mask, Vault},
};

/// What the kind needs to carry out its own plan. It may hold secrets, and is never stored.
pub type SavedPlan = Arc<dyn Any + Send + Sync>;

/// The maximum length of a message, in characters. Text is masked before it is truncated, because
/// half a secret would not be recognised.
const MAX_MESSAGE_CHARS: usize = 600;
const MAX_VALUE_CHARS: usize = 8000;

/// Shown instead of the value that a read found in a field with a secret.
pub const HIDDEN: &str = "(not shown, since the field holds a secret)";

/// The context of one provider call.
pub struct Call<'a> {
    pub limit: Duration,
    pub deadline: Instant,
    /// For a create: an existing resource may be taken over, whatever its content.
    pub overwrite: bool,
    pub before: Before,
    /// Cancelled when the operator wants no more work to start.
    pub cancel: &'a CancellationToken,
    /// Whether the inputs contain a secret.
    pub has_secrets: bool,
    /// Masks secrets in text that the provider truncates or stores itself.
    pub mask: Mask<'a>,
    pub vault: &'a Vault,
    pub(super) progress: Option<&'a Progress>,
    /// For an update or a delete: the old entry, with its secret references unresolved, and the
    /// drift that the plan showed.
    pub(super) planned: Option<(&'a Entry, &'a [Difference])>,
    pub(super) warnings: Mutex<Vec<String>>,
    pub(super) access: Option<Fields>,
    pub(super) saved: Option<SavedPlan>,
}

impl Call<'_> {
    /// Returns the inputs of the record through which the resource is reached, with their secret
    /// values. `None` if that record is not applied.
    pub fn access(&self) -> Option<Result<Fields, String>> {
        Some(self.vault.reveal(self.access.as_ref()?, |_| Some(Syntax::Plain)))
    }

    /// Returns what the kind's planner saved for this create or update.
    pub fn saved_plan<T: 'static>(&self) -> Option<&T> {
        self.saved.as_ref()?.downcast_ref()
    }

    /// Reports the step's progress to anyone watching the operation.
    pub fn report_progress(&self, address: &Address, note: &str) {
        self.progress.iter().for_each(|progress| progress.note(address, &self.message(note)));
    }

    /// Adds a warning to the operation's summary, if the step succeeds.
    pub fn warn(&self, warning: String) {
        self.warnings.lock().push(warning);
    }

    /// Returns the inputs that were last applied, without secret values.
    pub fn applied_inputs(&self) -> Option<&Fields> {
        self.planned.map(|(old, _)| &old.inputs)
    }

    /// Whether `drift` from the old entry affects any field that contains no secret.
    pub fn is_edited(&self, drift: Vec<Difference>) -> bool {
        let Some((old, _)) = self.planned else { return true };
        self.drift(old, drift).iter().any(|found| found.to.as_ref().is_none_or(|to| to != HIDDEN))
    }

    /// Returns the fields in `drift` from the old entry that the plan did not show to the operator.
    pub fn unplanned_drift(&self, drift: Vec<Difference>) -> Vec<String> {
        let Some((old, planned)) = self.planned else { return Vec::new() };
        let found = self.drift(old, drift).into_iter();
        found.filter(|found| !planned.contains(found)).map(|found| found.field).collect()
    }

    pub(super) fn message(&self, message: &str) -> String {
        text::shorten(&self.mask.text(message), MAX_MESSAGE_CHARS)
    }

    pub(super) fn messages(&self, messages: &[String]) -> Vec<String> {
        messages.iter().map(|message| self.message(message)).collect()
    }

    /// Masks drift for display. The value found in a field with a secret is hidden, because it may
    /// be an earlier value that the mask would not recognise. If the secret itself has changed, the
    /// field cannot be compared and is left out.
    pub(super) fn drift(&self, entry: &Entry, drift: Vec<Difference>) -> Vec<Difference> {
        let shown = |Difference { field, from, to }| {
            let path: Vec<_> = String::as_str(&field).split('.').collect();
            let applied =
                (1..=path.len()).rev().find_map(|depth| fields::get(&entry.inputs, &path[..depth]));
            let secret_refs = applied.map(secret_ref::within).unwrap_or_default();
            let masked = |value: Option<Value>| value.map(|value| self.mask.value(&value, false));
            let (from, to) = if secret_refs.is_empty() {
                (masked(from), masked(to))
            } else if to.is_some() && secret_refs.iter().any(|secret| self.vault.is_stale(secret)) {
                return None;
            } else {
                (applied.map(secret_ref::bare_value), to.map(|_| HIDDEN.into()))
            };
            Some(Difference { field, from, to }.abridged(MAX_VALUE_CHARS))
        };
        drift.into_iter().filter_map(shown).collect()
    }
}

/// The result of a read just before a create.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Before {
    #[default]
    Unknown,
    Absent,
    Present,
}
