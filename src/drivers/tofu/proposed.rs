//! Merges a configuration with a resource's state, which gives the state that a provider plans
//! from. The configuration wins, and what only the provider sets is kept.

use super::{
    schema::{Attribute, Block, Nested, Nesting},
    value::Value,
};

pub fn proposed(block: &Block, prior: &Value, config: &Value) -> Value {
    let Value::Map(_) = config else { return config.clone() };
    let each = block.attributes.iter().map(|(name, attribute)| {
        (name.clone(), of_attribute(attribute, prior.get(name), config.get(name)))
    });
    Value::Map(each.collect())
}

fn of_attribute(attribute: &Attribute, prior: &Value, config: &Value) -> Value {
    let nested = attribute.nested.as_ref();
    if *config == Value::Null {
        let was_configured =
            attribute.optional && nested.is_some_and(|it| has_configured_part(it, prior));
        return if attribute.computed && !was_configured { prior.clone() } else { Value::Null };
    }
    let Some(Nested { block, nesting, .. }) = nested else { return config.clone() };
    match (nesting, config) {
        (Nesting::Single | Nesting::Group, _) => proposed(block, prior, config),
        (Nesting::Map, Value::Map(all)) => Value::Map(
            all.iter()
                .map(|(key, it)| (key.clone(), proposed(block, prior.get(key), it)))
                .collect(),
        ),
        (Nesting::List, Value::List(all)) => {
            let earlier = |at: usize| prior.items().get(at).unwrap_or(&Value::Null);
            Value::List(
                all.iter().enumerate().map(|(at, it)| proposed(block, earlier(at), it)).collect(),
            )
        }
        // A set's items have no position. Each continues an earlier one that it would leave as it is.
        (Nesting::Set, Value::List(all)) => {
            let mut unmatched: Vec<_> = prior.items().iter().collect();
            let each = all.iter().map(|item| {
                match unmatched
                    .iter()
                    .position(|&earlier| proposed(block, earlier, item) == *earlier)
                {
                    Some(at) => unmatched.remove(at).clone(),
                    None => item.clone(),
                }
            });
            attribute.of.sequence(each.collect())
        }
        _ => config.clone(),
    }
}

/// Whether a value has a part that only a configuration can have set.
fn has_configured_part(nested: &Nested, value: &Value) -> bool {
    nested.objects(value).into_iter().any(|object| {
        nested.block.attributes.iter().any(|(name, attribute)| {
            let inner = object.get(name);
            *inner != Value::Null
                && (!attribute.computed
                    || attribute.nested.as_ref().is_some_and(|it| has_configured_part(it, inner)))
        })
    })
}

/// Gives the part of `value` at `path` what `prior` has there, as far as `value` has that place.
pub fn keep_prior(value: &mut Value, prior: &Value, path: &[&str]) {
    let Some((&key, rest)) = path.split_first() else { return *value = prior.clone() };
    match value {
        Value::Map(members) if members.contains_key(key) => {
            let is_dropped = rest.is_empty() && prior.members().all(|(name, _)| name != key);
            if is_dropped {
                members.remove(key);
            } else if let Some(inner) = members.get_mut(key) {
                keep_prior(inner, prior.get(key), rest);
            }
        }
        // A key of a map, such as one tag.
        Value::Map(_) | Value::Null if rest.is_empty() && *prior.get(key) != Value::Null => {
            if *value == Value::Null {
                *value = Value::Map([].into());
            }
            value.set(key, prior.get(key).clone());
        }
        Value::List(items) => {
            let inner = key.parse().ok().and_then(|at: usize| items.get_mut(at));
            if let Some(inner) = inner.filter(|_| *prior.get(key) != Value::Null) {
                keep_prior(inner, prior.get(key), rest);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;
    use crate::drivers::tofu::{
        schema::testing::{attribute, block, nested},
        value::Type,
    };

    fn merged(nesting: Nesting, flags: Option<&str>, prior: &Json, config: &Json) -> Json {
        let inner = block([
            ("port", attribute(Type::Number, "optional")),
            ("ip", attribute(Type::Text, "optional computed")),
        ]);
        let outer = nested(nesting, 0, flags, inner);
        let [prior, config] = [prior, config].map(|it| Value::from_json(it, &outer.of).unwrap());
        of_attribute(&outer, &prior, &config).to_json()
    }

    #[test]
    fn computed_parts_follow_the_position_in_a_list_and_the_content_in_a_set() {
        let prior = json!([{ "port": 1, "ip": "a" }, { "port": 2, "ip": "b" }]);
        let config = json!([{ "port": 2 }, { "port": 3 }]);
        assert_eq!(
            merged(Nesting::List, None, &prior, &config),
            json!([{ "port": 2, "ip": "a" }, { "port": 3, "ip": "b" }])
        );
        assert_eq!(
            merged(Nesting::Set, None, &prior, &config),
            json!([{ "port": 3, "ip": null }, { "port": 2, "ip": "b" }])
        );
    }

    #[test]
    fn a_computed_table_is_dropped_only_if_the_configuration_had_set_it() {
        let unset = |prior| merged(Nesting::Single, Some("optional computed"), &prior, &Json::Null);
        assert_eq!(unset(json!({ "port": 1, "ip": "a" })), Json::Null);
        assert_eq!(unset(json!({ "ip": "a" })), json!({ "port": null, "ip": "a" }));
    }

    #[test]
    fn an_ignored_key_of_a_map_is_as_in_the_prior_state() {
        let of = Type::Object([("tags".to_owned(), Type::Map(Type::Text.into()))].into());
        let kept = |config: Json, prior: Json| {
            let [mut config, prior] =
                [config, prior].map(|it| Value::from_json(&json!({ "tags": it }), &of).unwrap());
            keep_prior(&mut config, &prior, &["tags", "a"]);
            config.to_json()["tags"].take()
        };
        assert_eq!(
            kept(json!({ "a": "1", "b": "1" }), json!({ "a": "2", "b": "2" })),
            json!({ "a": "2", "b": "1" })
        );
        assert_eq!(kept(json!({ "a": "1" }), json!({})), json!({}));
        assert_eq!(kept(Json::Null, json!({ "a": "2" })), json!({ "a": "2" }));
    }
}
