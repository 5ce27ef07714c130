//! Draws a record's desired, applied and observed fields side by side.

use std::collections::BTreeSet;

use super::{
    page::Page,
    reconcile,
    value_diff::{self, shown},
};
use crate::{
    console::state::Console,
    engine::{Providers, consult::ACCESS_DIGEST, resolve},
    kinds::{route, service},
    model::{Fields, Observation, Record, TargetReport, fields, secret_ref},
    ops,
    render::{Severity, diff},
    runtime::container_spec::{IMAGE_ID, RESOLVED_IMAGE, ResolvedImage},
};

/// A record's values, keyed by dotted field name.
pub struct Table {
    desired: Fields,
    applied: Fields,
    observed: Fields,
    /// When the record was observed, as shown in the column heading.
    when: String,
}

impl Table {
    pub fn of(console: &Console, record: &Record) -> Self {
        let (store, provider) = (&console.store, console.kinds.provider(record.address.kind()));
        // Hide trueup's internal inputs that are not in the spec, such as the restart counter.
        let own = |mut inputs: Fields| {
            inputs.retain(|name, _| !record.extra.contains_key(name));
            inputs.remove(ACCESS_DIGEST);
            let image = ResolvedImage::in_spec(&inputs).map(|it| it.short_id().into());
            inputs.remove(RESOLVED_IMAGE);
            inputs.extend(image.map(|id| (IMAGE_ID.to_owned(), id)));
            fields::flatten(&inputs)
        };
        let desired = own(resolve::inputs(provider, record, store)
            .unwrap_or_else(|_| provider.inputs(&record.spec)));
        let entry = resolve::settled(store, &record.address);
        let applied = entry.map(|entry| own(entry.inputs.clone())).unwrap_or_default();
        let stored_observation = store
            .observations
            .get(&record.address)
            .filter(|seen| entry.is_none_or(|it| it.generation == seen.generation));
        let mut observed = Fields::new();
        let mut when = stored_observation
            .map_or("never".to_owned(), |seen| format!("{} ago", console.age(seen.at)));
        match stored_observation.map(|seen| &seen.observation) {
            _ if record.address.kind() == service::KIND => {
                when = String::from(if store.agent.is_some() || !store.presences.is_empty() {
                    "now"
                } else {
                    "earlier"
                });
                let ready = ops::ready(&ops::instances(store, &record.address));
                observed.insert("instances".to_owned(), ready.into());
            }
            _ if record.address.kind() == route::KIND => {
                let answers = console.answers(record);
                let answers = answers.iter().filter_map(|(_, report)| *report);
                let oldest = answers.clone().map(|report| report.at).min();
                when = oldest.map_or(when, |at| format!("{} ago", console.age(at)));
                let well = answers.filter(|it| reconcile::is_in_sync(it)).map(TargetReport::name);
                observed.insert("balancers".to_owned(), well.collect());
            }
            Some(Observation::Present { drift, .. }) => {
                observed.clone_from(&applied);
                observed.extend(
                    drift
                        .iter()
                        .map(|it| (it.field.clone(), it.to.clone().unwrap_or("(missing)".into()))),
                );
            }
            Some(Observation::Absent) => {
                observed.extend(desired.keys().map(|name| (name.clone(), "(deleted)".into())));
            }
            Some(Observation::Unknown { .. }) | None => {}
        }
        Self { desired, applied, observed, when }
    }

    /// Draws the table, with differing fields first.
    pub fn fill(&self, page: &mut Page) {
        let sides = [&self.desired, &self.applied, &self.observed];
        let names: BTreeSet<_> = sides.iter().flat_map(|side| side.keys()).collect();
        let name =
            (names.iter().map(|name| name.len()).max().unwrap_or(0).max(5) + 3).min(page.width / 3);
        // If only numbers were observed, give that column's space to the other two.
        let third = (page.width - name) / 3;
        let last =
            if self.observed.values().any(|it| !it.is_number()) { third } else { third.min(14) };
        let values = [&self.desired, &self.applied].into_iter().flat_map(|it| it.values());
        let longest =
            values.map(|it| it.as_str().map_or_else(|| it.to_string().len(), str::len)).max();
        let column = ((page.width - name - last) / 2).min(longest.unwrap_or(0).max(20) + 4);
        page.line(|row| {
            let row = row
                .cell(Severity::Faint, "FIELD", name)
                .cell(Severity::Faint, "DESIRED", column)
                .cell(Severity::Faint, "APPLIED", column);
            let word = if row.left() >= 9 + self.when.len() { "OBSERVED" } else { "SEEN" };
            row.text(Severity::Faint, format!("{word} {}", self.when))
        });
        let differs = |field: &str| {
            let [wanted, has, found] = sides.map(|side| side.get(field));
            wanted != has || (found.is_some() && found != has)
        };
        let (odd, same): (Vec<_>, Vec<_>) = names.into_iter().partition(|field| differs(field));
        for field in odd.into_iter().chain(same) {
            page.line(|row| {
                let [wanted, has, found] = sides.map(|side| shown(side.get(field)));
                let [wanted, has, found] = [wanted.as_deref(), has.as_deref(), found.as_deref()];
                let row = if differs(field) {
                    row.cell(Severity::Warning, format!("≠ {field}"), name)
                } else {
                    row.cell(Severity::Faint, field, name)
                };
                let beside = if wanted == has { found } else { has.or(Some("")) };
                let row = row.column(column, |cell| {
                    value_diff::value(cell, Severity::Plain, wanted.unwrap_or("-"), beside)
                });
                let beside = if wanted == has { found } else { wanted.or(Some("")) };
                let row = row.column(column, |cell| {
                    value_diff::value(cell, Severity::Faint, has.unwrap_or("-"), beside)
                });
                value_diff::value(
                    row,
                    Severity::Faint,
                    found.unwrap_or_default(),
                    found.and(has.or(wanted)),
                )
            });
            if differs(field) {
                self.line_by_line(page, field);
            }
        }
    }

    /// Draws line diffs from the applied text to the desired text and to the observed text.
    fn line_by_line(&self, page: &mut Page, field: &str) {
        let bare = |side: &Fields| side.get(field).map(secret_ref::bare_value);
        for (name, side) in [("desired", &self.desired), ("observed", &self.observed)] {
            let (from, to) = (bare(&self.applied), bare(side));
            let lines = if from == to {
                Vec::new()
            } else {
                diff::changed_lines(from.as_ref(), to.as_ref())
            };
            if !lines.is_empty() {
                page.line(|row| {
                    row.gap(2).text(Severity::Faint, format!("from applied (-) to {name} (+):"))
                });
            }
            for (severity, line) in lines {
                page.line(|row| row.gap(2).text(severity, line));
            }
        }
    }
}
