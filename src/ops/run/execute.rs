//! Executes a committed change's plan.

use std::collections::BTreeSet;

use super::{Run, follow::Follower, summary::Summary};
use crate::{
    engine::{self, Plan, RunPolicy},
    model::{Action, Address, Ask, Difference, Fields, Record, fields, text},
    ops::stack::error::Result,
    store::{Range, State, keys},
};

/// Runs the plan's steps. Finishes with everything in `scope` up, or with the reason that it is
/// not.
pub async fn execute(
    run: &Run<'_>,
    state: &State,
    scope: &BTreeSet<Address>,
    plan: &Plan,
) -> Result<Summary> {
    let mut summary = Summary::default();
    let follower = Follower::start(run, scope).await?;
    run.execute(plan, state, &follower, &mut summary).await?;
    recreate_deleted_aliases(run, plan, &follower, &mut summary).await?;
    let applied = plan.steps.iter().filter_map(|step| state.records.get(&step.address));
    summary.warnings.extend(applied.filter_map(|record| follower.superseded_warning(record)));
    verify_rest(run, &follower, (scope, plan), &mut summary).await?;
    Ok(summary)
}

/// Fails the operation if someone has since changed the same fields, even if their change
/// succeeded. `own` lists each record that the operation wrote, with its previous spec.
pub async fn fail_if_superseded<'a>(
    run: &Run<'_>,
    own: impl IntoIterator<Item = (&'a Fields, &'a Record)>,
    summary: &mut Summary,
) -> Result<()> {
    let own: Vec<_> = own.into_iter().filter(|(before, ours)| **before != ours.spec).collect();
    let ranges: Vec<_> =
        own.iter().map(|(_, ours)| Range::Key(keys::record(&ours.address))).collect();
    let state = State::load(run.store(), &ranges).await?;
    for (before, ours) in own {
        let Some(now) = state.records.get(&ours.address) else { continue };
        let mut edits = fields::diff(before, &ours.spec);
        edits.retain(|edit| !Record::is_routine(&edit.field));
        let is_ours =
            |later: &Difference| edits.iter().any(|it| fields::overlap(&it.field, &later.field));
        if let Some(later) = fields::diff(&ours.spec, &now.spec).into_iter().find(is_ours) {
            let (by, field) = (&now.changed_by, later.field);
            summary.fail(
                &ours.address,
                format!("{by} changed {field} during this operation; their value was kept"),
            );
            summary.is_overtaken = true;
        }
    }
    Ok(())
}

/// Checks the records that needed no step, which may still be down after a reboot or a failed
/// rollout.
pub async fn verify_rest(
    run: &Run<'_>,
    follower: &Follower<'_>,
    (scope, plan): (&BTreeSet<Address>, &Plan),
    summary: &mut Summary,
) -> Result<()> {
    if !summary.is_clean() || run.cancel.is_cancelled() {
        return Ok(());
    }
    let planned: BTreeSet<_> = plan.steps.iter().map(|step| &step.address).collect();
    let rest = scope
        .iter()
        .filter(|&address| run.stack.kinds.is_delegated(address) && !planned.contains(address));
    summary.failures.extend(follower.verify(&rest.collect::<Vec<_>>(), Ask::Look).await?.failures);
    Ok(())
}

/// Recreates any resource that was just created under one name and then deleted under another. That
/// can happen when only the server or script knows that both names mean the same resource.
async fn recreate_deleted_aliases(
    run: &Run<'_>,
    plan: &Plan,
    follower: &Follower<'_>,
    summary: &mut Summary,
) -> Result<()> {
    let taken = || {
        plan.steps.iter().filter(|step| !step.delegated && summary.touched.contains(&step.address))
    };
    let deleted = taken().filter(|step| step.removes());
    let kinds: BTreeSet<_> = deleted.map(|step| step.address.kind()).collect();
    let made =
        taken().filter(|step| step.action != Action::Delete && kinds.contains(step.address.kind()));
    let made: BTreeSet<_> = made.map(|step| step.address.clone()).collect();
    if made.is_empty() || run.cancel.is_cancelled() {
        return Ok(());
    }
    let (state, vault) = (run.stack.load().await?, run.vault().await?);
    let mut gone = engine::refresh(run.context(&vault), &state, &made, true).await?.drifted;
    let mut state = run.stack.load().await?;
    gone.retain(|address| state.entry(address).is_none());
    if gone.is_empty() {
        return Ok(());
    }
    summary.warnings.push(format!(
        "a delete also removed the resource of {}, which is being recreated",
        text::listed(&gone)
    ));
    let scope = engine::graph::with_dependents(gone, state.needs());
    state.forget_drift();
    run.execute(&run.plan(&state, &scope, RunPolicy::Repair)?, &state, follower, summary).await
}
