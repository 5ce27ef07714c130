//! Scales and updates one container service, with trueup and with Docker Compose in turn.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use crate::{
    harness::{
        BINARY,
        docker::{Docker, sample_web},
        http, servers, wait_until,
    },
    report::{Bound::AtMost, Report, Samples, Unit, figure, heading},
    stacks,
};

const ROUNDS: usize = 7;
const MANY: usize = 20;
const CLIENTS: usize = 4;
const PAUSE: Duration = Duration::from_millis(10);

trait Tool {
    /// Returns once that many containers serve requests.
    fn scale(&self, count: usize);

    /// Changes the image of the service that `port` reaches.
    fn update(&self, tag: usize);

    fn port(&self) -> u16;
}

struct Trueup<'a>(&'a Docker, u16);

impl<'a> Trueup<'a> {
    fn start(project: &'a Docker) -> Self {
        project.set_manifest(&format!(
            "[vars]\ntag = '1'\n[service.web]\nimage = 'IMAGE:${{{{ var.tag }}}}'\n{}\
             [balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:0'\n[route.shop]\nservice = 'web'\nbalancers = ['edge']",
            sample_web()
        ));
        project.run("apply --yes").exits(0);
        Self(project, project.balancers()[0].1)
    }
}

impl Tool for Trueup<'_> {
    fn scale(&self, count: usize) {
        self.0.run(&format!("scale web {count}")).exits(0);
    }

    fn update(&self, tag: usize) {
        self.0.run(&format!("apply --yes --var tag={tag}")).exits(0);
    }

    fn port(&self) -> u16 {
        self.1
    }
}

/// Compose cannot scale a service that has a fixed port, so it gets two services.
struct Compose<'a>(&'a Docker, u16);

impl<'a> Compose<'a> {
    fn start(project: &'a Docker, port: u16) -> Self {
        let name = &project.name;
        let service = |tag: &str, port: &str| {
            format!(
                "{{ image: '{name}:{tag}', init: true, command: [/trueup, sample, web], ports: ['127.0.0.1:{port}:8000'], \
                 environment: {{ HOST: 0.0.0.0, PORT: 8000 }}, volumes: ['{BINARY}:/trueup:ro', '/lib:/lib:ro', '/lib64:/lib64:ro'] }}"
            )
        };
        let (many, one) = (service("1", ""), service("${TAG:-1}", &port.to_string()));
        project.write(
            "compose.yaml",
            &format!("name: {name}\nservices:\n  many: {many}\n  one: {one}\n"),
        );
        let compose = Self(project, port);
        compose.run("up -d");
        compose
    }

    fn run(&self, line: &str) {
        servers::tool(self.0, "docker-compose", &line.split(' ').collect::<Vec<_>>()).unwrap();
    }
}

impl Tool for Compose<'_> {
    /// Compose returns when the containers have started, without a check, which is in its favour.
    fn scale(&self, count: usize) {
        self.run(&format!("up -d --no-recreate --scale many={count} many"));
    }

    fn update(&self, tag: usize) {
        self.0.write(".env", &format!("TAG={tag}"));
        self.run("up -d one");
    }

    fn port(&self) -> u16 {
        self.1
    }
}

impl Drop for Compose<'_> {
    fn drop(&mut self) {
        self.run("down");
    }
}

fn is_served(port: u16) -> bool {
    http::get(port, "/").is_ok_and(|reply| reply.status() == 200)
}

fn time_to_scale(tool: &dyn Tool) -> f64 {
    let began = Instant::now();
    tool.scale(MANY);
    let seconds = began.elapsed().as_secs_f64();
    tool.scale(1);
    thread::sleep(Duration::from_secs(1));
    seconds
}

fn failed_during_update(tool: &dyn Tool, tag: usize) -> f64 {
    let (at, over) = (tool.port(), AtomicBool::new(false));
    let send = || {
        let mut failed = 0.0;
        while !over.load(SeqCst) {
            failed += f64::from(!is_served(at));
            thread::sleep(PAUSE);
        }
        failed
    };
    wait_until("the service answers", || is_served(at));
    thread::scope(|scope| {
        let clients = [(); CLIENTS].map(|()| scope.spawn(send));
        tool.update(tag);
        wait_until("the service answers", || is_served(at));
        over.store(true, SeqCst);
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    })
}

pub fn run(report: &mut Report, peers: bool) {
    heading("From 1 to 20 containers, and an update of one under load");
    let (project, (port, _reserved)) = (Docker::around(stacks::folder(), ""), http::fixed_ports());
    project.image("2", "two", &[]);
    let (ours, theirs) = (Trueup::start(&project), peers.then(|| Compose::start(&project, port)));
    let mut tools: Vec<(_, &dyn Tool, _, _)> = vec![("trueup", &ours, Vec::new(), Vec::new())];
    if let Some(theirs) = &theirs {
        tools.push(("Compose", theirs, Vec::new(), Vec::new()));
    }
    for round in 0..ROUNDS {
        for (_, tool, times, failures) in &mut tools {
            times.push(time_to_scale(*tool));
            failures.push(failed_during_update(*tool, 2 - round % 2));
        }
    }
    let mut all = Vec::new();
    for (name, _, times, failures) in tools {
        let (times, failures) =
            (Samples::new(Unit::Seconds, times), Samples::new(Unit::Count, failures));
        figure(&format!("{name} up"), &times);
        figure(&format!("{name}, failed requests in an update"), &failures);
        all.push((times, failures));
    }
    report.check(
        "failed requests in trueup's worst update",
        Unit::Count,
        all[0].1.percentile(100),
        AtMost(0.0),
    );
    if let [(ours, _), (theirs, _)] = &all[..] {
        report.ratio("trueup's time to scale over Compose's", [ours, theirs], AtMost(1.0));
    }
}
