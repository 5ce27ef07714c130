//! Reads a resource. A change counts as drift only if the provider would undo it.

use super::{
    ID,
    planning::Saved,
    shown,
    stored::{self, TAINTED_PROBLEM},
    target::Target,
};
use crate::{
    drivers::tofu::{
        plugin::{State, TypeClient},
        pool::Pool,
        proposed::proposed,
        value::Value,
    },
    engine::{Applied, Call, consult::NoAnswer},
    model::{Difference, Entry, Fields, Observation, StepStatus, fields, secret_ref},
};

pub async fn read(pool: &Pool, entry: &Entry, call: &Call<'_>) -> Result<Observation, NoAnswer> {
    let target = Target::open(pool, (&entry.address, &entry.inputs), entry.external, call).await?;
    let client = target.client();
    if entry.external {
        return target.reading(data_source(&target, &client, entry)).await;
    }
    target.reading(resource(&target, &client, entry)).await
}

async fn data_source(
    target: &Target<'_>,
    client: &TypeClient<'_>,
    entry: &Entry,
) -> Result<Observation, NoAnswer> {
    let config = target.config(&[])?;
    if entry.step.is_some() {
        client.validate(&config, true).await?;
    }
    match client.read_data(&config).await? {
        Value::Null => Err("the provider returned nothing".to_owned().into()),
        value => {
            Ok(Observation::present(Vec::new(), target.shown(&value, &entry.outputs)?.outputs()))
        }
    }
}

async fn resource(
    target: &Target<'_>,
    client: &TypeClient<'_>,
    entry: &Entry,
) -> Result<Observation, NoAnswer> {
    let (before, is_upgraded) = target.stored(client, &entry.private).await?;
    let mut now = client.read(&before).await?;
    let is_updating = entry.status() == Some(StepStatus::Updating);
    if now.value == Value::Null
        && is_updating
        && let Some(renamed) = renamed(&before, &target.config(&[])?)
    {
        now = client.read(&renamed).await?;
    }
    if now.value == Value::Null {
        return Ok(Observation::Absent);
    }
    let is_tainted = stored::is_tainted(&entry.private);
    let is_changed = is_upgraded || now != before;
    let Applied { outputs, private, .. } = if is_changed {
        target.applied(&now, &entry.outputs, is_tainted)?
    } else {
        Applied::default()
    };
    // The inputs of a delete, and those with a secret that is no longer known, are not revealed.
    let has_inputs = entry.status() != Some(StepStatus::Deleting)
        && secret_ref::all_in(&entry.inputs).is_empty();
    let may_differ =
        now.value != before.value || is_upgraded || is_updating || !entry.problems.is_empty();
    let mut found = Vec::new();
    if has_inputs && !is_tainted {
        let config = target.config(&[])?;
        // A server may also have dropped a value at once, so that the state never had it.
        if may_differ || proposed(target.block(), &now.value, &config) != now.value {
            found = drift(target, client, (now, config), &entry.outputs).await?;
        }
    }
    let problems = is_tainted.then(|| TAINTED_PROBLEM.to_owned()).into_iter().collect();
    Ok(Observation::Present { drift: found, outputs, problems, private })
}

/// Returns the state that an interrupted update has left if it renamed a resource whose id is its
/// name.
fn renamed(before: &State, config: &Value) -> Option<State> {
    let id = before.value.get(ID);
    let is_renamed = |(name, new): &(&String, &Value)| {
        matches!(new, Value::Text(_)) && *new != id && before.value.get(name) == id
    };
    let (name, new) = config.members().find(is_renamed)?;
    let mut state = before.clone();
    state.value.set(ID, new.clone());
    state.value.set(name, new.clone());
    Some(state)
}

async fn drift(
    target: &Target<'_>,
    client: &TypeClient<'_>,
    (now, config): (State, Value),
    applied: &Fields,
) -> Result<Vec<Difference>, NoAnswer> {
    let update = Saved::update(client, target.inputs, now, config).await?;
    if update.changes_nothing() {
        return Ok(Vec::new());
    }
    let [seen, wanted] =
        [&update.prior, &update.planned.state].map(|it| target.shown(&it.value, applied));
    let (seen, wanted) = (seen?.outputs(), wanted?.outputs());
    let unwanted = shown::differences(target.block(), &wanted, &seen);
    let mut changed = shown::differences(target.block(), applied, &seen);
    changed.retain(|it| unwanted.iter().any(|other| fields::overlap(&it.field, &other.field)));
    Ok(if changed.is_empty() { unwanted } else { changed })
}
