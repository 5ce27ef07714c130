//! `[resource.NAME]`: a resource of one of OpenTofu's providers or, with `external`, a data source.
//!
//! | module | job |
//! | --- | --- |
//! | [`spec`] | the record's fields |
//! | [`target`] | one resource's provider, for the length of a call |
//! | [`planning`], [`reading`], [`changing`] | the calls that plan, read and change it |
//! | [`stored`] | the provider's state, which the entry holds encrypted |
//! | [`shown`] | the outputs and the differences that operators see |

mod changing;
mod planning;
mod reading;
pub mod shown;
pub mod spec;
pub mod stored;
mod target;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use serde_json::Value;

use self::spec::{IMPORT, INPUTS, PROVIDER, SCHEMA, TYPE};
use super::{
    kind::{self, Claim, Kind, KindStatus, Outputs},
    provider,
};
use crate::{
    drivers::tofu::pool::{GRACE, Pool},
    engine::{
        Applied, Call, Editor, Fault, Provider, ReadCapability,
        consult::{ACCESS_DIGEST, Answer, NoAnswer, Question, ResourcePlanner},
        resolve::DIGEST,
    },
    model::{Address, Entry, FieldFlags, Fields, Observation, fields, quoting::Syntax, secret_ref},
    schema::{Problem, Schema},
    store::State,
};

pub const KIND: &str = "resource";
const ID: &str = "id";
/// The attributes that commonly hold a resource's name.
const NAMES: [&str; 3] = ["name", "bucket", "filename"];

pub struct Resource(pub Arc<Pool>);

/// A type that has no id of its own often says `none`.
fn id(outputs: &Fields) -> Option<&str> {
    outputs[ID].as_str().filter(|&it| it != "none")
}

impl Kind for Resource {
    fn name(&self) -> &str {
        KIND
    }

    fn schema(&self) -> &Schema {
        &SCHEMA
    }

    fn validate(&self, spec: &Fields) -> Vec<Problem> {
        let only_managed = spec::MANAGED_FIELDS
            .iter()
            .filter(|&&it| kind::is_external(spec) && spec.contains_key(it));
        let only_managed =
            only_managed.map(|it| Problem::at(it, "does not apply to an external resource"));
        only_managed.chain(provider::references_in(spec, &[TYPE])).collect()
    }

    fn outputs(&self, _: &Fields) -> Outputs {
        Outputs::Any
    }

    fn claims(&self, _: &Address, spec: &Fields) -> Vec<Claim> {
        let [provider, kind, id] = [PROVIDER, TYPE, IMPORT].map(|field| spec[field].as_str());
        let claim = || {
            Some((IMPORT.to_owned(), format!("the {} `{}` of provider.{}", kind?, id?, provider?)))
        };
        claim().into_iter().collect()
    }

    fn status(&self, state: &State, address: &Address) -> Option<KindStatus> {
        let kind = state.records.get(address)?.spec[TYPE].as_str()?;
        let outputs = state.entry(address).map(|it| &it.value.outputs);
        let names = outputs
            .into_iter()
            .flat_map(|it| NAMES.map(|name| it[name].as_str()).into_iter().chain([id(it)]));
        let name = names.flatten().find(|it| secret_ref::split(it).len() == 1);
        let summary = format!("{kind} {}", name.unwrap_or_default()).trim_end().to_owned();
        Some(KindStatus { summary: Some((summary, None)), ..KindStatus::default() })
    }
}

#[async_trait]
impl Provider for Resource {
    fn inputs(&self, spec: &Fields) -> Fields {
        let mut inputs = kind::own_fields(spec);
        let digest = spec::provider_of(spec).map(|it| format!("${{{{ {it}.{DIGEST} }}}}"));
        inputs.extend(digest.map(|it| (ACCESS_DIGEST.to_owned(), it.into())));
        inputs
    }

    fn syntax(&self, field: &str) -> Syntax {
        if fields::is_under(field, INPUTS) { Syntax::Json } else { Syntax::Plain }
    }

    async fn read(&self, entry: &Entry, call: &Call) -> Observation {
        reading::read(&self.0, entry, call)
            .await
            .unwrap_or_else(|why| Observation::unknown(why.cause(&entry.address)))
    }

    fn default_timeout(&self) -> Duration {
        target::CHANGE_TIMEOUT
    }

    fn grace(&self) -> Duration {
        GRACE
    }

    fn editor(&self) -> Option<&dyn Editor> {
        Some(self)
    }
}

#[async_trait]
impl Editor for Resource {
    fn identity(&self, _: &Fields) -> Option<String> {
        None
    }

    fn field_flags(&self, field: &str) -> FieldFlags {
        SCHEMA.flags(field)
    }

    fn planner(&self) -> Option<&dyn ResourcePlanner> {
        Some(self)
    }

    fn read_capability(&self, entry: &Entry) -> ReadCapability {
        if entry.external || !entry.private.is_empty() {
            return ReadCapability::Content;
        }
        ReadCapability::None { why: "the provider had not yet said what it made", needs: Some(ID) }
    }

    fn predict(&self, _: &Fields, _: &Fields) -> Fields {
        Fields::new()
    }

    async fn create(&self, new: &Entry, call: &Call) -> Result<Applied, Fault> {
        changing::apply(&self.0, new, call).await
    }

    async fn update(&self, _: &Entry, new: &Entry, call: &Call) -> Result<Applied, Fault> {
        changing::apply(&self.0, new, call).await
    }

    async fn delete(&self, entry: &Entry, call: &Call) -> Result<(), Fault> {
        changing::delete(&self.0, entry, call).await
    }
}

#[async_trait]
impl ResourcePlanner for Resource {
    fn access(&self, inputs: &Fields) -> Option<Address> {
        spec::provider_of(inputs)
    }

    fn import_id(&self, inputs: &Fields) -> Option<String> {
        inputs.get(IMPORT).and_then(Value::as_str).map(str::to_owned)
    }

    fn type_name(&self, inputs: &Fields) -> String {
        spec::type_of(inputs).to_owned()
    }

    fn id(&self, outputs: &Fields) -> Option<String> {
        id(outputs).map(str::to_owned)
    }

    fn given_name(&self, inputs: &Fields) -> Option<String> {
        NAMES.iter().find_map(|&it| inputs[INPUTS][it].as_str()).map(str::to_owned)
    }

    async fn plan(&self, question: &Question, call: &Call) -> Result<Answer, NoAnswer> {
        planning::plan(&self.0, question, call).await
    }
}
