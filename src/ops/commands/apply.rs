//! The `apply` operation: confirms a proposal, stores it in one commit and executes its plan.

use super::renames;
use crate::{
    kinds::{http, var},
    model::{Fields, Record, text},
    ops::{
        plan::proposal::{Intent, Proposal, propose},
        run::{
            Run,
            execute::{execute, fail_if_superseded},
            operator::Question,
            summary::Summary,
        },
        stack::{
            error::{Error, Result},
            guard::is_hash,
        },
        write::{batch::Batch, images::Images, records},
    },
    os::retry::{RetryPolicy, retry_on_conflict},
    runtime::container_spec::RESOLVED_IMAGE,
    store::{Compare, Txn, keys},
};

/// A provider may take long over a download or a plan, so that can be cancelled.
async fn proposed<'a>(run: &Run<'a>, intent: &Intent, images: &Images<'_>) -> Result<Proposal<'a>> {
    let proposing =
        Box::pin(propose(run.stack, intent, images, Some((run.limits, Some(&run.progress)))));
    run.cancel.run_until_cancelled(proposing).await.unwrap_or(Err(Error::Declined))
}

/// Builds a proposal, gets it confirmed if needed, and checks that it is still current afterwards.
async fn confirmed_proposal<'a>(
    run: &Run<'a>,
    (intent, images): (&Intent, &Images<'_>),
    reviewed: Option<&str>,
) -> Result<Proposal<'a>> {
    let proposal = proposed(run, intent, images).await?;
    let Proposal { staged, preview, .. } = &proposal;
    if let Some(given) = reviewed.filter(|it| !is_hash(it, &preview.hash)) {
        let since = preview.last_rollback.as_ref().or(preview.last_apply.as_ref());
        let since = since.map(|it| {
            format!(" (the last {} was by {} at {} UTC)", it.verb.name(), it.actor, it.at)
        });
        return Err(Error::Conflict(format!(
            "the plan is now {:.12}, not {given:.12}{}; review it again",
            preview.hash,
            since.unwrap_or_default()
        )));
    }
    let removed = staged.changes.iter().filter(|(_, after)| after.is_none()).map(|(at, _)| at);
    let removed: Vec<_> = removed.filter(|address| address.kind() != var::KIND).collect();
    let is_asked = run.asks() && reviewed.is_none();
    if !removed.is_empty() && !is_asked && !run.prunes() {
        return Err(Error::Invalid(format!(
            "the manifest no longer has {}; to delete without a prompt, add --prune",
            text::listed(removed)
        )));
    }
    if !is_asked {
        run.refuse_if_recreates(&proposal.plan)?;
    }
    renames::refuse_if_changed_too(run, &proposal).await?;
    if preview.steps.is_empty() || !is_asked {
        return Ok(proposal);
    }
    let prompt = format!("Apply {}?", text::counted(preview.steps.len(), "step"));
    run.confirm(Question { prompt, preview: preview.clone() }).await?;
    Some(propose_again(run, intent, images).await?)
        .filter(|now| now.preview.hash == preview.hash)
        .ok_or_else(stale)
}

/// Rebuilds the proposal. It was valid a moment ago, so a validation error now means a concurrent
/// change, and is reported as a conflict.
async fn propose_again<'a>(
    run: &Run<'a>,
    intent: &Intent,
    images: &Images<'_>,
) -> Result<Proposal<'a>> {
    proposed(run, intent, images).await.map_err(|error| match error {
        Error::Manifest(mistakes) => {
            Error::Conflict(format!("since the plan was made, {mistakes}"))
        }
        other => other,
    })
}

fn stale() -> Error {
    Error::Conflict("the stack has changed since the plan was made; apply again".to_owned())
}

pub async fn batch(run: &Run<'_>, proposal: &Proposal<'_>, is_reviewed: bool) -> Result<Batch> {
    let Proposal { staged, edited, name, recorder, before, preview, .. } = proposal;
    let author = run.author();
    let mut batch = staged.write(before, &author);
    if !staged.changes.is_empty() {
        let written: Vec<_> = staged.changes.values().flatten().collect();
        recorder.note(&mut batch.txn, &written).await?;
    }
    // A document with an ETag is overwritten only after an operator has seen its current content.
    for (address, stored_observation) in
        edited.iter().filter(|(at, _)| is_reviewed || at.kind() != http::KIND)
    {
        batch.parts.push(
            Txn::default()
                .put(keys::stored_observation(address), stored_observation)
                .clone()
                .into(),
        );
    }
    if let Some(name) = name {
        batch.txn.put(keys::NAME.to_owned(), name);
        if let Some(environment) = run.stack.folder.environment() {
            batch.txn.put(keys::ENVIRONMENT.to_owned(), &environment);
        }
    }
    match recorder.vault.provided().map(|it| &it.source) {
        same if same == proposal.state.secret_source.as_ref() => {}
        Some(source) => _ = batch.txn.put(keys::SECRET_SOURCE.to_owned(), source),
        None => _ = batch.txn.remove(keys::SECRET_SOURCE.to_owned()),
    }
    // If another stack left this prefix empty, this stack takes it over.
    let is_vacated =
        before.records.is_empty() && proposal.state.entries.is_empty() && run.stack.is_unnamed();
    if (proposal.state.mark.is_none() || is_vacated) && !staged.changes.is_empty() {
        batch.txn.require(Compare::NoneNewer(keys::MARK.to_owned(), before.revision));
        batch.txn.put(keys::MARK.to_owned(), &author.operation);
    }
    if !staged.changes.is_empty() || !preview.steps.is_empty() {
        batch.txn.put(keys::LAST_APPLY.to_owned(), &author);
    }
    Ok(batch)
}

/// Returns whether `new` can replace `old` without confirmation: the concurrent write changed only
/// counts, or made exactly the same changes.
fn is_equivalent(old: &Proposal<'_>, new: &Proposal<'_>) -> bool {
    let essence = |proposal: &Proposal<'_>| -> Vec<_> {
        let of = |address| {
            [&proposal.before, &proposal.state].map(|state| {
                state.records.get(address).map(|it| (it.hash.clone(), it.vars.clone()))
            })
        };
        proposal.staged.changes.keys().map(|address| (address.clone(), of(address))).collect()
    };
    new.staged.changes.is_empty() || essence(old) == essence(new)
}

/// Returns whether `new` does no more than `old`, apart from what the pulls and builds have given.
fn has_only_new_images(old: &Proposal<'_>, new: &Proposal<'_>) -> bool {
    let essence = |proposal: &Proposal<'_>, address| {
        proposal.state.records.get(address).map(|record| {
            let mut spec = record.spec.clone();
            spec.remove(RESOLVED_IMAGE);
            (Record::hash_of(&spec), record.vars.clone())
        })
    };
    new.staged
        .changes
        .keys()
        .all(|at| old.staged.changes.contains_key(at) && essence(old, at) == essence(new, at))
}

async fn commit<'a>(
    run: &Run<'a>,
    (intent, images): (&Intent, &Images<'_>),
    reviewed: Option<&str>,
) -> Result<Proposal<'a>> {
    let mut proposal = confirmed_proposal(run, (intent, images), reviewed).await?;
    if run.fetching(images.fetch_all(&run.progress)).await? {
        let with_images = propose_again(run, intent, images).await?;
        if !has_only_new_images(&proposal, &with_images) {
            return Err(stale());
        }
        proposal = with_images;
    }
    let is_reviewed = run.asks() || reviewed.is_some();
    let (mut attempts, mut is_retry) = (retry_on_conflict(RetryPolicy::STORE), false);
    while attempts.next().await {
        if std::mem::replace(&mut is_retry, true) {
            let next = propose_again(run, intent, images).await?;
            let is_same = next.preview.hash == proposal.preview.hash;
            if !is_same && (is_reviewed || !is_equivalent(&proposal, &next)) {
                break;
            }
            proposal = next;
        }
        if images.has_unknown() {
            break;
        }
        let batch = batch(run, &proposal, is_reviewed).await?;
        if batch.is_empty() {
            return Ok(proposal);
        }
        if let Some(committed) = run.commit(batch).await? {
            records::overlay(&mut proposal.state, &proposal.staged.changes, &committed);
            return Ok(proposal);
        }
    }
    Err(stale())
}

pub async fn apply(run: &Run<'_>, intent: &Intent, reviewed: Option<&str>) -> Result<Summary> {
    run.describe(intent.subject());
    let images = Images::new(run.stack);
    let committed = commit(run, (intent, &images), reviewed).await;
    images.close().await;
    let Proposal { staged, before, state, scope, plan, preview, .. } = committed?;
    run.stack.remember_as_own().await.map_err(Error::after_commit)?;
    run.announce();
    let mut summary = execute(run, &state, &scope, &plan).await.map_err(Error::after_commit)?;
    let (edited, nothing) = (before.records.values(), Fields::new());
    let edited =
        edited.filter_map(|it| Some((&it.value.spec, &state.records.get(&it.address)?.value)));
    // A variable counts as this operation's change even if it already had the value, as when a CI
    // job is rerun.
    let given = state.records_of(var::KIND).filter(|var| intent.gives(&var.address));
    let own = edited.chain(given.map(|var| (&nothing, &var.value))).collect::<Vec<_>>();
    fail_if_superseded(run, own, &mut summary).await.map_err(Error::after_commit)?;
    summary.report_record_changes(staged.changes.len());
    summary.warnings.extend(preview.warnings);
    Ok(summary)
}
