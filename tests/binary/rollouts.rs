//! Rollouts and restarts: batches, and falling back on failure.

use crate::{
    balancer::{SHOP, ports},
    harness::{Project, http, load::Load, processes, wait_until},
    scaling::SLEEPERS,
};

/// A health check that version 2 passes only at an index with an `ok-INDEX` file.
const VERSIONED_CHECK: &str = r#"
env = { V = "1" }
health = { command = "test $V = 1 || test -e ok-$INSTANCE", interval = "30ms", timeout = "1m" }
"#;

fn versions(project: &Project) -> Vec<String> {
    project.pids().into_iter().filter_map(|pid| processes::variable(pid, "V")).collect()
}

#[test]
fn a_version_that_never_turns_healthy_leaves_the_old_one_serving_until_a_rollback() {
    let project = Project::applied(&format!("{SHOP}instances = 2{VERSIONED_CHECK}"));
    let (before, load) = (project.pids(), Load::on(ports(&project)));
    project.run("set web env.V=2 rollout.timeout=500ms").exits(1).says("not healthy within 500ms");
    assert_eq!(project.pids(), before);
    project.run("rollback web").exits(0);
    project.run("status --check").exits(0);
    assert_eq!(project.pids(), before);
    load.assert_none_failed();
}

#[test]
fn with_fixed_ports_a_failed_batch_returns_to_the_last_good_version() {
    let (first, _reserved) = http::fixed_ports();
    let project = Project::applied(&format!(
        "[service.web]\ncommand = [\"./trueup\", \"sample\", \"web\"]\nport = {first}\ninstances = 4\n\
         rollout = {{ batch = 2 }}{VERSIONED_CHECK}"
    ));
    (0..3).for_each(|at| project.write(&format!("ok-{at}"), ""));
    let set = project.start("set web env.V=2");
    wait_until("only the last is left", || {
        versions(&project) == ["2"; 4] && project.instances("state")[..3] == ["healthy"; 3]
    });
    project.run("set web rollout.timeout=1ms").exits(1);
    set.finish().exits(1).says("service.web[3]");
    assert_eq!(versions(&project), ["2", "2", "1", "1"]);
    let halted = project.pids();
    project.run("reconcile").exits(1).says("rollout failed");
    project.run("start web").exits(0).says("rollout failed");
    assert_eq!(project.pids(), halted);
    project.run("scale web 3").exits(0);
    project.run("rollback web").exits(0);
    assert_eq!(versions(&project), ["1"; 3]);
}

#[test]
fn a_scale_takes_effect_in_the_middle_of_a_rollout() {
    let project = Project::applied(&format!("{SLEEPERS}instances = 2{VERSIONED_CHECK}"));
    let mut set = project.start("set web env.V=2 rollout.timeout=1h");
    wait_until("the first is on trial", || project.pids().len() == 3);
    project.run("scale web 4").exits(0).says("rollout in progress");
    assert_eq!(versions(&project), ["1", "2", "1", "1", "1"]);
    project.run("scale web 1").exits(0);
    assert_eq!(
        (versions(&project), set.is_running()),
        (vec!["1".to_owned(), "2".to_owned()], true)
    );
    project.write("ok-0", "");
    set.finish().exits(0);
    assert_eq!(versions(&project), ["2"]);
}

#[test]
fn restart_rolls_all_instances_or_one_and_leaves_the_spec_alone() {
    let project = Project::applied(&format!("{SHOP}instances = 3"));
    let (first, record, load) = (project.pids(), project.record("web"), Load::on(ports(&project)));
    project.run("restart web").exits(0);
    let second = project.pids();
    assert!(second.len() == 3 && second.iter().all(|pid| !first.contains(pid)));
    project.run("restart web[1]").exits(0);
    let same: Vec<_> = project.pids().iter().zip(&second).map(|(new, old)| new == old).collect();
    assert_eq!(same, [true, false, true]);
    load.assert_none_failed();

    let third = project.pids();
    assert_eq!(project.record("web")["hash"], record["hash"]);
    project.run("plan --check").exits(0);
    project.edit_manifest("instances = 3", "instances = 3\nannotation = \"x\"");
    project.run("apply --yes").exits(0);
    project.run("history web").exits(0).says("restarted");
    project.run(&format!("restart web --if-revision {}", record["revision"])).exits(3);
    for wrong in ["web[3]", "web[x]", "shop", "wbe"] {
        project.run(&format!("restart {wrong}")).exits(2);
    }
    assert_eq!(project.pids(), third);
    project.run("stop web").exits(0);
    project.run("restart web").exits(2).says("trueup start");
}

#[test]
fn a_restart_whose_new_instance_crashes_early_keeps_the_old_instances() {
    let project = Project::applied(
        "[service.web]\ncommand = \"test -e broken && sleep 0.1 && exit 4; exec sleep 3600\"\ninstances = 2",
    );
    let before = project.pids();
    project.run("set web rollout.min_healthy=1h").exits(0);
    project.write("broken", "");
    project.run("restart web").exits(1).says("exited with status 4");
    assert_eq!(project.pids(), before);
    project.remove("broken");
    project.run("set web rollout.min_healthy=0s").exits(0);
    assert_eq!(project.pids(), before, "the restart that failed is not left waiting");
    project.run("restart web").exits(0);
    assert!(project.pids().iter().all(|pid| !before.contains(pid)));
}

#[test]
fn a_changed_env_file_rolls_on_apply_and_its_values_are_not_stored() {
    let project =
        Project::new(&format!("{SLEEPERS}env_file = \"web.env\"\nenv = {{ W = \"own\" }}"));
    project.run("apply --yes").exits(2).says("cannot read web.env");
    project.write("web.env", "V=first-value\nW=file");
    project.run("apply --yes").exits(0);
    assert_eq!(processes::variable(project.pids()[0], "W").unwrap(), "own");
    project.write("web.env", "# a note\nV=first-value\nW=file");
    project.run("plan --check").exits(0);
    project.write("web.env", "V=second-value");
    project.run("scale web 1").exits(0);
    assert_eq!(versions(&project), ["first-value"]);
    project.run("apply --yes").exits(0);
    assert_eq!(versions(&project), ["second-value"]);
    assert!(
        project
            .files_under(".trueup")
            .values()
            .all(|it| !String::from_utf8_lossy(it).contains("-value"))
    );
}

#[test]
fn apply_rolls_for_a_watched_file_that_was_changed_outside_trueup() {
    let project = Project::new(&format!(
        "{SLEEPERS}restart_on = [\"file.c\"]\n[file.c]\npath = \"c\"\nexternal = true"
    ));
    project.write("c", "1");
    project.run("apply --yes").exits(0);
    let before = project.pids();
    project.run("apply").exits(0);
    project.write("c", "2");
    project.run("plan --check").exits(4).says("service.web");
    assert_eq!(project.pids(), before);
    project.run("apply --yes").exits(0);
    assert_ne!(project.pids(), before);
    project.run("plan --check").exits(0);
}

#[test]
fn stop_first_never_overlaps_instances_and_falls_back_to_the_last_good_env_file() {
    let project = Project::new(
        "[service.web]\ncommand = 'test $V = 1 && exec flock -Fn lock sleep 3600'\nenv_file = \"web.env\"\n\
         rollout = { stop_first = true }",
    );
    project.write("web.env", "V=1");
    project.run("apply --yes").exits(0);
    project.run("restart web").exits(0);
    project.write("web.env", "V=2");
    project.run("set web rollout.min_healthy=1h").exits(0);
    project.run("apply --yes").exits(1).says("rollout failed");
    assert_eq!(versions(&project), ["1"]);
}

#[test]
fn a_superseded_change_reports_that_it_was_superseded() {
    let project = Project::applied(&format!("{SLEEPERS}{VERSIONED_CHECK}"));
    let set = project.start("set web env.V=2 rollout.timeout=1h");
    wait_until("it is on trial", || project.pids().len() == 2);
    project.run("rollback web").exits(0);
    set.finish().exits(0).says("was changed again during this operation");
}
