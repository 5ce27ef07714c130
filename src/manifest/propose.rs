//! Merges the manifest into the records. For each field a manifest edit wins; otherwise a value set
//! live is kept.

use std::collections::{BTreeMap, BTreeSet};

use super::{Manifest, ManifestError, ManifestErrors, relations};
use crate::{
    kinds::{
        Kinds,
        service::{self, autoscale},
        var,
    },
    model::{Address, Fields, Here, Record, Timestamp, fields},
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
        fingerprint: impl Fn(&Address, &str) -> Result<String, String>,
    ) -> Result<BTreeMap<Address, Option<Record>>, ManifestErrors> {
        let mut proposed = BTreeMap::new();
        let (mut outcome, mut missing) = (BTreeMap::new(), Vec::new());
        for address in self.specs.keys().chain(state.records.keys()).collect::<BTreeSet<_>>() {
            let live = state.records.get(address);
            let declared = self.specs.get(address).filter(|_| scope.contains(address));
            if declared.is_none() && scope.contains(address) {
                proposed.insert(address.clone(), None);
                continue;
            }
            let Some(kind) = kinds.get(address.kind()) else { continue };
            let is_reset = handling.reset && address.kind() != var::KIND;
            let mut merged: Fields = match (declared, live) {
                (Some(declared), Some(live)) if !is_reset => {
                    let mut merged = fields::merge(&live.manifest, &declared.spec, &live.spec);
                    // If the manifest no longer sets the count, keep the live count.
                    if let Some(count) = live.spec.get(service::COUNT) {
                        merged.or_insert(service::COUNT, count.clone());
                    }
                    merged
                }
                (Some(declared), _) => declared.spec.clone(),
                (None, Some(live)) => live.spec.clone(),
                (None, None) => continue,
            };
            if let Some(live) = live.filter(|_| address.kind() == service::KIND) {
                autoscale::keep_count(&mut merged, &live.spec);
            }
            let given = handling.vars.get(address);
            merged.extend(given.map(|value| (var::VALUE.to_owned(), value.as_str().into())));
            let merged = kind.completed(merged);
            let known = declared.filter(|declared| declared.spec == merged).cloned();
            let checked = known.unwrap_or_else(|| kind.check(&merged));
            if let Some(declared) = declared {
                let mut record = Record {
                    manifest: declared.spec.clone(),
                    extra: live.map(|live| live.extra.clone()).unwrap_or_default(),
                    ..Record::new(address.clone(), checked.spec.clone(), checked.dependencies())
                };
                autoscale::carry_over(&mut record, live.map(|live| &live.value));
                for (name, path) in &checked.secrets {
                    match fingerprint(address, name) {
                        Ok(fingerprint) => drop(record.secrets.insert(name.clone(), fingerprint)),
                        Err(message) => missing.push(ManifestError {
                            line: self.secret_lines.get(&(address.clone(), name.clone())).copied(),
                            subject: Some(
                                Problem { path: path.clone(), message: String::new() }
                                    .subject(address),
                            ),
                            message,
                        }),
                    }
                }
                let unsafe_setting = kind
                    .unsafe_setting(&record.spec)
                    .filter(|_| live.is_none_or(|it| it.hash != record.hash));
                missing.extend(unsafe_setting.map(|problem| ManifestError {
                    line: None,
                    subject: Some(problem.subject(address)),
                    message: problem.message,
                }));
                kinds.set_home(&mut record, live.map(|live| &live.value), here);
                if let Err(problem) = kinds.read_extra_inputs(&mut record, here, keys) {
                    let subject = Some(problem.subject(address));
                    missing.push(ManifestError { line: None, subject, message: problem.message });
                }
                let is_same = |live: &Stored<Record>| {
                    (&live.spec, &live.manifest, &live.secrets, &live.extra)
                        == (&record.spec, &record.manifest, &record.secrets, &record.extra)
                };
                if !live.is_some_and(is_same) {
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
        let mistake = |(address, problem): (Address, Problem)| ManifestError {
            line: None,
            subject: Some(problem.subject(&address)),
            message: format!(
                "{} (including stored values that this apply does not change; see `trueup get {address}`)",
                problem.message
            ),
        };
        missing.sort();
        let mixed = own.chain(relations::check(kinds, &outcome)).map(mistake);
        let mistakes: Vec<_> = missing.into_iter().chain(mixed).collect();
        if mistakes.is_empty() { Ok(proposed) } else { Err(ManifestErrors(mistakes)) }
    }
}
