//! Converts the state of Terraform or OpenTofu. The values come from the state. The `.tf` files
//! next to it, if there are any, say which of them were written, and how providers are configured.
//!
//! | module | job |
//! | --- | --- |
//! | [`state`], [`sources`] | read the state file; read the `.tf` files and the lock file |
//! | [`inputs`] | chooses the attributes that a resource's record sets |
//! | [`links`] | turns values into references and secrets |

pub mod inputs;
mod links;
pub mod sources;
pub mod state;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    sync::Arc,
};

use serde_json::{Value as Json, json};

use self::{
    links::Links,
    sources::{ProviderConfig, Sources},
    state::{Instance, ProviderName},
};
use super::Note;
use crate::{
    drivers::tofu::{
        schema::{Attribute, Block, Position, Schema},
        value::Value,
    },
    kinds::{
        provider::CONFIG,
        resource::spec::{CREATE_FIRST, IGNORE_CHANGES, INPUTS, PROVIDER, TYPE},
    },
    manifest::table,
    model::{
        Address, Fields, fields,
        text::{listed, printable},
    },
    secrets::dotenv::Variables,
};

/// A resource of the state, as its provider reads it.
pub struct Resource {
    pub instance: Instance,
    pub provider: Address,
    pub schema: Arc<Schema>,
    pub value: Value,
    pub inputs: Json,
}

/// Returns the blocks that a resource has and its inputs lack, which its provider would remove.
fn blocks_left_out(
    Resource { instance, schema, value, inputs, .. }: &Resource,
) -> BTreeSet<String> {
    let left_out = schema.block.attributes.iter().filter(|&(name, it)| {
        !instance.is_data_source
            && !it.computed
            && inputs::may_belong_to_another(it)
            && inputs.get(name).is_none()
            && *value.get(name) != it.unset()
    });
    left_out.map(|(name, _)| name.clone()).collect()
}

/// The manifest that is being written.
pub struct Writer {
    pub text: String,
    pub notes: Vec<Note>,
    links: Links,
}

impl Writer {
    /// `dotenv` has the secrets that the project has already.
    pub fn new(origin: &str, dotenv: Variables) -> Self {
        let text = format!("# Converted from {}.\n", printable(origin));
        Self { text, notes: Vec::new(), links: Links::new(dotenv) }
    }

    /// Returns the values that `.env` must get.
    pub fn secrets(&self) -> &Variables {
        &self.links.secrets
    }

    pub fn note(&mut self, subject: &impl ToString, message: impl Into<String>) {
        self.notes.push(Note { subject: subject.to_string(), message: message.into() });
    }

    /// Writes a record, with the table in `field` on lines of its own.
    fn write(&mut self, address: &Address, spec: &Json, (field, inner): (&str, &Json)) {
        let mut spec = fields::of(spec);
        spec.retain(|_, it| !it.is_null() && *it != false && *it != json!([]));
        let _ = write!(self.text, "\n{}", table::write(address, &spec));
        let inner = inner.as_object().map(Fields::from).unwrap_or_default();
        if !inner.is_empty() {
            let lines = table::write(address, &inner);
            let _ = write!(
                self.text,
                "\n[{address}.{field}]\n{}",
                lines.split_once('\n').unwrap_or_default().1
            );
        }
    }

    pub fn provider(
        &mut self,
        address: &Address,
        spec: &Json,
        (name, block): (&ProviderName, &Block),
        sources: &Sources,
    ) {
        let advice =
            "add it before you refresh, or the provider may look in another account or server";
        let found = sources.provider(name).unwrap_or_else(|| {
            if !block.attributes.is_empty() {
                self.note(
                    address,
                    format!("its `config` is in no .tf file of the root module; {advice}"),
                );
            }
            ProviderConfig::default()
        });
        let ProviderConfig { values, unconverted, from_defaults } = found;
        let mut config = Json::from(values);
        for field in from_defaults {
            let advice = "if you applied with `-var` or `-var-file`, correct it before you refresh";
            self.note(address, format!("`config.{field}` uses a variable's default; {advice}"));
        }
        for field in unconverted {
            self.note(
                address,
                format!("`config.{field}` is not a constant, so it is left out; {advice}"),
            );
        }
        for (name, _) in
            block.attributes.iter().filter(|(_, it)| it.required && it.nested.is_some())
        {
            if config.get(name).is_none() {
                config[name] = json!({});
            }
        }
        self.links.hide_secrets(
            address,
            &mut config,
            Position::top(block),
            sources.sensitive_values(),
        );
        self.write(address, spec, (CONFIG, &config));
    }

    pub fn resources(&mut self, all: &BTreeMap<Address, Resource>, sources: &Sources) {
        self.links.index(all);
        let managed = all.values().map(|it| &it.instance).filter(|it| !it.is_data_source);
        let unread: BTreeSet<_> =
            managed.map(|it| &it.block).filter(|it| sources.resource(it).is_none()).collect();
        if !unread.is_empty() {
            let lost = "no .tf file has the block, so any `prevent_destroy` or `ignore_changes` is lost; set `protect` and `ignore_changes` yourself";
            self.note(&listed(unread), lost);
        }
        let mut fixed = BTreeSet::new();
        for (address, resource) in all {
            let Resource { instance, provider, schema, .. } = resource;
            let (inputs, depends_on) = self.links.link(address, resource);
            let declared = sources.resource(&instance.block);
            let computed =
                declared.into_iter().flat_map(|it| it.computed_from(&instance.dependencies));
            let computed = computed.filter(|&name| {
                inputs.get(name).is_some_and(|it| !it.to_string().contains("${{ resource."))
            });
            fixed.extend(computed.map(|name| (&instance.block, format!("`{name}` is"))));
            if declared.is_none() && !depends_on.is_empty() {
                fixed.insert((&instance.block, "some inputs may be".to_owned()));
            }
            let is_settable =
                |name: &str| schema.block.attributes.get(name).is_some_and(Attribute::is_settable);
            let ignored: BTreeSet<_> = match declared {
                Some(declared) if declared.ignores_all => {
                    schema.block.attributes.keys().cloned().collect()
                }
                Some(declared) => declared.ignored.clone(),
                None => blocks_left_out(resource),
            };
            let ignored =
                ignored.into_iter().filter(|it| it.split('.').next().is_some_and(is_settable));
            let spec = json!({
                PROVIDER: provider.name(),
                TYPE: instance.kind,
                "external": instance.is_data_source,
                "protect": declared.is_some_and(|it| it.is_protected),
                "depends_on": depends_on,
                CREATE_FIRST: instance.creates_first,
                IGNORE_CHANGES: ignored.collect::<Vec<_>>(),
            });
            self.write(address, &spec, (INPUTS, &inputs));
            for lost in declared.iter().flat_map(|it| &it.unsupported) {
                self.note(address, format!("`{lost}` has no equivalent, and is left out"));
            }
            if instance.is_tainted {
                self.note(address, "is tainted, so the next apply replaces it");
            }
        }
        for (block, what) in fixed {
            let advice = "the present value is used; write a reference if it must follow changes";
            self.note(block, format!("{what} computed from another resource, and {advice}"));
        }
        if !self.secrets().is_empty() {
            self.note(&".env", "has the secrets that the manifest refers to; keep it out of git");
        }
    }
}
