//! Deploys from the console.

use super::open;
use crate::{
    deploys::{migrations, releases, shop},
    harness::{Project, processes, wait_until},
    tasks::MIGRATE,
    variables::run_as,
};

#[test]
fn the_console_sets_a_variable_rolls_back_a_failed_deploy_and_resets_overrides() {
    let project = shop();
    run_as(&project, "ana", "scale web 2").exits(0);
    let mut console = open(&project);
    console.shows(&["release=1"]);
    console.shows(&["service.web", "in sync ~"]);
    console.press(":status\r");
    console.shows(&["set live: service.web instances = 2", "(ana@"]);
    console.press("\x1b");
    console.no_longer_shows("set live: ");

    console.press("v4\r");
    console.shows(&["Set release to 4?"]);
    console.shows(&["service.web, since var.release changes"]);
    console.shows(&["run     task.migrate"]);
    console.press("y");
    console.shows(&["U to undo"]);
    assert_eq!(releases(&project), "441");
    console.press("U");
    console.shows(&["Roll back set"]);
    console.shows(&["not run again"]);
    console.press("y");
    console.shows(&["rollback: set", "rolled back"]);
    assert_eq!([releases(&project), migrations(&project)], ["111", "14"]);

    console.press(":apply --var release=2 --reset\r");
    console.shows(&["Apply 4 steps?"]);
    console.press("y");
    console.shows(&["apply: 1 ran"]);
    assert_eq!(releases(&project), "2222");

    console.press(":run web -- sh -c 'echo release $(cat greeting); exit 3'\r");
    console.shows(&["Exited with status 3"]);
    console.shows(&["release 2"]);
    console.press("\r");
    console.shows(&["failed (exit status: 3)"]);
}

#[test]
fn another_operators_task_is_followed_live_and_resolved_once_interrupted() {
    let project = Project::applied(MIGRATE);
    let mut console = open(&project);
    project.write("hold", "");
    let apply = project.start("apply --yes --var release=2");
    console.shows(&["step one of 2"]);
    console.press("l");
    console.shows(&["step one of 1"]);
    console.press("d");
    console.no_longer_shows("--- run by");
    processes::kill(apply.pid());
    apply.finish();
    console.shows(&["undecided"]);
    console.press("\r");
    console.shows(&["Did task.migrate complete?"]);
    console.press("2");
    console.shows(&["still active"]);
    project.remove("hold");
    wait_until("it has ended", || !project.run("status").out.contains("still active"));
    console.press("\r");
    console.shows(&["Did task.migrate complete?"]);
    console.press("2");
    console.shows(&["counts as not run"]);
    console.shows(&["t run now"]);
    console.press("t");
    console.shows(&["Run task.migrate?"]);
    console.press("y");
    wait_until("its dependent follows", || project.read("after").unwrap() == "2");
    assert_eq!(project.read("ran").unwrap(), "1\n2\n2\n");
}
