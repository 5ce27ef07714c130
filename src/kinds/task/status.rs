//! What a task's runs say about it.

use std::time::Duration;

use super::{LastRun, schedule};
use crate::{
    engine::resolve,
    kinds::{Remark, When, condition::Condition},
    model::{
        Address, Timestamp,
        task_runs::{TaskRun, Trigger},
        text,
    },
    store::State,
};

/// The result of a task's last run, who started it, and when it ended.
pub type Latest = (String, String, Timestamp);

fn agents_runs<'a>(state: &'a State, address: &Address) -> &'a [TaskRun] {
    state.task_runs.get(address).map_or(&[], |all| &all.value.runs)
}

/// Returns the last success, whether an apply or an agent ran it.
pub fn last_success(state: &State, address: &Address) -> Option<LastRun> {
    let of_agent =
        agents_runs(state, address).iter().filter(|run| run.has_succeeded()).filter_map(|run| {
            let end = run.end.as_ref()?;
            Some(LastRun { by: run.by().to_owned(), at: end.at, took_ms: end.took_ms })
        });
    resolve::settled(state, address)
        .and_then(LastRun::of)
        .into_iter()
        .chain(of_agent)
        .max_by_key(|run| run.at)
}

/// Returns the reason, the author and the time of the last failure, if no success came after it.
pub fn last_failure(state: &State, address: &Address) -> Option<Latest> {
    let of_apply = state.entry(address).and_then(|entry| entry.value.runs.failed.clone());
    of_apply.map(|it| (it.reason, it.owner.actor, it.at)).or_else(|| {
        let run = state.task_runs.get(address)?.last_result()?;
        let (why, at) = (run.failure()?, run.end.as_ref()?.at);
        let is_latest = last_success(state, address).is_none_or(|success| success.at <= at);
        is_latest.then(|| (format!("run {} {why}", run.number), run.by().to_owned(), at))
    })
}

pub fn latest_run(state: &State, address: &Address) -> Option<Latest> {
    let failed = last_failure(state, address).map(|(_, by, at)| ("failed".to_owned(), by, at));
    failed.or_else(|| last_success(state, address).map(|run| (run.describe(), run.by, run.at)))
}

/// Returns the condition that the agent's runs give a task.
pub fn condition(state: &State, address: &Address) -> Option<Condition> {
    let running = || agents_runs(state, address).iter().filter(|run| run.end.is_none());
    if let Some(run) = running().find(|run| run.is_overdue) {
        let skipped = text::counted(run.skipped as usize, "due time");
        return Some(Condition::Unhealthy(format!(
            "run {} has been going since {} UTC, and has held up {skipped}; `trueup run {} --cancel` stops it",
            run.number,
            run.started,
            address.name()
        )));
    }
    let is_paused = state.records.get(address).is_some_and(|it| schedule::is_paused(&it.spec));
    match last_failure(state, address) {
        _ if is_paused && running().next().is_none() => Some(Condition::Stopped),
        Some((why, ..)) if !is_paused => Some(Condition::Failed(why)),
        _ => running().next().map(|_| Condition::Changing(crate::model::Action::Run)),
    }
}

/// Returns the next due time, once an agent has taken up the current schedule.
pub fn next_due(state: &State, address: &Address) -> Option<Timestamp> {
    state.records.get(address).filter(|record| !schedule::is_paused(&record.spec))?;
    state.task_runs.get(address)?.next_due
}

pub fn summary(state: &State, address: &Address) -> Remark {
    let running = agents_runs(state, address).iter().find(|run| run.end.is_none());
    match (running, next_due(state, address), last_success(state, address)) {
        (Some(run), ..) => ("started".to_owned(), Some(When::Past(run.started))),
        (_, Some(due), _) => ("next run".to_owned(), Some(When::Future(due))),
        (.., Some(run)) => ("ran".to_owned(), Some(When::Past(run.at))),
        _ => ("never ran".to_owned(), None),
    }
}

/// Returns what was missed before a run, or skipped because of it.
pub fn run_remark(run: &TaskRun) -> Option<String> {
    let missed = match run.trigger {
        Trigger::Schedule { due, missed: missed @ 1.. } => {
            let more = if missed == schedule::MOST_MISSED { "at least " } else { "" };
            Some(format!(
                "makes up for {more}{} since {due} UTC",
                text::counted(missed as usize, "missed run")
            ))
        }
        _ => None,
    };
    let skipped = (run.skipped > 0)
        .then(|| format!("{} skipped meanwhile", text::counted(run.skipped as usize, "due time")));
    missed.into_iter().chain(skipped).reduce(|all, next| format!("{all}; {next}"))
}

/// Returns how long a finished run took.
pub fn took(run: &TaskRun) -> Option<Duration> {
    Some(Duration::from_millis(run.end.as_ref()?.took_ms?))
}
