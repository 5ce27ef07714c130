//! What a change of one record has to be asked about before it is written.

use std::collections::BTreeSet;

use super::{Edit, Preview, Question, Result, change, records, run::Run, scaling};
use crate::{
    engine::{Method, Plan, PlanError, Step, identity},
    model::{Action, Record, Revision, fields, text},
    providers::{Kind, service},
    store::State,
};

/// Tells whether it has asked. `state` has all that is stored about the record.
pub async fn confirm(
    run: &Run<'_>,
    kind: &dyn Kind,
    edit: &Edit,
    state: &State,
    after: &Record,
) -> Result<bool> {
    let before = state.records.get(&after.address).map(|record| &record.value);
    let loss = before.map(|before| loss(kind, edit, state, before, after)).transpose()?.flatten();
    let question = match loss {
        None if run.reviews() => review(run, edit, before, after).await?,
        loss => loss,
    };
    let Some(question) = question else { return Ok(false) };
    run.confirm(question).await.map(|()| true)
}

/// For an operator who wants to see the steps of a rollback, and of all else that takes something away.
async fn review(
    run: &Run<'_>,
    edit: &Edit,
    before: Option<&Record>,
    after: &Record,
) -> Result<Option<Question>> {
    let address = &after.address;
    let running = before.map_or(0, |before| service::desired(&before.spec));
    let empties =
        address.kind() == service::KIND && running > 0 && service::desired(&after.spec) == 0;
    if !empties && (edit.is_count() || matches!(edit, Edit::Restart(_))) {
        return Ok(None);
    }
    let scope = records::with_referrers(run.store(), BTreeSet::from([address.clone()])).await?;
    let mut planned = scope.clone();
    planned.extend(after.dependencies.iter().cloned());
    let mut state = change::load(run, &planned).await?;
    let changes = [(address.clone(), Some(after.clone()))].into();
    let earlier = records::overlay(&mut state, &changes, Revision::default());
    let plan = run.plan(&state, &scope, false)?;
    let replaced = plan.steps.iter().filter(|step| step.action == Action::Replace);
    let replaced = text::listed(replaced.map(|step| &step.address));
    let asked = match edit {
        Edit::Restore(revision, _) => format!("Roll {address} back to revision {revision}?"),
        _ if empties && service::is_stopped(&after.spec) => format!("Stop {address}?"),
        _ if empties => format!("Scale {address} to 0?"),
        _ if !replaced.is_empty() => format!("Replace {replaced}?"),
        _ => return Ok(None),
    };
    let instances = |count: u32| text::counted(count as usize, "instance");
    let prompt = if empties {
        format!("{asked} This drains and stops {}.", instances(running))
    } else {
        match scaling::outdated(run.stack, after).await? {
            0 => asked,
            rolled => format!("{asked} This replaces {}, a batch at a time.", instances(rolled)),
        }
    };
    let preview = Preview::new(&plan, Preview::record_edits(&earlier, &changes));
    Ok(Some(Question { prompt, preview }))
}

/// Refuses to replace what is protected, and asks before it loses a change made by hand or a whole
/// thing.
fn loss(
    kind: &dyn Kind,
    edit: &Edit,
    state: &State,
    before: &Record,
    after: &Record,
) -> Result<Option<Question>> {
    let (address, Some(editor)) = (&before.address, kind.editor()) else { return Ok(None) };
    let [from, to] = [before, after].map(|record| kind.inputs(&record.spec));
    if identity::substance(editor, &from) == identity::substance(editor, &to) {
        return Ok(None);
    }
    let method = identity::method(editor, &from, &to);
    // Only `set` can say in so many words that the protection is to go.
    let is_protected =
        after.is_protected() || (before.is_protected() && matches!(edit, Edit::Restore(..)));
    let owned = state.entry(address).filter(|entry| !entry.external);
    let replaces = method != Method::Update
        && owned.is_some_and(|own| own.owns.is_some() || !after.is_external());
    if is_protected && replaces {
        return Err(PlanError::Protected(address.clone()).into());
    }
    let prompt = if replaces && method == Method::DeleteFirst && editor.identity(&to).is_none() {
        format!("Delete {address}, and make it anew?")
    } else if owned
        .and_then(|own| state.observation(own))
        .is_some_and(|seen| !seen.drift().is_empty())
    {
        format!("Overwrite the changes made by hand to {address}?")
    } else {
        return Ok(None);
    };
    let action = if replaces { Action::Replace } else { Action::Update };
    let mut step = Step::of_record(address, action, fields::diff(&before.spec, &after.spec));
    step.delete_first = method == Method::DeleteFirst;
    Ok(Some(Question { prompt, preview: Preview::new(&Plan::default(), vec![step]) }))
}
