//! Commands that are killed or interrupted while they work.

use std::{fmt::Write, thread::sleep, time::Duration};

use crate::harness::{
    Project, Terminal, WAIT_TIMEOUT,
    api::Api,
    processes::{self, Signal},
    wait_until,
};

const ALL: usize = 200;

/// Returns files, documents and scripts in short dependency chains. A script whose create runs
/// twice leaves the file `twice`.
fn manifest(api: &Api) -> String {
    let mut manifest = String::new();
    for n in 0..ALL / 5 {
        let _ = write!(
            manifest,
            r#"
[script.s{n}]
create = 'test -e out/s{n} && touch twice; touch out/s{n}; echo "{{\"id\": {n}}}"'
read = 'test -e out/s{n} || exit 3; echo "{{\"id\": {n}}}"'
delete = 'rm out/s{n}'
[file.f{n}]
path = 'out/f{n}'
content = '${{{{ script.s{n}.id }}}}'
[file.g{n}]
path = 'out/g{n}'
content = ''
{}depends_on = ['file.f{n}']
"#,
            api.manifest(&[&format!("d{n}"), &format!("e{n}")])
        );
    }
    manifest
}

fn existing_resources(project: &Project, api: &Api) -> usize {
    std::fs::read_dir(project.root.join("out")).unwrap().count() + api.content().documents.len()
}

/// Kills the command at a random moment after `is_due` becomes true.
fn kill_when(project: &Project, line: &str, rng: &mut fastrand::Rng, is_due: impl Fn() -> bool) {
    let (mut running, began) = (project.start(line), std::time::Instant::now());
    while running.is_running() && !is_due() && began.elapsed() < WAIT_TIMEOUT {
        sleep(Duration::from_millis(1));
    }
    sleep(Duration::from_micros(rng.u64(..8000)));
    if running.is_running() {
        processes::signal(running.pid(), Signal::KILL);
    }
    running.finish();
    project.run("state verify").exits(0);
}

#[test]
fn after_sigkill_one_rerun_creates_or_deletes_every_resource_exactly_once() {
    let seed = fastrand::u64(..);
    println!("the moments come from seed {seed}");
    let (api, mut rng) = (Api::start(), fastrand::Rng::with_seed(seed));
    let project = Project::new(&manifest(&api));
    std::fs::create_dir(project.root.join("out")).unwrap();
    let count = || {
        (
            existing_resources(&project, &api),
            project.export()["resources"].as_array().unwrap().len(),
        )
    };
    for kills in [1, 1, 4] {
        for (line, goal) in [("apply --yes", ALL), ("destroy --yes", 0)] {
            // Later kills also hit the recovery from earlier ones.
            for _ in 0..kills {
                let moment = rng.usize(..=existing_resources(&project, &api).abs_diff(goal));
                kill_when(&project, line, &mut rng, || {
                    existing_resources(&project, &api).abs_diff(goal) <= moment
                });
            }
            project.run(line).exits(0);
            assert_eq!((count(), project.read("twice")), ((goal, goal), None));
            project.run("reconcile --check").exits(0);
        }
    }
    project.wait_until_nothing_runs();
}

/// The first step waits for the file `go`, and the second depends on the first.
const SLOW: &str = "[script.slow]
create = 'touch begun; while ! test -e go; do sleep 0.02; done; touch made'
read = 'test -e made || exit 3'
delete = 'rm made'
timeout = '1h'
[file.next]
path = 'next'
content = ''
depends_on = ['script.slow']
";

#[test]
fn the_first_ctrl_c_lets_steps_in_flight_finish_and_starts_no_more() {
    let project = Project::new(SLOW);
    let mut terminal = Terminal::open(&project, &["apply", "--yes"], &[]);
    wait_until("the step is in flight", || project.read("begun").is_some());
    terminal.press("\x03");
    terminal.shows(&["Ctrl-C again to exit now"]);
    project.write("go", "");
    assert_eq!(terminal.exit_code(), 1);
    assert_eq!((project.read("made").is_some(), project.read("next")), (true, None));
    assert_eq!(project.status()["steps"], serde_json::json!([]));
}

#[test]
fn the_second_ctrl_c_exits_and_the_next_run_finishes() {
    let project = Project::new(SLOW);
    let mut terminal = Terminal::open(&project, &["apply", "--yes"], &[]);
    wait_until("the step is in flight", || project.read("begun").is_some());
    terminal.press("\x03");
    terminal.shows(&["Ctrl-C again to exit now"]);
    terminal.press("\x03");
    assert_eq!(terminal.exit_code(), 130);
    project.run("refresh").exits(0);
    project.wait_until_nothing_runs();
    project.write("go", "");
    project.run("apply --yes").exits(0);
    assert!(project.read("next").is_some());
}
