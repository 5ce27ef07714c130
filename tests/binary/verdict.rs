//! The verdict of `status` in real incidents, and its remedies.

use serde_json::Value;

use crate::{
    harness::{
        Project, Terminal, http,
        load::Load,
        processes::{self, Signal},
        wait_for, wait_until,
    },
    traffic::{EDGE, shop, visit, visit_until},
};

fn run_remedy(project: &Project, verdict: &Value) {
    project.run(&format!("{} --yes", verdict["remedy"].as_str().unwrap())).exits(0);
}

#[test]
fn a_release_that_passes_its_health_check_and_fails_requests_is_named_and_taken_back() {
    let project = Project::applied(&shop(EDGE));
    let port = project.balancers()[0].1;
    assert!(project.run("status --check").exits(0).out.starts_with("SERVING"));

    project.run("apply --yes --var release=3").exits(0);
    let blames = |status: &Value| {
        status["verdict"]["message"]
            .as_str()
            .unwrap()
            .contains("all from web[0] and web[1] (release 3")
    };
    let verdict = visit_until(&project, port, blames)["verdict"].take();
    assert_eq!(
        (&verdict["state"], &verdict["address"]),
        (&"degraded".into(), &"route.shop".into())
    );
    visit(port, 40);
    assert!(project.run("status --check").exits(4).out.starts_with("DEGRADED"));
    let began = wait_for("the trouble is recorded", || {
        visit(port, 20);
        project.events("").into_iter().find(|it| it["kind"] == "degraded")
    });

    run_remedy(&project, &verdict);
    assert_eq!(visit(port, 40), 0);
    project.wait_for_verdict("serving", "was degraded for");
    project.run("status --check").exits(0);

    // The past outlives the agent.
    processes::kill(project.agent().unwrap());
    project.run("reconcile").exits(0);
    project.wait_for_verdict("serving", "was degraded for");
    let mut console = Terminal::open(&project, &[], &[]);
    console.shows(&["w see that outage"]);
    console.press("w");
    console.shows(&["ago", "UTC"]);
    let during = began["at"].as_u64().unwrap() + 6000;
    let at = jiff::Timestamp::from_millisecond(during.cast_signed()).unwrap();
    let past = project.run(&format!("status --json --at {at}")).exits(0).json();
    assert_eq!(past["verdict"]["state"], "degraded");
    assert!(past["routes"][0]["traffic"]["error_rate"].as_f64() > Some(0.0));
    project.run(&format!("status --check --at {at}")).exits(4);
    project.run("status --at 3d").exits(1).says("the record starts at");
    project.run("status --at yesterday").exits(2);
    project.run("status --at 18446744073709551615s~1000000000ns").exits(2);
}

#[test]
fn a_balancer_that_hangs_is_down_until_it_is_restarted() {
    let project = Project::applied(&shop(&EDGE.replace(":0", &format!(":{}", http::listen().1))));
    let (pid, port) = project.balancers()[0];
    processes::signal(pid, Signal::STOP);
    let verdict = project.wait_for_verdict("down", "so nothing serves shop");
    assert_eq!(verdict["address"], "balancer.edge");
    run_remedy(&project, &verdict);
    project.wait_for_verdict("serving", "was down for");
    assert_eq!(visit(port, 4), 0);
}

#[test]
fn an_instance_that_takes_requests_and_never_answers_is_named() {
    let project = Project::applied(&shop(EDGE).replace("health = { http = '/health' }", ""));
    let port = project.balancers()[0].1;
    processes::signal(project.pids()[1], Signal::STOP);
    let mut waiting = Vec::new();
    wait_until("the instance is named", || {
        let mut connection = http::Connection::to(port).unwrap();
        connection.ask("/").unwrap();
        waiting.push(connection);
        project.status()["verdict"]["message"].as_str().unwrap().contains("no reply from web[1]")
    });
}

#[test]
fn a_hang_with_a_fixed_set_of_callers_is_not_green_and_a_single_slow_request_is() {
    let project = Project::applied(&shop(EDGE).replace("instances = 2", "instances = 1"));
    let port = project.balancers()[0].1;
    let hold = || {
        let mut connection = http::Connection::to(port).unwrap();
        connection.ask("/slow/1h").unwrap();
        connection
    };
    let _first = hold();
    wait_until("it is in flight", || project.status()["routes"][0]["traffic"]["in_flight"] == 1);
    project.run("status --check").exits(0);
    let _second = hold();
    project.wait_for_verdict("unknown", "no reply from web[0] for 10s, with 2 requests open");
}

#[test]
fn a_process_that_crashes_every_few_seconds_is_a_crash_loop_unless_it_exits_cleanly() {
    let project = Project::applied(
        "[service.leaky]\ncommand = 'sleep 10.2; exit 3'\nrollout = { min_healthy = '0s' }\n\
         [service.batch]\ncommand = 'sleep 10.1'\nrollout = { min_healthy = '0s' }",
    );
    project.wait_for_verdict("degraded", "leaky[0] keeps crashing: exited with status 3");
    project.wait_for_verdict("degraded", "1 of 1 healthy");
    assert_eq!(project.status()["verdict"]["address"], "service.leaky");
}

#[test]
fn a_route_with_no_members_is_down() {
    let project = Project::applied(&shop(EDGE));
    project.run("stop web --yes").exits(0);
    let verdict = project.wait_for_verdict("down", "shop: no instance serves; web is stopped");
    project.run("status --check").exits(4);
    run_remedy(&project, &verdict);
    project.run("status --check").exits(0);
}

#[test]
fn without_an_agent_the_verdict_is_unknown_and_users_are_still_served() {
    let project = Project::applied(&shop(EDGE));
    let load = Load::on([project.balancers()[0].1]);
    processes::kill(project.agent().unwrap());
    let status = project.run("status --check --json").exits(4).json();
    assert_eq!(status["verdict"]["state"], "unknown");
    assert_eq!(status["routes"][0]["traffic"], Value::Null);
    run_remedy(&project, &status["verdict"]);
    project.wait_for_verdict("serving", "no errors");
    load.assert_none_failed();
}
