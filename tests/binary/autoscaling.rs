//! The autoscaler, and how it gets along with operators.

use serde_json::Value;

use crate::{
    guarded_rollouts::{shop, shop_on_hosts},
    harness::{Project, Terminal, load::Load, wait_for, wait_until},
    traffic::EDGE,
};

const WORKERS: &str = "[service.web]\ncommand = 'exec sleep 1000'\nenv = { QUEUE = 'queue' }\n\
    min_instances = 2\nmax_instances = 6\nrollout = { min_healthy = '0s' }\n\
    autoscale = { command = 'cat $QUEUE', target = 100, down_after = '1s' }\n";
const BY_REQUESTS: &str = "max_instances = 6\nautoscale = { requests = 2, down_after = '1s' }";

fn workers(queue: &str) -> Project {
    let project = Project::new(WORKERS);
    project.write("queue", queue);
    project.run("apply --yes").exits(0);
    project
}

fn count(project: &Project) -> u64 {
    project.record("web")["spec"]["instances"].as_u64().unwrap()
}

fn wait_for_count(project: &Project, count: u64) {
    wait_until(&format!("there are {count} instances"), || {
        let service = project.status()["services"][0].take();
        service["desired"] == count && service["ready"] == count && service["state"] == "in sync"
    });
}

fn wait_for_message(project: &Project, text: &str) -> Value {
    wait_for(&format!("the autoscaler says {text:?}"), || {
        let found = project.status()["services"][0]["autoscale"].take();
        found["message"].as_str()?.contains(text).then_some(found)
    })
}

#[test]
fn the_count_follows_a_queue_with_each_reason_in_the_history() {
    let project = workers("450\n");
    wait_for_count(&project, 5);
    let history = project.run("history web").exits(0);
    history.says("autoscaler");
    history.says("instances: 2 → 5, 450 from its command; the target is 100 for each instance");

    project.write("queue", "many");
    assert_eq!(wait_for_message(&project, "printed `many`, not a number")["state"], "holding");
    project.remove("queue");
    wait_for_message(&project, "its command exited with status 1");
    assert_eq!(count(&project), 5);

    project.write("queue", "0");
    wait_for_count(&project, 2);
    project.run("events").exits(0).says("autoscale by autoscaler: instances 5 → 2");
}

#[test]
fn neither_an_apply_nor_a_rollback_nor_an_import_resets_the_count() {
    let project = workers("450");
    wait_for_count(&project, 5);
    project.run("plan --check").exits(0);
    project.edit_manifest("min_instances", "instances = 3\nstop_timeout = '3s'\nmin_instances");
    project.run("apply --yes --reset").exits(0).says("keeps its count of 5");
    project.run("rollback web --yes").exits(0).says("stop_timeout");
    assert_eq!(
        (count(&project), &project.status()["overrides"].as_array().unwrap().len()),
        (5, &1)
    );
    project.run("set web max_instances=4").exits(0);
    assert_eq!(count(&project), 4);

    let other = Project::new(WORKERS);
    other.write("queue", "450");
    other.write("state.json", &project.export().to_string());
    other.run("state import state.json --yes").exits(0);
    other.run("state verify").exits(0);
    other.run("history web").exits(0).says("450 from its command");
    assert_eq!(count(&other), 4);
}

#[test]
fn an_operator_wins_until_the_count_is_handed_back() {
    let project = workers("200");
    project.run("scale web 2").exits(0).says("paused until `trueup scale web auto`");
    project.write("queue", "600");
    project.edit_manifest("target = 100", "target = 101");
    project.run("apply --yes").exits(0);
    assert_eq!(wait_for_message(&project, "paused by")["state"], "paused");

    let mut console = Terminal::open(&project, &[], &[]);
    console.shows(&["service.web", "2/2", "paused"]);
    console.press("A");
    console.shows(&["service.web", "6/6", "auto"]);
    console.press("-\r");
    console.shows(&["service.web", "5/5", "paused"]);
    project.run("rollback web --yes").exits(2).says("`trueup scale web auto` undoes that");
    project.run("scale web auto").exits(0);
    wait_for_count(&project, 6);
    project.run("history web").exits(0).says("autoscaler resumed");

    project.run("set web --unset autoscale").exits(0);
    project.run("scale web auto").exits(2).says("has no `autoscale`");
}

fn a_load_step_scales_up_and_down_with_no_failed_request(project: &Project, port: u16) {
    let load = Load::on([port]);
    wait_for_count(project, 6);
    project.run("set web autoscale.requests=1000000").exits(0);
    wait_for_count(project, 1);
    load.assert_none_failed();
}

#[test]
fn the_count_follows_the_requests() {
    let project = Project::applied(&shop(EDGE, &BY_REQUESTS.replace("1s", "3s")));
    a_load_step_scales_up_and_down_with_no_failed_request(&project, project.balancers()[0].1);
}

#[test]
#[ignore = "needs etcd"]
fn one_host_decides_from_the_requests_on_another() {
    let (site, port) = shop_on_hosts(BY_REQUESTS);
    a_load_step_scales_up_and_down_with_no_failed_request(&site.operator, port);

    site.kill_agent(0);
    let _load = Load::on([port]);
    site.operator.run("set web autoscale.requests=2").exits(1).says("host.a is unreachable");
    wait_until("the next host decides", || count(&site.operator) == 6);
}

#[test]
fn the_count_follows_cpu_use() {
    let busy = "[service.web]\ncommand = 'while test -e busy; do :; done; exec sleep 1000'\n\
        max_instances = 2\nautoscale = { cpu = 2, down_after = '1s' }";
    let project = Project::new(busy);
    project.write("busy", "");
    project.run("apply --yes").exits(0);
    wait_for_count(&project, 2);
    project.remove("busy");
    wait_for_count(&project, 1);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let project = Project::empty();
    for (from, to, error) in [
        ("max_instances = 6", "", "requires `max_instances`"),
        ("target = 100,", "", "requires a `target`"),
        ("target = 100,", "target = 100, cpu = 70,", "exactly one of"),
        ("command = 'cat $QUEUE', target = 100", "requests = 5", "has no port"),
    ] {
        project.write("trueup.toml", &WORKERS.replace(from, to));
        project.run("plan").exits(2).says(error);
    }
}
