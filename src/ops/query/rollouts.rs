//! A service's guarded rollout, with the traffic of its two versions.

use serde::Serialize;

use crate::{
    kinds::guarded,
    model::{
        Address, Span,
        rollout::{RolloutStage, VersionTraffic},
        text,
    },
    monitor::Sample,
    render::{Severity, traffic},
    store::State,
};

#[derive(Clone, Debug, Serialize)]
pub struct RolloutView {
    /// `canary`, `rolling` or `failed`.
    pub stage: &'static str,
    /// What it is doing or waiting for, or why it has failed.
    pub message: String,
    pub needs_promotion: bool,
    pub old: VersionView,
    pub new: VersionView,
    #[serde(skip)]
    pub severity: Severity,
}

/// One version's serving instances, and its traffic while both versions have served.
#[derive(Clone, Debug, Serialize)]
pub struct VersionView {
    pub version: String,
    pub instances: usize,
    pub requests: u64,
    pub errors: u64,
    pub p50_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    pub mean_ms: Option<u64>,
    #[serde(skip)]
    rates: [String; 3],
}

impl RolloutView {
    pub const HEADINGS: [&str; 6] = ["INSTANCES", "REQUESTS", "FAILED", "ERRORS", "P50", "P95"];

    pub fn of(state: &State, service: &Address) -> Option<Self> {
        let rollout = state.rollouts.get(service)?;
        let (compared, name) = (guarded::comparison(state, service, rollout), &rollout.new_name);
        let is_watched = rollout.canary().is_some_and(|it| compared.watched() >= it.watch.0);
        let (word, severity, message) = match &rollout.stage {
            RolloutStage::Canary(canary) => {
                let progress = match (is_watched, canary.is_manual) {
                    (false, _) => format!(
                        "{} of {} watched",
                        text::age(compared.watched()),
                        Span(canary.watch.0)
                    ),
                    (true, true) => format!("waiting for `trueup promote {}`", service.name()),
                    (true, false) => "watching its failed requests for longer".to_owned(),
                };
                ("canary", Severity::Busy, format!("canary of {name}, {progress}"))
            }
            RolloutStage::Rolling => ("rolling", Severity::Busy, format!("rolling out {name}")),
            RolloutStage::Failed(failure) => ("failed", Severity::Bad, failure.reason.clone()),
        };
        let (new, old) = guarded::serving(state, service, rollout);
        Some(Self {
            stage: word,
            message,
            needs_promotion: is_watched && rollout.canary().is_some_and(|it| it.is_manual),
            old: VersionView::new(&rollout.old_name, old, compared.old),
            new: VersionView::new(name, new, compared.new),
            severity,
        })
    }
}

impl VersionView {
    fn new(
        name: &str,
        instances: usize,
        VersionTraffic { counts, mean_ms, .. }: VersionTraffic,
    ) -> Self {
        let sample = Sample { counts: Some(counts), mean_ms, ..Sample::default() };
        let figures = sample.traffic();
        let [_, errors, p50, p95, ..] = traffic::cells(figures.as_ref());
        Self {
            version: name.to_owned(),
            instances,
            requests: sample.requests(),
            errors: sample.errors(),
            p50_ms: figures.and_then(|it| it.p50_ms),
            p95_ms: figures.and_then(|it| it.p95_ms),
            mean_ms: figures.and_then(|it| it.mean_ms),
            rates: [errors, p50, p95],
        }
    }

    /// Returns the cells that go under [`RolloutView::HEADINGS`]. A version that had no request may
    /// have had no balancer that counts them, so its figures are unknown rather than zero.
    pub fn cells(&self) -> [String; 6] {
        let count = |count: u64| {
            if self.requests > 0 { count.to_string() } else { traffic::UNKNOWN.to_owned() }
        };
        let [errors, p50, p95] = self.rates.clone();
        [self.instances.to_string(), count(self.requests), count(self.errors), errors, p50, p95]
    }
}
