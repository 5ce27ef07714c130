//! `pre_start`, reloads, and a file's `check` and `owner`.

use std::{fs, os::unix::fs::MetadataExt};

use crate::harness::{Project, processes, wait_until};

/// Each instance appends its configuration to a file when it starts and on SIGHUP, and exits if it
/// is `fatal`.
const DATABASE: &str = r#"
[vars]
setting = "one"
[file.config]
path = "db.conf"
content = "${{ var.setting }}\n"
check = "! grep typo {path}"
[service.db]
command = '''load() { cat db.conf >> loaded$INSTANCE; grep -q fatal db.conf && exit 9; }
trap load HUP; load; while :; do sleep 0.02; done'''
instances = 2
reload_on = ["file.config"]
rollout = { min_healthy = "0s" }
"#;

fn database() -> Project {
    let project = Project::applied(DATABASE);
    wait_until("both have started", || loaded(&project) == ["one", "one"]);
    project
}

fn loaded(project: &Project) -> [String; 2] {
    let read = |name| project.read(name).unwrap_or_default();
    ["loaded0", "loaded1"].map(|name| read(name).trim().replace('\n', " "))
}

#[test]
fn a_changed_file_and_reload_send_the_signal_once_and_restart_nothing() {
    let project = database();
    let pids = project.pids();
    project.run("plan --var setting=two").exits(0).says("Reloads:");
    project.run("apply --yes --var setting=two").exits(0);
    assert_eq!(loaded(&project), ["one two"; 2]);
    project.run("reload db").exits(0);
    assert_eq!(loaded(&project), ["one two two"; 2]);
    project.wait_for_event("reload", "service.db[1]");

    processes::kill(project.agent().unwrap());
    project.run("reconcile").exits(0);
    project.run("apply --yes").exits(0);
    assert_eq!((loaded(&project), project.pids()), (["one two two"; 2].map(String::from), pids));
}

#[test]
fn a_reload_that_kills_an_instance_fails_and_spares_the_others() {
    let project = database();
    let spared = project.pids()[1];
    project.run("apply --yes --var setting=fatal").exits(1).says("did not survive HUP");
    wait_until("it keeps crashing", || project.instances("restarts")[0].as_u64() > Some(2));
    project.run("apply --yes").exits(1);
    assert!(processes::is_alive(spared));
    assert_eq!(loaded(&project)[1], "one");
    project.run("apply --yes --var setting=three").exits(0);
    assert_eq!(loaded(&project)[1], "one three");
    assert!(processes::is_alive(spared));
}

#[test]
fn a_reload_of_a_program_that_cannot_reload_is_no_success() {
    let project = Project::applied("[service.a]\ncommand = 'exec sleep 3600'");
    project.run("reload a").exits(1).says("did not survive HUP");
    wait_until("it is back", || project.instances("state") == ["healthy"]);
    project.run("scale a 2").exits(0);
    project.run("apply --yes").exits(0);
}

#[test]
fn content_that_fails_its_check_replaces_nothing() {
    let project = database();
    let failed = project.run("apply --yes --var setting=a~typo").exits(1);
    failed.says("db.conf is unchanged, because its check exited with status 1: a typo");
    assert_eq!(project.read("db.conf").unwrap(), "one\n");
    assert_eq!(loaded(&project), ["one"; 2]);
    let names = fs::read_dir(&project.root).unwrap().map(|it| it.unwrap().file_name());
    assert_eq!(names.filter(|it| it.to_string_lossy().contains("db.conf")).count(), 1);
    project.run("apply --yes --var setting=two").exits(0);
    assert_eq!(loaded(&project), ["one two"; 2]);

    project.edit_manifest("{path}", "db.conf");
    project.run("validate").exits(2).says("must contain {path}");
}

#[test]
fn pre_start_runs_before_every_start_and_its_failure_keeps_the_old_version() {
    let project = Project::applied(
        "[service.app]\npre_start = 'echo pre $INSTANCE $V >> order; echo checking $V; test $V != bad'\n\
         command = 'echo run $V >> order; exec sleep 3600'\nenv = { V = '1' }",
    );
    let order = || project.read("order").unwrap();
    processes::kill(project.pids()[0]);
    wait_until("it is back", || order() == "pre 0 1\nrun 1\n".repeat(2));
    project.run("logs app").exits(0).says("checking 1");
    wait_until("it is healthy", || project.instances("state") == ["healthy"]);

    let pids = project.running("sleep");
    project.run("set app env.V=bad").exits(1).says("pre_start exited with status 1: checking bad");
    assert!(!order().contains("run bad"));
    assert_eq!(project.running("sleep"), pids);
}

#[test]
fn a_stop_ends_a_pre_start_that_hangs() {
    let project = Project::new("[service.app]\npre_start = 'sleep 3601'\ncommand = 'touch ran'");
    let apply = project.start("apply --yes");
    wait_until("it runs", || !project.running("sleep 3601").is_empty());
    project.run("stop app").exits(0);
    apply.finish();
    project.wait_until_nothing_runs();
    assert_eq!(project.read("ran"), None);
}

#[test]
fn a_service_restarts_on_its_good_version_while_a_failed_migration_holds_up_the_next() {
    let project = Project::applied(
        "[vars]\nv = '1'\n[task.migrate]\ncommand = 'echo >> ran; test ${{ var.v }} != 2 || test -e fixed'\n\
         [service.web]\ncommand = 'exec sleep 3600'\nenv = { V = '${{ var.v }}' }\ninstances = 2\n\
         depends_on = ['task.migrate']\nrollout = { min_healthy = '0s' }",
    );
    let versions = || -> Vec<_> {
        project.pids().into_iter().map(|pid| processes::variable(pid, "V").unwrap()).collect()
    };
    project.run("apply --yes --var v=2").exits(1);
    let before = project.pids();
    project.run("restart web").exits(0).says("still on its last good version");
    assert!(project.pids().iter().all(|pid| !before.contains(pid)));
    assert_eq!((versions(), project.read("ran").unwrap().len()), (vec!["1".to_owned(); 2], 2));

    project.write("fixed", "");
    project.run("apply --yes").exits(0);
    assert_eq!(versions(), ["2", "2"]);
}

#[test]
fn an_unknown_owner_writes_nothing() {
    let project = Project::new("[file.a]\npath = 'a'\ncontent = ''\nowner = 'no-such-user'");
    project.run("apply --yes").exits(1).says("no-such-user");
    assert_eq!(project.read("a"), None);
}

#[test]
#[ignore = "needs root to give a file away"]
fn as_root_a_file_gets_its_owner_and_a_changed_owner_is_drift() {
    let project = Project::applied("[file.a]\npath = 'a'\ncontent = ''\nowner = '4321:4322'");
    let path = project.root.join("a");
    let owner = || path.metadata().map(|it| (it.uid(), it.gid())).unwrap();
    assert_eq!(owner(), (4321, 4322));
    std::os::unix::fs::chown(&path, Some(0), None).unwrap();
    project.run("refresh --check").exits(4).says("owner");
    project.run("reconcile --yes").exits(0);
    assert_eq!(owner(), (4321, 4322));
}
