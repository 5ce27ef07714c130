//! The `delete` and `destroy` operations: remove the records in one write, then delete their
//! resources.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    engine::{RunPolicy, graph},
    model::{Address, text},
    ops::{
        plan::preview::Preview,
        run::{Run, follow::Follower, operator::Question, summary::Summary},
        stack::{
            error::{Error, Result},
            guard::{Guard, refuse_if_protected},
            lookup,
        },
        write::{batch::Committed, records, secrets::SecretRecorder, staging::Staged},
    },
    os::retry::{RetryPolicy, retry_on_conflict},
    runtime::{container::cleanup, container_spec::is_container},
    store::{Compare, State, keys},
};

#[derive(Clone, Copy)]
pub enum Removal<'a> {
    Records(&'a [String], &'a Guard),
    /// The whole stack. The text is a further question for the prompt.
    Everything(&'a str),
}

pub async fn remove(run: &Run<'_>, removal: Removal<'_>) -> Result<Summary> {
    let mut confirmed = None;
    let mut attempts = retry_on_conflict(RetryPolicy::STORE);
    while attempts.next().await {
        let mut state = run.stack.load().await?;
        let (scope, more) = match removal {
            Removal::Records(names, guard) => {
                (scope_of(&state, names, guard).map_err(|error| guard.explain(error))?, "")
            }
            Removal::Everything(more) => (state.roots(), more),
        };
        if scope.is_empty() {
            if !more.is_empty() {
                run.confirm(Question { prompt: more.to_owned(), preview: Preview::default() })
                    .await?;
            }
            return Ok(Summary::default());
        }
        let to_delete: Vec<_> =
            scope.iter().filter_map(|address| state.records.get(address)).collect();
        to_delete.iter().try_for_each(|record| refuse_if_protected(record))?;
        let hashes: Vec<_> =
            to_delete.iter().map(|record| (record.address.clone(), record.hash.clone())).collect();
        let changes: BTreeMap<_, _> =
            to_delete.iter().map(|record| (record.address.clone(), None)).collect();
        let author = run.author();
        let staged = Staged::new(&run.stack.kinds, (&state, state.revision), changes, &author);
        let (mut batch, changes) = (staged.write(&state, &author), staged.changes);
        let subject = if matches!(removal, Removal::Records(..)) {
            text::listed(&scope)
        } else {
            batch.txn.require(Compare::NoneNewer(keys::RECORDS.to_owned(), state.revision));
            format!("all of {}", state.name.clone().unwrap_or_else(|| run.stack.folder.name()))
        };
        // Prompt again if a spec changed in the meantime, but not if only a count did.
        if confirmed.as_ref() != Some(&hashes) {
            let before = records::overlay(&mut state, &changes, &Committed::default());
            let plan = run.plan(&state, &scope, RunPolicy::Repair)?;
            SecretRecorder::open(run.stack, []).await?.check_deletes(&state, &plan)?;
            let preview = Preview::with_changes(&plan, (&before, &state), &changes);
            let latest = confirmed.and(before.records.values().max_by_key(|it| it.revision));
            let notice = latest
                .map(|it| format!("{} changed {} in the meantime. ", it.changed_by, it.address));
            let prompt = format!("{}Delete {subject}? {more}", notice.unwrap_or_default())
                .trim_end()
                .to_owned();
            run.confirm(Question { prompt, preview }).await?;
            confirmed = Some(hashes);
        }
        if run.commit(batch).await?.is_some() {
            run.describe(subject);
            run.announce();
            return clean_up(run, scope).await.map_err(Error::after_commit);
        }
    }
    Err(Error::Conflict("these records keep being changed by others".to_owned()))
}

/// Returns the named addresses, plus any dependants that an earlier removal left behind.
fn scope_of(state: &State, names: &[String], guard: &Guard) -> Result<BTreeSet<Address>> {
    let roots = state.roots();
    let to_delete: BTreeSet<_> =
        names.iter().map(|name| lookup::pick(name, &roots)).collect::<Result<_>>()?;
    for address in &to_delete {
        match state.records.get(address) {
            Some(record) => guard.check(record)?,
            None if *guard != Guard::default() => {
                return Err(Error::Conflict(format!("{address} has been deleted")));
            }
            None => {}
        }
    }
    let staying = || state.records.values().filter(|record| !to_delete.contains(&record.address));
    if let Some(needed) = staying().find_map(|it| it.dependencies.intersection(&to_delete).next()) {
        let referrers = staying().filter(|record| record.dependencies.contains(needed));
        return Err(Error::Invalid(format!(
            "{needed} is needed by {}; delete or change that first",
            text::listed(referrers.map(|record| &record.address))
        )));
    }
    let left_behind = |needed: &Address| -> Vec<Address> {
        let dependents = state.entries.values().filter(|entry| entry.dependencies.contains(needed));
        dependents
            .map(|entry| entry.address.root())
            .filter(|root| !state.records.contains_key(root))
            .collect()
    };
    Ok(graph::closure(to_delete, left_behind))
}

/// Deletes the resources. Plans again, because a step may have started between the preview and the
/// removal of the records.
async fn clean_up(run: &Run<'_>, mut scope: BTreeSet<Address>) -> Result<Summary> {
    let follower = Follower::start(run, &scope).await?;
    let state = run.stack.load().await?;
    let records = scope.len();
    scope.retain(|address| !state.records.contains_key(address));
    let plan = run.plan(&state, &scope, RunPolicy::Repair)?;
    let mut summary = Summary { deleted: records - plan.steps.len(), ..Summary::default() };
    run.execute(&plan, &state, &follower, &mut summary).await?;
    // No agent may be running to do this, as when the last container was a task's.
    if !state.records.values().any(|it| is_container(&it.spec)) {
        summary.warnings.extend(cleanup::finish(&run.stack.folder).await.err().map(String::from));
    }
    Ok(summary)
}
