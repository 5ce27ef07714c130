//! The result of an operation.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::{
    engine::{Findings, Plan, StepResult},
    model::{Action, Address, Endpoints, Id, Outcome, TargetReport, Verb, text},
    ops::{query::places::PlaceRow, stack::guard::RecordView},
    render::Severity,
};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    /// The operation's id in the history.
    pub id: Option<Id>,
    pub outcome: Outcome,
    pub message: String,
    /// The number of tasks that ran successfully.
    pub ran: usize,
    pub created: usize,
    /// The number of existing resources that were taken over by their id.
    pub imported: usize,
    pub updated: usize,
    pub deleted: usize,
    pub read: usize,
    /// The number of interrupted steps that a read showed to have completed.
    pub resumed: usize,
    pub skipped: usize,
    pub failures: Vec<Failure>,
    /// The failures that only `state resolve` can resolve.
    pub undecided: BTreeSet<Address>,
    pub warnings: Vec<String>,
    pub drifted: BTreeSet<Address>,
    pub unhealthy: BTreeSet<Address>,
    /// For a check: the records that have unapplied changes.
    pub pending: BTreeSet<Address>,
    pub targets: Vec<TargetSummary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<RecordView>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<RecordView>,
    /// For an import: the backup file of the replaced state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<String>,
    /// For a rollback: the operations that it rolled back, newest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub undone: Vec<Id>,
    /// Whether this is a deploy that `rollback --operation` can roll back.
    #[serde(skip)]
    pub is_reversible: bool,
    /// Whether someone else has since changed the same fields, so that rolling back this operation
    /// is no longer the right advice.
    #[serde(skip)]
    pub is_overtaken: bool,
    /// For the history: the addresses where steps ran. `passed_over` says why other steps did not.
    #[serde(skip)]
    pub touched: BTreeSet<Address>,
    #[serde(skip)]
    pub passed_over: BTreeMap<Address, String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    pub address: Address,
    pub error: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct TargetSummary {
    pub name: String,
    /// The route, if the target is a balancer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<Address>,
    /// The service's placement, if the target is a host or a cluster.
    #[serde(flatten)]
    pub share: Option<PlacementSummary>,
    pub create: Endpoints,
    pub destroy: Endpoints,
    pub error: Option<String>,
    pub took_ms: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct PlacementSummary {
    pub service: Address,
    pub state: &'static str,
    pub desired: usize,
    pub ready: usize,
    #[serde(skip)]
    pub severity: Severity,
}

impl Summary {
    pub fn fail(&mut self, address: &Address, error: String) {
        if self.failures.iter().all(|earlier| earlier.address != *address) {
            self.failures.push(Failure { address: address.clone(), error });
        }
    }

    /// Records the result of waiting for the agent.
    pub fn add_wait(&mut self, address: &Address, waited: Result<Option<String>, String>) {
        match waited {
            Ok(warning) => self.warnings.extend(warning),
            Err(error) => self.fail(address, error),
        }
    }

    pub fn count(&mut self, plan: &Plan, results: Vec<StepResult>) {
        for (step, result) in plan.steps.iter().zip(results) {
            self.deleted +=
                usize::from(step.delete_first && result == StepResult::Done(Action::Replace));
            if step.is_shown() || !matches!(result, StepResult::Skipped(_)) {
                self.note(&step.address, step.action, result);
            }
        }
    }

    pub fn note(&mut self, address: &Address, planned: Action, result: StepResult) {
        match result {
            StepResult::Unneeded if planned == Action::Resume => self.resumed += 1,
            StepResult::Unneeded => return,
            StepResult::Skipped(why) => {
                self.skipped += 1;
                self.passed_over.insert(address.clone(), why);
                return;
            }
            StepResult::Done(Action::Create | Action::Replace)
            | StepResult::TookOver(_)
            | StepResult::Found => {
                self.created += 1;
            }
            StepResult::Done(Action::Delete) | StepResult::LetGo => self.deleted += 1,
            StepResult::Done(Action::Import) => self.imported += 1,
            StepResult::Done(Action::Run) => self.ran += 1,
            StepResult::Done(Action::Read) => self.read += 1,
            StepResult::Done(_) => self.updated += 1,
            StepResult::Failed(error) => {
                self.failures.push(Failure { address: address.clone(), error });
            }
            StepResult::Undecided(error) => {
                self.undecided.insert(address.clone());
                self.failures.push(Failure { address: address.clone(), error });
            }
        }
        self.touched.insert(address.clone());
    }

    /// Returns the outcome and reason for each record that failed or was skipped.
    pub fn unsuccessful(&self) -> BTreeMap<Address, (Outcome, String)> {
        let unreached =
            if self.outcome == Outcome::Cancelled { self.outcome } else { Outcome::Failed };
        let skipped = self
            .passed_over
            .iter()
            .map(|(at, why)| (at.clone(), (unreached, format!("skipped: {why}"))));
        let failed = self.failures.iter().map(|Failure { address, error }| {
            let outcome =
                if self.undecided.contains(address) { Outcome::Undecided } else { Outcome::Failed };
            (address.root(), (outcome, error.clone()))
        });
        skipped.chain(failed).collect()
    }

    pub fn add_findings(&mut self, findings: Findings) {
        self.read += findings.read;
        self.drifted.extend(findings.drifted);
        self.unhealthy.extend(findings.unhealthy);
        self.failures.extend(
            findings.unknown.into_iter().map(|(address, error)| Failure { address, error }),
        );
    }

    pub fn add_target(&mut self, report: &TargetReport) {
        if let Some(error) = &report.error {
            self.fail(&report.address, error.clone());
        }
        self.targets.push(TargetSummary {
            name: report.name().to_owned(),
            route: Some(report.address.root()),
            share: None,
            create: report.create.clone(),
            destroy: report.destroy.clone(),
            error: report.error.clone(),
            took_ms: report.took_ms,
        });
    }

    pub fn add_place(&mut self, service: Address, row: PlaceRow) {
        let PlaceRow { name, state, desired, ready, error, severity } = row;
        self.targets.push(TargetSummary {
            name: name.to_string(),
            route: None,
            share: Some(PlacementSummary { service, state, desired, ready, severity }),
            create: Endpoints::new(),
            destroy: Endpoints::new(),
            error,
            took_ms: 0,
        });
    }

    /// Reports the number of changed records if no step shows that anything happened.
    pub fn report_record_changes(&mut self, changed: usize) {
        if self.is_clean()
            && self.ran + self.created + self.imported + self.updated + self.deleted == 0
            && changed > 0
        {
            self.message = format!("{} changed", text::counted(changed, "record"));
        }
    }

    /// Returns the command that rolls back a failed or cancelled deploy.
    pub fn rollback_command(&self) -> Option<String> {
        let is_unsuccessful = matches!(self.outcome, Outcome::Failed | Outcome::Cancelled);
        let id = self.id.filter(|_| self.is_reversible && is_unsuccessful && !self.is_overtaken)?;
        Some(format!("rollback --operation {}", id.short()))
    }

    pub fn is_clean(&self) -> bool {
        self.failures.is_empty() && self.skipped == 0
    }

    /// Sets the outcome, and appends the counts to the message.
    pub fn conclude(&mut self, verb: Verb, cancelled: bool) {
        let changed_targets =
            self.targets.iter().filter(|t| !t.create.is_empty() || !t.destroy.is_empty()).count();
        let differences =
            self.drifted.len() + self.unhealthy.len() + self.pending.len() + changed_targets;
        self.outcome = if cancelled {
            Outcome::Cancelled
        } else if !self.undecided.is_empty() {
            Outcome::Undecided
        } else if !self.is_clean() {
            Outcome::Failed
        } else if verb == Verb::Check && differences > 0 {
            Outcome::Differs
        } else {
            Outcome::Done
        };
        let counts = [
            (self.read, "read"),
            (self.drifted.len(), "drifted"),
            (self.unhealthy.len(), "unhealthy"),
            (self.pending.len(), "not applied"),
            (self.ran, "ran"),
            (self.created, "created"),
            (self.imported, "imported"),
            (self.updated, "updated"),
            (self.deleted, "deleted"),
            (self.resumed, "resumed"),
            (self.failures.len().saturating_sub(self.undecided.len()), "failed"),
            (self.undecided.len(), "undecided"),
            (self.skipped, "skipped"),
        ];
        let mut parts: Vec<String> =
            cancelled.then(|| "cancelled".to_owned()).into_iter().collect();
        parts.extend(Some(std::mem::take(&mut self.message)).filter(|message| !message.is_empty()));
        parts.extend(
            counts
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, word)| format!("{count} {word}")),
        );
        let answered =
            self.targets.iter().filter(|it| it.error.is_none() && it.route.is_some()).count();
        if verb == Verb::Check && changed_targets > 0 {
            parts.push(format!("{} out of sync", text::counted(changed_targets, "target")));
        } else if answered > 0 {
            parts.push(format!("{} in sync", text::counted(answered, "target")));
        }
        self.message = if parts.is_empty() { "nothing to do".to_owned() } else { parts.join(", ") };
    }
}
