//! Drawing: a pure function of the console's state. Each pane is a list of lines of a given width.

mod chrome;
mod desired;
mod detail;
mod dialog;
mod reconcile;
mod row;
mod steps;
mod theme;

pub use desired::first_row;
pub use dialog::extent as dialog_extent;
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Position, Rect},
    text::{Line, Span},
    widgets::{Block, BorderType, Padding, Paragraph},
};

use super::state::{Console, Pane};
use crate::ops::Tone;

/// Below this many columns or lines, only the focused pane is shown.
const ROOM_FOR_FOUR: (u16, u16) = (72, 16);

struct Areas {
    header: Rect,
    /// Empty for a pane that is hidden.
    panes: [Rect; 4],
    footer: Rect,
}

fn areas(console: &Console, screen: Rect) -> Areas {
    let rows = [
        Constraint::Length(chrome::header_height(console)),
        Constraint::Fill(1),
        Constraint::Length(2),
    ];
    let [header, body, footer] = Layout::vertical(rows).areas(screen);
    let mut panes = [Rect::default(); 4];
    if console.zoomed || screen.width < ROOM_FOR_FOUR.0 || screen.height < ROOM_FOR_FOUR.1 {
        panes[console.focus as usize] = body;
    } else {
        let [top, bottom] =
            Layout::vertical([Constraint::Fill(10), Constraint::Fill(9)]).areas(body);
        let halves = Layout::horizontal([Constraint::Fill(1); 2]);
        let ([desired, steps], [reconcile, detail]) = (halves.areas(top), halves.areas(bottom));
        panes = [desired, steps, reconcile, detail];
    }
    Areas { header, panes, footer }
}

fn frame_of(area: Rect) -> Block<'static> {
    Block::bordered()
        .border_type(BorderType::Rounded)
        .padding(Padding::horizontal(u16::from(area.width >= 48)))
}

/// How many lines a pane shows at once, and how many it has.
pub fn extent(console: &Console, pane: Pane) -> (usize, usize) {
    let area = areas(console, Rect::from((Position::ORIGIN, console.size))).panes[pane as usize];
    let inner = frame_of(area).inner(area);
    match pane {
        Pane::Desired => (usize::from(inner.height).saturating_sub(1), console.rows.len()),
        _ => (inner.height.into(), lines(console, pane, inner).len()),
    }
}

fn lines(console: &Console, pane: Pane, inner: Rect) -> Vec<Line<'static>> {
    let (width, height) = (inner.width.into(), inner.height.into());
    match pane {
        Pane::Desired => desired::lines(console, width, height),
        Pane::Steps => steps::lines(console, width, height),
        Pane::Reconcile => reconcile::lines(console, width),
        Pane::Detail => detail::lines(console, width),
    }
}

pub fn draw(frame: &mut Frame, console: &Console) {
    let Areas { header, panes, footer } = areas(console, frame.area());
    frame.render_widget(Paragraph::new(chrome::header(console, header.width.into())), header);
    for (pane, area) in Pane::ALL.into_iter().zip(panes).filter(|(_, area)| !area.is_empty()) {
        draw_pane(frame, console, pane, area);
    }
    frame.render_widget(Paragraph::new(chrome::footer(console, footer.width.into())), footer);
    dialog::draw(frame, console);
}

fn draw_pane(frame: &mut Frame, console: &Console, pane: Pane, area: Rect) {
    let focused = console.focus == pane;
    let name = ["Desired", "Steps", "Reconcile", "Detail"][pane as usize];
    let title = Line::from(vec![
        Span::styled(format!(" {} ", pane as usize + 1), theme::key()),
        Span::styled(format!("{name} "), theme::title(focused)),
    ]);
    let mut block = frame_of(area).border_style(theme::border(focused)).title(title);
    let inner = block.inner(area);
    let mut lines = lines(console, pane, inner);
    let (height, length) = (usize::from(inner.height), lines.len());
    let place = if pane == Pane::Desired {
        (!console.rows.is_empty()).then(|| {
            format!(" {}/{} ", (console.position() + 1).min(console.rows.len()), console.rows.len())
        })
    } else {
        let first = console.scroll[pane as usize].min(length.saturating_sub(height));
        lines.drain(..first);
        (focused && length > height)
            .then(|| format!(" {}-{} of {length} ", first + 1, first + height))
    };
    if let Some(place) = place {
        block = block.title_bottom(Line::styled(place, theme::tone(Tone::Faint)).right_aligned());
    }
    frame.render_widget(Paragraph::new(lines).block(block), area);
}
