//! A resource's attributes as operators and other records get them: without nulls, and with every
//! secret encrypted.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use crate::{
    drivers::tofu::{
        schema::{Attribute, Block, Position},
        value::Value,
    },
    model::{Difference, Fields, Planned, fields, secret_ref},
    secrets::Mask,
};

const SENSITIVE: &str = "(sensitive)";
const OTHER_SENSITIVE: &str = "(another sensitive value)";
const MAX_VALUE_CHARS: usize = 8000;

pub struct Shown(pub BTreeMap<String, Planned>);

/// Makes `mask` hide the sensitive parts of `value` from now on.
pub fn learn(mask: &Mask, block: &Block, value: &Value) {
    fn walk(mask: &Mask, name: &str, at: Position, value: &Value) {
        match value {
            Value::Text(text) if at.is_secret => mask.learn_output(name, text),
            Value::List(items) => items.iter().for_each(|it| walk(mask, name, at.item(), it)),
            Value::Map(all) => all.iter().for_each(|(key, it)| walk(mask, key, at.member(key), it)),
            Value::Dynamic(_, inner) => walk(mask, name, at, inner),
            _ => {}
        }
    }
    walk(mask, "", Position::top(block), value);
}

fn sealed(
    mask: &Mask,
    (name, at): (&str, Position),
    value: &Value,
    stored: Option<&Json>,
) -> Result<Planned, String> {
    Ok(match value {
        Value::Null => Planned::Known(Json::Null),
        Value::Unknown => Planned::unknown(),
        Value::Dynamic(_, inner) => sealed(mask, (name, at), inner, stored)?,
        Value::List(items) => {
            let one = |(index, it): (usize, _)| {
                sealed(mask, (name, at.item()), it, stored.and_then(|all| all.get(index)))
            };
            Planned::List(items.iter().enumerate().map(one).collect::<Result<_, _>>()?)
        }
        Value::Map(_) => Planned::Map(members(mask, at, value, |key| stored?.get(key))?),
        leaf => {
            Planned::Known(mask.sealed_by_schema((name, leaf.to_json()), at.is_secret, stored)?)
        }
    })
}

fn members<'a>(
    mask: &Mask,
    at: Position,
    value: &Value,
    stored: impl Fn(&str) -> Option<&'a Json>,
) -> Result<BTreeMap<String, Planned>, String> {
    let set = value.members().filter(|(_, it)| **it != Value::Null);
    set.map(|(key, it)| Ok((key.clone(), sealed(mask, (key, at.member(key)), it, stored(key))?)))
        .collect()
}

/// Turns lists of tables into tables by index, and drops what is empty, so that a difference names
/// the one attribute that differs.
fn flattened(value: Json) -> Option<Json> {
    let table: serde_json::Map<_, _> = match value {
        Json::Object(all) => {
            all.into_iter().filter_map(|(key, it)| Some((key, flattened(it)?))).collect()
        }
        Json::Array(items) if items.iter().all(Json::is_object) => (items.into_iter().enumerate())
            .filter_map(|(at, it)| Some((at.to_string(), flattened(it)?)))
            .collect(),
        other => return Some(other),
    };
    (!table.is_empty()).then(|| table.into())
}

fn hidden(value: &Json, word: &str) -> Json {
    fields::map_text(value, &|text| {
        if secret_ref::split(text).len() > 1 { word } else { text }.to_owned()
    })
}

impl Shown {
    /// `stored` has the outputs so far. One that is unchanged keeps its form, so that nothing that
    /// refers to it changes.
    pub fn new(mask: &Mask, block: &Block, value: &Value, stored: &Fields) -> Result<Self, String> {
        learn(mask, block, value);
        members(mask, Position::top(block), value, |key| stored.get(key)).map(Self)
    }

    pub fn outputs(&self) -> Fields {
        self.0.iter().map(|(name, value)| (name.clone(), value.shown())).collect()
    }
}

/// Returns the name of an attribute in a difference, which says whether a manifest can set it.
pub(super) fn field_name(block: &Block, dotted: &str) -> String {
    let attribute = block.attributes.get(dotted.split('.').next().unwrap_or_default());
    let side = if attribute.is_none_or(Attribute::is_settable) { "inputs" } else { "outputs" };
    format!("{side}.{dotted}")
}

/// Compares two sets of outputs.
pub(super) fn differences(block: &Block, from: &Fields, to: &Fields) -> Vec<Difference> {
    let [from, to]: [Fields; 2] = [from, to].map(|side| {
        side.iter().filter_map(|(name, it)| Some((name.clone(), flattened(it.clone())?))).collect()
    });
    let named = |Difference { field, from, to }| {
        let was_hidden =
            from.as_ref().is_some_and(|it| it.is_string() && !secret_ref::within(it).is_empty());
        let to = to.map(|it| hidden(&it, if was_hidden { OTHER_SENSITIVE } else { SENSITIVE }));
        Difference {
            field: field_name(block, &field),
            from: from.map(|it| hidden(&it, SENSITIVE)),
            to,
        }
        .abridged(MAX_VALUE_CHARS)
    };
    let mut all: Vec<_> = fields::diff(&from, &to).into_iter().map(named).collect();
    all.sort_by_key(|it| it.field.starts_with("outputs."));
    all
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        drivers::tofu::{
            schema::{
                Nesting,
                testing::{attribute, block, nested},
            },
            value::Type,
        },
        model::quoting::Syntax,
        secrets::Vault,
    };

    #[test]
    fn a_sensitive_value_is_encrypted_wherever_it_is_and_only_its_change_is_shown() {
        let login = block([("pin", attribute(Type::Number, "optional sensitive"))]);
        let schema = block([
            ("word", attribute(Type::Text, "optional sensitive")),
            ("echo", attribute(Type::Text, "computed")),
            ("key", attribute(Type::Text, "optional")),
            ("unset", attribute(Type::Text, "optional")),
            ("login", nested(Nesting::List, 0, None, login)),
        ]);
        let of = Type::Object(
            schema.attributes.iter().map(|(name, it)| (name.clone(), it.of.clone())).collect(),
        );
        let vault = Vault::holding(&[]);
        let outputs = |word: &str| {
            let given = json!({ "word": word, "echo": format!("it is {word}"), "key": "a/b", "login": [{ "pin": 4711 }] });
            let value = Value::from_json(&given, &of).unwrap();
            Shown::new(&vault.mask(Vec::new()), &schema, &value, &Fields::new()).unwrap().outputs()
        };
        let (old, new) = (outputs("first-Word"), outputs("second-Word"));
        assert!(
            !["Word", "4711", "unset"].iter().any(|it| json!(old).to_string().contains(it)),
            "{old:?}"
        );
        assert_eq!(old["key"], "a/b");
        assert_eq!(
            vault.reveal(&old, |_| Some(Syntax::Plain)).unwrap()["echo"],
            "it is first-Word"
        );
        assert_eq!(
            json!(differences(&schema, &old, &new)),
            json!([
                { "field": "inputs.word", "from": SENSITIVE, "to": OTHER_SENSITIVE },
                { "field": "outputs.echo", "from": SENSITIVE, "to": OTHER_SENSITIVE },
            ])
        );
    }
}
