//! Measures the built-in balancer, HAProxy, Caddy and Traefik with wrk, with and without TLS.

use std::{collections::BTreeMap, path::Path, time::Duration};

use crate::{
    harness::{BINARY, Project, http, servers, tls},
    meter,
    proxies::{self, HAPROXY_DEFAULTS, Ports},
    report::{Bound::AtLeast, Report, Samples, Unit, figure, heading},
    stacks,
};

const ROUNDS: usize = 21;
const OURS: &str = "built-in";
const EARLIER: &str = "the other build";
/// The least share of each one's requests a second that is wanted, without TLS and with it.
const TARGETS: [(&str, [f64; 2]); 4] =
    [("HAProxy", [0.95, 0.9]), ("Caddy", [1.0; 2]), ("Traefik", [1.0; 2]), (EARLIER, [0.97; 2])];

struct Contender {
    name: &'static str,
    pid: i32,
    port: u16,
    uses_tls: bool,
}

/// Applies two instances behind a built-in balancer, using this binary. `fields` are the balancer's.
fn stack(binary: &str, fields: &str) -> Project {
    let project = stacks::project(&format!(
        "[service.web]\ncommand = [\"{}\", \"-db\", \"-f\", \"origin.cfg\"]\n\
         instances = 2\nport = \"auto\"\n\
         [route.web]\nservice = \"web\"\nbalancers = [\"edge\"]\n\
         [balancer.edge]\nkind = \"builtin\"\nlisten = \"127.0.0.1:0\"\n{fields}\n",
        servers::program("haproxy").display()
    ));
    let origin = "frontend origin\n bind \"127.0.0.1:$PORT\"\n \
                  http-request return status 200 content-type text/plain string hello\n";
    project.write(
        "origin.cfg",
        &format!("global\n nbthread 1\n maxconn 2000\n{HAPROXY_DEFAULTS}{origin}"),
    );
    servers::certificates(&project, &["localhost"]);
    meter::cost(&stacks::command(&project, binary, "apply --yes"));
    project
}

/// `before` is another build, whose balancer is measured without TLS.
pub fn run(report: &mut Report, peers: bool, before: Option<&Path>) {
    let secure = "tls_listen = \"127.0.0.1:0\"\n[route.secure]\nservice = \"web\"\nbalancers = [\"edge\"]\n\
                  host = \"localhost\"\ntls = { cert = \"localhost.pem\", key = \"localhost.key\" }";
    let (project, logging) = (stack(BINARY, secure), stack(BINARY, "access_log = true"));
    let earlier = before.map(|binary| stack(&binary.canonicalize().unwrap().to_string_lossy(), ""));
    let plain = |name, (pid, port)| Contender { name, pid, port, uses_tls: false };
    let both = |name, pid, Ports { plain, tls }| {
        [(plain, false), (tls, true)].map(|(port, uses_tls)| Contender {
            name,
            pid,
            port,
            uses_tls,
        })
    };
    let (pid, port) = project.balancers()[0];
    let mut all = Vec::from(both(OURS, pid, Ports { plain: port, tls: tls::port(&project) }));
    all.push(plain("with its access log", logging.balancers()[0]));
    all.extend(earlier.iter().map(|project| plain(EARLIER, project.balancers()[0])));
    let mut reserved = Vec::new();
    for (name, start) in proxies::ALL.into_iter().filter(|_| peers) {
        let (first, held) = http::fixed_ports();
        let ports = Ports { plain: first, tls: first + 1 };
        all.extend(both(name, start(&project, ports), ports));
        reserved.push(held);
    }

    let mut results = BTreeMap::<_, Vec<_>>::new();
    for _ in 0..ROUNDS {
        fastrand::shuffle(&mut all);
        for it in &all {
            results.entry((it.uses_tls, it.name)).or_default().push(wrk(&project, it));
        }
    }
    all.sort_by_key(|it| it.name);
    for (uses_tls, title) in [(false, "plain HTTP"), (true, "TLS")] {
        heading(&format!(
            "Requests over 64 connections with {title}, to two instances that answer at once"
        ));
        let rates = |name| Some(results.get(&(uses_tls, name))?.iter().map(|it: &(f64, f64)| it.0));
        for Contender { name, pid, .. } in all.iter().filter(|it| it.uses_tls == uses_tls) {
            let rate = Samples::new(Unit::PerSecond, rates(name).unwrap());
            let p99 =
                Samples::new(Unit::Seconds, results[&(uses_tls, *name)].iter().map(|it| it.1));
            let [p99, memory] =
                [Unit::Seconds.show(p99.median()), Unit::Bytes.show(meter::resident(*pid))];
            figure(name, format_args!("{rate}, p99 {p99}, {memory}"));
        }
        // The machine's speed drifts, so each round is compared on its own.
        for (name, least) in TARGETS {
            let Some(theirs) = rates(name) else { continue };
            let ratios =
                Samples::new(Unit::Times, rates(OURS).unwrap().zip(theirs).map(|(a, b)| a / b));
            figure(&format!("over {name}, by round"), &ratios);
            let label = format!("requests a second with {title} over those of {name}");
            report.check(
                &label,
                Unit::Times,
                ratios.median(),
                AtLeast(least[usize::from(uses_tls)]),
            );
        }
    }
}

/// Returns the requests a second, and the p99 latency in seconds.
fn wrk(project: &Project, &Contender { port, uses_tls, .. }: &Contender) -> (f64, f64) {
    let origin = if uses_tls { "https://localhost" } else { "http://127.0.0.1" };
    let url = format!("{origin}:{port}/");
    let said = servers::tool(project, "wrk", &["-t1", "-c64", "-d2s", "--latency", &url]).unwrap();
    assert!(!said.contains("errors") && !said.contains("Non-2xx"), "{said}");
    let after =
        |label| said.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap().trim();
    let (number, unit) = after("99%").split_at(after("99%").find(char::is_alphabetic).unwrap());
    let unit: Duration = humantime::parse_duration(&format!("1{unit}")).unwrap();
    (after("Requests/sec:").parse().unwrap(), number.parse::<f64>().unwrap() * unit.as_secs_f64())
}
