//! Recent CPU and memory usage of instances, collected while the console is open.

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::{
    kinds::service,
    model::{Address, EntryId, Generation, Here, ProcessId},
    os::usage::Usage,
    store::State,
};

const KEPT: usize = 30;

pub type Reading = BTreeMap<i32, Usage>;

#[derive(Default)]
pub struct Gauges {
    /// The processes that are being measured.
    pub watched: Vec<ProcessId>,
    /// Samples per instance generation, oldest first. A key without a generation has the service's
    /// total.
    series: HashMap<(Address, Option<Generation>), VecDeque<Usage>>,
}

/// Returns the service processes running on this machine.
fn running<'a>(
    store: &'a State,
    here: &Here,
) -> impl Iterator<Item = (&'a EntryId, &'a ProcessId)> {
    let is_here = |id| store.entries.get(id).is_none_or(|entry| here.serves(&entry.place()));
    let reports = store
        .processes
        .iter()
        .filter(move |(id, _)| id.address.kind() == service::KIND && is_here(*id));
    reports.filter_map(|(id, report)| Some((id, report.value.process.as_ref()?)))
}

impl Gauges {
    /// Updates the set of processes to measure, and returns whether it changed.
    pub fn set_targets(&mut self, store: &State, here: &Here) -> bool {
        let changed = !running(store, here).map(|(_, process)| process).eq(&self.watched);
        if changed {
            self.watched = running(store, here).map(|(_, process)| process.clone()).collect();
        }
        changed
    }

    pub fn add(&mut self, store: &State, here: &Here, reading: &Reading) {
        let mut sums: HashMap<_, Usage> = HashMap::new();
        for (id, process) in running(store, here) {
            let Some(usage) = reading.get(&process.pid) else { continue };
            for address in [(id.address.clone(), Some(id.generation)), (id.address.root(), None)] {
                let sum = sums.entry(address).or_default();
                sum.cpu_percent += usage.cpu_percent;
                sum.memory_bytes += usage.memory_bytes;
            }
        }
        // An instance that is temporarily down keeps its samples, which may show why it went down.
        self.series.retain(|(address, generation), _| {
            store.copies(address).any(|it| generation.is_none_or(|own| own == it.generation))
        });
        for address in self.series.keys() {
            sums.entry(address.clone()).or_default();
        }
        for (address, sum) in sums {
            let series = self.series.entry(address).or_default();
            series.push_back(sum);
            series.drain(..series.len().saturating_sub(KEPT));
        }
    }

    pub fn of(
        &self,
        address: &Address,
        generation: Option<Generation>,
    ) -> Option<&VecDeque<Usage>> {
        self.series.get(&(address.clone(), generation))
    }

    pub fn is_empty(&self) -> bool {
        self.watched.is_empty()
    }
}
