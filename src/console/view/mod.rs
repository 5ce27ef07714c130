//! Drawing: a pure function of the console's state. Each pane is a [`Page`] of [`Row`]s.

mod canvas;
mod chrome;
mod compared;
mod conflict;
mod desired;
mod detail;
mod dialog;
mod heading;
mod help;
mod history;
mod layout;
mod logs;
mod page;
mod places;
mod prompt;
mod reconcile;
mod row;
mod signs;
mod staged;
mod steps;
mod table;
mod vacant;

use ratatui::{
    layout::{Position, Rect},
    widgets::Borders,
};

use self::{canvas::Canvas, layout::Areas, page::Page, row::Row};
pub use self::{
    canvas::Frame,
    desired::{first_row, height as list_height},
    detail::explain,
    dialog::page as dialog_page,
    logs::window as log_window,
    page::Move,
};
use super::{
    settings::Ink,
    state::{Console, Pane, Tab},
};
use crate::render::Tone;

const TABS: [&str; 3] = ["Detail", "Logs", "History"];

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
    }
}

pub fn spot(console: &Console, at: Position) -> Option<(Pane, Spot)> {
    let areas = Areas::of(console);
    let pane = Pane::ALL.into_iter().find(|&pane| areas.panes[pane as usize].contains(at))?;
    let Some(row) = at.y.checked_sub(areas.inner(pane).y).map(usize::from) else {
        // These positions must match how `title` lays out the tabs.
        let mut end = areas.panes[pane as usize].x + 4;
        let is_hit = |&tab: &Tab| {
            end += canvas::cells(TABS[tab as usize].len() + 3);
            pane == Pane::Detail && at.x < end
        };
        return Some((pane, Tab::ALL.into_iter().find(is_hit).map_or(Spot::Nothing, Spot::Tab)));
    };
    let item = page(console, pane).item_at(row);
    let first = if pane == Pane::Desired { first_row(console) } else { 0 };
    Some((pane, item.map_or(Spot::Nothing, |item| Spot::Item(first + item))))
}

pub fn draw(console: &Console) -> Frame {
    let areas = Areas::of(console);
    let mut canvas = Canvas::new(areas.screen, &console.settings.theme);
    canvas.put(areas.header, chrome::header(console, areas.header.width.into()));
    let body = areas.panes.into_iter().filter(|area| !area.is_empty()).reduce(Rect::union);
    let body = body.unwrap_or_default();
    if vacant::is_shown(console) {
        vacant::draw(&mut canvas, console, body);
    } else {
        for pane in Pane::ALL.into_iter().filter(|&pane| !areas.panes[pane as usize].is_empty()) {
            draw_pane(&mut canvas, console, &areas, pane);
        }
    }
    if console.dialog().is_some() {
        canvas.dim(body);
    }
    chrome::draw_notice(&mut canvas, console, areas.footer);
    match &console.prompt {
        Some(typing) => prompt::draw(&mut canvas, console, typing, areas.footer),
        None => canvas.put(areas.footer, [chrome::hints(console, areas.footer.width.into())]),
    }
    dialog::draw(&mut canvas, console);
    canvas.frame
}

/// Draws a pane's title. The active tab is in brackets.
fn title(console: &Console, pane: Pane, row: Row) -> Row {
    let ink = if console.focus == pane { Ink::Key } else { Ink::Strong(Tone::Plain) };
    let row = row.text(Ink::Key, format!(" {}", pane as usize + 1));
    if pane != Pane::Detail {
        return row.text(ink, format!(" {} ", ["Desired", "Steps", "Reconcile"][pane as usize]));
    }
    let tab = |row: Row, (tab, name): (Tab, &str)| {
        if tab == console.tab {
            row.gap(1).text(ink, format!("[{name}]"))
        } else {
            row.text(Tone::Faint, format!("  {name} "))
        }
    };
    Tab::ALL.into_iter().zip(TABS).fold(row, tab).gap(usize::from(console.tab == Tab::History))
}

fn draw_pane(canvas: &mut Canvas, console: &Console, areas: &Areas, pane: Pane) {
    let (area, focused, content) =
        (areas.panes[pane as usize], console.focus == pane, page(console, pane));
    let sides = match area.x {
        _ if areas.boxed => Borders::ALL,
        0 => Borders::TOP,
        _ => Borders::TOP | Borders::LEFT,
    };
    canvas.border(area, sides, focused);
    let title = title(console, pane, Row::new(area.width.saturating_sub(4).into()));
    let remarks = match (pane, console.tab) {
        (Pane::Desired, _) => desired::remarks(console),
        (Pane::Detail, Tab::Logs) => logs::remarks(console),
        (Pane::Detail, Tab::History) => history::remarks(console),
        _ => content
            .place()
            .filter(|_| focused || pane != Pane::Steps)
            .map(|place| (Tone::Faint.into(), place))
            .into_iter()
            .collect(),
    };
    let remark = |row: Row, (ink, text): (Ink, String)| row.fitting(ink, format!(" {text} "));
    let remarks = remarks.into_iter().fold(Row::new(title.left()), remark);
    canvas.label(area, title, remarks);
    canvas.put(areas.inner(pane), content.rows);
}
