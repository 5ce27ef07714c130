//! Pane 3: for each route, what every balancer serves, and what all of them do.

use std::net::SocketAddr;

use ratatui::text::Line;

use super::{
    row::{Row, wrap},
    theme,
};
use crate::{
    console::state::Console,
    model::{Endpoints, Merged, Record, TargetReport, fields, merge, text},
    ops::Tone,
    providers::route,
};

const RESULT: usize = 12;
/// A column under its port, as `:41001 `.
const LABELLED: usize = 7;

/// The latest word from each of the route's balancers: the agent's, or a later check's.
pub fn reports<'a>(
    console: &'a Console,
    route: &Record,
) -> Vec<(String, Option<&'a TargetReport>)> {
    let names =
        fields::parse::<route::Spec>(&route.spec).map(|spec| spec.balancers).unwrap_or_default();
    let checks = || {
        console
            .jobs
            .values()
            .filter_map(|job| job.operation.as_ref())
            .flat_map(|operation| &operation.targets)
    };
    let latest = |name: String| {
        let address = route.address.with_part(&name);
        let stored = console.store.targets.get(&address).map(|report| &report.value);
        (
            name,
            stored
                .into_iter()
                .chain(checks().filter(|report| report.address == address))
                .max_by_key(|report| report.at),
        )
    };
    names.into_iter().map(latest).collect()
}

pub fn is_in_sync(report: &TargetReport) -> bool {
    report.error.is_none() && !(report.check && report.differs())
}

pub fn lines(console: &Console, width: usize) -> Vec<Line<'static>> {
    let routes: Vec<_> = console
        .store
        .records_of(route::KIND)
        .map(|record| (record, reports(console, record)))
        .collect();
    let names = routes.iter().flat_map(|(record, reports)| {
        reports.iter().map(|(name, _)| name.len() + 2).chain([record.address.as_str().len()])
    });
    let Some(longest) = names.max() else {
        return wrap(
            Tone::Faint,
            "No routes. A [route.NAME] keeps a service's healthy instances in its balancers.",
            width,
        );
    };
    let mut lines = Vec::new();
    for (record, reports) in &routes {
        lines.extend((!lines.is_empty()).then(Line::default));
        lines.extend(
            Matrix::new(reports, (longest + 1).min(width * 2 / 5), width)
                .lines(console, record, reports),
        );
    }
    lines
}

struct Matrix {
    endpoints: Vec<SocketAddr>,
    width: usize,
    name: usize,
    /// Of one endpoint's column. At zero there are too many, and a count stands for them.
    column: usize,
}

impl Matrix {
    fn new(reports: &[(String, Option<&TargetReport>)], name: usize, width: usize) -> Self {
        let answers = reports.iter().filter_map(|(_, report)| *report);
        let endpoints: Endpoints = answers
            .flat_map(|report| [&report.serving, &report.draining, &report.create])
            .flatten()
            .copied()
            .collect();
        let room = width.saturating_sub(name + RESULT);
        let column = [LABELLED, 2, 1]
            .into_iter()
            .find(|column| column * endpoints.len() < room)
            .unwrap_or(0);
        Self { endpoints: endpoints.into_iter().collect(), width, name, column }
    }

    /// The columns left for the result.
    fn rest(&self) -> usize {
        self.width.saturating_sub(self.name + (self.column * self.endpoints.len()).max(9) + 1)
    }

    fn cells(&self, mut row: Row, cell: impl Fn(&SocketAddr) -> (Tone, char)) -> Row {
        if self.column == 0 {
            let served = self.endpoints.iter().filter(|endpoint| cell(endpoint).1 == '●').count();
            return row
                .text(Tone::Plain, format!("{served}/{}", self.endpoints.len()))
                .until(self.rest());
        }
        for (tone, sign) in self.endpoints.iter().map(cell) {
            row = row.text(tone, format!("{sign:^0$}", self.column));
        }
        row.until(self.rest())
    }

    fn lines(
        &self,
        console: &Console,
        route: &Record,
        reports: &[(String, Option<&TargetReport>)],
    ) -> Vec<Line<'static>> {
        let mut header = Row::new(self.width).styled_cell(
            theme::strong(Tone::Plain),
            route.address.as_str(),
            self.name,
        );
        header = match self.column {
            LABELLED => self.endpoints.iter().fold(header, |row, endpoint| {
                row.cell(Tone::Faint, format!(":{}", endpoint.port()), LABELLED)
            }),
            _ => header.text(Tone::Faint, "instances"),
        };
        let mut lines = vec![header.until(self.rest()).text(Tone::Faint, "result").line()];

        for (name, report) in reports {
            let row =
                Row::new(self.width).gap(2).cell(Tone::Plain, name, self.name.saturating_sub(2));
            let asked = console.store.requests_for(&route.address).map(|ask| ask.revision).max();
            let is_pending =
                report.is_none_or(|report| !report.check && Some(report.answers) < asked);
            let row = match report {
                Some(report) if report.error.is_none() => {
                    self.cells(row, |endpoint| cell(report, endpoint))
                }
                Some(_) if !is_pending => row,
                _ => self.cells(row, |_| (Tone::Faint, '?')),
            };
            lines.push(match report.filter(|_| !is_pending) {
                Some(report) => result(row, report, console).line(),
                None => {
                    row.text(Tone::Busy, format!("{} asking", theme::spinner(console.now))).line()
                }
            });
        }

        let row = Row::new(self.width).gap(2).styled_cell(
            theme::strong(Tone::Plain),
            "on all",
            self.name.saturating_sub(2),
        );
        let served = reports
            .iter()
            .map(|(name, report)| (name.as_str(), report.and_then(|report| report.served().1)));
        lines.push(match merge(served) {
            Merged::Serving(all) => {
                let row = self.cells(row, |endpoint| {
                    if all.contains(endpoint) { (Tone::Good, '●') } else { (Tone::Faint, ' ') }
                });
                row.text(
                    if all.is_empty() { Tone::Warning } else { Tone::Plain },
                    format!("{} serving", all.len()),
                )
                .line()
            }
            Merged::Unknown(names) => row
                .text(Tone::Warning, format!("unknown: no answer from {}", text::listed(names)))
                .line(),
            Merged::NoTargets => row.text(Tone::Warning, "no targets").line(),
        });
        lines
    }
}

fn cell(report: &TargetReport, endpoint: &SocketAddr) -> (Tone, char) {
    if report.serving.contains(endpoint) {
        (
            if report.check && report.destroy.contains(endpoint) {
                Tone::Warning
            } else {
                Tone::Good
            },
            '●',
        )
    } else if report.draining.contains(endpoint) {
        (Tone::Busy, '◌')
    } else {
        (Tone::Warning, '○')
    }
}

fn result(row: Row, report: &TargetReport, console: &Console) -> Row {
    if let Some(error) = &report.error {
        return row.text(Tone::Bad, format!("✗ {error}"));
    }
    let changes = format!("+{} −{}", report.create.len(), report.destroy.len());
    let mut row = match (report.check, report.differs()) {
        (true, true) => row.text(Tone::Warning, format!("needs {changes}")),
        (false, true) => row.text(Tone::Good, "ok ").text(Tone::Plain, changes),
        (_, false) => row.text(Tone::Good, "ok"),
    };
    let age = text::age(console.now.since(report.at));
    for detail in [format!(" {}ms", report.took_ms), format!(", {age} ago")] {
        if detail.len() > row.left() {
            break;
        }
        row = row.text(Tone::Faint, detail);
    }
    row
}
