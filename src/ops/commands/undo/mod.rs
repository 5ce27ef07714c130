//! The `rollback --operation` operation: restores every record and variable that one operation
//! changed, in one commit.

mod operation_history;

use std::collections::BTreeMap;

pub use self::operation_history::LAST;
use self::operation_history::{OperationHistory, RecordContent, Reversal};
use crate::{
    engine::{Plan, RunPolicy, Step, graph},
    kinds::{Checked, http, resource, script, service},
    manifest::relations,
    model::{Address, Author, Record, Verb, fields, text},
    ops::{
        plan::{preview::Preview, reads},
        query::history,
        run::{Run, confirm, execute::execute, operator::Question, summary::Summary},
        stack::{
            error::{Error, Result},
            guard,
        },
        write::{
            batch::{Changes, Committed},
            edit, images, records,
            secrets::{self, SecretRecorder},
            staging::Staged,
        },
    },
    os::retry::{RetryPolicy, retry_on_conflict},
    store::{State, Txn, keys},
};

struct PreparedRollback {
    /// The operations to roll back, newest first.
    operations: Vec<Author>,
    warnings: Vec<String>,
    /// A description of what the newest operation changed, who ran it and when.
    about: String,
    staged: Staged,
    txn: Txn,
    before: State,
    state: State,
    plan: Plan,
}

pub async fn undo(run: &Run<'_>, name: &str) -> Result<Summary> {
    let (mut name, mut confirmed) = (name.to_owned(), None);
    let mut attempts = retry_on_conflict(RetryPolicy::STORE);
    while attempts.next().await {
        let PreparedRollback { operations, warnings, about, staged, txn, before, mut state, plan } =
            prepare(run, &name).await?;
        let subject = text::listed(operations.iter().map(label));
        // Pin the id, so that `last` means the same operation on a retry.
        name = operations.first().map_or(name, |target| target.operation.to_string());
        let preview = Preview::with_changes(&plan, (&before, &state), &staged.changes);
        if !run.asks() {
            run.refuse_if_recreates(&plan)?;
            refuse_deletes(run, &plan, &state)?;
        }
        let destructive_prompt = confirm::destructive_prompt(&plan);
        if ((destructive_prompt.is_some() && run.asks()) || run.reviews())
            && !preview.steps.is_empty()
            && confirmed.replace(preview.hash.clone()).as_ref() != Some(&preview.hash)
        {
            let prompt = format!(
                "Roll back {subject} ({about})? {}",
                destructive_prompt.unwrap_or_default()
            );
            run.confirm(Question { prompt: prompt.trim_end().to_owned(), preview }).await?;
            // Plan again: a running deploy may have progressed during the prompt.
            continue;
        }
        if !staged.changes.is_empty() {
            let author = run.author();
            let mut batch = staged.write(&before, &author);
            batch.txn.put(keys::LAST_ROLLBACK.to_owned(), &author).append(txn);
            let Some(committed) = run.commit(batch).await? else {
                continue;
            };
            records::overlay(&mut state, &staged.changes, &committed);
        }
        run.describe(subject.clone());
        run.announce();
        let mut summary =
            execute(run, &state, &staged.reach, &plan).await.map_err(Error::after_commit)?;
        let how =
            if staged.changes.is_empty() { "has nothing left to roll back" } else { "rolled back" };
        summary.message = format!("{subject} ({about}) {how}");
        summary.undone = operations.iter().map(|author| author.operation).collect();
        summary.warnings.extend(warnings);
        return Ok(summary);
    }
    Err(Error::Conflict("these records keep being changed by others".to_owned()))
}

/// Returns an operation's label, such as `apply 1a2b3c4d`.
fn label(author: &Author) -> String {
    author.verb.with(&author.operation.short())
}

/// Returns the error for repeating `last`. Going further back needs an id, so that a CI job that
/// runs twice does not roll back two releases.
fn already_rolled_back(past: &OperationHistory, last: &Author, state: &State) -> Error {
    let is_in_effect = |deploy: &&Author| {
        let outcomes =
            past.reversals(&[deploy]).unwrap_or_default().into_iter().map(|(address, reversal)| {
                let live = state.records.get(address).map(|record| &record.value);
                reverted(past, address, &reversal, live)
                    .map(|form| form.is_some() && form != live.map(RecordContent::of))
            });
        outcomes.collect::<Result<Vec<_>>>().is_ok_and(|changes| changes.contains(&true))
    };
    let further = past.deploys().into_iter().find(is_in_effect).map(|it| {
        format!(
            "; `trueup rollback --operation {}` rolls back the one before ({})",
            it.operation.short(),
            past.about(it)
        )
    });
    Error::Invalid(format!(
        "the last deploy, {}, has already been rolled back{}",
        label(last),
        further.unwrap_or_default()
    ))
}

async fn prepare(run: &Run<'_>, name: &str) -> Result<PreparedRollback> {
    let history = keys::under(&[keys::CHANGES, keys::VERDICTS, keys::OPERATION_EVENTS]);
    let listing = run.store().list(&[keys::everything(), history].concat()).await?;
    let mut state = State { revision: listing.revision, ..State::of(&listing.items)? };
    let (changes, events) = history::decode(&listing.items)?;
    let past = OperationHistory::new(&changes, &events);
    let target = past.find(name, state.last_apply.as_ref())?;
    let operations = past.operations_to_undo(target);
    let reversals = past.reversals(&operations)?;

    let (mut changes, mut txn, mut checked) = (Changes::new(), Txn::default(), BTreeMap::new());
    for (&address, reversal) in &reversals {
        let live = state.records.get(address).map(|record| &record.value);
        match (reverted(&past, address, reversal, live)?, live) {
            (form, _) if form == live.map(RecordContent::of) => {}
            (None, live) => {
                live.into_iter().try_for_each(guard::refuse_if_protected)?;
                changes.insert(address.clone(), None);
            }
            (Some(form), live) => {
                let (record, spec) = record(run, address, form, live, &mut txn).await?;
                changes.insert(address.clone(), Some(record));
                checked.insert(address.clone(), spec);
            }
        }
    }
    let rolled_back = state.last_rollback.as_ref().filter(|it| past.has_succeeded(it.operation));
    if name == LAST && changes.is_empty() && rolled_back.is_some_and(|it| it.at >= target.at) {
        return Err(already_rolled_back(&past, target, &state));
    }
    let kinds = &run.stack.kinds;
    let mut staged = Staged::new(kinds, (&state, state.revision), changes, &run.author());
    edit::refuse(staged.problems.clone())?;
    staged.fill_in_restored(run.store(), &state).await?;
    let by = (Verb::Rollback, &run.progress);
    run.fetching(images::resolve_changed(run.stack, &state, &mut staged.changes, by)).await?;
    // Include all affected records, so that this rollback finishes an interrupted one.
    let touched = reversals.keys().map(|&address| address.clone()).collect();
    staged.reach.extend(graph::with_dependents(touched, state.needs()));
    let before = records::overlay(&mut state, &staged.changes, &Committed::default());
    if state.records.is_empty() && !staged.changes.is_empty() {
        return Err(Error::Invalid(
            "that operation created the stack, so there is nothing to roll back to; `trueup destroy` removes everything".into(),
        ));
    }
    for record in state.records.values() {
        if let Some(kind) = kinds.get(record.address.kind()) {
            checked.entry(record.address.clone()).or_insert_with(|| kind.check_record(record));
        }
    }
    edit::refuse(relations::check(kinds, &checked))
        .map_err(|error| Error::Conflict(format!("later changes block this rollback: {error}")))?;
    // Drift is repaired only where the rollback has to write anyway.
    state.forget_drift_except(|at| staged.changes.contains_key(at));
    let plan =
        reads::plan_over_file_edits(run.stack, &mut state, (&staged.reach, RunPolicy::Repair))
            .await?;
    let plan = run.with_answers(plan, &state, &staged.reach).await?;
    SecretRecorder::open(run.stack, []).await?.check_deletes(&state, &plan)?;

    let skipped = operations.iter().skip(1).map(|author| {
        format!("{} by {} had failed, and is rolled back too", label(author), author.actor)
    });
    let rotated = past.rotated(&operations).into_iter();
    let rotated = rotated.map(|name| format!("secret {name} keeps its new value"));
    let warnings = skipped.chain(rotated).collect();
    let operations = operations.into_iter().cloned().collect();
    let about = past.about(target);
    Ok(PreparedRollback { operations, warnings, about, staged, txn, before, state, plan })
}

/// Returns the record with the reversal applied. Later changes by others are kept; if they touch a
/// field that is to be rolled back, that is a conflict.
fn reverted(
    past: &OperationHistory,
    address: &Address,
    Reversal { left, wanted }: &Reversal,
    live: Option<&Record>,
) -> Result<Option<RecordContent>> {
    let conflict = |field: &str, what: &str| {
        let by = past.last_to_change(address, field);
        let by = by.map(|it| format!(", by {} ({})", it.actor, label(it))).unwrap_or_default();
        let subject = format!("{address} {field}");
        Err(Error::Conflict(format!(
            "{} has been {what} since{by}; roll that back first",
            subject.trim_end()
        )))
    };
    let is_as =
        |form: &RecordContent| live.is_some_and(|live| live.hash == Record::hash_of(&form.spec));
    match (left, wanted, live) {
        _ if left == wanted => Ok(live.map(RecordContent::of)),
        (_, None, None) => Ok(None),
        (Some(left), None, _) if is_as(left) => Ok(None),
        (None, Some(wanted), None) => Ok(Some(wanted.clone())),
        (None, Some(wanted), Some(live)) if is_as(wanted) => Ok(Some(RecordContent::of(live))),
        (Some(left), Some(wanted), Some(live)) => {
            let clashes = fields::clashes(&left.spec, &wanted.spec, &live.spec).into_iter();
            match clashes.map(|it| it.path.join(".")).find(|field| !Record::is_routine(field)) {
                Some(field) => conflict(&field, "changed"),
                None => Ok(Some(RecordContent::of(live).with_change_applied(left, wanted))),
            }
        }
        (.., None) => conflict("", "deleted"),
        _ => conflict("", "changed"),
    }
}

async fn record(
    run: &Run<'_>,
    address: &Address,
    RecordContent { mut spec, manifest }: RecordContent,
    live: Option<&Record>,
    txn: &mut Txn,
) -> Result<(Record, Checked)> {
    let kind = run.stack.kind_of(address)?;
    if address.kind() == service::KIND {
        if let Some(live) = live {
            service::autoscale::keep_count(&mut spec, &live.spec);
        }
        let count = service::count(&spec);
        service::set_count_within_bounds(&mut spec, count);
    }
    let checked = kind.check(&kind.completed(spec));
    edit::refuse(checked.problems.iter().map(|problem| (address.clone(), problem.clone())))?;
    let mut record = edit::revised(run.stack, live, address, &checked, Some(manifest));
    secrets::record_secrets(run.stack, &checked, &mut record, true, txn).await?;
    Ok((record, checked))
}

/// Refuses, without `--prune`, to delete what a script, a POST or a provider created, because its data cannot
/// be recreated from the record.
fn refuse_deletes(run: &Run<'_>, plan: &Plan, state: &State) -> Result<()> {
    let holds_data = |step: &Step| {
        step.removes()
            && [script::KIND, http::KIND, resource::KIND].contains(&step.address.kind())
            && state
                .entry(&step.address)
                .is_some_and(|it| it.owns.is_none() && !it.is_kept_on_delete())
    };
    match confirm::addresses_where(plan, holds_data) {
        deleted if deleted.is_empty() || run.prunes() => Ok(()),
        deleted => Err(Error::Invalid(format!(
            "this would delete {deleted}, with all its data; to delete without a prompt, add --prune"
        ))),
    }
}
