//! Formats a plan for an operator to review.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use super::{
    Override, Tone, Variable, changed_lines,
    records::Changes,
    restarts::{self, Restart},
};
use crate::{
    engine::{Cause, Plan, Step},
    kinds::file,
    model::{Action, Address, Author, Difference, Hash, Record, fields, place::ON, seal, text},
    runtime::spec,
    store::State,
};

const MAX_VALUE_WIDTH: usize = 72;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Preview {
    /// A hash that is equal for plans that would do the same thing.
    pub hash: Hash,
    pub steps: Vec<Step>,
    pub restarts: Vec<Restart>,
    pub warnings: Vec<String>,
    /// The variables as they will be after the apply.
    pub vars: Vec<Variable>,
    pub overrides: Vec<Override>,
    /// Values set live that a manifest edit or `--reset` now overrides.
    pub overridden: Vec<Override>,
    pub last_apply: Option<Author>,
    /// The last rollback, if it came after the last apply.
    pub last_rollback: Option<Author>,
}

impl Preview {
    /// Builds the preview of a plan, including the record changes that need no step of their own.
    pub fn with_changes(plan: &Plan, (before, after): (&State, &State), changes: &Changes) -> Self {
        let step = |(address, after): (&Address, &Option<Record>)| match (
            before.records.get(address),
            after,
        ) {
            (Some(before), Some(after)) => {
                // If the manifest only catches up with a value set live, the spec is unchanged and
                // no step is shown.
                let edits = fields::diff(&before.spec, &after.spec);
                let mut step = Step::of_record(address, Action::Record, edits);
                step.rotated.extend(after.rotated_since(before));
                (!step.edits.is_empty() || !step.rotated.is_empty()).then_some(step)
            }
            (None, Some(_)) => Some(Step::of_record(address, Action::Record, Vec::new())),
            (_, None) => Some(Step::of_record(address, Action::Delete, Vec::new())),
        };
        Self {
            restarts: restarts::of(plan, before, after),
            ..Self::new(plan, changes.iter().filter_map(step).collect())
        }
    }

    pub fn new(plan: &Plan, record_edits: Vec<Step>) -> Self {
        let mut steps: Vec<_> = plan.steps.iter().filter(|step| step.is_shown()).cloned().collect();
        let planned: BTreeMap<_, _> =
            steps.iter().enumerate().rev().map(|(at, step)| (step.address.clone(), at)).collect();
        for edited in record_edits {
            match planned.get(&edited.address).map(|&at| &mut steps[at]) {
                None => steps.push(edited),
                // Fields such as `protect` are not inputs, but should still appear in the plan.
                Some(step) if !matches!(step.action, Action::Create | Action::Read) => {
                    let is_shown = |edit: &Difference| {
                        step.edits.iter().any(|own| fields::overlap(&own.field, &edit.field))
                    };
                    let more: Vec<_> =
                        edited.edits.into_iter().filter(|edit| !is_shown(edit)).collect();
                    step.edits.extend(more);
                }
                Some(_) => {}
            }
        }
        for edit in steps.iter_mut().flat_map(|step| &mut step.edits) {
            if edit.field == spec::ENV_FILE_DIGEST {
                let [from, to] = [(&edit.from, "(as applied)"), (&edit.to, "(as they are now)")]
                    .map(|(side, said)| side.as_ref().map(|_| said.into()));
                *edit = Difference { field: "env_file.variables".to_owned(), from, to };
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
        Self { hash, steps, ..Self::default() }
    }

    pub fn lines(&self) -> Vec<(Tone, String)> {
        let mut lines: Vec<_> = self.steps.iter().flat_map(step_lines).collect();
        let [lost, kept] = [&self.overridden, &self.overrides]
            .map(|list| list.iter().map(Override::describe).collect::<Vec<_>>());
        let lists = [
            (Tone::Warning, "Restarts:", self.restarts.iter().map(Restart::describe).collect()),
            (Tone::Warning, "Warnings:", self.warnings.clone()),
            (Tone::Plain, "Variables:", self.vars.iter().map(Variable::describe).collect()),
            (Tone::Warning, "Set live, and now overridden by the manifest:", lost),
            (Tone::Plain, "Set live, and kept:", kept),
        ];
        let gap = |lines: &mut Vec<_>| {
            lines.extend((!lines.is_empty()).then(|| (Tone::Plain, String::new())));
        };
        for (tone, title, list) in lists.into_iter().filter(|(.., list)| !list.is_empty()) {
            gap(&mut lines);
            lines.push((tone, title.to_owned()));
            lines.extend(list.iter().map(|item| (Tone::Faint, format!("    {item}"))));
        }
        let past = last_deploys(self.last_apply.as_ref(), self.last_rollback.as_ref());
        if !past.is_empty() {
            gap(&mut lines);
            lines.extend(past.into_iter().map(|line| (Tone::Plain, line)));
        }
        lines
    }

    /// Counts the steps by action, such as `2 to create, 1 to delete`.
    pub fn tally(&self) -> String {
        let mut counts = BTreeMap::new();
        self.steps.iter().for_each(|step| *counts.entry(step.action).or_insert(0) += 1);
        let parts: Vec<_> =
            counts.iter().map(|(action, count)| format!("{count} to {}", action.name())).collect();
        if parts.is_empty() { "nothing to do".to_owned() } else { parts.join(", ") }
    }
}

/// Returns the last rollback of a whole operation, unless something has been applied since.
pub fn standing_rollback(state: &State) -> Option<Author> {
    let applied = state.last_apply.as_ref().map(|apply| apply.at);
    state.last_rollback.clone().filter(|rollback| Some(rollback.at) >= applied)
}

pub fn last_deploys(apply: Option<&Author>, rollback: Option<&Author>) -> Vec<String> {
    let rendered = |(what, author): (&str, Option<&Author>)| {
        let Author { actor, at, operation, .. } = author?;
        Some(format!("{what} by {actor} at {at} UTC (operation {})", operation.short()))
    };
    [("Last applied", apply), ("Rolled back since", rollback)]
        .into_iter()
        .filter_map(rendered)
        .collect()
}

fn remarks(step: &Step) -> Vec<String> {
    let why = match (step.cause, &step.rename) {
        _ if step.old_copy && step.found => {
            "its old entry only; that resource was adopted and is kept".to_owned()
        }
        _ if step.old_copy => "its old copy".to_owned(),
        (Cause::RolledBack, _) => "not run again".to_owned(),
        _ if step.action == Action::Record => "the record only".to_owned(),
        (Cause::LetGo, Some(heir)) => format!("the entry only; {heir} takes it over"),
        (_, Some(former)) => format!("taken over from {former}"),
        (Cause::Edit, _) => String::new(),
        (Cause::LetGo, _) if step.found => {
            "the entry only; the resource was adopted and is kept".to_owned()
        }
        (Cause::LetGo, _) => "the entry only; the resource is external".to_owned(),
        (Cause::Drift, _) if step.action == Action::Create => "the resource is missing".to_owned(),
        (Cause::Drift, _) => "drift".to_owned(),
        (Cause::Retry, _) => "retry after a failure".to_owned(),
        (Cause::InFlight, _) => "a step is running or was interrupted".to_owned(),
        (Cause::Undecided, _) => "a step was interrupted; run `trueup state resolve`".to_owned(),
    };
    let order = (step.action == Action::Replace).then(|| {
        let first = match (step.delete_first, step.loses_data) {
            (true, true) => "the old one is deleted first, with all its data",
            (true, false) => "the old one is deleted first",
            (false, _) => "the new one is created first",
        };
        first.to_owned()
    });
    let moves = (step.loses_data && !step.delete_first)
        .then(|| "what trueup created there is deleted and recreated".to_owned());
    let is_unsure =
        !step.certain && matches!(step.action, Action::Run | Action::Update | Action::Replace);
    let unsure = is_unsure.then(|| "if its inputs change".to_owned());
    let edited = |field| step.edits.iter().find(|edit| edit.field == field);
    let left = edited(ON)
        .filter(|_| step.address.kind() == file::KIND || step.delete_first)
        .and_then(|on| {
            let hosts = |side: &Option<Value>| {
                side.as_ref().and_then(Value::as_array).cloned().unwrap_or_default()
            };
            let left = hosts(&on.from).into_iter().filter(|host| !hosts(&on.to).contains(host));
            let left = text::listed(left.map(|host| fields::show(&host)));
            (!left.is_empty()).then(|| format!("deleted on {left}"))
        });
    let stops = edited("state").is_some_and(|it| it.to == Some("stopped".into()))
        || edited("instances").is_some_and(|it| it.to == Some(0.into()));
    let stops =
        (stops && step.action == Action::Update).then(|| "its instances are stopped".to_owned());
    let rotated = step.rotated.iter().map(|name| format!("secret {name} has changed"));
    let problem = step.problem.iter().map(|problem| format!("will fail: {problem}"));
    [why]
        .into_iter()
        .chain(unsure)
        .chain(order)
        .chain(moves)
        .chain(left)
        .chain(stops)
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
        Action::Run => (Tone::Busy, '>'),
        Action::Update | Action::Resume | Action::Record => (Tone::Warning, '~'),
    };
    let why = match remarks(step).join("; ") {
        none if none.is_empty() => none,
        remarks => format!(" ({remarks})"),
    };
    let mut lines = vec![(tone, format!("{sign} {:<7} {}{why}", step.action.name(), step.address))];
    for edit @ Difference { field, from, to } in &step.edits {
        let rendered = match step.action {
            Action::Read if step.cause == Cause::Drift => change(Tone::Faint, "drift", edit),
            Action::Create | Action::Read | Action::Run if from.is_none() => {
                vec![(Tone::Faint, format!("    {field} = {}", shown(to.as_ref(), 0)))]
            }
            _ if from == to => vec![(
                Tone::Faint,
                format!("    {field} (secret rotated): {}", shown(to.as_ref(), 0)),
            )],
            _ => change(Tone::Faint, "edit", edit),
        };
        lines.extend(rendered);
    }
    lines.extend(step.repairs.iter().flat_map(|drift| change(Tone::Plain, "drift", drift)));
    lines
}

/// Formats one changed field. Multi-line text is compared line by line.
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

/// Formats `from → to`. Long values are shown from just before their first difference.
fn arrow(change: &Difference) -> String {
    let [from, to] = [&change.from, &change.to]
        .map(|value| value.as_ref().map(Value::to_string).unwrap_or_default());
    let skip = text::diff_offset(&from, &to, MAX_VALUE_WIDTH);
    format!("{} → {}", shown(change.from.as_ref(), skip), shown(change.to.as_ref(), skip))
}

pub fn shown(value: Option<&Value>, skip: usize) -> String {
    let Some(value) = value else { return "(not set)".to_owned() };
    text::excerpt(&value.to_string(), skip, MAX_VALUE_WIDTH)
}
