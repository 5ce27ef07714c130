//! Derives a record's one-word status from the stored state.

use super::{
    instances::MIN_UPTIME_AFTER_CRASHES, interruption::decision_needed, places::HostState,
};
use crate::{
    engine::resolve,
    kinds::{Kinds, balancer, condition::Condition, placement::CombinedReport, service},
    model::{
        Action, Address, Observation, Phase, Place, ProcessReport, ProcessState, Timestamp,
        text::listed,
    },
    store::{State, Stored},
};

impl Condition {
    pub fn of(kinds: &Kinds, state: &State, address: &Address) -> Self {
        if kinds.is_delegated(address) {
            Self::delegated(kinds, state, address)
        } else {
            Self::edited(kinds, state, address)
        }
    }

    /// Like [`Self::of`], but for display: a record is also out of sync while one of its processes
    /// is down or a value that it references has changed.
    pub fn watched(kinds: &Kinds, state: &State, address: &Address, now: Timestamp) -> Self {
        Self::of(kinds, state, address).into_watched(kinds, state, address, now)
    }

    /// Does the work of [`Self::watched`] for a caller that already has the result of [`Self::of`].
    pub fn into_watched(
        self,
        kinds: &Kinds,
        state: &State,
        address: &Address,
        now: Timestamp,
    ) -> Self {
        if self == Self::InSync
            && !kinds.is_delegated(address)
            && resolve::is_behind(kinds, state, address)
        {
            return Self::Pending;
        }
        // The agent also reports that it is working while it only waits for an instance to recover.
        let is_at_rest = || {
            resolve::is_ready(state, address) && state.family(address).all(|it| it.step.is_none())
        };
        let is_applied = self == Self::InSync || self == Self::Changing(Action::Update);
        if !(is_applied
            && [service::KIND, balancer::KIND].contains(&address.kind())
            && is_at_rest())
        {
            return self;
        }
        let reports = || state.family(address).filter_map(|entry| state.processes.get(&entry.id()));
        let is_healthy = |report: &&Stored<ProcessReport>| report.state == ProcessState::Healthy;
        if let Some(warning) = reports().filter(is_healthy).find_map(|it| it.reason.clone()) {
            return Self::Degraded(warning);
        }
        let is_down = |report: &Stored<ProcessReport>| {
            report.state != ProcessState::Healthy
                || (report.crashes > 1 && now.since(report.since) < MIN_UPTIME_AFTER_CRASHES)
        };
        let cluster_reports = state
            .parts(address)
            .filter_map(|placement| state.cluster_reports.get(&placement.address));
        let members = cluster_reports
            .flat_map(|it| &it.value.members)
            .map(|it| it.state != ProcessState::Healthy);
        match reports()
            .map(is_down)
            .chain(members)
            .fold((0, 0), |(down, all), is| (down + usize::from(is), all + 1))
        {
            (0, _) => self,
            (down, all) => {
                Self::Degraded(format!("{down} of {all} unhealthy or recently restarted"))
            }
        }
    }

    fn edited(kinds: &Kinds, state: &State, address: &Address) -> Self {
        if let Some((entry, status)) =
            state.in_flight(address).and_then(|entry| Some((entry, entry.status()?)))
        {
            return match decision_needed(kinds, state, entry) {
                Some(advice) => Self::Undecided(advice),
                None if state.is_interrupted(entry) => Self::Interrupted,
                None => Self::Changing(kinds.named(address, status.action())),
            };
        }
        if !state.records.contains_key(address) {
            return Self::Undeleted;
        }
        if let Some(place) = Place::at(address).filter(Place::is_host) {
            match HostState::of(state, &place) {
                HostState::Unknown => {
                    return Self::Unknown(format!(
                        "the host is unreachable; is `trueup agent --host {}` running there?",
                        address.name()
                    ));
                }
                HostState::Draining => return Self::Scaling,
                HostState::Drained => return Self::Stopped,
                HostState::Up => {}
            }
        }
        if let Some(condition) = kinds.status(state, address).condition {
            return condition;
        }
        let entry = state.entry(address);
        let seen = match entry {
            Some(entry) => state
                .stored_observation(entry)
                .map(|stored_observation| &stored_observation.observation),
            None => state
                .observations
                .get(address)
                .map(|stored_observation| &stored_observation.value.observation),
        };
        match seen {
            Some(Observation::Unknown { reason }) => Self::Unknown(reason.clone()),
            Some(Observation::Absent) => Self::Drifted("the resource is missing".to_owned()),
            Some(seen) if !seen.drift().is_empty() => {
                Self::Drifted(format!("{} changed", listed(seen.drift().iter().map(|d| &d.field))))
            }
            _ => match seen
                .map(Observation::problems)
                .or(entry.map(|entry| &entry.value.problems[..]))
            {
                Some(problems @ [_, ..]) => Self::Unhealthy(problems.join("; ")),
                _ if resolve::is_ready(state, address) && state.copies(address).count() == 1 => {
                    Self::InSync
                }
                _ => Self::Pending,
            },
        }
    }

    fn delegated(kinds: &Kinds, state: &State, address: &Address) -> Self {
        let combined = CombinedReport::of(state, address);
        let stuck = combined.report.as_ref().filter(|report| report.phase.is_stuck());
        if let Some(unreachable_message) =
            combined.unreachable_message(state).filter(|_| stuck.is_none())
        {
            return Self::Unknown(unreachable_message);
        }
        let Some(record) = state.records.get(address) else {
            return match stuck {
                Some(report) => Self::Failed(report.message.clone().unwrap_or_default()),
                None => Self::Changing(Action::Delete),
            };
        };
        let report = combined.since(record.revision);
        let message = || report.and_then(|report| report.message.clone()).unwrap_or_default();
        let applied = state.entry(address).filter(|entry| entry.applied.is_some());
        match (report.map(|report| report.phase), applied) {
            (Some(Phase::Settled), _) if !message().is_empty() => Self::Drifted(message()),
            (Some(Phase::Settled), _) if service::is_stopped(&record.spec) => Self::Stopped,
            (Some(Phase::Settled), _) => {
                kinds.status(state, address).condition.unwrap_or(Self::InSync)
            }
            (Some(Phase::Blocked), _) => Self::Waiting(message()),
            (Some(Phase::Failed), _) => Self::Failed(message()),
            (None, _) if state.agent.is_none() && state.presences.is_empty() => Self::Pending,
            (_, None) => Self::Changing(Action::Create),
            (_, Some(entry))
                if record.is_applied_in(entry)
                    && service::desired(&entry.inputs) != service::desired(&record.spec) =>
            {
                Self::Scaling
            }
            _ => Self::Changing(Action::Update),
        }
    }
}
