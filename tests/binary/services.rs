//! What an instance is given, how it is replaced, and how it ends.

use std::{fs, net::TcpListener};

use crate::{
    harness::{Project, http, wait_for, wait_until},
    scaling::SLEEPERS,
};

#[test]
fn an_instance_gets_its_own_variables_and_nothing_stray() {
    let project = Project::applied(
        r#"[service.web]
command = 'echo "$INSTANCE $PORT $MODE ${STRAY-unset}"; exec sleep 3600'
instances = 2
port = "auto"
health = { command = "test -s .trueup/logs/service.web.$INSTANCE.log" }
env = { MODE = "a b; $(c)" }"#,
    );
    let port = &project.instances("port")[1];
    assert_eq!(
        project.read(".trueup/logs/service.web.1.log").unwrap(),
        format!("1 {port} a b; $(c) unset\n")
    );
    let pid = project.pids()[1];
    wait_until("only the standard streams are open", || {
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() == 3
    });
}

#[test]
fn stopping_ends_the_whole_group_even_if_it_ignores_the_signal() {
    let project = Project::applied(
        r#"[service.web]
command = 'trap "" TERM; sleep 3600 & sleep 3600 & wait'
stop_timeout = "100ms"
rollout = { min_healthy = "0s" }"#,
    );
    wait_until("both children run", || project.running("sleep").len() == 2);
    project.run("stop web").exits(0);
    assert!(project.running("sleep").is_empty() && project.running("/bin/sh").is_empty());
}

#[test]
fn a_change_rolls_the_instances_and_a_setting_does_not() {
    let project = Project::applied(&format!(
        "{SLEEPERS}instances = 2\nrestart_on = [\"file.c\"]\n[file.c]\npath = \"c\"\ncontent = \"1\""
    ));
    let mut pids = project.running("sleep");
    project.run("set web stop_timeout=3s annotation=hello").exits(0);
    assert_eq!(project.running("sleep"), pids);
    for change in ["set web env.MODE=prod", "set file.c content=2", "set web --unset env.MODE"] {
        project.run(change).exits(0);
        let rolled = project.running("sleep");
        assert!(rolled.len() == 2 && rolled.is_disjoint(&pids), "{change}");
        pids = rolled;
    }
}

#[test]
fn a_version_that_dies_leaves_the_last_good_one_running_and_scaling() {
    let project = Project::applied(&format!("{SLEEPERS}instances = 2"));
    let good = project.running("sleep");
    project
        .run("set web command=exit~7 rollout.min_healthy=1h")
        .exits(1)
        .says("exited with status 7");
    assert_eq!(project.running("sleep"), good);
    project.run("status --check").exits(4).says("the rollout stopped");
    project.run("scale web 3").exits(0).says("warning");
    assert!(project.running("sleep").len() == 3 && project.running("sleep").is_superset(&good));
    project.run(r#"set web command=["sleep","3600"]"#).exits(0);
    project.run("status --check").exits(0);
    assert!(project.running("sleep").is_superset(&good));
}

#[test]
fn a_command_that_cannot_run_is_named() {
    let project = Project::new("[service.web]\ncommand = [\"./missing\"]");
    project.run("apply --yes").exits(1).says("cannot run ./missing: No such file or directory");
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn fixed_ports_follow_the_index_and_one_that_is_taken_is_named() {
    let (first, _reserved) = http::fixed_ports();
    let project = Project::applied(&format!(
        "[service.web]\ncommand = \"exec ./trueup sample web\"\nport = {first}\ninstances = 2"
    ));
    project.run("set web env.V=2").exits(0);
    assert!(http::get(first + 1, "/").unwrap().body.contains("instance 1"));
    let stranger = TcpListener::bind(("127.0.0.1", first + 2)).unwrap();
    project
        .run("scale web 3")
        .exits(1)
        .says(&format!("127.0.0.1:{}: Address already in use", first + 2));
    drop(stranger);
    // The agent never gives up on it.
    let reply = wait_for("the third is up", || http::get(first + 2, "/").ok());
    assert!(reply.body.contains("instance 2"));
}

#[test]
fn a_service_waits_for_what_it_depends_on() {
    let project = Project::new(&format!(
        "{SLEEPERS}depends_on = [\"file.c\"]\n[file.c]\npath = \"c\"\ncontent = \"mine\""
    ));
    project.write("c", "in the way");
    project.run("apply --yes").exits(1).says("skipped");
    project.run("scale web 2").exits(1).says("waiting for file.c");
    // Each sees the others at work, and none may wait for another for ever.
    for racer in [(); 3].map(|()| project.start("reconcile")) {
        racer.finish().exits(1);
    }
    assert!(project.running("sleep").is_empty());
    project.remove("c");
    project.run("reconcile").exits(0);
    assert_eq!(project.running("sleep").len(), 2);
}

#[test]
fn a_refresh_of_an_external_file_restarts_nothing_until_a_reconcile() {
    let project = Project::new(&format!(
        "{SLEEPERS}restart_on = [\"file.c\"]\n[file.c]\npath = \"c\"\nexternal = true"
    ));
    project.write("c", "1");
    project.run("apply --yes").exits(0);
    let before = project.pids();
    project.write("c", "2");
    project.run("refresh").exits(0).says("1 drifted");
    project.run("scale web 1").exits(0);
    assert_eq!(project.pids(), before);
    project.run("reconcile").exits(0);
    assert_ne!(project.pids(), before);
}

#[test]
fn applying_a_broken_service_again_fails_again() {
    let project = Project::new(
        "[service.web]\ncommand = \"sleep 0.1; exit 1\"\nrollout = { min_healthy = \"1h\" }",
    );
    for _ in 0..2 {
        project.run("apply --yes").exits(1).says("exited with status 1");
    }
}

#[test]
fn a_dependency_that_was_turned_round_in_a_failed_rollout_can_still_be_destroyed() {
    let service = |name, rest| format!("[service.{name}]\n{rest}\n");
    let sleeps = "command = [\"sleep\", \"3600\"]\nrollout = { min_healthy = \"0s\" }";
    let project = Project::applied(
        &(service("a", format!("{sleeps}\ndepends_on = [\"service.b\"]"))
            + &service("b", sleeps.to_owned())),
    );
    let broken = service("a", "command = [\"./missing\"]".to_owned());
    project.write(
        "trueup.toml",
        &(broken + &service("b", format!("{sleeps}\ndepends_on = [\"service.a\"]"))),
    );
    project.run("apply --yes").exits(1);
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}
