//! Pane 1: the records, and where each stands. Only the visible rows are built.

use ratatui::text::Line;
use serde_json::Value;

use super::{
    reconcile,
    row::{Row, wrap},
    theme,
};
use crate::{
    console::{
        Opening,
        state::{Console, Pane},
    },
    model::{Address, Record},
    ops::{self, Condition, Tone},
    os::MANIFEST,
    providers::{balancer, route, service},
};

const STATE: usize = 12;
const NARROW_STATE: usize = 9;
const REVISION: usize = 7;

/// The first of `page` rows to show, so that the selected one is among them.
pub fn first_row(console: &Console, page: usize) -> usize {
    let position = console.position();
    let scrolled =
        console.scroll[Pane::Desired as usize].min(console.rows.len().saturating_sub(page));
    scrolled.min(position).max((position + 1).saturating_sub(page))
}

pub fn lines(console: &Console, width: usize, height: usize) -> Vec<Line<'static>> {
    if console.rows.is_empty() {
        let advice = match console.opening {
            Opening::Demo if console.running_jobs().next().is_some() => {
                "Applying the demo's manifest.".to_owned()
            }
            _ => format!(
                "Nothing is applied yet. Press a to see what {MANIFEST} would make, and to apply it."
            ),
        };
        return wrap(Tone::Faint, &advice, width);
    }
    let page = height.saturating_sub(1);
    let rows: Vec<_> = console.rows.iter().skip(first_row(console, page)).take(page).collect();
    let (state, revision) = if width >= 54 { (STATE, REVISION) } else { (NARROW_STATE, 0) };
    let shared = width.saturating_sub(2 + state + revision);
    let longest =
        rows.iter().map(|((_, address), _)| address.as_str().len() + 2).max().unwrap_or(0);
    let name = longest.max(shared.min(60) * 2 / 5).min(shared.saturating_sub(10));

    let header = Row::new(width).gap(2).cell(Tone::Faint, "ADDRESS", name).cell(
        Tone::Faint,
        "READY",
        shared - name,
    );
    let header = header
        .cell(Tone::Faint, "STATE", state)
        .flush_right(Row::new(revision).text(Tone::Faint, "REV"));
    let line = |((_, address), condition): (&(usize, Address), &Condition)| {
        let record = console.store.records.get(address);
        let is_selected = console.selected.as_ref() == Some(address);
        let mark = if console.marks.contains(address) { "*" } else { " " };
        let (kind, rest) = address.as_str().split_at(address.kind().len() + 1);
        let label =
            Row::new(name.saturating_sub(1)).text(Tone::Faint, kind).text(Tone::Plain, rest);
        let summary = Row::new((shared - name).saturating_sub(1));
        let summary = record.into_iter().fold(summary, |row, record| ready(console, record, row));
        let row = Row::new(width)
            .styled(theme::key(), if is_selected { "▸" } else { " " })
            .styled(theme::staged(), mark);
        let row = row.join(label).until(width - 2 - name).join(summary).until(state + revision);
        let row = row.text(condition.tone(), condition.word()).until(revision);
        let row = row.flush_right(
            Row::new(revision)
                .text(Tone::Faint, record.map(|r| r.revision.to_string()).unwrap_or_default()),
        );
        if is_selected {
            row.highlight(theme::selected(console.focus == Pane::Desired))
        } else {
            row
        }
        .line()
    };
    [header.line()].into_iter().chain(rows.into_iter().filter(|_| width > 2).map(line)).collect()
}

fn ready(console: &Console, record: &Record, row: Row) -> Row {
    let address = &record.address;
    match address.kind() {
        service::KIND => instances(console, record, row),
        route::KIND => {
            let reports = reconcile::reports(console, record);
            let good = reports
                .iter()
                .filter(|(_, report)| report.is_some_and(reconcile::is_in_sync))
                .count();
            let noun = if row.left() >= 14 { " balancers" } else { "" };
            row.text(Tone::Plain, format!("{good}/{}", reports.len())).text(Tone::Faint, noun)
        }
        balancer::KIND if !balancer::is_builtin(&record.spec) => row
            .text(Tone::Faint, record.spec.get("kind").and_then(Value::as_str).unwrap_or_default()),
        balancer::KIND => {
            let listen = console
                .store
                .entry(address)
                .and_then(|entry| entry.value.outputs.get("listen")?.as_str())
                .unwrap_or_default();
            let short = listen
                .rfind(':')
                .filter(|_| listen.len() > row.left())
                .map_or(listen, |colon| &listen[colon..]);
            row.text(Tone::Faint, short)
        }
        _ if row.left() < 14 => row,
        _ => row
            .text(Tone::Faint, record.spec.get("path").and_then(Value::as_str).unwrap_or_default()),
    }
}

fn instances(console: &Console, record: &Record, row: Row) -> Row {
    let instances = ops::instances(&console.store, &record.address);
    let mut row = row.text(
        Tone::Plain,
        format!("{}/{} ", ops::ready(&instances), service::desired(&record.spec)),
    );
    let staged = console.staged_count(record).map(|count| format!("→ {count}")).unwrap_or_default();
    if !instances.is_empty()
        && instances.len() + staged.chars().count() + usize::from(!staged.is_empty()) <= row.left()
    {
        for instance in &instances {
            row = row.text(
                ops::process_tone(instance.state),
                theme::process_sign(instance.state).to_string(),
            );
        }
        row = row.gap(1);
    }
    row.styled(theme::staged(), staged)
}
