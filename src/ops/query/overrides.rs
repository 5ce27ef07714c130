//! Lists where the records differ from the manifest: values set live, and variables.

use serde::Serialize;
use serde_json::Value;

use crate::{
    kinds::{
        Kinds,
        service::{self, autoscale},
        var,
    },
    model::{Address, Difference, Record, Signature, Timestamp, fields},
    render::diff::shown,
    runtime::container_spec::{self, IMAGE_ID, RESOLVED_IMAGE},
    store::{State, Stored},
};

/// A value that was set live and differs from the manifest's.
#[derive(Clone, Debug, Serialize)]
pub struct Override {
    pub address: Address,
    pub field: String,
    pub manifest: Option<Value>,
    pub live: Option<Value>,
    pub changed_by: String,
    pub changed_at: Timestamp,
}

/// Returns the values set live. Variables and autoscaled counts are excluded, because they are
/// meant to be set live.
pub fn overrides<'a>(
    kinds: &Kinds,
    records: impl IntoIterator<Item = &'a Stored<Record>>,
) -> Vec<Override> {
    let of = |record: &'a Stored<Record>| {
        let defaults = kinds.get(record.address.kind()).map(|it| it.defaults(&record.manifest));
        let mut all = record.overrides(defaults.unwrap_or_default());
        all.retain(|it| it.field != service::COUNT || !autoscale::is_set(&record.spec));
        container_spec::summarise(&mut all);
        all.into_iter().map(|Difference { field, from, to }| {
            let Signature { by, at } =
                record.signature(if field == IMAGE_ID { RESOLVED_IMAGE } else { &field });
            let address = record.address.clone();
            Override { address, field, manifest: from, live: to, changed_by: by, changed_at: at }
        })
    };
    records.into_iter().filter(|record| record.address.kind() != var::KIND).flat_map(of).collect()
}

/// Returns the values set live in `before` that `after` overwrites.
pub fn overridden(kinds: &Kinds, before: &State, after: &State) -> Vec<Override> {
    let lost = |live: Override| {
        let [old, new] = [before, after].map(|state| state.records.get(&live.address));
        let mut edits = fields::diff(&old?.spec, &new?.spec);
        container_spec::summarise(&mut edits);
        let edit = edits.into_iter().find(|edit| fields::overlap(&edit.field, &live.field))?;
        Some(Override { manifest: edit.to, ..live })
    };
    overrides(kinds, before.records.values()).into_iter().filter_map(lost).collect()
}

impl Override {
    pub fn describe(&self) -> String {
        let Self { address, field, changed_by, changed_at, .. } = self;
        let (live, manifest) = (shown(self.live.as_ref(), 0), shown(self.manifest.as_ref(), 0));
        format!(
            "{address} {field} = {live}, where the manifest has {manifest} ({changed_by}, {changed_at} UTC)"
        )
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Variable {
    pub name: String,
    pub value: String,
    /// The value in the last applied manifest.
    pub manifest: String,
    pub changed_by: String,
    pub changed_at: Timestamp,
}

pub fn variables(state: &State) -> Vec<Variable> {
    let of = |record: &Stored<Record>| {
        let Signature { by, at } = record.signature(var::VALUE);
        Variable {
            name: record.address.name().to_owned(),
            value: var::value(&record.spec).to_owned(),
            manifest: var::value(&record.manifest).to_owned(),
            changed_by: by,
            changed_at: at,
        }
    };
    state.records_of(var::KIND).map(of).collect()
}

impl Variable {
    pub fn describe(&self) -> String {
        let Self { name, changed_by, changed_at, .. } = self;
        let [value, manifest] =
            [&self.value, &self.manifest].map(|text| shown(Some(&text.as_str().into()), 0));
        if value == manifest {
            return format!("{name} = {value}");
        }
        format!(
            "{name} = {value}, where the manifest has {manifest} ({changed_by}, {changed_at} UTC)"
        )
    }
}
