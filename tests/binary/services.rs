//! An instance's environment, and how it is replaced and stopped.

use std::{fs, net::TcpListener};

use crate::{
    harness::{Project, http, processes, wait_for, wait_until},
    scaling::SLEEPERS,
};

#[test]
fn an_instance_gets_its_own_variables_and_none_from_the_operators_shell() {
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

/// A service that starts a child, a daemon that has dropped its session, parent and environment,
/// and a daemon that has also lost the marker that trueup tracks it by.
const PROCESS_TREE: &str = r#"[service.web]
command = '''trap "" TERM; sleep 3600 & (setsid env -i sleep 3601 &)
setsid bash -c "ulimit -S -x unlimited; exec sleep 3602" & wait'''
stop_timeout = "100ms"
rollout = { min_healthy = "0s" }"#;

#[test]
fn stopping_kills_the_whole_tree_even_if_it_ignores_the_signal() {
    let project = Project::applied(PROCESS_TREE);
    wait_until("all of it runs", || project.running("sleep").len() == 3);
    project.run("stop web").exits(0);
    assert!(project.running("sleep").is_empty() && project.running("/bin/sh").is_empty());
}

#[test]
fn a_daemon_gets_the_stop_signal_and_time_to_exit() {
    let project = Project::applied(
        r#"[service.web]
command = '''(setsid sh -c 'trap "sleep 0.2; touch ended; exit" USR1; touch up; while :; do sleep 0.02; done' &)
exec sleep 3600'''
stop_signal = "USR1"
stop_timeout = "1h"
rollout = { min_healthy = "0s" }"#,
    );
    wait_until("it runs", || project.read("up").is_some());
    project.run("stop web").exits(0);
    assert!(project.read("ended").is_some());
}

#[test]
fn a_crashed_instances_leftover_processes_are_killed_even_by_a_new_agent() {
    let project = Project::applied(&PROCESS_TREE.replace("ulimit -S -x unlimited; ", ""));
    for without_agent in [false, true] {
        wait_until("all of it runs", || project.running("sleep").len() == 3);
        let (old, leader) = (project.running("sleep"), project.pids()[0]);
        project.agent().into_iter().filter(|_| without_agent).for_each(processes::kill);
        processes::kill(leader);
        project.run("reconcile").exits(0);
        wait_until("it is back", || project.pids().first().is_some_and(|&new| new != leader));
        assert!(project.running("sleep").is_disjoint(&old));
    }
}

#[test]
fn instances_inherit_no_ignored_signals_or_open_files_from_the_operator() {
    let project = Project::new(SLEEPERS);
    project.run_after("trap '' QUIT USR1; exec 7< trueup.toml", "apply --yes").exits(0);
    let pid = project.pids()[0];
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
    // The C library reserves some higher-numbered signals.
    assert_eq!(u64::from_str_radix(ignored, 16).unwrap() % (1 << 31), 0);
    assert!(!fs::exists(format!("/proc/{pid}/fd/7")).unwrap());
}

#[test]
fn status_has_the_cpu_and_memory_of_each_instances_whole_tree() {
    let project = Project::applied(
        "[service.web]\ncommand = 'if test $INSTANCE = 1; then nice yes > /dev/null & fi; sleep 3600'\ninstances = 2",
    );
    wait_until("only the second is busy", || {
        let cpu: Vec<_> =
            project.instances("cpu_percent").iter().map(|it| it.as_f64().unwrap()).collect();
        cpu[0] == 0.0 && cpu[1] > 0.0
    });
    let memory: Vec<_> =
        project.instances("memory_bytes").iter().map(|it| it.as_u64().unwrap()).collect();
    assert!(memory.iter().all(|bytes| (100 << 10..100 << 20).contains(bytes)), "{memory:?}");
}

#[test]
fn an_unknown_user_stops_nothing() {
    let project = Project::applied(SLEEPERS);
    let before = project.pids();
    project.run("set web user=no-such-user").exits(1).says("there is no user `no-such-user`");
    assert_eq!(project.pids(), before);
}

#[test]
#[ignore = "needs root"]
fn as_root_a_service_and_its_check_run_as_another_user() {
    let project = Project::applied(
        r#"[service.web]
command = 'echo "$(id -un) $(id -G) $USER $HOME" >> /dev/stdout; exec sleep 3600'
user = "nobody"
health = { command = 'test "$(id -un)" = nobody' }"#,
    );
    let entry = fs::read_to_string("/etc/passwd").unwrap();
    let entry: Vec<_> =
        entry.lines().find(|line| line.starts_with("nobody:")).unwrap().split(':').collect();
    let expected = format!("web[0] | nobody {} nobody {}\n", entry[3], entry[5]);
    wait_until("it has said who it is", || project.run("logs web").out == expected);
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn only_changes_that_affect_the_process_roll_the_instances() {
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
    project.run("status --check").exits(4).says("rollout failed");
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
    // The agent keeps retrying.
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
    // Each command sees the others working, and none may wait forever for another.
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
fn a_dependency_reversed_in_a_failed_rollout_can_still_be_destroyed() {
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
