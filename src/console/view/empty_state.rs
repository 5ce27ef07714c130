//! Draws the screen shown when there are no records: the reason, and what to do next.

use ratatui::layout::{Constraint, Rect};

use super::canvas::Canvas;
use crate::{
    console::{
        panes::{
            desired::draw_next_step,
            page::{Page, Scroll},
            row::cells,
            symbols,
        },
        settings::Role,
        state::{ConnectionState, Console},
    },
    os::MANIFEST,
    render::Severity,
};

const MAX_WIDTH: u16 = 72;

pub fn is_shown(console: &Console) -> bool {
    console.listing.total() == 0
        && console.rewind.is_none()
        && (console.link != ConnectionState::Live || console.store.operations.is_empty())
}

fn fill(page: &mut Page, console: &Console) {
    let folder = console.folder.root().display();
    match &console.link {
        ConnectionState::Opening => {
            page.paragraph(
                Role::Key,
                &format!("{} Reading the state of {folder}", symbols::spinner(console.now)),
            );
            page.blank();
            page.paragraph(
                Severity::Faint,
                &format!(
                    "A large stack takes a moment. Press {} to quit.",
                    console.key_for("quit")
                ),
            );
        }
        ConnectionState::NoManifest => {
            page.paragraph(
                Role::Strong(Severity::Warning),
                &format!("There is no {MANIFEST} in {folder}."),
            );
            page.blank();
            let how = if console.settings.read_only {
                "Create one".to_owned()
            } else {
                format!("Press {} to create one", console.key_for("manifest"))
            };
            page.paragraph(
                Severity::Plain,
                &format!("{how}. It declares what should run, and can be as short as this:"),
            );
            page.blank();
            for line in SAMPLE {
                page.line(|row| row.gap(4).text(Severity::Busy, line));
            }
            page.blank();
            page.paragraph(Severity::Plain, "Or quit, then open another folder with `trueup -C DIR` or try a sample stack with `trueup demo`.");
        }
        ConnectionState::Broken { cause, .. } => {
            page.paragraph(Role::Strong(Severity::Bad), "✗ The state cannot be read.");
            page.blank();
            page.paragraph(Severity::Plain, cause);
            page.blank();
            page.paragraph(Severity::Faint, "Services keep running. Fix the problem from another terminal; the console retries every second.");
        }
        ConnectionState::NoStore | ConnectionState::Live => draw_next_step(page, console),
    }
}

pub fn draw(canvas: &mut Canvas, console: &Console, body: Rect) {
    let width = body.width.saturating_sub(2).min(MAX_WIDTH);
    let page =
        Page::of((width.into(), body.height.into()), Scroll::Line(0), |page| fill(page, console));
    let height = Constraint::Length(cells(page.rows.len()));
    canvas.put(body.centered(Constraint::Length(width), height), page.rows);
}

const SAMPLE: [&str; 4] = [
    "[service.web]",
    "command = \"python3 -m http.server $PORT --bind 127.0.0.1\"",
    "instances = 2",
    "port = \"auto\"",
];
