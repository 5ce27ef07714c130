//! The last applied state: one snapshot entry per resource or instance.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use super::{Action, Address, Fields, Hash, Id, Place, Span, Timestamp};

/// Distinguishes the old and the new copy of one address. Newer copies have higher numbers.
pub type Generation = u64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EntryId {
    pub address: Address,
    pub generation: Generation,
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{}", self.address, self.generation)
    }
}

/// The last applied state of one resource or instance. If its address has a part, its parent is the
/// entry at the address's root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub address: Address,
    pub generation: Generation,
    /// Set from before a step's side effect until its result is committed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<InFlight>,
    pub inputs: Fields,
    #[serde(default, skip_serializing_if = "Fields::is_empty")]
    pub outputs: Fields,
    /// State private to the kind. The engine never interprets it.
    #[serde(default, skip_serializing_if = "Fields::is_empty")]
    pub private: Fields,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub dependencies: BTreeSet<Address>,
    /// The canonical name of the resource that the entry owns, if its inputs or outputs provide
    /// one. An external entry owns none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owns: Option<String>,
    /// The stamp of the record that was fully applied. Dependents wait until it matches the current
    /// record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied: Option<Hash>,
    /// The record's timeout, kept because a delete still needs it after the record is removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// Why the resource is unhealthy, although it exists.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
    /// The resource may not match its inputs, for example after an interrupted update that no read
    /// could resolve.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub doubtful: bool,
    /// The resource is only read, never changed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub external: bool,
    /// The places where the resource existed before trueup managed it, so that a delete leaves it
    /// there.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub found: BTreeSet<Place>,
    /// The entry only groups its parts, and has no resource of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub group: bool,
    #[serde(default, skip_serializing_if = "Runs::is_empty")]
    pub runs: Runs,
    /// Where the resource is. `None` if its inputs say where, or if the store has only one machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<Place>,
}

/// The run history of an entry of a run-once kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Runs {
    /// Digests of the input values with which it has succeeded, latest first.
    pub succeeded: Vec<String>,
    /// The last run, if it failed. The entry's inputs are those of the last successful run.
    pub failed: Option<FailedRun>,
}

impl Runs {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedRun {
    /// The hash of the inputs that it was run with.
    pub attempt: Hash,
    pub reason: String,
    pub owner: Owner,
    pub at: Timestamp,
}

impl Entry {
    pub fn new(address: Address, generation: Generation, inputs: Fields) -> Self {
        Self {
            address,
            generation,
            step: None,
            inputs,
            outputs: Fields::new(),
            private: Fields::new(),
            dependencies: BTreeSet::new(),
            owns: None,
            applied: None,
            timeout: None,
            problems: Vec::new(),
            doubtful: false,
            external: false,
            found: BTreeSet::new(),
            group: false,
            runs: Runs::default(),
            home: None,
        }
    }

    pub fn id(&self) -> EntryId {
        EntryId { address: self.address.clone(), generation: self.generation }
    }

    /// Returns the place of an entry managed by the agent, which always has exactly one.
    pub fn place(&self) -> Place {
        self.home.clone().unwrap_or_else(Place::local)
    }

    pub fn places(&self) -> Vec<Place> {
        let named = Place::named_in(&self.inputs);
        if self.home.is_some() || named.is_empty() { vec![self.place()] } else { named }
    }

    /// Whether the resource existed on `place` before trueup managed it. For a resource with a
    /// single place, this survives a renaming of the place, as in a move to etcd.
    pub fn is_found_on(&self, place: &Place) -> bool {
        self.found.contains(place) || (!self.found.is_empty() && self.places() == [place.clone()])
    }

    /// Whether a delete removes only the entry.
    pub fn is_kept_on_delete(&self) -> bool {
        self.external || self.places().iter().all(|place| self.is_found_on(place))
    }

    pub fn status(&self) -> Option<StepStatus> {
        self.step.as_ref().map(|step| step.status)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InFlight {
    pub status: StepStatus,
    pub owner: Owner,
    pub since: Timestamp,
}

/// The actor and operation that run a step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub actor: String,
    pub operation: Id,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepStatus {
    Creating,
    Updating,
    Reading,
    Deleting,
}

impl StepStatus {
    pub fn action(self) -> Action {
        match self {
            Self::Creating => Action::Create,
            Self::Updating => Action::Update,
            Self::Reading => Action::Read,
            Self::Deleting => Action::Delete,
        }
    }
}
