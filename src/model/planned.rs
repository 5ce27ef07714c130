//! Values in a plan, parts of which may be known only after apply. They are never stored.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Fields;

/// How an unknown value is shown.
pub(super) const UNKNOWN: &str = "(known after apply)";

#[derive(Clone, Debug, PartialEq)]
pub enum Planned {
    Known(Value),
    /// Has the text to show: [`UNKNOWN`], with any text around it that is known.
    Unknown(String),
    List(Vec<Planned>),
    /// A key that is missing is unknown.
    Map(BTreeMap<String, Planned>),
}

impl Planned {
    pub fn unknown() -> Self {
        Self::Unknown(UNKNOWN.to_owned())
    }

    /// Builds a planned value from `value`, replacing each string by what `plan` makes of it and
    /// its dotted name.
    pub fn from_strings<E>(
        name: &str,
        value: &Value,
        plan: &mut impl FnMut(&str, &str) -> Result<Self, E>,
    ) -> Result<Self, E> {
        let mut inner = |key: &str, value| Self::from_strings(&dotted(name, key), value, plan);
        Ok(match value {
            Value::Array(items) => {
                let each = items.iter().enumerate().map(|(at, it)| inner(&at.to_string(), it));
                Self::List(each.collect::<Result<_, E>>()?)
            }
            Value::Object(table) => {
                let each = table.iter().map(|(key, it)| Ok((key.clone(), inner(key, it)?)));
                Self::Map(each.collect::<Result<_, E>>()?)
            }
            Value::String(text) => plan(name, text)?,
            other => Self::Known(other.clone()),
        })
    }

    /// Returns the part at `path`, which is unknown if there is none.
    pub fn at(&self, path: &[String]) -> Self {
        let Some((key, rest)) = path.split_first() else { return self.clone() };
        let index = key.parse::<usize>().ok();
        let known = |value: Option<&Value>| value.map(|it| Self::Known(it.clone()).at(rest));
        let part = match self {
            Self::Map(table) => table.get(key).map(|it| it.at(rest)),
            Self::List(items) => index.and_then(|at| items.get(at)).map(|it| it.at(rest)),
            Self::Known(Value::Array(items)) => known(index.and_then(|at| items.get(at))),
            Self::Known(value) => known(value.get(key)),
            Self::Unknown(_) => None,
        };
        part.unwrap_or_else(Self::unknown)
    }

    /// Whether there is nothing at `path`, if no key is missing only because it is unknown.
    pub fn lacks(&self, path: &[String]) -> bool {
        let Some((key, rest)) = path.split_first() else { return false };
        match self {
            Self::Map(table) => table.get(key).is_none_or(|it| it.lacks(rest)),
            Self::List(items) => {
                key.parse().ok().and_then(|at: usize| items.get(at)).is_none_or(|it| it.lacks(rest))
            }
            Self::Known(_) => !self.at(path).is_known(),
            Self::Unknown(_) => false,
        }
    }

    /// Returns the dotted names of the unknown parts.
    pub fn unknown_parts(&self, name: &str) -> Vec<String> {
        match self {
            Self::Known(_) => Vec::new(),
            Self::Unknown(_) => vec![name.to_owned()],
            Self::List(items) => (items.iter().enumerate())
                .flat_map(|(at, it)| it.unknown_parts(&dotted(name, &at.to_string())))
                .collect(),
            Self::Map(table) => {
                table.iter().flat_map(|(key, it)| it.unknown_parts(&dotted(name, key))).collect()
            }
        }
    }

    pub fn is_known(&self) -> bool {
        self.unknown_parts("").is_empty()
    }

    /// Returns the value as a plan prints it.
    pub fn shown(&self) -> Value {
        match self {
            Self::Known(value) => value.clone(),
            Self::Unknown(text) => text.as_str().into(),
            Self::List(items) => items.iter().map(Self::shown).collect(),
            Self::Map(table) => table.iter().map(|(key, it)| (key.clone(), it.shown())).collect(),
        }
    }
}

fn dotted(outer: &str, key: &str) -> String {
    if outer.is_empty() { key.to_owned() } else { format!("{outer}.{key}") }
}

impl From<Fields> for Planned {
    fn from(fields: Fields) -> Self {
        Self::Known(fields.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_unknown_part_is_unknown_however_the_rest_is_spelled() {
        let value = json!({ "env": { "A": "?", "B": UNKNOWN }, "list": [1, "?"] });
        let mut plan = |_: &str, text: &str| {
            Ok::<_, ()>(if text == "?" { Planned::unknown() } else { Planned::Known(text.into()) })
        };
        let planned = Planned::from_strings("", &value, &mut plan).unwrap();
        assert_eq!(planned.unknown_parts(""), ["env.A", "list.1"]);
        assert_eq!(planned.shown()["list"], json!([1, UNKNOWN]));
        let at = |path: &str| planned.at(&path.split('.').map(str::to_owned).collect::<Vec<_>>());
        assert!(at("env.B").is_known() && at("list.0").is_known());
        assert!(!at("env").is_known() && !at("missing").is_known());
    }
}
