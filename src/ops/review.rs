//! What a change of one record has to be asked about before it is written.

use super::{
    Edit, Preview, Question, Result,
    parts::Landed,
    records::{self, Changes},
    run::Run,
    scaling,
};
use crate::{
    engine::{Method, Plan, PlanError, Provider, Providers, Step, identity},
    model::{Action, Address, Record, fields, text},
    providers::{service, var},
    store::State,
};

pub const REMAKE: &str = "Delete and remake";
pub const OVERWRITE: &str = "Overwrite the changes made by hand to";

/// Tells whether it has asked. `state` has all that is stored about the record.
pub async fn confirm(
    run: &Run<'_>,
    edit: &Edit,
    address: &Address,
    state: &State,
    changes: &Changes,
) -> Result<bool> {
    let Some(Some(after)) = changes.get(address) else { return Ok(false) };
    let before = state.records.get(address).map(|record| &record.value);
    let kind = run.stack.kinds.provider(address.kind());
    let loss = before.map(|before| loss(kind, edit, state, before, after)).transpose()?.flatten();
    let question = match loss {
        None if run.reviews() => review(run, edit, (before, after), changes).await?,
        // What a variable replaces is not to be told from its own record.
        None if address.kind() == var::KIND => {
            let (plan, preview) = foresee(run, edit, address, changes).await?;
            losses(&plan).map(|prompt| Question { prompt, preview })
        }
        loss => loss,
    };
    let Some(question) = question else { return Ok(false) };
    run.confirm(question).await.map(|()| true)
}

/// For an edit that leaves its record as it is, and may yet lead to a run.
pub async fn confirm_due_runs(run: &Run<'_>, edit: &Edit, address: &Address) -> Result<()> {
    if edit.is_count() || !run.reviews() {
        return Ok(());
    }
    let (plan, preview) = foresee(run, edit, address, &Changes::new()).await?;
    match those(&plan, |step| step.action == Action::Run && step.problem.is_none()) {
        none if none.is_empty() => Ok(()),
        ran => run.confirm(Question { prompt: format!("Run {ran}?"), preview }).await,
    }
}

pub fn those(plan: &Plan, is_it: impl Fn(&Step) -> bool) -> String {
    text::listed(plan.steps.iter().filter(|step| is_it(step)).map(|step| &step.address))
}

async fn foresee(
    run: &Run<'_>,
    edit: &Edit,
    address: &Address,
    changes: &Changes,
) -> Result<(Plan, Preview)> {
    let scope = records::with_referrers(run.store(), [address.clone()].into()).await?;
    let needs = changes.values().flatten().flat_map(|it| it.dependencies.clone()).collect();
    let mut state = run.stack.load_around(&(&scope | &needs)).await?;
    let earlier = records::overlay(&mut state, changes, &Landed::default());
    let plan = run.plan(&state, &scope, edit.mandate())?;
    let preview = Preview::with_changes(&plan, &earlier, changes);
    Ok((plan, preview))
}

/// The question about what a plan takes away for good, if it does.
pub fn losses(plan: &Plan) -> Option<String> {
    let is_lost = |step: &Step| step.removes() && step.address.kind() != var::KIND;
    questions(&[
        ("Delete", those(plan, is_lost)),
        (REMAKE, those(plan, |step| step.delete_first)),
        (OVERWRITE, those(plan, |step| !step.repairs.is_empty())),
    ])
}

/// One for each deed that has any addresses.
pub fn questions(deeds: &[(&str, String)]) -> Option<String> {
    let asked = deeds.iter().filter(|(_, addresses)| !addresses.is_empty());
    let asked: Vec<_> = asked.map(|(what, addresses)| format!("{what} {addresses}?")).collect();
    (!asked.is_empty()).then(|| asked.join(" "))
}

/// For an operator who wants to see the steps of a rollback, of a new value of a variable, of a run,
/// and of all that takes something away.
async fn review(
    run: &Run<'_>,
    edit: &Edit,
    (before, after): (Option<&Record>, &Record),
    changes: &Changes,
) -> Result<Option<Question>> {
    let address = &after.address;
    let running = before.map_or(0, |before| service::desired(&before.spec));
    let empties =
        address.kind() == service::KIND && running > 0 && service::desired(&after.spec) == 0;
    if !empties && (edit.is_count() || matches!(edit, Edit::Restart(_))) {
        return Ok(None);
    }
    let (plan, preview) = foresee(run, edit, address, changes).await?;
    let [replaced, ran] =
        [Action::Replace, Action::Run].map(|action| those(&plan, |step| step.action == action));
    let asked = match edit {
        Edit::Restore(revision, _) => format!("Roll {address} back to revision {revision}?"),
        _ if empties && service::is_stopped(&after.spec) => format!("Stop {address}?"),
        _ if empties => format!("Scale {address} to 0?"),
        _ if address.kind() == var::KIND => {
            format!("Set {} to {}?", address.name(), text::shorten(var::value(&after.spec), 60))
        }
        _ if !replaced.is_empty() => format!("Replace {replaced}?"),
        _ if !ran.is_empty() => format!("Run {ran}?"),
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
    Ok(Some(Question { prompt, preview }))
}

/// Refuses to replace what is protected, and asks before it loses a change made by hand or a whole
/// thing.
fn loss(
    kind: &dyn Provider,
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
        format!("{OVERWRITE} {address}?")
    } else {
        return Ok(None);
    };
    let action = if replaces { Action::Replace } else { Action::Update };
    let mut step = Step::of_record(address, action, fields::diff(&before.spec, &after.spec));
    step.delete_first = method == Method::DeleteFirst;
    Ok(Some(Question { prompt, preview: Preview::new(&Plan::default(), vec![step]) }))
}
