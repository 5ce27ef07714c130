//! Draws an operation's heading in Steps: its status, its subject and who started it.

use super::{
    row::{Row, elided},
    symbols,
};
use crate::{
    console::{
        settings::Role,
        state::{Console, step_groups::Group},
    },
    model::{Ending, Operation, Outcome, StepState, Verb, text::brief},
    render::{self, Severity},
};

/// The minimum width for reserving space for the name of whoever started the operation.
const ROOM_FOR_A_NAME: usize = 28;

fn look(console: &Console, group: &Group) -> (Severity, char) {
    let (operation, spinner) = (group.operation, symbols::spinner(console.time()));
    match &operation.ending {
        _ if operation.verb == Verb::Agent && !group.is_moving() => (Severity::Faint, '·'),
        None if is_asking(console, operation) => (Severity::Warning, '?'),
        None if operation.cancelled => (Severity::Warning, spinner),
        None => (Severity::Busy, spinner),
        Some(ending) => render::step_style(match ending.outcome {
            Outcome::Done => StepState::Done,
            Outcome::Differs => StepState::Noted,
            Outcome::Cancelled => StepState::Skipped,
            Outcome::Failed | Outcome::Undecided => StepState::Failed,
        }),
    }
}

fn is_asking(console: &Console, operation: &Operation) -> bool {
    console.job_of(operation.id).is_some_and(|(&job, _)| console.is_asking(job))
}

/// Returns the heading's text. A long name is shortened so that the outcome stays visible.
fn heading_text(console: &Console, operation: &Operation, room: usize) -> String {
    let subject = &operation.subject;
    let object = subject.split(' ').next().unwrap_or_default();
    let remarked = |remark| format!("{subject} {remark}").trim_start().to_owned();
    match &operation.ending {
        None if is_asking(console, operation) => remarked("is waiting for confirmation"),
        None if operation.cancelled => remarked("is being cancelled"),
        None => subject.clone(),
        Some(Ending { message, .. }) if message.contains(subject) => {
            message.replacen(object, &elided(object, room / 2), 1)
        }
        Some(Ending { message, .. }) => format!("{}: {message}", elided(subject, room / 2)),
    }
}

/// Draws the heading. For the selected operation, the pointer replaces the status symbol.
pub fn heading(row: Row, console: &Console, group: &Group, is_chosen: bool) -> Row {
    let Operation { verb, actor, started, ending, .. } = group.operation;
    let (severity, sign) = look(console, group);
    let row = row.text(
        Role::Strong(severity),
        format!("{} {} ", if is_chosen { '▸' } else { sign }, verb.name()),
    );
    let ago = (!group.is_moving()).then(|| format!("{} ago", console.age(group.latest())));
    if *verb == Verb::Agent {
        return row.text(Severity::Faint, "background work").aside(ago);
    }
    let user = actor.split('@').next().unwrap_or_default();
    let kept = if row.left() < ROOM_FOR_A_NAME { 0 } else { user.len().min(12) + 2 };
    let heading_text = Row::new(row.left() - kept)
        .text(Role::Strong(Severity::Plain), heading_text(console, group.operation, row.left()));
    let took = brief(ending.as_ref().map_or(console.time(), |ending| ending.at).since(*started));
    let shorter = [format!("{took} · {actor}"), format!("{took} · {user}"), user.to_owned()];
    row.join(heading_text)
        .aside(ago.map(|ago| format!("{took} · {ago} · {actor}")).into_iter().chain(shorter))
}
