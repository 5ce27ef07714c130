//! What the agent tells everyone else. Only what has changed is written, so an idle agent writes nothing.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{links::Links, pass::Tending, processes::Processes};
use crate::{
    model::{Address, AgentReport, Convergence, Id, Operation},
    store::{State, Stored, Txn, keys},
};

/// All in one transaction, so whoever sees a record settled also sees the steps and processes of it.
pub fn changed(
    state: &State,
    tended: &BTreeMap<Address, Tending>,
    processes: &Processes,
    links: &Links,
    operation: Option<&Operation>,
    lease: Id,
) -> Txn {
    let mut txn = Txn::default();
    let agent = AgentReport { pid: std::process::id() };
    if state.agent.as_ref() != Some(&agent) {
        txn.put_leased(lease, keys::AGENT.to_owned(), &agent);
    }
    if let Some(operation) = operation {
        txn.put_leased(lease, keys::operation(operation.id), operation);
    }
    let convergence = tended.iter().map(|(address, tending)| {
        // A request goes away with whoever made it, and stays answered.
        let answered = state.convergence.get(address).map(|report| report.value.revision);
        let revision = state.asked(address).max(answered.unwrap_or_default());
        let Tending { phase, at_count, .. } = *tending;
        (address, Some(Convergence { revision, phase, message: tending.message.clone(), at_count }))
    });
    mirror(&mut txn, &state.convergence, convergence.collect(), keys::convergence);
    mirror(
        &mut txn,
        &state.processes,
        processes.reports().map(|(id, report)| (id, Some(report))).collect(),
        keys::process,
    );
    mirror(
        &mut txn,
        &state.targets,
        links.reports().into_iter().map(|(at, report)| (at, report.cloned())).collect(),
        keys::target,
    );
    txn
}

/// Makes `stored` equal `current`, in which `None` keeps whatever is stored.
fn mirror<K: Ord, T: PartialEq + Serialize>(
    txn: &mut Txn,
    stored: &BTreeMap<K, Stored<T>>,
    current: BTreeMap<&K, Option<T>>,
    key: fn(&K) -> String,
) {
    for gone in stored.keys().filter(|id| !current.contains_key(id)) {
        txn.remove(key(gone));
    }
    for (id, value) in current {
        if let Some(value) =
            value.filter(|value| stored.get(id).is_none_or(|old| old.value != *value))
        {
            txn.put(key(id), &value);
        }
    }
}
