//! Looks into a restart or a reload that ended with an error. It has succeeded if only the next
//! version is held up. Otherwise a restart is withdrawn, so that it does not happen later.

use serde_json::json;

use crate::{
    kinds::{
        placement::{self, CombinedReport},
        service::{self, Instance, Restarts},
    },
    model::{Entry, Phase, Place, ProcessState, Record, fields},
    ops::{
        run::{Run, summary::Summary},
        stack::error::Result,
    },
    runtime::spec::{RELOADS, RESTARTS},
    store::{Commit, State, Stored, Txn, keys},
};

/// Whether every instance is healthy, and has had the record's restarts and reloads.
fn has_taken_effect(state: &State, record: &Record) -> bool {
    let (restarts, reloads) = (Restarts::of(record), record.extra[RELOADS].as_u64());
    let is_done = |entry: &Stored<Entry>| {
        let (Instance { version, .. }, index) =
            fields::parse(&entry.inputs).ok().zip(entry.address.index())?;
        let report = state.processes.get(&entry.id())?;
        let token =
            report.reload.as_ref().filter(|it| it.error.is_none()).map(|it| it.token.clone());
        Some(
            entry.step.is_none()
                && report.state == ProcessState::Healthy
                && restarts.is_met_by(index, &version.restarts)
                && version.reloading.reloads == reloads
                && (reloads.is_none() || token == version.reloading.token()),
        )
    };
    let instances: Vec<_> = state.parts(&record.address).filter(|it| !it.group).collect();
    instances.len() == placement::due(state, record) as usize
        && instances.into_iter().all(|it| is_done(it) == Some(true))
}

/// Reviews the change from `before` to `after`. If a restart is withdrawn, instances already
/// replaced are kept, and the others no longer need a restart.
pub async fn review(
    run: &Run<'_>,
    before: &Record,
    after: &Record,
    summary: &mut Summary,
) -> Result<()> {
    let address = &after.address;
    if address.kind() != service::KIND || (summary.is_clean() && !run.cancel.is_cancelled()) {
        return Ok(());
    }
    let mut ranges = keys::of_kinds(run.stack.kinds.with_places());
    ranges.extend(keys::under(&[keys::CONVERGENCE, keys::PRESENCES, keys::PROCESSES]));
    loop {
        let state = State::load(run.store(), &ranges).await?;
        let Some(record) = state.records.get(address).filter(|it| it.extra == after.extra) else {
            return Ok(());
        };
        if let [failure] = &summary.failures[..]
            && failure.address == *address
            && has_taken_effect(&state, record)
        {
            let why = summary.failures.remove(0).error;
            summary.warnings.push(format!("{address} is still on its last good version: {why}"));
            return Ok(());
        }
        if before.extra[RESTARTS] == after.extra[RESTARTS] {
            return Ok(());
        }
        let combined = CombinedReport::of(&state, address);
        let is_stuck = match combined.report.map(|report| report.phase) {
            Some(Phase::Blocked) => true,
            // A cluster that already has the restart would roll out again to undo it.
            _ if record.places().iter().any(Place::is_cluster) => false,
            Some(Phase::Failed) => true,
            _ => !combined.missed.is_empty(),
        };
        if !is_stuck || state.entry(address).is_some_and(|it| record.is_applied_in(it)) {
            return Ok(());
        }
        let earlier = Restarts::of(before);
        let mut restarts = earlier.clone();
        for entry in state.parts(address).filter(|it| it.step.is_none() && it.problems.is_empty()) {
            if let Some((index, running)) =
                entry.address.index().zip(fields::parse::<Instance>(&entry.inputs).ok())
            {
                restarts.accept(index, &running.version.restarts);
            }
        }
        let mut extra = before.extra.clone();
        if restarts != earlier {
            extra.insert(RESTARTS.to_owned(), json!(restarts));
        }
        let mut txn = Txn::default();
        txn.expect(keys::record(address), Some(record.revision));
        txn.put(keys::record(address), &Record { extra, ..record.value.clone() });
        if run.session.commit(txn).await? != Commit::Rejected {
            summary.warnings.push(format!(
                "the restart of {address} is withdrawn; run it again once the cause is fixed"
            ));
            return Ok(());
        }
    }
}
