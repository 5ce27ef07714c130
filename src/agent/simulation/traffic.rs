//! The model's users: they send requests through the built-in balancer, which counts them.
//!
//! An instance whose command starts with `flaky` passes its health check and fails requests.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use fastrand::Rng;
use tokio::time::{Instant, sleep};

use super::world::{FRONT, Model, World};
use crate::{
    agent::monitor::RecentTraffic,
    model::Address,
    monitor::{Figures, Subject},
};

const STEP: Duration = Duration::from_millis(100);
const STEPS_IN_A_SECOND: usize = 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    /// Requests a second, which arrive at random times.
    pub rate: f64,
    /// The share of requests that every version fails.
    pub errors: f64,
    /// The share that a flaky version fails besides.
    pub flaky: f64,
    /// The share that every version fails during an outage, and how many seconds an outage and the
    /// time between two last on average.
    pub outages: Option<(f64, f64)>,
    /// How many of its first requests each new instance fails.
    pub cold_start: u32,
}

#[derive(Default)]
pub struct Traffic {
    /// Its own, so that the amount of traffic does not change the seed's other choices.
    pub rng: Rng,
    pub conditions: Conditions,
    /// What an autoscaler reads, and by what share that is off at most.
    pub load: Option<f64>,
    pub noise: f64,
    is_in_outage: bool,
    turn: usize,
    /// The last few seconds, each with its end.
    seconds: VecDeque<(Instant, Figures)>,
}

pub async fn send(world: Arc<World>) {
    loop {
        let mut figures = Figures::default();
        for _ in 0..STEPS_IN_A_SECOND {
            sleep(STEP).await;
            send_step(&mut world.model(), &mut figures);
        }
        let seconds = &mut world.model().traffic.seconds;
        seconds.push_back((Instant::now(), figures));
        seconds.drain(..seconds.len().saturating_sub(10));
    }
}

fn send_step(model: &mut Model, figures: &mut Figures) {
    let Model { traffic, pools, processes, .. } = model;
    let (rng, Conditions { rate, errors, flaky, outages, cold_start }) =
        (&mut traffic.rng, traffic.conditions);
    let (outage, lasts) = outages.unwrap_or((0.0, f64::INFINITY));
    traffic.is_in_outage ^= rng.f64() < STEP.as_secs_f64() / lasts;
    let Some(pool) = pools.get(&(FRONT.to_owned(), "shop".to_owned())) else { return };
    let weighted = |at| std::iter::repeat_n(at, pool.weights.get(at).map_or(1, |&it| it as usize));
    let turns: Vec<_> = pool.serving.iter().flat_map(weighted).collect();
    let mut left = STEP.as_secs_f64();
    while !turns.is_empty() {
        left += (1.0 - rng.f64()).ln() / rate;
        if left.is_nan() || left < 0.0 {
            return;
        }
        traffic.turn =
            if pool.weights.is_empty() { traffic.turn + 1 } else { rng.usize(..turns.len()) };
        let member = Some(*turns[traffic.turn % turns.len()]);
        let Some(process) = processes.values_mut().find(|it| it.launch.listen == member) else {
            continue;
        };
        let is_flaky = process.launch.program.argv[2].starts_with("flaky");
        process.requests += 1;
        let fails = process.requests <= cold_start
            || rng.f64() < errors
            || (is_flaky && rng.f64() < flaky)
            || (traffic.is_in_outage && rng.f64() < outage);
        // One request in 25 takes a hundred times as long.
        let took = Duration::from_millis(rng.u64(2..20) * if rng.u8(..25) == 0 { 100 } else { 1 });
        let subject = Subject::copy(&process.entry.address, process.entry.generation);
        figures
            .0
            .entry(subject)
            .or_default()
            .counts
            .get_or_insert_default()
            .record(fails, Some(took));
    }
}

impl Traffic {
    pub fn recent(
        &self,
        service: &Address,
        after: Option<Instant>,
        recent: Duration,
    ) -> RecentTraffic {
        let until = Instant::now();
        let mut traffic = RecentTraffic { until, figures: Figures::default(), requests: 0 };
        for (ended, figures) in &self.seconds {
            for (subject, sample) in figures.parts(service) {
                traffic.requests += if until - *ended < recent { sample.requests() } else { 0 };
                if after.is_some_and(|after| *ended > after) {
                    traffic.figures.add(subject.clone(), sample);
                }
            }
        }
        traffic
    }

    pub fn read_load(&mut self) -> Option<f64> {
        Some(self.load? * (1.0 + self.noise * (2.0 * self.rng.f64() - 1.0)))
    }
}
