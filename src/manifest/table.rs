//! One record as a table of the manifest, to be read and edited.

use std::fmt::Write;

use crate::model::{Address, Fields};

/// The fields that TOML can hold. It has no null, which a document's body can.
pub fn writable(spec: &Fields) -> Fields {
    let mut kept = spec.clone();
    kept.retain(|_, value| toml::Value::try_from(value).is_ok());
    kept
}

/// A field that TOML cannot hold is given as JSON, in a comment.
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
