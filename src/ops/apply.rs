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
    engine::{self, Plan, Providers},
    manifest::Manifest,
    model::{Action, Address, Record, Revision, Sighting, text},
    os::{self, clock},
    providers::{Checked, file, service},
    store::{Compare, State, Stored, keys},
};

struct Proposal<'a> {
    changes: Changes,
    /// What was seen of the watched files that have changed.
    edited: Vec<(Address, Sighting)>,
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
    let mut scope = engine::graph::closure(lookup::pick_all(names, known)?, needs);
    if !names.is_empty() {
        scope.extend(former_names(&manifest, &state, &scope));
    }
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
    let edited = watched_edits(stack, &sealer, &state, &scope).await;
    for (address, value) in edited.clone() {
        state.sightings.insert(address, Stored { revision: state.revision, value });
    }
    let plan = engine::plan(&state, &*stack.kinds, &scope, true)?;
    sealer.check_deletes(&state, &plan)?;
    let preview = Preview::new(&plan, Preview::record_edits(&before, &changes)).with_overrides(
        &stack.kinds,
        &before,
        &state,
        &scope,
    );
    Ok(Proposal { changes, edited, name, sealer, before, state, scope, plan, preview })
}

/// An external file in a `restart_on` is as much the operator's input as the manifest is, and so is
/// read with it.
async fn watched_edits(
    stack: &Stack,
    sealer: &Sealer<'_>,
    state: &State,
    scope: &BTreeSet<Address>,
) -> Vec<(Address, Sighting)> {
    let services = state.records_of(service::KIND).filter(|it| scope.contains(&it.address));
    let watched: BTreeSet<_> = services.flat_map(|it| service::watched(&it.spec)).collect();
    let files = watched.iter().filter(|address| address.kind() == file::KIND);
    let mut edited = Vec::new();
    for entry in files.filter_map(|at| engine::resolve::settled(state, at)).filter(|it| it.external)
    {
        let sighting = engine::glance(stack.kinds.provider(file::KIND), &sealer.vault, entry).await;
        if !sighting.observation.drift().is_empty() {
            edited.push((entry.address.clone(), sighting));
        }
    }
    edited
}

/// The records that the manifest has renamed to an address in `scope`. Left out, one would later
/// delete the thing that has come to be the other's.
fn former_names(manifest: &Manifest, state: &State, scope: &BTreeSet<Address>) -> Vec<Address> {
    let new = scope.iter().filter(|address| !state.records.contains_key(address));
    let new: Vec<_> = new.filter_map(|address| manifest.specs.get_key_value(address)).collect();
    let is_renamed = |old: &&Stored<Record>| {
        !manifest.specs.contains_key(&old.address)
            && new
                .iter()
                .any(|(at, new)| at.kind() == old.address.kind() && new.spec == old.manifest)
    };
    state.records.values().filter(is_renamed).map(|old| old.address.clone()).collect()
}

/// A delete may have taken a thing that was just made under another name, if only the server or
/// the script knows the two for one. Such a thing is made again.
async fn restore_twins(
    run: &Run<'_>,
    plan: &Plan,
    follower: &Follower<'_>,
    summary: &mut Summary,
) -> Result<()> {
    let taken = || {
        plan.steps.iter().filter(|step| !step.delegated && summary.touched.contains(&step.address))
    };
    let deleted = taken()
        .filter(|step| step.action == Action::Delete && !step.old_copy && step.rename.is_none());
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
        "a delete also removed the real thing of {}, which is made again",
        text::listed(&gone)
    ));
    let referrers = |need: &Address| -> Vec<_> {
        let referring = state.records.values().filter(|record| record.dependencies.contains(need));
        referring.map(|record| record.address.clone()).collect()
    };
    let scope = engine::graph::closure(gone, referrers);
    state.forget_drift();
    run.execute(&run.plan(&state, &scope, false)?, &state, follower, summary).await
}

/// What `apply` would do. It writes nothing.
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
    let Proposal { changes, edited, name, sealer, before, mut state, scope, plan, .. } =
        agreed(run, names, may_remove).await?;
    let mut batch = records::write(&before, &changes, &run.author());
    sealer.note(&mut batch.txn, changes.values().flatten().flat_map(|after| after.secrets.keys()));
    for (address, after) in &changes {
        if after.is_none() && !run.stack.kinds.is_delegated(address) {
            batch.txn.require(Compare::NoneNewer(keys::copies(address), state.revision));
        }
    }
    for (address, sighting) in &edited {
        batch.txn.put(keys::sighting(address), sighting);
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
    restore_twins(run, &plan, &follower, &mut summary).await.map_err(Error::after_commit)?;
    let applied = plan.steps.iter().filter_map(|step| state.records.get(&step.address));
    summary.warnings.extend(applied.filter_map(|record| follower.overtaken(record)));
    if !summary.is_clean() || run.cancel.is_cancelled() {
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
