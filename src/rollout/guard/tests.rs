use super::*;
use crate::model::{
    Hash, Revision, Span, Timestamp,
    rollout::{Canary, RolloutStage, VersionId},
};

const SECOND: Duration = Duration::from_secs(1);
const WATCH: Option<Duration> = Some(Duration::from_secs(20));

/// Returns a second's traffic with this many failed requests of all, which each took `millis`.
fn traffic(errors: u64, requests: u64, millis: u64) -> VersionTraffic {
    let mut counts = Counts { requests, errors, ..Counts::default() };
    counts.latency.record(Duration::from_millis(millis), requests);
    VersionTraffic { counts, sent: requests, ..VersionTraffic::default() }
}

/// Returns the first judgement that is not `Undecided`, and the second in which it came.
fn decision(
    watch: Option<Duration>,
    seconds: impl Fn(u64) -> [VersionTraffic; 2],
) -> (u64, Judgement) {
    let canary = |watch| {
        RolloutStage::Canary(Canary { count: 1, share: 10, watch: Span(watch), is_manual: false })
    };
    let rollout = GuardedRollout {
        version: VersionId { launch: Hash::default(), restarts: 0 },
        began: Revision(1),
        since: Timestamp(0),
        deployed: Timestamp(0),
        new_name: "release 3".to_owned(),
        old_name: "release 2".to_owned(),
        stage: watch.map_or(RolloutStage::Rolling, canary),
    };
    let mut comparer = Comparer::default();
    let judged = |second| {
        let both = seconds(second);
        comparer.set_recent(3 * both.iter().map(|it| it.counts.requests).sum::<u64>());
        comparer.add(Second { span: SECOND, traffic: Some(both) }, watch);
        Some((second, judge(&rollout, &comparer.comparison)))
            .filter(|it| it.1 != Judgement::Undecided)
    };
    (1..400).find_map(judged).unwrap()
}

fn worse(evidence: &str) -> Judgement {
    Judgement::Worse(evidence.to_owned())
}

#[test]
fn the_evidence_is_the_exact_likelihood_ratio() {
    // One failure among one new and three old requests is the new version's with a probability of
    // odds / (odds + 3).
    let ratio = |own: f64| ((8.0_f64.powf(own) / 11.0) / (1.5_f64.powf(own) / 4.5)).ln();
    assert!((evidence((1, 1), (0, 3)) - ratio(1.0)).abs() < 1e-12);
    assert!((evidence((0, 1), (1, 3)) - ratio(0.0)).abs() < 1e-12);
    for (new, old) in
        [((0, 50), (0, 90)), ((50, 50), (90, 90)), ((50, 50), (0, 0)), ((9, 5), (7, 7))]
    {
        assert!(evidence(new, old).abs() < 1e-12);
    }
}

#[test]
fn a_version_that_fails_requests_is_stopped_with_the_evidence() {
    let found = decision(None, |_| [traffic(10, 20, 5), traffic(0, 60, 5)]);
    assert_eq!(found, (3, worse("release 3: 30 of 60 requests failed; release 2: 0 of 180")));
    let found = decision(None, |_| [traffic(100, 100, 5), traffic(180, 300, 5)]);
    assert_eq!(found, (3, worse("release 3: 300 of 300 requests failed; release 2: 540 of 900")));
}

#[test]
fn errors_that_both_versions_have_stop_nothing() {
    assert_eq!(
        decision(None, |_| [traffic(30, 50, 5), traffic(90, 150, 5)]),
        (1, Judgement::Passed)
    );
    // An outage begins just as the new version joins, at a high rate.
    let outage = |second| match second {
        1 => [traffic(900, 900, 5), traffic(2700, 30_000, 5)],
        _ => [traffic(9000, 9000, 5), traffic(27_000, 27_000, 5)],
    };
    assert_eq!(decision(None, outage).1, Judgement::Passed);
}

#[test]
fn a_handful_of_failures_stops_nothing() {
    let cold = |second| [traffic(if second <= 3 { 3 } else { 0 }, 3, 5), traffic(0, 90, 5)];
    assert_eq!(decision(None, cold), (60, Judgement::Passed));
}

#[test]
fn a_canary_that_fails_each_of_its_few_requests_is_watched_until_that_is_clear() {
    let sparse = |second| {
        let own = u64::from(second % 10 == 0);
        [traffic(own, own, 5), traffic(0, 1 - own, 5)]
    };
    assert_eq!(
        decision(WATCH, sparse),
        (100, worse("release 3: 10 of 10 requests failed; release 2: 0 of 90"))
    );
    let ends = |second| sparse(second).map(|it| if second <= 30 { it } else { traffic(0, 0, 5) });
    assert_eq!(decision(WATCH, ends), (45, Judgement::Passed));
}

#[test]
fn the_wait_for_requests_depends_on_the_traffic() {
    let at = |rate| decision(None, |_| [traffic(0, rate, 5), traffic(0, 3 * rate, 5)]).0;
    assert_eq!([0, 1, 10, 1000].map(at), [1, 10, 5, 1]);
}

#[test]
fn a_version_that_does_not_reply_is_stopped() {
    let stuck = |second| {
        let old = traffic(0, if second == 1 { 24 } else { 0 }, 5);
        [VersionTraffic { in_flight: 8, ..VersionTraffic::default() }, old]
    };
    assert_eq!(
        decision(None, stuck),
        (10, worse("release 3: 8 of 8 requests got no reply; release 2: 0 of 24"))
    );
    let one_client = |second| {
        let old = traffic(0, if second == 1 { 9 } else { 0 }, 5);
        [VersionTraffic { in_flight: 1, ..VersionTraffic::default() }, old]
    };
    assert_eq!(
        decision(None, one_client),
        (30, worse("release 3: 1 of 1 requests got no reply; release 2: 0 of 9"))
    );
    let long_polls =
        |_| [8, 24].map(|in_flight| VersionTraffic { in_flight, ..traffic(0, in_flight / 8, 5) });
    assert_eq!(decision(None, long_polls).1, Judgement::Passed);
}

#[test]
fn only_a_canary_is_judged_by_its_latency_once_it_is_warm() {
    let slow = |_| [traffic(0, 10, 200), traffic(0, 90, 10)];
    assert_eq!(decision(None, slow), (5, Judgement::Passed));
    let evidence =
        "release 3: p50 latency 200ms over 100 requests; release 2: 10ms over 900 requests";
    assert_eq!(decision(WATCH, slow), (10, worse(evidence)));
    let cold = |second| [traffic(0, 10, if second <= 5 { 900 } else { 10 }), traffic(0, 90, 10)];
    assert_eq!(decision(WATCH, cold), (20, Judgement::Passed));
    assert_eq!(decision(WATCH, |_| [traffic(0, 10, 15), traffic(0, 90, 1)]).1, Judgement::Passed);
}

#[test]
fn a_slow_tail_and_a_slow_mean_count_too() {
    let tail = |_| {
        let mut new = traffic(0, 90, 10);
        new.add(&traffic(0, 10, 2000));
        [new, traffic(0, 900, 10)]
    };
    assert!(
        matches!(decision(WATCH, tail).1, Judgement::Worse(it) if it.contains("p95 latency 2.0s"))
    );
    let means = |_| {
        [(10, 200), (90, 10)].map(|(requests, mean)| {
            let counts = Counts { requests, ..Counts::default() };
            VersionTraffic { counts, mean_ms: Some(mean), ..VersionTraffic::default() }
        })
    };
    let evidence =
        "release 3: mean latency 200ms over 200 requests; release 2: 10ms over 1800 requests";
    assert_eq!(decision(WATCH, means), (20, worse(evidence)));
}
