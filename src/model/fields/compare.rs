//! Diffs and three-way merges of fields.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{set, show};
use crate::model::{Fields, text};

/// One field that differs. `None` means that it is not set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    pub field: String,
    pub from: Option<Value>,
    pub to: Option<Value>,
}

/// Returns the differences field by field, under dotted names. Recurses into tables; lists are
/// single values.
pub fn diff(from: &Fields, to: &Fields) -> Vec<Difference> {
    let mut found = Vec::new();
    diff_under("", from, to, &mut found);
    found
}

/// Returns every value under its dotted name.
pub fn flatten(fields: &Fields) -> Fields {
    diff(&Fields::new(), fields).into_iter().filter_map(|it| Some((it.field, it.to?))).collect()
}

fn diff_under(prefix: &str, from: &Fields, to: &Fields, found: &mut Vec<Difference>) {
    if from == to {
        return;
    }
    for key in from.keys().chain(to.keys()).collect::<BTreeSet<_>>() {
        let (old, new) = (from.get(key), to.get(key));
        if old == new {
            continue;
        }
        let field = format!("{prefix}{key}");
        match (table(old), table(new)) {
            (Some(old), Some(new)) if old != new => {
                diff_under(&format!("{field}."), &old, &new, found);
            }
            _ => found.push(Difference { field, from: old.cloned(), to: new.cloned() }),
        }
    }
}

/// Returns the value as a table. An unset value counts as an empty table.
fn table(value: Option<&Value>) -> Option<Fields> {
    value.map_or(Some(Fields::new()), |value| value.as_object().map(Fields::from))
}

/// Applies the changes from `base` to `edited` to `live`, keeping the other fields of `live`.
pub fn merge(base: &Fields, edited: &Fields, live: &Fields) -> Fields {
    let mut merged = live.clone();
    for key in base.keys().chain(edited.keys()) {
        let (old, new) = (base.get(key), edited.get(key));
        if old == new {
            continue;
        }
        let value = match (table(old), table(new), live.get(key)) {
            (Some(old), Some(inner), Some(Value::Object(live))) => {
                let inner = merge(&old, &inner, &live.into());
                (new.is_some() || !inner.is_empty()).then(|| inner.into())
            }
            _ => new.cloned(),
        };
        set(&mut merged, &[key], value);
    }
    merged
}

/// A field that two sides have each changed from the same base, in different ways.
#[derive(Clone, Debug, PartialEq)]
pub struct Clash {
    pub path: Vec<String>,
    pub base: Option<Value>,
    pub mine: Option<Value>,
    pub theirs: Option<Value>,
}

/// Returns the fields in which [`merge`] would overwrite a change in `theirs` with one in `mine`.
pub fn clashes(base: &Fields, mine: &Fields, theirs: &Fields) -> Vec<Clash> {
    let mut found = Vec::new();
    for key in base.keys().chain(mine.keys()).collect::<BTreeSet<_>>() {
        let [old, new, live] = [base, mine, theirs].map(|side| side.get(key));
        if old == new || live == old || live == new {
            continue;
        }
        if let (Some(old), Some(new), Some(Value::Object(live))) = (table(old), table(new), live) {
            let under =
                |inner: Clash| Clash { path: [vec![key.clone()], inner.path].concat(), ..inner };
            found.extend(clashes(&old, &new, &live.into()).into_iter().map(under));
        } else {
            let [base, mine, theirs] = [old, new, live].map(Option::<&Value>::cloned);
            found.push(Clash { path: vec![key.clone()], base, mine, theirs });
        }
    }
    found
}

/// Returns how a resource differs from its desired value. Only the desired fields are compared,
/// because servers add their own, even inside lists.
pub fn drift(field: &str, wanted: &Value, found: Option<&Value>) -> Vec<Difference> {
    match (wanted, found) {
        (Value::Object(wanted), Some(Value::Object(found))) => (wanted.iter())
            .flat_map(|(key, wanted)| drift(&format!("{field}.{key}"), wanted, found.get(key)))
            .collect(),
        (Value::Array(wanted), Some(Value::Array(found))) if wanted.len() == found.len() => {
            (wanted.iter().zip(found).enumerate())
                .flat_map(|(at, (wanted, found))| {
                    drift(&format!("{field}.{at}"), wanted, Some(found))
                })
                .collect()
        }
        // JSON has one kind of number, so 1.0 may come back as 1.
        (Value::Number(a), Some(Value::Number(b)))
            if (a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64() =>
        {
            Vec::new()
        }
        _ if Some(wanted) == found => Vec::new(),
        _ => {
            vec![Difference {
                field: field.to_owned(),
                from: Some(wanted.clone()),
                to: found.cloned(),
            }]
        }
    }
}

impl Difference {
    /// Truncates each value to about `longest` characters, starting just before their first
    /// difference.
    #[must_use]
    pub fn abridged(self, longest: usize) -> Self {
        let [from, to] =
            [&self.from, &self.to].map(|value| value.as_ref().map(show).unwrap_or_default());
        let skip = text::diff_offset(&from, &to, longest);
        let is_long = [&from, &to].iter().any(|text| text.chars().nth(longest).is_some());
        let cut = |value: Value, text: &str| {
            if !is_long || !(value.is_string() || value.is_array() || value.is_object()) {
                return value;
            }
            text::excerpt(text, skip, longest).into()
        };
        Self {
            field: self.field,
            from: self.from.map(|value| cut(value, &from)),
            to: self.to.map(|value| cut(value, &to)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::fields::of;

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
    fn only_different_changes_to_one_field_clash() {
        let base =
            of(&json!({"a": 1, "b": 1, "env": {"A.x": "1", "B": "1"}, "health": {"tcp": true}}));
        let mine =
            of(&json!({"a": 2, "b": 2, "env": {"A.x": "2", "B": "1"}, "health": {"tcp": false}}));
        let theirs = of(&json!({"a": 2, "b": 1, "c": 3, "env": {"A.x": "3", "B": "3"}}));
        let paths: Vec<_> = clashes(&base, &mine, &theirs).into_iter().map(|it| it.path).collect();
        assert_eq!(paths, [vec!["env", "A.x"], vec!["health"]]);
    }

    fn drifted(wanted: &Value, found: &Value) -> Vec<String> {
        drift("body", wanted, Some(found)).into_iter().map(|difference| difference.field).collect()
    }

    #[test]
    fn drift_is_judged_on_the_named_fields_only() {
        let wanted = json!({"on": true, "rate": 1.0, "rules": [{"to": "a"}]});
        let same = json!({"on": true, "rate": 1, "rules": [{"to": "a", "id": 7}], "etag": "x"});
        assert_eq!(drifted(&wanted, &same), [""; 0]);
        assert_eq!(
            drifted(&wanted, &json!({"rate": 2, "rules": []})),
            ["body.on", "body.rate", "body.rules"]
        );
    }

    #[test]
    fn large_integers_are_compared_exactly() {
        assert_eq!(
            drifted(&json!(9_007_199_254_740_993_u64), &json!(9_007_199_254_740_992_u64)),
            ["body"]
        );
    }

    #[test]
    fn long_values_are_truncated_around_their_first_difference() {
        let text = |middle| Some(json!(format!("{0}{middle}{0}", "x".repeat(50))));
        let cut = Difference { field: "f".into(), from: text("a"), to: text("b") }.abridged(8);
        assert_eq!((cut.from, cut.to), (Some(json!("…xxaxxx…")), Some(json!("…xxbxxx…"))));
    }

    #[test]
    fn differences_name_nested_fields() {
        let from = of(&json!({"same": 1, "env": {"A": "1"}}));
        let to = of(&json!({"same": 1, "env": {"B": "2"}, "health": {}}));
        let names: Vec<_> = diff(&from, &to).into_iter().map(|d| d.field).collect();
        assert_eq!(names, ["env.A", "env.B", "health"]);
    }
}
