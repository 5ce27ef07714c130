//! One step of a plan, and what an operator is told about it.

use super::decision::{Cause, Decision};
use crate::model::{Action, Address, Difference, Fields, secret_ref};
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[expect(clippy::struct_excessive_bools, reason = "each is a separate field in the plan's JSON")]
pub struct Step {
    pub address: Address,
    pub action: Action,
    pub cause: Cause,
    pub edits: Vec<Difference>,
    pub repairs: Vec<Difference>,
    /// The secrets whose new values are among the edits.
    pub rotated: BTreeSet<String>,
    /// Whether this deletes only the old copy left by a replacement, not the whole address.
    pub old_copy: bool,
    /// For a replacement: the old and the new resource cannot exist together.
    pub delete_first: bool,
    /// For a replacement: the fields that cannot change in place, if the kind names them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub forced_by: Vec<String>,
    /// The provider's type, if there is one. A removal is skipped after a failed create of the same
    /// type, which may be the same resource under a new name.
    #[serde(skip)]
    pub resource_type: Option<String>,
    /// Whether this is a delete that a replacement waits for: a removal, or the first half of
    /// another replacement.
    #[serde(skip)]
    pub early: bool,
    /// Whether the step deletes a resource that contains more than its record describes. A file
    /// does not.
    #[serde(skip)]
    pub loses_data: bool,
    /// For a delete: the resource existed before trueup managed it, and is left in place.
    pub found: bool,
    /// For a create and a delete that together rename one resource: the other step's address.
    pub rename: Option<Address>,
    /// Whether the action is certain. False if it depends on values that are only known after
    /// apply.
    pub certain: bool,
    /// Why the step is going to fail.
    pub problem: Option<String>,
    /// Whether the step must not start, because it would not detect `problem` itself.
    #[serde(skip)]
    pub held: bool,
    /// The agent does the work, and the step waits for it.
    #[serde(skip)]
    pub delegated: bool,
    /// For a delegated step: the record's resolved inputs, as far as they are known.
    #[serde(skip)]
    pub inputs: Option<Fields>,
    /// The dotted names of the inputs that are only known after apply.
    #[serde(skip)]
    pub unknown: Vec<String>,
    /// The steps that have to succeed first, by position.
    #[serde(skip)]
    pub after: BTreeSet<usize>,
}

impl Step {
    pub(super) fn new(address: &Address, decision: Decision, delegated: bool) -> Self {
        let Decision { action, cause, edits, repairs, delete_first } = decision;
        let (address, after) = (address.clone(), BTreeSet::new());
        let rotated = edits.iter().flat_map(secret_ref::rotated).collect();
        Self {
            address,
            action,
            cause,
            edits,
            repairs,
            rotated,
            old_copy: false,
            delete_first,
            forced_by: Vec::new(),
            resource_type: None,
            early: false,
            loses_data: false,
            found: false,
            inputs: None,
            unknown: Vec::new(),
            rename: None,
            problem: None,
            certain: true,
            held: false,
            delegated,
            after,
        }
    }

    pub(super) fn decision(&self) -> Decision {
        let Self { action, cause, delete_first, .. } = *self;
        Decision {
            action,
            cause,
            edits: self.edits.clone(),
            repairs: self.repairs.clone(),
            delete_first,
        }
    }

    pub(super) fn take(&mut self, decision: Decision) {
        Decision {
            action: self.action,
            cause: self.cause,
            edits: self.edits,
            repairs: self.repairs,
            delete_first: self.delete_first,
        } = decision;
    }

    /// Creates a preview-only step for a record change that needs no real step.
    pub fn of_record(address: &Address, action: Action, edits: Vec<Difference>) -> Self {
        Self::new(address, Decision::new(action, Cause::Edit, edits), false)
    }

    /// Whether the step deletes its whole address, with no other address taking over the resource.
    pub fn removes(&self) -> bool {
        self.action == Action::Delete && !self.old_copy && self.rename.is_none()
    }

    /// Whether the step is certain to destroy the resource's data in order to recreate it.
    pub fn recreates(&self) -> bool {
        self.loses_data && self.certain && self.problem.is_none()
    }

    /// Whether to show the step to the operator. Bookkeeping and precautionary clean-ups are
    /// hidden.
    pub fn is_shown(&self) -> bool {
        (self.action != Action::Record
            || self.problem.is_some()
            || matches!(self.cause, Cause::RolledBack | Cause::Scheduled))
            && (self.certain || !self.old_copy)
            && !(self.early && self.action == Action::Replace)
    }
}
