//! The `state resolve` operation for a task: the operator says whether it completed.

use super::Finding;
use crate::{
    engine::{Applied, Editor, Journal, Providers, StepOutcome, edges, once, resolve},
    kinds::task::LastRun,
    model::{Address, Entry, Fields, Span, fields},
    ops::{
        run::Run,
        stack::error::{Error, Result},
    },
    os::clock,
    store::{State, Txn, keys},
};

const DONE: &str = "counts as done; services that wait for it roll out, and an apply does the rest";

/// Returns the entry's private state if the operator says that the task completed.
fn done_by_hand(run: &Run<'_>, address: &Address, finding: &Finding) -> Result<Option<Fields>> {
    let Finding::Exists(outputs) = finding else { return Ok(None) };
    if !outputs.is_empty() {
        return Err(Error::Invalid(format!("{address} has no outputs")));
    }
    Ok(Some(fields::of(&LastRun { by: run.stack.actor.clone(), at: clock::now(), took_ms: None })))
}

/// Returns the outcome that the finding gives an interrupted run, and a description of the effect.
pub fn ending(
    run: &Run<'_>,
    address: &Address,
    finding: &Finding,
) -> Result<(StepOutcome, String)> {
    let not_run = "counts as not run; the next apply runs it if it is still needed";
    Ok(match done_by_hand(run, address, finding)? {
        Some(private) => {
            (StepOutcome::Done(Applied { private, ..Applied::default() }), DONE.to_owned())
        }
        None => (StepOutcome::Undone, not_run.to_owned()),
    })
}

/// Marks a pending or failed task as done, because the operator did its work manually. Returns a
/// description of the effect.
pub async fn skip(
    run: &Run<'_>,
    editor: &dyn Editor,
    state: &State,
    address: &Address,
    finding: &Finding,
    txn: &mut Txn,
) -> Result<String> {
    let private = done_by_hand(run, address, finding)?
        .ok_or_else(|| Error::Invalid(format!("{address} has no interrupted run")))?;
    let nothing = || Error::Invalid(format!("{address} has no interrupted or pending run"));
    let record = state.records.get(address).ok_or_else(nothing)?;
    let inputs = resolve::inputs(run.stack.kinds.provider(address.kind()), record, state)
        .map_err(|lack| Error::Invalid(format!("{address}: {lack}")))?;
    let old = state.entry(address).map(|entry| &entry.value);
    once::decide(editor, record, &inputs, old).ok_or_else(nothing)?;
    txn.expect(keys::record(address), Some(record.revision));
    let entry = Entry {
        home: record.home.clone(),
        private,
        dependencies: edges::acyclic_edges(run.store(), txn, state, address, &record.dependencies)
            .await?,
        applied: Some(record.stamp()),
        timeout: record.timeout().map(Span),
        runs: once::with_success(editor, old, &inputs),
        ..Entry::new(address.clone(), old.map_or(1, |old| old.generation), inputs)
    };
    Journal::put(txn, state, &entry);
    Ok(DONE.to_owned())
}
