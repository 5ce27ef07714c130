//! The box over the panes: help, a plan, a question, or a count to type.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Position, Rect},
    text::Line,
    widgets::{Block, BorderType, Clear, Padding, Paragraph},
};

use super::{
    row::{Row, wrap},
    theme,
};
use crate::{
    console::{
        commands::{COMMANDS, Command},
        state::{Console, Dialog},
    },
    ops::Tone,
    providers::service,
};

/// Border and padding, at each side.
const MARGIN: u16 = 3;

struct Content {
    title: String,
    area: Rect,
    body: Vec<Line<'static>>,
    /// Stays in view however the body is scrolled.
    foot: Vec<Line<'static>>,
}

impl Content {
    fn page(&self) -> usize {
        usize::from(self.area.height).saturating_sub(2 + self.foot.len())
    }
}

fn content(console: &Console, screen: Rect) -> Option<Content> {
    let dialog = console.dialogs.front()?;
    let wanted = match dialog {
        Dialog::Text { lines, question, .. } => {
            let texts =
                lines.iter().map(|(_, line)| line).chain(question.iter().map(|(prompt, _)| prompt));
            texts.map(|text| text.chars().count()).max().unwrap_or(0).clamp(48, 110)
        }
        Dialog::Help => 62,
        Dialog::Count { .. } => 40,
    };
    let outer = (u16::try_from(wanted).ok()? + 2 * MARGIN).min(screen.width);
    let width = usize::from(outer.saturating_sub(2 * MARGIN));
    let mut foot = Vec::new();
    let (title, body) = match dialog {
        Dialog::Help => {
            let keys = COMMANDS.iter().filter(|command| !command.label.is_empty());
            let line = |command: &Command| {
                Row::new(width)
                    .styled_cell(theme::key(), command.label, 8)
                    .text(Tone::Plain, command.help)
                    .line()
            };
            ("Keys".to_owned(), keys.map(line).collect())
        }
        Dialog::Count { address, input, .. } => {
            let bounds =
                console.store.records.get(address).map(|record| service::bounds(&record.spec));
            let bounds = bounds
                .map(|bounds| format!("{} to {}", bounds.start(), bounds.end()))
                .unwrap_or_default();
            let typed = Row::new(width)
                .text(Tone::Faint, COUNT_LABEL)
                .styled(theme::staged(), input.value());
            (
                format!("Scale {address}"),
                vec![typed.flush_right(Row::new(width).text(Tone::Faint, bounds)).line()],
            )
        }
        Dialog::Text { title, lines, question } => {
            if let Some((prompt, _)) = question {
                foot.push(Line::default());
                foot.extend(
                    wrap(Tone::Plain, prompt, width)
                        .into_iter()
                        .map(|line| line.style(theme::strong(Tone::Plain))),
                );
                let keys = Row::new(width).styled(theme::key(), "y").text(Tone::Faint, " yes   ");
                foot.push(keys.styled(theme::key(), "Esc").text(Tone::Faint, " no").line());
            }
            (
                title.clone(),
                lines.iter().flat_map(|(tone, line)| wrap(*tone, line, width)).collect::<Vec<_>>(),
            )
        }
    };
    let height = u16::try_from(body.len() + foot.len() + 2)
        .unwrap_or(u16::MAX)
        .min(screen.height.saturating_sub(2));
    Some(Content {
        title,
        area: screen.centered(Constraint::Length(outer), Constraint::Length(height)),
        body,
        foot,
    })
}

const COUNT_LABEL: &str = "instances: ";

/// How many lines the dialog shows at once, and how many it has.
pub fn extent(console: &Console) -> (usize, usize) {
    content(console, Rect::from((Position::ORIGIN, console.size)))
        .map_or((0, 0), |content| (content.page(), content.body.len()))
}

pub fn draw(frame: &mut Frame, console: &Console) {
    let Some(content) = content(console, frame.area()) else { return };
    let page = content.page();
    let Content { title, area, mut body, foot } = content;
    let first = console.dialog_scroll.min(body.len().saturating_sub(page));
    let title = Row::new(area.width.saturating_sub(2).into())
        .styled(theme::key(), format!(" {title} "))
        .line();
    let mut block =
        Block::bordered().border_type(BorderType::Rounded).border_style(theme::border(true));
    block = block.padding(Padding::horizontal(MARGIN - 1)).title(title);
    if body.len() > page {
        let place = format!(" {}-{} of {} ", first + 1, first + page, body.len());
        block = block.title_bottom(Line::styled(place, theme::tone(Tone::Faint)).right_aligned());
    }
    let foot_height = Constraint::Length(u16::try_from(foot.len()).unwrap_or(u16::MAX));
    let [upper, lower] =
        Layout::vertical([Constraint::Fill(1), foot_height]).areas(block.inner(area));
    frame.render_widget(Clear, area);
    frame.render_widget(block, area);
    frame.render_widget(Paragraph::new(body.split_off(first)), upper);
    frame.render_widget(Paragraph::new(foot), lower);
    if let Some(Dialog::Count { input, .. }) = console.dialogs.front() {
        let column = u16::try_from(COUNT_LABEL.len() + input.visual_cursor()).unwrap_or(u16::MAX);
        frame.set_cursor_position((upper.x + column.min(upper.width), upper.y));
    }
}
