//! Plans for kinds whose changes only an outside program can work out.
//!
//! The planner stays a pure function. Where it needs such a program's plan, it lists a
//! [`Question`]. [`super::answer_questions`] asks, and plans again until none is left. A step asks once
//! more before it acts, unless nothing that the answer depends on can have changed.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;

use super::{
    call::{Call, SavedPlan},
    decision::{Cause, Decision},
};
use crate::model::{Action, Address, Difference, Entry, Fields, Planned, Record};

/// The input that has the digest of the record through which a resource is reached. When that
/// changes, the resource is planned again.
pub const ACCESS_DIGEST: &str = "access_digest";

/// A kind that has one encrypts its own outputs and private state, and each result replaces both
/// whole.
#[async_trait]
pub trait ResourcePlanner: Send + Sync {
    /// Returns the record whose inputs say how to reach the resource. Each call gets those, from
    /// [`Call::access`].
    fn access(&self, inputs: &Fields) -> Option<Address>;

    /// Returns the id of an existing resource to take over instead of creating one.
    fn import_id(&self, inputs: &Fields) -> Option<String>;

    /// Returns the type of resource that these inputs describe.
    fn type_name(&self, inputs: &Fields) -> String;

    /// Returns the id in a resource's outputs. Two resources of a type can have the same.
    fn id(&self, outputs: &Fields) -> Option<String>;

    /// Returns the name that these inputs give the resource, if they give it one.
    fn given_name(&self, inputs: &Fields) -> Option<String>;

    /// Works out what would bring the resource to the question's inputs. Changes nothing.
    async fn plan(&self, question: &Question, call: &Call) -> Result<Answer, NoAnswer>;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    pub address: Address,
    pub inputs: Fields,
    /// The dotted names of the inputs that are only known after apply.
    pub unknown: Vec<String>,
    pub start: Start,
    pub is_external: bool,
    /// The inputs of the record that [`ResourcePlanner::access`] names.
    pub access: Option<Fields>,
}

/// What a change starts from.
#[derive(Clone, Debug, PartialEq)]
pub enum Start {
    Nothing,
    Entry(Box<Entry>),
    /// The resource with this id.
    Import(String),
    /// The resource with this id, which an interrupted create has made from the same inputs.
    Created(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    None,
    Create,
    Update,
    Replace { delete_first: bool },
}

#[derive(Clone, Debug)]
pub struct Answer {
    pub change: Change,
    pub edits: Vec<Difference>,
    /// The edits that undo a change made outside trueup.
    pub repairs: Vec<Difference>,
    /// The fields that cannot change in place.
    pub forced_by: Vec<String>,
    /// The fields whose new value this change would not deliver, each with what to do about that.
    pub unsent: Vec<(String, String)>,
    /// The outputs after the change.
    pub outputs: Planned,
    /// The outputs and the private state of the resource as it is now, if it exists.
    pub current: Option<(Fields, Fields)>,
    pub warnings: Vec<String>,
    pub saved: Option<SavedPlan>,
}

#[derive(Clone, Debug)]
pub enum NoAnswer {
    /// The inputs are wrong.
    Invalid(Vec<Mistake>),
    /// The reason may be gone by the time that the step runs.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mistake {
    pub address: Address,
    pub path: Vec<String>,
    pub message: String,
}

impl From<String> for NoAnswer {
    fn from(why: String) -> Self {
        Self::Failed(why)
    }
}

impl NoAnswer {
    /// Returns the reason as a step on `own` reports it.
    pub fn cause(&self, own: &Address) -> String {
        let one = |Mistake { address, path, message }: &Mistake| {
            let other = (address != own).then(|| address.to_string());
            format!(
                "{}: {message}",
                other.iter().chain(path).cloned().collect::<Vec<_>>().join(".")
            )
        };
        match self {
            Self::Invalid(mistakes) => mistakes.iter().map(one).collect::<Vec<_>>().join("; "),
            Self::Failed(why) => why.clone(),
        }
    }
}

pub type Answers = BTreeMap<Address, (Question, Result<Answer, NoAnswer>)>;

/// Whether a decision is only a guess until the kind's planner has been asked.
pub(super) fn is_needed(decision: &Decision) -> bool {
    matches!(decision.action, Action::Create | Action::Update | Action::Replace | Action::Read)
}

/// Returns what a change starts from. A resource that went missing is created again, not imported.
pub(super) fn start(
    planner: &dyn ResourcePlanner,
    (record, inputs): (&Record, &Fields),
    entry: Option<&Entry>,
    may_import: bool,
) -> Start {
    match entry.filter(|it| it.external == record.is_external()) {
        Some(entry) => Start::Entry(entry.clone().into()),
        None => (planner.import_id(inputs).filter(|_| may_import && !record.is_external()))
            .map_or(Start::Nothing, Start::Import),
    }
}

pub(super) fn without_digest(mut edits: Vec<Difference>) -> Vec<Difference> {
    edits.retain(|edit| edit.field != ACCESS_DIGEST);
    edits
}

impl Answer {
    /// Returns the decision that replaces `guess`.
    pub(super) fn decision(&self, question: &Question, guess: Decision) -> Decision {
        let (edits, repairs) = (self.edits.clone(), self.repairs.clone());
        let is_edited = guess.edits.iter().any(|edit| edit.field != ACCESS_DIGEST);
        let (action, cause) = match (&question.start, self.change) {
            _ if question.is_external => return guess,
            (Start::Import(_), _) => (Action::Import, Cause::Edit),
            (_, Change::None) => (Action::Record, Cause::Edit),
            (Start::Entry(_), Change::Create) => (Action::Create, Cause::Drift),
            (_, Change::Create) => (Action::Create, guess.cause),
            (_, change) => (
                if change == Change::Update { Action::Update } else { Action::Replace },
                if is_edited || repairs.is_empty() { guess.cause } else { Cause::Drift },
            ),
        };
        let delete_first =
            action == Action::Replace && self.change == Change::Replace { delete_first: true };
        Decision { action, cause, edits, repairs, delete_first }
    }

    /// Returns why the change may not be made, if it may not.
    pub(super) fn refusal(&self, question: &Question, guess: &Decision) -> Option<String> {
        let is_edited = |field: &str| {
            guess.edits.iter().any(|it| it.field == field && it.from.is_some() && it.to.is_some())
        };
        if let Some((field, advice)) = self.unsent.iter().find(|(field, _)| is_edited(field)) {
            return Some(format!("the provider would not send the new {field}; {advice}"));
        }
        let is_lost =
            matches!((&question.start, self.change), (Start::Import(_), Change::Replace { .. }));
        is_lost.then(|| format!(
            "the resource differs in {}, so it would be deleted after its import; make the inputs match it, or list what differs in `ignore_changes`",
            self.forced_by.join(", ")
        ))
    }
}

/// Returns the warnings of all answers. Many resources may have the same, which is given once.
pub fn warnings(answers: &Answers) -> Vec<String> {
    let mut seen = BTreeSet::new();
    let all =
        answers.iter().filter_map(|(address, (_, answer))| Some((address, answer.as_ref().ok()?)));
    all.flat_map(|(address, answer)| answer.warnings.iter().map(move |it| (address, it)))
        .filter(|(_, warning)| seen.insert(*warning))
        .map(|(address, warning)| format!("{address}: {warning}"))
        .collect()
}
