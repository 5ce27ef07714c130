//! Measures how the agent's cost grows with more routes, or a longer dependency chain of services.

use std::{fmt::Write, thread::sleep};

use crate::{
    harness::{BINARY, Project},
    meter,
    report::{Bound::AtMost, Report, Samples, Unit, figure, heading},
    stacks,
    supervision::{IDLE_FOR, WARM_UP},
};

const ROUNDS: usize = 9;

fn web() -> String {
    format!("[service.web]\ncommand = [{BINARY:?}, \"sample\", \"web\"]\nport = \"auto\"\n")
}

/// Times scaling from 1 to 2 instances.
fn scale(project: &Project) -> Samples {
    let round = |_| {
        let cost = stacks::trueup(project, "scale web 2");
        stacks::trueup(project, "scale web 1");
        cost.seconds
    };
    Samples::new(Unit::Seconds, (0..ROUNDS).map(round))
}

fn routes(report: &mut Report) {
    heading("Routes to one service, on one built-in balancer");
    for count in [100, 500, 1000] {
        let mut manifest =
            web() + "[balancer.edge]\nkind = \"builtin\"\nlisten = \"127.0.0.1:0\"\n";
        for at in 0..count {
            let _ = writeln!(
                manifest,
                "[route.r{at}]\nservice = \"web\"\nbalancers = [\"edge\"]\nhost = \"h{at}.test\""
            );
        }
        let project = stacks::applied(&manifest);
        let agent = project.agent().unwrap();
        sleep(WARM_UP);
        let (load, files) = (meter::load(&[agent], IDLE_FOR), meter::open_files(agent));
        let label = format!("idle with {}", stacks::with_commas(count));
        report.check(&label, Unit::Core, load, AtMost(0.01));
        figure("its open files", files);
        figure("scale, 1 to 2", scale(&project));
    }
}

fn chain(report: &mut Report) {
    heading("Services with no instances, each depending on the one before");
    let measure = |count: usize| {
        let mut manifest = web();
        for at in 0..count {
            let before =
                at.checked_sub(1).map(|it| format!("\"service.s{it}\"")).unwrap_or_default();
            let _ = writeln!(
                manifest,
                "[service.s{at}]\ncommand = \"true\"\ninstances = 0\ndepends_on = [{before}]"
            );
        }
        let project = stacks::applied(&manifest);
        let used = meter::cpu_time(&[project.agent().unwrap()]).as_secs_f64();
        let count = stacks::with_commas(count);
        figure(&format!("the agent's CPU time to apply {count}"), Unit::Seconds.show(used));
        figure("scale of another service, 1 to 2", scale(&project));
        used
    };
    let [few, _, many] = [100, 200, 1000].map(measure);
    report.check("CPU time at 1,000 over 100", Unit::Times, many / few, AtMost(12.0));
}

pub fn run(report: &mut Report) {
    routes(report);
    chain(report);
}
