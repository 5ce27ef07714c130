//! Turns the values in converted inputs into references to other resources, or into secrets. A
//! state has no expressions, so a value counts as a reference if a dependency gives the same.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

use super::Resource;
use crate::{
    drivers::tofu::{schema::Position, value::Value},
    model::{Address, template},
    secrets::{dotenv::Variables, likely},
};

/// A shorter secret may be inside another value by coincidence.
const SHORTEST_CONTAINED: usize = 8;

/// An attribute that others may refer to. The lowest is the likeliest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Source {
    rank: u8,
    address: Address,
    attribute: String,
}

/// The resources of one block of the configuration.
#[derive(Default)]
struct Group {
    addresses: BTreeSet<Address>,
    dependencies: BTreeSet<String>,
    by_value: BTreeMap<String, BTreeSet<Source>>,
}

pub struct Links {
    /// The secrets that `.env` has, and those that it must get.
    dotenv: Variables,
    pub secrets: Variables,
    /// The name that each secret value has got.
    names: BTreeMap<String, String>,
    groups: BTreeMap<String, Group>,
    sensitive: BTreeSet<String>,
}

/// Calls `change` with each text in `value`, the key that it is under, and its position.
fn each_text(
    value: &mut Json,
    key: &str,
    at: Position,
    change: &mut impl FnMut(&mut String, &str, Position),
) {
    match value {
        Json::String(text) => change(text, key, at),
        Json::Array(items) => items.iter_mut().for_each(|it| each_text(it, key, at.item(), change)),
        Json::Object(all) => {
            all.iter_mut().for_each(|(key, it)| each_text(it, key, at.member(key), change));
        }
        _ => {}
    }
}

fn holds_secret(text: &str) -> bool {
    likely::is_private_key(text) || !likely::credentials_in(text).is_empty()
}

impl Links {
    pub fn new(dotenv: Variables) -> Self {
        Self {
            dotenv,
            secrets: Variables::new(),
            names: BTreeMap::new(),
            groups: BTreeMap::new(),
            sensitive: BTreeSet::new(),
        }
    }

    /// Returns a reference to a secret with this value.
    fn secret(&mut self, address: &Address, key: &str, value: &str) -> String {
        // One variable often gives several resources the same secret, which must stay one.
        if let Some(name) = self.names.get(value) {
            return format!("${{{{ secret.{name} }}}}");
        }
        let base = format!("{:.60}_{key:.40}", address.name())
            .replace(|c: char| !c.is_ascii_alphanumeric(), "_")
            .to_uppercase();
        let base =
            if base.starts_with(|c: char| c.is_ascii_digit()) { format!("_{base}") } else { base };
        let mut name = base.clone();
        for serial in 2.. {
            match self.dotenv.get(&name).or(self.secrets.get(&name)) {
                Some(other) if other != value => name = format!("{base}_{serial}"),
                Some(_) => break,
                None => drop(self.secrets.insert(name.clone(), value.to_owned())),
            }
        }
        if value.len() >= SHORTEST_CONTAINED {
            self.names.insert(value.to_owned(), name.clone());
        }
        format!("${{{{ secret.{name} }}}}")
    }

    /// Prepares a provider's configuration for the manifest.
    pub fn hide_secrets(
        &mut self,
        address: &Address,
        config: &mut Json,
        at: Position,
        sensitive: &[String],
    ) {
        each_text(config, "", at, &mut |text, key, at| {
            let is_secret = at.is_secret
                || likely::is_secret_name(key)
                || holds_secret(text)
                || sensitive.iter().any(|it| !it.is_empty() && text.contains(it));
            *text = if is_secret && !text.is_empty() {
                self.secret(address, key, text)
            } else {
                template::escaped(text)
            };
        });
    }

    pub fn index(&mut self, all: &BTreeMap<Address, Resource>) {
        for (address, Resource { instance, schema, value, .. }) in all {
            let group = self.groups.entry(instance.block.clone()).or_default();
            group.addresses.insert(address.clone());
            group.dependencies.extend(instance.dependencies.iter().cloned());
            for (name, attribute) in &schema.block.attributes {
                let Value::Text(text) = value.get(name) else { continue };
                let rank = match name.as_str() {
                    _ if likely::is_plain_value(text) => continue,
                    _ if attribute.sensitive => 0,
                    "name" | "bucket" => 1,
                    // A framework's `id` is often a deprecated copy of another attribute.
                    "id" => {
                        if attribute.optional {
                            2
                        } else {
                            4
                        }
                    }
                    _ if !attribute.is_settable() => 3,
                    _ => continue,
                };
                self.sensitive
                    .extend((rank == 0 && text.len() >= SHORTEST_CONTAINED).then(|| text.clone()));
                let source = Source { rank, address: address.clone(), attribute: name.clone() };
                group.by_value.entry(text.clone()).or_default().insert(source);
            }
        }
    }

    /// Returns the one attribute among the dependencies that has this value, and its group.
    fn source<'a>(
        &self,
        dependencies: &'a BTreeSet<String>,
        key: &str,
        text: &str,
    ) -> Option<(&'a String, &Source)> {
        let found = dependencies
            .iter()
            .filter_map(|block| Some((block, self.groups.get(block)?.by_value.get(text)?)));
        let mut found: Vec<_> =
            found.flat_map(|(block, all)| all.iter().map(move |it| (block, it))).collect();
        // Two things often have the same name because they belong together.
        found.retain(|(_, it)| key != "name" || it.rank > 2 || it.rank == 0);
        found.sort_by_key(|&(_, source)| source);
        let &(block, first) = found.first()?;
        found
            .iter()
            .all(|(_, it)| it.rank > first.rank || it.address == first.address)
            .then_some((block, first))
    }

    /// Returns a resource's inputs for the manifest, and the dependencies that they do not imply.
    pub fn link(&mut self, address: &Address, resource: &Resource) -> (Json, BTreeSet<Address>) {
        let (mut inputs, instance) = (resource.inputs.clone(), &resource.instance);
        let mut implied = BTreeSet::new();
        for (name, value) in inputs.as_object_mut().into_iter().flatten() {
            each_text(
                value,
                name,
                Position::top(&resource.schema.block).member(name),
                &mut |text, key, at| {
                    if let Some((block, Source { address, attribute, .. })) =
                        self.source(&instance.dependencies, key, text)
                    {
                        *text = format!("${{{{ {address}.{attribute} }}}}");
                        implied.insert(block.clone());
                        return;
                    }
                    let is_secret = at.is_secret
                        || instance.sensitive.contains(name)
                        || holds_secret(text)
                        || self.sensitive.iter().any(|it| text.contains(it));
                    *text = if is_secret && !text.is_empty() {
                        self.secret(address, key, text)
                    } else {
                        template::escaped(text)
                    };
                },
            );
        }
        let groups = || {
            instance.dependencies.iter().filter_map(|block| Some((block, self.groups.get(block)?)))
        };
        implied.extend(groups().flat_map(|(_, group)| group.dependencies.iter().cloned()));
        let rest = groups()
            .filter(|(block, _)| !implied.contains(*block))
            .flat_map(|(_, it)| it.addresses.iter().cloned());
        (inputs, rest.collect())
    }
}
