//! The `metrics` address.

use std::{fs::File, process::Command};

use serde_json::Value;

use crate::{
    harness::{Project, http, servers, wait_for, wait_until},
    traffic::{EDGE, shop, visit},
};

fn with_metrics(port: u16) -> Project {
    let project = Project::new(&format!("metrics = '127.0.0.1:{port}'\n{}", shop(EDGE)));
    project.run("apply --yes --var release=3").exits(0);
    project
}

/// Adds up the samples of one metric.
fn total(port: u16, name: &str) -> usize {
    let text = http::get(port, "/metrics").unwrap().body;
    let values = text.lines().filter_map(|line| line.strip_prefix(name)?.rsplit(' ').next());
    values.map(|value| value.parse::<usize>().unwrap()).sum()
}

#[test]
fn the_counters_match_what_clients_saw_and_the_port_closes_with_its_line() {
    let (port, _held) = http::fixed_ports();
    let project = with_metrics(port);
    let errors = visit(project.balancers()[0].1, 200);
    wait_until("all are counted", || total(port, "trueup_route_requests_total{") == 200);
    assert_eq!(total(port, "trueup_route_errors_total{"), errors);
    assert_eq!(total(port, "trueup_instance_errors_total{"), errors);
    assert_eq!(total(port, "trueup_route_request_duration_seconds_count{"), 200);
    assert_eq!(total(port, "trueup_verdict{"), 1);
    assert_eq!(http::get(port, "/other").unwrap().status(), 404);

    project.write("trueup.toml", &shop(EDGE));
    project.run("apply --yes --prune").exits(0);
    wait_until("it is closed", || http::get(port, "/metrics").is_err());
}

#[test]
fn a_port_that_is_taken_fails_the_apply() {
    let (_listener, port) = http::listen();
    let project = Project::new(&format!("metrics = '127.0.0.1:{port}'"));
    project.run("apply --yes").exits(1).says(&port.to_string());
    Project::new("metrics = 'localhost'").run("plan").exits(2).says("trueup.toml:1");
}

#[test]
#[ignore = "needs prometheus"]
fn promtool_accepts_the_metrics_and_prometheus_scrapes_them() {
    let (port, _held) = http::fixed_ports();
    let project = with_metrics(port);
    let errors = visit(project.balancers()[0].1, 100);
    wait_until("all are counted", || total(port, "trueup_route_requests_total{") == 100);
    project.write("scraped", &http::get(port, "/metrics").unwrap().body);
    let mut promtool = Command::new(servers::program("promtool"));
    promtool.args(["check", "metrics"]).stdin(File::open(project.root.join("scraped")).unwrap());
    let checked = promtool.output().unwrap();
    assert!(checked.status.success(), "{checked:?}");

    let targets = format!("static_configs: [{{targets: ['127.0.0.1:{port}']}}]");
    let config = format!("scrape_configs: [{{job_name: trueup, scrape_interval: 1s, {targets}}}]");
    project.write("prometheus.yml", &config);
    let mut prometheus = Command::new(servers::program("prometheus"));
    prometheus.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    prometheus.arg(format!("--web.listen-address=127.0.0.1:{}", port + 1));
    servers::launch(&project, &mut prometheus, port + 1);
    let query = |text: &str| {
        wait_for(text, || {
            let reply = http::get(port + 1, &format!("/api/v1/query?query={text}")).ok()?;
            let reply: Value = serde_json::from_str(&reply.body).ok()?;
            reply["data"]["result"][0]["value"][1].as_str()?.parse::<f64>().ok()
        })
    };
    assert_eq!(query("trueup_route_errors_total").to_string(), errors.to_string());
    let p95 = query("histogram_quantile(0.95,trueup_route_request_duration_seconds_bucket)");
    assert!(p95 > 0.0, "{p95}");
}
