//! The `run` operation for a task: has its agent run it now, or cancel its runs, and waits.

use std::time::Duration;

use tokio::time::timeout;

use super::change;
use crate::{
    engine::{Providers, resolve, revealed_inputs},
    kinds::{
        placement,
        task::{self, schedule, status},
    },
    model::{
        Action, Address, Ask, Entry, StepReport, StepState,
        task_runs::{TaskRun, TaskRuns, Trigger},
        text,
    },
    ops::{
        run::{Run, summary::Summary},
        stack::{
            Stack,
            error::{Error, Result},
            guard::Guard,
            lookup,
        },
        write::edit::Edit,
    },
    os::{
        clock,
        retry::{RetryPolicy, retry_on_conflict},
    },
    secrets::Reader,
    store::{self, Mirror, Range, State, Txn, keys},
};

const AGENT_CHECK_INTERVAL: Duration = Duration::from_millis(500);

async fn find(run: &Run<'_>, name: &str) -> Result<Address> {
    let address = lookup::find(run.stack, name, Some(task::KIND)).await?;
    if address.kind() != task::KIND {
        return Err(Error::Invalid(format!(
            "{address} is not a task; to run a command in a service's environment, put it after `--`"
        )));
    }
    Ok(address)
}

pub async fn run_task(run: &Run<'_>, name: &str) -> Result<Summary> {
    let address = &find(run, name).await?;
    let mut attempts = retry_on_conflict(RetryPolicy::STORE);
    while attempts.next().await {
        let state = run.stack.load_around(&[address.clone()].into()).await?;
        let record = state
            .records
            .get(address)
            .ok_or_else(|| Error::Conflict(format!("{address} has been deleted")))?;
        let applied = resolve::settled(&state, address).filter(|entry| {
            state.in_flight(address).is_none()
                && (schedule::is_scheduled(&entry.inputs)
                    || resolve::is_current(&*run.stack.kinds, &state, address))
        });
        let Some(entry) = applied else {
            if schedule::is_scheduled(&record.spec) {
                return Err(Error::Invalid(format!(
                    "{address} is not applied yet; run `trueup apply`"
                )));
            }
            // Its dependents wait for this run, so it is a step like that of an apply.
            return change::change(run, address.as_str(), &Edit::Retry, &Guard::default()).await;
        };
        let place = entry.places().remove(0);
        if let Some(why) =
            placement::unreachable_reason(&state, &place).filter(|_| !run.stack.here.is(&place))
        {
            return Err(Error::Failed(format!("{address} cannot run, because {why}")));
        }
        if run.stack.here.is(&place) && !schedule::is_scheduled(&entry.inputs) {
            check_agent_has_secrets(run.stack, entry).await?;
        }
        let (key, operation) = (keys::task_runs(address), run.session.lease());
        let stored = store::read::<TaskRuns>(run.store(), &key).await?;
        let mut runs = stored.as_ref().map(|it| it.value.clone()).unwrap_or_default();
        if let Some(other) =
            runs.running().next().filter(|_| !runs.has_room(schedule::may_overlap(&entry.inputs)))
        {
            return Err(Error::Conflict(format!(
                "run {} of {address} is still going, started by {} at {} UTC; `trueup run {} --cancel` stops it",
                other.number,
                other.by(),
                other.started,
                address.name()
            )));
        }
        let number = runs.add(
            place,
            Trigger::Operator { actor: run.stack.actor.clone(), operation },
            clock::now(),
        );
        let mut txn = Txn::default();
        txn.expect(keys::record(address), Some(record.revision));
        txn.expect(key.clone(), stored.map(|it| it.revision)).put(key, &runs);
        txn.put_leased(operation, keys::request(address, operation), &Ask::Look);
        if run.commit(txn.into()).await?.is_some() {
            run.describe(address.to_string());
            run.announce();
            return follow(run, address, number).await.map_err(Error::after_commit);
        }
    }
    Err(Error::Conflict(format!("{address} keeps being changed by others")))
}

/// An apply may have taken a secret from its shell, which the agent cannot see.
async fn check_agent_has_secrets(stack: &Stack, entry: &Entry) -> Result<()> {
    let vault = stack.vault(Reader::Agent).await?.with_applied_values(&entry.inputs);
    let revealed = revealed_inputs(stack.kinds.provider(task::KIND), &vault, &entry.inputs, false);
    revealed.map(drop).map_err(|why| {
        Error::Invalid(format!("{} would be run by the agent, and there {why}", entry.address))
    })
}

/// Waits for the operation's own run. Cancelling the operation, or its timeout, cancels the run.
async fn follow(run: &Run<'_>, address: &Address, number: u32) -> Result<Summary> {
    let (log, began) = (address.with_part(number), clock::now());
    run.progress.start(address, Action::Run);
    let waiting = timeout(run.limits.timeout.unwrap_or(Duration::MAX), wait(run, address, number));
    let waited = run.cancel.run_until_cancelled(waiting).await;
    let is_late = matches!(waited, Some(Err(_)));
    let ended = if let Some(Ok(ended)) = waited {
        ended?
    } else {
        mark_cancelled(run, address, Some(number)).await?;
        wait(run, address, number).await?
    };
    let mut summary = Summary { message: log.to_string(), ..Summary::default() };
    summary.touched.insert(address.clone());
    let error = match &ended {
        Ok(ended) => ended.end.as_ref().and_then(|end| end.error.as_ref()).map(|why| {
            let by = ended.cancelled_by.as_ref().map(|actor| {
                if is_late {
                    "; it took longer than --timeout".to_owned()
                } else {
                    format!("; {actor} asked for that")
                }
            });
            format!(
                "run {number} {why}{} (see `trueup logs '{}'`)",
                by.unwrap_or_default(),
                log.short()
            )
        }),
        Err(why) => Some(why.clone()),
    };
    let started =
        ended.ok().as_ref().and_then(status::took).map_or(began, |took| clock::now() - took);
    let state = if error.is_some() { StepState::Failed } else { StepState::Done };
    run.progress.forget(address);
    run.progress.log(StepReport::running(address.clone(), Action::Run, started).ended(
        state,
        clock::now(),
        error.clone(),
    ));
    match error {
        Some(error) => summary.fail(address, error),
        None => summary.ran = 1,
    }
    Ok(summary)
}

/// Returns the run once it has ended, or why its end cannot be known.
async fn wait(run: &Run<'_>, address: &Address, number: u32) -> Result<Result<TaskRun, String>> {
    let ranges = [Range::Key(keys::task_runs(address)), Range::prefix(keys::PRESENCES)];
    let mut mirror = Mirror::open(run.store(), &ranges).await?;
    loop {
        let state: &State = &mirror.state;
        let runs = state.task_runs.get(address).into_iter().flat_map(|it| &it.value.runs);
        let Some(own) = runs.into_iter().find(|it| it.number == number) else {
            return Ok(Err(format!("run {number} is no longer on record")));
        };
        if own.end.is_some() {
            return Ok(Ok(own.clone()));
        }
        if run.stack.here.is(&own.place) {
            run.stack.start_agent().await.map_err(Error::Failed)?;
        } else if let Some(why) = placement::unreachable_reason(state, &own.place) {
            return Ok(Err(format!("the result of run {number} is not known, because {why}")));
        }
        timeout(AGENT_CHECK_INTERVAL, mirror.advance()).await.unwrap_or(Ok(false))?;
    }
}

/// Asks the agent to stop the run with this number, or all runs. Returns their numbers.
async fn mark_cancelled(run: &Run<'_>, address: &Address, only: Option<u32>) -> Result<Vec<u32>> {
    let (key, mut attempts) = (keys::task_runs(address), retry_on_conflict(RetryPolicy::STORE));
    while attempts.next().await {
        let Some(mut stored) = store::read::<TaskRuns>(run.store(), &key).await? else {
            return Ok(Vec::new());
        };
        let mut numbers = Vec::new();
        for own in stored
            .value
            .runs
            .iter_mut()
            .filter(|it| it.end.is_none() && only.is_none_or(|only| only == it.number))
        {
            own.cancelled_by.get_or_insert_with(|| run.stack.actor.clone());
            numbers.push(own.number);
        }
        let mut txn = Txn::default();
        txn.expect(key.clone(), Some(stored.revision)).put(key.clone(), &stored.value);
        if numbers.is_empty() || run.commit(txn.into()).await?.is_some() {
            return Ok(numbers);
        }
    }
    Err(Error::Conflict(format!("{address} keeps being changed by others")))
}

pub async fn cancel_runs(run: &Run<'_>, name: &str) -> Result<Summary> {
    let address = &find(run, name).await?;
    let numbers = mark_cancelled(run, address, None).await?;
    if numbers.is_empty() {
        return Err(Error::Invalid(format!("{address} has no run in progress")));
    }
    let message = format!("{address}: cancelled {}", text::counted(numbers.len(), "run"));
    let mut summary = Summary { message: message.clone(), ..Summary::default() };
    summary.touched.insert(address.clone());
    run.describe(message);
    run.announce();
    for number in numbers {
        if let Some(Err(why)) =
            run.cancel.run_until_cancelled(wait(run, address, number)).await.transpose()?
        {
            summary.fail(address, why);
        }
    }
    Ok(summary)
}
