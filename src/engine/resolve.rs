//! From a record's spec to its inputs, by filling in other resources' outputs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::Provider;
use crate::{
    model::{
        Address, Entry, Fields, Hash, Record, fields,
        template::{self, Reference},
    },
    store::State,
};

/// An output that every resource has, and that changes whenever the resource does.
pub const DIGEST: &str = "digest";

const UNKNOWN: &str = "(known after apply)";

/// For each address that a plan is going to change, the outputs that can be told beforehand.
pub type Predictions = BTreeMap<Address, Fields>;

pub struct Resolved {
    pub inputs: Fields,
    /// False where some of it is only known after apply.
    pub known: bool,
}

pub fn digest(fields: &Fields) -> Value {
    format!("{:.16}", Hash::of_fields(fields)).into()
}

/// The newest copy that is applied and not on its way out.
pub fn settled<'a>(state: &'a State, address: &Address) -> Option<&'a Entry> {
    let usable = |entry: &&Entry| entry.step.is_none() && entry.applied.is_some();
    state.copies(address).rev().map(|entry| &entry.value).find(usable)
}

/// Whether the record at `address` has been applied as it now stands, so its dependents may go on.
pub fn is_ready(state: &State, address: &Address) -> bool {
    let record = state.records.get(address);
    (record.zip(settled(state, address))).is_some_and(|(record, entry)| {
        entry.applied.as_ref() == Some(&record.hash) && entry.problems.is_empty()
    })
}

/// Those of `addresses` that the snapshot has, which are all that an entry may have edges to.
pub fn in_snapshot<'a>(
    state: &State,
    addresses: impl IntoIterator<Item = &'a Address>,
) -> BTreeSet<Address> {
    addresses.into_iter().filter(|address| state.entry(address).is_some()).cloned().collect()
}

pub fn inputs(provider: &dyn Provider, record: &Record, state: &State) -> Result<Fields, String> {
    predicted(provider, record, state, &Predictions::new()).map(|resolved| resolved.inputs)
}

pub fn predicted(
    provider: &dyn Provider,
    record: &Record,
    state: &State,
    predictions: &Predictions,
) -> Result<Resolved, String> {
    let mut known = true;
    let inputs = template::fill(&provider.inputs(&record.spec), &mut |reference| {
        let Some(outputs) = predictions.get(&reference.address) else {
            return output(state, reference);
        };
        let value = fields::get(outputs, &reference.path);
        known &= value.is_some();
        Ok(value.cloned().unwrap_or_else(|| UNKNOWN.into()))
    })?;
    Ok(Resolved { inputs, known })
}

fn output(state: &State, reference: &Reference) -> Result<Value, String> {
    let Reference { address, path } = reference;
    let entry = settled(state, address).ok_or_else(|| format!("{address} is not applied"))?;
    // As applied, and not as last read: a refresh changes nothing, through references either.
    let outputs = &entry.outputs;
    if path == &[DIGEST] {
        return Ok(digest(if entry.external { outputs } else { &entry.inputs }));
    }
    fields::get(outputs, path).cloned().ok_or_else(|| format!("{reference} has no value"))
}
