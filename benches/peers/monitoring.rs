//! Measures the console and the agent while routed services get traffic.

use std::{
    fmt::Write,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use crate::{
    harness::{BINARY, Project, http::Connection},
    meter,
    report::{Bound::AtMost, Report, Samples, Unit, figure, heading},
    screen::Screen,
    stacks,
};

const KEYS: usize = 600;
const WATCHED: Duration = Duration::from_secs(30);

fn manifest(services: usize) -> String {
    let mut text = "[balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:0'\n".to_owned();
    for name in (0..services).map(|at| format!("s{at:03}")) {
        let _ = writeln!(
            text,
            "[service.{name}]\ncommand = [{BINARY:?}, 'sample', 'web']\nport = 'auto'\n\
             [route.{name}]\nservice = '{name}'\nbalancers = ['edge']\nhost = '{name}.test'"
        );
    }
    text
}

/// Sends about 200 requests a second, to each service in turn.
fn visit(port: u16, services: usize, is_over: &AtomicBool) {
    let mut connection = Connection::to(port).unwrap();
    for at in (0..services).cycle().take_while(|_| !is_over.load(Relaxed)) {
        connection.send(&format!("GET / HTTP/1.1\r\nHost: s{at:03}.test\r\n\r\n")).unwrap();
        assert_eq!(connection.receive().unwrap().status(), 200);
        thread::sleep(Duration::from_millis(4));
    }
}

/// Ends the traffic when it is dropped, even by a panic.
struct Visitors<'a>(&'a AtomicBool);

impl Drop for Visitors<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

pub fn run(report: &mut Report) {
    for services in [10, 200] {
        heading(&format!("The console and the agent, with traffic to {services} routed services"));
        let (project, is_over) = (stacks::applied(&manifest(services)), AtomicBool::new(false));
        let port = project.balancers()[0].1;
        thread::scope(|scope| {
            let _visitors = Visitors(&is_over);
            scope.spawn(|| visit(port, services, &is_over));
            measure(report, &project, services);
        });
    }
}

fn measure(report: &mut Report, project: &Project, services: usize) {
    let agent = project.agent().unwrap();
    thread::sleep(Duration::from_secs(12));
    figure("the agent, with no console", Unit::Core.show(meter::load(&[agent], WATCHED)));

    let command = stacks::command(project, BINARY, "");
    let (mut screen, took) = Screen::open(&command, |shown| shown.contains("SERVING"));
    figure("the console's first verdict", Unit::Seconds.show(took));
    thread::sleep(Duration::from_secs(5));
    let before = meter::cpu_time(&[agent]);
    let load = meter::load(&[screen.pid()], WATCHED);
    let agent_s = meter::cpu_time(&[agent]).saturating_sub(before).div_duration_f64(WATCHED);
    figure("the agent, with a console", Unit::Core.show(agent_s));
    let memory = [agent, screen.pid()].map(|pid| Unit::Bytes.show(meter::resident(pid)));
    figure("resident: the agent, and the console", memory.join(", "));
    report.check("the idle console", Unit::Core, load, AtMost(0.01));

    let keys = Samples::new(Unit::Seconds, keys_in_the_map(&mut screen, services));
    figure("key to frame, in the map", &keys);
    report.check("99% of keys", Unit::Seconds, keys.percentile(99), AtMost(0.016));
}

/// Moves the map's cursor down and up through the routes, and times each key.
fn keys_in_the_map(screen: &mut Screen, services: usize) -> Vec<f64> {
    screen.until(format!("▸s{:03}", services - 1), |screen| screen.press("5G"));
    let (up, down) =
        ((0..services - 1).rev().map(|at| ("k", at)), (1..services).map(|at| ("j", at)));
    let time = |(key, at)| {
        thread::sleep(Duration::from_millis(fastrand::u64(15..35)));
        screen.until(format!("▸s{at:03}"), |screen| screen.press(key))
    };
    up.chain(down).cycle().take(KEYS).map(time).collect()
}
