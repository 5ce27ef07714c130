//! Chooses the attributes that a resource's record sets, so that its provider would change nothing.

use serde_json::{Map, Value as Json};

use super::sources::Written;
use crate::{
    drivers::tofu::{
        config,
        plugin::{CallError, TypeClient, describe},
        schema::{Attribute, Block, Nesting},
        value::{Type, Value},
    },
    schema::Problem,
};

/// Attributes that a provider lets a configuration set, but always sets itself.
const NEVER_WRITTEN: [&str; 2] = ["id", "tags_all"];
/// The most attributes that are dropped from one resource because its provider refuses them.
const MAX_DROPPED: usize = 50;

/// Returns the value as a manifest has it. TOML has no null, and no number beyond 64 bits.
fn plain(value: &Value) -> Option<Json> {
    Some(match value {
        Value::Null | Value::Unknown => return None,
        Value::List(items) => items.iter().filter_map(plain).collect(),
        Value::Map(all) => {
            all.iter().filter_map(|(key, it)| Some((key.clone(), plain(it)?))).collect()
        }
        Value::Dynamic(_, inner) => plain(inner)?,
        Value::Number(text) if !text.contains('.') && text.parse::<i64>().is_err() => {
            text.as_str().into()
        }
        other => other.to_json(),
    })
}

fn is_empty(value: &Json) -> bool {
    value == ""
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

/// Whether a resource of another type may manage the attribute, as with a security group's rules.
/// If both set it, each would undo what the other does. A schema does not say whether a block is
/// computed, but a provider deprecates one that has become a type of its own.
pub fn may_belong_to_another(attribute: &Attribute) -> bool {
    let is_collection = matches!(attribute.of, Type::List(_) | Type::Set(_));
    let is_block = attribute.nested.as_ref().is_some_and(|it| it.is_block);
    attribute.optional
        && ((attribute.computed && is_collection)
            || (attribute.deprecated && (attribute.computed || is_block)))
}

struct Chooser {
    is_legacy: bool,
    is_data_source: bool,
}

impl Chooser {
    /// Without `written`, takes all that a configuration may have set.
    fn block(&self, block: &Block, value: &Value, written: Option<&Written>, is_top: bool) -> Json {
        let chosen = block.attributes.iter().filter(|(_, it)| it.is_settable()).filter_map(
            |(name, attribute)| {
                let inner = written.and_then(|it| it.0.get(name));
                let own =
                    self.attribute(attribute, value.get(name), inner.and_then(Option::as_ref))?;
                let is_block = attribute
                    .nested
                    .as_ref()
                    .is_some_and(|it| it.is_block && it.nesting != Nesting::Single);
                let is_own_value = (attribute.computed
                    && (self.is_data_source || (is_top && NEVER_WRITTEN.contains(&&**name))))
                    || (is_top && may_belong_to_another(attribute));
                let is_chosen = match written {
                    _ if attribute.required => true,
                    _ if is_block && *value.get(name) == attribute.unset() => false,
                    Some(_) => inner.is_some(),
                    None => !(is_own_value || (self.is_legacy && is_empty(&own))),
                };
                is_chosen.then(|| (name.clone(), own))
            },
        );
        chosen.collect()
    }

    fn attribute(
        &self,
        attribute: &Attribute,
        value: &Value,
        written: Option<&Written>,
    ) -> Option<Json> {
        let Some(nested) = attribute.nested.as_ref().filter(|_| *value != Value::Null) else {
            return plain(value);
        };
        let object = |it| self.block(&nested.block, it, written, false);
        Some(match (nested.nesting, value.items()) {
            (Nesting::Single | Nesting::Group, _) => object(value),
            (Nesting::Map, _) => {
                value.members().map(|(key, it)| (key.clone(), object(it))).collect()
            }
            (_, [only]) if nested.most == 1 => object(only),
            (_, all) => all.iter().map(object).collect(),
        })
    }
}

/// Removes the attribute at `path`, as far down as `inputs` has that path.
fn remove(inputs: &mut Json, path: &[String]) -> bool {
    let Some((key, rest)) = path.split_first() else { return false };
    match inputs {
        Json::Object(all) if all.contains_key(key) => {
            remove(&mut all[key], rest) || all.remove(key).is_some()
        }
        // A table stands for a list of one.
        Json::Object(_) if key == "0" => remove(inputs, rest),
        Json::Array(items) => key
            .parse()
            .ok()
            .and_then(|at: usize| items.get_mut(at))
            .is_some_and(|it| remove(it, rest)),
        _ => false,
    }
}

/// Returns the paths that the provider's errors are about, the likeliest to be its own first.
fn suspects(block: &Block, inputs: &Json, problems: Vec<Problem>) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    for Problem { path, message } in problems {
        let words = message.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let named = words.filter(|it| inputs.get(it).is_some()).map(|it| vec![it.to_owned()]);
        paths.extend(if path.is_empty() { named.collect() } else { vec![path] });
    }
    paths.retain(|path| {
        path.len() > 1 || block.attributes.get(&path[0]).is_some_and(|it| !it.required)
    });
    paths.sort_by_key(|path| {
        let (value, is_computed) =
            (&inputs[&path[0]], block.attributes.get(&path[0]).is_some_and(|it| it.computed));
        std::cmp::Reverse((
            is_empty(value) || *value == false || *value == 0,
            is_computed,
            path[0].len(),
        ))
    });
    paths
}

/// Returns the inputs for a resource in the state `value`, and why its provider refuses them, if it
/// does. A state has values that a configuration must not set together, which are dropped.
pub async fn choose(
    client: &TypeClient<'_>,
    value: &Value,
    written: Option<&Written>,
    is_data_source: bool,
) -> (Json, Option<String>) {
    let block = &client.schema.block;
    let chooser = Chooser { is_legacy: client.schema.looks_legacy(), is_data_source };
    let all = chooser.block(block, value, written, true);
    let (mut inputs, mut first_refusal) = (all.clone(), None);
    for _ in 0..MAX_DROPPED {
        let Ok(config) = config::convert(block, ("inputs", &inputs), &|_, _| false) else { break };
        let problems = match client.validate(&config, is_data_source).await {
            Ok(()) => return (inputs, None),
            Err(CallError::Lost(why)) => return (all, Some(why)),
            Err(CallError::Refused(problems)) => problems,
        };
        first_refusal.get_or_insert_with(|| describe(&problems));
        if !suspects(block, &inputs, problems).iter().any(|path| remove(&mut inputs, path)) {
            break;
        }
    }
    (all, first_refusal.or(Some("the state lacks a required attribute".to_owned())))
}
