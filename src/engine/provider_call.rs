//! A provider call and its reply, in the form in which they are sent to another machine.

use super::{call::Before, provider::Applied};
use crate::model::{Difference, Entry, Observation};
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProviderAction {
    Read,
    Create {
        overwrite: bool,
        #[serde(default)]
        before: Before,
    },
    Update {
        old: Box<Entry>,
        drift: Vec<Difference>,
    },
    Delete,
    Abandon,
}

/// One call to a provider. Its entries contain secret references rather than values, and its reply
/// is masked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProviderCall {
    pub act: ProviderAction,
    pub entry: Entry,
    pub limit: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Seen(Observation),
    Applied(Applied),
    Left(Left),
}

/// What remains of a step whose owner has died.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Left {
    Nothing,
    Running(String),
    /// An agent ran the step to completion.
    Succeeded(Applied),
    /// The host could not be reached, for this reason.
    #[serde(rename = "unheard")]
    Unreachable(String),
}
