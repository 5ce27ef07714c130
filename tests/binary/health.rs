//! Health checks, crashes, and the restarts that they lead to.

use std::net::TcpListener;

use crate::{
    harness::{
        Project,
        http::{self, Connection},
        processes, wait_for, wait_until,
    },
    scaling::SLEEPERS,
};

fn checked(count: u32, check: &str, rest: &str) -> String {
    format!(
        "{SLEEPERS}instances = {count}\nhealth = {{ command = \"{check}\", interval = \"30ms\", timeout = \"1m\", {rest} }}"
    )
}

#[test]
fn failed_checks_count_only_after_the_grace_period() {
    let project =
        Project::new(&checked(1, "echo >> checks; test -e ok", "grace = \"1h\", restart = \"0s\""));
    let apply = project.start("apply --yes");
    wait_until("many have failed", || project.read("checks").is_some_and(|it| it.len() > 20));
    assert_eq!(
        (project.instances("state"), project.instances("restarts")),
        (vec!["starting".into()], vec![0.into()])
    );
    project.write("ok", "");
    apply.finish().exits(0);
    project
        .run("set web health.grace=0s env.BAD=1 health.command=test~-z~$BAD")
        .exits(1)
        .says("exited with status 1");
}

#[test]
fn an_instance_that_stays_unhealthy_is_restarted_unless_that_is_turned_off() {
    let project = Project::applied(
        "[service.web]\ncommand = \"touch ok; exec sleep 3600\"\n\
         health = { command = \"echo >> checks; test -e ok\", interval = \"30ms\", timeout = \"1m\", restart = false }",
    );
    let before = project.pids();
    project.remove("ok");
    project.remove("checks");
    wait_until("many have failed", || project.read("checks").is_some_and(|it| it.len() > 20));
    assert_eq!(
        (project.instances("state"), project.pids()),
        (vec!["unhealthy".into()], before.clone())
    );
    project.run("set web health.restart=100ms");
    wait_until("it is well again", || project.instances("state") == ["healthy"]);
    assert_ne!(project.pids(), before);
    project.run("status --check").exits(0).says("earlier: unhealthy: health command exited");
}

#[test]
fn an_outage_that_fails_every_check_restarts_only_one_instance() {
    let check = "echo >> checks-$INSTANCE; ! test -e outage";
    let project = Project::applied(&checked(4, check, "grace = \"1h\", restart = \"0s\""));
    let before = project.running("sleep");
    project.write("outage", "");
    wait_until("one is restarted", || project.instances("restarts").contains(&1.into()));
    let checks =
        || (0..4).map(|at| project.read(&format!("checks-{at}")).unwrap().len()).min().unwrap();
    let so_far = checks();
    wait_until("all have failed many more", || checks() > so_far + 50);
    assert_eq!(project.running("sleep").intersection(&before).count(), 3);
    project.remove("outage");
    wait_until("all are well", || project.status()["services"][0]["ready"] == 4);
}

#[test]
fn a_crash_loop_shows_its_exit_status_count_and_next_try_and_retries_forever() {
    let project =
        Project::applied("[service.web]\ncommand = \"test -e broken && exit 9; exec sleep 3600\"");
    project.write("broken", "");
    processes::kill(project.pids()[0]);
    let instance = wait_for("it backs off", || {
        let instance = project.status()["services"][0]["instances"][0].take();
        (instance["restarts"].as_u64() >= Some(4) && instance["next_try"].is_u64())
            .then_some(instance)
    });
    assert_eq!(
        (&instance["state"], &instance["last_exit"]),
        (&"crashed".into(), &"exited with status 9".into())
    );
    wait_until("status says so", || {
        project.run("status").out.contains("exited with status 9; next try in")
    });
    project.remove("broken");
    wait_until("it is back by itself", || project.instances("state") == ["healthy"]);
}

#[test]
fn a_taken_port_is_reported_with_its_owner_and_an_automatic_port_is_replaced() {
    let project = Project::applied(
        "[service.web]\ncommand = [\"./trueup\", \"sample\", \"web\"]\nport = \"auto\"",
    );
    let port =
        |project: &Project| u16::try_from(project.instances("port")[0].as_u64().unwrap()).unwrap();
    let old = port(&project);
    let (pid, agent) = (project.pids()[0], project.agent().unwrap());
    processes::kill(agent);
    processes::kill(pid);
    let _stranger = TcpListener::bind(("127.0.0.1", old)).unwrap();
    project.run("reconcile").exits(0);
    assert!(port(&project) != old && http::get(port(&project), "/").unwrap().status() == 200);
    project.run("logs agent").exits(0).says(&format!("(pid {})", std::process::id()));
}

#[test]
fn a_new_check_is_tried_on_one_instance_before_all_get_it() {
    let project = Project::applied(&checked(2, "! test -e gone", "failures = 1, restart = false"));
    let before = project.pids();
    project.run("set web health.command=test~-e~new").exits(1).says("keeping the old check");
    project.run("scale web 3").exits(0);
    assert_eq!(project.instances("state"), ["healthy"; 3]);
    project.write("gone", "");
    wait_until("none is left to try it on", || project.instances("state") == ["unhealthy"; 3]);
    project.remove("gone");
    wait_until("they still go by the old", || project.instances("state") == ["healthy"; 3]);
    project.write("new", "");
    project.run("set web health.command=test~-e~new").exits(0);
    project.remove("new");
    wait_until("all go by it", || project.instances("state") == ["unhealthy"; 3]);
    project.run("set web health.command=true").exits(0);
    assert_eq!(project.pids()[..2], before);
}

#[test]
fn a_check_accepted_untested_is_not_tried_again_once_it_passes() {
    let project = Project::applied(&checked(3, "! test -e gone", "failures = 1, restart = false"));
    project.write("gone", "");
    wait_until("none is left to try it on", || project.instances("state") == ["unhealthy"; 3]);
    project.run("set web health.command=echo>>asked health.interval=1h").exits(0);
    assert_eq!(project.read("asked").unwrap().lines().count(), 3);
}

#[test]
fn a_hung_check_that_outlives_its_agent_is_killed_with_the_instance() {
    let project = Project::applied(&checked(1, "! test -e hang || exec sleep 3601", ""));
    project.write("hang", "");
    wait_until("it hangs", || !project.running("sleep 3601").is_empty());
    processes::kill(project.agent().unwrap());
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

/// Starts a site whose pages redirect, and which answers 400 at `/strict` unless the `Host` header
/// is its own.
fn site() -> u16 {
    let (listener, port) = http::listen();
    let serve = |mut peer: Connection| {
        let request = peer.receive()?;
        let (status, to) = match request.word(1) {
            "/strict" if request.header("host") != Some("shop.test") => (400, ""),
            "/moved" => (302, "/broken"),
            "/named" => (301, "http://shop.test/broken"),
            "/broken" => (500, ""),
            "/loop" => (302, "/loop"),
            "/secure" => (301, "https://shop.test/secure"),
            "/private" => (302, "/login"),
            _ => (200, ""),
        };
        peer.answer_with(status, &format!("Location: {to}\r\n"), "")
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().map(|it| serve(Connection::over(it)?)).for_each(drop);
    });
    port
}

#[test]
fn a_check_sends_its_headers_and_a_redirect_does_not_hide_a_broken_instance() {
    let (port, named) = (site(), ", headers = { Host = 'shop.test' }");
    for (path, more, fault) in [
        ("/strict", named, None),
        ("/secure", named, None),
        ("/private", "", None),
        ("/strict", "", Some("returned 400")),
        ("/moved", "", Some("redirects to /broken, which returned 500")),
        ("/named", named, Some("returned 500")),
        ("/loop", "", Some("redirects more than 10 times")),
    ] {
        let project = Project::new(&format!(
            "{SLEEPERS}health = {{ http = '{path}', port = {port}, interval = '30ms', timeout = '1m', restart = false{more} }}"
        ));
        let apply = project.start("apply --yes");
        match fault {
            None => drop(apply.finish().exits(0)),
            Some(why) => wait_until(why, || project.run("status").out.contains(why)),
        }
    }
}
