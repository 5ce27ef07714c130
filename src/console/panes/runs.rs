//! The runs that an agent has made of a task, for the Detail tab.

use super::{page::Page, symbols};
use crate::{
    console::state::{Console, Pane},
    kinds::task::{schedule, status},
    model::{Record, task_runs::TaskRun, text},
    render::Severity,
};

/// How many runs are listed while the pane does not have the focus.
const FEW_RUNS: usize = 5;

pub fn fill(page: &mut Page, console: &Console, record: &Record) {
    let address = &record.address;
    if let Some(schedule) = schedule::describe(&record.spec) {
        let next = status::next_due(&console.store, address)
            .map(|due| format!("next in {}, at {due} UTC", text::age(due.since(console.time()))));
        let next = next.or(schedule::is_paused(&record.spec).then(|| "paused".to_owned()));
        page.paragraph(
            Severity::Plain,
            &format!("{schedule}{}", next.map(|it| format!(" · {it}")).unwrap_or_default()),
        );
    }
    let Some(all) = console.store.task_runs.get(address) else { return };
    let most =
        if console.focus == Pane::Detail { all.runs.len() } else { FEW_RUNS.max(page.height / 3) };
    for run in all.runs.iter().rev().take(most) {
        line(page, console, address.name(), run);
        if let Some(remark) = status::run_remark(run) {
            page.paragraph(Severity::Warning, &format!("  {remark}"));
        }
    }
}

fn line(page: &mut Page, console: &Console, name: &str, run: &TaskRun) {
    let (severity, sign) = match &run.end {
        None => (Severity::Busy, symbols::spinner(console.time())),
        Some(_) if run.has_succeeded() => (Severity::Good, '✓'),
        Some(_) if run.failure().is_some() => (Severity::Bad, '✗'),
        Some(_) => (Severity::Faint, '·'),
    };
    let code = run.end.as_ref().and_then(|end| end.exit_code);
    let result = code.map_or_else(|| run.word().to_owned(), |code| format!("exit {code}"));
    let took = status::took(run).or(run.end.is_none().then(|| console.time().since(run.started)));
    page.line(|row| {
        row.text(severity, format!("{sign} "))
            .cell(Severity::Plain, format!("{name}[{}]", run.number), name.len().min(16) + 8)
            .cell(severity, result, 10)
            .number(Severity::Plain, took.map(text::brief).unwrap_or_default(), 7)
            .number(Severity::Faint, format!("{} ago", console.age(run.started)), 9)
            .gap(2)
            .fitting(Severity::Faint, run.by())
    });
}
