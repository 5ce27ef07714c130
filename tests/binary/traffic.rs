//! Traffic figures from each kind of balancer, and the access log.

use serde_json::{Value, json};

use crate::{
    harness::{
        Project, Terminal,
        http::{self, Connection},
        processes::{self, Signal},
        servers::Server,
        site::Site,
        wait_for, wait_until,
    },
    secrets::set_token,
};

pub const EDGE: &str = "[balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:0'\n";

/// Returns a manifest with two instances behind this balancer. With release 3, they fail 60% of
/// the requests and pass their health check.
pub fn shop(balancer: &str) -> String {
    let name = balancer.lines().find_map(|it| it.strip_prefix("[balancer.")?.strip_suffix(']'));
    format!(
        "[vars]\nrelease = '2'\n{balancer}\n[route.shop]\nservice = 'web'\nbalancers = [{:?}]\n\
         [service.web]\ncommand = ['./trueup', 'sample', 'web', '--release', '${{{{ var.release }}}}']\n\
         port = 'auto'\ninstances = 2\nhealth = {{ http = '/health' }}\n\
         rollout = {{ min_healthy = '0s' }}\n",
        name.unwrap()
    )
}

/// Sends this many requests, and returns how many got a 5xx reply.
pub fn visit(port: u16, count: usize) -> usize {
    (0..count).filter(|_| http::get(port, "/").unwrap().status() >= 500).count()
}

/// Sends requests until the status passes `holds`, and returns that status.
pub fn visit_until(project: &Project, port: u16, holds: impl Fn(&Value) -> bool) -> Value {
    wait_for("the status shows the traffic", || {
        visit(port, 20);
        Some(project.status()).filter(&holds)
    })
}

fn of_route(status: &Value) -> &Value {
    &status["routes"][0]["traffic"]
}

fn of_instances(status: &Value) -> impl Iterator<Item = &Value> {
    status["services"][0]["instances"].as_array().unwrap().iter().map(|it| &it["traffic"])
}

fn is_above(figure: &Value, least: f64) -> bool {
    figure.as_f64().is_some_and(|figure| figure > least)
}

#[test]
fn the_built_in_balancer_measures_each_route_and_instance() {
    let project =
        Project::applied(&format!("{}[service.worker]\ncommand = 'sleep 1000'", shop(EDGE)));
    let port = project.balancers()[0].1;
    let idle = wait_for("there are figures", || {
        Some(project.status()).filter(|it| of_route(it).is_object())
    });
    let figures =
        |it: &Value| ["rps", "in_flight", "error_rate", "p50_ms"].map(|name| it[name].clone());
    assert_eq!(figures(of_route(&idle)), [json!(0.0), json!(0), Value::Null, Value::Null]);
    assert_eq!(idle["services"][1]["instances"][0]["traffic"], Value::Null, "it has no route");
    assert_eq!(project.instances("version"), ["release 2", "release 2"]);

    let mut held = Connection::to(port).unwrap();
    held.ask("/slow/1h").unwrap();
    let status = wait_for("slow and quick requests are told apart", || {
        visit(port, 8);
        http::get(port, "/slow/700ms").unwrap();
        Some(project.status()).filter(|it| is_above(&of_route(it)["p99_ms"], 700.0))
    });
    let route = of_route(&status);
    assert_eq!((&route["error_rate"], &route["in_flight"]), (&json!(0.0), &json!(1)));
    assert!(route["p50_ms"].as_f64() < route["p99_ms"].as_f64());
    let rates: Vec<_> = of_instances(&status).map(|it| it["rps"].as_f64().unwrap()).collect();
    assert!(rates.iter().all(|&rate| rate > 0.0));
    assert!((rates.iter().sum::<f64>() - route["rps"].as_f64().unwrap()).abs() < 0.05);
}

#[test]
fn the_access_log_has_no_query_string_and_no_secret() {
    let manifest =
        shop(&format!("{EDGE}access_log = true")) + "env = { TOKEN = '${{ secret.TOKEN }}' }";
    let project = Project::new(&manifest);
    set_token(&project, "m4rk3r-in-path");
    project.run("apply --yes").exits(0);
    let port = project.balancers()[0].1;
    for path in ["/a?key=m4rk3r", "/b;session=m4rk3r", "/c/m4rk3r-in-path"] {
        let mut connection = Connection::to(port).unwrap();
        let headers = "Host: shop\r\nAuthorization: m4rk3r\r\nCookie: m4rk3r\r\nReferer: /?m4rk3r";
        connection.send(&format!("GET {path} HTTP/1.1\r\n{headers}\r\n\r\n")).unwrap();
        connection.receive().unwrap();
    }
    let log = wait_for("all three are logged", || {
        Some(project.run("logs edge --grep GET").exits(0).out).filter(|it| it.lines().count() == 3)
    });
    let first: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    assert_eq!((&first["message"], &first["status"]), (&json!("GET /a"), &json!(200)));
    for (path, content) in project.files_under(".trueup/logs") {
        let is_balancer_s = path.to_string_lossy().contains("balancer.");
        assert!(!is_balancer_s || !String::from_utf8_lossy(&content).contains("m4rk3r"));
    }
}

fn behind(start: impl FnOnce(&Project) -> Server) -> (Project, Server) {
    let project = Project::new("");
    let server = start(&project);
    project.write("trueup.toml", &shop(&format!("{}drain_wait = '100ms'", server.record)));
    project.run("apply --yes").exits(0);
    wait_until("it serves", || http::get(server.port, "/").is_ok_and(|it| it.status() == 200));
    (project, server)
}

fn is_degraded(status: &Value) -> bool {
    status["verdict"]["state"] == "degraded" && is_above(&of_route(status)["error_rate"], 0.3)
}

#[test]
#[ignore = "needs haproxy"]
fn haproxy_gives_counts_and_no_percentiles_and_is_down_when_it_hangs() {
    let (project, server) = behind(|project| Server::haproxy(project, "edge"));
    let has_rates = |it: &Value| of_instances(it).all(|it| is_above(&it["rps"], 0.0));
    let status = visit_until(&project, server.port, has_rates);
    let route = of_route(&status);
    assert_eq!((&route["error_rate"], &route["p95_ms"]), (&json!(0.0), &Value::Null));

    project.run("apply --yes --var release=3").exits(0);
    let blames = |it: &Value| it["verdict"]["message"].as_str().unwrap().contains("(release 3");
    visit_until(&project, server.port, |it| is_degraded(it) && blames(it));

    processes::signal(server.worker().unwrap(), Signal::STOP);
    project.wait_for_verdict("down", "balancer edge is not working");
    assert_eq!(of_route(&project.status()), &Value::Null);
}

fn caddy_gives_figures_once_its_metrics_are_on(version: &str, setting: &str) {
    let (project, server) = behind(|project| Server::caddy(project, version));
    project.wait_for_verdict("serving", "no traffic figures");
    assert_eq!(of_route(&project.status())["rps"], Value::Null);

    wait_until("metrics are on", || server.admin("POST", setting, "{}").is_some());
    project.run("apply --yes --var release=3").exits(0);
    let status = visit_until(&project, server.port, is_degraded);
    assert!(is_above(&of_route(&status)["p95_ms"], 0.0));
    assert!(of_instances(&status).all(|it| it["rps"].is_null() && it["in_flight"] == 0));
}

#[test]
#[ignore = "needs caddy"]
fn caddy_2_6_gives_the_route_s_figures() {
    caddy_gives_figures_once_its_metrics_are_on("2.6", "/config/apps/http/servers/web/metrics");
}

#[test]
#[ignore = "needs caddy"]
fn caddy_2_11_gives_the_route_s_figures() {
    caddy_gives_figures_once_its_metrics_are_on("2.11", "/config/apps/http/metrics");
}

#[test]
#[ignore = "needs nginx"]
fn a_balancer_without_figures_shows_none_rather_than_zero() {
    let (project, server) = behind(Server::nginx);
    visit(server.port, 10);
    project.wait_for_verdict("serving", "no traffic figures");
    let status = project.status();
    assert!(of_instances(&status).chain([of_route(&status)]).all(Value::is_null));
}

#[test]
#[ignore = "needs etcd"]
fn another_machine_sees_the_hosts_figures_events_and_past_and_etcd_keeps_none_of_them() {
    let site =
        Site::applied(&(shop(&format!("{EDGE}on = 'host.a'")) + "on = ['host.b', 'host.c']"));
    let (operator, port) = (&site.operator, site.operator.balancers()[0].1);
    wait_until("every agent has recorded that users are served", || {
        operator.run("status --check --at 1s").code == Some(0)
    });
    operator.run("apply --yes --var release=3").exits(0);
    let kept =
        || site.etcd.keys("").into_iter().filter(|key| !key.contains("call")).collect::<Vec<_>>();
    let status = visit_until(operator, port, is_degraded);
    let before = kept().len();
    assert!(of_instances(&status).all(|it| is_above(&it["rps"], 0.0)));
    wait_until("memory is measured", || {
        operator.instances("memory_bytes").iter().all(|it| is_above(it, 0.0))
    });

    let mut console = Terminal::open(operator, &[], &[]);
    console.shows(&["q quit"]);
    console.press("5");
    wait_until("the console shows the errors", || {
        visit(port, 20);
        let screen = console.screen();
        screen.contains("DEGRADED") && screen.contains("% errors")
    });
    console.press("q");
    assert_eq!(console.exit_code(), 0);
    operator.wait_for_event("degraded", "route.shop");
    wait_until("the past has the errors", || {
        visit(port, 20);
        let past = operator.run("status --at 6s --json");
        past.code == Some(0) && is_degraded(&past.json())
    });
    wait_until("only the state is left in etcd", || kept().len() <= before);

    let pid = *site.hosts[2].running("./trueup sample").first().unwrap();
    processes::kill(pid);
    operator.wait_for_event("crash", "service.web[1]");
    assert!(
        operator
            .run("logs web --grep price_cents")
            .exits(0)
            .out
            .lines()
            .all(|it| it.contains("price_cents"))
    );
    site.kill_agent(0);
    operator.wait_for_verdict("unknown", "host.a");
}
