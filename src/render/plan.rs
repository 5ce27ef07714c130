//! Formats the steps of a plan.

use serde_json::Value;

use super::{
    diff::{change, shown},
    severity::Severity,
};
use crate::{
    engine::{Cause, Step},
    model::{Action, Author, Difference, fields, place::ON, text},
};

pub fn last_deploys(apply: Option<&Author>, rollback: Option<&Author>) -> Vec<String> {
    let rendered = |(what, author): (&str, Option<&Author>)| {
        let Author { actor, at, operation, .. } = author?;
        Some(format!("{what} by {actor} at {at} UTC (operation {})", operation.short()))
    };
    [("Last applied", apply), ("Rolled back since", rollback)]
        .into_iter()
        .filter_map(rendered)
        .collect()
}

fn remarks(step: &Step, is_copied_to_hosts: bool) -> Vec<String> {
    let why = match (step.cause, &step.rename) {
        _ if step.old_copy && step.found => {
            "stops managing the old resource, which was adopted and is kept".to_owned()
        }
        _ if step.old_copy => "left over from a replacement".to_owned(),
        (Cause::RolledBack, _) => "not run again".to_owned(),
        (Cause::Scheduled, _) => "not run now; the agent runs it".to_owned(),
        _ if step.action == Action::Record => "only the record changes".to_owned(),
        (Cause::LetGo, Some(successor)) => format!("stops managing it; {successor} takes it over"),
        (_, Some(former)) => format!("taken over from {former}"),
        (Cause::Edit, _) => String::new(),
        (Cause::LetGo, _) if step.found => {
            "stops managing it; the resource was adopted and is kept".to_owned()
        }
        (Cause::LetGo, _) => "stops managing it; the resource is external".to_owned(),
        (Cause::Drift, _) if step.action == Action::Create => "the resource is missing".to_owned(),
        (Cause::Drift, _) => "drift".to_owned(),
        (Cause::Recheck, _) => {
            "created again if it goes with a dependency that is replaced".to_owned()
        }
        (Cause::Retry, _) => "retry after a failure".to_owned(),
        (Cause::InFlight, _) => "a step is running or was interrupted".to_owned(),
        (Cause::Undecided, _) => "a step was interrupted; run `trueup state resolve`".to_owned(),
    };
    let order = (step.action == Action::Replace).then(|| {
        let first = match (step.delete_first, step.loses_data) {
            (true, true) => "the old one is deleted first, with all its data",
            (true, false) => "the old one is deleted first",
            (false, true) => {
                "the new one is created first, and the old one is then deleted with all its data"
            }
            (false, false) => "the new one is created first",
        };
        first.to_owned()
    });
    let forced = (!step.forced_by.is_empty() && step.action == Action::Replace)
        .then(|| format!("{} cannot change in place", text::listed(&step.forced_by)));
    let moves = (step.loses_data && step.action != Action::Replace)
        .then(|| "what trueup created there is deleted and recreated".to_owned());
    let is_unsure =
        !step.certain && matches!(step.action, Action::Run | Action::Update | Action::Replace);
    let unsure = is_unsure.then(|| "if its inputs change".to_owned());
    let edited = |field| step.edits.iter().find(|edit| edit.field == field);
    let left = edited(ON).filter(|_| is_copied_to_hosts || step.delete_first).and_then(|on| {
        let hosts = |side: &Option<Value>| {
            side.as_ref().and_then(Value::as_array).cloned().unwrap_or_default()
        };
        let left = hosts(&on.from).into_iter().filter(|host| !hosts(&on.to).contains(host));
        let left = text::listed(left.map(|host| fields::show(&host)));
        (!left.is_empty()).then(|| format!("deleted on {left}"))
    });
    let stops = edited("state").is_some_and(|it| it.to == Some("stopped".into()))
        || edited("instances").is_some_and(|it| it.to == Some(0.into()));
    let stops =
        (stops && step.action == Action::Update).then(|| "its instances are stopped".to_owned());
    let rotated = step.rotated.iter().map(|name| format!("secret {name} has changed"));
    let problem = step.problem.iter().map(|problem| format!("will fail: {problem}"));
    [why]
        .into_iter()
        .chain(unsure)
        .chain(forced)
        .chain(order)
        .chain(moves)
        .chain(left)
        .chain(stops)
        .chain(rotated)
        .chain(problem)
        .filter(|remark| !remark.is_empty())
        .collect()
}

/// Formats a step. `is_copied_to_hosts` means that each host has its own copy of the resource.
pub fn step_lines(step: &Step, is_copied_to_hosts: bool) -> Vec<(Severity, String)> {
    let (severity, sign) = match step.action {
        Action::Create => (Severity::Good, '+'),
        Action::Delete => (Severity::Bad, '-'),
        Action::Replace => (Severity::Warning, '±'),
        Action::Read | Action::Import => (Severity::Busy, '<'),
        Action::Run | Action::Pull | Action::Build => (Severity::Busy, '>'),
        Action::Update | Action::Resume | Action::Record => (Severity::Warning, '~'),
    };
    let why = match remarks(step, is_copied_to_hosts).join("; ") {
        none if none.is_empty() => none,
        remarks => format!(" ({remarks})"),
    };
    let mut lines =
        vec![(severity, format!("{sign} {:<7} {}{why}", step.action.name(), step.address))];
    for edit @ Difference { field, from, to } in &step.edits {
        let rendered = match step.action {
            Action::Read if step.cause == Cause::Drift => change(Severity::Faint, "drift", edit),
            action
                if from.is_none()
                    && (matches!(action, Action::Create | Action::Read | Action::Run)
                        || step.cause == Cause::Scheduled) =>
            {
                vec![(Severity::Faint, format!("    {field} = {}", shown(to.as_ref(), 0)))]
            }
            _ if from == to => vec![(
                Severity::Faint,
                format!("    {field} (secret rotated): {}", shown(to.as_ref(), 0)),
            )],
            _ => change(Severity::Faint, "edit", edit),
        };
        lines.extend(rendered);
    }
    lines.extend(step.repairs.iter().flat_map(|drift| change(Severity::Plain, "drift", drift)));
    lines
}
