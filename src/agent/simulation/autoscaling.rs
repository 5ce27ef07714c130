//! The autoscaler against steps, spikes and noise in the load, and against racing operators.

use std::{cell::Cell, time::Duration};

use serde_json::json;
use tokio::time::sleep;

use super::{
    invariants,
    operator::SERVICES,
    run,
    scenario::{Scenario, Script},
    world::{FRONT, Model},
};
use crate::{
    fuzz,
    kinds::service,
    model::{Address, Record},
    ops::{Count, Edit},
};

const TARGET: f64 = 50.0;
const DOWN_AFTER: Duration = Duration::from_secs(30);

fn web() -> Address {
    SERVICES[0].parse().unwrap()
}

/// Returns the count, and how often the autoscaler has changed it.
fn counts(model: &Model) -> (u32, u64) {
    let record = &model.state.records[&web()];
    (service::count(&record.spec), record.autoscaling.serial)
}

impl Scenario {
    async fn start_autoscaled(&mut self) {
        self.start_small(2, FRONT).await;
        let spec = self.operator.spec(SERVICES[0]);
        (spec["min_instances"], spec["max_instances"]) = (2.into(), 12.into());
        spec["autoscale"] = json!({ "requests": 50, "down_after": "30s" });
        self.converge().await;
    }

    fn set_load(&self, load: Option<f64>) {
        let mut model = self.world.model();
        model.log(format!("the load is {load:?}"));
        model.traffic.load = load;
    }

    async fn expect_no_change(&self, time: Duration, what: &str) {
        let before = counts(&self.world.model());
        sleep(time).await;
        let mut model = self.world.model();
        let after = counts(&model);
        model.require(after == before, || format!("{what} changes {before:?} to {after:?}"));
    }

    /// Waits until the instances can take this load, and are not many more than that needs.
    async fn expect_count_for(&self, load: f64, within: Duration) {
        let problem = |model: &Model| {
            let (count, _) = counts(model);
            let (capacity, noise) = (f64::from(count) * TARGET, model.traffic.noise);
            let is_enough = count == 12 || capacity * 1.1 >= load * (1.0 - noise);
            let is_lean = count == 2 || capacity - TARGET < load * (1.0 + noise);
            let problem = (!is_enough || !is_lean)
                .then(|| format!("{count} instances take a load of {load}"));
            problem.or_else(|| invariants::difference(model))
        };
        self.expect(within, problem).await;
    }

    pub async fn autoscale(&mut self) {
        self.start_autoscaled().await;
        let mut rng = self.world.model().rng.fork();
        self.world.model().traffic.noise = 0.15 * rng.f64();
        let mut last = 0.0;
        for _ in 0..3 {
            let load = 700.0 * rng.f64();
            self.set_load(Some(load));
            if load > last {
                self.expect_count_for(load, Duration::from_secs(20)).await;
            } else {
                let before = counts(&self.world.model()).0;
                sleep(DOWN_AFTER / 2).await;
                let is_early = counts(&self.world.model()).0 < before;
                self.world.model().require(!is_early, || "the count goes down early".to_owned());
                self.expect_count_for(load, 3 * DOWN_AFTER).await;
            }
            last = load;
            sleep(2 * DOWN_AFTER).await;
            // Noise may still settle the count at one side, but never moves it back and forth.
            let (count, changes) = counts(&self.world.model());
            sleep(6 * DOWN_AFTER).await;
            let (later, later_changes) = counts(&self.world.model());
            let is_steady = later_changes - changes <= u64::from(later.abs_diff(count));
            self.world.model().require(is_steady, || format!("the count flaps at {load}"));

            self.set_load(None);
            self.expect_no_change(2 * DOWN_AFTER, "a missing figure").await;
            self.set_load(Some(0.0));
            self.expect_no_change(DOWN_AFTER / 2, "a dip").await;
            self.set_load(Some(10_000.0));
            self.expect_no_change(Duration::from_secs(3), "a spike").await;
            self.set_load(Some(0.0));
            let mut model = self.world.model();
            model.crash_at = Some(model.crash_points + rng.u64(..10));
        }
    }

    /// One operator keeps adding one to a number in the record, and another sometimes scales.
    pub async fn race_the_autoscaler(&mut self) {
        self.start_autoscaled().await;
        let (mut rng, web) = (self.world.model().rng.fork(), web());
        let number = |record: &Record| {
            record.spec["annotation"].as_str().map_or(0, |it| it.parse().unwrap())
        };
        let (written, is_done) = (Cell::new(0_u32), Cell::new(false));
        let count_up = async {
            while !is_done.get() {
                let next = |it: &Record| {
                    Edit::Set(vec![format!("annotation={}", number(it) + 1).parse().unwrap()])
                };
                let pause = self.world.model().millis(600);
                self.operator.change(&web, next, pause).await;
                written.set(written.get() + 1);
            }
        };
        let scale = async {
            for _ in 0..3 {
                self.set_load(Some(600.0));
                sleep(Duration::from_millis(rng.u64(3000..9000))).await;
                let by_hand = rng.u32(2..5);
                self.operator
                    .change(&web, |_| Edit::Scale(Count::To(by_hand)), Duration::from_millis(300))
                    .await;
                let is_kept = counts(&self.world.model()).0 == by_hand;
                self.world.model().require(is_kept, || "the operator's count is lost".to_owned());
                self.expect_no_change(DOWN_AFTER / 2, "a paused autoscaler").await;
                self.operator.change(&web, |_| Edit::Scale(Count::Auto), Duration::ZERO).await;
                self.expect_count_for(600.0, DOWN_AFTER).await;
                self.set_load(Some(0.0));
                self.expect_count_for(0.0, 2 * DOWN_AFTER).await;
            }
            is_done.set(true);
        };
        tokio::join!(biased; count_up, scale);
        let mut model = self.world.model();
        let stored = number(&model.state.records[&web]);
        model.require(stored == written.get(), || {
            format!("{stored} of {written:?} writes are kept")
        });
    }
}

fn assert_nothing_breaks(script: Script, seeds: u64) {
    let failures = fuzz::in_parallel(fuzz::seeds(seeds), |seed| {
        Some(format!("seed {seed}: {}", run(seed, script, None).broken?))
    });
    assert_eq!(failures, [""; 0]);
}

#[test]
fn the_count_follows_steps_in_the_load_and_ignores_noise_spikes_and_gaps() {
    assert_nothing_breaks(Script::Autoscaling, 2);
}

#[test]
fn no_operator_loses_a_write_to_the_autoscaler() {
    assert_nothing_breaks(Script::RacingOperators, 2);
}
