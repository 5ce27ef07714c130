//! Pane 2: staged counts, interrupted steps, and all operations with their steps.

use std::time::Duration;

use super::{
    heading::heading,
    page::{Page, Scroll},
    row::{Row, wrap_within},
    staged, symbols,
};
use crate::{
    console::{
        settings::Role,
        state::{
            Console, Pane,
            step_groups::{self, Group},
        },
    },
    model::{
        Action, Stage, StepReport, StepState, Timestamp, Verb,
        text::{age, brief},
    },
    render::{self, Severity},
};

const INTERRUPTED_SHOWN: usize = 3;
/// The number of steps shown for an operation that is not the latest, running or selected.
const STEPS_PER_OLD_OPERATION: usize = 3;
/// The most lines for a note that does not fit next to its step.
const NOTE_LINES: usize = 2;
const STATUS: usize = 12;
const TIME: usize = 6;

pub fn page(console: &Console, size: (usize, usize)) -> Page {
    let groups = step_groups::groups(console);
    let chosen = groups.iter().position(|it| Some(it.operation.id) == console.chosen_operation);
    let moving = groups.iter().filter(|group| group.is_moving()).count();
    let scroll = chosen.filter(|&at| at > 0).map_or(Scroll::Line(0), Scroll::Item);
    Page::of(size, scroll, |page| {
        for (address, &count) in &console.staged {
            staged::preview(page, console, address, count);
        }
        interrupted(page, console);
        let free = page.height.saturating_sub(page.length);
        for (at, group) in groups.iter().enumerate() {
            let room = match at {
                _ if Some(at) == chosen => page.height.saturating_sub(3),
                _ if group.is_moving() => (free / moving).saturating_sub(3).max(2),
                0 if group.operation.verb != Verb::Agent => (free / 2).max(STEPS_PER_OLD_OPERATION),
                _ => STEPS_PER_OLD_OPERATION,
            };
            page.begin_item();
            fill(page, console, group, room.max(1), Some(at) == chosen);
        }
        if page.length == 0 {
            page.paragraph(
                Severity::Faint,
                "No steps yet. Steps from all consoles and commands appear here as they run.",
            );
        }
    })
}

fn interrupted(page: &mut Page, console: &Console) {
    let all = &console.listing.interrupted;
    for address in all.iter().take(INTERRUPTED_SHOWN) {
        let Some(step) =
            console.store.in_flight(address).and_then(|entry| entry.value.step.as_ref())
        else {
            continue;
        };
        page.line(|row| {
            let row = row.text(
                Role::Strong(Severity::Bad),
                format!("✗ interrupted {} ", step.status.action().name()),
            );
            let (by, advice) =
                (&step.owner.actor, format!("select it, press {}", console.key_for("confirm")));
            row.text(Role::Strong(Severity::Plain), address.as_str()).aside([
                format!("{by} · {advice}"),
                advice,
                format!("{} on it", console.key_for("confirm")),
            ])
        });
    }
    if let Some(more @ 1..) = all.len().checked_sub(INTERRUPTED_SHOWN) {
        page.line(|row| row.text(Severity::Bad, format!("  and {more} more interrupted")));
    }
}

/// Draws an operation with at most `room` steps. Running steps leave some of that room for steps
/// with problems.
fn fill(page: &mut Page, console: &Console, group: &Group, room: usize, is_chosen: bool) {
    let (operation, now) = (group.operation, console.time());
    page.line(|row| {
        heading(row, console, group, is_chosen).select(is_chosen, console.focus == Pane::Steps)
    });
    if let Some(stage) = operation
        .stage
        .filter(|stage| stage.total > 1 && stage.done < stage.total && operation.ending.is_none())
    {
        // Other steps do not predict how long a task or a canary takes.
        let can_estimate =
            group.active.iter().all(|step| step.action != Action::Run && !step.waits_for_canary());
        page.line(|row| bar(row, stage, now, can_estimate));
    }
    // Hide a step on a whole record once the agent's steps on its parts are shown.
    let mut active = group.active.clone();
    active.retain(|step| {
        step.address.part().is_some()
            || !group
                .active
                .iter()
                .any(|it| it.address.part().is_some() && it.address.is_within(&step.address))
    });
    let problems = group.ended.iter().filter(|step| step_groups::has_problem(step)).count();
    let in_flight = active.len().min(room - problems.min(room / 2));
    let ended = group.ended.len().min(room - in_flight);
    let shown: Vec<_> = active[..in_flight].iter().chain(&group.ended[..ended]).collect();
    let longest = shown.iter().map(|step| step.address.as_str().len() + 1).max().unwrap_or(0);
    let name =
        longest.max(20).min(page.width.saturating_sub(2 + STATUS + TIME).max(page.width / 2));
    for step in shown {
        step_lines(page, console, step, name);
    }
    let more = [
        (active.len() - in_flight, "running"),
        (group.ended.len() - ended + group.forgotten, "finished"),
    ];
    let more: Vec<_> = more
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, word)| format!("{count} more {word}"))
        .collect();
    if !more.is_empty() {
        page.line(|row| row.gap(4).text(Severity::Faint, more.join(", ")));
    }
}

fn bar(row: Row, stage: Stage, now: Timestamp, can_estimate: bool) -> Row {
    let (rate, digits) = (stage.rate(now), stage.total.to_string().len());
    let left =
        Duration::try_from_secs_f64(f64::from(stage.total.saturating_sub(stage.done)) / rate);
    let left = left.ok().filter(|left| can_estimate && !left.is_zero());
    let left = left
        .map(|left| format!("~{} left", age(left.saturating_add(Duration::from_secs(1)))))
        .unwrap_or_default();
    let rate = if rate >= 10.0 { format!("{rate:.0}") } else { format!("{rate:.1}") };
    let figures = format!(" {:>digits$}/{} {rate:>4}/s {left:<9}", stage.done, stage.total);
    let length = row.left().saturating_sub(2 + figures.len()).min(48);
    let filled = (length * stage.done as usize / stage.total as usize).min(length);
    let row = row
        .gap(2)
        .text(Severity::Busy, "█".repeat(filled))
        .text(Severity::Faint, "░".repeat(length - filled));
    row.text(Severity::Plain, figures.trim_end())
}

/// Draws a step. An important note goes below the step if it does not fit next to it.
fn step_lines(page: &mut Page, console: &Console, step: &StepReport, name: usize) {
    let (now, (severity, sign)) = (console.time(), render::step_style(step.state));
    let sign = if step.state == StepState::Running { symbols::spinner(now) } else { sign };
    let note = step.note.as_deref().unwrap_or_default();
    let role = if severity >= Severity::Warning { severity } else { Severity::Faint };
    let beside = page.width.saturating_sub(2 + STATUS + name + TIME + 1);
    let is_output = step.state == StepState::Running
        && matches!(step.action, Action::Run | Action::Pull | Action::Build);
    let matters = step_groups::has_problem(step) || step.state == StepState::Waiting || is_output;
    let is_under = matters
        && note.len() + "try 10, ".len() * usize::from(step.state == StepState::Failed) > beside
        && page.width >= 30;
    page.line(|row| {
        let row = row.gap(2).cell(severity, format!("{sign} {}", step.word()), STATUS);
        let row = row.column(name, |cell| cell.name(Severity::Plain, step.address.as_str(), 0));
        let attempt =
            if step.state == StepState::Skipped { 1 } else { step_groups::attempt(console, step) };
        let time = brief(step.ended.unwrap_or(now).since(step.started));
        let mut row = match attempt {
            2.. if row.left() < 2 * TIME + 1 => {
                return row.fitting(Severity::Warning, format!("try {attempt}"));
            }
            _ if row.left() < TIME => return row,
            _ => row.number(Severity::Faint, time, TIME).gap(1),
        };
        if attempt > 1 {
            row = row.text(Severity::Warning, format!("try {attempt} "));
        }
        if is_under {
            row
        } else if row.left() < 8 {
            row.fitting(role, note)
        } else {
            row.text(role, note)
        }
    });
    if is_under {
        let lines = wrap_within(note, page.width - 4, NOTE_LINES);
        for line in lines.iter().filter(|line| !line.is_empty()) {
            page.line(|row| row.gap(4).text(role, line));
        }
    }
}
