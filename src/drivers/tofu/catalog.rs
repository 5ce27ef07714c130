//! A provider's resource types and data sources. They are cached on disk by the checksum of its
//! program, so that a plan with nothing to do starts no provider.

use std::{collections::BTreeMap, fs, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;

use super::{
    install::{Program, cache},
    plugin::{Launch, Plugin},
    schema::Schema,
    wire::{self, Protocol},
};
use crate::{model::text::nearest, os};

pub struct Catalog {
    protocol: Protocol,
    encoded: wire::Schemas,
    pub config: Schema,
    /// By name, and whether it is a data source.
    decoded: Mutex<BTreeMap<(String, bool), Arc<Schema>>>,
}

/// The content of a cache file.
#[derive(Clone, PartialEq, Message)]
struct Cached {
    #[prost(bool, tag = "1")]
    is_protocol_six: bool,
    #[prost(message, optional, tag = "2")]
    schemas: Option<wire::Schemas>,
}

impl Catalog {
    pub(super) async fn cached(program: &Program) -> Option<Self> {
        let path = cache::schemas(program).ok()?;
        os::blocking(move || Self::new(Message::decode(Bytes::from(fs::read(path).ok()?)).ok()?))
            .await
    }

    /// Reads the cache, or else starts the provider to ask it.
    pub(super) async fn load(program: &Program, launch: &Launch) -> Result<Self, String> {
        if let Some(catalog) = Self::cached(program).await {
            return Ok(catalog);
        }
        let plugin = Plugin::start(launch).await?;
        let schemas = plugin.schemas().await.map_err(|it| it.to_string())?;
        let cached =
            Cached { is_protocol_six: plugin.protocol == Protocol::Six, schemas: Some(schemas) };
        let (path, content) = (cache::schemas(program), cached.encode_to_vec());
        os::blocking(move || cache::keep(path, &content)).await;
        Self::new(cached).ok_or_else(|| "the provider's schema is not valid".to_owned())
    }

    fn new(Cached { is_protocol_six, schemas }: Cached) -> Option<Self> {
        let (protocol, encoded) =
            (if is_protocol_six { Protocol::Six } else { Protocol::Five }, schemas?);
        let config = Schema::decode(encoded.provider.clone(), protocol)?;
        Some(Self { protocol, encoded, config, decoded: Mutex::default() })
    }

    /// Whether the provider wants to plan a delete before it does it.
    pub fn plans_deletes(&self) -> bool {
        self.encoded.capabilities.as_ref().is_some_and(|it| it.plans_deletes)
    }

    /// Whether each of the provider's processes has to be asked for its schema before it works.
    pub(super) fn needs_schema_call(&self) -> bool {
        !self.encoded.capabilities.as_ref().is_some_and(|it| it.runs_without_schema_call)
    }

    fn all(&self, is_data_source: bool) -> &BTreeMap<String, Bytes> {
        if is_data_source { &self.encoded.data_sources } else { &self.encoded.resources }
    }

    pub fn names(&self, is_data_source: bool) -> impl Iterator<Item = &str> {
        self.all(is_data_source).keys().map(String::as_str)
    }

    /// Returns a type's schema. The error continues a sentence about the provider.
    pub fn schema(&self, name: &str, is_data_source: bool) -> Result<Arc<Schema>, String> {
        let (key, mut decoded) = ((name.to_owned(), is_data_source), self.decoded.lock());
        if let Some(schema) = decoded.get(&key) {
            return Ok(schema.clone());
        }
        let encoded =
            self.all(is_data_source).get(name).ok_or_else(|| self.lacks(name, is_data_source))?;
        let schema = Schema::decode(encoded.clone(), self.protocol)
            .ok_or_else(|| format!("has a schema for {name} that is not valid"))?;
        Ok(decoded.entry(key).or_insert(schema.into()).clone())
    }

    fn lacks(&self, name: &str, is_data_source: bool) -> String {
        let hint = match (self.all(!is_data_source).contains_key(name), is_data_source) {
            (true, true) => "; it is a resource type, so remove `external`".to_owned(),
            (true, false) => "; it is a data source, so set `external = true`".to_owned(),
            (false, _) => nearest(name, self.names(is_data_source))
                .map(|near| format!("; did you mean `{near}`?"))
                .unwrap_or_default(),
        };
        format!(
            "has no {} `{name}`{hint}",
            if is_data_source { "data source" } else { "resource type" }
        )
    }
}
