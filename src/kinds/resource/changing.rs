//! Creates, updates and deletes a resource.

use super::{
    planning::Saved,
    shown,
    stored::TAINTED_PROBLEM,
    target::{Target, no_answer},
};
use crate::{
    drivers::tofu::{
        plugin::{self, State, TypeClient},
        pool::{Pool, Timed},
        value::Value,
    },
    engine::{Applied, Call, Fault},
    model::Entry,
};

async fn open<'a>(pool: &Pool, entry: &'a Entry, call: &'a Call<'a>) -> Result<Target<'a>, String> {
    Target::open(pool, (&entry.address, &entry.inputs), false, call)
        .await
        .map_err(|why| why.cause(&entry.address))
}

/// What the provider says of a change.
struct Reply {
    state: State,
    error: Option<String>,
    /// Whether the provider was stopped. A request of its own may then still land.
    is_stopped: bool,
}

async fn send(
    target: &Target<'_>,
    client: &TypeClient<'_>,
    prior: &Value,
    planned: &State,
    config: &Value,
) -> Result<Reply, Fault> {
    let Call { deadline, limit, .. } = *target.call;
    let (answer, is_late) = match target
        .connection
        .running
        .changing(deadline, client.apply(prior, planned, config))
        .await
    {
        Timed::InTime(answer) => (answer, false),
        Timed::Late(answer) => (answer, true),
        Timed::Never => return Err(Fault::Unknown(no_answer(limit))),
    };
    let (mut state, errors) = answer.map_err(|error| Fault::Unknown(error.to_string()))?;
    client.take_warnings().into_iter().for_each(|warning| target.call.warn(warning));
    // A failure can leave values unknown.
    if !state.value.is_known() {
        state.value =
            Value::from_json(&state.value.to_json(), &target.schema.of).unwrap_or(state.value);
    }
    shown::learn(&target.call.mask, target.block(), &state.value);
    let error = (!errors.is_empty()).then(|| plugin::describe(&errors));
    let error = error.map(|it| {
        if is_late { format!("{}, and was stopped: {it}", no_answer(limit)) } else { it }
    });
    Ok(Reply { state, is_stopped: is_late && error.is_some(), error })
}

/// Carries out the plan of a create or an update.
pub async fn apply(pool: &Pool, new: &Entry, call: &Call<'_>) -> Result<Applied, Fault> {
    let saved: &Saved =
        call.saved_plan().ok_or_else(|| "the provider has not planned this".to_owned())?;
    let target = open(pool, new, call).await?;
    let (client, is_create) = (target.client(), saved.prior.value == Value::Null);
    shown::learn(&call.mask, target.block(), &saved.config);
    let Reply { state, error, is_stopped } =
        send(&target, &client, &saved.prior.value, &saved.planned.state, &saved.config).await?;
    let exists = state.value != Value::Null;
    let (state, problems) = match error {
        None if exists => (state, Vec::new()),
        None => {
            return Err(Fault::Unknown(
                "the provider reported no error, and no resource either".to_owned(),
            ));
        }
        Some(error) if is_create && exists => (state, vec![error, TAINTED_PROBLEM.to_owned()]),
        Some(error) if is_stopped => return Err(Fault::Unknown(error)),
        Some(error) if is_create => return Err(Fault::Failed(error)),
        Some(error) => match after_failed_update(&target, &client, saved, state).await {
            left if left.value == saved.prior.value => return Err(Fault::Failed(error)),
            left => (left, vec![error]),
        },
    };
    let applied = target.applied(&state, &new.outputs, is_create && !problems.is_empty());
    Ok(Applied { problems, ..applied.map_err(Fault::Unknown)? })
}

/// Returns the state that a failed update has left. The older SDK reports the values that it was
/// asked for, whether or not it set them. One that no read returns, such as a password, would then
/// never be set. So the earlier values count until a read shows otherwise.
async fn after_failed_update(
    target: &Target<'_>,
    client: &TypeClient<'_>,
    saved: &Saved,
    mut left: State,
) -> State {
    if left.value == Value::Null {
        left = saved.prior.clone();
    }
    if !saved.planned.is_legacy {
        return left;
    }
    for (name, before) in saved.prior.value.members() {
        let planned = saved.planned.state.value.get(name);
        if planned != before && *planned != Value::Unknown {
            left.value.set(name, before.clone());
        }
    }
    let seen = target.reading(async { Ok(client.read(&left).await?) }).await;
    seen.ok().filter(|it| it.value != Value::Null).unwrap_or(left)
}

pub async fn delete(pool: &Pool, entry: &Entry, call: &Call<'_>) -> Result<(), Fault> {
    let target = open(pool, entry, call).await?;
    let client = target.client();
    // Many providers fail to delete what is already gone.
    let planning = async {
        let now = client.read(&target.stored(&client, &entry.private).await?.0).await?;
        let planned =
            if now.value != Value::Null && target.connection.installed.catalog.plans_deletes() {
                client.plan(&now, &Value::Null, &Value::Null).await?.state.private
            } else {
                now.private
            };
        Ok((now.value, State { value: Value::Null, private: planned }))
    };
    let (now, planned) = target.reading(planning).await.map_err(|why| why.cause(&entry.address))?;
    if now == Value::Null {
        return Ok(());
    }
    match send(&target, &client, &now, &planned, &Value::Null).await? {
        Reply { error: Some(error), is_stopped: true, .. } => Err(Fault::Unknown(error)),
        Reply { error: Some(error), .. } => Err(Fault::Failed(error)),
        Reply { state, .. } if state.value == Value::Null => Ok(()),
        Reply { .. } => {
            Err(Fault::Failed("the provider did not delete it, and gave no reason".to_owned()))
        }
    }
}
