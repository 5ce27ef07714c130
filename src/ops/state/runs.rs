//! `state resolve` of a task: the operator's word on whether its work is done.

use super::Finding;
use crate::{
    engine::{Applied, Editor, Ending, Journal, Providers, edges, once, resolve},
    model::{Address, Entry, Fields, Span, fields},
    ops::{Error, Result, run::Run},
    os::clock,
    providers::task::LastRun,
    store::{State, Txn, keys},
};

/// Returns the write, and what it means.
pub async fn resolve(
    run: &Run<'_>,
    editor: &dyn Editor,
    state: &State,
    address: &Address,
    finding: &Finding,
) -> Result<(Txn, &'static str)> {
    let done = "counts as done; services that wait for it roll out, and an apply does the rest";
    let private =
        fields::of(&LastRun { by: run.stack.actor.clone(), at: clock::now(), took_ms: None });
    let mut txn = Txn::default();
    Journal::guard(&mut txn, state, address);
    let (open, ending, effect) = match (finding, state.in_flight(address)) {
        (Finding::Exists(given), _) if !given.is_empty() => {
            return Err(Error::Invalid(format!("{address} has no outputs")));
        }
        (Finding::Exists(_), Some(open)) => {
            (open, Ending::Done(Applied { private, ..Applied::default() }), done)
        }
        (Finding::Absent, Some(open)) => {
            (open, Ending::Undone, "counts as not run; the next apply runs it if it is still due")
        }
        (Finding::Exists(_), None) => {
            skip(run, editor, state, address, private, &mut txn).await?;
            return Ok((txn, done));
        }
        (Finding::Absent, None) => {
            return Err(Error::Invalid(format!("{address} has no interrupted run")));
        }
    };
    match ending.write(run.store(), editor, &mut txn, state, open).await? {
        Some(why) => Err(Error::Invalid(why)),
        None => Ok((txn, effect)),
    }
}

/// For one that is due or has failed, and whose work has been done by hand.
async fn skip(
    run: &Run<'_>,
    editor: &dyn Editor,
    state: &State,
    address: &Address,
    private: Fields,
    txn: &mut Txn,
) -> Result<()> {
    let nothing = || Error::Invalid(format!("{address} has no run that is interrupted or due"));
    let record = state.records.get(address).ok_or_else(nothing)?;
    let inputs = resolve::inputs(run.stack.kinds.provider(address.kind()), record, state)
        .map_err(|lack| Error::Invalid(format!("{address}: {lack}")))?;
    let old = state.entry(address).map(|entry| &entry.value);
    once::decide(editor, record, &inputs, old).ok_or_else(nothing)?;
    txn.expect(keys::record(address), Some(record.revision));
    let entry = Entry {
        home: record.home.clone(),
        private,
        dependencies: edges::admissible(run.store(), txn, state, address, &record.dependencies)
            .await?,
        applied: Some(record.stamp()),
        timeout: record.timeout().map(Span),
        runs: once::with_success(editor, old, &inputs),
        ..Entry::new(address.clone(), old.map_or(1, |old| old.generation), inputs)
    };
    Journal::put(txn, state, &entry);
    Ok(())
}
