//! Replacing a built-in balancer's process, and the ports below 1024.

use std::{fs, net::TcpListener, process::Command};

use serde_json::json;

use crate::{
    balancer::SlowRequest,
    harness::{
        BINARY, Project, http,
        load::{Connections, Load},
        processes::{self, Signal},
        tls::Client,
        wait_until,
    },
    https::{self, EDGE, WEB},
};

#[test]
fn no_request_fails_while_a_balancer_restarts_or_gets_another_port() {
    let (project, (free, _reserved)) = (https::local(), http::fixed_ports());
    let load = Load::secure(&Client::of(&project));
    for change in ["restart edge", &format!("set edge listen=127.0.0.1:{free}"), "restart edge"] {
        let old = project.balancers()[0].0;
        project.run(change).exits(0);
        assert!(!processes::is_alive(old));
    }
    load.assert_none_failed();
}

#[test]
fn no_connection_is_refused_while_a_balancer_gets_https_or_moves_to_an_overlapping_address() {
    let (port, _reserved) = http::fixed_ports();
    let project = Project::applied(&format!(
        "[balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:{port}'\n{WEB}"
    ));
    let loads = [Load::of_new_connections(port), Load::mixed(port, Connections::StayOpen)];
    // An IPv6 socket for an IPv4 address is on loopback too, and competes for the same port.
    let mapped = format!("set edge listen=[::ffff:127.0.0.1]:{port}");
    for change in ["set edge tls_listen=127.0.0.1:0", "restart edge", &mapped, "restart edge"] {
        project.run(change).exits(0);
    }
    loads.into_iter().for_each(Load::assert_none_failed);
}

#[test]
fn an_instance_is_not_stopped_while_the_old_process_has_a_request_for_it() {
    let (project, request) = SlowRequest::start();
    let (old, mut restart) = (project.balancers()[1].0, project.start("restart edge-b"));
    wait_until("the new process serves", || {
        project.run("status").out.contains("updating") && project.balancers()[1].0 != old
    });
    let mut stop = project.start("stop web");
    wait_until("it is out of both", || project.status()["routes"][0]["serving"] == json!({}));
    processes::kill(project.agent().unwrap());
    project.start("reconcile");
    assert!(restart.is_running() && stop.is_running());
    request.finish();
    restart.finish().exits(0);
    stop.finish().exits(0);
    assert!(!processes::is_alive(old));
}

#[test]
fn the_old_process_goes_on_serving_if_the_new_one_cannot_start() {
    let (port, _reserved) = http::fixed_ports();
    let project = Project::applied(&format!("{EDGE}{WEB}"));
    project.run(&format!("set edge tls_listen=127.0.0.1:{port}")).exits(0);
    let (before, stranger) =
        (project.balancers()[0], TcpListener::bind(("127.0.0.2", port)).unwrap());
    let load = Load::of_new_connections(before.1);
    project
        .run(&format!("set edge tls_listen=127.0.0.2:{port}"))
        .exits(1)
        .says("the old process still serves");
    project.run("logs edge").says("Address already in use");
    assert_eq!(project.balancers()[0], before);
    project.run("scale web 2").exits(0);
    project.run("restart web").exits(0);
    drop(stranger);
    project.run("reconcile").exits(0);
    assert!(!processes::is_alive(before.0));
    load.assert_none_failed();
}

#[test]
fn a_request_that_outlasts_the_drain_timeout_is_cut_with_a_warning() {
    let project = Project::applied(&format!("{EDGE}{WEB}drain_timeout = '1s'"));
    let mut client = http::Connection::to(project.balancers()[0].1).unwrap();
    client.ask("/slow/1h").unwrap();
    project.run("restart edge").exits(0).says("killed with connections still open");
    assert!(client.receive().is_err());
}

#[test]
fn a_balancer_that_hangs_is_killed_and_replaced() {
    let project = Project::applied(&format!("{EDGE}{WEB}"));
    let (old, port) = project.balancers()[0];
    processes::signal(old, Signal::STOP);
    project.run("restart edge");
    assert!(!processes::is_alive(old));
    wait_until("it serves", || http::get(port, "/").is_ok_and(|reply| reply.status() == 200));
}

#[test]
fn the_agent_of_another_build_replaces_the_balancer_and_no_instance() {
    let project = https::local();
    let (pids, old, load) =
        (project.pids(), project.balancers()[0].0, Load::secure(&Client::of(&project)));
    let mut copy = Command::new("sh");
    copy.args(["-c", "cp \"$0\" next && echo >> next", BINARY]).current_dir(&project.root);
    assert!(copy.status().unwrap().success());
    processes::kill(project.agent().unwrap());
    project.run_after("exec ./next \"$@\"", "reconcile").exits(0);
    wait_until("the old process has gone", || !processes::is_alive(old));
    let new = project.balancers()[0].0;
    assert!(fs::read_link(format!("/proc/{new}/exe")).unwrap().ends_with("next"));
    load.assert_none_failed();
    project.run("reconcile").exits(0);
    assert_eq!((project.pids(), project.balancers()[0].0), (pids, new));
}

#[test]
#[ignore = "needs root"]
fn as_root_the_units_capability_opens_port_80_for_the_balancer_alone() {
    let project =
        Project::new(&format!("[balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:80'\n{WEB}"));
    project.run("unit").exits(0).says("AmbientCapabilities=CAP_NET_BIND_SERVICE");
    let mut prepare = Command::new("sh");
    prepare.args([
        "-c",
        "rm trueup && cp \"$0\" trueup && chmod -R a+rX ../.. && chown -R nobody .",
        BINARY,
    ]);
    assert!(prepare.current_dir(&project.root).status().unwrap().success());
    // In a network of its own, the port is free and needs the capability, however this machine is set up.
    let apply = |capability: &str| {
        let user = format!("setpriv --reuid nobody --regid nogroup --clear-groups {capability}");
        project.run_after(&format!("exec unshare --net sh -c 'busybox ip link set lo up && exec {user} ./trueup \"$@\"' sh \"$@\""), "apply --yes")
    };
    apply("").exits(1).says("needs the capability CAP_NET_BIND_SERVICE, which the agent has if systemd runs it with the unit that `trueup unit` prints");
    project.kill_everything();
    apply("--inh-caps +net_bind_service --ambient-caps +net_bind_service").exits(0);
    let has_capability = |command| {
        let status = fs::read_to_string(format!(
            "/proc/{}/status",
            project.running(command).first().unwrap()
        ));
        !status.unwrap().contains("CapEff:\t0000000000000000")
    };
    assert_eq!(["trueup proxy", "./trueup sample"].map(has_capability), [true, false]);
}
