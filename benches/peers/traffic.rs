//! Deploys bad and good releases under wrk, and takes an autoscaled service through a step in the
//! load.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::{
    harness::{BINARY, Project, servers, wait_until},
    report::{Bound::AtMost, Report, Samples, Unit, figure, heading},
    stacks,
};

const ROUNDS: usize = 5;
const SHOP: &str = r#"
[vars]
release = "2"
[balancer.edge]
kind = "builtin"
listen = "127.0.0.1:0"
[route.shop]
service = "web"
balancers = ["edge"]
[service.web]
command = ["BINARY", "sample", "web", "--release", "${{ var.release }}"]
port = "auto"
health = { http = "/health" }
"#;

fn shop(fields: &str) -> Project {
    stacks::applied(&(SHOP.replace("BINARY", BINARY) + fields))
}

/// Returns how many requests wrk sent, and how many of them failed.
fn wrk(project: &Project, connections: u32, seconds: u32) -> (u32, u32) {
    let url = format!("http://127.0.0.1:{}/", project.balancers()[0].1);
    let arguments = ["-t1", &format!("-c{connections}"), &format!("-d{seconds}s"), &url];
    let said = servers::tool(project, "wrk", &arguments).unwrap();
    let numbers = |mark: &str| -> Vec<u32> {
        let words =
            said.lines().filter(|line| line.contains(mark)).flat_map(|it| it.split([' ', ',']));
        words.filter_map(|word| word.parse().ok()).collect()
    };
    (
        numbers("requests in")[0],
        [numbers("Non-2xx"), numbers("Socket errors")].concat().iter().sum(),
    )
}

/// Deploys a release under wrk. Returns the exit code, the seconds that it took, and the number of
/// failed requests.
fn deploy_under_load(project: &Project, release: usize) -> (Option<i32>, f64, u32) {
    thread::scope(|scope| {
        let load = scope.spawn(|| wrk(project, 16, 10));
        thread::sleep(Duration::from_secs(2));
        let (code, took) = deploy(project, release);
        assert!(!load.is_finished(), "the rollout outlasted the load");
        (code, took, load.join().unwrap().1)
    })
}

fn deploy(project: &Project, release: usize) -> (Option<i32>, f64) {
    let began = Instant::now();
    (
        project.run(&format!("apply --yes --var release={release}")).code,
        began.elapsed().as_secs_f64(),
    )
}

fn rollouts(report: &mut Report) {
    heading("Rollouts of 10 instances with the default settings, under `wrk -t1 -c16`");
    let project = shop("instances = 10");
    let (mut bad, mut good, mut idle, mut failed) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let (mut replaced, mut lost) = (0, 0);
    for round in 0..ROUNDS {
        let pids = project.pids();
        let (code, took, failures) = deploy_under_load(&project, 3);
        assert_eq!(code, Some(1), "the bad release was not stopped");
        replaced += project.pids().iter().map(|pid| u32::from(!pids.contains(pid))).sum::<u32>();
        bad.push(took);
        failed.push(failures);

        let (code, took, failures) = deploy_under_load(&project, 10 + round);
        assert_eq!(code, Some(0), "a good release was stopped");
        good.push(took);
        lost += failures;

        thread::sleep(Duration::from_secs(4));
        idle.push(deploy(&project, 20 + round).1);
    }
    figure("a bad release is stopped after", Samples::new(Unit::Seconds, bad));
    figure("requests that it failed, by round", format_args!("{failed:?}"));
    figure("a good release", Samples::new(Unit::Seconds, good));
    figure("a good release, with no traffic", Samples::new(Unit::Seconds, idle));
    report.check(
        "old instances replaced by bad releases",
        Unit::Count,
        replaced.into(),
        AtMost(0.0),
    );
    report.check("requests failed during good releases", Unit::Count, lost.into(), AtMost(0.0));
}

fn load_step(report: &mut Report) {
    heading("An autoscaled service: one connection throughout, and 15 more for 30 s");
    let project = shop(
        "min_instances = 2\nmax_instances = 20\nautoscale = { requests = 200, down_after = '10s' }",
    );
    let count = || project.record("web")["spec"]["instances"].as_u64().unwrap();
    let loads = thread::scope(|scope| {
        let base = scope.spawn(|| wrk(&project, 1, 90));
        thread::sleep(Duration::from_secs(10));
        let (step, began) = (scope.spawn(|| wrk(&project, 15, 30)), Instant::now());
        let mut last = count();
        wait_until("the count is back", || {
            thread::sleep(Duration::from_millis(200));
            let now = count();
            if now != last {
                figure(
                    &format!("{:.0?} after the step", began.elapsed()),
                    format_args!("{last} → {now}"),
                );
            }
            last = now;
            step.is_finished() && now == 2
        });
        assert!(!base.is_finished(), "the count came down after the load");
        [base, step].map(|load| load.join().unwrap())
    });
    figure("requests", loads.iter().map(|it| it.0).sum::<u32>());
    let failed: u32 = loads.iter().map(|it| it.1).sum();
    report.check("failed requests", Unit::Count, failed.into(), AtMost(0.0));
}

pub fn run(report: &mut Report) {
    rollouts(report);
    load_step(report);
}
