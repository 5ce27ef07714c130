//! `plan` and `apply`: from the manifest to records, and from records to real things.

use std::collections::BTreeSet;

use super::{
    Error, Preview, Question, Result, Stack, Summary,
    follow::Follower,
    lookup,
    records::{self, Changes},
    run::Run,
    secrets::Sealer,
};
use crate::{
    engine::{self, Plan},
    manifest::Manifest,
    model::{Address, Revision, text},
    os::{self, clock},
    providers::Checked,
    store::{Compare, State, keys},
};

struct Proposal<'a> {
    changes: Changes,
    /// The stack's name, where that is to change.
    name: Option<String>,
    sealer: Sealer<'a>,
    /// As much as the changes are written against.
    before: State,
    /// With the changes in it.
    state: State,
    scope: BTreeSet<Address>,
    plan: Plan,
    preview: Preview,
}

async fn propose<'a>(stack: &'a Stack, names: &[String]) -> Result<Proposal<'a>> {
    let (folder, kinds) = (stack.folder.clone(), stack.kinds.clone());
    let manifest = os::blocking(move || Manifest::load(&folder, &kinds)).await?;
    let mut state = stack.load().await?;
    let known = state.roots().into_iter().chain(manifest.specs.keys().cloned()).collect();
    let needs = |address: &Address| {
        manifest.specs.get(address).map(Checked::dependencies).unwrap_or_default()
    };
    let scope = engine::graph::closure(lookup::pick_all(names, known)?, needs);
    let sealer = Sealer::open(stack, manifest.secrets()).await?;
    let author = (stack.actor.as_str(), clock::now());
    let fingerprint = |address: &Address, name: &str| sealer.fingerprint(address, name);
    let changes = manifest.propose(&stack.kinds, &state, &scope, author, fingerprint)?;
    for (address, _) in changes.iter().filter(|(_, after)| after.is_none()) {
        super::remove::refuse_if_protected(&state.records[address])?;
    }
    let name = manifest.name.or_else(|| state.name.clone()).unwrap_or_else(|| stack.folder.name());
    let name = Some(name).filter(|name| state.name.as_ref() != Some(name));

    let before = records::overlay(&mut state, &changes, Revision::default());
    let plan = engine::plan(&state, &*stack.kinds, &scope, true)?;
    sealer.check_deletes(&state, &plan)?;
    let preview = Preview::new(&plan, Preview::record_edits(&before, &changes)).with_overrides(
        &stack.kinds,
        &before,
        &state,
        &scope,
    );
    Ok(Proposal { changes, name, sealer, before, state, scope, plan, preview })
}

/// What `apply` would do. It writes nothing, and reads no real thing.
pub async fn plan(stack: &Stack, names: &[String]) -> Result<Preview> {
    Ok(propose(stack, names).await?.preview)
}

/// A proposal that the operator has agreed to, and that still holds now that they have.
async fn agreed<'a>(run: &Run<'a>, names: &[String], may_remove: bool) -> Result<Proposal<'a>> {
    let proposal = propose(run.stack, names).await?;
    let Proposal { changes, preview, .. } = &proposal;
    let removed: Vec<_> =
        changes.iter().filter(|(_, after)| after.is_none()).map(|(address, _)| address).collect();
    if !removed.is_empty() && !may_remove {
        return Err(Error::Invalid(format!(
            "the manifest no longer has {}; to delete without being asked, add --prune",
            text::listed(removed)
        )));
    }
    if preview.steps.is_empty() || !run.asks() {
        return Ok(proposal);
    }
    let prompt = format!("Apply {}?", text::counted(preview.steps.len(), "step"));
    run.confirm(Question { prompt, preview: preview.clone() }).await?;
    Some(propose(run.stack, names).await?)
        .filter(|now| now.preview.hash == preview.hash)
        .ok_or_else(stale)
}

fn stale() -> Error {
    Error::Conflict("the stack has changed since the plan was made; apply again".to_owned())
}

pub async fn apply(run: &Run<'_>, names: &[String], may_remove: bool) -> Result<Summary> {
    run.describe_scope(names);
    let Proposal { changes, name, sealer, before, mut state, scope, plan, .. } =
        agreed(run, names, may_remove).await?;
    let mut batch = records::write(&before, &changes, &run.author());
    sealer.note(&mut batch.txn, changes.values().flatten().flat_map(|after| after.secrets.keys()));
    for (address, after) in &changes {
        if after.is_none() && !run.stack.kinds.is_delegated(address) {
            batch.txn.require(Compare::NoneNewer(keys::copies(address), state.revision));
        }
    }
    if let Some(name) = &name {
        batch.txn.put(keys::NAME.to_owned(), name);
    }
    if !batch.txn.is_empty() {
        let revision = run.commit(batch).await?.ok_or_else(stale)?;
        records::overlay(&mut state, &changes, revision);
    }
    run.announce();

    let mut summary = Summary::default();
    let follower = Follower::start(run, &scope).await.map_err(Error::after_commit)?;
    run.execute(&plan, &state, &follower, &mut summary).await.map_err(Error::after_commit)?;
    if !summary.is_clean() || run.cancel.is_cancelled() {
        // What the agent can do without the steps that did not succeed is still its to do.
        if super::wants_agent(&run.stack.kinds, &state) {
            summary.warnings.extend(run.stack.summon_agent().await.err());
        }
        return Ok(summary);
    }
    // What needed no step may still be down, as after a reboot, and apply ends with all of it up.
    let planned: BTreeSet<_> = plan.steps.iter().map(|step| &step.address).collect();
    let rest = scope
        .iter()
        .filter(|&address| run.stack.kinds.is_delegated(address) && !planned.contains(address));
    let verified = follower.verify(&rest.collect::<Vec<_>>()).await.map_err(Error::after_commit)?;
    summary.failures.extend(verified.failures);
    if summary.created + summary.updated + summary.deleted == 0 && !changes.is_empty() {
        summary.message = format!("{} changed", text::counted(changes.len(), "record"));
    }
    Ok(summary)
}
