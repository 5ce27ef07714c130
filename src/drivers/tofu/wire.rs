//! The messages of the provider protocol, with only the fields that are used here. Versions 5 and 6
//! have the same tags, except in an attribute's schema.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Five,
    Six,
}

/// A method's name in versions 5 and 6.
#[derive(Clone, Copy)]
pub struct Method(&'static str, &'static str);

pub const GET_SCHEMA: Method = Method("GetSchema", "GetProviderSchema");
pub const VALIDATE_PROVIDER: Method = Method("PrepareProviderConfig", "ValidateProviderConfig");
pub const CONFIGURE: Method = Method("Configure", "ConfigureProvider");
pub const VALIDATE: Method = Method("ValidateResourceTypeConfig", "ValidateResourceConfig");
pub const VALIDATE_DATA: Method = Method("ValidateDataSourceConfig", "ValidateDataResourceConfig");
pub const UPGRADE: Method = Method("UpgradeResourceState", "UpgradeResourceState");
pub const READ: Method = Method("ReadResource", "ReadResource");
pub const PLAN: Method = Method("PlanResourceChange", "PlanResourceChange");
pub const APPLY: Method = Method("ApplyResourceChange", "ApplyResourceChange");
pub const IMPORT: Method = Method("ImportResourceState", "ImportResourceState");
pub const READ_DATA: Method = Method("ReadDataSource", "ReadDataSource");
pub const STOP: Method = Method("Stop", "StopProvider");

impl Method {
    pub fn path(self, protocol: Protocol) -> String {
        match protocol {
            Protocol::Five => format!("/tfplugin5.Provider/{}", self.0),
            Protocol::Six => format!("/tfplugin6.Provider/{}", self.1),
        }
    }
}

pub const WARNING: i32 = 2;

macro_rules! messages {
    ($($name:ident { $($(#[$tag:meta])+ $field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, PartialEq, Message)]
        pub struct $name { $($(#[$tag])+ pub $field: $type,)* }
    )*};
}

messages! {
    Empty {}
    Encoded { #[prost(bytes = "vec", tag = "1")] msgpack: Vec<u8>, }
    PathStep {
        #[prost(string, optional, tag = "1")] attribute: Option<String>,
        #[prost(string, optional, tag = "2")] key: Option<String>,
        #[prost(int64, optional, tag = "3")] index: Option<i64>,
    }
    Path { #[prost(message, repeated, tag = "1")] steps: Vec<PathStep>, }
    Diagnostic {
        #[prost(int32, tag = "1")] severity: i32,
        #[prost(bytes = "vec", tag = "2")] summary: Vec<u8>,
        #[prost(bytes = "vec", tag = "3")] detail: Vec<u8>,
        #[prost(message, optional, tag = "4")] path: Option<Path>,
    }
    Diagnostics { #[prost(message, repeated, tag = "1")] all: Vec<Diagnostic>, }
    ClientCapabilities { #[prost(bool, tag = "2")] write_only_attributes: bool, }
    ServerCapabilities {
        #[prost(bool, tag = "1")] plans_deletes: bool,
        #[prost(bool, tag = "2")] runs_without_schema_call: bool,
    }
    Schemas {
        #[prost(bytes = "bytes", tag = "1")] provider: Bytes,
        /// A type's `Schema` stays encoded until it is used, because a provider has thousands.
        #[prost(btree_map = "string, bytes", tag = "2")] resources: BTreeMap<String, Bytes>,
        #[prost(btree_map = "string, bytes", tag = "3")] data_sources: BTreeMap<String, Bytes>,
        #[prost(message, repeated, tag = "4")] diagnostics: Vec<Diagnostic>,
        #[prost(message, optional, tag = "6")] capabilities: Option<ServerCapabilities>,
    }
    Schema {
        #[prost(int64, tag = "1")] version: i64,
        #[prost(message, optional, tag = "2")] block: Option<Block>,
    }
    Block {
        /// Each is an `Attribute`, and also an `Attribute5` or an `Attribute6`.
        #[prost(bytes = "bytes", repeated, tag = "2")] attributes: Vec<Bytes>,
        #[prost(message, repeated, tag = "3")] nested: Vec<NestedBlock>,
        #[prost(string, tag = "4")] description: String,
        #[prost(bool, tag = "6")] deprecated: bool,
    }
    Attribute {
        #[prost(string, tag = "1")] name: String,
        #[prost(bytes = "vec", tag = "2")] type_json: Vec<u8>,
        #[prost(string, tag = "3")] description: String,
        #[prost(bool, tag = "4")] required: bool,
        #[prost(bool, tag = "5")] optional: bool,
        #[prost(bool, tag = "6")] computed: bool,
        #[prost(bool, tag = "7")] sensitive: bool,
        #[prost(bool, tag = "9")] deprecated: bool,
    }
    Attribute5 { #[prost(bool, tag = "10")] write_only: bool, }
    Attribute6 {
        #[prost(message, optional, tag = "10")] nested: Option<NestedAttributes>,
        #[prost(bool, tag = "11")] write_only: bool,
    }
    NestedAttributes {
        #[prost(bytes = "bytes", repeated, tag = "1")] attributes: Vec<Bytes>,
        #[prost(int32, tag = "3")] nesting: i32,
    }
    NestedBlock {
        #[prost(string, tag = "1")] name: String,
        #[prost(message, optional, tag = "2")] block: Option<Block>,
        #[prost(int32, tag = "3")] nesting: i32,
        #[prost(uint64, tag = "4")] least: u64,
        #[prost(uint64, tag = "5")] most: u64,
    }
    ProviderConfig { #[prost(message, optional, tag = "1")] config: Option<Encoded>, }
    Configure {
        #[prost(string, tag = "1")] client_version: String,
        #[prost(message, optional, tag = "2")] config: Option<Encoded>,
    }
    TypeConfig {
        #[prost(string, tag = "1")] type_name: String,
        #[prost(message, optional, tag = "2")] config: Option<Encoded>,
        /// Only for the validation of a resource. A data source's read has other data here.
        #[prost(message, optional, tag = "3")] capabilities: Option<ClientCapabilities>,
    }
    RawState { #[prost(bytes = "vec", tag = "1")] json: Vec<u8>, }
    Upgrade {
        #[prost(string, tag = "1")] type_name: String,
        #[prost(int64, tag = "2")] version: i64,
        #[prost(message, optional, tag = "3")] state: Option<RawState>,
    }
    Read {
        #[prost(string, tag = "1")] type_name: String,
        #[prost(message, optional, tag = "2")] state: Option<Encoded>,
        #[prost(bytes = "vec", tag = "3")] private: Vec<u8>,
    }
    Answer {
        #[prost(message, optional, tag = "1")] value: Option<Encoded>,
        #[prost(message, repeated, tag = "2")] diagnostics: Vec<Diagnostic>,
    }
    ReadAnswer {
        #[prost(message, optional, tag = "1")] state: Option<Encoded>,
        #[prost(message, repeated, tag = "2")] diagnostics: Vec<Diagnostic>,
        #[prost(bytes = "vec", tag = "3")] private: Vec<u8>,
    }
    Change {
        #[prost(string, tag = "1")] type_name: String,
        #[prost(message, optional, tag = "2")] prior: Option<Encoded>,
        #[prost(message, optional, tag = "3")] next: Option<Encoded>,
        #[prost(message, optional, tag = "4")] config: Option<Encoded>,
        #[prost(bytes = "vec", tag = "5")] private: Vec<u8>,
    }
    PlanAnswer {
        #[prost(message, optional, tag = "1")] state: Option<Encoded>,
        #[prost(message, repeated, tag = "2")] requires_replace: Vec<Path>,
        #[prost(bytes = "vec", tag = "3")] private: Vec<u8>,
        #[prost(message, repeated, tag = "4")] diagnostics: Vec<Diagnostic>,
        #[prost(bool, tag = "5")] is_legacy: bool,
    }
    ApplyAnswer {
        #[prost(message, optional, tag = "1")] state: Option<Encoded>,
        #[prost(bytes = "vec", tag = "2")] private: Vec<u8>,
        #[prost(message, repeated, tag = "3")] diagnostics: Vec<Diagnostic>,
    }
    Import {
        #[prost(string, tag = "1")] type_name: String,
        #[prost(string, tag = "2")] id: String,
    }
    Imported {
        #[prost(string, tag = "1")] type_name: String,
        #[prost(message, optional, tag = "2")] state: Option<Encoded>,
        #[prost(bytes = "vec", tag = "3")] private: Vec<u8>,
    }
    ImportAnswer {
        #[prost(message, repeated, tag = "1")] resources: Vec<Imported>,
        #[prost(message, repeated, tag = "2")] diagnostics: Vec<Diagnostic>,
    }
}

impl Path {
    pub fn keys(self) -> Vec<String> {
        let key =
            |step: PathStep| step.attribute.or(step.key).or(step.index.map(|it| it.to_string()));
        self.steps.into_iter().filter_map(key).collect()
    }
}
