//! Pane 3. For each route, shows the members that each balancer serves and those that all of them
//! serve. For each service with `on`, shows its status on each host and cluster.

use std::{net::SocketAddr, time::Duration};

use super::{
    page::{Page, Scroll},
    places,
    row::Row,
    symbols,
};
use crate::{
    console::{
        settings::Role,
        state::{Console, Pane},
    },
    kinds::{placement, route, service},
    model::{Address, Endpoints, Merged, Record, TargetReport, merge, place::ON, text},
    ops::{self, Request},
    render::Severity,
    store::Stored,
};

/// How long the changes made by a write stay on screen.
const CHANGES_SHOWN_FOR: Duration = Duration::from_secs(10);
const RESULT: usize = 12;
/// The width of a column headed by a port, such as `:41001 `. `UNDER_INDEX` is for one headed by an
/// instance index.
const UNDER_PORT: usize = 7;
const UNDER_INDEX: usize = 2;

pub fn is_in_sync(report: &TargetReport) -> bool {
    report.error.is_none() && !(report.check && report.differs())
}

/// Returns why the binding's balancer does not answer, which its last report may not show yet.
pub fn silence<'a>(console: &'a Console, binding: &Address) -> Option<&'a str> {
    console.silence_of(&route::balancer_of(binding)?)
}

/// Returns whether the agent or a check is still waiting for a response from the target.
fn is_awaited(console: &Console, binding: &Address, report: Option<&TargetReport>) -> bool {
    let route = binding.root();
    let is_checking = console.running_jobs().any(|(_, job)| {
        let Request::Reconcile { names, check: true } = &job.request else { return false };
        let has_answered =
            job.operation.iter().flat_map(|it| &it.targets).any(|it| it.address == *binding);
        !has_answered
            && (names.is_empty()
                || names.iter().any(|it| it == route.as_str() || it == route.name()))
    });
    let asked = console.store.requests_for(&route).map(|ask| ask.revision).max();
    let answered = console.store.targets.get(binding).map(|report| report.answers);
    is_checking || report.is_none() || (asked.is_some() && answered < asked)
}

fn lines_of(console: &Console, record: &Record) -> usize {
    match record.address.kind() {
        route::KIND => route::bindings(record).count() + 2,
        _ => placement::all(&console.store, &record.address).len() + 1,
    }
}

/// Returns the records that have targets.
fn subjects(console: &Console) -> impl Iterator<Item = &Stored<Record>> {
    let spread = console.store.records_of(service::KIND).filter(|it| it.spec.contains_key(ON));
    spread.chain(console.store.records_of(route::KIND))
}

/// Returns the pane's length in lines, counting only as many records as can affect the layout.
pub fn length(console: &Console) -> usize {
    let routes = subjects(console).take(32);
    routes.map(|route| lines_of(console, route) + 1).sum::<usize>().saturating_sub(1)
}

/// Builds the pane. When it is not focused, it scrolls to the route or service related to the
/// selection.
pub fn page(console: &Console, size: (usize, usize)) -> Page {
    let routes = || subjects(console);
    let selected = console.listing.selected().map(Address::root);
    let about = selected
        .and_then(|at| routes().position(|it| it.address == at || it.dependencies.contains(&at)));
    let scroll = match about {
        Some(at) if console.focus != Pane::Reconcile => Scroll::Item(at),
        _ => Scroll::Line(console.scroll[Pane::Reconcile as usize]),
    };
    Page::of(size, scroll, |page| {
        for (at, route) in routes().enumerate() {
            if at > 0 {
                page.blank();
            }
            page.begin_item();
            match route.address.kind() {
                _ if page.skips(lines_of(console, route)) => {}
                route::KIND => Matrix::new(console, route, page.width).fill(page),
                _ => places::fill(page, console, &route.address),
            }
        }
        if page.length == 0 {
            page.paragraph(
                Severity::Faint,
                "No routes. Add a [route.NAME] to send traffic from balancers to a service's healthy instances.",
            );
        }
    })
}

struct Matrix<'a> {
    console: &'a Console,
    route: &'a Record,
    reports: Vec<(Address, Option<&'a TargetReport>)>,
    /// The endpoints with their instance indices, sorted by index.
    endpoints: Vec<(Option<u32>, SocketAddr)>,
    /// What the route does, if it has no service.
    instead: Option<String>,
    name: usize,
    /// The width of one endpoint's column. Zero if there are too many endpoints, and a count is
    /// shown instead.
    column: usize,
}

impl<'a> Matrix<'a> {
    fn new(console: &'a Console, route: &'a Record, width: usize) -> Self {
        let reports = console.answers(route);
        let answers = reports
            .iter()
            .filter_map(|(_, report)| *report)
            .filter(|it| it.error.is_none() || it.check);
        let mut all: Endpoints = answers
            .flat_map(|it| [&it.serving, &it.draining, &it.create])
            .flatten()
            .copied()
            .collect();
        let service = route.dependencies.iter().find(|need| need.kind() == service::KIND);
        let instances =
            service.map(|service| ops::instances(&console.store, service)).unwrap_or_default();
        all.extend(instances.iter().filter_map(|instance| instance.endpoint));
        let index =
            |at: SocketAddr| Some(instances.iter().find(|it| it.endpoint == Some(at))?.index);
        let mut endpoints: Vec<_> =
            all.into_iter().map(|endpoint| (index(endpoint), endpoint)).collect();
        endpoints.sort_by_key(|&(index, endpoint)| (index.is_none(), index, endpoint));
        let longest = reports.iter().map(|(binding, _)| binding.part().map_or(0, str::len) + 2);
        let name = longest
            .chain([route.address.as_str().len(), if width >= 48 { 13 } else { 0 }])
            .max()
            .unwrap_or(0);
        let name = (name + 1).min(width / 2);
        let room = width.saturating_sub(name + RESULT.min(width / 3));
        let under_index = UNDER_INDEX + usize::from(endpoints.len() > 10);
        let column =
            [UNDER_PORT, under_index, 1].into_iter().find(|it| it * endpoints.len() <= room);
        let instead = route::instead_of_service(&route.spec);
        Self { console, route, reports, endpoints, instead, name, column: column.unwrap_or(0) }
    }

    fn cells(&self, row: Row, cell: impl Fn(&SocketAddr) -> (Severity, char)) -> Row {
        let cells = self.endpoints.iter().map(|(_, endpoint)| cell(endpoint));
        if self.column == 0 {
            let served = cells.filter(|(_, sign)| *sign == '●').count();
            return row.cell(Severity::Plain, format!("{served}/{}", self.endpoints.len()), 8);
        }
        cells
            .fold(row, |row, (severity, sign)| {
                row.text(severity, format!("{sign:^0$}", self.column))
            })
            .gap(1)
    }

    fn heading(&self, row: Row) -> Row {
        let row = row.cell(Role::Strong(Severity::Plain), self.route.address.as_str(), self.name);
        let label =
            |row: Row, (index, endpoint): &(Option<u32>, SocketAddr)| match (self.column, index) {
                (UNDER_PORT, _) => {
                    row.cell(Severity::Faint, format!(":{}", endpoint.port()), UNDER_PORT)
                }
                (_, None) => row.gap(self.column),
                (1, Some(index)) => row.text(Severity::Faint, (index % 10).to_string()),
                (_, Some(index)) => row.cell(Severity::Faint, index.to_string(), self.column),
            };
        let row =
            if self.column == 0 { row.gap(7) } else { self.endpoints.iter().fold(row, label) };
        row.gap(1).fitting(Severity::Faint, "result")
    }

    fn fill(&self, page: &mut Page) {
        page.line(|row| self.heading(row));
        let labelled = |row: Row, role: Role, name: &str| {
            row.gap(2).cell(role, name, self.name.saturating_sub(2))
        };
        let mut served = Vec::new();
        for (binding, report) in &self.reports {
            let name = binding.part().unwrap_or_default();
            let answer = report.filter(|_| !is_awaited(self.console, binding, *report));
            let silence = silence(self.console, binding)
                .filter(|_| answer.is_some_and(|it| it.error.is_none()));
            served.push((
                name,
                answer.filter(|_| silence.is_none()).and_then(|report| report.served().1),
            ));
            page.line(|row| {
                let row = labelled(row, Severity::Plain.into(), name);
                if let Some(why) = silence {
                    return row.text(Severity::Bad, format!("✗ {why}"));
                }
                match answer.map(|report| (report, &report.error)) {
                    Some((report, Some(error))) if report.check && report.differs() => self
                        .cells(row, |at| cell(report, at))
                        .text(Severity::Bad, format!("✗ {error}")),
                    Some((_, Some(error))) => row.text(Severity::Bad, format!("✗ {error}")),
                    Some((report, None)) if self.console.store.in_flight(binding).is_some() => {
                        let writing = format!("{} writing", symbols::spinner(self.console.time()));
                        self.cells(row, |at| cell(report, at)).text(Severity::Busy, writing)
                    }
                    Some((report, None)) => {
                        self.result(self.cells(row, |at| cell(report, at)), report)
                    }
                    None => (self.cells(row, |_| (Severity::Faint, '?'))).text(
                        Severity::Busy,
                        format!("{} waiting", symbols::spinner(self.console.time())),
                    ),
                }
            });
        }
        page.line(|row| {
            let row = labelled(row, Role::Strong(Severity::Plain), "on all");
            match merge(served) {
                Merged::Serving(_) if self.instead.is_some() => {
                    row.gap(1).text(Severity::Plain, self.instead.clone().unwrap_or_default())
                }
                Merged::Serving(all) => {
                    let row = self.cells(row, |at| {
                        (Severity::Good, if all.contains(at) { '●' } else { ' ' })
                    });
                    row.text(
                        if all.is_empty() { Severity::Bad } else { Severity::Plain },
                        format!("{} serving", all.len()),
                    )
                }
                Merged::Unknown(names) => row.text(
                    Severity::Warning,
                    format!("unknown: no data from {}", text::listed(names)),
                ),
                Merged::NoTargets => row.text(Severity::Warning, "no targets"),
            }
        });
    }

    fn result(&self, row: Row, report: &TargetReport) -> Row {
        let changes = format!("+{} −{}", report.create.len(), report.destroy.len());
        let row = match (report.check, report.differs()) {
            (true, true) if row.left() < RESULT => {
                row.text(Severity::Warning, format!("! {changes}"))
            }
            (true, true) => row.text(Severity::Warning, format!("needs {changes}")),
            _ if report.problem.is_some() => {
                return row.text(
                    Severity::Bad,
                    format!("✗ {}", report.problem.clone().unwrap_or_default()),
                );
            }
            _ if self.instead.is_some() => row.text(Severity::Good, "ok"),
            _ if report.serving.is_empty() => row.text(Severity::Warning, "empty"),
            (false, true) if self.console.time().since(report.at) < CHANGES_SHOWN_FOR => {
                row.text(Severity::Good, "ok").fitting(Severity::Plain, format!(" {changes}"))
            }
            _ => row.text(Severity::Good, "ok"),
        };
        let (took, age) = (format!(" {}ms", report.took_ms), self.console.age(report.at));
        let both = format!("{took}, {age} ago");
        if both.len() <= row.left() {
            row.text(Severity::Faint, both)
        } else {
            row.fitting(Severity::Faint, took)
        }
    }
}

/// Returns the symbol for one endpoint. A check shows the members that it would add or remove.
fn cell(report: &TargetReport, endpoint: &SocketAddr) -> (Severity, char) {
    match report {
        TargetReport { check: true, create, .. } if create.contains(endpoint) => {
            (Severity::Warning, '+')
        }
        TargetReport { check: true, destroy, .. } if destroy.contains(endpoint) => {
            (Severity::Warning, '−')
        }
        _ if report.serving.contains(endpoint) => (Severity::Good, '●'),
        _ if report.draining.contains(endpoint) => (Severity::Busy, '◌'),
        _ => (Severity::Warning, '○'),
    }
}
