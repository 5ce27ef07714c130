//! An operator's walk through `trueup demo`.

use std::{collections::BTreeSet, fs, path::PathBuf};

use crate::harness::{
    Project, Terminal, http,
    load::Load,
    processes::{self, Signal},
    wait_until,
};

struct Demo {
    console: Terminal,
    folder: PathBuf,
    /// Only contains the demo's folder, and kills any processes that a failing test leaves.
    project: Project,
}

impl Demo {
    fn start() -> Self {
        let project = Project::new("");
        let console = Terminal::open(&project, &["demo"], &[]);
        console.shows(&["route.shop", "2/2 balancers", "in sync"]);
        let folder =
            console.shows(&["cd ", "trueup-demo-"]).split_whitespace().nth(1).unwrap().into();
        Self { console, folder, project }
    }

    fn web_servers(&self) -> usize {
        self.project.running("./trueup sample web").len()
    }

    fn assert_nothing_is_left(&self) {
        assert_eq!(processes::within(self.project.outer()), BTreeSet::new());
        assert_eq!(
            fs::read_dir(self.project.outer()).unwrap().count(),
            1,
            "only the project's own folder"
        );
    }
}

/// Returns the counts that the progress bar showed.
fn counts(frames: &[String]) -> BTreeSet<u32> {
    let bars =
        frames.iter().flat_map(|frame| frame.lines()).filter_map(|line| line.split_once("█░"));
    bars.filter_map(|(_, figures)| {
        figures.trim_start_matches(['░', ' ']).split('/').next()?.parse().ok()
    })
    .collect()
}

#[test]
fn an_operator_scales_refreshes_and_reconciles_a_real_stack() {
    let mut demo = Demo::start();

    // Three live panes.
    demo.console.shows(&["1 Desired", "2 Steps"]);
    demo.console.shows(&["3 Reconcile"]);
    demo.console.shows(&["✓ apply 309 created"]);
    let in_flight = |line: &str| line.contains("creating  http.widget-") && line.contains("ms");
    assert!(demo.console.frames().iter().any(|frame| frame.lines().any(in_flight)));
    demo.console.shows(&["▸ service.web", "3/3 ●●●", "in sync"]);
    for row in ["edge-a", "edge-b", "on all"] {
        demo.console.shows(&[row, "●", "●", "●"]);
    }

    // Scaling from the keyboard, under load.
    let header = demo.console.shows(&["curl", "curl"]);
    let ports: Vec<u16> =
        header.split("127.0.0.1:").skip(1).map(|rest| rest[..5].parse().unwrap()).collect();
    demo.console.press("++");
    demo.console.shows(&["service.web", "3/3", "→ 5"]);
    assert_eq!(demo.web_servers(), 3);
    demo.console.press("\r");
    // The load begins once the autoscaler is paused, or it would change the count too.
    demo.console.shows(&["service.web", "/5", "paused"]);
    let load = Load::on(ports.clone());
    demo.console.shows(&["✓ scale service.web 3 → 5"]);
    demo.console.shows(&["created", "service.web[", "healthy on"]);
    demo.console.shows(&["on all", "5 serving"]);
    assert_eq!(demo.web_servers(), 5);
    demo.console.press("---\r");
    demo.console.shows(&["✓ scale service.web 5 → 2"]);
    demo.console.shows(&["on all", "2 serving"]);
    assert_eq!(demo.web_servers(), 2);

    // A refresh finds changes made outside trueup.
    let greeting = demo.folder.join("site/greeting.txt");
    fs::write(&greeting, "by hand").unwrap();
    fs::remove_file(demo.folder.join("data/002.json")).unwrap();
    demo.console.frames();
    demo.console.press("r");
    demo.console.shows(&["✓ refresh", "2 drifted"]);
    let counts = counts(&demo.console.frames());
    assert!(counts.len() >= 3, "the bar showed {counts:?}");
    demo.console.shows(&["file.greeting", "content changed", "drifted"]);
    demo.console.shows(&["http.widget-002", "drifted"]);

    // A reconcile repairs it.
    demo.console.press("cj");
    demo.console.shows(&["▸ service.widgets"]);
    demo.console.shows(&["Overwrite the changes made outside trueup to file.greeting?"]);
    assert!(http::get(ports[0], "/").unwrap().body.starts_with("by hand"));
    demo.console.press("y");
    demo.console.shows(&["reconcile:", "1 created, 1 updated, 4 targets in sync"]);
    demo.console.shows(&["310 in sync"]);
    assert!(http::get(ports[1], "/").unwrap().body.starts_with("Hello from the trueup demo"));
    assert_eq!(http::get(ports[1], "/widgets/002").unwrap().status(), 200);

    // A command from another terminal appears in the console.
    demo.project.run(&format!("-C {} scale web 4", demo.folder.display())).exits(0);
    demo.console.shows(&["service.web", "4/4 ●●●●"]);
    demo.console.shows(&["✓ scale service.web 2 → 4"]);
    load.assert_none_failed();

    demo.console.press("q");
    assert_eq!(demo.console.exit_code(), 0);
    demo.assert_nothing_is_left();
}

#[test]
fn the_demo_runs_in_a_path_with_spaces_and_accents_and_quotes_it_for_the_shell() {
    let project = Project::new("");
    let parent = project.outer().join("mes données");
    fs::create_dir(&parent).unwrap();
    let mut console = Terminal::open(&project, &["demo"], &[("TMPDIR", parent.to_str().unwrap())]);
    console.shows(&["✓ apply 309 created"]);

    let words = shell_words::split(&console.shows(&["cd ", "trueup-demo-"])).unwrap();
    assert_eq!(PathBuf::from(&words[1]).parent(), Some(&*parent));

    console.press("q");
    assert_eq!(console.exit_code(), 0);
    assert_eq!(fs::read_dir(&parent).unwrap().count(), 0);
}

#[test]
fn the_demo_cleans_up_when_terminated_during_its_apply() {
    let mut demo = Demo::start();
    processes::signal(demo.console.pid(), Signal::TERM);
    assert_eq!(demo.console.exit_code(), 0);
    demo.assert_nothing_is_left();
}

#[test]
fn the_demo_cleans_up_even_when_killed() {
    let demo = Demo::start();
    processes::kill(demo.console.pid());
    demo.project.wait_until_nothing_runs();
    wait_until("its folder is gone", || !demo.folder.exists());
}

#[test]
fn a_newcomer_sees_a_bad_release_stopped_takes_it_back_and_promotes_a_good_one() {
    let mut demo = Demo::start();
    demo.console.shows(&["✓ apply 309 created"]);
    demo.console.shows(&["SERVING", "/s, no errors"]);
    demo.console.shows(&["B ", "bad release"]);
    demo.console.press("B");
    demo.console.shows(&["release 2 still serves, rollout stopped: release 3:"]);
    demo.console.shows(&["w go to cause", "F roll back web"]);
    demo.console.shows(&["✗ set var.release = 3"]);
    demo.console.press("l&cannot\r");
    demo.console.shows(&["ERROR", "cannot load the basket"]);
    demo.console.press("F");
    demo.console.shows(&["\"3\" → \"2\""]);
    demo.console.press("y");
    demo.console.shows(&["SERVING"]);

    demo.console.press("1\x1b");
    demo.console.shows(&["1 Desired", "2 Steps"]);
    demo.console.press("v4\r");
    demo.console.shows(&["\"2\" → \"4\""]);
    demo.console.press("y");
    demo.console.shows(&["web: canary of release 4"]);
    demo.console.shows(&["for the canary"]);
    assert!(!demo.console.shows(&["█░", "1/2"]).contains("left"), "nobody knows how long it waits");
    demo.console.press("P");
    demo.console.shows(&["Roll release 4 out to all of service.web?"]);
    demo.console.press("y");
    demo.console.shows(&["✓ set var.release = 4"]);
    demo.console.press("q");
    assert_eq!(demo.console.exit_code(), 0);
    demo.assert_nothing_is_left();
}

#[test]
fn the_count_follows_a_rush_of_visitors() {
    let mut demo = Demo::start();
    demo.console.shows(&["✓ apply 309 created"]);
    demo.console.shows(&["L rush"]);
    demo.console.press("L");
    wait_until("there are more instances", || demo.web_servers() > 4);
    demo.console.shows(&["L end the rush"]);
    demo.console.press("L");
    wait_until("there are few again", || demo.web_servers() <= 3);
    demo.console.press("q");
    assert_eq!(demo.console.exit_code(), 0);
}
