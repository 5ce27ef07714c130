//! Merges the manifest into the records: per field an edit wins, and otherwise a live value stays.

use std::collections::{BTreeMap, BTreeSet};

use super::{Manifest, Mistake, Mistakes, relations};
use crate::{
    model::{Address, Fields, Record, Timestamp, fields},
    providers::{Kinds, schema::Problem},
    store::State,
};

impl Manifest {
    /// The records that differ once the addresses in `scope` are applied; `None` for one that goes.
    pub fn propose(
        &self,
        kinds: &Kinds,
        state: &State,
        scope: &BTreeSet<Address>,
        (actor, now): (&str, Timestamp),
    ) -> Result<BTreeMap<Address, Option<Record>>, Mistakes> {
        let mut proposed = BTreeMap::new();
        let mut outcome = BTreeMap::new();
        for address in self.specs.keys().chain(state.records.keys()).collect::<BTreeSet<_>>() {
            let live = state.records.get(address);
            let declared = self.specs.get(address).filter(|_| scope.contains(address));
            if declared.is_none() && scope.contains(address) {
                proposed.insert(address.clone(), None);
                continue;
            }
            let Some(kind) = kinds.get(address.kind()) else { continue };
            let merged: Fields = match (declared, live) {
                (Some(declared), Some(live)) => {
                    fields::merge(&live.manifest, &declared.spec, &live.spec)
                }
                (Some(declared), None) => declared.spec.clone(),
                (None, Some(live)) => live.spec.clone(),
                (None, None) => continue,
            };
            let checked = kind.check(&kind.completed(merged));
            if let Some(declared) = declared
                && live
                    .is_none_or(|live| live.spec != checked.spec || live.manifest != declared.spec)
            {
                let record = Record {
                    address: address.clone(),
                    hash: Record::hash_of(&checked.spec),
                    spec: checked.spec.clone(),
                    manifest: declared.spec.clone(),
                    dependencies: checked.dependencies(),
                    changed_by: actor.to_owned(),
                    changed_at: now,
                };
                proposed.insert(address.clone(), Some(record));
            }
            outcome.insert(address.clone(), checked);
        }
        // The manifest is sound by itself, so whatever is wrong here comes of the mixture.
        let own = outcome.iter().flat_map(|(address, checked)| {
            checked.problems.iter().map(|p| (address.clone(), p.clone()))
        });
        let mistake = |(address, problem): (Address, Problem)| Mistake {
            line: None,
            subject: Some(problem.subject(&address)),
            message: format!(
                "{} (counting what is stored and not part of this apply; see `trueup get {address}`)",
                problem.message
            ),
        };
        let mistakes: Vec<_> = own.chain(relations::check(kinds, &outcome)).map(mistake).collect();
        if mistakes.is_empty() { Ok(proposed) } else { Err(Mistakes(mistakes)) }
    }
}
