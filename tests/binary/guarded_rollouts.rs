//! Rollouts that are judged by their traffic, and `rollout.revert`.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{
    harness::{Project, load::Load, servers::Server, site::Site},
    traffic::{EDGE, visit},
};

/// Returns a manifest with four instances and these extra fields behind a balancer named `edge`.
/// Release 3 fails 60% of the requests and passes its health check.
pub fn shop(balancer: &str, fields: &str) -> String {
    format!(
        "[vars]\nrelease = '2'\n{balancer}\n[route.shop]\nservice = 'web'\nbalancers = ['edge']\n\
         [service.web]\ncommand = ['./trueup', 'sample', 'web', '--release', '${{{{ var.release }}}}']\n\
         port = 'auto'\ninstances = 4\nhealth = {{ http = '/health' }}\n{fields}\n"
    )
}

/// Like [`shop`], with the instances on hosts a and b, and the balancer on host c.
pub fn shop_on_hosts(fields: &str) -> (Site, u16) {
    let fields = format!("on = ['host.a', 'host.b']\n{fields}");
    let site = Site::applied(&shop(&format!("{EDGE}on = 'host.c'"), &fields));
    let port = site.operator.balancers()[0].1;
    (site, port)
}

pub fn behind_haproxy(fields: &str) -> (Project, Server) {
    let project = Project::empty();
    let server = Server::haproxy(&project, "edge");
    project.write("trueup.toml", &shop(&server.record, fields));
    project.run("apply --yes").exits(0);
    (project, server)
}

pub fn rollout(project: &Project) -> Value {
    project.status()["services"][0]["rollout"].take()
}

fn a_bad_release_is_stopped_and_a_good_one_is_not(project: &Project, port: u16) {
    let (pids, _users) = (project.pids(), Load::of_users(port));
    let failed = project.run("apply --yes --var release=3").exits(1);
    let Value::Object(found) = rollout(project) else { panic!("the evidence is gone") };
    let [new, old] = ["new", "old"].map(|side| (&found[side]["errors"], &found[side]["requests"]));
    assert!(new.0.as_u64() >= Some(10) && old.0 == 0, "{found:?}");
    failed.says(found["message"].as_str().unwrap());
    failed.says("requests failed; release 2: 0 of ");
    assert_eq!(project.pids(), pids, "no old instance was touched");
    assert_eq!(visit(port, 40), 0);

    project.run("apply --yes --var release=4").exits(0);
    assert_eq!(project.instances("version"), ["release 4"; 4]);
}

#[test]
fn the_guard_works_on_the_built_in_balancer() {
    let project = Project::applied(&shop(EDGE, ""));
    a_bad_release_is_stopped_and_a_good_one_is_not(&project, project.balancers()[0].1);
    assert_eq!(rollout(&project), Value::Null);
}

#[test]
#[ignore = "needs haproxy"]
fn the_guard_works_on_haproxy() {
    let (project, server) = behind_haproxy("");
    a_bad_release_is_stopped_and_a_good_one_is_not(&project, server.port);
}

#[test]
#[ignore = "needs etcd"]
fn the_guard_works_with_the_balancer_on_another_host() {
    let (site, port) = shop_on_hosts("");
    a_bad_release_is_stopped_and_a_good_one_is_not(&site.operator, port);
}

#[test]
fn a_service_that_already_fails_can_be_rolled_out_and_fixed() {
    let project = Project::applied(&shop(EDGE, "").replace("release = '2'", "release = '3'"));
    let _users = Load::of_users(project.balancers()[0].1);
    project.run("set web env.UNRELATED=1").exits(0);
    project.run("apply --yes --var release=4").exits(0);
}

#[test]
fn a_restart_retries_a_stopped_release_once() {
    let project = Project::applied(&shop(EDGE, ""));
    let (pids, _users) = (project.pids(), Load::of_users(project.balancers()[0].1));
    project.run("apply --yes --var release=3").exits(1);
    for restart in ["restart web[1]", "restart web"] {
        let retried = project.run(restart).exits(1);
        retried.says("created");
        retried.says("is withdrawn");
        project.run("scale web 4").exits(0).says("requests failed");
        assert_eq!((project.pids(), &rollout(&project)["stage"]), (pids.clone(), &"failed".into()));
    }
}

#[test]
fn a_bad_instance_that_has_replaced_an_old_one_is_replaced_in_turn() {
    let project = Project::applied(&shop(EDGE, "rollout = { stop_first = true }"));
    let port = project.balancers()[0].1;
    let (pids, _users) = (project.pids(), Load::of_users(port));
    project.run("apply --yes --var release=3").exits(1).says("requests failed");
    assert_eq!(project.instances("version"), ["release 2"; 4]);
    assert_eq!(project.pids()[1..], pids[1..]);
    assert_eq!(visit(port, 40), 0);
}

/// Only instance 3 of release `bad` fails, so the rollout halts at its last instance.
const FAILS_LAST: &str = "[vars]\nrelease = 'good'\n[service.web]\ninstances = 4\n\
    command = 'test ${{ var.release }}$INSTANCE != bad3 && exec sleep 1000'\n\
    rollout = { min_healthy = '300ms', revert = true }\n";

#[test]
fn revert_returns_every_instance_to_the_last_good_version() {
    let project = Project::applied(FAILS_LAST);
    let pids = BTreeSet::from_iter(project.pids());
    project.run("apply --yes --var release=bad").exits(1).says("service.web[3]");
    assert_eq!(project.instances("version"), ["release good"; 4]);
    assert_eq!(pids.intersection(&project.pids().into_iter().collect()).count(), 1);
}

#[test]
#[ignore = "needs etcd"]
fn revert_reaches_a_host_that_has_finished_its_part() {
    let site = Site::applied(&format!("{FAILS_LAST}on = ['host.a', 'host.b']"));
    site.operator.run("apply --yes --var release=bad").exits(1).says("service.web[3]");
    assert_eq!(site.operator.instances("version"), ["release good"; 4]);
    site.operator.run("apply --yes --var release=fixed").exits(0);
    assert_eq!(site.operator.instances("version"), ["release fixed"; 4]);
}
