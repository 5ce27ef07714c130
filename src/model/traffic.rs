//! Request counts and latencies, as balancers measure them.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

/// The upper bounds of the latency buckets between 100 µs and 1 ms. Each later decade repeats them
/// ten times larger. They are at most 15% apart, and include the bounds that Prometheus uses.
const DECADE: [u64; 20] = [
    100, 110, 125, 140, 160, 180, 200, 225, 250, 280, 320, 360, 400, 450, 500, 560, 630, 700, 800,
    900,
];

/// The upper bound of each bucket in microseconds, up to 15 minutes. A bucket's position here is
/// what is stored and sent.
const BOUNDS: [u64; 140] = {
    let (mut bounds, mut at) = ([0; 140], 0);
    while at < bounds.len() {
        bounds[at] = if at < DECADE.len() { DECADE[at] } else { 10 * bounds[at - DECADE.len()] };
        at += 1;
    }
    bounds
};

/// A latency histogram. Only the buckets in use are kept, so that it stays small enough to store
/// for every instance. Histograms add up exactly, which percentiles do not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    /// Each bucket's position and count, in order.
    buckets: Vec<(usize, u64)>,
    pub total_micros: u64,
}

fn micros(span: Duration) -> u64 {
    span.as_micros().try_into().unwrap_or(u64::MAX)
}

impl Latency {
    fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    fn bucket(&mut self, bucket: usize) -> &mut u64 {
        let at = self.buckets.binary_search_by_key(&bucket, |it| it.0).unwrap_or_else(|at| {
            self.buckets.insert(at, (bucket, 0));
            at
        });
        &mut self.buckets[at].1
    }

    /// Counts `count` requests that each took this long.
    pub fn record(&mut self, took: Duration, count: u64) {
        let bucket = BOUNDS.partition_point(|&bound| bound < micros(took));
        *self.bucket(bucket.min(BOUNDS.len() - 1)) += count;
        self.total_micros = self.total_micros.saturating_add(micros(took).saturating_mul(count));
    }

    /// Returns each bucket's upper bound and count, fastest first.
    fn counts(&self) -> impl Iterator<Item = (Duration, u64)> {
        let bound = |bucket: usize| Duration::from_micros(BOUNDS[bucket.min(BOUNDS.len() - 1)]);
        self.buckets.iter().map(move |&(bucket, count)| (bound(bucket), count))
    }

    /// Returns how many requests took no longer than `limit`, which must be a bucket's bound.
    pub fn within(&self, limit: Duration) -> u64 {
        self.counts().filter(|(bound, _)| *bound <= limit).map(|(_, count)| count).sum()
    }

    /// Returns the time within which `percent` of the requests were answered, rounded up to a
    /// bucket's bound.
    pub fn percentile(&self, percent: u64) -> Option<Duration> {
        let (wanted, mut seen) = ((self.within(Duration::MAX) * percent).div_ceil(100).max(1), 0);
        self.counts().find_map(|(bound, count)| {
            seen += count;
            (seen >= wanted).then_some(bound)
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub requests: u64,
    /// The 5xx replies, the replies that broke off, and the requests that no instance answered.
    pub errors: u64,
    /// The time until each reply began. Empty if the balancer does not measure it.
    #[serde(skip_serializing_if = "Latency::is_empty")]
    pub latency: Latency,
}

impl Counts {
    /// Counts one request. `took` is `None` if it never reached an instance.
    pub fn record(&mut self, is_error: bool, took: Option<Duration>) {
        self.requests += 1;
        self.errors += u64::from(is_error);
        if let Some(took) = took {
            self.latency.record(took, 1);
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.errors += other.errors;
        self.latency.total_micros =
            self.latency.total_micros.saturating_add(other.latency.total_micros);
        for &(bucket, count) in &other.latency.buckets {
            *self.latency.bucket(bucket) += count;
        }
    }

    /// Returns how much these running totals have grown since `earlier`. Totals that have shrunk
    /// were reset, as by a reload, and so are all new.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut new = self.clone();
        if self.requests < earlier.requests {
            return new;
        }
        new.requests -= earlier.requests;
        new.errors = self.errors.saturating_sub(earlier.errors).min(new.requests);
        new.latency.total_micros =
            self.latency.total_micros.saturating_sub(earlier.latency.total_micros);
        for &(bucket, count) in &earlier.latency.buckets {
            let own = new.latency.bucket(bucket);
            *own = own.saturating_sub(count);
        }
        new.latency.buckets.retain(|&(_, count)| count > 0);
        new
    }

    /// Returns the share of errors, from 0 to 1, or `None` if there were no requests.
    pub fn error_rate(&self) -> Option<f64> {
        (self.requests > 0).then(|| float(self.errors.min(self.requests)) / float(self.requests))
    }
}

/// Converts a count or a size for a rate, a share or a chart.
#[expect(clippy::cast_precision_loss, reason = "figures are shown to a few digits")]
pub fn float(count: u64) -> f64 {
    count as f64
}

/// What a balancer reports about one pool or one member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// `None` if the balancer does not count these requests.
    pub counts: Option<Counts>,
    pub in_flight: u64,
    /// The mean latency of the latest requests, from a balancer that has no histogram.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mean_ms: Option<u64>,
    #[serde(default)]
    pub backlog: Backlog,
}

/// The requests that a member has been sent in full. Only the built-in balancer counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backlog {
    /// How many were sent since the last reading.
    pub sent: u64,
    /// How many are waiting for their reply to begin.
    pub waiting: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolTraffic {
    pub total: Reading,
    pub members: BTreeMap<SocketAddr, Reading>,
}

impl Reading {
    fn add(&mut self, other: &Self) {
        other.counts.iter().for_each(|counts| self.counts.get_or_insert_default().add(counts));
        self.in_flight += other.in_flight;
        self.backlog.sent += other.backlog.sent;
        self.backlog.waiting += other.backlog.waiting;
    }
}

impl PoolTraffic {
    /// Adds what another process of the same balancer has counted.
    pub fn add(&mut self, other: Self) {
        self.total.add(&other.total);
        for (member, reading) in other.members {
            self.members.entry(member).or_default().add(&reading);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(millis: impl IntoIterator<Item = u64>) -> Counts {
        let mut counts = Counts::default();
        millis.into_iter().for_each(|it| counts.record(it > 90, Some(Duration::from_millis(it))));
        counts
    }

    #[test]
    fn a_percentile_is_never_too_low_and_at_most_15_percent_too_high() {
        for millis in 1..5000 {
            let found = of([millis]).latency.percentile(50).unwrap().as_secs_f64() * 1000.0;
            assert!((0.999..=1.15).contains(&(found / float(millis))), "{millis}: {found}");
        }
        let all = of(1..=100).latency;
        let found = [50, 95, 99].map(|percent| all.percentile(percent).unwrap().as_millis());
        assert_eq!(found, [50, 100, 100]);
    }

    #[test]
    fn no_requests_give_no_error_rate_and_no_percentile() {
        assert_eq!((of([]).error_rate(), of([]).latency.percentile(50)), (None, None));
    }

    #[test]
    fn growth_is_the_difference_unless_the_totals_were_reset() {
        let mut later = of([1, 200]);
        later.add(&of([1, 5, 300]));
        assert_eq!(later.since(&of([1, 200])), of([1, 5, 300]));
        assert_eq!(of([7]).since(&later), of([7]));
    }
}
