//! `[vars]`: each variable is a record, `var.NAME`, so it has a revision and history like any
//! other. It has no underlying resource.

use async_trait::async_trait;
use serde_json::Value;
use std::{collections::BTreeMap, sync::LazyLock};

use super::{
    kind::{self, Checked, Kind},
    no_resource::NoResource,
};
pub use crate::model::template::VAR as KIND;
use crate::{
    engine::{Call, Editor, Provider},
    model::{Address, Entry, Fields, Observation, fields, template},
    schema::{BaseType, Schema, Shape, required},
};

pub const VALUE: &str = "value";

static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    kind::schema([required(
        VALUE,
        "The variable's value, as plain text.",
        Shape::custom(BaseType::Scalar, text),
    )])
});

fn text(value: &Value) -> Result<Value, String> {
    match fields::show(value) {
        _ if value.is_array() || value.is_object() || value.is_null() => {
            Err("must be text, a number, true or false".to_owned())
        }
        text if template::is_template(&text) || text.contains('\0') => {
            Err("must be plain text, with no `${{` and no NUL character".to_owned())
        }
        text => Ok(text.into()),
    }
}

pub fn value(spec: &Fields) -> &str {
    spec.get(VALUE).and_then(Value::as_str).unwrap_or_default()
}

/// The values of variables, by name.
pub type Values = BTreeMap<String, String>;

/// Returns the values of the variables among these specs.
pub fn values<'a>(specs: impl Iterator<Item = (&'a Address, &'a Fields)>) -> Values {
    let vars = specs.filter(|(address, _)| address.kind() == KIND);
    vars.map(|(address, spec)| (address.name().to_owned(), value(spec).to_owned())).collect()
}

/// Validates a value, and returns the spec of a variable that has it.
pub fn checked(value: Value) -> Result<Checked, String> {
    let kind: &dyn Kind = &Var;
    let mut checked = kind.check(&Fields::from_iter([(VALUE.to_owned(), value)]));
    checked.problems.pop().map_or(Ok(checked), |problem| Err(problem.message))
}

pub struct Var;

#[async_trait]
impl Provider for Var {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    async fn read(&self, _: &Entry, _: &Call) -> Observation {
        Observation::present(Vec::new(), Fields::new())
    }

    fn editor(&self) -> Option<&dyn Editor> {
        static EDITOR: NoResource = NoResource { outputs: &[], schema: &SCHEMA };
        Some(&EDITOR)
    }
}

impl Kind for Var {
    fn name(&self) -> &str {
        KIND
    }

    fn schema(&self) -> &Schema {
        &SCHEMA
    }
}
