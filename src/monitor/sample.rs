//! The figures of each route, service and instance over one stretch of time.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    model::{
        Address, Generation,
        traffic::{Backlog, Counts, float},
    },
    os::usage::Usage,
};

/// The time that the current figures cover.
pub const WINDOW: Duration = Duration::from_secs(10);

/// What a sample is about, as `ADDRESS#GENERATION`. Only an instance has a generation other than 0,
/// which tells the old and the new copy apart during a rollout. The whole stack has no address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Subject(pub(super) String);

impl Subject {
    pub fn stack() -> Self {
        Self("#0".to_owned())
    }

    pub fn of(address: &Address) -> Self {
        Self::copy(address, 0)
    }

    pub fn copy(address: &Address, generation: Generation) -> Self {
        Self(format!("{address}#{generation}"))
    }

    pub fn address(&self) -> Option<Address> {
        self.0.split('#').next()?.parse().ok()
    }

    /// Whether this is an instance or a route binding, rather than a whole record.
    pub fn is_part(&self) -> bool {
        self.0.contains('[')
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A figure that nothing measures is `None`, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    #[serde(skip_serializing_if = "is_default")]
    pub counts: Option<Counts>,
    /// Meaningful only if there are `counts`.
    #[serde(skip_serializing_if = "is_default")]
    pub rps: f64,
    #[serde(skip_serializing_if = "is_default")]
    pub in_flight: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub mean_ms: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub usage: Option<Usage>,
    #[serde(skip_serializing_if = "is_default")]
    pub crashes: u32,
    /// What `stall` is worked out from.
    #[serde(skip)]
    pub backlog: Backlog,
    #[serde(skip_serializing_if = "is_default")]
    pub stall: Option<Stall>,
    /// How many requests in a row have failed. It shows an outage of a route that gets too few
    /// requests for one window to tell.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_in_a_row: u64,
}

/// An instance has had requests for a whole [`WINDOW`], and has begun no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stall {
    /// The same few are waiting. They may be meant to take long, or their callers may all be stuck.
    Steady,
    /// More keep arriving.
    Growing,
}

/// A sample's traffic in the form that `status` prints.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Traffic {
    pub rps: Option<f64>,
    pub error_rate: Option<f64>,
    pub p50_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub in_flight: Option<u64>,
    pub mean_ms: Option<u64>,
}

fn combine<T>(ours: Option<T>, theirs: Option<T>, both: impl Fn(T, T) -> T) -> Option<T> {
    match (ours, theirs) {
        (Some(ours), Some(theirs)) => Some(both(ours, theirs)),
        (ours, theirs) => ours.or(theirs),
    }
}

impl Sample {
    /// Adds a sample of the same time from another balancer, instance or host.
    pub fn add(&mut self, other: &Self) {
        if let Some(theirs) = &other.counts {
            self.counts.get_or_insert_default().add(theirs);
        }
        self.rps += other.rps;
        self.in_flight = combine(self.in_flight, other.in_flight, |a, b| a + b);
        self.mean_ms = self.mean_ms.max(other.mean_ms);
        self.usage = combine(self.usage, other.usage, |a, b| Usage {
            cpu_percent: a.cpu_percent + b.cpu_percent,
            memory_bytes: a.memory_bytes + b.memory_bytes,
        });
        self.crashes += other.crashes;
        self.backlog.sent += other.backlog.sent;
        self.backlog.waiting += other.backlog.waiting;
        self.stall = self.stall.max(other.stall);
        self.failed_in_a_row += other.failed_in_a_row;
    }

    /// Combines consecutive samples. Counts add up, rates are averaged, and levels keep their peak.
    pub fn over_time<'a>(samples: impl IntoIterator<Item = &'a Self>) -> Self {
        let (mut all, mut counted, mut metered) = (Self::default(), 0.0_f64, 0.0_f64);
        let (mut in_flight, mut memory) = (None, 0);
        for sample in samples {
            all.add(sample);
            counted += f64::from(sample.counts.is_some());
            metered += f64::from(sample.usage.is_some());
            in_flight = in_flight.max(sample.in_flight);
            memory = memory.max(sample.usage.map_or(0, |it| it.memory_bytes));
        }
        let mean =
            |sum: Usage| Usage { cpu_percent: sum.cpu_percent / metered, memory_bytes: memory };
        let (rps, usage) = (all.rps / counted.max(1.0), all.usage.map(mean));
        Self { rps, in_flight, usage, stall: None, failed_in_a_row: 0, ..all }
    }

    pub fn requests(&self) -> u64 {
        self.counts.as_ref().map_or(0, |counts| counts.requests)
    }

    pub fn errors(&self) -> u64 {
        self.counts.as_ref().map_or(0, |counts| counts.errors)
    }

    /// Sets the rate from the counts, which were made over `span`.
    pub fn set_rate(&mut self, span: Duration) {
        // One request in a very short time says nothing about a rate.
        let rate = float(self.requests()) / span.as_secs_f64().max(1.0);
        self.rps = (rate * 100.0).round() / 100.0;
    }

    /// Returns the traffic figures, or `None` if no balancer gives any.
    pub fn traffic(&self) -> Option<Traffic> {
        let counts = self.counts.as_ref();
        let [p50_ms, p95_ms, p99_ms] = [50, 95, 99].map(|percent| {
            let micros = counts?.latency.percentile(percent)?.as_micros();
            Some(float(micros.try_into().ok()?) / 1000.0)
        });
        (counts.is_some() || self.in_flight.is_some()).then(|| Traffic {
            rps: counts.map(|_| (self.rps * 100.0).round() / 100.0),
            error_rate: counts.and_then(Counts::error_rate),
            p50_ms,
            p95_ms,
            p99_ms,
            in_flight: self.in_flight,
            mean_ms: self.mean_ms.filter(|_| self.requests() > 0),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Figures(pub BTreeMap<Subject, Sample>);

impl Figures {
    pub fn get(&self, subject: &Subject) -> Option<&Sample> {
        self.0.get(subject)
    }

    /// Returns the figures of a record's instances or bindings.
    pub fn parts(&self, root: &Address) -> impl Iterator<Item = (&Subject, &Sample)> {
        let prefix = format!("{root}[");
        self.0.range(Subject(prefix.clone())..).take_while(move |(it, _)| it.0.starts_with(&prefix))
    }

    pub fn traffic(&self, subject: &Subject) -> Option<Traffic> {
        self.get(subject)?.traffic()
    }

    pub fn add(&mut self, subject: Subject, sample: &Sample) {
        self.0.entry(subject).or_default().add(sample);
    }

    /// Adds the figures of the same time from another balancer or host.
    pub fn merge(&mut self, other: Self) {
        if self.0.is_empty() {
            return *self = other;
        }
        other.0.into_iter().for_each(|(subject, sample)| self.add(subject, &sample));
    }

    /// Combines consecutive figures, as [`Sample::over_time`] does.
    pub fn over_time<'a>(steps: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut series = BTreeMap::<_, Vec<_>>::new();
        for (subject, sample) in steps.into_iter().flat_map(|step| &step.0) {
            series.entry(subject).or_default().push(sample);
        }
        Self(series.into_iter().map(|(at, all)| (at.clone(), Sample::over_time(all))).collect())
    }

    /// Drops samples until the rest take at most `bytes` as JSON. Those of trouble are kept first,
    /// then whole records, then the busiest.
    pub fn shrink(&mut self, mut bytes: usize) {
        let mut all: Vec<_> = std::mem::take(&mut self.0).into_iter().collect();
        let is_fine = |it: &Sample| it.errors() + it.failed_in_a_row == 0 && it.stall.is_none();
        all.sort_by_key(|(subject, it)| (is_fine(it), subject.is_part(), !it.requests()));
        let fits = |entry: &(Subject, Sample)| {
            let size = serde_json::to_vec(entry).map_or(usize::MAX, |json| json.len());
            bytes.checked_sub(size).map(|left| bytes = left).is_some()
        };
        self.0.extend(all.into_iter().take_while(fits));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(requests: u64, errors: u64) -> Sample {
        let counts = Some(Counts { requests, errors, ..Counts::default() });
        Sample { counts, rps: float(requests), ..Sample::default() }
    }

    #[test]
    fn rates_add_up_across_balancers_and_are_averaged_over_the_time_that_was_measured() {
        let mut both = sample(10, 5);
        both.add(&sample(30, 5));
        let traffic = both.traffic().unwrap();
        assert_eq!(
            (traffic.rps, traffic.error_rate, traffic.p50_ms),
            (Some(40.0), Some(0.25), None)
        );
        let later = Sample::over_time([&both, &Sample::default(), &sample(20, 0)]);
        assert_eq!(later.traffic().unwrap().rps, Some(30.0));
        assert_eq!(Sample::default().traffic(), None);
    }

    #[test]
    fn shrinking_keeps_errors_and_whole_records() {
        let at = |text: &str| Subject::of(&text.parse().unwrap());
        let mut figures = Figures::default();
        for index in 0..1000 {
            figures.add(at(&format!("service.web[{index}]")), &sample(9, (index == 700).into()));
        }
        figures.add(at("route.shop"), &sample(1, 0));
        figures.shrink(1000);
        assert!(serde_json::to_vec(&figures).unwrap().len() <= 1000);
        assert!(figures.get(&at("route.shop")).and(figures.get(&at("service.web[700]"))).is_some());
    }
}
