//! Withdraws a failed restart, so that it does not happen unexpectedly later.

use serde::Deserialize;
use serde_json::json;

use crate::{
    kinds::{
        placement::CombinedReport,
        service::{self, Instance, Restarts},
    },
    model::{Phase, Place, Record, fields},
    ops::{
        run::{Run, summary::Summary},
        stack::error::Result,
    },
    runtime::spec::RESTARTS,
    store::{Commit, State, Txn, keys},
};

/// Withdraws the restart written between `before` and `after`. Instances already replaced are kept,
/// and the others no longer need a restart.
pub async fn withdraw(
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
    ranges.extend(keys::under(&[keys::CONVERGENCE, keys::PRESENCES]));
    loop {
        let state = State::load(run.store(), &ranges).await?;
        let Some(record) = state.records.get(address).filter(|it| it.extra == after.extra) else {
            return Ok(());
        };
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
        let earlier = Restarts::deserialize(&before.extra[RESTARTS]).unwrap_or_default();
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
