//! The untyped form of a spec, of inputs and of outputs, and what can be done with any of them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

/// Keys are sorted, which makes the JSON form canonical.
pub type Fields = serde_json::Map<String, Value>;

/// One field that differs. `None` means that it is not set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    pub field: String,
    pub from: Option<Value>,
    pub to: Option<Value>,
}

/// The fields of a struct. Anything that is not an object has none.
pub fn of(value: &impl Serialize) -> Fields {
    match serde_json::to_value(value) {
        Ok(Value::Object(fields)) => fields,
        _ => Fields::new(),
    }
}

pub fn parse<T: DeserializeOwned>(fields: &Fields) -> Result<T, String> {
    T::deserialize(fields).map_err(|error| error.to_string())
}

pub fn get<'a>(fields: &'a Fields, path: &[impl AsRef<str>]) -> Option<&'a Value> {
    let (first, rest) = path.split_first()?;
    rest.iter().try_fold(fields.get(first.as_ref())?, |value, key| value.get(key.as_ref()))
}

/// Sets the field at `path`, making tables on the way; `None` removes it.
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
        set(inner, rest, value);
    }
}

/// Differences field by field, under dotted names. Tables are entered; lists are single values.
pub fn diff(from: &Fields, to: &Fields) -> Vec<Difference> {
    let mut found = Vec::new();
    diff_under("", from, to, &mut found);
    found
}

fn diff_under(prefix: &str, from: &Fields, to: &Fields, found: &mut Vec<Difference>) {
    let empty = Fields::new();
    for key in from.keys().chain(to.keys()).collect::<BTreeSet<_>>() {
        let (old, new) = (from.get(key), to.get(key));
        if old == new {
            continue;
        }
        let field = format!("{prefix}{key}");
        match (table(old, &empty), table(new, &empty)) {
            (Some(old), Some(new)) if old != new => {
                diff_under(&format!("{field}."), old, new, found);
            }
            _ => found.push(Difference { field, from: old.cloned(), to: new.cloned() }),
        }
    }
}

/// The value as a table, where an unset one counts as empty.
fn table<'a>(value: Option<&'a Value>, empty: &'a Fields) -> Option<&'a Fields> {
    value.map_or(Some(empty), Value::as_object)
}

/// Carries what changed from `base` to `edited` over to `live`, whose other fields stay.
pub fn merge(base: &Fields, edited: &Fields, live: &Fields) -> Fields {
    let empty = Fields::new();
    let mut merged = live.clone();
    for key in base.keys().chain(edited.keys()) {
        let (old, new) = (base.get(key), edited.get(key));
        if old == new {
            continue;
        }
        let value = match (table(old, &empty), table(new, &empty), live.get(key)) {
            (Some(old), Some(inner), Some(Value::Object(live))) => {
                let inner = merge(old, inner, live);
                (new.is_some() || !inner.is_empty()).then(|| inner.into())
            }
            _ => new.cloned(),
        };
        set(&mut merged, &[key], value);
    }
    merged
}

/// A value as an operator reads it: text bare, anything else as JSON.
pub fn show(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_edit_wins_and_other_live_values_stay() {
        let base = of(&json!({"instances": 3, "dir": "a", "env": {"A": "1", "B": "1"}}));
        let edited = of(&json!({"instances": 3, "env": {"A": "2", "B": "1"}}));
        let live = of(&json!({"instances": 0, "dir": "a", "env": {"A": "9", "B": "9", "C": "9"}}));
        let merged = json!({"instances": 0, "env": {"A": "2", "B": "9", "C": "9"}});
        assert_eq!(merge(&base, &edited, &live), of(&merged));
    }

    #[test]
    fn removing_a_table_keeps_only_what_was_added_live() {
        let base = of(&json!({"env": {"A": "1"}}));
        assert_eq!(merge(&base, &Fields::new(), &base), Fields::new());
        let live = of(&json!({"env": {"A": "1", "B": "2"}}));
        assert_eq!(merge(&base, &Fields::new(), &live), of(&json!({"env": {"B": "2"}})));
    }

    #[test]
    fn differences_name_nested_fields() {
        let from = of(&json!({"same": 1, "env": {"A": "1"}}));
        let to = of(&json!({"same": 1, "env": {"B": "2"}, "health": {}}));
        let names: Vec<_> = diff(&from, &to).into_iter().map(|d| d.field).collect();
        assert_eq!(names, ["env.A", "env.B", "health"]);
    }
}
