//! Random edits of the records, each of which leaves them valid.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use super::resources::{FOREIGN, KINDS, NAMED, POSTED};
use crate::{
    engine::graph,
    model::{Address, Record, fields},
    store::{Compare, State, Txn, keys},
};

/// Deliberately few, so that names and places are reused while their former resources still exist.
const NAMES: [&str; 3] = ["a", "b", "c"];
const PLACES: [&str; 5] = ["p", "q", "r", "s", FOREIGN];
const MAX_RECORDS: usize = 7;

pub struct Draft {
    pub records: BTreeMap<Address, Record>,
    rng: Rng,
}

impl Draft {
    pub fn of(state: &State, rng: Rng) -> Self {
        let records = state.records.iter().map(|(at, record)| (at.clone(), record.value.clone()));
        Self { records: records.collect(), rng }
    }

    /// Returns a transaction that commits only if the records are unchanged since `state`.
    pub fn txn(mut self, state: &State) -> Txn {
        let mut txn = Txn::default();
        txn.require(Compare::NoneNewer(keys::RECORDS.to_owned(), state.revision));
        for (address, old) in &state.records {
            txn.expect(keys::record(address), Some(old.revision));
            if !self.records.contains_key(address) {
                txn.remove(keys::record(address)).remove(keys::stored_observation(address));
            }
        }
        for (address, record) in &mut self.records {
            record.spec.insert("depends_on".to_owned(), json!(record.dependencies));
            record.hash = Record::hash_of(&record.spec);
            if state.records.get(address).is_none_or(|old| old.value != *record) {
                txn.put(keys::record(address), record);
            }
        }
        txn
    }

    fn any(&mut self, fits: impl Fn(&Record) -> bool) -> Option<Address> {
        let fitting = self.records.values().filter(|record| !record.is_external() && fits(record));
        self.rng.choice(fitting.map(|record| record.address.clone()).collect::<Vec<_>>())
    }

    fn set(&mut self, address: &Address, field: &str, value: Value) {
        self.records.get_mut(address).unwrap().spec.insert(field.to_owned(), value);
    }

    fn free_address(&mut self, kind: &str) -> Option<Address> {
        let address = Address::new(kind, self.rng.choice(NAMES)?).unwrap();
        Some(address).filter(|address| !self.records.contains_key(address))
    }

    /// Picks a place for a record. Two scripts on one resource would be a user error, so scripts
    /// never share a place.
    fn place_for(&mut self, kind: &str) -> Value {
        let is_free =
            |place: &&str| self.records.values().all(|record| record.spec["place"] != *place);
        let free: Vec<_> = PLACES.into_iter().filter(is_free).collect();
        let known = self
            .rng
            .choice(free)
            .filter(|&place| kind == NAMED || (kind == POSTED && place != FOREIGN));
        known.map_or_else(|| format!("x{}", self.rng.u32(..)), str::to_owned).into()
    }

    pub fn add(&mut self) -> Option<()> {
        let kind = self.rng.choice([&KINDS[..], &[NAMED]].concat())?;
        let address = self.free_address(kind).filter(|_| self.records.len() < MAX_RECORDS)?;
        let external = kind == NAMED && self.rng.u8(..8) == 0;
        let place = if external { FOREIGN.into() } else { self.place_for(kind) };
        let spec = fields::of(&json!({ "place": place, "value": 0, "external": external }));
        self.records.insert(address.clone(), Record::new(address.clone(), spec, BTreeSet::new()));
        self.rewire(&address)
    }

    /// Gives the record new dependencies, and a value that may refer to one of them.
    fn rewire(&mut self, address: &Address) -> Option<()> {
        let needs_of = |at: &Address| self.records[at].dependencies.clone();
        let is_safe = |other: &&Address| {
            !graph::closure([(*other).clone()].into(), needs_of).contains(address)
        };
        let mut needs: Vec<_> = self.records.keys().filter(is_safe).cloned().collect();
        self.rng.shuffle(&mut needs);
        needs.truncate(self.rng.usize(..3));
        let value = match needs.first().filter(|_| self.rng.bool()) {
            Some(need) => format!("${{{{ {need}.echo }}}}").into(),
            None => self.rng.u8(..4).into(),
        };
        self.set(address, "value", value);
        self.records.get_mut(address)?.dependencies = needs.into_iter().collect();
        Some(())
    }

    /// Removes a record. Its dependents depend on `successor` instead, or lose the dependency.
    fn retire(&mut self, gone: &Address, successor: Option<&Address>) -> Option<Record> {
        for record in self.records.values_mut().filter(|record| record.dependencies.contains(gone))
        {
            record.dependencies.remove(gone);
            record.dependencies.extend(successor.cloned());
            let value = fields::show(&record.spec["value"]);
            if value.contains(gone.as_str()) {
                let value = successor.map_or(0.into(), |successor| {
                    value.replace(gone.as_str(), successor.as_str()).into()
                });
                record.spec.insert("value".to_owned(), value);
            }
        }
        self.records.remove(gone)
    }

    pub fn rename(&mut self, fits: impl Fn(&Record) -> bool) -> Option<()> {
        let old = self.any(fits)?;
        let address = self.free_address(old.kind())?;
        let record = self.retire(&old, Some(&address))?;
        self.records.insert(address.clone(), Record { address, ..record });
        Some(())
    }

    pub fn edit(&mut self) -> Option<()> {
        let is_named = |record: &Record| record.address.kind() == NAMED;
        let address = self.any(|_| true);
        match self.rng.u8(..9) {
            0 | 1 => return self.add(),
            2 | 3 => return self.rewire(&address?),
            4 => return self.rename(|record| [NAMED, POSTED].contains(&record.address.kind())),
            5 => drop(self.retire(&address?, None)),
            6 => {
                let pair = [self.any(is_named)?, self.any(is_named)?];
                let places = pair.each_ref().map(|at| self.records[at].spec["place"].clone());
                pair.iter()
                    .zip(places.into_iter().rev())
                    .for_each(|(at, place)| self.set(at, "place", place));
            }
            _ => {
                let place = self.place_for(address.as_ref()?.kind());
                self.set(&address?, "place", place);
            }
        }
        Some(())
    }

    /// Moves records off the place that trueup does not manage, where they could never be created.
    pub fn give_up_foreign_places(&mut self) {
        while let Some(address) = self.any(|record| record.spec["place"] == FOREIGN) {
            let place = format!("x{}", self.rng.u32(..));
            self.set(&address, "place", place.into());
        }
    }
}
