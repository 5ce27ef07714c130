//! What was last applied: one entry of the snapshot per resource or instance.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use super::{Action, Address, Fields, Hash, Id, Place, Span, Timestamp};

/// Tells the old and the new copy of one address apart. The newer is the higher.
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

/// An entry whose address has a part has the entry at the address's root for its parent.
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
    /// Whatever the kind wants to remember. The engine never looks inside.
    #[serde(default, skip_serializing_if = "Fields::is_empty")]
    pub private: Fields,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub dependencies: BTreeSet<Address>,
    /// The real thing, by a name that other spellings of it share, where its inputs or outputs
    /// give it one. An external entry owns none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owns: Option<String>,
    /// The stamp of the record that was applied in full. Dependents wait until it is the current one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied: Option<Hash>,
    /// Its record's, which a delete still needs when the record is gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// Why it is not healthy although it exists.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
    /// It may not be as its inputs say, as after an update of which no read could tell how far it came.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub doubtful: bool,
    /// Read, and never changed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub external: bool,
    /// Where the real thing was there before trueup, so that a delete leaves it in place.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub found: BTreeSet<Place>,
    /// Stands for its parts only, and is no real thing itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub group: bool,
    #[serde(default, skip_serializing_if = "Runs::is_empty")]
    pub runs: Runs,
    /// Where it is, unless its inputs say so or the store has one machine only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<Place>,
}

/// What the entry of a kind that runs once remembers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Runs {
    /// Digests of the values with which it has succeeded; the latest first.
    pub succeeded: Vec<String>,
    /// The last run, where that failed. The entry's inputs are those of the last that did not.
    pub failed: Option<FailedRun>,
}

impl Runs {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedRun {
    /// Of the inputs that it was run with.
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

    /// Of one of the agent's, which is in one place.
    pub fn place(&self) -> Place {
        self.home.clone().unwrap_or_else(Place::local)
    }

    pub fn places(&self) -> Vec<Place> {
        let named = Place::named_in(&self.inputs);
        if self.home.is_some() || named.is_empty() { vec![self.place()] } else { named }
    }

    /// A thing in one place stays found when that place gets another name, as in a move to etcd.
    pub fn is_found_on(&self, place: &Place) -> bool {
        self.found.contains(place) || (!self.found.is_empty() && self.places() == [place.clone()])
    }

    /// Whether a delete removes only the entry.
    pub fn outlives_delete(&self) -> bool {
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

/// Who runs a step.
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
