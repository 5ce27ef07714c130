//! Draws a service's status on each of its hosts and clusters.

use super::{page::Page, symbols};
use crate::{
    console::{settings::Role, state::Console},
    model::Address,
    ops,
    render::Severity,
};

/// The minimum width of the name column, so that most services line up with each other and with
/// routes.
const NAME: usize = 13;
const COUNTS: usize = 8;
const RESULT: usize = 12;

pub fn fill(page: &mut Page, console: &Console, service: &Address) {
    let (rows, instances) =
        (ops::places(&console.store, service), ops::instances(&console.store, service));
    let longest = rows.iter().map(|row| row.name.address().as_str().len() + 2);
    let name = (longest.fold(service.as_str().len().max(NAME), usize::max) + 1).min(page.width / 2);
    let most =
        rows.iter().map(|row| instances.iter().filter(|it| it.place == row.name).count()).max();
    let room = page.width.saturating_sub(name + COUNTS + RESULT);
    let marks = most.filter(|&most| most < room).map_or(0, |most| most + 1);
    page.line(|row| {
        let row = row.cell(Role::Strong(Severity::Plain), service.as_str(), name);
        row.cell(Severity::Faint, "ready", COUNTS + marks).fitting(Severity::Faint, "result")
    });
    for place in &rows {
        page.line(|row| {
            let row =
                row.gap(2).cell(Severity::Plain, place.name.to_string(), name.saturating_sub(2));
            let row =
                row.cell(Severity::Plain, format!("{}/{}", place.ready, place.desired), COUNTS);
            let there = instances.iter().filter(|it| it.place == place.name);
            let row = row.column(marks, |cell| symbols::instances(cell, console, service, there));
            match &place.error {
                Some(error) => row.text(place.severity, format!("{}: {error}", place.state)),
                None if place.severity == Severity::Busy => row.text(
                    place.severity,
                    format!("{} {}", symbols::spinner(console.time()), place.state),
                ),
                None => row.text(place.severity, place.state),
            }
        });
    }
}
