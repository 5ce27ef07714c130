//! A plan as an operator reviews it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

use super::{Tone, changed_lines};
use crate::{
    engine::{Cause, Plan, Step},
    model::{Action, Address, Difference, Hash, Record, Timestamp, fields, seal, text},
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
    /// Values set live that an edit of the manifest now overrides.
    pub overridden: Vec<Override>,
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
                let mut step = Step::of_record(address, Action::Record, edits);
                step.rotated.extend(after.rotated_since(before));
                (!step.edits.is_empty() || !step.rotated.is_empty()).then_some(step)
            }
            (None, Some(_)) => Some(Step::of_record(address, Action::Record, Vec::new())),
            (_, None) => Some(Step::of_record(address, Action::Delete, Vec::new())),
        };
        changes.iter().filter_map(step).collect()
    }

    pub(super) fn new(plan: &Plan, record_edits: Vec<Step>) -> Self {
        let mut steps: Vec<_> = plan.steps.iter().filter(|step| step.is_shown()).cloned().collect();
        let planned: BTreeMap<_, _> =
            steps.iter().enumerate().rev().map(|(at, step)| (step.address.clone(), at)).collect();
        for edited in record_edits {
            match planned.get(&edited.address).map(|&at| &mut steps[at]) {
                None => steps.push(edited),
                // Fields such as `protect` are no inputs, and belong in the plan all the same.
                Some(step) if !matches!(step.action, Action::Create | Action::Read) => {
                    let is_shown = |edit: &Difference| {
                        step.edits.iter().any(|own| overlap(&own.field, &edit.field))
                    };
                    let more: Vec<_> =
                        edited.edits.into_iter().filter(|edit| !is_shown(edit)).collect();
                    step.edits.extend(more);
                }
                Some(_) => {}
            }
        }
        // Until the first apply has stored a key, fingerprints differ from one plan to the next.
        for edit in steps.iter_mut().flat_map(|step| step.edits.iter_mut().chain(&mut step.repairs))
        {
            for value in edit.from.iter_mut().chain(&mut edit.to) {
                *value = seal::bare_value(value);
            }
        }
        let hash = Hash::of_bytes(&serde_json::to_vec(&steps).unwrap_or_default());
        Self { hash, steps, overrides: Vec::new(), overridden: Vec::new() }
    }

    /// `before` has the records that the plan changes, as they were.
    pub(super) fn with_overrides(
        self,
        kinds: &Kinds,
        before: &State,
        state: &State,
        scope: &BTreeSet<Address>,
    ) -> Self {
        let overridden = overrides(kinds, before.records.values()).into_iter().filter_map(|live| {
            let [old, new] = [before, state].map(|state| state.records.get(&live.address));
            let edits = fields::diff(&old?.spec, &new?.spec);
            let edit = edits.into_iter().find(|edit| overlap(&edit.field, &live.field))?;
            Some(Override { manifest: edit.to, ..live })
        });
        let records = scope.iter().filter_map(|address| state.records.get(address));
        Self { overrides: overrides(kinds, records), overridden: overridden.collect(), ..self }
    }

    pub fn lines(&self) -> Vec<(Tone, String)> {
        let mut lines: Vec<_> = self.steps.iter().flat_map(step_lines).collect();
        let lists = [
            (Tone::Warning, "Set live, and now overridden by the manifest:", &self.overridden),
            (Tone::Plain, "Set live, and kept:", &self.overrides),
        ];
        for (tone, title, list) in lists.into_iter().filter(|(.., list)| !list.is_empty()) {
            lines.extend((!lines.is_empty()).then(|| (Tone::Plain, String::new())));
            lines.push((tone, title.to_owned()));
            lines.extend(list.iter().map(|live| (Tone::Faint, format!("    {}", live.describe()))));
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

fn overlap(one: &str, other: &str) -> bool {
    fields::is_under(one, other) || fields::is_under(other, one)
}

fn remarks(step: &Step) -> Vec<String> {
    let why = match (step.cause, &step.rename) {
        _ if step.old_copy => "its old copy".to_owned(),
        _ if step.action == Action::Record => "the record only".to_owned(),
        (Cause::LetGo, Some(heir)) => format!("the entry only; {heir} takes it over"),
        (_, Some(former)) => format!("taken over from {former}"),
        (Cause::Edit, _) => String::new(),
        (Cause::LetGo, _) => "the entry only; it is external".to_owned(),
        (Cause::Drift, _) if step.action == Action::Create => "it is gone".to_owned(),
        (Cause::Drift, _) => "drift".to_owned(),
        (Cause::Retry, _) => "it failed before".to_owned(),
        (Cause::InFlight, _) => "a step on it is in flight, or was interrupted".to_owned(),
        (Cause::Undecided, _) => {
            "a step on it was interrupted, and needs `trueup state resolve`".to_owned()
        }
    };
    let order = (step.action == Action::Replace).then(|| {
        let first = if step.delete_first {
            "the old one is deleted first"
        } else {
            "the new one is made first"
        };
        format!("{}{first}", if step.certain { "" } else { "if its inputs turn out to change; " })
    });
    let rotated = step.rotated.iter().map(|name| format!("secret {name} has changed"));
    let problem = step.problem.iter().map(|problem| format!("it will fail: {problem}"));
    [why]
        .into_iter()
        .chain(order)
        .chain(rotated)
        .chain(problem)
        .filter(|remark| !remark.is_empty())
        .collect()
}

fn step_lines(step: &Step) -> Vec<(Tone, String)> {
    let (tone, sign) = match step.action {
        Action::Create => (Tone::Good, '+'),
        Action::Delete => (Tone::Bad, '-'),
        Action::Replace => (Tone::Warning, '±'),
        Action::Read => (Tone::Busy, '<'),
        Action::Update | Action::Resume | Action::Record => (Tone::Warning, '~'),
    };
    let why = match remarks(step).join("; ") {
        none if none.is_empty() => none,
        remarks => format!(" ({remarks})"),
    };
    let mut lines = vec![(tone, format!("{sign} {:<7} {}{why}", step.action.name(), step.address))];
    for edit @ Difference { field, from, to } in &step.edits {
        let told = match step.action {
            Action::Read if step.cause == Cause::Drift => change(Tone::Faint, "drift", edit),
            Action::Create | Action::Read if from.is_none() => {
                vec![(Tone::Faint, format!("    {field} = {}", shown(to.as_ref(), 0)))]
            }
            _ if from == to => vec![(
                Tone::Faint,
                format!("    {field} (secret rotated): {}", shown(to.as_ref(), 0)),
            )],
            _ => change(Tone::Faint, "edit", edit),
        };
        lines.extend(told);
    }
    lines.extend(step.repairs.iter().flat_map(|drift| change(Tone::Plain, "drift", drift)));
    lines
}

/// Text of several lines is compared line by line.
fn change(tone: Tone, cause: &str, difference: &Difference) -> Vec<(Tone, String)> {
    let head = format!("    {} ({cause}):", difference.field);
    match changed_lines(difference.from.as_ref(), difference.to.as_ref()) {
        none if none.is_empty() => vec![(tone, format!("{head} {}", arrow(difference)))],
        lines => [(tone, head)]
            .into_iter()
            .chain(lines.into_iter().map(|(tone, line)| (tone, format!("      {line}"))))
            .collect(),
    }
}

/// Long values are shown from just before the place where they part.
fn arrow(change: &Difference) -> String {
    let [from, to] = [&change.from, &change.to]
        .map(|value| value.as_ref().map(Value::to_string).unwrap_or_default());
    let skip = text::lead_in(&from, &to, LONGEST_VALUE);
    format!("{} → {}", shown(change.from.as_ref(), skip), shown(change.to.as_ref(), skip))
}

fn shown(value: Option<&Value>, skip: usize) -> String {
    let Some(value) = value else { return "(not set)".to_owned() };
    text::excerpt(&value.to_string(), skip, LONGEST_VALUE)
}
