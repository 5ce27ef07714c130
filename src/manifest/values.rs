//! Converts TOML values to spec (JSON) values.

use serde_json::Value;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::{kinds::Kind, model::Fields, schema::Shape};

/// Stored JSON must be readable again, and the JSON parser limits nesting.
const MAX_DEPTH: usize = 64;

/// The offset of an invalid value in the text, and the reason.
type ValueError = (usize, &'static str);

/// How to convert a decimal number. Only JSON fields keep it as a number; elsewhere it stays text,
/// so that version 1.10 does not become 1.1.
#[derive(Clone, Copy)]
enum Fractions {
    Numbers,
    Text,
}

impl Fractions {
    fn under(shape: Option<&Shape>) -> Self {
        match shape {
            Some(Shape::Json) | None => Self::Numbers,
            Some(Shape::Map(_, value)) if matches!(**value, Shape::Json) => Self::Numbers,
            Some(_) => Self::Text,
        }
    }
}

/// Parses one TOML value, as written after `=`, for a field of the given shape.
pub fn parse(text: &str, shape: Option<&Shape>) -> Option<Value> {
    json(&DeValue::parse(text).ok()?, Fractions::under(shape), 0).ok()
}

pub fn spelled(value: &Spanned<DeValue>) -> Result<Value, ValueError> {
    json(value, Fractions::Text, 0)
}

pub fn fields(kind: &dyn Kind, table: &DeTable) -> Result<Fields, ValueError> {
    let converted = table.iter().map(|(name, value)| {
        let shape = kind.schema().field(name.get_ref()).map(|field| &field.shape);
        Ok((name.get_ref().to_string(), json(value, Fractions::under(shape), 1)?))
    });
    converted.collect()
}

fn json(value: &Spanned<DeValue>, fractions: Fractions, depth: usize) -> Result<Value, ValueError> {
    let refuse = |why| (value.span().start, why);
    if depth > MAX_DEPTH {
        return Err(refuse("is nested more than 64 levels deep"));
    }
    let inner = |value| json(value, fractions, depth + 1);
    Ok(match (value.get_ref(), fractions) {
        (DeValue::String(text), _) => text.as_ref().into(),
        (DeValue::Boolean(flag), _) => (*flag).into(),
        (DeValue::Datetime(moment), _) => moment.to_string().into(),
        (DeValue::Integer(number), _) => i64::from_str_radix(number.as_str(), number.radix())
            .map_err(|_| refuse("is too large a number"))?
            .into(),
        (DeValue::Float(number), Fractions::Text) => number.as_str().into(),
        (DeValue::Float(number), Fractions::Numbers) => {
            let finite = number.as_str().parse().ok().and_then(serde_json::Number::from_f64);
            finite.ok_or_else(|| refuse("is not a finite number"))?.into()
        }
        (DeValue::Array(items), _) => items.iter().map(inner).collect::<Result<_, _>>()?,
        (DeValue::Table(table), _) => {
            let all = table.iter().map(|(key, it)| Ok((key.get_ref().to_string(), inner(it)?)));
            all.collect::<Result<serde_json::Map<_, _>, _>>()?.into()
        }
    })
}
