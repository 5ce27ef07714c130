//! Finds what is wrong with a route, from its members and its traffic.

use std::time::Duration;

use super::{Evidence, entrances, first_line, services::Service};
use crate::{
    kinds::{condition::Condition, route, service},
    model::{Address, ProcessState, Record, text},
    monitor::{Cause, Level, Sample, Stall, Subject, WINDOW},
    ops::query::instances::InstanceView,
    render::traffic,
};

/// A route is degraded from this share of errors, and down from the next. A single error is neither.
const DEGRADED_FROM: f64 = 0.05;
const DOWN_FROM: f64 = 0.95;
const FEWEST_ERRORS: u64 = 2;
/// A route with too few requests for that is down once this many in a row have failed.
const FAILURES_IN_A_ROW: u64 = 3;
/// An instance is slow if three quarters of its replies take this many times as long as three
/// quarters of the others' do, and this much longer. Each side needs a few requests.
const SLOW: (u32, Duration) = (3, Duration::from_millis(100));
const FEWEST_TIMED: u64 = 4;

/// `others` has the causes about the balancers.
pub(super) fn cause(
    evidence: Evidence,
    record: &Record,
    service: Option<&Service>,
    others: &[Cause],
) -> Option<Cause> {
    let (address, name) = (&record.address, record.address.name());
    let is_dead = |binding: Address| {
        let balancer = route::balancer_of(&binding);
        others.iter().any(|it| it.address == balancer && it.level.affects_users())
    };
    if route::has_no_targets(record) {
        return Some(Cause::new(
            address,
            Level::Down,
            format!("{name}: the route lists no balancer"),
        ));
    }
    if route::bindings(record).all(is_dead) {
        return None;
    }
    let own = entrances::cause(evidence, record);
    // Whoever pauses a route is about to stop its instances.
    if route::is_paused(&record.spec) {
        return own;
    }
    let of_service = service.map(|service| Route { evidence, record, service }).and_then(|route| {
        route
            .without_members()
            .or_else(|| route.errors())
            .or_else(|| route.stall())
            .or_else(|| route.slowness())
    });
    let failure = || match evidence.is_any_stuck.then(|| evidence.condition(address))? {
        Condition::Failed(why) if !route::bindings(record).any(is_dead) => Some(
            Cause::new(address, Level::Warning, format!("{name}: {}", first_line(&why)))
                .with_remedy("reconcile".to_owned(), format!("reconcile {address}")),
        ),
        _ => None,
    };
    of_service.into_iter().chain(own).max_by_key(|cause| cause.level).or_else(failure)
}

struct Route<'a> {
    evidence: Evidence<'a>,
    record: &'a Record,
    service: &'a Service<'a>,
}

impl Route<'_> {
    fn cause(&self, level: Level, what: &str) -> Cause {
        let address = &self.record.address;
        Cause::new(address, level, format!("{}: {what}", address.name()))
    }

    fn sample(&self) -> Option<&Sample> {
        self.evidence.report.figures.get(&Subject::of(&self.record.address))
    }

    /// Returns the instances that have figures.
    fn measured(&self) -> impl Iterator<Item = (&InstanceView, &Sample)> {
        let (figures, service) = (&self.evidence.report.figures, &self.service.record.address);
        self.service
            .instances
            .iter()
            .filter_map(|it| Some((it, figures.get(&it.subject(service))?)))
    }

    /// Returns a cause that blames these instances, with a restart of the first as its remedy
    /// unless a rollback is the better one.
    fn blaming(&self, level: Level, what: &str, instances: &[&InstanceView]) -> Cause {
        let service = self.service;
        let cause = self.cause(level, &format!("{what}{}", service.version_note(instances)));
        let target = match instances {
            // The errors of a stopped release show for some seconds after its instances have gone.
            [] => {
                let remedy = service.cause.as_ref().and_then(|own| own.remedy.clone());
                return Cause { remedy, ..service.blame(cause, instances) };
            }
            [only] if !only.place.is_cluster() => service.address_of(only),
            _ => service.record.address.clone(),
        };
        // A restart would only get in the way of a rollout or a rollback.
        let restart = if service.is_changing() {
            cause
        } else {
            cause.with_remedy(format!("restart {}", target.short()), format!("restart {target}"))
        };
        let blamed = service.blame(restart.clone(), instances);
        // A version that works on its other instances is not at fault.
        let works = |(it, sample): (&InstanceView, &Sample)| {
            it.version == instances[0].version
                && sample.requests() >= 5 * FEWEST_TIMED
                && !instances.iter().any(|blamed| blamed.index == it.index)
        };
        if self.measured().any(works) { Cause { remedy: restart.remedy, ..blamed } } else { blamed }
    }

    fn without_members(&self) -> Option<Cause> {
        let (state, service) = (self.evidence.state, self.service);
        let reports = route::bindings(self.record).filter_map(|it| state.targets.get(&it));
        let mut answers = reports.filter(|report| report.error.is_none()).peekable();
        let is_unknown = service.instances.iter().any(|it| it.state == ProcessState::Unknown);
        let is_empty = match answers.peek() {
            Some(_) => answers.all(|report| report.serving.is_empty()),
            None => service.ready == 0 && !is_unknown,
        };
        if !is_empty {
            return None;
        }
        let (address, name) = (&service.record.address, service.record.address.name());
        let is_new = state.entry(&self.record.address).is_none_or(|it| it.applied.is_none());
        let is_failing = service.cause.as_ref().is_some_and(|it| it.level != Level::Starting);
        let is_holding = |binding: Address| {
            let rule = state.entry(&binding).and_then(|it| route::RouteBinding::recorded(it)?.rule);
            rule.is_some_and(|rule| rule.awaits_members)
        };
        let down = |why: String| Cause {
            blames: vec![address.clone()],
            ..self.cause(Level::Down, &format!("no instance serves; {why}"))
        };
        Some(match (&service.cause, &service.explanation) {
            _ if service::is_stopped(&service.record.spec) => down(format!("{name} is stopped"))
                .with_remedy(format!("start {name}"), format!("start {address}")),
            _ if service::count(&service.record.spec) == 0 => {
                down(format!("{name} is scaled to 0"))
                    .with_remedy(format!("scale {name} to 1"), format!("scale {address} 1"))
            }
            _ if service.desired == 0 => down(format!("the hosts of {name} are drained")),
            _ if !is_failing && route::bindings(self.record).any(is_holding) => {
                self.cause(Level::Degraded, &format!("requests wait while {name} is replaced"))
            }
            _ if is_new && !is_failing => self.cause(Level::Starting, "starting"),
            (Some(own), Some(why)) if is_failing => {
                let blames =
                    if own.blames.is_empty() { vec![address.clone()] } else { own.blames.clone() };
                Cause { blames, remedy: own.remedy.clone(), ..down(why.clone()) }
            }
            _ => down(format!("{name} is starting")),
        })
    }

    fn errors(&self) -> Option<Cause> {
        let sample = self.sample()?;
        let (errors, rate) = (sample.errors(), sample.counts.as_ref()?.error_rate().unwrap_or(0.0));
        if errors < FEWEST_ERRORS || rate < DEGRADED_FROM {
            let streak = sample.failed_in_a_row;
            let all: Vec<_> = self.service.instances.iter().collect();
            return (streak >= FAILURES_IN_A_ROW && sample.requests() == errors).then(|| {
                self.blaming(Level::Down, &format!("the last {streak} requests failed"), &all)
            });
        }
        // An instance is to blame if it fails at least half as often as the route does.
        let fails = |it: &Sample| {
            it.counts.as_ref().and_then(crate::model::traffic::Counts::error_rate)
                >= Some(rate / 2.0)
        };
        let (mut blamed, samples): (Vec<_>, Vec<_>) =
            self.measured().filter(|(_, it)| fails(it)).unzip();
        let source = match samples.iter().map(|it| it.errors()).sum::<u64>() {
            _ if blamed.len() > 2 && blamed.len() == self.service.instances.len() => {
                format!(
                    " on all {} instances of {}",
                    blamed.len(),
                    self.service.record.address.name()
                )
            }
            theirs if theirs >= errors => format!(", all from {}", self.service.names(&blamed)),
            theirs if 2 * theirs > errors => format!(", most from {}", self.service.names(&blamed)),
            _ => {
                blamed.clear();
                let is_over = 2 * self.errors_of_stopped_instances() > errors;
                if is_over { ", from instances that have been replaced" } else { "" }.to_owned()
            }
        };
        let level = if rate >= DOWN_FROM && errors >= FAILURES_IN_A_ROW {
            Level::Down
        } else {
            Level::Degraded
        };
        Some(self.blaming(level, &format!("{} errors{source}", traffic::share(rate)), &blamed))
    }

    fn errors_of_stopped_instances(&self) -> u64 {
        let (figures, service) = (&self.evidence.report.figures, &self.service.record.address);
        let is_instance =
            |it: &Subject| it.is_part() && it.address().is_some_and(|it| it.is_within(service));
        let all = figures.0.iter().filter(|(subject, it)| it.errors() > 0 && is_instance(subject));
        let errors = all.map(|(_, it)| it.errors()).sum::<u64>();
        errors - self.measured().map(|(_, it)| it.errors()).sum::<u64>().min(errors)
    }

    /// Finds instances that take requests and do not answer them. A route with a `reply_timeout` of
    /// its own is expected to keep requests waiting.
    fn stall(&self) -> Option<Cause> {
        let stalled = self.measured().filter(|(_, it)| it.stall.is_some() && it.requests() == 0);
        let (blamed, samples): (Vec<_>, Vec<_>) = stalled.unzip();
        if blamed.is_empty() || self.record.spec.contains_key("reply_timeout") {
            return None;
        }
        let waiting: u64 = samples.iter().filter_map(|sample| sample.in_flight).sum();
        let (names, window) = (self.service.names(&blamed), text::age(WINDOW));
        let level = match samples.iter().filter_map(|sample| sample.stall).max()? {
            Stall::Steady => Level::Unknown,
            Stall::Growing if blamed.len() >= self.service.ready => Level::Down,
            Stall::Growing => Level::Degraded,
        };
        let waiting = text::counted(waiting.try_into().unwrap_or(usize::MAX), "request");
        let what = format!("no reply from {names} for {window}, with {waiting} open");
        Some(self.blaming(level, &what, &blamed))
    }

    fn slowness(&self) -> Option<Cause> {
        let timed = self.measured().filter_map(|(instance, sample)| {
            let latency = &sample.counts.as_ref().filter(|it| it.requests >= FEWEST_TIMED)?.latency;
            Some((
                instance,
                [25, 50, 75].map(|percent| latency.percentile(percent).unwrap_or_default()),
            ))
        });
        let mut timed: Vec<_> = timed.filter(|(_, [.., slow])| !slow.is_zero()).collect();
        timed.sort_by_key(|(_, [_, median, _])| *median);
        // The instance a quarter of the way up stands for the others, even if most are slow.
        let (_, [_, usual, limit]) = *timed.get(timed.len() / 4)?;
        timed.retain(|(_, [fast, ..])| *fast >= (limit * SLOW.0).max(limit + SLOW.1));
        let (_, [_, median, _]) = *timed.first()?;
        let mut blamed: Vec<_> = timed.into_iter().map(|(instance, _)| instance).collect();
        blamed.sort_by_key(|instance| instance.index);
        let [median, usual] = [median, usual].map(|it| traffic::latency(it.as_secs_f64() * 1000.0));
        let (names, verb) =
            (self.service.names(&blamed), if blamed.len() == 1 { "is" } else { "are" });
        let what = format!("{names} {verb} slow, p50 {median} against {usual} for the others");
        Some(self.blaming(Level::Degraded, &what, &blamed))
    }
}
