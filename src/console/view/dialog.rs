//! Draws the dialog over the panes: help, text, a question, a count input or a conflict.

use ratatui::{
    layout::{Constraint::Length, Margin, Position, Rect},
    widgets::Borders,
};
use unicode_width::UnicodeWidthStr;

use super::{canvas::Canvas, conflict, help, prompt};
use crate::{
    console::{
        panes::{
            page::{Page, Scroll},
            row::{Row, cells, wrap},
            staged,
        },
        settings::Role,
        state::{Console, Dialog},
    },
    kinds::service,
    model::text,
    render::Severity,
};

/// The width of the border and padding on each side.
const MARGIN: u16 = 3;
const COUNT_LABEL: &str = "instances: ";
const QUESTION_LINES: usize = 4;

struct Content {
    title: String,
    area: Rect,
    body: Page,
    /// The rows that stay visible while the body scrolls.
    foot: Vec<Row>,
}

/// Lays out the buttons, each with its key. Cancel comes last, and the highlighted button has
/// brackets.
fn buttons(
    dialog: &Dialog,
    mut all: Vec<(String, String)>,
    highlighted: Option<usize>,
    width: usize,
) -> Vec<Row> {
    all.push(("Esc".to_owned(), dialog.dismiss_label().to_owned()));
    let mut rows: Vec<Row> = Vec::new();
    for (at, (key, label)) in all.iter().enumerate() {
        let button = if Some(at) == highlighted {
            Row::new(width).text(Role::Badge(Severity::Busy), format!("[{key} {label}]"))
        } else {
            Row::new(width).gap(1).text(Role::Key, key).gap(1).text(Severity::Plain, label).gap(1)
        };
        let row =
            rows.pop_if(|row| row.left() > button.used()).map_or(Row::new(width), |row| row.gap(1));
        rows.push(row.join(button));
    }
    rows
}

fn foot(dialog: &Dialog, width: usize) -> Vec<Row> {
    let mut rows = vec![Row::new(0)];
    match dialog {
        Dialog::Text { question, choices, highlighted, .. } if !choices.is_empty() => {
            let lines = wrap(question, width).into_iter().take(QUESTION_LINES);
            rows.extend(
                lines.map(|line| Row::new(width).text(Role::Strong(Severity::Plain), line)),
            );
            let all = choices.iter().map(|choice| (choice.key.to_string(), choice.label.clone()));
            rows.extend(buttons(dialog, all.collect(), highlighted.or(Some(choices.len())), width));
        }
        Dialog::Conflict(conflict) => {
            rows.extend(buttons(dialog, conflict::buttons(conflict), None, width));
        }
        _ => rows.clear(),
    }
    rows
}

fn wanted_width(dialog: &Dialog, screen: Rect) -> usize {
    match dialog {
        Dialog::Help { .. } => {
            let columns = usize::from(screen.width.saturating_sub(2 * MARGIN)) / help::COLUMN;
            (help::COLUMN + 4) * columns.clamp(1, 3) + 4
        }
        Dialog::Text { lines, question, title, choices, .. } => {
            let longest =
                lines.iter().take(500).map(|(_, line)| line.width().min(120)).max().unwrap_or(0);
            // Prose reads better in a narrow box, but a plan's lines need a wide one.
            let most = if lines.len() <= 5 && !choices.is_empty() { 68 } else { 120 };
            longest.max(question.width().min(68)).max(title.width()).clamp(52, most)
        }
        Dialog::Count { .. } => 60,
        Dialog::Conflict(_) => 70,
    }
}

fn fill(page: &mut Page, console: &Console, dialog: &Dialog) {
    match dialog {
        Dialog::Help { .. } => help::fill(page, console),
        Dialog::Text { lines, .. } => {
            for (severity, line) in lines {
                page.paragraph(*severity, line);
            }
        }
        Dialog::Conflict(open) => conflict::fill(page, console, open),
        Dialog::Count { services, input, error, .. } => {
            let record =
                services.first().and_then(|(address, _)| console.store.records.get(address));
            let bounds =
                record.filter(|_| services.len() == 1).map(|record| service::bounds(&record.spec));
            let bounds = bounds.map(|bounds| format!("{} to {}; ", bounds.start(), bounds.end()));
            page.line(|row| {
                let (row, _) =
                    prompt::typed(row.text(Severity::Faint, COUNT_LABEL), Role::Staged, input);
                row.aside([bounds.unwrap_or_default() + "N, +N or -N"])
            });
            page.blank();
            if let Some(why) = error {
                page.paragraph(Severity::Warning, why);
            }
            for (address, count) in
                console.typed_counts(services, input.value()).unwrap_or_default()
            {
                staged::preview(page, console, &address, count);
            }
        }
    }
}

fn content(console: &Console) -> Option<Content> {
    let dialog = console.dialog()?;
    let screen = Rect::from((Position::ORIGIN, console.size));
    // Keep the header and footer visible.
    let room = screen.inner(Margin::new(0, u16::from(screen.height >= 10)));
    let outer = (cells(wanted_width(dialog, screen)) + 2 * MARGIN).min(screen.width);
    // Use the full width if only a thin strip of the panes would show on each side.
    let outer = if outer + 12 > screen.width { screen.width } else { outer };
    let width = usize::from(outer.saturating_sub(2 * MARGIN));
    let (title, scroll) = match dialog {
        Dialog::Help { scroll } => ("Help".to_owned(), Scroll::Line(*scroll)),
        Dialog::Text { title, scroll, .. } => (title.clone(), Scroll::Line(*scroll)),
        Dialog::Count { services, .. } => {
            (format!("Scale {}", text::listed(services.iter().map(|(at, _)| at))), Scroll::Line(0))
        }
        Dialog::Conflict(open) => {
            let scroll = if open.chosen.is_empty() {
                Scroll::Line(0)
            } else {
                Scroll::Item(open.chosen.len())
            };
            (
                format!("Conflict on {}", open.collision.theirs.address),
                open.scroll.map_or(scroll, Scroll::Line),
            )
        }
    };
    let mut foot = foot(dialog, width);
    // When space is short, the question and its buttons are dropped last.
    foot.drain(..foot.len().saturating_sub(usize::from(room.height).saturating_sub(2)));
    let most = usize::from(room.height).saturating_sub(2 + foot.len());
    let body = Page::of((width, most), scroll, |page| fill(page, console, dialog));
    // A minimum height stops the dialog from resizing while a count is typed.
    let least = if matches!(dialog, Dialog::Count { .. }) { 9.min(most) } else { 0 };
    let height = cells(body.rows.len().max(least) + foot.len() + 2);
    let title = match console.folder.environment() {
        Some(environment) if !matches!(dialog, Dialog::Help { .. }) => {
            format!("[{environment}] {title}")
        }
        _ => title,
    };
    Some(Content { title, area: room.centered(Length(outer), Length(height)), body, foot })
}

pub fn page(console: &Console) -> Option<Page> {
    Some(content(console)?.body)
}

pub fn draw(canvas: &mut Canvas, console: &Console) {
    let Some(Content { title, area, body, foot }) = content(console) else { return };
    canvas.clear(area);
    canvas.border(area, Borders::ALL, true);
    let row = || Row::new(area.width.saturating_sub(4).into());
    let waiting = Some(console.dialogs.len() - 1)
        .filter(|&more| more > 0)
        .map(|more| format!(" {more} more after this "));
    let aside = row().text(Severity::Warning, waiting.unwrap_or_default());
    let aside = aside
        .text(Severity::Faint, body.place().map(|place| format!(" {place} ")).unwrap_or_default());
    canvas.label(area, row().text(Role::Key, format!(" {title} ")), aside);
    let inner = area.inner(Margin::new(MARGIN, 1));
    if let Some(Dialog::Count { input, .. }) = console.dialog() {
        let (_, cursor) =
            prompt::typed(Row::new(body.width).gap(COUNT_LABEL.len()), Role::Staged, input);
        canvas.place_cursor(inner, cursor);
    }
    canvas.put(inner, body.rows.into_iter().chain(foot));
}
