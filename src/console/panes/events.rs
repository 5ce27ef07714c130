//! Pane 4's Events tab: crashes, health, members, drift and changes, newest first.

use super::page::{Page, Scroll};
use crate::{
    console::{
        settings::Role,
        state::{Console, Pane},
    },
    model::Address,
    render::{self, Severity},
};

const AGE: usize = 5;
const KIND: usize = 12;

pub fn remarks(console: &Console) -> Vec<(Role, String)> {
    let subject = console.events.events.asked.as_ref().and_then(|(subject, ..)| subject.as_ref());
    vec![(Role::Strong(Severity::Plain), subject.map_or("all records", Address::as_str).to_owned())]
}

pub fn page(console: &Console, size: (usize, usize)) -> Page {
    let cursor = console.event_cursor();
    Page::of(size, Scroll::Item(cursor), |page| {
        let Some(read) = &console.events.events.value else {
            return page.paragraph(Severity::Faint, "Loading events…");
        };
        if let Some(why) = &read.missing {
            page.paragraph(Severity::Warning, &format!("Some events are missing: {why}"));
        } else if read.value.is_empty() {
            page.paragraph(Severity::Faint, "No events yet.");
        }
        for (at, event) in console.shown_events().enumerate() {
            let ((severity, sign), is_chosen) = (render::event_style(event.kind), at == cursor);
            page.begin_item();
            page.line(|row| {
                let row =
                    row.pointer(is_chosen).number(Severity::Faint, console.age(event.at), AGE);
                let row = row.cell(severity, format!("{sign} {}", event.kind.name()), KIND);
                let kept = row.left() * 2 / 3;
                let row =
                    row.name(Role::Strong(Severity::Plain), event.address.as_str(), kept).gap(1);
                let count =
                    if event.count > 1 { format!("×{} ", event.count) } else { String::new() };
                let row =
                    row.text(Role::Strong(severity), count).text(Severity::Plain, event.summary());
                row.select(is_chosen, console.focus == Pane::Detail)
            });
            if is_chosen && event.count > 1 {
                let times = format!("{} times since {} UTC", event.count, event.since);
                page.line(|row| row.gap(1 + AGE).text(Severity::Faint, times));
            }
            for line in event.message.lines().skip(1).filter(|_| is_chosen) {
                page.line(|row| {
                    row.gap(1 + AGE).text(Severity::Faint, "│ ").text(Severity::Plain, line)
                });
            }
        }
    })
}
