//! Measures trueup and OpenTofu with the same provider, and the console on a stack with aws.

use serde_json::json;

use crate::{
    files::{Runs, VERBS, assert_created, with_tofu},
    harness::{BINARY, Project, providers},
    meter::{self, Cost},
    report::{
        Bound::{AtLeast, AtMost},
        Report, Samples, Unit, figure, heading,
    },
    screen::Screen,
    stacks::{self, with_commas},
};

/// How many times as fast as OpenTofu each of [`VERBS`] is to be.
const TARGETS: [f64; 3] = [5.0, 20.0, 10.0];
const CONSOLE_RECORDS: usize = 100;

pub fn run(report: &mut Report, peers: bool) {
    // Deleting files keeps the disk busy for a while, so the projects are deleted only at the end.
    let mut kept = Vec::new();
    for (count, own_rounds, their_rounds) in [(1000, 7, 3), (10_000, 3, 1)] {
        let name = with_commas(count);
        heading(&format!("{name} resources of the local provider"));
        let (mut ours, mut theirs) = (Runs::default(), Runs::default());
        for round in 0..own_rounds {
            let [own, other] = [folder(), folder()];
            ours.add(with_trueup(&own, count));
            if peers && round < their_rounds {
                theirs.add(with_tofu(&other, count));
            }
            kept.extend([own, other]);
        }
        ours.show("trueup");
        theirs.show("OpenTofu");
        for (at, times) in TARGETS.into_iter().enumerate().filter(|_| peers) {
            let (verb, both) = (VERBS[at], [&theirs.0[at], &ours.0[at]]);
            let label = format!("OpenTofu's {verb} of {name} over trueup's");
            report.ratio(&label, both.map(|it| meter::seconds(it)).each_ref(), AtLeast(times));
            let label = format!("memory of {verb} of {name} over OpenTofu's");
            report.ratio(&label, [&meter::memory(both[1]), &meter::memory(both[0])], AtMost(0.25));
        }
    }
    with_aws(report);
}

fn folder() -> Project {
    let mut project = stacks::folder();
    providers::offline(&mut project);
    project
}

fn trueup(project: &Project, line: &str) -> Cost {
    meter::sync_disk();
    meter::cost(stacks::command(project, BINARY, line).envs(&project.env))
}

fn with_trueup(project: &Project, count: usize) -> [Cost; 3] {
    let resource = |[name, path, content]: [String; 3]| {
        providers::resource(&name, "local_file", &json!({ "filename": path, "content": content }))
    };
    let resources: String = stacks::files(count).map(resource).collect();
    project.write("trueup.toml", &(providers::table("local", &json!({})) + &resources));
    // Like `tofu init`, this pins the provider.
    trueup(project, "explain local");
    let costs = ["apply --yes", "plan --check", "refresh"].map(|line| trueup(project, line));
    assert_created(project, count);
    costs
}

fn with_aws(report: &mut Report) {
    heading("The console on 100 parameters of the aws provider, and on 100 files");
    let (aws, files) = (folder(), stacks::applied(&stacks::manifest_of_files(CONSOLE_RECORDS)));
    let (_, config, _reserved) = providers::moto(&aws);
    let parameter = |[name, path, value]: [String; 3]| {
        providers::resource(
            &name,
            "aws_ssm_parameter",
            &json!({ "name": format!("/{path}"), "type": "String", "value": value }),
        )
    };
    let parameters: String = stacks::files(CONSOLE_RECORDS).map(parameter).collect();
    aws.write("trueup.toml", &(providers::table("aws", &config) + &parameters));
    trueup(&aws, "apply --yes");
    let open = |project| {
        Screen::open(stacks::command(project, BINARY, "").envs(&aws.env), |it| {
            it.contains("100 in sync")
        })
        .1
    };
    let rounds: Vec<_> = (0..21).map(|_| [open(&aws), open(&files)]).collect();
    let frames = [0, 1].map(|at| Samples::new(Unit::Seconds, rounds.iter().map(|it| it[at])));
    figure("first full frame with aws", &frames[0]);
    figure("first full frame with files", &frames[1]);
    report.ratio("the first frame with aws over that with files", frames.each_ref(), AtMost(1.5));
    let plans: Vec<_> = (0..7).map(|_| trueup(&aws, "plan --check")).collect();
    figure("a plan with aws and nothing to do", meter::seconds(&plans));
}
