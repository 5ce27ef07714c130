//! Measures the built-in balancer and HAProxy with wrk, in front of the same two instances.

use std::process::Command;

use crate::{
    harness::{Project, http, servers},
    meter,
    report::{Bound::AtLeast, Report, Samples, Unit, figure, heading},
    stacks,
};

const ROUNDS: usize = 5;
const DEFAULTS: &str =
    "defaults\n mode http\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n";

pub fn run(report: &mut Report, peers: bool) {
    heading("Requests over 64 connections, to two instances that answer at once");
    let project = stacks::project(&format!(
        "[service.web]\ncommand = [\"{}\", \"-db\", \"-f\", \"origin.cfg\"]\n\
         instances = 2\nport = \"auto\"\n\
         [balancer.edge]\nkind = \"builtin\"\nlisten = \"127.0.0.1:0\"\n\
         [route.web]\nservice = \"web\"\nbalancers = [\"edge\"]\n",
        servers::program("haproxy").display()
    ));
    let origin = "frontend origin\n bind \"127.0.0.1:$PORT\"\n \
                  http-request return status 200 content-type text/plain string hello\n";
    project.write("origin.cfg", &format!("global\n nbthread 1\n maxconn 1000\n{DEFAULTS}{origin}"));
    stacks::trueup(&project, "apply --yes");

    let (port, _held) = http::fixed_ports();
    let mut balancers = vec![("built-in", project.balancers()[0], Vec::new())];
    balancers.extend(peers.then(|| ("HAProxy", (haproxy(&project, port), port), Vec::new())));
    for _ in 0..ROUNDS {
        for (_, (_, port), rates) in &mut balancers {
            rates.push(wrk(&project, *port));
        }
    }
    let show = |(name, (pid, _), rates): (&str, (i32, u16), Vec<f64>)| {
        let rates = Samples::new(Unit::PerSecond, rates);
        figure(name, format_args!("{rates}, {}", Unit::Bytes.show(meter::resident(pid))));
        rates
    };
    if let [ours, theirs] = &balancers.into_iter().map(show).collect::<Vec<_>>()[..] {
        report.ratio("requests a second over HAProxy's", [ours, theirs], AtLeast(0.7));
    }
}

/// Starts HAProxy. Like the built-in balancer, it reuses upstream connections and adds
/// `X-Forwarded-For`.
fn haproxy(project: &Project, port: u16) -> i32 {
    let members = project.instances("port").into_iter();
    let members: Vec<_> = members.map(|it| format!(" server s{it} 127.0.0.1:{it}\n")).collect();
    let config = format!(
        "global\n maxconn 1000\n{DEFAULTS}listen edge\n bind 127.0.0.1:{port}\n \
         balance roundrobin\n http-reuse always\n option forwardfor\n{}",
        members.concat()
    );
    project.write("edge.cfg", &config);
    let mut command = Command::new(servers::program("haproxy"));
    servers::launch(project, command.args(["-db", "-f", "edge.cfg"]), port)
}

fn wrk(project: &Project, port: u16) -> f64 {
    let url = format!("http://127.0.0.1:{port}/");
    let said = servers::tool(project, "wrk", &["-t1", "-c64", "-d5s", &url]).unwrap();
    assert!(!said.contains("errors") && !said.contains("Non-2xx"), "{said}");
    said.lines().find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok()).unwrap()
}
