//! Draws traffic figures: in a line, and as a table in the Detail tab.

use super::{page::Page, row::Row};
use crate::{
    console::state::Console,
    kinds::{route, service},
    model::Address,
    monitor::{Contact, Sample, Traffic},
    ops,
    render::{Severity, traffic},
};

/// The width of each column under [`traffic::HEADINGS`].
pub const WIDTHS: [usize; 6] = [6, 7, 7, 7, 7, 10];

/// Returns the colour of the figure under each heading.
fn severities(figures: Option<&Traffic>, is_blamed: bool) -> [Severity; 6] {
    let has_errors = figures.and_then(|it| it.error_rate) > Some(0.0);
    let alarm = if is_blamed { Severity::Bad } else { Severity::Warning };
    let errors = if has_errors { alarm } else { Severity::Faint };
    let speed = if is_blamed && !has_errors { alarm } else { Severity::Plain };
    [Severity::Plain, errors, speed, speed, speed, Severity::Plain]
}

/// Appends the main figures as phrases, as many as fit.
pub fn phrases(row: Row, figures: Option<&Traffic>, is_blamed: bool) -> Row {
    let [rate, errors, speed, ..] = severities(figures, is_blamed);
    let rate = if figures.and_then(|it| it.error_rate).is_some() { rate } else { Severity::Faint };
    let phrases = traffic::phrases(figures).into_iter().zip([rate, errors, speed]);
    phrases.fold(row, |row, (phrase, severity)| row.fitting(severity, phrase).gap(1))
}

/// Appends the headings of these columns.
pub fn headings(row: Row, columns: &[usize]) -> Row {
    columns
        .iter()
        .fold(row, |row, &at| row.number(Severity::Faint, traffic::HEADINGS[at], WIDTHS[at]))
}

/// Appends the figures of these columns.
pub fn cells(row: Row, columns: &[usize], figures: Option<&Traffic>, is_blamed: bool) -> Row {
    if figures.is_none() {
        return row.gap(1).text(Severity::Faint, "no figures");
    }
    let (cells, severities) = (traffic::cells(figures), severities(figures, is_blamed));
    columns.iter().fold(row, |row, &at| {
        let severity = if cells[at] == traffic::UNKNOWN { Severity::Faint } else { severities[at] };
        row.number(severity, &cells[at], WIDTHS[at])
    })
}

/// Returns the columns that fit, the most telling first to be chosen.
pub fn columns(room: usize) -> Vec<usize> {
    let mut used = 0;
    let fits = |&at: &usize| {
        used += WIDTHS[at];
        used <= room
    };
    let mut columns: Vec<_> = [0, 1, 3, 2, 4, 5].into_iter().take_while(fits).collect();
    columns.sort_unstable();
    columns
}

/// Draws the traffic of the selected route, service or instance, and of its parts.
pub fn table(page: &mut Page, console: &Console, selected: &Address) {
    let root = selected.root();
    let Some(record) = console.store.records.get(&root) else { return };
    let mut lines = Vec::new();
    let mut add = |label: &str, address: &Address, figures| {
        lines.push((label.to_owned(), console.is_blamed(address), figures));
    };
    let service = match root.kind() {
        route::KIND => route::service_of(record),
        service::KIND if console.traffic(&root).is_some() => Some(root.clone()),
        _ => return,
    };
    if selected.part().is_none() {
        add(root.name(), &root, console.traffic(&root));
    }
    let bindings: Vec<_> =
        route::bindings(record).filter_map(|it| Some((route::balancer_of(&it)?, it))).collect();
    for (balancer, binding) in bindings.iter().filter(|_| bindings.len() > 1) {
        add(&format!("  on {}", balancer.name()), balancer, console.traffic(binding));
    }
    for (service, instance) in service
        .iter()
        .flat_map(|at| ops::instances(&console.store, at).into_iter().map(move |it| (at, it)))
    {
        if selected.index().is_none_or(|index| index == instance.index) {
            let (address, sample) =
                (service.with_part(instance.index), console.sample(&instance.subject(service)));
            add(&format!("  {}", address.short()), &address, sample.and_then(Sample::traffic));
        }
    }
    let name =
        lines.iter().map(|(label, ..)| label.len()).fold(12, usize::max).min(page.width / 3) + 1;
    let columns = columns(page.width.saturating_sub(name));
    page.line(|row| headings(row.cell(Severity::Faint, "LAST 10s", name), &columns));
    for (label, is_blamed, figures) in &lines {
        page.line(|row| {
            cells(row.cell(Severity::Plain, label, name), &columns, figures.as_ref(), *is_blamed)
        });
    }
    for (balancer, _) in &bindings {
        if let Some(Contact::NoFigures(why)) = console.observed().report.balancers.get(balancer) {
            page.paragraph(
                Severity::Faint,
                &format!("{} gives no figures: {why}", balancer.name()),
            );
        }
    }
}
