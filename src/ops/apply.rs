//! `plan` and `apply`: from the manifest to records, and from records to real things.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Error, Preview, Question, Result, Stack, Summary, follow::Follower, lookup, records, run::Run,
};
use crate::{
    engine::{self, Plan},
    manifest::Manifest,
    model::{Address, Record, Revision, text},
    os::{self, clock},
    providers::Checked,
    store::{Commit, Compare, State, Txn, keys},
};

struct Proposal {
    changes: BTreeMap<Address, Option<Record>>,
    /// Writes the changes, if the records are still as they were read.
    txn: Txn,
    /// With the changes in it.
    state: State,
    scope: BTreeSet<Address>,
    plan: Plan,
    preview: Preview,
}

async fn propose(stack: &Stack, names: &[String]) -> Result<Proposal> {
    let (folder, kinds) = (stack.folder.clone(), stack.kinds.clone());
    let manifest = os::blocking(move || Manifest::load(&folder, &kinds)).await?;
    let mut state = stack.load().await?;
    let known = state.roots().into_iter().chain(manifest.specs.keys().cloned()).collect();
    let needs = |address: &Address| {
        manifest.specs.get(address).map(Checked::dependencies).unwrap_or_default()
    };
    let scope = engine::graph::closure(lookup::pick_all(names, known)?, needs);
    let changes = manifest.propose(&stack.kinds, &state, &scope, (&stack.actor, clock::now()))?;

    let mut txn = records::write(&state, &changes);
    for (address, _) in changes.iter().filter(|(_, after)| after.is_none()) {
        super::remove::refuse_if_protected(&state.records[address])?;
        if !stack.kinds.is_delegated(address) {
            txn.require(Compare::NoneNewer(keys::copies(address), state.revision));
        }
    }
    let name = manifest.name.or_else(|| state.name.clone()).unwrap_or_else(|| stack.folder.name());
    if state.name.as_ref() != Some(&name) {
        txn.put(keys::NAME.to_owned(), &name);
    }
    let edits = Preview::record_edits(&state, &changes);
    records::overlay(&mut state, &changes, Revision::default());
    let plan = engine::plan(&state, &*stack.kinds, &scope, true)?;
    let preview = Preview::new(&plan, edits).with_overrides(&stack.kinds, &state, &scope);
    Ok(Proposal { changes, txn, state, scope, plan, preview })
}

/// What `apply` would do. It writes nothing, and reads no real thing.
pub async fn plan(stack: &Stack, names: &[String]) -> Result<Preview> {
    Ok(propose(stack, names).await?.preview)
}

pub async fn apply(run: &Run<'_>, names: &[String], may_remove: bool) -> Result<Summary> {
    let Proposal { changes, txn, mut state, scope, plan, preview } =
        propose(run.stack, names).await?;
    run.describe_scope(names);
    let removed: Vec<_> =
        changes.iter().filter(|(_, after)| after.is_none()).map(|(address, _)| address).collect();
    if !removed.is_empty() && !may_remove {
        return Err(Error::Invalid(format!(
            "the manifest no longer has {}; to delete without being asked, add --prune",
            text::listed(removed)
        )));
    }
    if !preview.steps.is_empty() {
        let prompt = format!("Apply {}?", text::counted(preview.steps.len(), "step"));
        run.confirm(Question { prompt, preview }).await?;
    }
    if !txn.is_empty() {
        let Commit::Done(revision) = run.session.commit(txn).await? else {
            return Err(Error::Conflict(
                "the records have changed since the plan was made; apply again".to_owned(),
            ));
        };
        records::overlay(&mut state, &changes, revision);
    }
    run.announce();

    let mut summary = Summary::default();
    let follower = Follower::start(run, &scope).await.map_err(Error::after_commit)?;
    run.execute(&plan, &state, &follower, &mut summary).await;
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
