//! `rollback --operation`.

use crate::{
    harness::{Project, processes, wait_until},
    tasks::MIGRATE,
    variables::{FILES, run_as},
};

/// Runs a command and returns its operation id.
fn done(project: &Project, line: &str) -> String {
    project.run(&format!("{line} --json")).exits(0).json()["id"].as_str().unwrap().to_owned()
}

fn contents(project: &Project) -> [String; 3] {
    ["a", "b", "c"].map(|name| project.read(name).unwrap_or_default())
}

#[test]
fn edits_creates_and_deletes_roll_back_together_and_can_be_applied_again() {
    let project = Project::applied(FILES);
    project.edit_manifest(
        "[file.b]\npath = \"b\"\ncontent = \"b",
        "[file.c]\npath = \"c\"\ncontent = \"c",
    );
    project.edit_manifest("\"a $", "\"A $");
    project.edit_manifest("v1", "v2");
    let deploy = done(&project, "apply --yes --prune");
    project.run("set a mode=0600").exits(0);

    let back = format!("rollback --operation {}", &deploy[..8]);
    project.run(&back).exits(2).says("Delete file.c?");
    let rollback = done(&project, &format!("{back} --yes"));
    assert_eq!(contents(&project), ["a v1", "b v1", ""]);
    assert_eq!(project.record("a")["spec"]["mode"], "0600");
    assert_eq!(project.status()["overrides"].as_array().unwrap().len(), 1);
    let history = project.run("history --json").exits(0).json();
    let own = history.as_array().unwrap().iter().filter(|it| it["operation"] == rollback);
    let revisions: Vec<_> = own.map(|it| &it["revision"]).collect();
    assert_eq!(revisions, [revisions[0]; 4], "it is one commit");

    project.run("plan --check").exits(4).says("Rolled back since by");
    project.run("apply --yes --prune").exits(0);
    assert_eq!(contents(&project), ["A v2", "", "c v2"]);
}

#[test]
fn a_later_change_of_the_same_field_is_a_conflict() {
    let project = Project::new(FILES);
    let first = done(&project, "apply --yes");
    project.run("rollback --operation last --yes").exits(2).says("trueup destroy");
    let second = done(&project, "apply --yes --var release=v2");
    run_as(&project, "ben", "apply --yes --var release=v3").exits(0);
    let before = project.export();
    project.run(&format!("rollback --operation {second}")).exits(3).says("since, by ben@");
    project.run(&format!("rollback --operation {first} --yes")).exits(3);
    project.run("rollback --operation 00000000").exits(2).says("there is no operation");
    project.run("rollback --operation web").exits(2).says("is not an operation id");
    project.run("rollback a --operation last").exits(2);
    assert_eq!(project.export(), before);

    project.run("rollback --operation last").exits(0);
    let rollback = done(&project, &format!("rollback --operation {second}"));
    assert_eq!(contents(&project), ["a v1", "b v1", ""]);
    project.run(&format!("rollback --operation {rollback}")).exits(0);
    assert_eq!(contents(&project), ["a v2", "b v2", ""]);
}

#[test]
fn a_rollback_is_refused_once_part_of_the_operation_has_left_the_history() {
    let project = Project::applied(FILES);
    let deploy = done(&project, "apply --yes --var release=v2");
    for round in 0..50 {
        project.run(&format!("set a annotation={round}")).exits(0);
    }
    project.run(&format!("rollback --operation {deploy}")).exits(2).says("no longer has all");
    assert_eq!(contents(&project), ["a v2", "b v2", ""]);
}

#[test]
fn a_deleted_task_is_restored_without_running() {
    let project = Project::applied(MIGRATE);
    project.write("trueup.toml", "[file.other]\npath = \"other\"\ncontent = \"\"\n");
    project.run("apply --yes --prune").exits(0);
    project.run("rollback --operation last --yes").exits(0);
    project.run("status --check").exits(0);
    assert_eq!([project.read("ran").unwrap(), project.read("after").unwrap()], ["1\n", "1"]);
}

#[test]
fn a_deploy_killed_during_its_task_is_rolled_back_after_manual_resolution() {
    let project = Project::applied(MIGRATE);
    project.write("hold", "");
    let apply = project.start("apply --yes --var release=2");
    wait_until("it runs", || project.read("ran").unwrap() == "1\n2\n");
    processes::kill(apply.pid());
    apply.finish();
    project.run("rollback --operation last").exits(5);
    project.remove("hold");
    project.wait_until_nothing_runs();
    project.run("state resolve migrate --exists").exits(0);
    project.run("reconcile").exits(0);
    project.run("status --check").exits(0);
    assert_eq!([project.read("ran").unwrap(), project.read("after").unwrap()], ["1\n2\n", "1"]);
}

#[test]
fn no_rollback_counts_a_task_as_done_that_has_never_succeeded() {
    let project = Project::applied(MIGRATE);
    project.write("fail", "");
    for release in [2, 3] {
        project.run(&format!("apply --yes --var release={release}")).exits(1);
    }
    project.run("rollback release").exits(1).says("not run with these inputs");
    assert_eq!(project.read("after").unwrap(), "1");

    project.write("trueup.toml", "[file.other]\npath = \"other\"\ncontent = \"\"\n");
    project.run("apply --yes --prune").exits(0);
    project.run("rollback --operation last --yes").exits(1);
    assert_eq!((project.read("after"), project.read("ran").unwrap()), (None, "1\n2\n3\n".into()));
}

#[test]
fn the_last_deploy_may_be_one_that_has_only_rotated_a_secret() {
    let project = Project::new(&FILES.replace("\"b ", "\"${{ secret.KEY }} "));
    project.write(".env", "KEY=one\n");
    project.run("apply --yes").exits(0);
    project.run("apply --yes --var release=v2").exits(0);
    project.write(".env", "KEY=two\n");
    project.run("apply --yes").exits(0);
    project.run("rollback --operation last").exits(0).says("KEY keeps its new value");
    assert_eq!(contents(&project), ["a v2", "two v2", ""]);
}
