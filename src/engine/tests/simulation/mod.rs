//! Simulates the real engine and store against model resources. One seed determines everything
//! else: graphs, edits, faults, the interleaving of two operators, and their crashes.
//!
//! `TRUEUP_SEEDS=5000` runs that many seeds. `TRUEUP_SEEDS=17..18` runs one, and prints its trace.

mod edits;
mod resources;
mod scenario;
mod stage;

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
};

use self::scenario::Scenario;
use crate::fuzz;

const SEEDS: u64 = 200;

/// Runs one seed. Returns the trace, and the first invariant that was violated.
fn run(seed: u64, writes_behind: bool) -> (Vec<String>, Option<String>) {
    // Only process crashes are simulated, so syncing to a disk would prove nothing.
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let story = runtime.block_on(Scenario::new(seed, folder.path(), writes_behind));
    let played = catch_unwind(AssertUnwindSafe(|| runtime.block_on(story.play())));
    let broken = story.0.broken.lock().take().or(played.err().map(|_| "it panics".to_owned()));
    (story.0.trace.lock().clone(), broken)
}

fn seeds() -> Range<u64> {
    fuzz::seeds(SEEDS)
}

#[test]
fn nothing_is_leaked_duplicated_or_forgotten() {
    let failures = fuzz::in_parallel(seeds(), |seed| {
        let (trace, broken) = run(seed, false);
        let shown = trace.split_inclusive(|line| line.starts_with("BROKEN")).next();
        if seeds().count() == 1 {
            println!("{}", shown.unwrap_or_default().join("\n"));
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
fn a_seed_gives_the_same_trace_every_time() {
    let (trace, _) = run(1, false);
    assert!(trace.iter().any(|line| line.contains("crashes after a side effect")));
    assert_eq!(run(1, false).0, trace);
}

#[test]
fn a_side_effect_before_its_commit_is_detected() {
    let broken = run(1, true).1.unwrap();
    assert!(broken.starts_with("the snapshot does not know of"), "{broken}");
}
