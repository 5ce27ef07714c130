//! Turns the inputs of a manifest into the typed configuration that a provider takes.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json};

use super::{
    schema::{Attribute, Block, Nested, Nesting},
    value::{Type, Value},
};
use crate::{
    model::text::{nearest, suggestion},
    schema::{Path, Problem},
};

/// Converts the table `given`, which is at `field` in its record. `is_unknown` gets the path and
/// the content of each text. No problem quotes a value, because it may be a secret.
pub fn convert(
    block: &Block,
    (field, given): (&str, &Json),
    is_unknown: &dyn Fn(&[String], &str) -> bool,
) -> Result<Value, Vec<Problem>> {
    Converter {
        path: vec![field.to_owned()],
        problems: Vec::new(),
        is_unknown,
        checks_required: true,
    }
    .run(block, given)
}

/// Like [`convert`], for a provider's own configuration. What that requires can depend on its
/// environment variables, so only the provider checks that.
pub fn convert_for_provider(
    block: &Block,
    (field, given): (&str, &Json),
    is_unknown: &dyn Fn(&[String], &str) -> bool,
) -> Result<Value, Vec<Problem>> {
    Converter {
        path: vec![field.to_owned()],
        problems: Vec::new(),
        is_unknown,
        checks_required: false,
    }
    .run(block, given)
}

struct Converter<'a> {
    path: Path,
    problems: Vec<Problem>,
    is_unknown: &'a dyn Fn(&[String], &str) -> bool,
    checks_required: bool,
}

type Converted = Result<Value, String>;

fn wrong(wanted: &str, given: &Json) -> Converted {
    let found = match given {
        Json::Null => "null",
        Json::Bool(_) => "true or false",
        Json::Number(_) => "a number",
        Json::String(_) => "this text",
        Json::Array(_) => "a list",
        Json::Object(_) => "a table",
    };
    Err(format!("must be {wanted}, not {found}"))
}

/// Returns the type of a value for an attribute that takes any.
fn type_of(value: &Json, is_unknown: &dyn Fn(&[String], &str) -> bool, path: &mut Path) -> Type {
    let mut under = |key: String, value| {
        path.push(key);
        let of = type_of(value, is_unknown, path);
        path.pop();
        of
    };
    match value {
        Json::Array(all) => {
            Type::Tuple(all.iter().enumerate().map(|(at, it)| under(at.to_string(), it)).collect())
        }
        Json::Object(all) => Type::Object(
            all.iter().map(|(key, it)| (key.clone(), under(key.clone(), it))).collect(),
        ),
        Json::String(text) if !is_unknown(path, text) => Type::Text,
        Json::Null | Json::String(_) => Type::Dynamic,
        Json::Bool(_) => Type::Bool,
        Json::Number(_) => Type::Number,
    }
}

impl Converter<'_> {
    fn run(mut self, block: &Block, given: &Json) -> Result<Value, Vec<Problem>> {
        let value = self.block(block, given.as_object().unwrap_or(&Map::new()));
        if self.problems.is_empty() { Ok(value) } else { Err(self.problems) }
    }

    fn under(&mut self, key: &str, convert: impl FnOnce(&mut Self) -> Converted) -> Value {
        self.path.push(key.to_owned());
        let value = convert(self).unwrap_or_else(|message| {
            self.problems.push(Problem { path: self.path.clone(), message });
            Value::Unknown
        });
        self.path.pop();
        value
    }

    fn is_unknown(&self, given: &Json) -> bool {
        given.as_str().is_some_and(|text| (self.is_unknown)(&self.path, text))
    }

    fn block(&mut self, block: &Block, given: &Map<String, Json>) -> Value {
        let mut meant = Vec::new();
        for name in given.keys().filter(|&name| !block.attributes.contains_key(name)) {
            let settable = block.attributes.iter().filter(|(_, it)| it.is_settable());
            let names: Vec<_> = settable.map(|(name, _)| name.as_str()).collect();
            meant.extend(nearest(name, names.iter().copied()));
            self.under(name, |_| Err(format!("unknown attribute{}", suggestion(name, &names))));
        }
        let each = block.attributes.iter().map(|(name, attribute)| {
            let value = match given.get(name).filter(|it| !it.is_null()) {
                Some(given) => self.under(name, |own| own.attribute(attribute, given)),
                None if attribute.required
                    && (self.checks_required || attribute.nested.is_some())
                    && !meant.contains(&name.as_str()) =>
                {
                    self.under(name, |_| Err("is required".to_owned()))
                }
                None => attribute.unset(),
            };
            (name.clone(), value)
        });
        Value::Map(each.collect())
    }

    fn attribute(&mut self, attribute: &Attribute, given: &Json) -> Converted {
        match &attribute.nested {
            _ if !attribute.is_settable() => {
                Err("is set by the provider, so it can only be read".to_owned())
            }
            _ if self.is_unknown(given) => Ok(Value::Unknown),
            Some(nested) => self.nested(&attribute.of, nested, given),
            None => self.value(&attribute.of, given),
        }
    }

    fn object(&mut self, block: &Block, given: &Json) -> Converted {
        match given {
            Json::Object(given) => Ok(self.block(block, given)),
            _ if self.is_unknown(given) => Ok(Value::Unknown),
            _ => wrong("a table, in { }", given),
        }
    }

    fn nested(&mut self, of: &Type, nested: &Nested, given: &Json) -> Converted {
        let Nested { block, least, most, .. } = nested;
        let items = match (nested.nesting, given) {
            (Nesting::Single | Nesting::Group, _) => return self.object(block, given),
            (Nesting::Map, Json::Object(all)) => {
                let each = all
                    .iter()
                    .map(|(key, it)| (key.clone(), self.under(key, |own| own.object(block, it))));
                return Ok(Value::Map(each.collect()));
            }
            (Nesting::Map, _) => return wrong("a table of tables", given),
            (_, Json::Array(all)) => (all.iter().enumerate())
                .map(|(at, it)| self.under(&at.to_string(), |own| own.object(block, it)))
                .collect(),
            (_, Json::Object(only)) => vec![self.block(block, only)],
            _ => return wrong("a table, or a list of tables", given),
        };
        match items.len() as u64 {
            count if count < *least => Err(format!("must have at least {least}, and has {count}")),
            count if count > *most && *most > 0 => {
                Err(format!("may have at most {most}, and has {count}"))
            }
            _ => Ok(of.sequence(items)),
        }
    }

    fn value(&mut self, of: &Type, given: &Json) -> Converted {
        match (of, given) {
            (_, Json::Null) => Ok(Value::Null),
            _ if self.is_unknown(given) => Ok(Value::Unknown),
            (Type::Dynamic, _) => {
                let own = type_of(given, self.is_unknown, &mut self.path);
                let inner = self.value(&own, given)?;
                Ok(Value::Dynamic(own, inner.into()))
            }
            (Type::Text, Json::String(text)) => Ok(Value::Text(text.clone())),
            // As a number, version 15.10 has already become 15.1.
            (Type::Text, Json::Number(number)) if number.is_f64() => {
                Err("must be text; put it in quotes".to_owned())
            }
            (Type::Text, Json::Number(_) | Json::Bool(_)) => Ok(Value::Text(given.to_string())),
            (Type::Text, _) => wrong("text", given),
            (Type::Number, _) => {
                let text = given.as_str().map_or_else(|| given.to_string(), str::to_owned);
                let is_finite = text.parse::<f64>().is_ok_and(f64::is_finite);
                Value::number(&text)
                    .filter(|_| is_finite)
                    .map_or_else(|| wrong("a number", given), Ok)
            }
            (Type::Bool, _) => (given.as_bool().or_else(|| given.as_str()?.parse().ok()))
                .map_or_else(|| wrong("true or false", given), |it| Ok(Value::Bool(it))),
            (Type::Tuple(all), Json::Array(items)) if all.len() != items.len() => {
                Err(format!("must have {} items", all.len()))
            }
            (Type::List(_) | Type::Set(_) | Type::Tuple(_), Json::Array(items)) => {
                let each = items.iter().enumerate().filter_map(|(at, it)| {
                    let of = of.item(at)?;
                    Some(self.under(&at.to_string(), |own| own.value(of, it)))
                });
                Ok(of.sequence(each.collect()))
            }
            (Type::List(item) | Type::Set(item), Json::Object(_))
                if matches!(**item, Type::Object(_)) =>
            {
                Ok(Value::List(vec![self.value(item, given)?]))
            }
            (Type::List(_) | Type::Set(_) | Type::Tuple(_), _) => wrong("a list, in [ ]", given),
            (_, Json::Object(given)) => Ok(of.table(self.members(of, given))),
            _ => wrong("a table, in { }", given),
        }
    }

    fn members(&mut self, of: &Type, given: &Map<String, Json>) -> BTreeMap<String, Value> {
        let unknown = |key: &str| {
            let Type::Object(all) = of else { return String::new() };
            let names: Vec<_> = all.keys().map(String::as_str).collect();
            format!("unknown attribute{}", suggestion(key, &names))
        };
        let each = given.iter().map(|(key, it)| {
            let value =
                self.under(key, |own| own.value(of.member(key).ok_or_else(|| unknown(key))?, it));
            (key.clone(), value)
        });
        each.collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::drivers::tofu::schema::testing::{attribute, block, nested};

    fn converted(given: &Json) -> Result<Value, Vec<String>> {
        let rule = || block([("port", attribute(Type::Number, "required"))]);
        let schema = block([
            ("name", attribute(Type::Text, "required")),
            ("id", attribute(Type::Text, "computed")),
            ("any", attribute(Type::Dynamic, "optional")),
            ("rule", nested(Nesting::Set, 0, None, rule())),
            ("only", nested(Nesting::List, 1, None, rule())),
            ("extra", nested(Nesting::List, 0, Some("optional"), rule())),
        ]);
        let said = |it: Problem| format!("{}: {}", it.path.join("."), it.message);
        convert(&schema, ("inputs", given), &|_, text| text == "?")
            .map_err(|all| all.into_iter().map(said).collect())
    }

    #[test]
    fn what_is_not_set_is_null_except_for_blocks_and_a_table_stands_for_one_block() {
        let value = converted(&json!({ "name": 7, "only": { "port": "80" }, "any": ["a", 1] }));
        let any = json!({ "type": ["tuple", ["string", "number"]], "value": ["a", 1] });
        assert_eq!(
            value.unwrap().to_json(),
            json!({ "name": "7", "id": null, "any": any, "rule": [], "only": [{ "port": 80 }], "extra": null })
        );
    }

    #[test]
    fn unknown_values_pass_and_stay_apart_in_a_set() {
        let value =
            converted(&json!({ "name": "?", "rule": [{ "port": "?" }, { "port": "?" }] })).unwrap();
        assert_eq!((value.get("name"), value.get("rule").items().len()), (&Value::Unknown, 2));
    }

    #[test]
    fn every_mistake_is_reported_at_its_path_without_its_value() {
        let given = json!({ "nmae": "a", "id": "b", "only": [{ "port": 1 }, { "port": 2 }], "rule": [{ "port": "hunter2" }] });
        assert_eq!(
            converted(&given).unwrap_err(),
            [
                "inputs.nmae: unknown attribute; did you mean `name`?",
                "inputs.id: is set by the provider, so it can only be read",
                "inputs.only: may have at most 1, and has 2",
                "inputs.rule.0.port: must be a number, not this text",
            ]
        );
        assert_eq!(
            converted(&json!({ "name": 15.10 })).unwrap_err(),
            ["inputs.name: must be text; put it in quotes"]
        );
    }
}
