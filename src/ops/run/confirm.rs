//! Decides whether a change to one record needs confirmation, and builds the prompt.

use super::{Run, operator::Question};
use crate::{
    engine::{Method, Plan, PlanError, Provider, Providers, Step, identity},
    kinds::{host, placement, service, var},
    model::{Action, Address, Place, Record, StoredObservation, fields, text},
    ops::{
        plan::{preview::Preview, reads, scaling},
        stack::error::Result,
        write::{
            batch::{Changes, Committed},
            edit::Edit,
            records,
        },
    },
    runtime::container_spec::Container,
    store::{Range, State, Stored, keys},
};

/// A prompt, as the text before and after the addresses.
type Wording = (&'static str, &'static str);

pub const RECREATE: Wording = ("Delete", " and recreate it?");
pub const OVERWRITE: Wording = ("Overwrite the changes made outside trueup to", "?");

/// Prompts for confirmation if the change needs it. Returns whether there was a prompt. `state`
/// must hold everything stored about the record.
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
    let mut question =
        protected_stop(run, before, after).await?.or_else(|| second_writer(before?, after));
    if !edit.is_count() {
        let writes = before.map(|before| writes(kind, edit, state, before, after)).transpose()?;
        // Drift is repaired only where the change has to write anyway.
        let seen = state.observations.get(address).filter(|_| writes == Some(true));
        let (plan, preview) = plan_change(run, edit, address, changes, seen).await?;
        if !run.asks() {
            run.refuse_if_recreates(&plan)?;
        }
        let asked = question.map(|it| it.prompt).into_iter().chain(destructive_prompt(&plan));
        question = asked
            .reduce(|all, next| format!("{all} {next}"))
            .map(|prompt| Question { prompt, preview });
    }
    if question.is_none() && run.reviews() {
        question = review(run, edit, (before, after), changes).await?;
    }
    let Some(question) = question else { return Ok(false) };
    run.confirm(question).await.map(|()| true)
}

/// Prompts before an edit that leaves its record unchanged but would still run a task.
pub async fn confirm_pending_runs(run: &Run<'_>, edit: &Edit, address: &Address) -> Result<()> {
    if edit.is_count() || !run.reviews() {
        return Ok(());
    }
    let (plan, preview) = plan_change(run, edit, address, &Changes::new(), None).await?;
    match addresses_where(&plan, |step| step.action == Action::Run && step.problem.is_none()) {
        none if none.is_empty() => Ok(()),
        ran => run.confirm(Question { prompt: format!("Run {ran}?"), preview }).await,
    }
}

pub fn addresses_where(plan: &Plan, is_it: impl Fn(&Step) -> bool) -> String {
    text::listed(plan.steps.iter().filter(|step| is_it(step)).map(|step| &step.address))
}

async fn plan_change(
    run: &Run<'_>,
    edit: &Edit,
    address: &Address,
    changes: &Changes,
    seen: Option<&Stored<StoredObservation>>,
) -> Result<(Plan, Preview)> {
    let scope = records::with_referrers(run.store(), [address.clone()].into()).await?;
    let needs = changes.values().flatten().flat_map(|it| it.dependencies.clone()).collect();
    let mut state = run.stack.load_around(&(&scope | &needs)).await?;
    let earlier = records::overlay(&mut state, changes, &Committed::default());
    state.observations.extend(seen.map(|seen| (address.clone(), seen.clone())));
    let plan = reads::plan_over_file_edits(run.stack, &mut state, (&scope, edit.policy())).await?;
    let plan = run.with_answers(plan, &state, &scope).await?;
    // Load the instances, which determine which services restart.
    let services = scope.iter().filter(|it| it.kind() == service::KIND);
    let parts: Vec<_> = services.map(|it| Range::Prefix(keys::parts(it))).collect();
    if !parts.is_empty() {
        state.entries.extend(State::load(run.store(), &parts).await?.entries);
    }
    let preview = Preview::with_changes(&plan, (&earlier, &state), changes);
    Ok((plan, preview))
}

/// Returns a prompt about what the plan deletes or overwrites, if anything.
pub fn destructive_prompt(plan: &Plan) -> Option<String> {
    let is_lost = |step: &Step| step.removes() && step.address.kind() != var::KIND;
    questions(&[
        (("Delete", "?"), addresses_where(plan, is_lost)),
        (RECREATE, addresses_where(plan, Step::recreates)),
        (OVERWRITE, addresses_where(plan, |step| !step.repairs.is_empty())),
    ])
}

/// Builds a prompt with one question for each action that has any addresses.
pub fn questions(actions: &[(Wording, String)]) -> Option<String> {
    let asked = actions.iter().filter(|(_, addresses)| !addresses.is_empty());
    let asked: Vec<_> =
        asked.map(|((start, end), addresses)| format!("{start} {addresses}{end}")).collect();
    (!asked.is_empty()).then(|| asked.join(" "))
}

/// Builds the prompt for an operator who reviews rollbacks, new variable values, task runs,
/// replacements and stops.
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
    if !empties && (edit.is_count() || edit.is_for_instances()) {
        return Ok(None);
    }
    let (plan, preview) = plan_change(run, edit, address, changes, None).await?;
    let [replaced, ran] = [Action::Replace, Action::Run]
        .map(|action| addresses_where(&plan, |step| step.action == action));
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
            rolled => format!("{asked} This replaces {}, one batch at a time.", instances(rolled)),
        }
    };
    Ok(Some(Question { prompt, preview }))
}

/// Returns a prompt if a change to a protected service, or to its host, would stop its last
/// instance.
async fn protected_stop(
    run: &Run<'_>,
    before: Option<&Record>,
    after: &Record,
) -> Result<Option<Question>> {
    let Some(before) = before else { return Ok(None) };
    let stops = service::desired(&before.spec) > 0 && service::desired(&after.spec) == 0;
    let stopped = match after.address.kind() {
        service::KIND if stops && after.is_protected() => after.address.to_string(),
        host::KIND if stops => {
            let state =
                State::load(run.store(), &keys::of_kinds(run.stack.kinds.with_places())).await?;
            let is_spared = |place: &Place, record| {
                *place.address() != after.address
                    && !placement::indices(&state, record, place).is_empty()
            };
            let left_out = state.records_of(service::KIND).filter(|it| {
                it.is_protected()
                    && placement::due(&state, it) > 0
                    && !it.places().iter().any(|place| is_spared(place, it))
            });
            text::listed(left_out.map(|record| &record.address))
        }
        _ => String::new(),
    };
    let step =
        Step::of_record(&after.address, Action::Update, fields::diff(&before.spec, &after.spec));
    Ok((!stopped.is_empty()).then(|| Question {
        prompt: format!("{stopped} is protected. Stop all of its instances?"),
        preview: Preview::new(&Plan::default(), vec![step]),
    }))
}

/// Returns a prompt if a change gives a volume a second container that writes to it. One key could
/// otherwise open a database's folder twice.
fn second_writer(before: &Record, after: &Record) -> Option<Question> {
    let shares = |record: &Record| service::count(&record.spec) as usize > record.places().len();
    if after.address.kind() != service::KIND
        || shares(before)
        || !shares(after)
        || after.manifest["instances"].as_u64() > Some(1)
    {
        return None;
    }
    let source = fields::parse::<Container>(&after.spec).ok()?.written_sources().next()?;
    let step =
        Step::of_record(&after.address, Action::Update, fields::diff(&before.spec, &after.spec));
    Some(Question {
        prompt: format!(
            "Several instances of {} would write to {source}, which ruins a database. Go on?",
            after.address
        ),
        preview: Preview::new(&Plan::default(), vec![step]),
    })
}

/// Returns whether the change writes to the resource. Refuses to replace a protected one.
fn writes(
    kind: &dyn Provider,
    edit: &Edit,
    state: &State,
    before: &Record,
    after: &Record,
) -> Result<bool> {
    let (address, Some(editor)) = (&before.address, kind.editor()) else { return Ok(false) };
    let [from, to] = [before, after].map(|record| kind.inputs(&record.spec));
    if identity::defining_inputs(editor, &from) == identity::defining_inputs(editor, &to) {
        return Ok(false);
    }
    let method = identity::method(editor, &from, &to);
    // Only an explicit `set` can remove the protection; a rollback cannot.
    let is_protected =
        after.is_protected() || (before.is_protected() && matches!(edit, Edit::Restore(..)));
    let owned = state.entry(address).filter(|entry| !entry.external);
    let replaces = method != Method::Update
        && owned.is_some_and(|own| own.owns.is_some() || !after.is_external());
    if is_protected && replaces {
        return Err(PlanError::Protected(address.clone()).into());
    }
    Ok(true)
}
