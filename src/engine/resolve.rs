//! Resolves a record's spec to its inputs by filling in other resources' outputs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    consult::ACCESS_DIGEST,
    identity,
    provider::{Provider, Providers},
};
use crate::{
    model::{
        Address, Entry, Fields, Hash, Observation, Planned, Record, fields,
        place::ON,
        secret_ref::{self, SecretRef},
        template::{self, Filled, Reference},
        text,
    },
    store::State,
};

/// An output that every resource has, and that changes whenever the resource does.
pub const DIGEST: &str = "digest";

/// The predicted outputs of each address that a plan is going to change.
#[derive(Default)]
pub struct Predictions {
    outputs: BTreeMap<Address, Planned>,
    /// The addresses that will have no other outputs than those.
    complete: BTreeSet<Address>,
}

impl Predictions {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn insert(&mut self, address: &Address, outputs: Planned) {
        self.outputs.insert(address.clone(), outputs);
    }

    pub fn insert_complete(&mut self, address: &Address, outputs: Planned) {
        self.insert(address, outputs);
        self.complete.insert(address.clone());
    }
}

pub struct Resolved {
    pub inputs: Fields,
    /// Set if some inputs are only known after apply.
    pub partial: Option<Planned>,
    /// Why a reference has no value, and will get none from this plan.
    pub lack: Option<String>,
}

/// Returns the digest of `fields`. It ignores `on` and [`ACCESS_DIGEST`], because neither another
/// host nor other credentials change the resource.
pub fn digest(fields: &Fields) -> Value {
    let ignored = [ON, ACCESS_DIGEST];
    let hash = if ignored.iter().any(|&name| fields.contains_key(name)) {
        Hash::of_fields(
            &fields.clone().into_iter().filter(|(name, _)| !ignored.contains(&&**name)).collect(),
        )
    } else {
        Hash::of_fields(fields)
    };
    format!("{hash:.16}").into()
}

/// Returns the newest copy that is applied and has no step in flight.
pub fn settled<'a>(state: &'a State, address: &Address) -> Option<&'a Entry> {
    let usable = |entry: &&Entry| entry.step.is_none() && entry.applied.is_some();
    state.copies(address).rev().map(|entry| &entry.value).find(usable)
}

/// Returns the address of the record that says how to reach the resource with these inputs.
pub fn access_address(provider: &dyn Provider, inputs: &Fields) -> Option<Address> {
    provider.editor()?.planner()?.access(inputs)
}

/// Returns the applied inputs of that record.
pub fn access(provider: &dyn Provider, state: &State, inputs: &Fields) -> Option<Fields> {
    Some(settled(state, &access_address(provider, inputs)?)?.inputs.clone())
}

/// Returns the generated secrets that the entries at these addresses have or were given. A
/// provider may read one back, as from a file that a dependency has written.
pub fn secrets_around<'a>(
    state: &State,
    addresses: impl IntoIterator<Item = &'a Address>,
) -> Vec<SecretRef> {
    let entries = addresses.into_iter().filter_map(|it| settled(state, it));
    let all = entries.flat_map(|it| [&it.inputs, &it.outputs]).flat_map(secret_ref::all_in);
    all.filter(|it| it.encrypted.is_some()).collect()
}

/// Whether the current record at `address` has been applied successfully, so that its dependents
/// may proceed.
pub fn is_ready(state: &State, address: &Address) -> bool {
    let record = state.records.get(address);
    (record.zip(settled(state, address))).is_some_and(|(record, entry)| {
        record.is_applied_in(entry) && entry.problems.is_empty() && !entry.doubtful
    })
}

/// Whether the record's references now resolve to different inputs from those it was applied with.
pub fn is_behind(providers: &dyn Providers, state: &State, address: &Address) -> bool {
    let record = state.records.get(address).filter(|record| !record.dependencies.is_empty());
    let (provider, Some((record, applied))) =
        (providers.provider(address.kind()), record.zip(settled(state, address)))
    else {
        return false;
    };
    inputs(provider, record, state).is_ok_and(|wanted| {
        fields::diff(&applied.inputs, &wanted).iter().any(|edit| match provider.editor() {
            Some(editor) => !identity::is_bookkeeping(editor, edit),
            None => !Record::is_routine(&edit.field),
        })
    })
}

/// Whether the address needs no step, either for its own record or for a change in what it refers
/// to.
pub fn is_current(providers: &dyn Providers, state: &State, address: &Address) -> bool {
    is_ready(state, address) && !is_behind(providers, state, address)
}

/// Returns the `addresses` that are in the snapshot. An entry may only have edges to those.
pub fn in_snapshot<'a>(
    state: &State,
    addresses: impl IntoIterator<Item = &'a Address>,
) -> BTreeSet<Address> {
    addresses.into_iter().filter(|address| state.entry(address).is_some()).cloned().collect()
}

pub fn inputs(provider: &dyn Provider, record: &Record, state: &State) -> Result<Fields, String> {
    let Resolved { inputs, lack, .. } = predicted(provider, record, state, &Predictions::new());
    lack.map_or(Ok(inputs), Err)
}

pub fn predicted(
    provider: &dyn Provider,
    record: &Record,
    state: &State,
    predictions: &Predictions,
) -> Resolved {
    let mut lack = None;
    let lookup = |reference: &Reference| {
        let unapplied = || "has not been applied".to_owned();
        let value = match reference {
            Reference::Secret(name) => (record.secrets.get(name))
                .map(|fingerprint| SecretRef::new(name, fingerprint).to_string().into())
                .ok_or_else(unapplied),
            Reference::Var(address) => {
                record.vars.get(address.name()).map(|it| it.as_str().into()).ok_or_else(unapplied)
            }
            Reference::Output { address, path } => match predictions.outputs.get(address) {
                Some(outputs) if predictions.complete.contains(address) && outputs.lacks(path) => {
                    Err("will have no value, because it is null or missing".to_owned())
                }
                Some(outputs) => match outputs.at(path) {
                    Planned::Known(value) => Ok(provider.localise(&record.spec, value)),
                    unknown => return unknown,
                },
                None => output(state, address, path).map(|it| provider.localise(&record.spec, it)),
            },
        };
        let missing = |why| {
            lack.get_or_insert(format!("{reference} {why}"));
            Planned::unknown()
        };
        value.map_or_else(missing, Planned::Known)
    };
    let written = fields::overlaid(&provider.inputs(&record.spec), record.extra.clone());
    match template::fill(&written, |field| provider.syntax(field), lookup) {
        Ok(Filled { fields, partial }) => Resolved { inputs: fields, partial, lack },
        Err(why) => {
            Resolved { inputs: written, partial: Some(Planned::unknown()), lack: Some(why) }
        }
    }
}

fn output(state: &State, address: &Address, path: &[String]) -> Result<Value, String> {
    let entry = settled(state, address)
        .ok_or_else(|| format!("has no value, because {address} is not applied"))?;
    // Use the applied outputs, not the last read ones: a refresh must change nothing, even through
    // references.
    let outputs = &entry.outputs;
    // A provider's resource can have an attribute of that name.
    if path == [DIGEST]
        && !(entry.inputs.contains_key(ACCESS_DIGEST) && outputs.contains_key(DIGEST))
    {
        return Ok(digest(if entry.external { outputs } else { &entry.inputs }));
    }
    fields::get(outputs, path).cloned().ok_or_else(|| match text::listed(outputs.keys()) {
        none if none.is_empty() => format!("has no value; {address} has no outputs"),
        names => format!("has no value; the outputs of {address} are {names}"),
    })
}

/// Returns the entry's outputs, with what the last read added or changed. The next apply or
/// reconcile stores these in the entry.
pub fn as_last_read(state: &State, entry: &Entry) -> Fields {
    match state.observation(entry) {
        Some(Observation::Present { outputs, drift, private, .. }) if drift.is_empty() => {
            if private.is_empty() {
                fields::overlaid(&entry.outputs, outputs.clone())
            } else {
                outputs.clone()
            }
        }
        _ => entry.outputs.clone(),
    }
}

/// Like [`as_last_read`], for the private state.
pub fn private_as_last_read(state: &State, entry: &Entry) -> Fields {
    match state.observation(entry) {
        Some(Observation::Present { drift, private, .. })
            if drift.is_empty() && !private.is_empty() =>
        {
            private.clone()
        }
        _ => entry.private.clone(),
    }
}
