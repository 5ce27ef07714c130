//! Whether two sets of inputs are about one thing. A secret's value bears on that only where it is
//! pinned, as in a path.

use serde_json::Value;

use super::{Editor, Method};
use crate::model::{
    Difference, Entry, Fields, fields,
    fields::is_among,
    place::ON,
    seal::{self, as_words},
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

/// What the entry owns now that it has these outputs.
pub async fn owned(editor: &dyn Editor, entry: &Entry, outputs: &Fields) -> Option<String> {
    match editor.found_at(&as_words(outputs)).filter(|_| !entry.external) {
        Some(place) => editor.locate(&place).await,
        None => entry.owns.clone(),
    }
}

/// Whether an edit of the inputs leaves the thing itself as it is.
pub fn is_bookkeeping(editor: &dyn Editor, Difference { field, from, to }: &Difference) -> bool {
    let [from, to] = [from, to].map(|side| side.as_ref().map(seal::bare_value));
    is_among(field, editor.means()) || (is_among(field, editor.credentials()) && from == to)
}

/// The inputs that say what the thing is.
pub fn substance(editor: &dyn Editor, inputs: &Fields) -> Fields {
    let kept = inputs.iter().filter(|(field, _)| !is_among(field, editor.means()));
    let bared = |(field, value): (&String, &Value)| {
        let is_bared = is_among(field, editor.credentials());
        (field.clone(), if is_bared { seal::bare_value(value) } else { value.clone() })
    };
    kept.map(bared).collect()
}

/// The entry with the means that are wanted now, where those are for the same thing. This is how
/// a `read` that was added or mended after a step was cut off gets to settle it.
pub fn with_means(editor: &dyn Editor, entry: &Entry, wanted: Option<&Fields>) -> Entry {
    let same = |wanted: &&Fields| substance(editor, wanted) == substance(editor, &entry.inputs);
    let mut inputs = wanted.filter(same).unwrap_or(&entry.inputs).clone();
    // Only the host that took the step can tell what it did.
    fields::set(&mut inputs, &[ON], entry.inputs.get(ON).cloned());
    Entry { inputs, ..entry.clone() }
}
