//! The values that a provider takes and returns, in its two encodings: `MessagePack` in calls, and
//! JSON in a stored state.

use std::collections::BTreeMap;

use rmpv::Value as Packed;
use serde_json::{Value as Json, json};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Type {
    Text,
    Number,
    Bool,
    /// Each value carries its own type.
    Dynamic,
    List(Box<Type>),
    Set(Box<Type>),
    Map(Box<Type>),
    Object(BTreeMap<String, Type>),
    Tuple(Vec<Type>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    #[default]
    Null,
    /// Known only after apply.
    Unknown,
    Bool(bool),
    /// In decimal, because a number can have any precision. See [`Value::number`].
    Number(String),
    Text(String),
    /// A list, a tuple or a set. A set is sorted, so that equal sets compare as equal.
    List(Vec<Value>),
    /// A map or an object.
    Map(BTreeMap<String, Value>),
    Dynamic(Type, Box<Value>),
}

/// Any decimal with this many digits survives a conversion to `f64` and back.
const EXACT_DIGITS: usize = 15;

impl Type {
    pub fn from_json(json: &Json) -> Option<Self> {
        let inner = |json| Self::from_json(json).map(Box::new);
        Some(match (json.as_str().or(json[0].as_str())?, &json[1]) {
            ("string", _) => Self::Text,
            ("number", _) => Self::Number,
            ("bool", _) => Self::Bool,
            ("dynamic", _) => Self::Dynamic,
            ("list", item) => Self::List(inner(item)?),
            ("set", item) => Self::Set(inner(item)?),
            ("map", item) => Self::Map(inner(item)?),
            ("object", Json::Object(all)) => {
                let each = all.iter().map(|(name, it)| Some((name.clone(), Self::from_json(it)?)));
                Self::Object(each.collect::<Option<_>>()?)
            }
            ("tuple", Json::Array(all)) => {
                Self::Tuple(all.iter().map(Self::from_json).collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }

    fn to_json(&self) -> Json {
        match self {
            Self::Text => "string".into(),
            Self::Number => "number".into(),
            Self::Bool => "bool".into(),
            Self::Dynamic => "dynamic".into(),
            Self::List(item) => json!(["list", item.to_json()]),
            Self::Set(item) => json!(["set", item.to_json()]),
            Self::Map(item) => json!(["map", item.to_json()]),
            Self::Object(all) => {
                let each = all.iter().map(|(name, it)| (name.clone(), it.to_json()));
                json!(["object", each.collect::<Json>()])
            }
            Self::Tuple(all) => json!(["tuple", all.iter().map(Self::to_json).collect::<Json>()]),
        }
    }

    /// Returns the type of the item at `index`, if this is a sequence.
    pub fn item(&self, index: usize) -> Option<&Self> {
        match self {
            Self::List(item) | Self::Set(item) => Some(item),
            Self::Tuple(all) => all.get(index),
            _ => None,
        }
    }

    /// Returns the type under `key`, if this is a map or an object.
    pub fn member(&self, key: &str) -> Option<&Self> {
        match self {
            Self::Map(item) => Some(item),
            Self::Object(all) => all.get(key),
            _ => None,
        }
    }

    /// Builds a sequence of this type. Items with unknown parts may turn out to differ, so a set
    /// keeps them all.
    pub fn sequence(&self, mut items: Vec<Value>) -> Value {
        if matches!(self, Self::Set(_)) {
            items.sort();
            items.dedup_by(|a, b| a == b && a.is_known());
        }
        Value::List(items)
    }

    /// Builds a map or an object of this type. An object gets all of its attributes.
    pub fn table(&self, mut members: BTreeMap<String, Value>) -> Value {
        if let Self::Object(all) = self {
            for name in all.keys() {
                if !members.contains_key(name) {
                    members.insert(name.clone(), Value::Null);
                }
            }
        }
        Value::Map(members)
    }

    /// Names the type as `explain` prints it.
    pub fn name(&self) -> String {
        match self {
            Self::Text => "string".to_owned(),
            Self::Number => "number".to_owned(),
            Self::Bool => "bool".to_owned(),
            Self::Dynamic => "any".to_owned(),
            Self::List(item) => format!("list of {}", item.name()),
            Self::Set(item) => format!("set of {}", item.name()),
            Self::Map(item) => format!("map of {}", item.name()),
            Self::Object(_) => "table".to_owned(),
            Self::Tuple(_) => "list".to_owned(),
        }
    }
}

impl Value {
    /// Parses a decimal number into the one form in which equal numbers are equal.
    pub fn number(text: &str) -> Option<Self> {
        let float = text.parse::<f64>().ok().filter(|it| !it.is_nan())?;
        Some(Self::Number(match text.parse::<i128>() {
            Ok(whole) => whole.to_string(),
            Err(_) if text.bytes().filter(u8::is_ascii_digit).count() > EXACT_DIGITS => {
                text.to_owned()
            }
            Err(_) => float.to_string(),
        }))
    }

    /// Whether no part of the value is unknown.
    pub fn is_known(&self) -> bool {
        match self {
            Self::Unknown => false,
            Self::List(items) => items.iter().all(Self::is_known),
            Self::Map(members) => members.values().all(Self::is_known),
            Self::Dynamic(_, inner) => inner.is_known(),
            _ => true,
        }
    }

    /// Returns the part under `key`, which is null if there is none and unknown if this is.
    pub fn get(&self, key: &str) -> &Self {
        match self {
            Self::Map(members) => members.get(key),
            Self::List(items) => key.parse().ok().and_then(|at: usize| items.get(at)),
            Self::Dynamic(_, inner) => Some(inner.get(key)),
            Self::Unknown => Some(self),
            _ => None,
        }
        .unwrap_or(&Self::Null)
    }

    pub fn at(&self, path: &[impl AsRef<str>]) -> &Self {
        path.iter().fold(self, |value, key| value.get(key.as_ref()))
    }

    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }

    pub fn members(&self) -> impl Iterator<Item = (&String, &Self)> {
        if let Self::Map(members) = self { Some(members) } else { None }.into_iter().flatten()
    }

    /// Replaces the member `key`, if this is a map or an object.
    pub fn set(&mut self, key: &str, value: Self) {
        if let Self::Map(members) = self {
            members.insert(key.to_owned(), value);
        }
    }

    pub fn pack(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        // Writing to a vector cannot fail.
        let _ = rmpv::encode::write_value(&mut bytes, &self.packed());
        bytes
    }

    fn packed(&self) -> Packed {
        match self {
            Self::Null => Packed::Nil,
            Self::Unknown => Packed::Ext(0, vec![0]),
            Self::Bool(flag) => (*flag).into(),
            Self::Number(text) => {
                text.parse::<i64>().map_or_else(|_| (&**text).into(), Packed::from)
            }
            Self::Text(text) => (&**text).into(),
            Self::List(items) => items.iter().map(Self::packed).collect(),
            Self::Map(members) => Packed::Map(
                members.iter().map(|(key, it)| ((&**key).into(), it.packed())).collect(),
            ),
            Self::Dynamic(own, inner) => {
                Packed::Array(vec![own.to_json().to_string().into_bytes().into(), inner.packed()])
            }
        }
    }

    pub fn unpack(mut bytes: &[u8], of: &Type) -> Option<Self> {
        Self::unpacked(rmpv::decode::read_value(&mut bytes).ok()?, of)
    }

    fn unpacked(packed: Packed, of: &Type) -> Option<Self> {
        Some(match (packed, of) {
            (Packed::Nil, _) => Self::Null,
            (Packed::Ext(..), _) => Self::Unknown,
            (Packed::Boolean(flag), Type::Bool) => Self::Bool(flag),
            (Packed::Integer(whole), Type::Number) => Self::Number(whole.to_string()),
            (float @ (Packed::F32(_) | Packed::F64(_)), Type::Number) => {
                Self::Number(float.as_f64()?.to_string())
            }
            (Packed::String(text), Type::Number) => Self::number(text.as_str()?)?,
            (Packed::String(text), Type::Text) => {
                Self::Text(String::from_utf8_lossy(text.as_bytes()).into_owned())
            }
            (Packed::Array(pair), Type::Dynamic) => {
                let [own, inner] = <[Packed; 2]>::try_from(pair).ok()?;
                let own = Type::from_json(&serde_json::from_slice(own.as_slice()?).ok()?)?;
                let inner = Self::unpacked(inner, &own)?;
                Self::Dynamic(own, inner.into())
            }
            (Packed::Array(items), _) => {
                let each =
                    items.into_iter().enumerate().map(|(at, it)| Self::unpacked(it, of.item(at)?));
                of.sequence(each.collect::<Option<_>>()?)
            }
            (Packed::Map(members), _) => {
                let each = members.into_iter().map(|(key, it)| {
                    let key = key.as_str()?.to_owned();
                    let value = Self::unpacked(it, of.member(&key)?)?;
                    Some((key, value))
                });
                of.table(each.collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }

    /// Returns the JSON of a stored state, in which nothing is unknown.
    pub fn to_json(&self) -> Json {
        match self {
            Self::Null | Self::Unknown => Json::Null,
            Self::Bool(flag) => (*flag).into(),
            // A number that JSON parsers would round is written as text, which providers accept.
            Self::Number(text) => match text.parse::<serde_json::Number>() {
                Ok(number) if number.to_string() == *text => number.into(),
                _ => text.as_str().into(),
            },
            Self::Text(text) => text.as_str().into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(members) => {
                members.iter().map(|(key, it)| (key.clone(), it.to_json())).collect()
            }
            Self::Dynamic(own, inner) => json!({ "type": own.to_json(), "value": inner.to_json() }),
        }
    }

    pub fn from_json(json: &Json, of: &Type) -> Option<Self> {
        Some(match (json, of) {
            (Json::Null, _) => Self::Null,
            (_, Type::Dynamic) => {
                let own = Type::from_json(&json["type"])?;
                let inner = Self::from_json(&json["value"], &own)?;
                Self::Dynamic(own, inner.into())
            }
            (Json::Bool(flag), Type::Bool) => Self::Bool(*flag),
            (Json::Number(number), Type::Number) => Self::number(&number.to_string())?,
            (Json::String(text), Type::Number) => Self::number(text)?,
            (Json::String(text), Type::Text) => Self::Text(text.clone()),
            (Json::Array(items), _) => {
                let each =
                    items.iter().enumerate().map(|(at, it)| Self::from_json(it, of.item(at)?));
                of.sequence(each.collect::<Option<_>>()?)
            }
            (Json::Object(members), _) => {
                let each = (members.iter())
                    .map(|(key, it)| Some((key.clone(), Self::from_json(it, of.member(key)?)?)));
                of.table(each.collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn typed(of: &Json, value: &Json) -> (Type, Value) {
        let of = Type::from_json(of).unwrap();
        let value = Value::from_json(value, &of).unwrap();
        (of, value)
    }

    #[test]
    fn a_value_survives_both_encodings() {
        let (of, value) = typed(
            &json!(["object", {
                "big": "number", "part": "number", "tags": ["map", "string"], "any": "dynamic",
                "pair": ["tuple", ["bool", "string"]], "none": ["list", "number"],
            }]),
            &json!({
                "big": "123456789012345678901234567890.5", "part": 0.1, "tags": { "é": "" },
                "any": { "type": ["list", "number"], "value": [-1, 9_007_199_254_740_993_u64] },
                "pair": [true, "a"],
            }),
        );
        assert_eq!(Value::unpack(&value.pack(), &of).as_ref(), Some(&value));
        assert_eq!(Value::from_json(&value.to_json(), &of).as_ref(), Some(&value));
        assert_eq!(value.to_json()["big"], "123456789012345678901234567890.5");
        assert_eq!(value.to_json()["any"]["value"][1], 9_007_199_254_740_993_u64);
    }

    #[test]
    fn sets_are_equal_in_any_order_and_numbers_in_any_spelling() {
        let set = json!(["set", "number"]);
        assert_eq!(typed(&set, &json!([2, "1.50", 2.0])), typed(&set, &json!([1.5, "2"])));
        let list = json!(["list", "number"]);
        assert_ne!(typed(&list, &json!([2, 1])), typed(&list, &json!([1, 2])));
    }

    #[test]
    fn any_extension_is_an_unknown_value() {
        assert_eq!(Value::Unknown.pack(), [0xd4, 0, 0]);
        // An unknown value that is known not to be null.
        let refined = [0xc7, 3, 12, 0x81, 1, 0xc2];
        assert_eq!(Value::unpack(&refined, &Type::Text), Some(Value::Unknown));
        assert_eq!(Value::unpack(&[0xc3], &Type::Text), None);
    }
}
