//! The layout of the panes and what each one contains. A pane is a [`Page`] of [`row::Row`]s.

pub mod desired;
pub mod detail;
pub mod events;
pub mod heading;
pub mod history;
pub mod layout;
pub mod logs;
pub mod map;
pub mod page;
pub mod places;
pub mod reconcile;
mod rollout;
pub mod row;
mod runs;
pub mod staged;
pub mod steps;
pub mod symbols;
pub mod table;
pub mod timeline;
pub mod traffic;
pub mod value_diff;
pub mod verdict;

use self::{desired::first_row, layout::Areas, page::Page};
use super::state::{Console, Pane, Tab};
use ratatui::layout::Position;

pub const TABS: [&str; 4] = ["Detail", "Logs", "History", "Events"];

/// The element under the mouse pointer.
pub enum Spot {
    /// A list row, an operation or a history entry.
    Item(usize),
    Tab(Tab),
    Nothing,
}

/// Returns the columns and lines inside a pane's border.
pub fn size_of(console: &Console, pane: Pane) -> (usize, usize) {
    let inner = Areas::of(console).inner(pane);
    (inner.width.into(), inner.height.into())
}

pub fn page(console: &Console, pane: Pane) -> Page {
    let size = size_of(console, pane);
    match (pane, console.tab) {
        (Pane::Desired, _) => desired::page(console, size),
        (Pane::Steps, _) => steps::page(console, size),
        (Pane::Reconcile, _) => reconcile::page(console, size),
        (Pane::Detail, Tab::Detail) => detail::page(console, size),
        (Pane::Detail, Tab::Logs) => logs::page(console, size),
        (Pane::Detail, Tab::History) => history::page(console, size),
        (Pane::Detail, Tab::Events) => events::page(console, size),
        (Pane::Map, _) => map::page(console, size),
        (Pane::Timeline, _) => timeline::page(console, size),
    }
}

pub fn spot(console: &Console, at: Position) -> Option<(Pane, Spot)> {
    let areas = Areas::of(console);
    let pane = Pane::ALL.into_iter().find(|&pane| areas.panes[pane as usize].contains(at))?;
    let Some(row) = at.y.checked_sub(areas.inner(pane).y).map(usize::from) else {
        // These positions must match how `title` lays out the tabs.
        let mut end = areas.panes[pane as usize].x + 4;
        let is_hit = |&tab: &Tab| {
            end += row::cells(TABS[tab as usize].len() + 3);
            pane == Pane::Detail && at.x < end
        };
        return Some((pane, Tab::ALL.into_iter().find(is_hit).map_or(Spot::Nothing, Spot::Tab)));
    };
    let item = page(console, pane).item_at(row);
    let first = if pane == Pane::Desired { first_row(console) } else { 0 };
    Some((pane, item.map_or(Spot::Nothing, |item| Spot::Item(first + item))))
}
