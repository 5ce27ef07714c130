//! Draws the conflict dialog: base, mine and theirs for each field that two operators changed
//! concurrently.

use crate::{
    console::{
        panes::{
            page::Page,
            row::Row,
            value_diff::{self, shown},
        },
        settings::Role,
        state::{Conflict, Console, Side},
    },
    model::{fields, text},
    render::{Severity, diff},
};

pub fn hints(conflict: &Conflict) -> Vec<(&'static str, &'static str)> {
    let several = conflict.collision.clashes.len() > 1;
    let all = [
        (true, ("m", "mine")),
        (true, ("t", "theirs")),
        (conflict.collision.both().is_some(), ("b", "both")),
        (several, ("M/T", "all remaining")),
        (several, ("u", "undo")),
        (conflict.editing.is_some(), ("e", "edit again")),
        (true, ("Esc", "cancel")),
    ];
    all.into_iter().filter(|(holds, _)| *holds).map(|(_, hint)| hint).collect()
}

pub fn buttons(conflict: &Conflict) -> Vec<(String, String)> {
    let both = conflict.collision.both().map(|count| ("b", format!("Both changes: {count}")));
    let again = conflict.editing.is_some().then(|| ("e", "Edit again".to_owned()));
    let either = [("m", "Keep mine".to_owned()), ("t", "Take theirs".to_owned())];
    either
        .into_iter()
        .chain(both)
        .chain(again)
        .map(|(key, label)| (key.to_owned(), label))
        .collect()
}

fn taken(row: Row, is_taken: bool) -> Row {
    row.gap(2).cell(Severity::Good, if is_taken { "✓" } else { "" }, 2)
}

pub fn fill(page: &mut Page, console: &Console, Conflict { collision, chosen, .. }: &Conflict) {
    let (theirs, draft) = (&collision.theirs, &collision.draft);
    let age = console.age(theirs.changed_at);
    page.paragraph(
        Severity::Plain,
        &format!(
            "{} changed {} {age} ago, while you were changing it. Your change has not been saved yet.",
            theirs.changed_by, theirs.address
        ),
    );
    for (at, clash) in collision.clashes.iter().enumerate() {
        page.begin_item();
        page.blank();
        let (is_asked, side) = (at == chosen.len(), chosen.get(at));
        page.line(|row| {
            row.pointer(is_asked).gap(1).text(Role::Strong(Severity::Plain), clash.path.join("."))
        });
        let by_line = [&clash.mine, &clash.theirs]
            .map(|side| diff::changed_lines(clash.base.as_ref(), side.as_ref()));
        if by_line.iter().all(|lines| !lines.is_empty()) {
            for ((own, name), lines) in
                [(Side::Mine, "mine"), (Side::Theirs, "theirs")].iter().zip(by_line)
            {
                page.line(|row| {
                    taken(row, side == Some(own))
                        .text(Severity::Faint, format!("from base (-) to {name} (+):"))
                });
                for (severity, line) in lines {
                    page.line(|row| row.gap(4).text(severity, line));
                }
            }
            continue;
        }
        let [base, mine, theirs] =
            [&clash.base, &clash.mine, &clash.theirs].map(|value| shown(value.as_ref()));
        let entry = |row: Row, label, own: &Option<String>, other: Option<&str>, is_taken: bool| {
            let row = taken(row, is_taken).cell(Severity::Faint, label, 8);
            match own {
                Some(own) => value_diff::value(row, Severity::Plain, own, other),
                None => row.text(Severity::Faint, "(not set)"),
            }
        };
        page.line(|row| entry(row, "base", &base, mine.as_deref(), false));
        page.line(|row| {
            entry(row, "mine", &mine, base.as_deref().or(Some("")), side == Some(&Side::Mine))
        });
        page.line(|row| {
            entry(row, "theirs", &theirs, base.as_deref().or(Some("")), side == Some(&Side::Theirs))
        });
    }
    let clashing: Vec<_> = collision.clashes.iter().map(|clash| clash.path.join(".")).collect();
    let clashing: Vec<_> = clashing.iter().map(String::as_str).collect();
    let others = |side| {
        let changed = fields::diff(&draft.base, side).into_iter().map(|it| it.field);
        text::listed(changed.filter(|field| !fields::is_among(field, &clashing)))
    };
    // A scaling draft contains only the count, so it cannot be compared on other fields.
    let merged = [("your", others(&draft.mine)), ("their", others(&theirs.spec))];
    let merged = merged.iter().filter(|(_, it)| !it.is_empty() && draft.base.len() > 1);
    let merged: Vec<_> = merged.map(|(whose, changed)| format!("{whose} {changed}")).collect();
    if !merged.is_empty() {
        page.blank();
        page.paragraph(
            Severity::Faint,
            &format!("Merged without conflict: {}.", merged.join("; ")),
        );
    }
}
