//! Measures the built-in balancer and HAProxy with wrk, in front of the same two instances.

use std::{collections::BTreeMap, path::Path, process::Command};

use crate::{
    harness::{BINARY, Project, http, servers},
    meter,
    report::{Bound::AtLeast, Report, Samples, Unit, figure, heading},
    stacks,
};

const ROUNDS: usize = 41;
const OURS: &str = "built-in";
const EARLIER: &str = "the other build";
const PEER: &str = "HAProxy";
const DEFAULTS: &str =
    "defaults\n mode http\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n";

/// Applies two instances behind a built-in balancer with these extra fields, using this binary.
fn stack(binary: &str, fields: &str) -> Project {
    let project = stacks::project(&format!(
        "[service.web]\ncommand = [\"{}\", \"-db\", \"-f\", \"origin.cfg\"]\n\
         instances = 2\nport = \"auto\"\n\
         [balancer.edge]\nkind = \"builtin\"\nlisten = \"127.0.0.1:0\"\n{fields}\n\
         [route.web]\nservice = \"web\"\nbalancers = [\"edge\"]\n",
        servers::program("haproxy").display()
    ));
    let origin = "frontend origin\n bind \"127.0.0.1:$PORT\"\n \
                  http-request return status 200 content-type text/plain string hello\n";
    project.write("origin.cfg", &format!("global\n nbthread 1\n maxconn 1000\n{DEFAULTS}{origin}"));
    meter::cost(&stacks::command(&project, binary, "apply --yes"));
    project
}

/// `before` is a build whose balancer does not count traffic.
pub fn run(report: &mut Report, peers: bool, before: Option<&Path>) {
    heading("Requests over 64 connections, to two instances that answer at once");
    let (project, logging) = (stack(BINARY, ""), stack(BINARY, "access_log = true"));
    let earlier = before.map(|binary| stack(&binary.canonicalize().unwrap().to_string_lossy(), ""));
    let (port, _held) = http::fixed_ports();
    let mut balancers =
        vec![(OURS, project.balancers()[0]), ("with its access log", logging.balancers()[0])];
    balancers.extend(earlier.iter().map(|project| (EARLIER, project.balancers()[0])));
    balancers.extend(peers.then(|| (PEER, (haproxy(&project, port), port))));

    let mut rates = BTreeMap::<_, Vec<_>>::new();
    for _ in 0..ROUNDS {
        fastrand::shuffle(&mut balancers);
        for &(name, (_, port)) in &balancers {
            rates.entry(name).or_default().push(wrk(&project, port));
        }
    }
    balancers.sort_unstable();
    for (name, (pid, _)) in balancers {
        let rates = Samples::new(Unit::PerSecond, rates[name].clone());
        figure(name, format_args!("{rates}, {}", Unit::Bytes.show(meter::resident(pid))));
    }
    // The machine's speed drifts, so each round is compared on its own.
    for (name, least) in [(PEER, 0.7), (EARLIER, 0.97)] {
        let Some(theirs) = rates.get(name) else { continue };
        let ratios = Samples::new(Unit::Times, rates[OURS].iter().zip(theirs).map(|(a, b)| a / b));
        figure(&format!("over {name}, by round"), &ratios);
        let label = format!("requests a second over those of {name}");
        report.check(&label, Unit::Times, ratios.median(), AtLeast(least));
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
    let said = servers::tool(project, "wrk", &["-t1", "-c64", "-d1s", &url]).unwrap();
    assert!(!said.contains("errors") && !said.contains("Non-2xx"), "{said}");
    said.lines().find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok()).unwrap()
}
