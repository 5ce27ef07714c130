//! Decides whether users are served, from the state and the agents' report. The console, `status`
//! and the alerts all use it, and it does no I/O.

mod balancers;
mod entrances;
mod routes;
mod services;

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};
use serde_json::json;

use self::services::Service;
use super::{instances, rollouts::RolloutView};
use crate::{
    kinds::{Kinds, condition::Condition, host, placement, route, service, task},
    model::{Address, Timestamp, text},
    monitor::{Cause, Figures, Incident, Level, Report, Subject},
    render::{self, Severity, traffic},
    store::State,
};

/// What the causes are worked out from.
#[derive(Clone, Copy)]
struct Evidence<'a> {
    kinds: &'a Kinds,
    state: &'a State,
    report: &'a Report,
    now: Timestamp,
    /// Whether any agent reports a record as stuck. If none does, no route has failed.
    is_any_stuck: bool,
}

impl Evidence<'_> {
    fn condition(&self, address: &Address) -> Condition {
        Condition::of(self.kinds, self.state, address)
    }
}

/// Returns everything that is wrong, worst first, with at most one cause for each record.
pub fn causes(kinds: &Kinds, state: &State, report: &Report, now: Timestamp) -> Vec<Cause> {
    let is_any_stuck = state.convergence.values().any(|it| it.phase.is_stuck());
    let evidence = Evidence { kinds, state, report, now, is_any_stuck };
    let services =
        state.records_of(service::KIND).map(|it| (&it.address, Service::of(evidence, it)));
    let services: BTreeMap<_, _> = services.collect();
    let mut causes = balancers::causes(evidence);
    for record in state.records_of(route::KIND) {
        let service = route::service_of(record).and_then(|address| services.get(&address));
        let cause = routes::cause(evidence, record, service, &causes);
        causes.extend(cause);
    }
    for record in state.records_of(host::KIND).chain(state.records_of(task::KIND)) {
        let (address, name) = (&record.address, record.address.name());
        causes.extend(match evidence.condition(address) {
            Condition::Unknown(_) if address.kind() == host::KIND => {
                Some(Cause::new(address, Level::Unknown, format!("{address} is unreachable")))
            }
            Condition::Failed(why) | Condition::Undecided(why) => Some(
                Cause::new(address, Level::Warning, format!("{name} failed: {}", first_line(&why)))
                    .with_remedy(format!("logs of {name}"), format!("logs {address}")),
            ),
            Condition::Unhealthy(why) if address.kind() == task::KIND => Some(
                Cause::new(address, Level::Warning, format!("{name}: {why}"))
                    .with_remedy(format!("logs of {name}"), format!("logs {address}")),
            ),
            _ => None,
        });
    }
    let has_routes = state.records_of(route::KIND).next().is_some();
    let runs_nothing = services.values().all(|service| service.ready == 0);
    for service in services.values() {
        let Some(mut cause) = service.cause.clone() else { continue };
        // With no routes, users reach the services directly.
        let is_gone = service.ready == 0 && cause.level == Level::Warning;
        if is_gone && !has_routes && (runs_nothing || service.record.spec.contains_key("port")) {
            cause.level = Level::Down;
        }
        let explains =
            |it: &Cause| it.level == Level::Down && it.blames.contains(&service.record.address);
        if !causes.iter().any(explains) {
            causes.push(cause);
        }
    }
    if has_routes || services.values().any(|service| service.desired > 0) {
        causes.splice(..0, missing_evidence(state, report));
    }
    for cause in &mut causes {
        cause.since = cause.address.as_ref().and_then(|it| report.onsets.get(it)).copied();
    }
    Cause::sort(&mut causes);
    causes
}

fn first_line(text: &str) -> String {
    text::shorten(text.lines().next().unwrap_or_default(), 200)
}

fn missing_evidence(state: &State, report: &Report) -> Option<Cause> {
    let why = report.missing.clone()?;
    if state.agent.is_some() || !state.presences.is_empty() {
        return Some(Cause::unknown(why));
    }
    let cause = Cause::unknown("no agent is running, so nothing checks the services".to_owned());
    Some(cause.with_remedy("start the agent".to_owned(), "reconcile".to_owned()))
}

/// Whether users are served, and if not, why.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    /// Worst first.
    pub causes: Vec<Cause>,
    /// The worst cause. If there is none, the last incident or else the stack's figures.
    pub message: String,
    pub since: Option<Timestamp>,
    pub last_incident: Option<Incident>,
    /// Whether anything is meant to run. If not, there is nothing to be green about.
    has_work: bool,
}

impl Verdict {
    pub fn of(kinds: &Kinds, state: &State, report: &Report, now: Timestamp) -> Self {
        let mut verdict = Self::new(state, &report.figures, causes(kinds, state, report, now));
        verdict.last_incident.clone_from(&report.last_incident);
        if !verdict.causes.is_empty() {
            return verdict;
        }
        if let Some(Incident { cause, since, until }) = &report.last_incident {
            let [lasted, ago] = [until.since(*since), now.since(*until)].map(text::age);
            let (word, what) = (cause.level.word(), Cause::in_the_past(&cause.message));
            verdict.message = format!("was {word} for {lasted}, until {ago} ago · {what}");
        }
        let canaries = state.rollouts.iter().filter(|(_, rollout)| rollout.canary().is_some());
        let mut canaries =
            canaries.filter_map(|(at, _)| Some((at.name(), RolloutView::of(state, at)?.message)));
        if let Some((service, canary)) = canaries.next() {
            verdict.message = format!("{service}: {canary} · {}", verdict.message);
        }
        Self { since: report.serving_since, ..verdict }
    }

    /// Returns the verdict that the agents recorded. `causes` is `None` if none was running.
    pub fn recorded(state: &State, figures: &Figures, causes: Option<Vec<Cause>>) -> Self {
        let unknown = || vec![Cause::unknown("no agent was running at that time".to_owned())];
        let mut causes = causes.unwrap_or_else(unknown);
        for cause in &mut causes {
            cause.remedy = None;
        }
        Self::new(state, figures, causes)
    }

    /// Returns the verdict for a stack about which nothing current is known.
    pub fn unknown(message: String, since: Option<Timestamp>) -> Self {
        let cause = Cause { since, ..Cause::unknown(message) };
        Self::new(&State::default(), &Figures::default(), vec![cause])
    }

    fn new(state: &State, figures: &Figures, causes: Vec<Cause>) -> Self {
        let services = || state.records_of(service::KIND);
        let desired: u32 = services().map(|record| placement::due(state, record)).sum();
        let has_routes = state.records_of(route::KIND).next().is_some();
        let traffic = || traffic::phrases(figures.traffic(&Subject::stack()).as_ref()).join(", ");
        let (message, since) = match causes.first() {
            Some(worst) => (worst.message.clone(), worst.since),
            None if desired == 0 && has_routes => (traffic(), None),
            None if desired == 0 => ("no service is meant to run".to_owned(), None),
            None => {
                let ready = |address| instances::ready(&instances::instances(state, address));
                let ready: usize = services().map(|record| ready(&record.address)).sum();
                (format!("{}; {ready} of {desired} instances healthy", traffic()), None)
            }
        };
        Self { causes, message, since, last_incident: None, has_work: desired > 0 || has_routes }
    }

    pub fn worst(&self) -> Option<&Cause> {
        self.causes.first()
    }

    pub fn word(&self) -> &'static str {
        self.worst().map_or("serving", |cause| cause.level.word())
    }

    pub fn affects_users(&self) -> bool {
        self.worst().is_some_and(|cause| cause.level.affects_users())
    }

    pub fn severity(&self) -> Severity {
        let serving = if self.has_work { Severity::Good } else { Severity::Faint };
        self.worst().map_or(serving, |cause| render::level_severity(cause.level))
    }

    /// Returns the word and its age, such as `DEGRADED 4m`.
    pub fn heading(&self, now: Timestamp) -> String {
        let age = self.since.map(|since| format!(" {}", text::age(now.since(since))));
        self.word().to_uppercase() + &age.unwrap_or_default()
    }
}

impl Serialize for Verdict {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let remedy = self.worst().and_then(|cause| cause.remedy.as_ref());
        json!({
            "state": self.word(),
            "message": self.message,
            "address": self.worst().and_then(|cause| cause.address.as_ref()),
            "since": self.since,
            "affects_users": self.affects_users(),
            "remedy": remedy.map(|remedy| &remedy.command),
        })
        .serialize(serializer)
    }
}
