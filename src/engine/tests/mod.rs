//! The real planner, executor and store, against a world that lives in memory.

mod planning;
mod refreshing;
mod simulation;
mod steps;
mod world;

/// Where this is set, each world has an etcd of its own for its store.
const ON_ETCD: &str = "TRUEUP_TEST_ON_ETCD";

/// The simulation is left out, since its paused clock would run away from a real server.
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
