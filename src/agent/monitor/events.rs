//! Takes in events from the rest of the agent, and derives those that only the store shows.

use std::{collections::BTreeMap, net::SocketAddr};

use super::{Monitor, Seen};
use crate::{
    kinds::placement,
    model::{Address, ClusterReport, Endpoints, Here, Phase, ProcessState, Timestamp, text},
    monitor::{Event, EventKind, Sample, Subject},
    secrets::Mask,
    store::State,
};

/// Events beyond this many are dropped while the archive cannot keep up.
const MAX_UNWRITTEN: usize = 20_000;
/// How many of a crashed process's last lines are kept, and how much of each.
const LAST_LINES: (usize, usize) = (10, 300);

/// A write to a route's pool on one balancer.
pub struct MemberChange {
    pub at: Timestamp,
    pub binding: Address,
    /// The instance at each member's endpoint, where that is known.
    pub instances: BTreeMap<SocketAddr, Address>,
    pub joined: Endpoints,
    pub left: Endpoints,
    /// Whether it only repaired a change that someone else had made.
    pub is_repair: bool,
}

impl Monitor {
    pub fn record(&self, event: Event) {
        self.seen.lock().record(event);
        self.has_events.notify_one();
    }

    pub fn record_members(&self, change: &MemberChange) {
        change.events().into_iter().for_each(|event| self.record(event));
    }
}

impl Seen {
    pub fn record(&mut self, event: Event) {
        if event.kind == EventKind::Crash {
            let (mut crashes, one) =
                (std::mem::take(&mut self.crashes), Sample { crashes: 1, ..Sample::default() });
            self.add_to_all(&mut crashes, Subject::of(&event.address), &one);
            self.crashes = crashes;
        }
        if self.unwritten.events.len() < MAX_UNWRITTEN {
            self.unwritten.events.push(event);
        }
    }
}

/// Masks the secrets in an event, and only then shortens its lines.
pub fn make_safe(event: &mut Event, mask: &Mask) {
    let whole = text::without_colours(&event.message);
    let lines: Vec<_> = whole.lines().filter(|line| !line.trim().is_empty()).collect();
    let last = lines.iter().skip(lines.len().saturating_sub(LAST_LINES.0).max(1));
    let safe = |line: &&str| text::shorten(&mask.line(line), LAST_LINES.1);
    event.message = lines.first().into_iter().chain(last).map(safe).collect::<Vec<_>>().join("\n");
}

impl MemberChange {
    fn events(&self) -> Vec<Event> {
        let (route, balancer) = (self.binding.root(), self.binding.part().unwrap_or_default());
        if self.is_repair {
            let message =
                format!("its members on {balancer} were not as applied, and were repaired");
            return vec![Event::new(self.at, &route, EventKind::Drift, message)];
        }
        let event = |member: &SocketAddr, kind: EventKind| {
            let instance = self.instances.get(member).cloned();
            let name =
                instance.as_ref().map_or_else(|| member.to_string(), |it| it.short().to_owned());
            let message = format!("{name} {} {balancer}", kind.name());
            Event { instance, ..Event::new(self.at, &route, kind, message) }
        };
        let joined = self.joined.iter().map(|member| event(member, EventKind::Joined));
        joined.chain(self.left.iter().map(|member| event(member, EventKind::Left))).collect()
    }
}

/// What the state says about the placements in this agent's clusters.
#[derive(Default)]
pub struct Clusters(Vec<(Address, ClusterReport, Option<String>)>);

impl Clusters {
    pub fn of(state: &State, here: &Here) -> Self {
        let own = state.cluster_reports.iter().filter(|(at, _)| {
            state.entry(at).is_some_and(|entry| placement::is_ours(state, here, &entry.place()))
        });
        let drift =
            |at| state.convergence.get(at).filter(|it| it.phase == Phase::Settled)?.message.clone();
        Self(own.map(|(at, report)| (at.clone(), report.value.clone(), drift(at))).collect())
    }

    /// Returns what has happened to the clusters' instances since `earlier`.
    pub fn events_since(&self, earlier: &Self, state: &State, now: Timestamp) -> Vec<Event> {
        let mut events = Vec::new();
        for (at, report, drift) in &self.0 {
            let Some((_, before, old_drift)) = earlier.0.iter().find(|(other, ..)| other == at)
            else {
                continue;
            };
            let (service, Some(entry)) = (at.root(), state.entry(at)) else { continue };
            let drift = drift.clone().filter(|_| drift != old_drift);
            events.extend(drift.map(|drift| Event::new(now, &service, EventKind::Drift, drift)));
            for member in &report.members {
                let old = before.members.iter().find(|old| old.id == member.id);
                let (kind, usual) = match member.state {
                    _ if old.is_some_and(|old| old.restarts < member.restarts) => {
                        (EventKind::Crash, "exited")
                    }
                    _ if old.is_some_and(|old| old.state == member.state) => continue,
                    ProcessState::Healthy => (EventKind::Healthy, "became healthy"),
                    ProcessState::Unhealthy | ProcessState::Crashed => {
                        (EventKind::Unhealthy, "failed")
                    }
                    _ => continue,
                };
                let instance =
                    service.with_part(placement::index_of(state, &service, &entry.place(), member));
                let message = member.reason.clone().unwrap_or_else(|| usual.to_owned());
                events.push(Event::new(now, &instance, kind, message));
            }
        }
        events
    }
}
