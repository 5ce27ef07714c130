//! Computes the position of each pane for any terminal size.

use ratatui::layout::{
    Constraint::{Fill, Length, Percentage},
    Layout, Margin, Position, Rect,
};

use super::{reconcile, row::cells};
use crate::console::state::{Console, Opening, Pane};

/// The minimum columns and lines for four boxed panes. `ROOM_FOR_FOUR` is for four panes separated
/// by lines.
const ROOM_FOR_BOXES: (u16, u16) = (116, 24);
const ROOM_FOR_FOUR: (u16, u16) = (64, 18);
/// The list's maximum width. Its columns have no use for more.
const MAX_LIST_WIDTH: u16 = 108;

pub struct Areas {
    pub screen: Rect,
    pub header: Rect,
    /// Empty for a pane that is hidden.
    pub panes: [Rect; 4],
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
        let [header, body, _, footer] =
            Layout::vertical([Length(header), Fill(1), Length(notice), Length(1)]).areas(screen);
        let panes = match (boxed, four) {
            (true, _) => side_by_side(console, body),
            (_, true) => stacked(console.focus, body),
            _ => Pane::ALL.map(|pane| if pane == console.focus { body } else { Rect::default() }),
        };
        Self { screen, header, panes, boxed, footer }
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
        Pane::Desired => ([9, 7, 6], 62),
        Pane::Steps => ([5, 14, 3], 100),
        Pane::Reconcile => ([5, 14, 3], 0),
        Pane::Detail => ([4, 3, 15], 62),
    };
    let [desired, middle, detail] = Layout::vertical(rows.map(Fill)).areas(body);
    let [steps, reconcile] = Layout::horizontal([Percentage(percent), Fill(1)]).areas(middle);
    [desired, steps, reconcile, detail]
}
