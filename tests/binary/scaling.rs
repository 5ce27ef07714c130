//! Scaling, including by many operators concurrently.

use std::collections::BTreeSet;

use crate::harness::{Project, Ran};

pub const SLEEPERS: &str = r#"
[service.web]
command = ["sleep", "3600"]
rollout = { min_healthy = "0s" }
"#;

#[test]
fn forty_concurrent_increments_from_one_end_at_exactly_forty_one() {
    let project = Project::applied(SLEEPERS);
    let racers: Vec<_> = (0..40).map(|_| project.start("scale web +1 --json")).collect();
    let summaries: Vec<_> = racers.into_iter().map(|racer| racer.finish().exits(0)).collect();
    let count = |ran: &Ran, side: &str| ran.json()[side]["spec"]["instances"].as_u64().unwrap();
    let steps: BTreeSet<_> =
        summaries.iter().map(|ran| (count(ran, "before"), count(ran, "after"))).collect();
    assert_eq!(steps, (1..=40).map(|before| (before, before + 1)).collect());
    assert_eq!(project.running("sleep").len(), 41);
    assert_eq!(project.running("sleep"), project.pids().into_iter().collect());
    assert_eq!(project.instances("index"), (0..41).collect::<Vec<_>>());
}

#[test]
fn scaling_ten_twenty_ten_keeps_the_first_ten_pids() {
    let project = Project::applied(SLEEPERS);
    project.run("scale web 10").exits(0);
    let first = project.pids();
    assert_eq!(first.len(), 10);
    project.run("scale web 20").exits(0);
    assert_eq!((&project.pids()[..10], project.running("sleep").len()), (&first[..], 20));
    project.run("scale web 10").exits(0);
    assert_eq!(project.pids(), first);
    assert_eq!(project.running("sleep"), first.into_iter().collect());
}

#[test]
fn a_bad_count_changes_nothing() {
    let project =
        Project::applied(&format!("{SLEEPERS}instances = 3\nmin_instances = 2\nmax_instances = 5"));
    let before = project.record("web");
    for count in ["99999999999", "-5", "1.5", "+ 3", "+~3", "three", "6", "-2", "0"] {
        project.run(&format!("scale web {count}")).exits(2);
    }
    project.run("scale wbe 3").exits(2).says("did you mean `web`?");
    assert_eq!(project.record("web"), before);
}

#[test]
fn a_live_count_survives_an_apply_until_the_manifest_edits_it() {
    let project = Project::applied(&format!("{SLEEPERS}instances = 1\nannotation = \"old\""));
    project.run("scale web 0").exits(0);
    project.edit_manifest("old", "new");
    project.run("apply --yes").exits(0);
    assert_eq!(
        (project.running("sleep").len(), &project.record("web")["spec"]["annotation"]),
        (0, &"new".into())
    );
    let live = &project.run("plan --check --json").exits(0).json()["overrides"][0];
    assert_eq!(
        (&live["field"], &live["manifest"], &live["live"]),
        (&"instances".into(), &1.into(), &0.into())
    );
    project.edit_manifest("instances = 1", "instances = 2");
    project.run("apply --yes").exits(0);
    assert_eq!(project.running("sleep").len(), 2);
}

#[test]
fn start_restores_the_count_from_before_stop() {
    let project = Project::applied(&format!("{SLEEPERS}instances = 3"));
    project.run("stop web").exits(0);
    assert_eq!(
        (project.running("sleep").len(), &project.status()["services"][0]["desired"]),
        (0, &0.into())
    );
    project.run("start web").exits(0);
    assert_eq!(project.running("sleep").len(), 3);
}
