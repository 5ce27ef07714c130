//! The `scale`, `set`, `start`, `stop`, `restart`, `reload` and `rollback` operations: write one
//! record, then converge it and its dependants.

use std::{collections::BTreeSet, time::Duration};

use super::{hosts, restart_outcome};
use crate::{
    kinds::{
        host, route,
        service::{self, autoscale},
        task, var,
    },
    model::{Address, Ask, Fields, Place, Record, Revision, TargetReport, Verb, fields, text},
    ops::{
        plan::scaling,
        query::history,
        run::{
            Run, confirm, execute,
            follow::{Follower, Until},
            summary::Summary,
        },
        stack::{
            error::{Error, Result},
            guard::Guard,
            lookup,
        },
        write::{
            batch,
            edit::{self, Count, Edit},
            environments, images, launch_check, providers, records, relations, secrets,
            staging::Staged,
        },
    },
    os::retry::{RetryPolicy, retry_on_conflict},
    runtime::{limits, spec::LAUNCH_FIELDS},
    store::{Range, State, Stored, Txn, keys},
};

/// How long to retry a write that keeps conflicting with others.
const RETRY_TIMEOUT: Duration = Duration::from_mins(1);

const MAX_REPLANS: usize = 100;

pub async fn change(run: &Run<'_>, name: &str, edit: &Edit, guard: &Guard) -> Result<Summary> {
    let address =
        lookup::find(run.stack, name, edit.kind()).await.map_err(|error| guard.explain(error))?;
    change_at(run, &address, edit, guard).await
}

pub async fn rollback(
    run: &Run<'_>,
    name: &str,
    to: Option<Revision>,
    guard: &Guard,
) -> Result<Summary> {
    let address =
        lookup::find_any(run.stack, name, None).await.map_err(|error| guard.explain(error))?;
    let (revision, spec, now) = history::earlier_spec(run.stack, &address, to).await?;
    // "The previous spec" is only right while the record is unchanged. A count that the autoscaler
    // has changed makes no difference, and the hash leaves it out.
    let guard = match now.filter(|_| to.is_none()) {
        Some(now) if autoscale::is_set(&now.spec) => {
            Guard { hash: guard.hash.clone().or(Some(now.hash.to_string())), ..guard.clone() }
        }
        now => Guard { revision: guard.revision.or(now.map(|it| it.revision)), ..guard.clone() },
    };
    change_at(run, &address, &Edit::Restore(revision, spec), &guard).await
}

async fn change_at(
    run: &Run<'_>,
    address: &Address,
    edit: &Edit,
    guard: &Guard,
) -> Result<Summary> {
    let has_canary = has_canary(run, address).await?;
    if has_canary && edit.is_for_instances() {
        return Err(Error::Invalid(format!(
            "{address} has a canary; promote it or roll it back before you {}",
            edit.verb().name()
        )));
    }
    let (before, after) = commit(run, address, edit, guard).await?;
    let earlier = before.as_ref().map(|before| before.spec.clone()).unwrap_or_default();
    let changed = match fields::diff(&earlier, &after.spec) {
        _ if before.is_none() => "restored".to_owned(),
        none if none.is_empty() => "unchanged".to_owned(),
        changed => text::listed(changed.into_iter().map(|difference| difference.field)),
    };
    let message = match (edit, edit.verb()) {
        (Edit::Scale(Count::Auto), _) => format!("{address} is autoscaled"),
        (_, Verb::Scale) => {
            format!("{address} {} → {}", service::count(&earlier), service::count(&after.spec))
        }
        (Edit::Restart(Some(index)), _) => address.with_part(index).to_string(),
        (Edit::Restore(revision, _), _) => {
            format!("{address} to revision {revision}: {changed}")
        }
        (_, Verb::Set) if address.kind() == var::KIND && changed == var::VALUE => {
            format!("{address} = {}", text::shorten(var::value(&after.spec), 60))
        }
        (_, Verb::Set) => format!("{address} {changed}"),
        _ => address.to_string(),
    };
    run.describe(message.clone());
    run.announce();
    let mut summary = Summary {
        message,
        before: before.as_ref().map(Into::into),
        after: Some((&after).into()),
        ..Summary::default()
    };
    if edit.verb() == Verb::Scale && service::is_stopped(&after.spec) {
        summary.warnings.push(format!(
            "{address} is stopped; the count takes effect on `trueup start {}`",
            address.name()
        ));
    }
    if after.autoscaling.paused.is_some()
        && before.as_ref().is_some_and(|it| it.autoscaling.paused.is_none())
    {
        summary.warnings.push(format!(
            "the autoscaler of {address} is paused until `trueup scale {} auto`",
            address.name()
        ));
    }
    // A change that leaves the canary's version as it is does not wait for its promotion.
    let edits = fields::diff(&earlier, &after.spec);
    let is_beside_canary = has_canary
        && edit.verb() == Verb::Set
        && after.spec["rollout"]["promote"] == "manual"
        && service::has_canary(&after.spec)
        && !edits.iter().any(|it| fields::is_among(&it.field, LAUNCH_FIELDS));
    converge(run, before.as_ref(), &after, (edit, is_beside_canary), &mut summary)
        .await
        .map_err(Error::after_commit)?;
    if let Some(before) = before.as_ref().filter(|_| edit.is_for_instances()) {
        restart_outcome::review(run, before, &after, &mut summary)
            .await
            .map_err(Error::after_commit)?;
    }
    // Someone else's rollback is a usual end of a canary, and no success of the change that began it.
    let is_deploy = address.kind() == var::KIND || service::has_canary(&after.spec);
    if let Some(before) = before.filter(|_| is_deploy) {
        let own = [(&before.spec, &after.value)];
        execute::fail_if_superseded(run, own, &mut summary).await.map_err(Error::after_commit)?;
    }
    Ok(summary)
}

async fn has_canary(run: &Run<'_>, address: &Address) -> Result<bool> {
    if address.kind() != service::KIND {
        return Ok(false);
    }
    let state = State::load(run.store(), &[Range::Key(keys::rollout(address))]).await?;
    Ok(state.has_canary(address))
}

/// Commits the edit and returns the record before and after. Each attempt rereads the record,
/// checks the guard and reapplies the edit, so a relative change counts exactly once.
async fn commit(
    run: &Run<'_>,
    address: &Address,
    edit: &Edit,
    guard: &Guard,
) -> Result<(Option<Stored<Record>>, Stored<Record>)> {
    let kind = run.stack.kind_of(address)?;
    let within = run.limits.timeout.unwrap_or(RETRY_TIMEOUT);
    let mut attempts = retry_on_conflict(RetryPolicy {
        tries: u32::MAX,
        within,
        adapts: true,
        ..RetryPolicy::STORE
    });
    let mut confirmed = false;
    while attempts.next().await {
        let state = State::load(run.store(), &keys::about(address)).await?;
        let (stored, blank) = (
            state.records.get(address),
            Record::new(address.clone(), Fields::new(), BTreeSet::new()),
        );
        match stored {
            Some(stored) => guard.check(stored)?,
            None if matches!(edit, Edit::Restore(..)) && *guard == Guard::default() => {}
            None => return Err(Error::Conflict(format!("{address} has been deleted"))),
        }
        let before = stored.map_or(&blank, |stored| &stored.value);
        let mut checked = edit.make(kind, before)?;
        // A spec from the history has been prepared before.
        if !matches!(edit, Edit::Restore(..)) {
            providers::prepare_edit(run.stack, before, &mut checked.spec).await?;
        }
        let mut after =
            edit::revised(run.stack, stored.map(|it| &it.value), address, &checked, None);
        edit.steer_autoscaler(&mut after);
        let is_same = |stored: &&Stored<Record>| {
            stored.spec == after.spec
                && stored.autoscaling.paused.is_some() == after.autoscaling.paused.is_some()
                && !edit.is_for_instances()
        };
        if let Some(same) = stored.filter(is_same) {
            confirm::confirm_pending_runs(run, edit, address).await?;
            return Ok((Some(same.clone()), same.clone()));
        }
        match edit {
            Edit::Restart(index) => service::restart(&mut after, *index),
            Edit::Reload => service::reload(&mut after),
            _ => {}
        }
        let mut txn = Txn::default();
        // Scaling, stopping and reloading do not need secrets, and must work without them.
        if !edit.is_count() && *edit != Edit::Reload {
            // An edited `env_file` takes effect on an apply or a restart of all instances, not when
            // some other field changes.
            let keeps_env_file = stored.is_some_and(|stored| {
                service::env_file(stored).is_some_and(|it| it.digest.is_some())
                    && ["env_file", "dir"]
                        .iter()
                        .all(|&it| stored.spec.get(it) == after.spec.get(it))
            });
            let reads_files = match edit {
                Edit::Restart(index) => index.is_none(),
                _ => !keeps_env_file,
            };
            secrets::record_secrets(run.stack, &checked, &mut after, reads_files, &mut txn).await?;
        }
        relations::check(run.stack, kind, before, checked, &mut txn).await?;
        txn.expect(keys::record(address), stored.map(|stored| stored.revision));
        let (mut staged, around) = stage(run, edit, &state, after).await?;
        if let Some(around) = &around {
            let resolving = images::resolve_changed(
                run.stack,
                around,
                &mut staged.changes,
                (edit.verb(), &run.progress),
            );
            run.fetching(Box::pin(resolving)).await?;
        }
        batch::refuse_if_oversized(run.store(), &staged.changes)?;
        relations::check_substituted(run.stack, &staged, &mut txn).await?;
        let limited = staged.changes.values().flatten().filter(|it| {
            let before = around.as_ref().unwrap_or(&state).records.get(&it.address);
            before.is_none_or(|before| {
                limits::FIELDS.iter().any(|&at| before.spec[at] != it.spec[at])
            })
        });
        launch_check::check_limits(run.stack, limited).await?;
        environments::check(run.stack, around.as_ref().unwrap_or(&state), &staged.changes).await?;
        if !confirmed {
            confirmed = confirm::confirm(run, edit, address, &state, &staged.changes).await?;
        }
        let mut batch = staged.write(around.as_ref().unwrap_or(&state), &run.author());
        batch.txn.append(txn);
        if batch.written().any(|written| written.is_deploy) {
            batch.txn.put(keys::LAST_APPLY.to_owned(), &run.author());
        }
        if run.cancel.is_cancelled() {
            return Err(Error::Declined);
        }
        if let Some(committed) = run.commit(batch).await?
            && let Some(Some(value)) = staged.changes.get(address).cloned()
        {
            return Ok((stored.cloned(), Stored { revision: committed.revision(address), value }));
        }
    }
    Err(Error::Conflict(format!("{address} keeps being changed by others")))
}

/// Stages the edited record. Also returns the state to write it against, if that needs more than
/// `own`.
async fn stage(
    run: &Run<'_>,
    edit: &Edit,
    own: &State,
    after: Record,
) -> Result<(Staged, Option<State>)> {
    let (address, needs) = (after.address.clone(), after.dependencies.clone());
    let changes = [(address.clone(), Some(after))].into();
    if edit.is_count() {
        return Ok((Staged::alone(changes), None));
    }
    let reach = records::with_referrers(run.store(), [address].into()).await?;
    let around = run.stack.load_around(&(&reach | &needs)).await?;
    let mut staged = Staged::new(&run.stack.kinds, (&around, own.revision), changes, &run.author());
    staged.fill_in_restored(run.store(), &around).await?;
    Ok((staged, Some(around)))
}

async fn converge(
    run: &Run<'_>,
    before: Option<&Stored<Record>>,
    record: &Stored<Record>,
    (edit, is_beside_canary): (&Edit, bool),
    summary: &mut Summary,
) -> Result<()> {
    let address = &record.address;
    if address.kind() == task::KIND && edit.is_count() {
        // No run is claimed against an older revision of the record.
        return Ok(());
    }
    let written = before.is_none_or(|before| before.revision != record.revision);
    let mut scope = BTreeSet::from([address.clone()]);
    let referrers = records::referrers(run.store(), &scope).await?;
    if address.kind() == host::KIND && before.is_some_and(|before| before.hash == record.hash) {
        return hosts::converge(run, record, &referrers, summary).await;
    }
    let routes: BTreeSet<_> =
        referrers.iter().filter(|other| other.kind() == route::KIND).cloned().collect();
    // No record uses a count as an input, so only other changes have dependants to update.
    if !edit.is_count() && !is_beside_canary {
        scope.extend(records::with_referrers(run.store(), referrers).await?);
    }
    let outdated = if edit.is_count() { 0 } else { scaling::outdated(run.stack, record).await? };
    let measure = before.and_then(|before| scaling::measure(before, record, outdated));
    let counted = measure.map(|(action, total)| {
        run.progress.stage(total as usize);
        (address.clone(), action)
    });
    let follower = Follower::counting(run, &(&scope | &routes), counted).await?;
    if run.stack.kinds.is_delegated(address) {
        let until = match before.map(|before| service::desired(&before.spec)) {
            _ if is_beside_canary => Until::Counted,
            _ if !edit.is_count() => Until::Settled,
            Some(0) if service::desired(&record.spec) > 0 => Until::Started,
            _ => Until::Counted,
        };
        // If nothing was written, request a new report: the agent's last one may predate a crash or
        // reboot.
        let ask = match edit.verb() {
            Verb::Scale => Ask::Repair,
            Verb::Start | Verb::Stop => Ask::Retry,
            _ => Ask::Resume,
        };
        // A restart also retries a rollout that has failed.
        let retries = edit.verb() == Verb::Restart
            && address.kind() == service::KIND
            && !record.places().iter().any(Place::is_cluster);
        let revision = if written && !retries {
            record.revision
        } else {
            follower.ask([address], ask).await?
        };
        summary.add_wait(address, follower.wait(address, revision, until).await);
        summary.warnings.extend(follower.superseded_warning(record).filter(|_| !edit.is_count()));
        for route in &routes {
            // Only errors on the route's targets can be caused by this change, so ignore its other
            // problems.
            let _ = follower.wait(route, Revision::default(), Until::Settled).await;
            for TargetReport { address, error, .. } in follower.targets(route) {
                if let Some(error) = error {
                    summary.fail(&address, error);
                }
            }
        }
        scope.remove(address);
    }
    if scope.is_empty() || !summary.is_clean() {
        return Ok(());
    }
    // A step is skipped when a later change supersedes it. Plan again to follow that change.
    for _ in 0..MAX_REPLANS {
        summary.skipped = 0;
        summary.passed_over.clear();
        let state = run.stack.load_around(&scope).await?;
        let plan =
            run.with_answers(run.plan(&state, &scope, edit.policy())?, &state, &scope).await?;
        run.execute(&plan, &state, &follower, summary).await?;
        if address.kind() == var::KIND {
            execute::verify_rest(run, &follower, (&scope, &plan), summary).await?;
        }
        if summary.skipped == 0
            || !summary.failures.is_empty()
            || run.session.has_hit_full_disk()
            || run.cancel.is_cancelled()
        {
            break;
        }
    }
    Ok(())
}
