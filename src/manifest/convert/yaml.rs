//! Reads YAML keeping each scalar as written, because `0755`, `3.10` and `off` are plain text to a
//! process.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};

use crate::model::text::look_alike_in;

/// The message for exceeding the YAML parser's limits.
const TOO_LARGE: &str = "the file is too large to convert: the limits are 250,000 keys and values after expanding aliases, and 64 levels of nesting";

/// Parses YAML into a value that contains only mappings, lists, strings and null.
pub fn read(text: &str) -> Result<Value, String> {
    // Hundreds of processes may legitimately share one anchor.
    let options = || serde_saphyr::options! { budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false } };
    let spelled = serde_saphyr::from_str_with_options(text, options()).and_then(|typed: Value| {
        serde_saphyr::with_deserializer_from_str_with_options(text, options(), |again| {
            Spelled(&typed).deserialize(again)
        })
    });
    spelled.map_err(|error| match error.without_snippet().to_string() {
        why if why.contains("budget") || why.contains("limit") => TOO_LARGE.to_owned(),
        why => {
            let number = error.location().and_then(|at| usize::try_from(at.line()).ok());
            let line = number.and_then(|number| text.lines().nth(number.checked_sub(1)?));
            why + &look_alike_in(line.unwrap_or_default())
        }
    })
}

/// Deserialises a value a second time, reading as strings the scalars that the first pass found.
struct Spelled<'a>(&'a Value);

impl<'de> DeserializeSeed<'de> for Spelled<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        match self.0 {
            Value::Object(_) => from.deserialize_map(self),
            Value::Array(_) => from.deserialize_seq(self),
            Value::Null => IgnoredAny::deserialize(from).map(|_| Value::Null),
            _ => String::deserialize(from).map(Value::String),
        }
    }
}

impl<'de> Visitor<'de> for Spelled<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a mapping or a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = from.next_element_seed(Spelled(&self.0[items.len()]))? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        let mut keys = Map::new();
        while let Some(key) = from.next_key::<String>()? {
            let value = from.next_value_seed(Spelled(&self.0[&key]))?;
            keys.insert(key, value);
        }
        Ok(keys.into())
    }
}

/// Interprets a scalar as a boolean, accepting YAML 1.1 spellings too.
pub fn flag(value: &Value) -> Option<bool> {
    match &*value.as_str()?.to_lowercase() {
        "true" | "yes" | "on" | "y" => Some(true),
        "false" | "no" | "off" | "n" => Some(false),
        _ => None,
    }
}
