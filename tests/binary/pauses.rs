//! Routes that hold their requests, and routes in maintenance.

use serde_json::json;

use crate::{
    harness::{
        Project, Terminal,
        http::{self, Connection},
        load::{Connections, Load},
        proxy::{Proxy, accept},
        wait_until,
    },
    https::{EDGE, WEB},
};

fn shop(service: &str) -> (Project, u16) {
    let project = Project::applied(&format!("{EDGE}{}", WEB.replace("port = \"auto\"", service)));
    let port = project.balancers()[0].1;
    (project, port)
}

#[test]
fn a_paused_route_holds_requests_through_a_stop_an_apply_and_a_new_balancer() {
    let (project, port) = shop("port = 'auto'");
    project.run("set shop pause_timeout=1h drain_timeout=1h").exits(0);
    let load = Load::mixed(port, Connections::StayOpen);
    project.run("pause shop").exits(0);
    project.run("stop web").exits(0);
    project.run("apply --yes").exits(0);
    let verdict = project.wait_for_verdict("degraded", "shop: paused, so requests wait");
    assert_eq!(verdict["remedy"], "resume route.shop");
    wait_until("all are held", || project.status()["routes"][0]["traffic"]["in_flight"] == 26);
    // The old process has the held requests, and learns of the members from the new one.
    let (old, restart) = (project.balancers()[0].0, project.start("restart edge"));
    wait_until("there is a new process", || {
        project.running("trueup proxy").iter().any(|&pid| pid != old)
    });
    project.run("start web").exits(0);
    project.run("resume shop").exits(0);
    restart.finish().exits(0);
    load.assert_none_failed();
    assert_eq!(project.status()["routes"][0]["paused"], false);
    assert!(project.record("shop")["spec"].get("state").is_none());
}

#[test]
fn a_request_is_held_no_longer_than_the_pause_timeout() {
    let (project, port) = shop("port = 'auto'");
    project.run("set shop pause_timeout=200ms").exits(0);
    project.run("pause shop").exits(0);
    let reply = http::get(port, "/").unwrap();
    assert_eq!((reply.status(), &*reply.body), (503, "the route did not resume in time\n"));
    project.run("pause web").exits(2).says("pause is for routes");
}

#[test]
fn a_held_request_whose_client_has_left_never_reaches_an_instance() {
    let (listener, member) = http::listen();
    let proxy = Proxy::with(json!({ "is_paused": true }), &[member]);
    let held = |count: u64| {
        let traffic = || proxy.order(&json!({ "order": "traffic" }));
        wait_until("they are held", || {
            traffic()[1]["p"]["total"]["in_flight"].as_u64().unwrap_or(0) == count
        });
    };
    let [gone, _waiting] = ["/gone", "/waiting"].map(|path| {
        let mut client = Connection::to(proxy.port).unwrap();
        client
            .send(&format!("POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx"))
            .unwrap();
        client
    });
    held(2);
    drop(gone);
    held(1);
    proxy.change(&[], &[]);
    assert_eq!(accept(&listener).receive().unwrap().word(1), "/waiting");
}

#[test]
fn a_rollout_that_stops_first_holds_requests_by_itself_even_if_it_fails() {
    let (fixed, _reserved) = http::fixed_ports();
    for service in
        [format!("port = {fixed}"), "port = 'auto'\nrollout = { stop_first = true }".to_owned()]
    {
        let (project, port) = shop(&service);
        project.run("set shop pause_timeout=1h").exits(0);
        let load = Load::mixed(port, Connections::StayOpen);
        project.run("restart web").exits(0);
        project.run("set web env.RELEASE=2").exits(0);
        project.run("set web command=false").exits(1);
        project.run("rollback web").exits(0);
        load.assert_none_failed();
        // A service that is stopped on purpose is not waited for.
        project.run("stop web").exits(0);
        assert_eq!(http::get(port, "/").unwrap().status(), 503);
    }
}

#[test]
fn maintenance_answers_with_the_page_and_503_until_it_is_turned_off() {
    let (project, port) = shop("port = 'auto'");
    project.write("down.html", "<h1>Back at noon</h1>");
    project.run("set shop maintenance=down.html").exits(0);
    let reply = Connection::to(port).unwrap().request("POST /any", "a", "").unwrap();
    assert_eq!(
        (reply.status(), &*reply.body, reply.header("cache-control")),
        (503, "<h1>Back at noon</h1>", Some("no-store"))
    );
    project.run("set web env.RELEASE=2").exits(0);
    let remedy = project.wait_for_verdict("down", "shop: in maintenance")["remedy"].clone();
    project.run(remedy.as_str().unwrap()).exits(0);
    assert_eq!(http::get(port, "/").unwrap().status(), 200);
    project
        .run("set shop maintenance=lost.html")
        .exits(1)
        .says("cannot read the maintenance page lost.html");
    assert!(http::get(port, "/").unwrap().body.contains("Down for maintenance"));
}

#[test]
fn the_console_pauses_and_resumes_a_route_and_begins_its_maintenance() {
    let (project, port) = shop("port = 'auto'");
    let mut terminal = Terminal::open(&project, &[], &[]);
    terminal.shows(&["route.shop"]);
    terminal.press(":pause shop\r");
    terminal.shows(&["route.shop will hold new requests"]);
    terminal.press("y");
    terminal.shows(&["DEGRADED", "shop: paused"]);
    terminal.press("F");
    terminal.shows(&["Resume route.shop?"]);
    terminal.press("y");
    terminal.no_longer_shows("DEGRADED");
    terminal.press(":maintenance shop\r");
    terminal.shows(&["Begin maintenance on route.shop?"]);
    terminal.press("y");
    terminal.shows(&["DOWN", "shop: in maintenance"]);
    wait_until("it answers 503", || http::get(port, "/").unwrap().status() == 503);
}
