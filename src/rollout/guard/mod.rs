//! Judges a new version by its traffic, against the old version's traffic of the same time.
//!
//! Requests are compared one second at a time. Within a second, a failure is as likely to hit any
//! request unless the version matters, so neither an outage nor errors that were there before count
//! against the new version. Each second's evidence is added to a score, as in a CUSUM chart.

use std::time::Duration;

use crate::model::{
    rollout::{Comparison, GuardedRollout, VersionTraffic},
    text,
    traffic::{Counts, float},
};

/// The score weighs two explanations: that the new version's odds of failing are this many times the
/// old version's, which is tolerated, or that many times, which is not.
const TOLERATED_ODDS: f64 = 1.5;
const WORSE_ODDS: f64 = 8.0;
/// The score at which the new version is clearly worse: about 8,000 to 1.
const CLEAR: f64 = 9.0;
/// One second adds at most this, since an instance may have served only the part of it that had an
/// outage.
const MOST_AT_ONCE: f64 = CLEAR / 3.0;
/// Fewer failed or slow requests than this stop nothing.
const HANDFUL: u64 = 10;
/// The least difference between the error rates that matters.
const MARGIN: f64 = 0.01;
/// At a low rate, seconds are combined until each version has had a request, up to this long.
const LONGEST_STEP: Duration = Duration::from_secs(10);

/// A rollout with traffic waits for this many of the new version's requests, up to [`FIRST_LOOK`].
const ENOUGH_REQUESTS: u64 = 50;
const FIRST_LOOK: Duration = Duration::from_secs(10);
/// A rollout waits up to this long, after a canary's watch, while its new version looks worse.
const SECOND_LOOK: Duration = Duration::from_mins(1);
/// It waits up to this long if the new version's error rate is higher by [`WIDE_MARGIN`], so that
/// even sparse traffic can show a version that fails most requests.
const LONG_LOOK: Duration = Duration::from_mins(5);
const WIDE_MARGIN: f64 = 0.25;
/// Neither wait goes on once no request has come for this long.
const UNUSED_AFTER: Duration = Duration::from_secs(15);
/// A service has traffic if it had [`BUSY`] requests in this time.
pub const RECENT: Duration = Duration::from_secs(3);
const BUSY: u64 = 2;

/// A version hangs if it has left this many requests unanswered, and at least half of all.
const STUCK_REQUESTS: u64 = 4;
/// Fewer count too, once it has replied to nothing for this long. They may be all the clients.
const SILENT_FOR: Duration = Duration::from_secs(30);

/// A canary is slow if it takes this many times as long, and [`SLOW_MARGIN`] more. A mean must be
/// further off than a percentile, because one long request can move it.
const SLOW_FACTOR: u32 = 2;
const SLOW_MEAN_FACTOR: u32 = 3;
const SLOW_MARGIN: Duration = Duration::from_millis(20);
/// A canary's latency counts from a quarter of its watch, or from this long if that is earlier.
const WARM_UP: Duration = Duration::from_secs(10);

/// Builds one agent's comparison.
#[derive(Default)]
pub struct Comparer {
    pub comparison: Comparison,
    /// The new and the old version's requests that are not in the score yet, and their time.
    unscored: ([Counts; 2], Duration),
    unused_for: Duration,
}

/// What a balancer saw in about one second in which the new version was serving.
pub struct Second {
    pub span: Duration,
    /// The new and the old version's traffic, if the old one was serving too.
    pub traffic: Option<[VersionTraffic; 2]>,
}

impl Comparer {
    pub fn resume(comparison: Comparison) -> Self {
        Self { comparison, ..Self::default() }
    }

    /// Notes how many requests the service has had in the last [`RECENT`].
    pub fn set_recent(&mut self, requests: u64) {
        self.comparison.recent = requests.min(BUSY);
    }

    /// `watch` is set while there is a canary.
    pub fn add(&mut self, Second { span, traffic }: Second, watch: Option<Duration>) {
        let own = &mut self.comparison;
        let (before, warm_up) = (own.watched(), warm_up(watch.unwrap_or_default()));
        // Time that can change no decision is not counted, so that an idle canary writes nothing.
        let longest = watch.unwrap_or_default() + extra_wait(own).max(SECOND_LOOK);
        let watched = (before + span).min(before.max(longest));
        own.watched_ms = millis(watched);
        let is_silent =
            |[new, _]: &[VersionTraffic; 2]| new.in_flight > 0 && new.counts.requests == 0;
        let silent_ms = (own.silent_ms + millis(span)).min(millis(SILENT_FOR));
        own.silent_ms = if traffic.as_ref().is_some_and(is_silent) { silent_ms } else { 0 };
        let has_requests = traffic.iter().flatten().any(|it| it.counts.requests > 0);
        self.unused_for = if has_requests { Duration::ZERO } else { self.unused_for + span };
        own.is_in_use = has_requests || (own.is_in_use && self.unused_for < UNUSED_AFTER);
        if before <= warm_up && warm_up < watched {
            (own.new.counts.latency, own.old.counts.latency) = Default::default();
        }
        let Some(traffic) = traffic else { return self.unscored = Default::default() };
        let (unscored, unscored_for) = &mut self.unscored;
        for ((all, unscored), latest) in
            [&mut own.new, &mut own.old].into_iter().zip(&mut *unscored).zip(traffic)
        {
            all.counts.add(&latest.counts);
            all.sent += latest.sent;
            (all.in_flight, all.mean_ms) = (latest.in_flight, latest.mean_ms.or(all.mean_ms));
            unscored.add(&latest.counts);
        }
        *unscored_for += span;
        if unscored.iter().all(|it| it.requests > 0) || *unscored_for >= LONGEST_STEP {
            let [new, old] = unscored.each_ref().map(|it| (it.errors, it.requests));
            own.score = (own.score + evidence(new, old).min(MOST_AT_ONCE)).max(0.0);
            self.unscored = Default::default();
        }
    }
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Returns by how much the new version's error rate is the higher one, if the score says so too.
fn excess(Comparison { new, old, score, .. }: &Comparison) -> f64 {
    let [new, old] = [new, old].map(|it| it.counts.error_rate().unwrap_or(0.0));
    if *score > 0.0 { new - old } else { 0.0 }
}

/// Returns how long to wait for more evidence against a version that looks worse.
fn extra_wait(comparison: &Comparison) -> Duration {
    match excess(comparison) {
        _ if !comparison.is_in_use => Duration::ZERO,
        WIDE_MARGIN.. if comparison.new.counts.errors > 1 => LONG_LOOK,
        MARGIN.. => SECOND_LOOK,
        _ => Duration::ZERO,
    }
}

fn warm_up(watch: Duration) -> Duration {
    (watch / 4).min(WARM_UP)
}

/// Returns the logarithm of how much better [`WORSE_ODDS`] explains these failures than
/// [`TOLERATED_ODDS`], given how many there were in all. Each pair is failures and requests.
fn evidence((new_failed, new): (u64, u64), (old_failed, old): (u64, u64)) -> f64 {
    let new_failed = new_failed.min(new);
    let failed = new_failed + old_failed.min(old);
    let (least, most) = (failed.saturating_sub(old), failed.min(new));
    // The probability of `new_failed` in Fisher's noncentral hypergeometric distribution, without
    // the factor that does not depend on the odds.
    let likelihood = |odds: f64| {
        let (mut term, mut sum) = (0.0_f64, 0.0_f64);
        for own in least..most {
            let ways = float(new - own) / float(own + 1) * float(failed - own)
                / float(old + own + 1 - failed);
            term += (ways * odds).ln();
            sum = sum.max(term) + (-(sum - term).abs()).exp().ln_1p();
        }
        float(new_failed - least) * odds.ln() - sum
    };
    likelihood(WORSE_ODDS) - likelihood(TOLERATED_ODDS)
}

#[derive(Clone, Debug, PartialEq)]
pub enum Judgement {
    /// Nothing speaks against the new version, and there is no reason to wait for more requests.
    Passed,
    Undecided,
    /// The new version is clearly worse, as this text shows.
    Worse(String),
}

pub fn judge(rollout: &GuardedRollout, comparison: &Comparison) -> Judgement {
    let (Comparison { new, old, score, recent, silent_ms, .. }, watched) =
        (comparison, comparison.watched());
    let GuardedRollout { new_name, old_name, .. } = rollout;
    let watch = rollout.canary().map(|canary| canary.watch.0);
    if excess(comparison) >= MARGIN && *score >= CLEAR && new.counts.errors >= HANDFUL {
        let [own, other] = [new, old].map(|it| {
            format!("{} of {}", it.counts.errors.min(it.counts.requests), it.counts.requests)
        });
        return Judgement::Worse(format!("{new_name}: {own} requests failed; {old_name}: {other}"));
    }
    let looks_stuck = new.unanswered() >= new.counts.requests.max(1)
        && old.counts.requests >= STUCK_REQUESTS.max(10 * old.unanswered());
    let has_many = new.unanswered() >= STUCK_REQUESTS;
    if looks_stuck && ((has_many && watched >= FIRST_LOOK) || *silent_ms >= millis(SILENT_FOR)) {
        let [own, other] = [new, old]
            .map(|it| format!("{} of {}", it.unanswered(), it.unanswered() + it.counts.requests));
        return Judgement::Worse(format!(
            "{new_name}: {own} requests got no reply; {old_name}: {other}"
        ));
    }
    if let Some((what, [own, other])) = watch.and_then(|watch| slowness(comparison, watch)) {
        let [own, other] = [(own, new), (other, old)].map(|(took, it)| {
            format!("{} over {} requests", text::brief(took), it.counts.requests)
        });
        return Judgement::Worse(format!("{new_name}: {what} latency {own}; {old_name}: {other}"));
    }
    let needs_requests = *recent >= BUSY && new.counts.requests < ENOUGH_REQUESTS;
    let first_look = if needs_requests && watch.is_none() { FIRST_LOOK } else { Duration::ZERO };
    let limit = watch.unwrap_or_default() + extra_wait(comparison).max(first_look);
    let may_hang = looks_stuck && (*silent_ms > 0 || (has_many && watched < FIRST_LOOK));
    if watched < limit || may_hang { Judgement::Undecided } else { Judgement::Passed }
}

/// Returns a figure by which a canary is clearly slower, and the two versions' values of it.
fn slowness(comparison: &Comparison, watch: Duration) -> Option<(&'static str, [Duration; 2])> {
    let (both, watched) = ([&comparison.new, &comparison.old], comparison.watched());
    let by_percentile = |(name, percent)| {
        let [new, old] = both.map(|it| &it.counts.latency);
        let (own, other) = (new.percentile(percent)?, old.percentile(percent)?);
        let limit = other * SLOW_FACTOR + SLOW_MARGIN;
        let [new, old] = [new, old].map(|it| {
            let all = it.within(Duration::MAX);
            (all - it.within(limit), all)
        });
        (own > limit && new.0 >= HANDFUL && evidence(new, old) >= CLEAR)
            .then_some((name, [own, other]))
    };
    let by_mean = || {
        let [own, other] =
            both.map(|it| it.mean_ms.filter(|_| it.counts.requests >= ENOUGH_REQUESTS));
        let [own, other] = [own?, other?].map(Duration::from_millis);
        (watched >= watch && own > other * SLOW_MEAN_FACTOR + SLOW_MARGIN)
            .then_some(("mean", [own, other]))
    };
    let is_warm = watched >= 2 * warm_up(watch);
    [("p50", 50), ("p95", 95)]
        .into_iter()
        .filter(|_| is_warm)
        .find_map(by_percentile)
        .or_else(by_mean)
}

#[cfg(test)]
mod tests;
