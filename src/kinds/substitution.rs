//! Fills in variables in the fields that cannot wait for a step, such as a count, a port or `on`.
//! The spec gets the values, and the record keeps the templates for when a variable changes.

use serde_json::Value;

use super::{
    kind::{Checked, Kind},
    var::Values,
};
use crate::{
    model::{
        Fields, Record, fields,
        template::{self, Reference},
        text,
    },
    schema::{BaseType, Mention, Path, Problem, Schema, Shape},
};

/// Returns the references in a text, or in a list of texts.
fn references(value: &Value) -> Result<Vec<Reference>, String> {
    match value {
        Value::String(text) => template::references(text),
        Value::Array(items) => {
            Ok(items.iter().map(references).collect::<Result<Vec<_>, _>>()?.concat())
        }
        _ => Ok(Vec::new()),
    }
}

fn path_of(dotted: &str) -> Path {
    dotted.split('.').map(str::to_owned).collect()
}

/// Returns the variables that the templates use.
pub fn mentions(templates: &Fields) -> impl Iterator<Item = Mention> {
    templates.iter().flat_map(|(field, value)| {
        references(value).into_iter().flatten().filter_map(|reference| match reference {
            Reference::Var(address) => {
                Some(Mention { path: path_of(field), address, output: None })
            }
            _ => None,
        })
    })
}

/// Returns a text or a list with its variables filled in, or `None` if one of them has no value.
pub fn filled(template: &Value, values: &Values) -> Result<Option<Value>, String> {
    let value_of = |reference: &Reference| match reference {
        Reference::Var(address) => Ok(values.get(address.name())),
        other => Err(format!("can use variables, but not {other}")),
    };
    for reference in references(template)? {
        if value_of(&reference)?.is_none() {
            return Ok(None);
        }
    }
    let alone = Fields::from_iter([("its value".to_owned(), template.clone())]);
    let lookup = |it: &Reference| value_of(it).ok().flatten().cloned().unwrap_or_default();
    Ok(template::fill_plain(&alone, lookup)?.into_iter().next().map(|(_, value)| value))
}

/// Adds the templates in `given` to `found`.
fn find(schema: &Schema, prefix: &str, given: &Fields, found: &mut Fields) {
    for (field, value) in given.iter().filter_map(|(name, it)| Some((schema.field(name)?, it))) {
        let name = || format!("{prefix}{}", field.name);
        if let (Shape::Table(inner) | Shape::ChoiceOrTable(_, inner), Value::Object(table)) =
            (&field.shape, value)
        {
            find(inner, &(name() + "."), &table.into(), found);
            continue;
        }
        if let (true, Shape::Map(..), Value::Object(table)) =
            (field.is_literal, &field.shape, value)
        {
            let used =
                table.iter().filter(|(_, it)| references(it).is_ok_and(|all| !all.is_empty()));
            found.extend(used.map(|(key, it)| (format!("{}.{key}", name()), it.clone())));
            continue;
        }
        let is_template = match references(value) {
            Ok(all) if all.is_empty() => false,
            _ if !field.shape.takes_references() => true,
            all => {
                field.is_literal
                    && all.is_ok_and(|all| all.iter().all(|it| matches!(it, Reference::Var(_))))
            }
        };
        found.extend(is_template.then(|| (name(), value.clone())));
    }
}

impl dyn Kind + '_ {
    /// Like `check`, for a spec from the manifest.
    pub fn check_with(&self, given: &Fields, values: &Values) -> Checked {
        if !fields::mention(given, "${{") {
            return self.check(given);
        }
        let (mut templates, mut spec) = (Fields::new(), given.clone());
        find(self.schema(), "", given, &mut templates);
        // The fields that could not be filled in. A missing variable is reported as a mention.
        let mut unfilled = Vec::new();
        for (field, template) in &templates {
            let path = path_of(field);
            let is_list = matches!(
                self.schema().shape_at(&path),
                Some(Shape::List(_) | Shape::Places { .. } | Shape::Custom(BaseType::Texts, _))
            );
            match filled(template, values) {
                Ok(Some(Value::String(text))) if is_list => {
                    let items = text.split(',').map(str::trim).filter(|it| !it.is_empty());
                    fields::set(&mut spec, &path, Some(items.collect()));
                }
                Ok(Some(value)) => fields::set(&mut spec, &path, Some(value)),
                other => unfilled.push((path, other.err())),
            }
        }
        let mut checked = self.check(&spec);
        checked.problems.retain(|it| unfilled.iter().all(|(path, _)| !it.path.starts_with(path)));
        for problem in &mut checked.problems {
            if let Some(template) = templates.get(&problem.path.join(".")) {
                let origin = text::shorten(&fields::show(template), 60);
                problem.message = format!("{} (from {origin})", problem.message);
            }
        }
        let refused =
            unfilled.into_iter().filter_map(|(path, why)| Some(Problem { path, message: why? }));
        checked.problems.extend(refused);
        checked.mentions.extend(mentions(&templates));
        Checked { templates, ..checked }
    }

    /// Like `check`, for a stored record.
    pub fn check_record(&self, record: &Record) -> Checked {
        let mut checked = self.check(&record.spec);
        checked.mentions.extend(mentions(&record.templates));
        Checked { templates: record.templates.clone(), ..checked }
    }
}
