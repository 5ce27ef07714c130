//! Events: what happened to a record, and when.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Action, Address, Operation, StepState, Timestamp};

/// Two agents, or an agent and a reader, may note the same thing this far apart.
const SAME_MOMENT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    /// An operator's change that can replace instances, such as an apply or a rollback.
    Deploy,
    /// Any other change by an operator.
    Change,
    Crash,
    /// A process could not be started, a task's run or an order for a certificate failed, or an
    /// alert could not be delivered.
    Failed,
    Restart,
    Reload,
    /// A certificate was issued or renewed.
    Certificate,
    /// A scheduled run was not started at its time.
    Missed,
    Unhealthy,
    Healthy,
    Joined,
    Left,
    Drift,
    Unknown,
    Degraded,
    Down,
    Recovered,
    Alert,
}

impl EventKind {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// The time of the latest occurrence. `since` is that of the first.
    pub at: Timestamp,
    pub address: Address,
    pub kind: EventKind,
    /// One line. For a crash, the process's last lines of output follow it.
    pub message: String,
    pub count: u64,
    pub since: Timestamp,
    /// The instance that joined or left a route.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<Address>,
}

impl Event {
    pub fn new(at: Timestamp, address: &Address, kind: EventKind, message: String) -> Self {
        Self { at, address: address.clone(), kind, message, count: 1, since: at, instance: None }
    }

    /// Returns the message's first line, which is the same for all repeats.
    pub fn summary(&self) -> &str {
        self.message.lines().next().unwrap_or_default()
    }

    /// Whether the event concerns this record or instance.
    pub fn is_about(&self, subject: &Address) -> bool {
        let mut own = [&self.address].into_iter().chain(&self.instance);
        own.any(|it| it == subject || it.is_within(subject))
    }

    /// Returns the drift that a finished operation's reads found.
    pub fn drift_in(operation: &Operation) -> impl Iterator<Item = Self> {
        let steps = operation.recent.iter().filter(|_| operation.ending.is_some());
        steps.filter(|it| (it.action, it.state) == (Action::Read, StepState::Noted)).filter_map(
            |step| {
                let found = step.note.as_ref()?.strip_prefix("drifted: ")?;
                let message = format!("changed outside trueup: {found}");
                Some(Self::new(step.ended?, &step.address, EventKind::Drift, message))
            },
        )
    }

    /// Joins the events of several sources, oldest first. An event that an earlier source already
    /// has is left out.
    pub fn merge(sources: impl IntoIterator<Item = Vec<Self>>) -> Vec<Self> {
        let mut all: Vec<Self> = Vec::new();
        for mut source in sources {
            all.sort_by(|a, b| a.address.cmp(&b.address));
            source.retain(|new| {
                let same = all[all.partition_point(|old| old.address < new.address)..].iter();
                !same.take_while(|old| old.address == new.address).any(|old| {
                    (old.kind, old.summary()) == (new.kind, new.summary())
                        && (old.since - SAME_MOMENT..=old.at + SAME_MOMENT).contains(&new.at)
                })
            });
            all.append(&mut source);
        }
        all.sort_by_key(|event| (event.at, event.kind));
        all
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EventFilter {
    pub subject: Option<Address>,
    pub since: Timestamp,
    /// Leaves out events that began later.
    pub until: Option<Timestamp>,
    /// Keeps only this many of the newest events.
    pub limit: Option<usize>,
}

impl EventFilter {
    pub fn accepts(&self, event: &Event) -> bool {
        event.at >= self.since
            && self.until.is_none_or(|until| event.since <= until)
            && self.subject.as_ref().is_none_or(|it| event.is_about(it))
    }
}
