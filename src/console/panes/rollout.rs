//! Draws a service's rollout, with its two versions side by side, and its autoscaler.

use super::{page::Page, row::Row};
use crate::{
    console::{settings::Role, state::Console},
    model::{Address, Record},
    ops::{AutoscalerView, RolloutView},
    render::{Severity, traffic},
};

/// The width of each column under [`RolloutView::HEADINGS`], and the order in which they are chosen
/// while there is room.
const WIDTHS: [usize; 6] = [10, 9, 7, 7, 8, 8];
const MOST_TELLING: [usize; 6] = [1, 2, 5, 4, 3, 0];

pub fn versions(page: &mut Page, console: &Console, service: &Address) {
    let Some(rollout) = RolloutView::of(&console.store, service) else { return };
    let failure = console.listing.condition(service).and_then(|it| it.detail());
    if !failure.is_some_and(|it| it.contains(&rollout.message)) {
        page.paragraph(rollout.severity, &rollout.message);
    }
    let both = [&rollout.old, &rollout.new];
    let name = both.iter().map(|it| it.version.len()).fold(9, usize::max).min(page.width / 3) + 1;
    let mut used = name;
    let fits = |&at: &usize| {
        used += WIDTHS[at];
        used <= page.width
    };
    let mut columns: Vec<_> = MOST_TELLING.into_iter().take_while(fits).collect();
    columns.sort_unstable();
    let heading =
        |row: Row, &at: &usize| row.number(Severity::Faint, RolloutView::HEADINGS[at], WIDTHS[at]);
    page.line(|row| columns.iter().fold(row.cell(Severity::Faint, "VERSION", name), heading));
    for version in both {
        let cells = version.cells();
        let cell = |row: Row, &at: &usize| {
            let severity = match at {
                _ if cells[at] == traffic::UNKNOWN => Severity::Faint,
                2 | 3 if version.errors > 0 => Severity::Bad,
                _ => Severity::Plain,
            };
            row.number(severity, &cells[at], WIDTHS[at])
        };
        page.line(|row| {
            columns
                .iter()
                .fold(row.cell(Role::Strong(Severity::Plain), &version.version, name), cell)
        });
    }
}

fn autoscaler_of(console: &Console, record: &Record) -> Option<AutoscalerView> {
    AutoscalerView::of(record, console.observed().report.loads.get(&record.address))
}

pub fn autoscaler(page: &mut Page, console: &Console, record: &Record) {
    if let Some(own) = autoscaler_of(console, record) {
        page.paragraph(own.severity, &format!("autoscaler: {}", own.message));
    }
}

/// Returns the word for a service's row that says who sets its count.
pub fn autoscaler_word(console: &Console, record: &Record) -> Option<(Severity, &'static str)> {
    let own = autoscaler_of(console, record)?;
    let severity = if own.severity == Severity::Warning { own.severity } else { Severity::Faint };
    Some((severity, if own.paused_by.is_some() { "paused" } else { "auto" }))
}
