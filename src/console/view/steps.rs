//! Pane 2: everyone's operations with their progress, the steps in flight, and what has just ended.

use std::{cmp::Reverse, time::Duration};

use ratatui::text::Line;

use super::{
    row::{Row, wrap},
    theme,
};
use crate::{
    console::state::Console,
    model::{
        Operation, Outcome, Stage, StepReport, StepState, Timestamp, Verb,
        text::{age, brief},
    },
    ops::{self, Tone},
};

/// How far back the pane can be scrolled.
const LONGEST: usize = 200;

enum Past<'a> {
    Step(&'a StepReport),
    Operation(&'a Operation),
}

pub fn lines(console: &Console, width: usize, height: usize) -> Vec<Line<'static>> {
    let mut operations = console.operations();
    operations.sort_by_key(|operation| {
        Reverse((
            operation.ending.as_ref().map_or(Timestamp(u64::MAX), |e| e.at),
            operation.started,
        ))
    });
    let asked = || operations.iter().copied().filter(|operation| operation.verb != Verb::Agent);
    // With none running, the latest keeps its place, so that its result can be read there.
    let running = asked().filter(|operation| operation.ending.is_none()).count();
    let pinned: Vec<_> = asked().take(running.clamp(1, (height / 4).max(1))).collect();

    let mut active: Vec<_> = operations.iter().flat_map(|operation| &operation.active).collect();
    active.sort_by_key(|step| {
        (
            step.state == StepState::Waiting,
            console.kinds.rank(&step.address),
            &step.address,
            step.note.is_none(),
        )
    });
    active.dedup_by_key(|step| &step.address);

    let mut past = Vec::new();
    for operation in &operations {
        past.extend(
            operation.recent.iter().filter_map(|step| Some((step.ended?, Past::Step(step)))),
        );
    }
    past.extend(
        asked().skip(pinned.len()).filter_map(|operation| {
            Some((operation.ending.as_ref()?.at, Past::Operation(operation)))
        }),
    );
    past.reverse();
    past.sort_by_key(|(at, what)| (Reverse(*at), matches!(what, Past::Step(_))));
    past.truncate(LONGEST);

    let mut lines = Vec::new();
    for operation in pinned {
        lines.push(heading(operation, console.now, width));
        let now = operation.ending.as_ref().map_or(console.now, |ending| ending.at);
        lines.extend(
            operation
                .stage
                .filter(|stage| stage.total > 1)
                .map(|stage| bar(stage, now, operation.ending.is_none(), width)),
        );
    }
    let recent = past
        .iter()
        .take(height)
        .filter_map(|(_, what)| if let Past::Step(step) = what { Some(*step) } else { None });
    let name = active
        .iter()
        .copied()
        .chain(recent)
        .map(|step| step.address.as_str().len() + 1)
        .max()
        .unwrap_or(0);
    let name = name.max(21).min(width.saturating_sub(17));
    // Steps in flight leave room for the results that they produce.
    let room = (height.saturating_sub(lines.len() + past.len().min(height / 3))).max(2);
    let shown = if active.len() > room { room - 1 } else { active.len() };
    lines.extend(active[..shown].iter().map(|step| step_line(step, console.now, name, width)));
    if shown < active.len() {
        lines.push(
            Row::new(width)
                .text(Tone::Faint, format!("  and {} more in flight", active.len() - shown))
                .line(),
        );
    }
    lines.extend(past.iter().map(|(_, what)| match what {
        Past::Step(step) => step_line(step, console.now, name, width),
        Past::Operation(operation) => heading(operation, console.now, width),
    }));
    if lines.is_empty() {
        return wrap(
            Tone::Faint,
            "No steps yet. Those of every console and command appear here as they run.",
            width,
        );
    }
    lines
}

fn heading(operation: &Operation, now: Timestamp, width: usize) -> Line<'static> {
    let (tone, sign, said, time) = match &operation.ending {
        None => (
            Tone::Busy,
            theme::spinner(now),
            &operation.subject,
            brief(now.since(operation.started)),
        ),
        Some(ending) => {
            let (tone, sign) = ops::step_look(match ending.outcome {
                Outcome::Done => StepState::Done,
                Outcome::Differs => StepState::Noted,
                Outcome::Cancelled => StepState::Skipped,
                Outcome::Failed | Outcome::Undecided => StepState::Failed,
            });
            (tone, sign, &ending.message, brief(ending.at.since(operation.started)))
        }
    };
    let row = Row::new(width)
        .styled(theme::strong(tone), format!("{sign} {} ", operation.verb.name()))
        .styled(theme::strong(Tone::Plain), said);
    let by = format!("{time} · {}", operation.actor);
    let by = if by.len() + 1 < row.left() { by } else { time };
    row.flush_right(Row::new(width).text(Tone::Faint, by)).line()
}

fn bar(stage: Stage, now: Timestamp, running: bool, width: usize) -> Line<'static> {
    let (rate, digits) = (stage.rate(now), stage.total.to_string().len());
    let left =
        Duration::try_from_secs_f64(f64::from(stage.total.saturating_sub(stage.done)) / rate)
            .ok()
            .filter(|left| running && !left.is_zero());
    let left =
        left.map(|left| format!("~{}", age(left + Duration::from_secs(1)))).unwrap_or_default();
    let figures = format!(" {:>digits$}/{} {rate:>4.0}/s {left:<5}", stage.done, stage.total);
    let length = width.saturating_sub(2 + figures.len()).min(48);
    let filled = (length * stage.done as usize / stage.total as usize).min(length);
    let tone = if running { Tone::Busy } else { Tone::Faint };
    let row = Row::new(width)
        .gap(2)
        .text(tone, "█".repeat(filled))
        .text(Tone::Faint, "░".repeat(length - filled));
    row.text(if running { Tone::Plain } else { Tone::Faint }, figures).line()
}

fn step_line(step: &StepReport, now: Timestamp, name: usize, width: usize) -> Line<'static> {
    let (tone, sign) = ops::step_look(step.state);
    let sign = if step.state == StepState::Running { theme::spinner(now) } else { sign };
    let time = if step.state == StepState::Waiting {
        String::new()
    } else {
        brief(step.ended.unwrap_or(now).since(step.started))
    };
    let row = Row::new(width).cell(tone, format!("{sign} {}", step.status()), 11).cell(
        Tone::Plain,
        step.address.as_str(),
        name,
    );
    let row = row.number(Tone::Faint, time, 6).gap(1);
    let note = step.note.as_deref().filter(|_| row.left() >= 6).unwrap_or_default();
    row.text(if tone >= Tone::Warning { tone } else { Tone::Faint }, note).line()
}
