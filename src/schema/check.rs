//! Validates a spec against its schema, and converts it to canonical form.

use super::{Schema, Shape, non_empty, word};
use crate::model::{
    Address, Fields, Span, fields,
    template::{self, Reference},
    text::{listed, nearest, shorten, suggestion},
};
use serde_json::Value;
use std::collections::BTreeMap;

pub type Path = Vec<String>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub path: Path,
    pub message: String,
}

impl Problem {
    /// Returns the field's full dotted name.
    pub fn subject(&self, address: &Address) -> String {
        self.path.iter().fold(address.to_string(), |subject, key| format!("{subject}.{key}"))
    }

    /// Returns one problem for each broken rule. A rule is `(is_broken, field, message)`.
    pub fn from_rules<const N: usize>(rules: [(bool, &str, &str); N]) -> Vec<Self> {
        let broken = rules.into_iter().filter(|&(broken, ..)| broken);
        broken.map(|(_, field, message)| Self::at(field, message)).collect()
    }

    pub fn at(field: &str, message: impl Into<String>) -> Self {
        Self { path: vec![field.to_owned()], message: message.into() }
    }
}

/// A reference in a spec to another record, and the output that it reads, if any.
#[derive(Clone, Debug, PartialEq)]
pub struct Mention {
    pub path: Path,
    pub address: Address,
    pub output: Option<String>,
}

/// Validates a spec, collecting all problems rather than stopping at the first.
#[derive(Default)]
pub struct Checker {
    path: Path,
    pub problems: Vec<Problem>,
    pub mentions: Vec<Mention>,
    pub secrets: BTreeMap<String, Path>,
}

impl Checker {
    /// Validates a table, and returns the canonical form of its valid fields.
    pub fn table(&mut self, schema: &Schema, given: &Fields) -> Fields {
        let mut checked = Vec::new();
        let mut meant = Vec::new();
        for (name, value) in given {
            let value = self.under(name, |checker| {
                if let Some(field) = schema.field(name) {
                    return checker.value(&field.shape, value);
                }
                let names: Vec<_> = schema.0.iter().map(|field| field.name.as_str()).collect();
                meant.extend(nearest(name, names.iter().copied()));
                Err(format!("unknown field{}", suggestion(name, &names)))
            });
            checked.extend(value.map(|value| (name.clone(), value)));
        }
        for field in &schema.0 {
            if field.required && !given.contains_key(&field.name) && !meant.contains(&&*field.name)
            {
                self.under(&field.name, |_| Err("is required".to_owned()));
            }
        }
        Fields::from_iter(checked)
    }

    fn under(
        &mut self,
        key: &str,
        check: impl FnOnce(&mut Self) -> Result<Value, String>,
    ) -> Option<Value> {
        self.path.push(key.to_owned());
        let value = check(self)
            .map_err(|message| self.problems.push(Problem { path: self.path.clone(), message }));
        self.path.pop();
        value.ok()
    }

    fn value(&mut self, shape: &Shape, value: &Value) -> Result<Value, String> {
        let wrong =
            |wanted: &str| format!("must be {wanted}, not {}", shorten(&value.to_string(), 40));
        match (shape, value) {
            (Shape::Text(check), Value::String(_) | Value::Number(_) | Value::Bool(_)) => {
                let text = fields::show(value);
                if template::is_template(&text) {
                    self.references(&text)?;
                } else {
                    check(&text)?;
                }
                Ok(text.into())
            }
            (Shape::Text(_), _) => Err(wrong("text")),
            (Shape::Flag, _) => (value.as_bool().or_else(|| value.as_str()?.parse().ok()))
                .map(Value::Bool)
                .ok_or_else(|| wrong("true or false")),
            (&Shape::Count { least, most }, _) => (whole_number(value))
                .filter(|count| (least..=most).contains(count))
                .map(Value::from)
                .ok_or_else(|| wrong(&format!("a whole number from {least} to {most}"))),
            (Shape::Duration | Shape::Delay, Value::String(text)) => match text.parse::<Span>()? {
                span if span.0.is_zero() && matches!(shape, Shape::Duration) => {
                    Err(wrong("more than zero"))
                }
                span => Ok(span.to_string().into()),
            },
            (Shape::Duration | Shape::Delay, _) => {
                Err(wrong("a duration with its unit, like \"10s\""))
            }
            (
                Shape::Table(schema) | Shape::ChoiceOrTable(_, schema) | Shape::TextOrTable(schema),
                Value::Object(given),
            ) => Ok(self.table(schema, &given.into()).into()),
            (Shape::Choice(choices) | Shape::ChoiceOrTable(choices, _), Value::String(text))
                if choices.contains(text) =>
            {
                Ok(value.clone())
            }
            (Shape::ChoiceOrTable(choices, Schema(fields)), _) => {
                let fields = listed(fields.iter().map(|field| format!("{} = …", field.name)));
                let choices = listed(choices.iter().map(|choice| format!("{choice:?}")));
                Err(wrong(&format!("{choices} or {{ {fields} }}")))
            }
            (Shape::Choice(choices), _) => {
                let text = fields::show(value);
                let choices: Vec<_> = choices.iter().map(String::as_str).collect();
                Err(format!("`{text}` is not a valid value{}", suggestion(&text, &choices)))
            }
            (Shape::Address(kind), Value::String(text)) => self.address(kind.as_deref(), text),
            (Shape::Address(_), _) => Err(wrong("the name of a record")),
            (Shape::Places { .. }, Value::String(_)) => {
                self.value(shape, &vec![value.clone()].into())
            }
            (Shape::Places { kinds, several }, Value::Array(items)) => {
                check_places(kinds, *several, items)?;
                Ok(self.list(&Shape::Address(None), items))
            }
            (Shape::Places { .. }, _) => Err(wrong("a list, like [\"host.a\"]")),
            (Shape::List(shape), Value::Array(items)) => Ok(self.list(shape, items)),
            (Shape::List(_), _) => Err(wrong("a list, in [ ]")),
            (Shape::Map(check, shape), Value::Object(given)) => {
                Ok(self.map(&**check, shape, given))
            }
            (Shape::Map(..) | Shape::Table(_), _) => Err(wrong("a table, in { }")),
            (Shape::Command, Value::Array(words)) if !words.is_empty() => {
                Ok(self.list(&word(), words))
            }
            (Shape::Paths, Value::Array(paths)) if !paths.is_empty() => {
                Ok(self.list(&non_empty(), paths))
            }
            (Shape::Command, Value::String(_)) | (Shape::Paths | Shape::TextOrTable(_), _) => {
                self.value(&non_empty(), value)
            }
            (Shape::Command, _) => Err(wrong("a shell command or a list of arguments")),
            (Shape::Json, Value::String(text)) => self.references(text).map(|()| value.clone()),
            (Shape::Json, Value::Array(items)) => Ok(self.list(shape, items)),
            (Shape::Json, Value::Object(given)) => Ok(self.map(&|_| Ok(()), shape, given)),
            (Shape::Json, _) => Ok(value.clone()),
            (Shape::Custom(_, check), _) => check(value),
        }
    }

    fn list(&mut self, shape: &Shape, items: &[Value]) -> Value {
        let check = |(at, item): (usize, _)| {
            self.under(&at.to_string(), |checker| checker.value(shape, item))
        };
        items.iter().enumerate().filter_map(check).collect()
    }

    fn map(
        &mut self,
        check: &dyn Fn(&str) -> Result<(), String>,
        shape: &Shape,
        given: &serde_json::Map<String, Value>,
    ) -> Value {
        let check = |(name, value): (&String, _)| {
            Some((
                name.clone(),
                self.under(name, |checker| check(name).and_then(|()| checker.value(shape, value)))?,
            ))
        };
        given.iter().filter_map(check).collect::<Fields>().into()
    }

    fn references(&mut self, text: &str) -> Result<(), String> {
        for reference in template::references(text)? {
            let path = self.path.clone();
            match reference {
                Reference::Output { address, path: inside } => {
                    self.mentions.push(Mention {
                        path,
                        address,
                        output: inside.into_iter().next(),
                    });
                }
                Reference::Var(address) => {
                    self.mentions.push(Mention { path, address, output: None });
                }
                Reference::Secret(name) => drop(self.secrets.entry(name).or_insert(path)),
            }
        }
        Ok(())
    }

    fn address(&mut self, kind: Option<&str>, text: &str) -> Result<Value, String> {
        let address = match kind {
            Some(kind) if !text.contains('.') => Address::new(kind, text),
            _ => text.parse(),
        };
        let address = address.map_err(|error| error.to_string())?;
        if address.part().is_some() || kind.is_some_and(|kind| kind != address.kind()) {
            return Err(format!("`{text}` is not a {}", kind.unwrap_or("record")));
        }
        let stored = if kind.is_some() { address.name() } else { address.as_str() }.into();
        self.mentions.push(Mention { path: self.path.clone(), address, output: None });
        Ok(stored)
    }
}

fn check_places(kinds: &[String], several: bool, items: &[Value]) -> Result<(), String> {
    let wanted: Vec<_> = kinds.iter().map(|kind| format!("{kind}.NAME")).collect();
    let wanted = wanted.join(" or ");
    for (at, item) in items.iter().enumerate() {
        let name = fields::show(item);
        if name.split_once('.').is_none_or(|(kind, _)| !kinds.iter().any(|it| it == kind)) {
            return Err(format!("must be {wanted}, not `{}`", shorten(&name, 40)));
        }
        if items[..at].contains(item) {
            return Err(format!("lists {name} twice"));
        }
    }
    match items.len() {
        0 => Err(format!("must name a {wanted}")),
        2.. if !several => Err("must name only one host for this kind".to_owned()),
        _ => Ok(()),
    }
}

/// Parses a whole number, which may be quoted.
pub fn whole_number(value: &Value) -> Option<u64> {
    let digits = |text: &&str| text.bytes().all(|byte| byte.is_ascii_digit());
    value.as_u64().or_else(|| value.as_str().filter(digits)?.parse().ok())
}
