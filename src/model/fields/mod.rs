//! The untyped form of specs, inputs and outputs, and the operations on it.

mod compare;
mod texts;

use serde::{
    Serialize,
    de::{DeserializeOwned, value::MapDeserializer},
};
use serde_json::Value;

pub use self::{
    compare::{Clash, Difference, clashes, diff, drift, flatten, merge},
    texts::{map_all_text, map_text, mention, rewrite},
};
use super::Fields;

/// Converts a struct to fields. Anything that is not an object gives no fields.
pub fn of(value: &impl Serialize) -> Fields {
    match serde_json::to_value(value) {
        Ok(Value::Object(fields)) => fields.into(),
        _ => Fields::new(),
    }
}

pub fn parse<T: DeserializeOwned>(fields: &Fields) -> Result<T, String> {
    let pairs = fields.iter().map(|(key, value)| (key.as_str(), value));
    T::deserialize(MapDeserializer::new(pairs))
        .map_err(|error: serde_json::Error| error.to_string())
}

/// Returns the value at `path`. In a list, the key is the item's index.
pub fn get<'a>(fields: &'a Fields, path: &[impl AsRef<str>]) -> Option<&'a Value> {
    let (first, rest) = path.split_first()?;
    rest.iter().try_fold(fields.get(first.as_ref())?, |value, key| match value {
        Value::Array(items) => items.get(key.as_ref().parse::<usize>().ok()?),
        _ => value.get(key.as_ref()),
    })
}

/// Sets the field at `path`, creating tables as needed; `None` removes it.
pub fn set(fields: &mut Fields, path: &[impl AsRef<str>], value: Option<Value>) {
    let Some((first, rest)) = path.split_first() else { return };
    let key = first.as_ref();
    if rest.is_empty() {
        match value {
            Some(value) => fields.insert(key.to_owned(), value),
            None => fields.remove(key),
        };
        return;
    }
    if value.is_some() && !fields.get(key).is_some_and(Value::is_object) {
        fields.insert(key.to_owned(), Fields::new().into());
    }
    if let Some(Value::Object(inner)) = fields.get_mut(key) {
        let mut table = std::mem::take(inner).into();
        set(&mut table, rest, value);
        inner.extend(table);
    }
}

/// Returns `base` with each field of `over` replacing its own. Does not recurse into tables.
pub fn overlaid(base: &Fields, over: Fields) -> Fields {
    let mut all = base.clone();
    all.extend(over);
    all
}

/// Returns `base` with each value of `dotted` set under its dotted name.
pub fn with_dotted(base: &Fields, dotted: &Fields) -> Fields {
    let mut all = base.clone();
    for (name, value) in dotted {
        set(&mut all, &name.split('.').collect::<Vec<_>>(), Some(value.clone()));
    }
    all
}

/// Lays `over` on `base`. Tables are merged, and any other value replaces the old one.
pub fn lay_over(base: &mut Fields, over: Fields) {
    for (name, value) in over {
        let merged = match (base.remove(&name), value) {
            (Some(Value::Object(old)), Value::Object(new)) => {
                let mut inner = old.into();
                lay_over(&mut inner, new.into());
                inner.into()
            }
            (_, value) => value,
        };
        base.insert(name, merged);
    }
}

/// Returns the approximate size of the names and values, in bytes.
pub fn size(fields: &Fields) -> u64 {
    fn of_field((name, value): (&String, &Value)) -> usize {
        name.len() + of_value(value)
    }
    fn of_value(value: &Value) -> usize {
        match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(|item| 1 + of_value(item)).sum(),
            Value::Object(inner) => inner.iter().map(of_field).sum(),
            _ => 8,
        }
    }
    fields.iter().map(of_field).sum::<usize>() as u64
}

/// Whether a value from a server or a script is nested too deeply. It is stored inside outputs, and
/// so at a greater depth than a spec.
pub fn is_too_deep(value: &Value) -> bool {
    fn exceeds(value: &Value, levels: usize) -> bool {
        match value {
            Value::Array(items) => {
                levels == 0 || items.iter().any(|item| exceeds(item, levels - 1))
            }
            Value::Object(inner) => {
                levels == 0 || inner.values().any(|item| exceeds(item, levels - 1))
            }
            _ => false,
        }
    }
    exceeds(value, 48)
}

/// Whether the field with this dotted name is `outer`, or inside it.
pub fn is_under(field: &str, outer: &str) -> bool {
    field.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

pub fn overlap(one: &str, other: &str) -> bool {
    is_under(one, other) || is_under(other, one)
}

pub fn is_among(field: &str, outers: &[&str]) -> bool {
    outers.iter().any(|outer| is_under(field, outer))
}

/// Formats a value for display: a string without quotes, anything else as JSON.
pub fn show(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
