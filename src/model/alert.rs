//! What an alert has told its receiver, and what it still has to tell.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Address, Level, Place, Timestamp};

/// It is in the store so that a restarted agent, or another host's, repeats nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AlertState {
    pub firing: BTreeMap<Address, Firing>,
    /// The message on its way. It is stored before it is sent.
    pub sending: Option<Sending>,
    /// When the last firing message and the last resolved message were delivered.
    pub fired_at: Option<Timestamp>,
    pub resolved_at: Option<Timestamp>,
    /// How many deliveries in a row have failed, why the last one did, and when to try again.
    pub failures: u32,
    pub error: Option<String>,
    pub next_try: Timestamp,
}

/// One problem that has lasted long enough to be reported.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Firing {
    pub text: String,
    pub since: Timestamp,
    pub level: Level,
    /// Other records that the text accounts for, and that therefore need no message of their own.
    pub covers: BTreeSet<Address>,
    /// The agent that saw the problem. Others may not see it, so only that one ends it.
    pub seen_by: Place,
    pub added: Timestamp,
    pub is_sent: bool,
    pub ended: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sending {
    pub by: Place,
    pub at: Timestamp,
    pub is_resolved: bool,
    pub addresses: Vec<Address>,
}
