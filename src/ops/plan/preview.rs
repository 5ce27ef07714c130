//! Formats a plan for an operator to review.

use std::collections::BTreeMap;

use serde::Serialize;

use super::restarts::{self, Restart};
use crate::{
    engine::{Plan, Step},
    kinds::file,
    model::{Action, Address, Author, Difference, Hash, Record, fields, secret_ref},
    ops::{
        query::overrides::{Override, Variable},
        write::batch::Changes,
    },
    render::{
        Severity,
        plan::{last_deploys, step_lines},
    },
    runtime::{container_spec, spec},
    store::State,
};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Preview {
    /// A hash that is equal for plans that would do the same thing.
    pub hash: Hash,
    pub steps: Vec<Step>,
    pub restarts: Vec<Restart>,
    pub reloads: Vec<Restart>,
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
        let restarts = restarts::of(plan, before, after);
        Self {
            reloads: restarts::reloads(plan, after, &restarts),
            restarts,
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
        for step in &mut steps {
            container_spec::summarise(&mut step.edits);
        }
        for edit in steps.iter_mut().flat_map(|step| &mut step.edits) {
            if edit.field == spec::ENV_FILE_DIGEST {
                let [from, to] = [(&edit.from, "(as applied)"), (&edit.to, "(as they are now)")]
                    .map(|(side, label)| side.as_ref().map(|_| label.into()));
                *edit = Difference { field: "env_file.variables".to_owned(), from, to };
            }
        }
        // Until the first apply has stored a key, fingerprints differ from one plan to the next.
        for edit in steps.iter_mut().flat_map(|step| step.edits.iter_mut().chain(&mut step.repairs))
        {
            for value in edit.from.iter_mut().chain(&mut edit.to) {
                *value = secret_ref::bare_value(value);
            }
        }
        let hash = Hash::of_bytes(&serde_json::to_vec(&steps).unwrap_or_default());
        Self { hash, steps, ..Self::default() }
    }

    pub fn lines(&self) -> Vec<(Severity, String)> {
        let of_step = |step: &Step| step_lines(step, step.address.kind() == file::KIND);
        let mut lines: Vec<_> = self.steps.iter().flat_map(of_step).collect();
        let [lost, kept] = [&self.overridden, &self.overrides]
            .map(|list| list.iter().map(Override::describe).collect::<Vec<_>>());
        let lists = [
            (Severity::Warning, "Restarts:", self.restarts.iter().map(Restart::describe).collect()),
            (Severity::Plain, "Reloads:", self.reloads.iter().map(Restart::describe).collect()),
            (Severity::Warning, "Warnings:", self.warnings.clone()),
            (Severity::Plain, "Variables:", self.vars.iter().map(Variable::describe).collect()),
            (Severity::Warning, "Set live, and now overridden by the manifest:", lost),
            (Severity::Plain, "Set live, and kept:", kept),
        ];
        let gap = |lines: &mut Vec<_>| {
            lines.extend((!lines.is_empty()).then(|| (Severity::Plain, String::new())));
        };
        for (severity, title, list) in lists.into_iter().filter(|(.., list)| !list.is_empty()) {
            gap(&mut lines);
            lines.push((severity, title.to_owned()));
            lines.extend(list.iter().map(|item| (Severity::Faint, format!("    {item}"))));
        }
        let past = last_deploys(self.last_apply.as_ref(), self.last_rollback.as_ref());
        if !past.is_empty() {
            gap(&mut lines);
            lines.extend(past.into_iter().map(|line| (Severity::Plain, line)));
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
