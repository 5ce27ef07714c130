//! Two operators working concurrently.

use serde_json::json;

use super::{open, open_with};
use crate::{
    harness::{Project, Terminal, api::Api, processes, wait_until},
    scaling::SLEEPERS,
};

fn operators(project: &Project) -> [Terminal; 2] {
    ["day", "night"].map(|name| open_with(project, &[], &[("TRUEUP_ACTOR", name)]))
}

#[test]
fn two_consoles_that_change_one_count_are_shown_base_mine_and_theirs() {
    let project = Project::applied(SLEEPERS);
    let [mut day, mut night] = operators(&project);
    for (base, choice, settled) in [(1, "t", 2), (2, "m", 5), (5, "b", 9)] {
        for console in [&day, &night] {
            console.shows(&["▸ service.web", &format!("{base}/{base}")]);
        }
        day.press("+++");
        day.shows(&["+ create", &format!("service.web[{}]", base + 2)]);
        night.press("+\r");
        day.shows(&["✓ scale", &format!("{base} → {}", base + 1), "night"]);
        day.press("\r");
        day.shows(&["night@", "changed service.web"]);
        for (side, count) in [("base ", base), ("mine ", base + 3), ("theirs ", base + 1)] {
            day.shows(&[side, &format!(" {count} ")]);
        }
        assert_eq!(project.record("web")["spec"]["instances"], base + 1);
        day.press(choice);
        day.no_longer_shows("Conflict on");
        night.shows(&["▸ service.web", &format!("{settled}/{settled}"), "in sync"]);
        day.no_longer_shows("x cancel");
        night.no_longer_shows("x cancel");
    }
    assert_eq!(project.running("sleep").len(), 9);
}

#[test]
fn a_count_change_merges_with_a_concurrent_change_to_another_field() {
    let project = Project::applied(SLEEPERS);
    let [mut day, mut night] = operators(&project);
    day.press("s3");
    day.shows(&["+ create", "service.web[2]"]);
    night.press(":set web env.MODE=prod\r");
    night.shows(&["set: service.web env.MODE"]);
    day.press("\r+\r+\r");
    night.shows(&["▸ service.web", "5/5", "in sync"]);
    assert_eq!(project.record("web")["spec"]["env"], json!({"MODE": "prod"}));
}

/// An editor that prints the file, then runs each typed line on it as a `sed` script, until an
/// empty line.
const EDITOR: &str = r#"cat "$1"; echo "editing $(wc -l <"$1") lines"
while read -r script && [ "$script" ]; do sed -i "$script" "$1"; done"#;

#[test]
fn an_edit_survives_validation_errors_and_concurrent_changes() {
    let project = Project::applied(&format!("{SLEEPERS}annotation = 'base'"));
    project.write("editor", EDITOR);
    let mut console = open_with(&project, &[], &[("EDITOR", "sh editor")]);
    console.press("e");
    console.shows(&["editing 7 lines"]);
    console.press("s/base/mine/\r$a instanses = 2\r\r");
    console.shows(&["ERROR line 10", "did you mean `instances`?"]);
    console.shows(&["editing 10 lines"]);
    project.run("set web annotation=theirs stop_timeout=3s").exits(0);
    console.press("s/instanses = 2/log_limit = '1 MiB'/\r\r");
    console.shows(&["Conflict on service.web"]);
    console.shows(&["your log_limit; their stop_timeout"]);
    console.press("m");
    console.shows(&["set: service.web annotation, log_limit"]);
    let spec = &project.record("web")["spec"];
    assert_eq!(
        [&spec["annotation"], &spec["stop_timeout"], &spec["log_limit"]],
        ["mine", "3s", "1 MiB"]
    );
    wait_until("the draft is gone", || project.files_under(".trueup/drafts").is_empty());
}

#[test]
fn an_uncommitted_edit_survives_a_console_crash() {
    let project = Project::applied(&format!("{SLEEPERS}annotation = 'base'"));
    project.write("editor", EDITOR);
    let env = [("EDITOR", "sh editor")];
    let mut first = open_with(&project, &[], &env);
    first.press("e");
    first.shows(&["editing 7 lines"]);
    first.press("s/base/mine/\r");
    let is_typed = |draft: &Vec<u8>| String::from_utf8_lossy(draft).contains("mine");
    wait_until("it is saved", || project.files_under(".trueup/drafts").values().any(is_typed));
    processes::kill(first.pid());

    let mut second = open_with(&project, &[], &env);
    second.press("e");
    second.shows(&["editing 8 lines"]);
    second.press("s/mine/mine too/\r\r");
    second.shows(&["set: service.web annotation"]);
    assert_eq!(project.record("web")["spec"]["annotation"], "mine too");
}

#[test]
fn concurrent_increments_offer_to_apply_both() {
    let project = Project::applied(SLEEPERS);
    let mut console = open(&project);
    console.press("+");
    console.shows(&["staged"]);
    project.run("scale web +1").exits(0);
    console.press("\r");
    console.shows(&["b Both changes: 3"]);
}

#[test]
fn a_console_cancels_a_commands_operation_and_the_command_reports_it() {
    let api = Api::start();
    let project = Project::applied(&api.manifest_with_long_timeout(&["a", "slow"]));
    api.content().held = Some("get /slow");
    let (refresh, [mut day, _]) = (project.start("refresh"), operators(&project));
    day.shows(&["reading", "http.slow"]);
    day.press("x");
    day.shows(&["Cancel ", "'s refresh?"]);
    day.press("y");
    refresh.finish().exits(1).says("from a console");
    day.shows(&["- refresh cancelled"]);
}

#[test]
fn a_read_only_console_follows_the_others_and_writes_nothing() {
    let project = Project::new("[file.a]\npath = 'a'\ncontent = ''");
    let (mut reader, mut writer) = (open_with(&project, &["--read-only"], &[]), open(&project));
    writer.press("a");
    writer.shows(&["Apply 1 step?"]);
    writer.press("y");
    writer.shows(&["apply: 1 created"]);
    reader.shows(&["▸ file.a", "in sync"]);
    project.remove("a");
    let before = project.export();
    reader.press("Dyrcy:set a content=b\r");
    reader.shows(&["read-only", "set or unset fields"]);
    reader.press("C");
    reader.shows(&["check:", "1 drifted"]);
    assert_eq!((project.export(), project.read("a")), (before, None));
    project.run("--read-only status").exits(2).says("only to the console");
}
