//! The causes of trouble, from which the verdict and the alerts are made.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::model::{Address, Level, Timestamp};

/// What is wrong with one record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    /// `None` if the trouble is with the agent or the store.
    pub address: Option<Address>,
    pub level: Level,
    pub message: String,
    pub since: Option<Timestamp>,
    /// The instances and records that the message blames, the most likely first.
    pub blames: Vec<Address>,
    /// The routes that suffer from it, if it is not about a route itself.
    pub affects: Vec<Address>,
    pub remedy: Option<Remedy>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Remedy {
    /// A few words for the footer, such as `roll back release 3`.
    pub label: String,
    /// The command, as typed after `trueup` or in the palette.
    pub command: String,
}

impl Cause {
    pub fn new(address: &Address, level: Level, message: String) -> Self {
        Self { address: Some(address.clone()), level, ..Self::unknown(message) }
    }

    /// Returns a cause that makes the whole stack's state unknown.
    pub fn unknown(message: String) -> Self {
        let (address, since, blames, affects, remedy) = Default::default();
        Self { address, level: Level::Unknown, message, since, blames, affects, remedy }
    }

    #[must_use]
    pub fn with_remedy(self, label: String, command: String) -> Self {
        Self { remedy: Some(Remedy { label, command }), ..self }
    }

    /// Returns the row that an operator should look at first.
    pub fn focus(&self) -> Option<&Address> {
        self.blames.first().or(self.address.as_ref())
    }

    /// Returns every address that the cause mentions.
    pub fn involved(&self) -> impl Iterator<Item = &Address> {
        self.address.iter().chain(&self.blames).chain(&self.affects)
    }

    /// Rewords a cause's message for a time when it is over, and its ages no longer count from now.
    pub fn in_the_past(message: &str) -> String {
        message.replace(" ago)", " earlier)")
    }

    /// Sorts causes, worst first. Equal ones keep their order.
    pub fn sort(causes: &mut [Self]) {
        causes.sort_by_key(|cause| Reverse(cause.level));
    }
}

/// A cause at its worst, and how long it lasted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub cause: Cause,
    pub since: Timestamp,
    pub until: Timestamp,
}
