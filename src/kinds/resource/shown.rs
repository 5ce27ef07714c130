//! A resource's attributes as operators and other records get them: without nulls, and with every
//! secret encrypted.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value as Json;

use crate::{
    drivers::tofu::{
        schema::{Attribute, Block, Position},
        value::{Type, Value},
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

/// Whether the value has the form of an MD5, SHA-1 or SHA-2 hash, in hex or Base64.
fn is_hash(value: &Value) -> bool {
    const BYTES: [usize; 5] = [16, 20, 32, 48, 64];
    let Value::Text(text) = value else { return false };
    let is_hex = text.bytes().all(|it| it.is_ascii_hexdigit());
    BYTES.iter().any(|&bytes| is_hex && text.len() == 2 * bytes)
        || (text.ends_with('=') && STANDARD.decode(text).is_ok_and(|it| BYTES.contains(&it.len())))
}

/// Takes the tables that both sides have out of every set. A set has no order, so the rest would
/// otherwise be compared with tables that have only moved.
fn drop_shared(of: &Type, from: &mut Json, to: &mut Json) {
    match (of, from, to) {
        (Type::Set(inner), Json::Array(from), Json::Array(to))
            if matches!(**inner, Type::Object(_)) =>
        {
            let [old, new] = [&*from, &*to]
                .map(|side| side.iter().map(|it| (filled_in(it), it.clone())).collect::<Vec<_>>());
            for (side, own, other) in [(from, &old, &new), (to, &new, &old)] {
                let rest = own.iter().filter(|(it, _)| !other.iter().any(|(same, _)| same == it));
                *side = rest.map(|(_, whole)| whole.clone()).collect();
            }
        }
        (Type::List(inner), Json::Array(from), Json::Array(to)) => {
            from.iter_mut().zip(to).for_each(|(from, to)| drop_shared(inner, from, to));
        }
        (Type::Object(all), Json::Object(from), Json::Object(to)) => {
            for (name, inner) in all {
                if let Some((from, to)) = from.get_mut(name).zip(to.get_mut(name)) {
                    drop_shared(inner, from, to);
                }
            }
        }
        _ => {}
    }
}

/// Returns a table's members that are not empty. The older SDK mixes up empty and missing ones.
fn filled_in(table: &Json) -> BTreeMap<String, Json> {
    let all = table.as_object().into_iter().flatten();
    let filled = all.filter(|(_, it)| *it != "" && !it.as_array().is_some_and(Vec::is_empty));
    filled.map(|(name, it)| (name.clone(), it.clone())).collect()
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
        let mut all = members(mask, Position::top(block), value, |key| stored.get(key))?;
        // A hash of a secret would let a reader test guesses of it.
        let has_secret = |it: &Planned| !secret_ref::within(&it.shown()).is_empty();
        let mut hashes = (value.members())
            .filter(|(name, it)| {
                block.attributes.get(*name).is_some_and(|it| it.computed) && is_hash(it)
            })
            .peekable();
        if hashes.peek().is_some() && all.values().any(has_secret) {
            for (name, hash) in hashes {
                let sealed =
                    mask.sealed_by_schema((name, hash.to_json()), true, stored.get(name))?;
                all.insert(name.clone(), Planned::Known(sealed));
            }
        }
        Ok(Self(all))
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
    let (mut from, mut to) = (from.clone(), to.clone());
    for (name, attribute) in &block.attributes {
        if let Some((from, to)) = from.get_mut(name).zip(to.get_mut(name)) {
            drop_shared(&attribute.of, from, to);
        }
    }
    let [from, to]: [Fields; 2] = [from, to].map(|side| {
        side.into_iter().filter_map(|(name, it)| Some((name, flattened(it)?))).collect()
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
        drivers::tofu::schema::{
            Nesting,
            testing::{attribute, block, nested},
        },
        model::quoting::Syntax,
        secrets::Vault,
    };

    #[test]
    fn a_difference_in_a_set_names_only_the_tables_that_come_or_go() {
        let rule = block([
            ("port", attribute(Type::Number, "required")),
            ("note", attribute(Type::Text, "optional")),
        ]);
        let schema = block([("rule", nested(Nesting::Set, 0, None, rule))]);
        let from =
            json!({ "rule": [{ "port": 22 }, { "port": 443, "note": "" }, { "port": 8080 }] });
        let to = json!({ "rule": [{ "port": 443 }, { "port": 8080 }] });
        let found = differences(&schema, &fields::of(&from), &fields::of(&to));
        let [Difference { field, from, to: None }] = &found[..] else { panic!("{found:?}") };
        assert!(field.starts_with("inputs.rule"), "{field}");
        assert!(json!(from).to_string().contains("22") && !json!(from).to_string().contains("443"));
    }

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
