//! Merges the manifest into the records. For each field a manifest edit wins; otherwise a value set
//! live is kept.

use std::collections::{BTreeMap, BTreeSet};

use super::{Manifest, ManifestErrors, relations};
use crate::{
    kinds::{
        Checked, Kinds,
        service::{self, autoscale},
        substitution, var,
    },
    model::{Address, Fields, Here, Record, Timestamp, fields},
    runtime::container_spec::is_container,
    schema::Problem,
    secrets::Keys,
    store::{State, Stored},
};

/// How an apply treats values that were set live and have not been edited in the manifest.
#[derive(Default)]
pub struct Live {
    /// Whether to discard them. Variables are exempt: a release is not an override, and the
    /// manifest's value may be long out of date.
    pub reset: bool,
    pub vars: BTreeMap<Address, String>,
}

impl Live {
    /// Returns a record's next spec. At least one of `declared` and `live` is given.
    fn merged(
        &self,
        address: &Address,
        declared: Option<&Checked>,
        live: Option<&Stored<Record>>,
    ) -> Fields {
        let is_reset = self.reset && address.kind() != var::KIND;
        let mut merged = match (declared, live) {
            (Some(declared), Some(live)) if !is_reset => {
                let mut merged = fields::merge(&live.manifest, &declared.spec, &live.spec);
                // If the manifest no longer sets the count, keep the live count.
                if let Some(count) = live.spec.get(service::COUNT) {
                    merged.or_insert(service::COUNT, count.clone());
                }
                merged
            }
            (Some(declared), _) => declared.spec.clone(),
            (None, live) => live.map(|live| live.spec.clone()).unwrap_or_default(),
        };
        if let Some(live) = live.filter(|_| address.kind() == service::KIND) {
            autoscale::keep_count(&mut merged, &live.spec);
        }
        let given = self.vars.get(address);
        merged.extend(given.map(|value| (var::VALUE.to_owned(), value.as_str().into())));
        merged
    }
}

impl Manifest {
    /// Returns the records that change when the addresses in `scope` are applied, with `None` for a
    /// deleted record.
    pub fn propose(
        &self,
        kinds: &Kinds,
        state: &State,
        (scope, handling): (&BTreeSet<Address>, &Live),
        (actor, here, now): (&str, &Here, Timestamp),
        keys: &Keys,
        fingerprint: impl Fn(&Record, &str) -> Result<String, String>,
    ) -> Result<BTreeMap<Address, Option<Record>>, ManifestErrors> {
        let vars = self.specs.iter().filter(|(address, _)| address.kind() == var::KIND);
        let vars: Vec<_> = vars
            .map(|(at, declared)| (at, handling.merged(at, Some(declared), state.records.get(at))))
            .collect();
        let values = var::values(vars.iter().map(|(address, spec)| (*address, spec)));
        let mut proposed = BTreeMap::new();
        let (mut outcome, mut missing) = (BTreeMap::new(), Vec::new());
        for address in self.specs.keys().chain(state.records.keys()).collect::<BTreeSet<_>>() {
            let live = state.records.get(address);
            let declared = self.specs.get(address).filter(|_| scope.contains(address));
            if declared.is_none() && scope.contains(address) {
                proposed.insert(address.clone(), None);
                continue;
            }
            let exists = declared.is_some() || live.is_some();
            let Some(kind) = kinds.get(address.kind()).filter(|_| exists) else { continue };
            let substituted = (declared.filter(|it| !it.templates.is_empty()))
                .map(|it| kind.check_with(&it.written(), &values));
            if let Some(wrong) = substituted.as_ref().filter(|it| !it.problems.is_empty()) {
                missing.extend(wrong.problems.iter().map(|it| self.error(address, it.clone())));
                outcome.extend(declared.map(|it| (address.clone(), it.clone())));
                continue;
            }
            let declared = substituted.as_ref().or(declared);
            let merged = kind.completed(handling.merged(address, declared, live));
            let known = declared.filter(|declared| declared.spec == merged).cloned();
            let templates = declared.map(|it| &it.templates).or(live.map(|it| &it.value.templates));
            let templates = templates.cloned().unwrap_or_default();
            let checked = known.unwrap_or_else(|| {
                let mut checked = kind.check(&merged);
                checked.mentions.extend(substitution::mentions(&templates));
                checked
            });
            if let Some(declared) = declared {
                let mut record = Record {
                    manifest: declared.spec.clone(),
                    templates,
                    extra: live.map(|live| live.extra.clone()).unwrap_or_default(),
                    ..Record::new(address.clone(), checked.spec.clone(), checked.dependencies())
                };
                autoscale::carry_over(&mut record, live.map(|live| &live.value));
                for (name, path) in &checked.secrets {
                    match fingerprint(&record, name) {
                        Ok(fingerprint) => drop(record.secrets.insert(name.clone(), fingerprint)),
                        Err(message) => missing
                            .push(self.error(address, Problem { path: path.clone(), message })),
                    }
                }
                let unsafe_setting = kind
                    .unsafe_setting(&record.spec)
                    .filter(|_| live.is_none_or(|it| it.hash != record.hash));
                missing.extend(unsafe_setting.map(|problem| self.error(address, problem)));
                kinds.set_home(&mut record, live.map(|live| &live.value), here);
                if let Err(problem) = kinds.read_extra_inputs(&mut record, here, keys) {
                    missing.push(self.error(address, problem));
                }
                // A container's image is resolved afterwards, and may have changed.
                if is_container(&record.spec) || !live.is_some_and(|it| it.has_content_of(&record))
                {
                    record.sign(live.map(|live| &live.value), actor, now);
                    proposed.insert(address.clone(), Some(record));
                }
            }
            outcome.insert(address.clone(), checked);
        }
        // The manifest is valid by itself, so any problem here comes from combining it with the
        // stored records.
        let own = outcome.iter().flat_map(|(address, checked)| {
            checked.problems.iter().map(|p| (address.clone(), p.clone()))
        });
        let mistake = |(address, problem): (Address, Problem)| {
            let message = format!(
                "{} (including stored values that this apply does not change; see `trueup get {address}`)",
                problem.message
            );
            self.error(&address, Problem { message, ..problem })
        };
        missing.sort();
        let mixed = own.chain(relations::check(kinds, &outcome)).map(mistake);
        let mistakes: Vec<_> = missing.into_iter().chain(mixed).collect();
        if mistakes.is_empty() { Ok(proposed) } else { Err(ManifestErrors(mistakes)) }
    }
}
