//! Computes the position of each pane for any terminal size.

use ratatui::layout::{
    Constraint::{Fill, Length, Percentage},
    Layout, Margin, Position, Rect,
};

use super::{reconcile, row::cells, verdict};
use crate::console::state::{Console, Opening, Pane};

/// The minimum columns and lines for four boxed panes. `ROOM_FOR_FOUR` is for four panes separated
/// by lines.
const ROOM_FOR_BOXES: (u16, u16) = (116, 24);
const ROOM_FOR_FOUR: (u16, u16) = (64, 18);
/// The list's maximum width. Its columns have no use for more.
const MAX_LIST_WIDTH: u16 = 108;
/// The minimum columns and lines for the map and the timeline to be always on the screen.
const ROOM_FOR_BAND: (u16, u16) = (140, 36);
/// The map's minimum width beside the timeline, and the lines that the timeline needs.
const MAP_WIDTH: u16 = 82;
const TIMELINE_LINES: u16 = 8;

pub fn has_band(console: &Console) -> bool {
    let size = console.size;
    size.width >= ROOM_FOR_BAND.0 && size.height >= ROOM_FOR_BAND.1 && console.has_services()
}

pub struct Areas {
    pub screen: Rect,
    pub verdict: Rect,
    pub header: Rect,
    /// Empty for a pane that is hidden.
    pub panes: [Rect; 6],
    /// Whether panes have full borders. Otherwise each has only a line above it, which saves space.
    pub boxed: bool,
    pub footer: Rect,
}

impl Areas {
    pub fn of(console: &Console) -> Self {
        let screen = Rect::from((Position::ORIGIN, console.size));
        let fits =
            |(width, height)| screen.width >= width && screen.height >= height && !console.zoomed;
        let (boxed, four) = (fits(ROOM_FOR_BOXES), fits(ROOM_FOR_FOUR));
        // The compact four-pane layout reserves no line for notices; they cover the last line
        // instead.
        let notice = u16::from(boxed || !four);
        let header = 1 + u16::from(console.opening == Opening::Demo);
        let rows =
            [Length(verdict::height(console)), Length(header), Fill(1), Length(notice), Length(1)];
        let [verdict, header, body, _, footer] = Layout::vertical(rows).areas(screen);
        let has_band = has_band(console);
        if !four || (console.focus == Pane::Map && !has_band) {
            let panes =
                Pane::ALL.map(|pane| if pane == console.focus { body } else { Rect::default() });
            return Self { screen, verdict, header, panes, boxed, footer };
        }
        let band = match console.focus {
            _ if has_band => (body.height * 3 / 10).clamp(TIMELINE_LINES + 2, 18),
            Pane::Timeline => TIMELINE_LINES + u16::from(boxed),
            _ => 0,
        };
        let [band, body] = Layout::vertical([Length(band), Fill(1)]).areas(body);
        let map = if has_band { (band.width / 2 + 1).max(MAP_WIDTH) } else { 0 };
        let [map, timeline] = Layout::horizontal([Length(map), Fill(1)]).areas(band);
        let [desired, steps, reconcile, detail] =
            if boxed { side_by_side(console, body) } else { stacked(console.focus, body) };
        let panes = [desired, steps, reconcile, detail, map, timeline];
        Self { screen, verdict, header, panes, boxed, footer }
    }

    /// Returns the area inside a pane's border.
    pub fn inner(&self, pane: Pane) -> Rect {
        let area = self.panes[pane as usize];
        if self.boxed {
            return area.inner(Margin::new(2, 1));
        }
        // A pane with a neighbour on its left also has a left border.
        let line = u16::from(area.x > 0);
        let area = Rect { x: area.x + line, width: area.width.saturating_sub(line), ..area };
        Rect {
            y: area.y + 1,
            height: area.height.saturating_sub(1),
            ..area.inner(Margin::new(1, 0))
        }
    }
}

/// Lays out the panes in two columns. A long list takes the lines that the Reconcile pane does not
/// need.
fn side_by_side(console: &Console, body: Rect) -> [Rect; 4] {
    let list = Length((body.width / 2 + 1).min(MAX_LIST_WIDTH));
    let [left, right] = Layout::horizontal([list, Fill(1)]).areas(body);
    let [steps, detail] = Layout::vertical([Fill(9), Fill(11)]).areas(right);
    let listed = cells(console.listing.total().max(console.listing.rows().len()) + 3);
    let matrix = cells(reconcile::length(console) + 2).max(body.height.saturating_sub(listed));
    let matrix = matrix.max(5).min(detail.height);
    let [desired, reconcile] = Layout::vertical([Fill(1), Length(matrix)]).areas(left);
    [desired, steps, reconcile, detail]
}

/// Lays out the panes in three rows. The focused pane is taller and gets the full width.
fn stacked(focus: Pane, body: Rect) -> [Rect; 4] {
    let (rows, percent) = match focus {
        Pane::Desired | Pane::Map => ([9, 7, 6], 62),
        Pane::Timeline => ([6, 3, 4], 62),
        Pane::Steps => ([5, 14, 3], 100),
        Pane::Reconcile => ([5, 14, 3], 0),
        Pane::Detail => ([4, 3, 15], 62),
    };
    let [desired, middle, detail] = Layout::vertical(rows.map(Fill)).areas(body);
    let [steps, reconcile] = Layout::horizontal([Percentage(percent), Fill(1)]).areas(middle);
    [desired, steps, reconcile, detail]
}
