//! Publishes the agent's status to the store. Only changes are written, so an idle agent writes
//! nothing.

use std::{collections::BTreeMap, time::Duration};

use serde::Serialize;

use super::{Agent, controllers::context::Reconciled};
use crate::{
    kinds::{placement, route},
    model::{Address, AgentReport, Convergence, EntryId, Operation, Place, StepReport},
    os::clock,
    store::{Stored, Txn, keys},
};

/// A shared store sends the agent's operation to every watcher on each step, so the operation keeps
/// only recent steps and a few older ones.
const NEWS_FOR: Duration = Duration::from_secs(3);
const OLD_STEPS: usize = 24;

/// Returns the writes for all changed reports: one transaction if it fits, and otherwise several
/// with the records' status last. A reader that sees a record converged therefore also sees its
/// steps and processes. Unless `is_full`, the results cover only some of the records.
pub fn changed(
    agent: &Agent,
    (results, is_full): (&BTreeMap<Address, Reconciled>, bool),
    operation: Option<&Operation>,
) -> Vec<Txn> {
    let (state, here, lease) =
        (&agent.mirror.state, &agent.stack.here, agent.writer.session.lease());
    let mut txn = Txn::default();
    let own = AgentReport { pid: std::process::id(), format: keys::FORMAT };
    if !here.shared && state.agent.as_ref() != Some(&own) {
        txn.put_leased(lease, keys::AGENT.to_owned(), &own);
    }
    if let Some(operation) = operation {
        let mut operation = operation.clone();
        let is_old =
            |step: &&StepReport| step.ended.is_some_and(|at| clock::now().since(at) > NEWS_FOR);
        let spare = if here.shared { operation.recent.len().saturating_sub(OLD_STEPS) } else { 0 };
        let old = operation.recent.iter().take(spare).take_while(is_old).count();
        operation.recent.drain(..old);
        txn.put_leased(lease, keys::operation(operation.id), &operation);
    }
    // Leave another agent's report for that agent to remove, unless its subject no longer exists.
    let is_theirs = |place: &Place| !placement::is_ours(state, here, place);
    let has_theirs = |part: &Address| {
        placement::all(state, &part.root())
            .iter()
            .any(|it| is_theirs(it) && it.placement_of(&part.root()) == *part)
    };

    let processes = agent.processes.reports().map(|(id, report)| (id, Some(report))).collect();
    let runs_theirs = |id: &EntryId| state.entries.get(id).is_some_and(|it| is_theirs(&it.place()));
    mirror(&mut txn, (&state.processes, runs_theirs), processes, keys::process);
    mirror(
        &mut txn,
        (&state.cluster_reports, has_theirs),
        agent.clusters.reports(state),
        keys::cluster_report,
    );

    let targets = agent.bindings.reports().into_iter().map(|(at, report)| (at, report.cloned()));
    let is_their_binding = |binding: &Address| {
        let is_wanted = state
            .records
            .get(&binding.root())
            .is_some_and(|it| route::bindings(it).any(|it| it == *binding));
        let place = state.entry(binding).map(|it| it.place());
        place
            .or_else(|| placement::of_binding(state, binding).filter(|_| is_wanted))
            .is_some_and(|it| is_theirs(&it))
    };
    mirror(&mut txn, (&state.targets, is_their_binding), targets.collect(), keys::target);

    let convergence = results.iter().map(|(share, out)| {
        // A request disappears when its command exits, but must still count as answered.
        let answered = state.convergence.get(share).map(|report| report.value.revision);
        let revision = state.asked(&share.root()).max(answered.unwrap_or_default());
        let Reconciled { phase, at_count, .. } = *out;
        (share, Some(Convergence { revision, phase, message: out.message.clone(), at_count }))
    });
    let stays = |share: &Address| !is_full || has_theirs(share);
    mirror(&mut txn, (&state.convergence, stays), convergence.collect(), keys::convergence);
    txn.in_pieces(agent.stack.store.capacity())
}

/// Makes this agent's part of `stored` equal to `current`. A `None` in `current` keeps the stored
/// value.
fn mirror<K: Ord, T: PartialEq + Serialize>(
    txn: &mut Txn,
    (stored, is_theirs): (&BTreeMap<K, Stored<T>>, impl Fn(&K) -> bool),
    current: BTreeMap<&K, Option<T>>,
    key: fn(&K) -> String,
) {
    for gone in stored.keys().filter(|id| !current.contains_key(id) && !is_theirs(id)) {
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
