//! Finds and replaces strings in fields, at any depth.

use serde_json::Value;

use crate::model::Fields;

/// Whether any string in `fields`, at any depth, contains `part`.
pub fn mention(fields: &Fields, part: &str) -> bool {
    fn within(value: &Value, part: &str) -> bool {
        match value {
            Value::String(text) => text.contains(part),
            Value::Array(items) => items.iter().any(|item| within(item, part)),
            Value::Object(inner) => inner.values().any(|item| within(item, part)),
            _ => false,
        }
    }
    fields.values().any(|value| within(value, part))
}

type Rewriter<'a> = dyn FnMut(&str, &str) -> Result<Value, String> + 'a;

/// Replaces each string with the result of `change`, which gets the field's dotted name and the
/// string. List items are named by index.
pub fn rewrite(fields: &Fields, change: &mut Rewriter) -> Result<Fields, String> {
    rewrite_table("", fields, change)
}

fn rewrite_table<'a, T: FromIterator<(String, Value)>>(
    prefix: &str,
    fields: impl IntoIterator<Item = (&'a String, &'a Value)>,
    change: &mut Rewriter,
) -> Result<T, String> {
    let field = |(key, value): (&String, _)| {
        Ok((key.clone(), rewrite_value(&format!("{prefix}{key}"), value, change)?))
    };
    fields.into_iter().map(field).collect()
}

fn rewrite_value(field: &str, value: &Value, change: &mut Rewriter) -> Result<Value, String> {
    match value {
        Value::String(text) => change(field, text),
        Value::Array(items) => (items.iter().enumerate())
            .map(|(at, item)| rewrite_value(&format!("{field}.{at}"), item, change))
            .collect(),
        Value::Object(inner) => {
            rewrite_table(&format!("{field}."), inner, change).map(Value::Object)
        }
        plain => Ok(plain.clone()),
    }
}

pub fn map_text(value: &Value, change: &impl Fn(&str) -> String) -> Value {
    rewrite_value("", value, &mut |_, text| Ok(change(text).into())).unwrap_or_default()
}

pub fn map_all_text(fields: &Fields, change: &impl Fn(&str) -> String) -> Fields {
    fields.iter().map(|(key, value)| (key.clone(), map_text(value, change))).collect()
}
