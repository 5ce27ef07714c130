//! A plan as an operator reviews it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

use super::Tone;
use crate::{
    engine::{Cause, Plan, Step},
    model::{Action, Address, Difference, Hash, Record, Timestamp, fields, text},
    providers::{Kind, Kinds},
    store::{State, Stored},
};

const LONGEST_VALUE: usize = 72;

#[derive(Clone, Debug, Serialize)]
pub struct Preview {
    /// Of the steps: equal for plans that would do the same.
    pub hash: Hash,
    pub steps: Vec<Step>,
    pub overrides: Vec<Override>,
}

/// A value that was set live, and that differs from the manifest's.
#[derive(Clone, Debug, Serialize)]
pub struct Override {
    pub address: Address,
    pub field: String,
    pub manifest: Option<Value>,
    pub live: Option<Value>,
    /// Of the record's latest change, which need not have been to this field.
    pub changed_by: String,
    pub changed_at: Timestamp,
}

pub fn overrides<'a>(
    kinds: &Kinds,
    records: impl IntoIterator<Item = &'a Stored<Record>>,
) -> Vec<Override> {
    let of = |record: &'a Stored<Record>| {
        let implied = kinds.get(record.address.kind()).map(Kind::implied).unwrap_or_default();
        record.overrides(implied).into_iter().map(|Difference { field, from, to }| Override {
            address: record.address.clone(),
            field,
            manifest: from,
            live: to,
            changed_by: record.changed_by.clone(),
            changed_at: record.changed_at,
        })
    };
    records.into_iter().flat_map(of).collect()
}

impl Override {
    pub fn describe(&self) -> String {
        let (live, manifest) = (shown(self.live.as_ref(), 0), shown(self.manifest.as_ref(), 0));
        format!("{} {} = {live}, where the manifest has {manifest}", self.address, self.field)
    }
}

impl Preview {
    /// The changes to records as steps, for those that lead to no step of their own.
    pub(super) fn record_edits(
        state: &State,
        changes: &BTreeMap<Address, Option<Record>>,
    ) -> Vec<Step> {
        let step = |(address, after): (&Address, &Option<Record>)| match (
            state.records.get(address),
            after,
        ) {
            (Some(before), Some(after)) => {
                // Only the manifest's form changes where it catches up with a value set live.
                let edits = fields::diff(&before.spec, &after.spec);
                (!edits.is_empty()).then(|| Step::of_record(address, Action::Record, edits))
            }
            (None, Some(_)) => Some(Step::of_record(address, Action::Record, Vec::new())),
            (_, None) => Some(Step::of_record(address, Action::Delete, Vec::new())),
        };
        changes.iter().filter_map(step).collect()
    }

    pub(super) fn new(plan: &Plan, record_edits: Vec<Step>) -> Self {
        let mut steps: Vec<_> = plan.steps.iter().filter(|step| step.is_shown()).cloned().collect();
        let planned: BTreeSet<_> = steps.iter().map(|step| step.address.clone()).collect();
        steps.extend(record_edits.into_iter().filter(|step| !planned.contains(&step.address)));
        let hash = Hash::of_bytes(&serde_json::to_vec(&steps).unwrap_or_default());
        Self { hash, steps, overrides: Vec::new() }
    }

    pub(super) fn with_overrides(
        self,
        kinds: &Kinds,
        state: &State,
        scope: &BTreeSet<Address>,
    ) -> Self {
        Self {
            overrides: overrides(
                kinds,
                scope.iter().filter_map(|address| state.records.get(address)),
            ),
            ..self
        }
    }

    pub fn lines(&self) -> Vec<(Tone, String)> {
        let mut lines = Vec::new();
        for step in &self.steps {
            let (tone, sign) = match step.action {
                Action::Create => (Tone::Good, '+'),
                Action::Delete => (Tone::Bad, '-'),
                Action::Replace => (Tone::Warning, '±'),
                Action::Read => (Tone::Busy, '<'),
                Action::Update | Action::Resume | Action::Record => (Tone::Warning, '~'),
            };
            let why = match step.cause {
                _ if step.old_copy => " (its old copy)",

                _ if step.action == Action::Record => " (the record only)",
                Cause::Edit => "",
                Cause::LetGo => " (the entry only; it is external)",
                Cause::Drift if step.action == Action::Create => " (it is gone)",
                Cause::Drift => " (drift)",
                Cause::Retry => " (it failed before)",
                Cause::InFlight => " (a step on it is in flight, or was cut off)",
            };
            lines.push((tone, format!("{sign} {:<7} {}{why}", step.action.name(), step.address)));
            for edit in &step.edits {
                let change = match step.action {
                    Action::Create | Action::Read if edit.from.is_none() => {
                        format!(" = {}", shown(edit.to.as_ref(), 0))
                    }
                    _ => format!(": {}", arrow(edit)),
                };
                lines.push((Tone::Faint, format!("    {}{change}", edit.field)));
            }
            lines.extend(step.repairs.iter().map(|repair| {
                (Tone::Plain, format!("    {} (drift): {}", repair.field, arrow(repair)))
            }));
        }
        if !self.overrides.is_empty() {
            lines.extend((!lines.is_empty()).then(|| (Tone::Plain, String::new())));
            lines.push((Tone::Plain, "Set live, and kept:".to_owned()));
            lines.extend(
                self.overrides.iter().map(|live| (Tone::Faint, format!("    {}", live.describe()))),
            );
        }
        lines
    }

    /// `2 to create, 1 to delete`.
    pub fn tally(&self) -> String {
        let mut counts = BTreeMap::new();
        self.steps.iter().for_each(|step| *counts.entry(step.action).or_insert(0) += 1);
        let parts: Vec<_> =
            counts.iter().map(|(action, count)| format!("{count} to {}", action.name())).collect();
        if parts.is_empty() { "nothing to do".to_owned() } else { parts.join(", ") }
    }
}

/// Long values are shown from just before the place where they part.
fn arrow(change: &Difference) -> String {
    let [from, to] = [&change.from, &change.to]
        .map(|value| value.as_ref().map(Value::to_string).unwrap_or_default());
    let same = from.chars().zip(to.chars()).take_while(|(a, b)| a == b).count();
    let skip = if same > LONGEST_VALUE / 2 { same - LONGEST_VALUE / 4 } else { 0 };
    format!("{} → {}", shown(change.from.as_ref(), skip), shown(change.to.as_ref(), skip))
}

fn shown(value: Option<&Value>, skip: usize) -> String {
    let Some(value) = value else { return "(not set)".to_owned() };
    let rest: String =
        (skip > 0).then_some('…').into_iter().chain(value.to_string().chars().skip(skip)).collect();
    text::shorten(&rest, LONGEST_VALUE)
}
