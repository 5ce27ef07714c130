//! Balancers of `kind = "file"`, with shell commands standing in for a server.

use nix::{sys::ptrace, unistd::Pid};

use crate::harness::{Project, processes, wait_until};

const SHOP: &str = r#"
[balancer.edge]
kind = "file"
path = "{pool}.conf"
line = "to {address}:{port}"
check = "touch checking; while test -e hang; do sleep 0.05; done; ! test -e bad || { echo no good >&2; exit 3; }"
reload = "! test -e down && cp shop.conf loaded"
drain_wait = "0s"

[route.shop]
service = "web"
balancers = ["edge"]
drain_timeout = "1h"

[service.web]
command = ["./trueup", "sample", "web"]
port = "auto"
"#;

fn loaded(project: &Project) -> usize {
    project.read("loaded").unwrap().lines().filter(|line| line.starts_with("to ")).count()
}

#[test]
fn a_failed_check_restores_the_old_file_and_heals_later() {
    let project = Project::new(SHOP);
    project.write("shop.conf", "by hand\nto 127.0.0.9:80\n");
    project.run("apply --yes").exits(0);
    let good = project.read("shop.conf").unwrap();
    assert_eq!(
        good,
        format!("by hand\nto 127.0.0.9:80\nto 127.0.0.1:{}\n", project.instances("port")[0])
    );
    project.write("bad", "");
    project
        .run("scale web 2")
        .exits(1)
        .says("kept the old file because the check exited with status 3: no good");
    project.run("status --check").exits(4).says("no good");
    wait_until("the old file is there between tries", || {
        project.read("shop.conf").unwrap() == good
    });
    assert_eq!(project.read("loaded").unwrap(), good);
    project.remove("bad");
    wait_until("it has healed", || loaded(&project) == 3);
    project.run("destroy --yes").exits(0);
    assert_eq!(project.read("loaded").unwrap(), "by hand\nto 127.0.0.9:80\n");
}

#[test]
fn a_reload_that_failed_is_tried_again_although_the_file_is_right() {
    let project = Project::applied(SHOP);
    project.write("down", "");
    project.run("scale web 2").exits(1).says("the reload exited with status 1");
    assert_eq!((project.read("shop.conf").unwrap().lines().count(), loaded(&project)), (2, 1));
    project.remove("down");
    project.run("reconcile").exits(0);
    assert_eq!(loaded(&project), 2);
}

#[test]
fn a_file_left_unchecked_by_a_killed_agent_is_reverted() {
    let project = Project::applied(SHOP);
    let good = project.read("shop.conf");
    project.remove("checking");
    project.write("hang", "");
    let scale = project.start("scale web 2");
    wait_until("the check runs", || project.read("checking").is_some());
    project.write("bad", "");
    processes::kill(project.agent().unwrap());
    project.remove("hang");
    scale.finish().exits(1).says("no good");
    wait_until("the old file is back", || project.read("shop.conf") == good);
}

#[test]
fn drain_wait_continues_across_an_agent_restart() {
    let project = Project::applied(&format!("{SHOP}instances = 2").replace("\"0s\"", "\"1h\""));
    let scale = project.start("scale web 1");
    wait_until("it is out of the file", || loaded(&project) == 1);
    wait_until("it says so", || scale.printed().contains("for edge to drain it"));
    processes::kill(project.agent().unwrap());
    project.run("reconcile shop").exits(0);
    assert_eq!(project.instances("state"), ["healthy", "draining"]);
    project.run("set shop drain_timeout=0s").exits(0);
    scale.finish().exits(0);
}

#[test]
fn a_balancer_changes_kind_and_back() {
    let project = Project::applied(SHOP);
    let (fields, builtin) = (
        &SHOP[SHOP.find("kind").unwrap()..SHOP.find("[route").unwrap()],
        "kind = \"builtin\"\nlisten = \"127.0.0.1:0\"\n",
    );
    project.edit_manifest(fields, builtin);
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("loaded").unwrap(), "to 127.0.0.1:1\n");
    assert_eq!(crate::balancer::instances_reached(project.balancers()[0].1), 1);
    project.edit_manifest(builtin, fields);
    project.run("apply --yes").exits(0);
    assert!(project.running("trueup proxy").is_empty());
    assert!(project.read("loaded").unwrap().contains(&project.instances("port")[0].to_string()));
    project.run("state verify").exits(0);
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn fields_are_validated_by_kind_and_paths_conflict_only_on_a_built_in_balancer() {
    let project =
        Project::new(&format!("{SHOP}[route.other]\nservice = \"web\"\nbalancers = [\"edge\"]"));
    project.run("plan").exits(0);
    project.write(
        "trueup.toml",
        "[balancer.a]\nkind = \"haproxy\"\nlisten = \"127.0.0.1:1\"\n\
         [balancer.b]\nkind = \"haproxy\"\nsocket = \"s\"\noptions = \"check; del server a/b\"\n\
         [balancer.c]\nkind = \"file\"\npath = \"p\"\nline = \"server;\"\n",
    );
    let plan = project.run("plan").exits(2);
    for mistake in [
        "a.socket: is required",
        "a.listen: is not valid for",
        "b.options: must be plain",
        "c.line: must contain",
    ] {
        plan.says(mistake);
    }
}

#[test]
#[ignore = "needs root"]
fn as_root_a_check_that_cannot_be_reaped_stalls_nothing_else() {
    let worker = "[service.worker]\ncommand = 'exec sleep 3600'";
    let project = Project::applied(&format!("{SHOP}{worker}"));
    project.run("set edge timeout=5s").exits(0);
    project.write("hang", "");
    let scale = project.start("scale web 2");
    let check = crate::harness::wait_for("the check runs", || {
        project.running("/bin/sh -c touch checking").pop_first()
    });
    // A parent cannot reap a traced process before its tracer has, which simulates a process stuck
    // on a hung disk.
    ptrace::seize(Pid::from_raw(check), ptrace::Options::empty()).unwrap();
    scale.finish().exits(1);
    let crashed = project.running("sleep 3600");
    processes::kill(*crashed.first().unwrap());
    wait_until("the crash is mended", || !project.running("sleep 3600").is_subset(&crashed));
    project.run("scale worker 2").exits(0);
}
