//! Pane 4: the selected record, its instances, and its fields as desired, applied and observed.

use std::collections::BTreeSet;

use ratatui::text::Line;
use serde_json::Value;

use super::{
    row::{Row, wrap},
    theme,
};
use crate::{
    console::state::Console,
    engine::{Providers, resolve},
    model::{Address, Fields, Observation, Record, Timestamp, fields, seal, text},
    ops::{self, InstanceView, Tone},
    providers::route,
};

pub fn lines(console: &Console, width: usize) -> Vec<Line<'static>> {
    let Some((address, condition)) = console.selection() else {
        let advice = console.selected.as_ref().map_or("Nothing is selected.".to_owned(), |gone| {
            format!("{gone} is gone. Select another with j or k.")
        });
        return wrap(Tone::Faint, &advice, width);
    };
    let record = console.store.records.get(address);
    let title = Row::new(width)
        .styled(theme::strong(Tone::Plain), address.as_str())
        .gap(2)
        .text(condition.tone(), condition.word());
    let changed = record.map(|record| {
        format!("changed {} ago by {}", age(console, record.changed_at), record.changed_by)
    });
    let mut lines = vec![
        title.flush_right(Row::new(width).text(Tone::Faint, changed.unwrap_or_default())).line(),
    ];
    lines.extend(
        condition.detail().into_iter().flat_map(|detail| wrap(condition.tone(), detail, width)),
    );
    let annotation = record.and_then(|record| record.value.spec.get("annotation")?.as_str());
    lines.extend(annotation.map(|annotation| Row::new(width).text(Tone::Faint, annotation).line()));
    if console.kinds.is_delegated(address) && address.kind() != route::KIND {
        lines.extend(
            ops::instances(&console.store, address)
                .iter()
                .map(|instance| instance_line(address, instance, console.now, width)),
        );
    }
    if let Some(record) = record {
        lines.push(Line::default());
        lines.extend(field_lines(console, record, width));
        for live in ops::overrides(&console.kinds, [record]) {
            let manifest = live.manifest.as_ref().map_or("none".to_owned(), fields::show);
            lines.push(
                Row::new(width)
                    .text(
                        Tone::Faint,
                        format!("{} is set live; the manifest has {manifest}", live.field),
                    )
                    .line(),
            );
        }
    }
    lines
}

fn age(console: &Console, of: Timestamp) -> String {
    text::age(console.now.since(of))
}

fn instance_line(
    address: &Address,
    instance: &InstanceView,
    now: Timestamp,
    width: usize,
) -> Line<'static> {
    let tone = ops::process_tone(instance.state);
    let name = format!("{}[{}]", address.name(), instance.index);
    let row = Row::new(width).text(tone, format!("{} ", theme::process_sign(instance.state)));
    let row = row.cell(Tone::Plain, name, (address.name().len() + 5).min(width / 3)).cell(
        tone,
        instance.state.name(),
        10,
    );
    let row =
        row.cell(Tone::Faint, instance.port.map(|port| format!(":{port}")).unwrap_or_default(), 7);
    let row =
        row.cell(Tone::Faint, instance.pid.map(|pid| format!("pid {pid}")).unwrap_or_default(), 12);
    let restarts =
        (instance.restarts > 0).then(|| text::counted(instance.restarts as usize, "restart"));
    let remarks: Vec<_> = restarts.into_iter().chain(instance.remark(now)).collect();
    row.text(if tone == Tone::Bad { tone } else { Tone::Faint }, remarks.join(", ")).line()
}

/// Values under their dotted names.
fn flatten(fields: &Fields) -> Fields {
    fields::diff(&Fields::new(), fields)
        .into_iter()
        .filter_map(|field| Some((field.field, field.to?)))
        .collect()
}

fn field_lines(console: &Console, record: &Record, width: usize) -> Vec<Line<'static>> {
    let store = &console.store;
    let provider = console.kinds.provider(record.address.kind());
    let desired = flatten(
        &resolve::inputs(provider, record, store).unwrap_or_else(|_| provider.inputs(&record.spec)),
    );
    let entry = resolve::settled(store, &record.address);
    let applied = entry.map(|entry| flatten(&entry.inputs)).unwrap_or_default();
    let sighting = store
        .sightings
        .get(&record.address)
        .filter(|seen| entry.is_none_or(|entry| entry.generation == seen.generation));
    let mut observed = Fields::new();
    if let Some(Observation::Present { drift, .. }) = sighting.map(|seen| &seen.observation) {
        observed.clone_from(&applied);
        observed.extend(
            drift
                .iter()
                .map(|found| (found.field.clone(), found.to.clone().unwrap_or("(missing)".into()))),
        );
    }

    let names: BTreeSet<_> = desired.keys().chain(applied.keys()).chain(observed.keys()).collect();
    let name = (names.iter().map(|name| name.len()).max().unwrap_or(0).max(5) + 3).min(width / 3);
    let column = (width - name) / if sighting.is_some() { 3 } else { 2 };
    let seen = sighting.map(|seen| {
        format!("{} {} ago", if column >= 17 { "observed" } else { "seen" }, age(console, seen.at))
    });
    let header = Row::new(width)
        .cell(Tone::Faint, "field", name)
        .cell(Tone::Faint, "desired", column)
        .cell(Tone::Faint, "applied", column);
    let mut lines = vec![header.text(Tone::Faint, seen.unwrap_or_default()).line()];
    for field in names {
        let [wanted, has, found] = [&desired, &applied, &observed].map(|values| values.get(field));
        let shown =
            |value: Option<&Value>| seal::bare(&value.map(fields::show).unwrap_or_default());
        let (edited, drifted) = (wanted != has, found.is_some() && found != has);
        let tone = |differs, otherwise| if differs { Tone::Warning } else { otherwise };
        let label = format!("{field}{}", if edited || drifted { " ≠" } else { "" });
        let row = Row::new(width).cell(tone(edited || drifted, Tone::Faint), label, name);
        let row = row.cell(Tone::Plain, shown(wanted), column).cell(
            tone(edited, Tone::Faint),
            shown(has),
            column,
        );
        lines.push(row.text(tone(drifted, Tone::Faint), shown(found)).line());
    }
    lines
}
