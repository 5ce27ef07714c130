//! Formats one record as a manifest table, for display and editing.

use std::fmt::Write;

use crate::model::{Address, Fields};

/// Returns the fields that TOML can represent. TOML has no null, but a document's body can contain
/// one.
pub fn writable(spec: &Fields) -> Fields {
    let mut kept = spec.clone();
    kept.retain(|_, value| toml::Value::try_from(value).is_ok());
    kept
}

/// Formats the table. A field that TOML cannot represent is written as JSON in a comment.
pub fn write(address: &Address, spec: &Fields) -> String {
    let mut text = format!("[{address}]\n");
    for (field, value) in spec {
        let _ = match toml::Value::try_from(value) {
            Ok(value) => writeln!(text, "{field} = {value}"),
            Err(_) => writeln!(text, "# {field} = {value}"),
        };
    }
    text
}
