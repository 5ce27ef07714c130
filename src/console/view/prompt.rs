//! Draws the input line, and the palette's completions above it.

use ratatui::{
    layout::{Margin, Rect},
    widgets::Borders,
};
use tui_input::Input;

use super::{canvas::Canvas, chrome::hint_row};
use crate::{
    console::{
        commands::palette,
        panes::{
            page::{Page, Scroll},
            row::{Row, cells},
        },
        settings::Role,
        state::{Completion, Console, Prompt, Purpose},
    },
    render::Severity,
};

const COMPLETIONS_SHOWN: usize = 10;
const MAX_WIDTH: u16 = 84;

/// Appends the part of the input around the cursor, and returns the cursor's column.
pub fn typed(row: Row, role: Role, input: &Input) -> (Row, usize) {
    let passed = input.visual_scroll(row.left().saturating_sub(2));
    let mut column = 0;
    let is_passed = |c: &char| {
        column += unicode_width::UnicodeWidthChar::width(*c).unwrap_or(0);
        column <= passed && passed > 0
    };
    let rest: String = input.value().chars().skip_while(is_passed).collect();
    let cursor = row.used() + input.visual_cursor().saturating_sub(passed);
    (row.text(role, rest), cursor)
}

pub fn draw(canvas: &mut Canvas, console: &Console, prompt: &Prompt, footer: Rect) {
    let width = usize::from(footer.width);
    let (lead, hints): (_, &[_]) = match prompt.purpose {
        Purpose::Filter if prompt.input.value().is_empty() => (
            " /",
            &[
                ("web", "fuzzy"),
                ("kind:file", ""),
                ("state:drifted", ""),
                ("'exact", ""),
                ("!not", ""),
            ],
        ),
        Purpose::Filter => (" /", &[("Enter", "keep"), ("↑/↓", "select"), ("Esc", "clear")]),
        Purpose::Search(_) => (" /", &[("Enter", "keep"), ("Esc", "clear")]),
        Purpose::Grep => {
            (" &", &[("Enter", "show only lines that match this regex"), ("Esc", "cancel")])
        }
        Purpose::Palette { .. } => {
            (" :", &[("Tab", "complete"), ("Enter", "run"), ("Esc", "close")])
        }
    };
    let (row, cursor) =
        typed(Row::new(width).text(Role::Key, lead), Role::Strong(Severity::Plain), &prompt.input);
    canvas.put(footer, [row.flush_right(hint_row(Row::new(width), hints.iter().copied()))]);
    canvas.place_cursor(footer, cursor);
    if let Purpose::Palette { completions, highlighted } = &prompt.purpose {
        draw_completions(
            canvas,
            console,
            prompt.input.value(),
            (completions, *highlighted),
            footer,
        );
    }
}

fn draw_completions(
    canvas: &mut Canvas,
    console: &Console,
    line: &str,
    (completions, highlighted): (&[Completion], Option<usize>),
    footer: Rect,
) {
    let command = palette::command_of(console, line);
    let height = cells(completions.len().clamp(1, COMPLETIONS_SHOWN) + 2).min(footer.y);
    let area = Rect { y: footer.y - height, height, width: footer.width.min(MAX_WIDTH), ..footer };
    let inner = area.inner(Margin::new(1, 1));
    let longest = completions.iter().map(|completion| completion.word.len() + 2).max().unwrap_or(0);
    let word = longest.max(16).min(usize::from(inner.width) * 3 / 5);
    let page = Page::of(
        (inner.width.into(), inner.height.into()),
        Scroll::Item(highlighted.unwrap_or(0)),
        |page| {
            for (at, completion) in completions.iter().enumerate() {
                page.begin_item();
                page.line(|row| {
                    let row = row.pointer(highlighted == Some(at)).gap(1).cell(
                        Severity::Plain,
                        &completion.word,
                        word,
                    );
                    let key = Row::new(row.left()).text(Role::Key, &completion.key).gap(1);
                    row.text(Severity::Faint, &completion.help)
                        .flush_right(key)
                        .select(highlighted == Some(at), true)
                });
            }
            if completions.is_empty() {
                page.line(|row| {
                    row.gap(2).text(
                        Severity::Faint,
                        command.map_or("No command or record matches.", |it| &it.help),
                    )
                });
            }
        },
    );
    canvas.clear(area);
    canvas.border(area, Borders::ALL, true);
    let title = command.map_or("Commands".to_owned(), |it| format!("{} {}", it.name, it.usage));
    let place = page.place().map(|place| format!(" {place} ")).unwrap_or_default();
    let row = || Row::new(inner.width.into());
    canvas.label(
        area,
        row().text(Role::Key, format!(" {} ", title.trim_end())),
        row().text(Severity::Faint, place),
    );
    canvas.put(inner, page.rows);
}
