//! Describes a service's instances to the rollout, and makes the changes that need no rollout.

use std::collections::BTreeSet;

use super::guard::Guard;
use crate::{
    agent::controllers::{
        bindings::ServiceBindings,
        context::{Context, Reconciled},
    },
    kinds::service::{Instance, Version},
    model::{Address, Entry, EntryId, StepStatus, fields},
    rollout::{self, Slot, Stage},
    runtime::spec::Port,
    store::Stored,
};

pub fn observe(
    cx: &Context,
    (bindings, guard): (&ServiceBindings, &Guard),
    entry: &Stored<Entry>,
    current: Option<&Version>,
    good: Option<&Version>,
) -> Option<rollout::Instance> {
    let supervised = cx.processes.get(entry)?;
    let (instance, index) = (supervised.instance.as_ref()?, entry.address.index()?);
    let runs = |version: Option<&Version>| version.is_some_and(|it| it.is_run_by(instance, index));
    let is_faulty = guard.is_faulty(&instance.version);
    Some(rollout::Instance {
        slot: Slot { index, generation: entry.generation },
        current: runs(current),
        proven: runs(good),
        on_trial: false,
        is_faulty,
        port: instance.port,
        stage: match &entry.step {
            Some(step) if step.status == StepStatus::Deleting => Stage::Deleting(step.since),
            Some(step) => Stage::Creating(step.since),
            None if entry.problems.is_empty() => Stage::Settled,
            None => Stage::CreateFailed,
        },
        process: supervised.supervisor.report(),
        joined: is_faulty || supervised.listen.is_none_or(|at| bindings.have_joined(at)),
        rejection: supervised.listen.and_then(|at| bindings.rejection(at)),
        held: (supervised.listen.filter(|_| entry.status() == Some(StepStatus::Deleting)))
            .and_then(|at| bindings.holders(at).map(|(_, drain_limit)| drain_limit).max()),
    })
}

/// Applies changes that need no restart: health checks, stop settings, a reload for those that are
/// not `waiting`, and a new automatic port if the old one is taken, as can happen after a reboot.
pub fn update_in_place(
    cx: &mut Context,
    address: &Address,
    out: &mut Reconciled,
    (version, waiting): (&Version, &BTreeSet<EntryId>),
) {
    let state = cx.state;
    for entry in cx.instances(address).filter(|it| !state.claims.contains_key(&it.address)) {
        let Some((supervised, index)) = cx.processes.get(entry).zip(entry.address.index()) else {
            continue;
        };
        let Some(old) = supervised.instance.as_ref().filter(|old| version.is_run_by(old, index))
        else {
            continue;
        };
        let mut new = Instance { version: version.at(index), port: old.port };
        if waiting.contains(&entry.id()) {
            new.version.reloading.clone_from(&old.version.reloading);
        }
        let mut differs = new != *old;
        if version.fixed.port == Some(Port::Auto)
            && supervised.supervisor.report().port_taken == old.port
            && let Ok(port) = cx.free_port(version.ip())
        {
            (new.port, differs) = (Some(port), true);
        }
        if differs && !cx.is_full(out) {
            cx.save(out, &Entry { inputs: fields::of(&new), ..entry.value.clone() });
        }
    }
}
