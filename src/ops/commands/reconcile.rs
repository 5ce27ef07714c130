//! The `refresh` and `reconcile` operations and their `--check` forms, which all start by reading
//! the resources.

use std::collections::BTreeSet;

use futures_util::StreamExt;

use crate::{
    engine::{self, Findings, RunPolicy},
    kinds::route,
    model::{Action, Address, Ask, Observation, Phase, text},
    ops::{
        plan::preview::Preview,
        query::targets,
        run::{Run, confirm, follow::Follower, operator::Question, summary::Summary},
        stack::{error::Result, lookup},
    },
    store::State,
};

async fn begin(run: &Run<'_>, names: &[String]) -> Result<(State, BTreeSet<Address>)> {
    let state = run.stack.load().await?;
    let scope = lookup::pick_all(names, state.roots())?;
    run.describe(text::listed(names));
    Ok((state, scope))
}

async fn read(
    run: &Run<'_>,
    state: &State,
    scope: &BTreeSet<Address>,
    keep: bool,
) -> Result<Findings> {
    let mut findings =
        engine::refresh(run.context(&run.vault().await?), state, scope, keep).await?;
    // A resource that an earlier refresh found missing has no entry left to read, and is still
    // missing.
    let is_gone = |address: &&Address| {
        state.entry(address).is_none()
            && state
                .observations
                .get(address)
                .is_some_and(|seen| seen.observation == Observation::Absent)
    };
    findings.drifted.extend(scope.iter().filter(is_gone).cloned());
    Ok(findings)
}

pub async fn refresh(run: &Run<'_>, names: &[String], check: bool) -> Result<Summary> {
    let (mut state, scope) = begin(run, names).await?;
    let mut summary = Summary::default();
    let interrupted: BTreeSet<_> =
        scope.iter().filter(|at| state.has_interrupted_step(at)).cloned().collect();
    if check {
        summary.pending = interrupted;
    } else {
        run.announce();
        if !interrupted.is_empty() {
            let vault = run.vault().await?;
            for (address, result) in engine::settle(run.context(&vault), &state, &interrupted).await
            {
                summary.note(&address, Action::Resume, result);
            }
            state = run.stack.load().await?;
        }
    }
    summary.add_findings(read(run, &state, &scope, !check).await?);
    Ok(summary)
}

/// Reports what a reconcile would do. Writes nothing, to the store or anywhere else.
pub async fn check(run: &Run<'_>, names: &[String]) -> Result<Summary> {
    let (mut state, scope) = begin(run, names).await?;
    let (routes, others): (BTreeSet<_>, _) =
        scope.iter().cloned().partition(|address| address.kind() == route::KIND);
    let check_targets = targets::check(run.stack, &run.relay, &state, &routes, run.limits)
        .take_until(run.cancel.cancelled())
        .map(|report| run.progress.edit(|operation| operation.targets.push(report)))
        .collect::<()>();
    let (findings, ()) = tokio::join!(read(run, &state, &others, false), check_targets);
    let mut summary = Summary::default();
    summary.add_findings(findings?);
    let mut reports = run.progress.snapshot().targets;
    reports.sort_by(|a, b| a.address.cmp(&b.address));
    for report in &reports {
        summary.add_target(report);
    }
    fail_without_targets(&state, &scope, &mut summary);
    // Report only the drift that the reads above found, not that of earlier reads.
    state.observations.retain(|_, stored_observation| {
        stored_observation.known().is_none_or(|seen| seen.finding().is_none())
    });
    let steps =
        run.plan(&state, &with_missing_needs(&state, scope), RunPolicy::Repair)?.steps.into_iter();
    summary.pending =
        &steps.filter(engine::Step::is_shown).map(|step| step.address).collect::<BTreeSet<_>>()
            - &summary.drifted;
    Ok(summary)
}

fn fail_without_targets(state: &State, scope: &BTreeSet<Address>, summary: &mut Summary) {
    for route in state
        .records_of(route::KIND)
        .filter(|route| route::has_no_targets(route) && scope.contains(&route.address))
    {
        summary.fail(&route.address, "no targets".to_owned());
    }
}

/// Adds the dependencies that have no entry, without which the rest could not be planned.
fn with_missing_needs(state: &State, scope: BTreeSet<Address>) -> BTreeSet<Address> {
    engine::graph::closure(scope, |address| {
        let needs =
            state.records.get(address).into_iter().flat_map(|record| &record.value.dependencies);
        needs
            .filter(|need| engine::resolve::settled(state, need).is_none())
            .cloned()
            .collect::<Vec<_>>()
    })
}

/// Reconciles the named records. The agent reconciles its targets while this process reads and
/// repairs the rest.
pub async fn reconcile(run: &Run<'_>, names: &[String]) -> Result<Summary> {
    let (state, scope) = begin(run, names).await?;
    run.announce();
    let follower = Follower::start(run, &state.roots()).await?;
    let (delegated, own): (BTreeSet<_>, _) =
        scope.iter().cloned().partition(|address| run.stack.kinds.is_delegated(address));
    // A blocked record may be waiting for one of the repairs, so check it after them.
    let is_blocked =
        |address: &&Address| state.reports(address).any(|report| report.phase == Phase::Blocked);
    let (later, now): (Vec<_>, Vec<_>) = delegated.iter().partition(is_blocked);
    let (verified, repaired) = tokio::join!(
        follower.verify(&now, Ask::Repair),
        repair(run, &state, &own, &scope, &follower)
    );
    let mut summary = repaired?;
    for verified in [verified?, follower.verify(&later, Ask::Repair).await?] {
        verified
            .failures
            .into_iter()
            .for_each(|failure| summary.fail(&failure.address, failure.error));
        summary.targets.extend(verified.targets);
    }
    fail_without_targets(&state, &scope, &mut summary);
    Ok(summary)
}

async fn repair(
    run: &Run<'_>,
    state: &State,
    own: &BTreeSet<Address>,
    scope: &BTreeSet<Address>,
    follower: &Follower<'_>,
) -> Result<Summary> {
    let mut summary = Summary::default();
    summary.add_findings(read(run, state, own, true).await?);
    if run.cancel.is_cancelled() {
        return Ok(summary);
    }
    let state = run.stack.load().await?;
    let mut scope = with_missing_needs(&state, scope.clone());
    // The state of a resource that could not be read is unknown, so do not write to it.
    for unread in &summary.failures {
        scope.remove(&unread.address);
    }
    let plan =
        run.with_answers(run.plan(&state, &scope, RunPolicy::Repair)?, &state, &scope).await?;
    let is_changed_outside = |step: &engine::Step| {
        let drifted = state
            .entry(step.rename.as_ref().unwrap_or(&step.address))
            .and_then(|entry| state.observation(entry))
            .is_some_and(|seen| !seen.drift().is_empty());
        drifted && !matches!(step.action, Action::Delete | Action::Read)
    };
    let actions = [
        (confirm::OVERWRITE, confirm::addresses_where(&plan, is_changed_outside)),
        (confirm::RECREATE, confirm::addresses_where(&plan, engine::Step::recreates)),
    ];
    if !run.asks() {
        run.refuse_if_recreates(&plan)?;
    }
    if let Some(prompt) = confirm::questions(&actions) {
        run.confirm(Question { prompt, preview: Preview::new(&plan, Vec::new()) }).await?;
    }
    run.execute(&plan, &state, follower, &mut summary).await?;
    Ok(summary)
}
