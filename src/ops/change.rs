//! `scale`, `set`, `start` and `stop`: one write to one record, and then its consequences.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Edit, Error, Guard, Preview, Question, Result, Summary, edit,
    follow::{Follower, Until},
    lookup, records,
    run::Run,
};
use crate::{
    engine::{Plan, PlanError, Step},
    model::{Action, Address, Ask, Record, Revision, TargetReport, fields, text},
    os::clock,
    providers::{route, service},
    store::{Commit, State, Stored, keys},
};

/// For which a write that keeps meeting others is tried again.
const CONTEND_FOR: Duration = Duration::from_secs(60);

const OVERTAKEN_AT_MOST: usize = 100;

pub async fn change(run: &Run<'_>, name: &str, edit: &Edit, guard: &Guard) -> Result<Summary> {
    let address =
        lookup::find(run.stack, name, edit.kind()).await.map_err(|error| guard.explain(error))?;
    let (before, after) =
        commit(run, &address, edit, guard).await.map_err(|error| guard.explain(error))?;
    let message = match edit {
        Edit::Scale(_) => {
            format!("{address} {} → {}", service::count(&before.spec), service::count(&after.spec))
        }
        Edit::Start | Edit::Stop => address.to_string(),
        Edit::Set(_) => match fields::diff(&before.spec, &after.spec) {
            changed if changed.is_empty() => format!("{address} unchanged"),
            changed => format!(
                "{address} {}",
                text::listed(changed.into_iter().map(|difference| difference.field))
            ),
        },
    };
    run.describe(message.clone());
    run.announce();
    let mut summary = Summary {
        message,
        before: Some((&before).into()),
        after: Some((&after).into()),
        ..Summary::default()
    };
    if matches!(edit, Edit::Scale(_)) && service::is_stopped(&after.spec) {
        summary.warnings.push(format!(
            "{address} is stopped; the count takes effect on `trueup start {}`",
            address.name()
        ));
    }
    converge(run, &after, before.revision != after.revision, edit, &mut summary)
        .await
        .map_err(Error::after_commit)?;
    Ok(summary)
}

/// Returns the record before and after. Each try reads the record anew, checks the guard against
/// it and makes the edit on it, so a relative change counts exactly once.
async fn commit(
    run: &Run<'_>,
    address: &Address,
    edit: &Edit,
    guard: &Guard,
) -> Result<(Stored<Record>, Stored<Record>)> {
    let unknown =
        || Error::Invalid(format!("this trueup does not know the kind of {address}; upgrade it"));
    let kind = run.stack.kinds.get(address.kind()).ok_or_else(unknown)?;
    let deadline = Instant::now() + run.limits.timeout.unwrap_or(CONTEND_FOR);
    let mut confirmed = false;
    for attempt in 0.. {
        let state = State::load(run.store(), &keys::about(address)).await?;
        let before = (state.records.get(address).cloned())
            .ok_or_else(|| Error::Conflict(format!("{address} has just been deleted")))?;
        guard.check(&before)?;
        let checked = edit.make(kind, &before)?;
        if checked.spec == before.spec {
            return Ok((before.clone(), before));
        }
        let after = Record {
            hash: Record::hash_of(&checked.spec),
            spec: checked.spec.clone(),
            dependencies: checked.dependencies(),
            changed_by: run.stack.actor.clone(),
            changed_at: clock::now(),
            ..before.value.clone()
        };
        if let Some(editor) = kind.editor() {
            let is_moved = editor.identity(&before.spec) != editor.identity(&after.spec);
            if is_moved && after.is_protected() {
                return Err(PlanError::Protected(address.clone()).into());
            }
            if !confirmed && kind.inputs(&before.spec) != kind.inputs(&after.spec) {
                confirmed = confirm_overwrite(run, &state, &before, &after).await?;
            }
        }
        let mut txn =
            records::write(&state, &BTreeMap::from([(address.clone(), Some(after.clone()))]));
        edit::check_relations(run.stack, kind, &before, checked, &mut txn).await?;
        if run.cancel.is_cancelled() {
            return Err(Error::Declined);
        }
        if let Commit::Done(revision) = run.session.commit(txn).await? {
            return Ok((before, Stored { revision, value: after }));
        }
        if Instant::now() >= deadline {
            break;
        }
        records::make_way(attempt).await;
    }
    Err(Error::Conflict(format!("others keep changing {address}")))
}

/// Asks where the last refresh found a change by hand, and tells whether it did.
async fn confirm_overwrite(
    run: &Run<'_>,
    state: &State,
    before: &Record,
    after: &Record,
) -> Result<bool> {
    let address = &before.address;
    let seen = state
        .entry(address)
        .filter(|entry| !entry.external)
        .and_then(|entry| state.observation(entry));
    if seen.is_none_or(|seen| seen.drift().is_empty()) {
        return Ok(false);
    }
    let step = Step::of_record(address, Action::Update, fields::diff(&before.spec, &after.spec));
    let prompt = format!("Overwrite the changes made by hand to {address}?");
    run.confirm(Question { prompt, preview: Preview::new(&Plan::default(), vec![step]) })
        .await
        .map(|()| true)
}

async fn converge(
    run: &Run<'_>,
    record: &Stored<Record>,
    written: bool,
    edit: &Edit,
    summary: &mut Summary,
) -> Result<()> {
    let address = &record.address;
    let mut scope = BTreeSet::from([address.clone()]);
    let mut newest = records::referrers(run.store(), &scope).await?;
    let routes: Vec<_> =
        newest.iter().filter(|other| other.kind() == route::KIND).cloned().collect();
    // A count is nobody's input, so only `set` has dependents to bring up to date.
    while !newest.is_empty() && edit.kind().is_none() {
        scope.extend(newest.iter().cloned());
        newest = &records::referrers(run.store(), &newest).await? - &scope;
    }
    let follower = Follower::start(run, &scope.iter().chain(&routes).cloned().collect()).await?;
    if run.stack.kinds.is_delegated(address) {
        let until = if edit.kind().is_some() { Until::Counted } else { Until::Settled };
        // Without a write, the agent's last report may be from before a crash or a reboot.
        let ask = if matches!(edit, Edit::Scale(_)) { Ask::Look } else { Ask::Retry };
        let revision = if written { record.revision } else { follower.ask([address], ask).await? };
        match follower.wait(address, revision, until).await {
            Ok(warning) => summary.warnings.extend(warning),
            Err(error) => summary.fail(address, error),
        }
        for route in routes.iter().filter(|_| address.kind() == service::KIND) {
            // What else ails a route is not this change's doing; its targets' errors may be.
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
    // A step is skipped when a later change overtakes it. That change is then followed instead.
    for _ in 0..OVERTAKEN_AT_MOST {
        summary.skipped = 0;
        let state = load(run, &scope).await?;
        let plan = run.plan(&state, &scope, false)?;
        run.execute(&plan, &state, &follower, summary).await;
        if summary.skipped == 0 || !summary.failures.is_empty() || run.cancel.is_cancelled() {
            break;
        }
    }
    Ok(())
}

/// Just enough of the store to plan `scope`, less its drift, which nobody asked to have repaired.
async fn load(run: &Run<'_>, scope: &BTreeSet<Address>) -> Result<State> {
    let mut ranges: Vec<_> = scope.iter().flat_map(keys::about).collect();
    let records = State::load(run.store(), &ranges).await?.records;
    let needs: BTreeSet<_> =
        records.values().flat_map(|record| &record.value.dependencies).collect();
    ranges.extend(needs.into_iter().flat_map(keys::about));
    let mut state = State::load(run.store(), &ranges).await?;
    state.sightings.retain(|_, sighting| sighting.observation.drift().is_empty());
    Ok(state)
}
