//! Which records a change of another's outputs bears on.

use std::collections::{BTreeSet, HashMap};

use crate::{
    model::{Address, Revision},
    store::State,
};

#[derive(Default)]
pub struct Dependents(HashMap<Address, Needed>);

#[derive(Default)]
struct Needed {
    /// May still hold one that has ceased to need it.
    by: BTreeSet<Address>,
    /// Of its entry, when they were last looked at.
    applied: Option<Revision>,
}

impl Dependents {
    /// Takes note of what these need, and adds whatever needs one of them that was applied anew.
    pub fn widen(&mut self, store: &State, touched: &mut BTreeSet<Address>) {
        let mut more = BTreeSet::new();
        for address in &*touched {
            let Some(record) = store.records.get(address) else {
                self.0.remove(address);
                continue;
            };
            for need in &record.dependencies {
                self.0.entry(need.clone()).or_default().by.insert(address.clone());
            }
            let Some(needed) = self.0.get_mut(address) else { continue };
            let applied = store.entry(address).map(|entry| entry.revision);
            if std::mem::replace(&mut needed.applied, applied) != applied {
                needed.by.retain(|dependent| store.records.contains_key(dependent));
                more.extend(needed.by.iter().cloned());
            }
        }
        touched.append(&mut more);
    }
}
