//! Routes that pass TCP connections on. The instances speak HTTP, which the balancer does not see.

use std::net::TcpListener;

use serde_json::json;

use crate::{
    balancer::instances_reached,
    harness::{
        Project,
        http::{self, Connection},
        load::Load,
        processes, wait_until,
    },
    https::{EDGE, WEB},
};

fn manifest(port: u16) -> String {
    format!("{EDGE}{WEB}protocol = 'tcp'\nlisten = '127.0.0.1:{port}'\ndrain_timeout = '1h'\n")
}

#[test]
fn an_instance_stops_only_after_its_last_connection() {
    let (port, _reserved) = http::fixed_ports();
    let project = Project::applied(&manifest(port));
    assert_eq!(project.status()["routes"][0]["url"], format!("tcp://127.0.0.1:{port}"));
    let (old, mut open) = (project.pids()[0], Connection::to(port).unwrap());
    let first = open.request("GET /", "a", "").unwrap();
    assert_eq!(first.header("via"), None);
    let (load, mut restart) = (Load::of_new_connections(port), project.start("restart web"));
    wait_until("it is draining", || project.instances("state").contains(&json!("draining")));
    wait_until("new connections go elsewhere", || http::get(port, "/").unwrap().body != first.body);
    assert_eq!(open.request("GET /", "a", "").unwrap().body, first.body);
    assert!(restart.is_running());
    drop(open);
    restart.finish().exits(0);
    assert!(!processes::is_alive(old));
    project.run("scale web 3").exits(0);
    project.run(&format!("set shop listen=[::ffff:127.0.0.1]:{port}")).exits(0);
    project.run("restart edge").exits(0);
    load.assert_none_failed();
    assert_eq!(instances_reached(port), 3);
    project.run("delete shop --yes").exits(0);
    assert!(Connection::to(port).is_err());
}

#[test]
fn a_port_that_is_taken_fails_the_apply_and_is_used_once_it_is_free() {
    let (port, _reserved) = http::fixed_ports();
    let (project, stranger) =
        (Project::new(&manifest(port)), TcpListener::bind(("127.0.0.1", port)).unwrap());
    project
        .run("apply --yes")
        .exits(1)
        .says(&format!("cannot listen on 127.0.0.1:{port}: Address already in use"));
    project.wait_for_verdict("down", "cannot listen on");
    drop(stranger);
    project.wait_for_verdict("serving", "");
    assert_eq!(http::get(port, "/").unwrap().status(), 200);
    project.run(&format!("set web port={port}")).exits(2).says("already belongs to");

    let (stranger, next) = (TcpListener::bind(("127.0.0.1", port + 1)).unwrap(), port + 1);
    project.run(&format!("set shop listen=127.0.0.1:{next}")).exits(1);
    assert_eq!(http::get(port, "/").unwrap().status(), 200);
    drop(stranger);
    wait_until("it has moved", || http::get(next, "/").is_ok() && Connection::to(port).is_err());
}

#[test]
fn a_fixed_port_passes_from_a_service_to_its_route() {
    let (port, _reserved) = http::fixed_ports();
    let project = Project::applied(&format!(
        "[service.web]\ncommand = ['./trueup', 'sample', 'web']\nport = {port}"
    ));
    project.write("trueup.toml", &manifest(port));
    project.run("apply --yes").exits(0);
    assert_eq!(http::get(port, "/").unwrap().status(), 200);
}
