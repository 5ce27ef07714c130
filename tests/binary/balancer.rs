//! Routes and built-in balancers, as managed by the agent.

use std::{collections::BTreeSet, fs, io::Write, process::Command};

use rustix::fs::{Mode, OFlags};
use serde_json::{Value, json};

use crate::harness::{
    Project,
    http::{self, Connection},
    load::Load,
    processes::{self, Signal},
    wait_for, wait_until,
};

pub const SHOP: &str = r#"
[balancer.edge-a]
kind = "builtin"
listen = "127.0.0.1:0"

[balancer.edge-b]
kind = "builtin"
listen = "127.0.0.1:0"

[route.shop]
service = "web"
balancers = ["edge-a", "edge-b"]
drain_timeout = "1h"

[service.web]
command = ["./trueup", "sample", "web"]
port = "auto"
"#;

pub fn ports(project: &Project) -> Vec<u16> {
    project.balancers().into_iter().map(|(_, port)| port).collect()
}

fn serving_all_instances(project: &Project) -> Value {
    let mut ports: Vec<_> = project.instances("port").iter().filter_map(Value::as_u64).collect();
    ports.sort_unstable();
    json!({ "127.0.0.1": ports })
}

/// Returns how many instances answer through the balancer.
pub fn instances_reached(port: u16) -> usize {
    (0..12).map(|_| http::get(port, "/").unwrap().body).collect::<BTreeSet<_>>().len()
}

/// A request that stays open until the test finishes it: the instance reads its greeting from a
/// pipe.
pub struct SlowRequest {
    client: Connection,
    pipe: fs::File,
}

impl SlowRequest {
    pub fn start() -> (Project, Self) {
        let project =
            Project::applied(&SHOP.replace("\"web\"]", "\"web\", \"--greeting\", \"pipe\"]"));
        let path = project.root.join("pipe");
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        let mut client = Connection::to(ports(&project)[1]).unwrap();
        client.ask("/").unwrap();
        // This succeeds only once the instance has the pipe open for reading.
        let open = || {
            rustix::fs::open(
                &path,
                OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
                Mode::empty(),
            )
            .ok()
        };
        (project, Self { client, pipe: wait_for("the request has arrived", open).into() })
    }

    #[track_caller]
    pub fn finish(mut self) {
        self.pipe.write_all(b"at last").unwrap();
        drop(self.pipe);
        assert!(self.client.receive().unwrap().body.starts_with("at last"));
    }
}

#[test]
fn every_balancer_serves_every_instance_as_soon_as_a_change_is_done() {
    let project = Project::applied(SHOP);
    for change in ["scale web 6", "scale web 2", "set web env.RELEASE=2"] {
        project.run(change).exits(0);
        assert_eq!(project.status()["routes"][0]["serving"], serving_all_instances(&project));
    }
    assert_eq!(ports(&project).into_iter().map(instances_reached).collect::<Vec<_>>(), [2, 2]);
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn an_instance_gets_traffic_only_while_healthy() {
    let project = Project::new(&format!(
        "{SHOP}health = {{ command = \"test -e ok-$INSTANCE\", interval = \"50ms\", timeout = \"1m\", restart = false }}"
    ));
    project.write("ok-0", "");
    project.run("apply --yes").exits(0);
    let scale = project.start("scale web 2");
    let second = wait_for("the second has a port", || project.instances("port").get(1)?.as_u64());
    wait_until("it listens", || http::get(second.try_into().unwrap(), "/").is_ok());
    let edge = ports(&project)[0];
    assert_eq!(instances_reached(edge), 1);
    project.write("ok-1", "");
    scale.finish().exits(0);
    assert_eq!(instances_reached(edge), 2);
    project.remove("ok-0");
    wait_until("the first is out", || {
        project.status()["routes"][0]["serving"] == json!({ "127.0.0.1": [second] })
    });
    project.run("status --check").exits(4).says("health command");
}

#[test]
fn an_instance_stops_only_after_its_last_request() {
    let (project, request) = SlowRequest::start();
    let pid = project.pids()[0];
    let mut stop = project.start("stop web");
    wait_until("it is out of both", || {
        project.status()["routes"][0]["balancers"]
            .as_array()
            .unwrap()
            .iter()
            .all(|b| b["serving"] == json!({}))
    });
    assert_eq!(http::get(ports(&project)[1], "/").unwrap().status(), 503);
    assert_eq!(project.instances("state"), ["draining"]);
    assert!(stop.is_running() && processes::is_alive(pid));
    request.finish();
    stop.finish().exits(0);
    assert!(!processes::is_alive(pid));
}

#[test]
fn a_balancer_outlives_the_agent_and_is_refilled_after_its_own_crash() {
    let project = Project::applied(SHOP);
    let [(a, port_a), (b, port_b)] = project.balancers()[..] else { panic!() };
    let load = Load::on([port_a]);
    processes::kill(project.agent().unwrap());
    processes::kill(b);
    let route = &project.status()["routes"][0];
    assert_eq!(
        (&route["serving"], &route["balancers"][1]["state"]),
        (&Value::Null, &json!("unknown"))
    );
    project.run("reconcile --check").exits(1).says("route.shop[edge-b]: not running");
    assert_eq!(project.agent(), None, "a check starts nothing");

    let targets = project.run("reconcile --json").exits(0).json()["targets"].clone();
    let shown: Vec<_> = targets
        .as_array()
        .unwrap()
        .iter()
        .map(|t| json!([t["name"], t["create"], t["destroy"], t["error"]]))
        .collect();
    let member = format!("127.0.0.1:{}", project.instances("port")[0]);
    assert_eq!(shown, [json!(["edge-a", [], [], null]), json!(["edge-b", [member], [], null])]);
    assert_eq!((project.balancers()[0].0, http::get(port_b, "/").unwrap().status()), (a, 200));

    processes::kill(project.balancers()[1].0);
    wait_until("the agent has mended it alone", || {
        http::get(port_b, "/").is_ok_and(|reply| reply.status() == 200)
    });
    load.assert_none_failed();
}

#[test]
fn a_hung_balancer_delays_no_other() {
    let project = Project::applied(&SHOP.replacen("kind", "timeout = \"1h\"\nkind", 1));
    let [(a, port_a), (_, port_b)] = project.balancers()[..] else { panic!() };
    processes::signal(a, Signal::STOP);
    let mut scale = project.start("scale web 3");
    wait_until("the other has all three", || instances_reached(port_b) == 3);
    assert!(scale.is_running());
    processes::signal(a, Signal::CONT);
    scale.finish().exits(0);
    assert_eq!(instances_reached(port_a), 3);
}

#[test]
fn a_hung_balancer_is_named_and_delays_a_stop_only_until_the_drain_timeout() {
    let project = Project::applied(&format!("{SHOP}instances = 2").replace("1h", "200ms"));
    let a = project.balancers()[0].0;
    processes::signal(a, Signal::STOP);
    let scale = project.run("scale web 1").exits(1);
    scale.says("stopped after drain_timeout, before edge-a");
    scale.says("route.shop[edge-a]: no answer within 5s");
    assert_eq!(project.running("./trueup sample").len(), 1);
    processes::signal(a, Signal::CONT);
    wait_until("it has healed", || project.run("status --check").code == Some(0));
}

#[test]
fn a_route_with_no_balancer_fails_status_and_reconcile() {
    let project = Project::applied(&SHOP.replace("\"edge-a\", \"edge-b\"", ""));
    assert_eq!(project.status()["routes"][0]["serving"], Value::Null);
    project.run("status --check").exits(4).says("no targets");
    project.run("reconcile").exits(1).says("no targets");
}

#[test]
fn a_balancer_moves_to_another_port_unless_that_is_taken() {
    let project = Project::applied(SHOP);
    let ((first, _reserved), (_stranger, taken)) = (http::fixed_ports(), http::listen());
    let before = project.balancers()[0];
    project
        .run(&format!("set edge-a listen=127.0.0.1:{taken}"))
        .exits(1)
        .says("Address already in use");
    assert_eq!((project.balancers()[0], http::get(before.1, "/").unwrap().status()), (before, 200));
    project.run(&format!("set edge-a listen=127.0.0.1:{first}")).exits(0);
    assert_eq!(http::get(first, "/").unwrap().status(), 200);
    assert!(!processes::is_alive(before.0));
}

#[test]
fn destroy_deletes_documents_before_the_service_that_stores_them() {
    let api = SHOP.replace("\"web\"]", "\"api\", \"--data\", \"data\"]");
    let project = Project::applied(&format!(
        "{api}[http.a]\nurl = \"${{{{ route.shop.url }}}}/a\"\nbody = 1"
    ));
    assert_eq!(project.read("data/a.json").unwrap(), "1");
    project.run("destroy --yes").exits(0);
    assert_eq!(project.read("data/a.json"), None);
    project.wait_until_nothing_runs();
}

#[test]
fn a_routes_reply_timeout_reaches_the_running_balancer() {
    let project = Project::applied(SHOP);
    let balancers = project.balancers();
    project.run("set shop reply_timeout=100ms").exits(0);
    project.run("set edge-a trusted_proxies=[\"10.0.0.0/8\"]").exits(0);
    assert_eq!(crate::harness::http::get(balancers[0].1, "/slow/1h").unwrap().status(), 504);
    assert_eq!(project.balancers(), balancers);
}
