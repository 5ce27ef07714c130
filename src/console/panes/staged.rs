//! Previews the steps that committing a staged count would run.

use super::page::Page;
use crate::{
    console::{
        settings::Role,
        state::{Console, Staged},
    },
    kinds::service::{self, autoscale::Autoscale},
    model::Address,
    ops,
    render::Severity,
};

/// If there are more steps of one kind than this, they share a line.
const ONE_BY_ONE: usize = 3;

pub fn preview(
    page: &mut Page,
    console: &Console,
    address: &Address,
    Staged { seen, count }: Staged,
) {
    let Some(record) = console.store.records.get(address) else { return };
    page.line(|row| {
        let counts = format!(" {seen} → {count}");
        row.text(Role::Staged, "→ scale ")
            .name(Role::Staged, address.as_str(), counts.chars().count())
            .text(Role::Staged, counts)
            .aside(["not committed".to_owned()])
    });
    let now = console.expected_count(record);
    if now != seen {
        page.paragraph(
            Severity::Warning,
            &format!("  ! {} has since changed it to {now}", record.changed_by),
        );
    }
    if Autoscale::active(record).is_some() {
        let key = console.key_for("autoscale");
        page.paragraph(Severity::Warning, &format!("  ! pauses the autoscaler; {key} resumes it"));
    }
    let steps = ops::scaling(&console.store, record, count);
    let kinds =
        [(&steps.created, Severity::Good, "+ create"), (&steps.deleted, Severity::Bad, "- delete")];
    for (indices, severity, action) in kinds {
        let parts: Vec<_> = match (indices.first(), indices.last()) {
            (Some(first), Some(last)) if indices.len() > ONE_BY_ONE => {
                vec![format!("{}..{}", first.min(last), first.max(last))]
            }
            _ => indices.iter().map(u32::to_string).collect(),
        };
        let note = match (severity, steps.bindings.is_empty()) {
            (Severity::Good, _) => "  start, wait until healthy",
            (_, true) => "  stop",
            (_, false) => "  drain, then stop",
        };
        for part in parts {
            page.line(|row| {
                row.gap(2)
                    .cell(severity, action, 11)
                    .name(Severity::Plain, &format!("{address}[{part}]"), 0)
                    .fitting(Severity::Faint, note)
            });
        }
    }
    if steps.created.is_empty() && steps.deleted.is_empty() {
        let why = if service::is_stopped(&record.spec) {
            "service is stopped; count applies on start"
        } else {
            "no instance changes"
        };
        return page.line(|row| row.gap(2).text(Severity::Faint, why));
    }
    for link in &steps.bindings {
        let members = format!("  +{} −{}", steps.created.len(), steps.deleted.len());
        page.line(|row| {
            row.gap(2)
                .cell(Severity::Warning, "~ update", 11)
                .name(Severity::Plain, link.as_str(), 0)
                .fitting(Severity::Faint, members)
        });
    }
}
