//! Tests the real planner, executor and store against in-memory resources.

mod planning;
mod refreshing;
mod simulation;
mod steps;
mod world;

/// If this variable is set, each `World` uses its own etcd as its store.
const ON_ETCD: &str = "TRUEUP_TEST_ON_ETCD";

/// Skips the simulation, because its paused clock would race ahead of a real server.
#[test]
#[ignore = "needs etcd"]
fn the_same_tests_pass_on_etcd() {
    let ran = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["engine::tests::", "--skip", "simulation"])
        .env(ON_ETCD, "1")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&ran.stdout);
    assert!(ran.status.success() && said.matches("... ok").count() > 20, "{said}");
}
