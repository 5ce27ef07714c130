//! Migrates state from format 1, which stored passwords in outputs as plain text, and an unkeyed
//! digest of each `env_file` against which guesses could be tested.
//!
//! Each value is rewritten together with everything that was applied with it, so that no step
//! results. Where that is impossible, such as during a rollout, the value is kept until it next
//! changes.

use crate::{
    engine::{Editor, Providers, graph, identity, once, resolve, revealed_inputs},
    kinds::{
        Kinds,
        service::{self, Instance, RolloutState, Version},
    },
    model::{Address, Entry, Fields, fields, place::ON, secret_ref},
    runtime::{process::EnvFile, spec::ENV_FILE_DIGEST},
    secrets::Vault,
    store::State,
};

/// Inputs that only trigger a restart or a run, and are never passed to the process.
const TRIGGERS: [&str; 3] = [ENV_FILE_DIGEST, "restart_on", "run_on"];

pub fn from_format_1(kinds: &Kinds, vault: &Vault, stored: &State) -> State {
    let mut state = stored.clone();
    for record in stored.records.values() {
        let digest = record.extra[ENV_FILE_DIGEST].as_str();
        let digest = digest.and_then(|it| EnvFile::keyed(&vault.keys, it));
        let entry = resolve::settled(&state, &record.address);
        let outputs = entry.map(|it| (it.id(), encrypted(kinds, vault, it)));
        let outputs = outputs.filter(|(id, outputs)| state.entries[id].outputs != *outputs);
        if digest.is_none() && outputs.is_none() {
            continue;
        }
        let mut next = state.clone();
        if let Some((digest, record)) = digest.zip(next.records.get_mut(&record.address)) {
            record.value.extra.insert(ENV_FILE_DIGEST.to_owned(), digest.into());
        }
        if let Some((id, outputs)) = outputs
            && let Some(entry) = next.entries.get_mut(&id)
        {
            entry.value.outputs = outputs;
            next.observations.remove(&record.address);
        }
        if propagate_inputs(kinds, vault, &state, &mut next, &record.address).is_some() {
            state = next;
        }
    }
    state
}

fn encrypted(kinds: &Kinds, vault: &Vault, entry: &Entry) -> Fields {
    let editor = kinds.provider(entry.address.kind()).editor();
    let Some(editor) = editor.filter(|_| entry.owns.is_none()) else {
        return entry.outputs.clone();
    };
    let predicted = editor.predict(&entry.inputs, &entry.outputs);
    let mut plain = entry.outputs.clone();
    plain.retain(|name, value| {
        !predicted.contains_key(name) && secret_ref::within(value).is_empty()
    });
    fields::overlaid(
        &entry.outputs,
        vault.mask(secret_ref::all_in(&entry.inputs)).sealed(&plain, &Fields::new()),
    )
}

/// Updates the stored inputs of `changed` and its dependants to their new values. Returns `None` if
/// one of them would need a step for that.
fn propagate_inputs(
    kinds: &Kinds,
    vault: &Vault,
    old: &State,
    new: &mut State,
    changed: &Address,
) -> Option<()> {
    let reach = graph::with_dependents([changed.clone()].into(), old.needs());
    for address in graph::order(old.needs().filter(|(at, _)| reach.contains(at))).ok()? {
        let (provider, record) = (kinds.provider(address.kind()), &new.records[address]);
        let before = resolve::inputs(provider, &old.records[address], old).ok();
        let (after, stamp) = (resolve::inputs(provider, record, new).ok(), record.stamp());
        if before == after {
            continue;
        }
        let (before, after) = before.zip(after)?;
        let [was, is] = [&before, &after].map(|inputs| {
            let mut inputs = inputs.clone();
            inputs.retain(|field, _| !TRIGGERS.contains(&field.as_str()));
            revealed_inputs(provider, vault, &inputs, false).map_err(|_| inputs)
        });
        let mut entry = resolve::settled(new, address)?.clone();
        let is_at_rest =
            resolve::is_ready(old, address) && old.family(address).all(|it| it.step.is_none());
        (is_at_rest && entry.inputs == before && was == is).then_some(())?;
        match provider.editor() {
            Some(editor) => edited(editor, &mut entry, &after)?,
            None if address.kind() == service::KIND && !after.contains_key(ON) => {
                running(new, &mut entry, &after)?;
            }
            None => return None,
        }
        let entry = Entry { inputs: after, applied: Some(stamp), ..entry };
        let id = entry.id();
        new.entries.get_mut(&id)?.value = entry;
    }
    Some(())
}

fn edited(editor: &dyn Editor, entry: &mut Entry, inputs: &Fields) -> Option<()> {
    (identity::of(editor, &entry.inputs) == identity::of(editor, inputs) && !entry.external)
        .then_some(())?;
    let predicted = editor.predict(inputs, &entry.outputs);
    entry.outputs.extend(predicted);
    if editor.runs_once() {
        entry.runs = once::with_success(editor, None, inputs);
    }
    Some(())
}

fn running(state: &mut State, group: &mut Entry, inputs: &Fields) -> Option<()> {
    let [old, new] = [&group.inputs, inputs].map(|it| Version::of(it).ok());
    let ((old, new), mut rollout_state) = (old.zip(new)?, RolloutState::of(group));
    (rollout_state.halted.is_none() && rollout_state.batch.is_none()).then_some(())?;
    if let Some(good) = rollout_state.good.as_mut().filter(|good| good.fixed == old.fixed) {
        *good = new.clone();
        group.private = fields::of(&rollout_state);
    }
    for entry in state.entries.values_mut().filter(|it| it.address.is_within(&group.address)) {
        let Some(index) = entry.address.index() else { continue };
        let instance =
            fields::parse::<Instance>(&entry.inputs).ok().filter(|it| old.is_run_by(it, index))?;
        entry.value.inputs = fields::of(&Instance { version: new.at(index), ..instance });
    }
    Some(())
}
