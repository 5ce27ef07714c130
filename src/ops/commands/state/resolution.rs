//! The `state resolve` operation: the operator gives the outcome of a step that no read can
//! determine.

use serde_json::{Value, json};

use super::{finding::Finding, task_resolution};
use crate::{
    engine::{Applied, Editor, Journal, Left, Providers, ReadCapability, StepOutcome},
    model::{Address, Entry, Fields, Observation, StepStatus, fields, secret_ref},
    ops::{
        run::{Run, summary::Summary},
        stack::{
            error::{Error, Result},
            lookup,
        },
        write::batch::Batch,
    },
    store::{State, Txn},
};

pub async fn locate(run: &Run<'_>, name: &str) -> Result<(State, Address)> {
    let state = run.stack.load().await?;
    let address = lookup::pick(name, &state.roots())?;
    Ok((state, address))
}

/// Returns the editor for an address, after checking that nobody else has a step running on it.
pub async fn idle_editor<'a>(
    run: &Run<'a>,
    state: &State,
    address: &Address,
    warnings: &mut Vec<String>,
) -> Result<&'a dyn Editor> {
    let editor = run.stack.kinds.provider(address.kind()).editor().ok_or_else(|| {
        Error::Invalid(format!(
            "{address} is managed by the agent, which resolves its own steps and never forgets a running process"
        ))
    })?;
    if let Some(owner) = state.claims.get(address) {
        return Err(Error::Conflict(format!("{} is still changing {address}", owner.actor)));
    }
    // A process left running by the dead owner could otherwise still change what the operator saw.
    if let Some(open) = state.in_flight(address) {
        let vault = run.vault().await?;
        match run.context(&vault).abandon(open).await {
            Left::Running(why) => return Err(Error::Conflict(format!("{address}: {why}"))),
            Left::Unreachable(why) => {
                warnings.push(format!("{why}, so its step may still be running there"));
            }
            Left::Nothing | Left::Succeeded(_) => {}
        }
    }
    Ok(editor)
}

pub async fn conclude(
    run: &Run<'_>,
    batch: Batch,
    address: Address,
    mut summary: Summary,
) -> Result<Summary> {
    let changed = || Error::Conflict(format!("{address} has just been changed"));
    run.commit(batch).await?.ok_or_else(changed)?;
    run.describe(address.to_string());
    run.announce();
    summary.touched.insert(address);
    Ok(summary)
}

pub async fn resolve(run: &Run<'_>, name: &str, finding: &Finding) -> Result<Summary> {
    let (state, address) = locate(run, name).await?;
    let mut warnings = Vec::new();
    let editor = idle_editor(run, &state, &address, &mut warnings).await?;
    let mut txn = Txn::default();
    Journal::guard(&mut txn, &state, &address);
    let effect = match state.in_flight(&address) {
        Some(open) => {
            let (ending, effect) =
                if editor.runs_once() && open.status() != Some(StepStatus::Deleting) {
                    task_resolution::ending(run, &address, finding)?
                } else {
                    ending(run, editor, &state, open, finding).await?
                };
            if let Some(why) = ending.write(run.store(), editor, &mut txn, &state, open).await? {
                return Err(Error::Invalid(why));
            }
            effect
        }
        None if editor.runs_once() => {
            task_resolution::skip(run, editor, &state, &address, finding, &mut txn).await?
        }
        None => return Err(Error::Invalid(format!("{address} has no interrupted step"))),
    };
    let summary =
        Summary { message: format!("{address} {effect}"), warnings, ..Summary::default() };
    conclude(run, txn.into(), address, summary).await
}

/// Returns the outcome that the finding gives the entry's interrupted step, and a description of
/// the effect.
async fn ending(
    run: &Run<'_>,
    editor: &dyn Editor,
    state: &State,
    entry: &Entry,
    finding: &Finding,
) -> Result<(StepOutcome, String)> {
    let address = &entry.address;
    let next = "the next apply or reconcile";
    Ok(match (finding, entry.status()) {
        (Finding::Absent, Some(StepStatus::Deleting)) => {
            (StepOutcome::Absent, "is deleted".to_owned())
        }
        (Finding::Absent, _) if state.records.contains_key(address) => {
            (StepOutcome::Absent, format!("does not exist; {next} creates it"))
        }
        (Finding::Absent, _) => (StepOutcome::Absent, "does not exist".to_owned()),
        (Finding::Exists(given), Some(StepStatus::Creating)) if editor.planner().is_some() => {
            let id = given.get("id").map(fields::show).ok_or_else(|| {
                Error::Invalid(format!(
                    "{address} cannot be found again without its id; add `--output id=VALUE`"
                ))
            })?;
            let found = run.context(&run.keyed_vault().await?).find_created(entry, id, state).await;
            let found = found.map_err(|why| Error::Invalid(format!("{address}: {why}")))?;
            (StepOutcome::Done(found), "is adopted".to_owned())
        }
        (Finding::Exists(given), Some(StepStatus::Creating)) => {
            let vault = run.keyed_vault().await?;
            let mut outputs =
                vault.mask(secret_ref::all_in(&entry.inputs)).sealed(given, &Fields::new());
            let predicted = editor.predict(&entry.inputs, &outputs);
            if let ReadCapability::None { needs: Some(name), .. } = editor.read_capability(entry)
                && !predicted.contains_key(name)
            {
                return Err(Error::Invalid(format!(
                    "{address} cannot be found again without its {name}; add `--output {name}=VALUE`"
                )));
            }
            outputs.extend(predicted);
            let adopted = Entry { outputs: outputs.clone(), ..entry.clone() };
            let record = state.records.get(address).map(|record| &record.value);
            if editor.read_capability(&adopted) != editor.read_capability(entry)
                && run.context(&vault).read(record, &adopted, state).await == Observation::Absent
            {
                return Err(Error::Invalid(format!(
                    "a read finds nothing with these outputs: {}",
                    json!(outputs)
                )));
            }
            let effect = if entry.found.is_empty() {
                "is adopted"
            } else {
                "already existed, so trueup does not own it: a delete leaves it in place, unless its record has `adopt = true`"
            };
            (StepOutcome::Done(Applied { outputs, ..Applied::default() }), effect.to_owned())
        }
        (Finding::Exists(given), _) if !given.is_empty() => {
            return Err(Error::Invalid(format!(
                "{address} already has its outputs; --output is only for an interrupted create"
            )));
        }
        (Finding::Exists(_), status) => {
            let step = status.map_or("step", |status| status.action().name());
            let ending = if status == Some(StepStatus::Reading) {
                StepOutcome::Undone
            } else {
                StepOutcome::Doubtful
            };
            (ending, format!("is kept; {next} retries the {step}"))
        }
    })
}

/// Parses `NAME=VALUE`. The value is JSON if it parses as JSON without changing, and text
/// otherwise.
pub fn output(text: &str) -> Result<(String, Value), String> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as id=17")?;
    let is_exact = |json: &Value| {
        !fields::is_too_deep(json) && (!json.is_number() || fields::show(json) == value)
    };
    let json = serde_json::from_str(value).ok().filter(is_exact);
    Ok((name.to_owned(), json.unwrap_or_else(|| value.into())))
}
