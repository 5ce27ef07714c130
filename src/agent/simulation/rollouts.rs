//! Rollouts under traffic: counts the guard's false alarms and its misses.

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    operator::{self, SERVICES},
    run,
    scenario::{Scenario, Script, unsettled},
    traffic::Conditions,
    world::{FRONT, Model},
};
use crate::{
    fuzz,
    kinds::service::RolloutState,
    model::{Address, traffic::float},
};

const ROLLOUTS_PER_SEED: usize = 2;

#[derive(Clone, Copy, Debug)]
pub enum Case {
    /// Good versions, under random conditions.
    Good,
    /// Versions that fail the first share of their requests, at the second number of requests a
    /// second.
    Flaky(f64, f64),
    NoTraffic,
}

#[derive(Debug)]
pub struct Ending {
    conditions: Conditions,
    /// Why the rollout halted, if it did.
    halt: Option<String>,
    took: Duration,
    instances: u32,
    /// How many indices have had an instance of the new version.
    touched: usize,
}

impl Case {
    fn conditions(self, rng: &mut Rng) -> Conditions {
        let errors = [0.0, 0.0, 0.001, 0.02, 0.1, 0.3, 0.6, 0.95];
        match self {
            Self::Good => Conditions {
                rate: 0.5 * 2000_f64.powf(rng.f64()),
                errors: errors[rng.usize(..errors.len())],
                outages: rng
                    .bool()
                    .then(|| ([0.3, 1.0][rng.usize(..2)], 0.3 * 30_f64.powf(rng.f64()))),
                cold_start: u32::from(rng.u8(..4) == 0),
                flaky: 0.0,
            },
            Self::Flaky(flaky, rate) => {
                Conditions { rate, flaky, errors: errors[rng.usize(..3)], ..Conditions::default() }
            }
            Self::NoTraffic => Conditions::default(),
        }
    }
}

fn flaky_indices(model: &Model) -> impl Iterator<Item = u32> {
    let flaky =
        model.processes.values().filter(|it| it.launch.program.argv[2].starts_with("flaky"));
    flaky.filter_map(|it| it.entry.address.index())
}

impl Scenario {
    pub async fn roll_out_under_traffic(&mut self, case: Case) -> Vec<Ending> {
        let (mut rng, service) =
            (self.world.model().rng.fork(), SERVICES[0].parse::<Address>().unwrap());
        let (instances, port) =
            (rng.u32(2..=8), if rng.u8(..4) == 0 { json!(9000) } else { json!("auto") });
        let mut web = operator::web(instances, &port, 1, false);
        if matches!(case, Case::Good) {
            web["rollout"]["batch"] = rng.u32(1..=2).into();
            if port == "auto" && rng.u8(..3) == 0 {
                (web["rollout"]["canary"], web["rollout"]["watch"]) = (1.into(), "20s".into());
            }
        }
        self.operator.specs.retain(|address, _| address.ends_with(FRONT));
        self.operator
            .specs
            .extend([(SERVICES[0], web), ("route.shop", operator::route("web", "/", &[FRONT]))]);
        self.converge().await;
        let mut endings = Vec::new();
        for _ in 0..ROLLOUTS_PER_SEED {
            let conditions = case.conditions(&mut rng);
            self.world.model().traffic.conditions = conditions;
            sleep(Duration::from_millis(rng.u64(3000..4000))).await;
            self.operator
                .deploy(SERVICES[0], if conditions.flaky > 0.0 { "flaky" } else { "serve" });
            self.apply().await;
            let (began, touched) = (Instant::now(), Mutex::new(BTreeSet::new()));
            let is_unsettled = |model: &Model| {
                touched.lock().extend(flaky_indices(model));
                unsettled(model, true)
            };
            self.expect(Duration::from_mins(7), is_unsettled).await;
            let halt = RolloutState::of(self.world.model().state.entry(&service).unwrap())
                .halted
                .map(|it| it.reason);
            let (took, touched) = (began.elapsed(), touched.into_inner().len());
            if halt.is_some() {
                let mut model = self.world.model();
                let is_clean = flaky_indices(&model).next().is_none();
                model.require(is_clean, || "a flaky instance is left after the halt".to_owned());
            } else if conditions.flaky > 0.0 {
                self.operator.deploy(SERVICES[0], "serve");
                self.converge().await;
            }
            endings.push(Ending { conditions, halt, took, instances, touched });
        }
        endings
    }
}

fn endings(case: Case, seeds: u64) -> Vec<Ending> {
    let play = |seed| {
        let outcome = run(seed, Script::Rollouts(case), None);
        assert_eq!(outcome.broken, None, "seed {seed}, {case:?}");
        outcome.rollouts
    };
    fuzz::on_all_cores(fuzz::seeds(seeds), |own| own.flat_map(play).collect())
}

fn median(mut all: Vec<Duration>) -> Duration {
    all.sort();
    all.get(all.len() / 2).copied().unwrap_or_default()
}

#[test]
fn fewer_than_one_good_rollout_in_a_thousand_is_stopped() {
    let all = endings(Case::Good, 10);
    let stopped: Vec<_> =
        all.iter().filter_map(|it| Some((it.halt.as_ref()?, it.conditions))).collect();
    println!("{} of {} good rollouts were stopped: {stopped:?}", stopped.len(), all.len());
    assert!(stopped.len() * 1000 < all.len());
}

#[test]
fn a_flaky_version_is_stopped_before_it_reaches_most_instances() {
    println!("failing  requests/s  missed  stopped with at most half touched  median time");
    for flaky in [0.5, 0.1, 0.02] {
        for rate in [2.0, 20.0, 200.0] {
            let all = endings(Case::Flaky(flaky, rate), 1);
            let stopped: Vec<_> = all.iter().filter(|it| it.halt.is_some()).collect();
            let early = stopped.iter().filter(|it| 2 * it.touched <= it.instances as usize).count();
            let [missed, early] = [all.len() - stopped.len(), early]
                .map(|it| 100.0 * float(it as u64) / float(all.len() as u64));
            let took = median(stopped.iter().map(|it| it.took).collect());
            println!("{:6.0}% {rate:11} {missed:6.1}% {early:33.1}% {took:12.0?}", 100.0 * flaky);
            assert!(flaky < 0.5 || rate < 20.0 || early >= 90.0, "{all:?}");
        }
    }
}

/// Without the guard, the first instance's trial takes 3 s, and each instance at most 2 s.
#[test]
fn with_no_traffic_a_rollout_waits_for_nothing() {
    for Ending { took, instances, halt, .. } in endings(Case::NoTraffic, 2) {
        assert_eq!(halt, None);
        assert!(
            took < Duration::from_secs(3 + 2 * u64::from(instances)),
            "{took:?} for {instances}"
        );
    }
}
