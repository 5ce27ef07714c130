//! Whether two sets of inputs are about one thing. A secret's value never bears on that.

use super::{Editor, Method};
use crate::model::{Entry, Fields, fields, seal::bare_fields};

pub fn of(editor: &dyn Editor, inputs: &Fields) -> Option<String> {
    editor.identity(&bare_fields(inputs))
}

pub async fn located(editor: &dyn Editor, inputs: &Fields) -> Option<String> {
    editor.locate(&bare_fields(inputs)).await
}

pub fn method(editor: &dyn Editor, from: &Fields, to: &Fields) -> Method {
    editor.method(&bare_fields(from), &bare_fields(to))
}

pub fn is_means(editor: &dyn Editor, field: &str) -> bool {
    editor.means().iter().any(|outer| fields::is_under(field, outer))
}

/// The inputs that say what the thing is.
pub fn substance(editor: &dyn Editor, inputs: &Fields) -> Fields {
    let mut substance = inputs.clone();
    substance.retain(|field, _| !is_means(editor, field));
    substance
}

/// The entry with the means that are wanted now, where those are for the same thing. This is how
/// a `read` that was added or mended after a step was cut off gets to settle it.
pub fn with_means(editor: &dyn Editor, entry: &Entry, wanted: Option<&Fields>) -> Entry {
    let same = |wanted: &&Fields| substance(editor, wanted) == substance(editor, &entry.inputs);
    Entry { inputs: wanted.filter(same).unwrap_or(&entry.inputs).clone(), ..entry.clone() }
}
