//! Simulates the real scheduler, controllers, supervisor and store against model processes,
//! balancers, ports and a paused clock. One seed determines everything else: the edits, the faults
//! and the points at which the agent crashes.
//!
//! `TRUEUP_SEEDS=5000` runs that many seeds. `TRUEUP_SEEDS=17..18` runs one, and prints its trace.

mod autoscaling;
mod balancers;
mod invariants;
mod operator;
mod processes;
mod races;
mod rollouts;
mod scenario;
mod store;
mod traffic;
mod world;

use self::{
    scenario::{Outcome, Script},
    world::Sabotage,
};
use crate::{fuzz, os::clock};
use tempfile::TempDir;

const SEEDS: u64 = 12;

fn run(seed: u64, script: Script, sabotage: Option<Sabotage>) -> Outcome {
    // Only process crashes are simulated, so syncing to a disk would prove nothing.
    // A plain temporary name would come from the seeded generator, and repeat.
    let name = clock::fresh_id().to_string();
    let folder = TempDir::with_prefix_in(&name, "/dev/shm")
        .or_else(|_| TempDir::with_prefix(&name))
        .unwrap();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    // Backoff takes its jitter from the thread's generator.
    fastrand::seed(seed);
    runtime.block_on(scenario::play(seed, folder.path(), script, sabotage))
}

#[test]
fn the_invariants_hold_through_random_edits_faults_and_crashes() {
    let seeds = fuzz::seeds(SEEDS);
    let failures = fuzz::in_parallel(seeds.clone(), |seed| {
        let Outcome { trace, broken, .. } = run(seed, Script::Random, None);
        if seeds.clone().count() == 1 {
            println!("{}", trace.join("\n"));
        }
        Some(format!(
            "seed {seed}: {}; run it again with TRUEUP_SEEDS={seed}..{}",
            broken?,
            seed + 1
        ))
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_agent_may_crash_before_or_after_any_commit_or_side_effect() {
    let clean = run(0, Script::CrashAt(u64::MAX), None);
    assert_eq!(clean.broken, None);
    assert!(clean.crash_points > 100, "{}", clean.crash_points);
    let failures = fuzz::in_parallel(0..clean.crash_points, |point| {
        let Outcome { trace, broken, .. } = run(0, Script::CrashAt(point), None);
        assert!(trace.iter().any(|line| line.contains("the agent crashes")), "point {point}");
        Some(format!("point {point}: {}\n{}", broken?, trace.join("\n")))
    });
    assert!(failures.is_empty(), "{}", failures[0]);
}

#[test]
fn a_seed_gives_the_same_trace_every_time() {
    for seed in [1, 2, 145] {
        let trace = run(seed, Script::Random, None).trace;
        assert!(trace.iter().any(|line| line.contains("the agent crashes")));
        assert_eq!(run(seed, Script::Random, None).trace, trace);
    }
}

#[test]
fn a_broken_rule_is_detected() {
    for (sabotage, expected) in [
        (Sabotage::AdoptsNothing, "runs twice"),
        (Sabotage::HidesOpenRequests, "stops while"),
        (Sabotage::PassesEveryCheck, "has never been healthy"),
    ] {
        let is_caught = |seed| {
            run(seed, Script::Random, Some(sabotage)).broken.is_some_and(|it| it.contains(expected))
        };
        assert!((0..10).any(is_caught), "{sabotage:?}");
    }
    let is_caught =
        |seed| run(seed, Script::Random, Some(Sabotage::TakesSilenceForAbsence)).broken.is_some();
    assert!((2..60).step_by(3).any(is_caught));
}
