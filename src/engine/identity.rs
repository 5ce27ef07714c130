//! Decides whether two sets of inputs identify the same resource. A secret's value matters only
//! where it is pinned, as in a path.

use serde_json::Value;

use super::{
    consult::ACCESS_DIGEST,
    provider::{Editor, Method},
};
use crate::model::{
    Difference, Entry, Fields, fields,
    place::ON,
    secret_ref::{self, as_words},
};

pub fn of(editor: &dyn Editor, inputs: &Fields) -> Option<String> {
    editor.identity(&as_words(inputs))
}

pub async fn located(editor: &dyn Editor, inputs: &Fields) -> Option<String> {
    editor.locate(&as_words(inputs)).await
}

pub fn method(editor: &dyn Editor, from: &Fields, to: &Fields) -> Method {
    editor.method(&as_words(from), &as_words(to))
}

/// Returns the name of the resource that the entry owns, given these outputs.
pub async fn owned(editor: &dyn Editor, entry: &Entry, outputs: &Fields) -> Option<String> {
    match editor.found_at(&as_words(outputs)).filter(|_| !entry.external) {
        Some(place) => editor.locate(&place).await,
        None => entry.owns.clone(),
    }
}

/// Whether an edit of the inputs needs no change to the resource itself.
pub fn is_bookkeeping(editor: &dyn Editor, Difference { field, from, to }: &Difference) -> bool {
    let [from, to] = [from, to].map(|side| side.as_ref().map(secret_ref::bare_value));
    editor.field_flags(field).access || (editor.field_flags(field).credential && from == to)
}

/// Returns the inputs that define the resource, without those that only say how to reach it.
pub fn defining_inputs(editor: &dyn Editor, inputs: &Fields) -> Fields {
    let kept = inputs
        .iter()
        .filter(|(field, _)| !editor.field_flags(field).access && *field != ACCESS_DIGEST);
    let bared = |(field, value): (&String, &Value)| {
        let is_bared = editor.field_flags(field).credential;
        (field.clone(), if is_bared { secret_ref::bare_value(value) } else { value.clone() })
    };
    kept.map(bared).collect()
}

/// Returns the entry with the currently wanted access fields, if the wanted inputs describe the
/// same resource. This lets a `read` that was added or fixed after a step was interrupted resolve
/// that step.
pub fn with_access_fields(editor: &dyn Editor, entry: &Entry, wanted: Option<&Fields>) -> Entry {
    let same = |wanted: &&Fields| {
        defining_inputs(editor, wanted) == defining_inputs(editor, &entry.inputs)
    };
    let mut inputs = wanted.filter(same).unwrap_or(&entry.inputs).clone();
    // Only the host that ran the step can determine its outcome.
    fields::set(&mut inputs, &[ON], entry.inputs.get(ON).cloned());
    Entry { inputs, ..entry.clone() }
}
