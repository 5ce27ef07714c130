//! The console in an ordinary project's folder, through a pty.

mod concurrency;
mod deploying;
mod inspecting;
mod tty;

use std::fs;

use crate::{
    harness::{Project, Terminal, api::Api, processes, wait_until},
    scaling::SLEEPERS,
};

fn open(project: &Project) -> Terminal {
    open_with(project, &[], &[])
}

/// Opens the console and waits until it has read the store.
fn open_with(project: &Project, arguments: &[&str], env: &[(&str, &str)]) -> Terminal {
    let terminal = Terminal::open(project, arguments, env);
    terminal.shows(&["q quit"]);
    terminal.no_longer_shows("Reading the state");
    terminal
}

#[test]
fn quitting_leaves_the_services_running_and_the_next_console_finds_them() {
    let project = Project::new(SLEEPERS);
    let mut console = open(&project);
    console.shows(&["Nothing has been applied yet"]);
    assert!(!project.root.join(".trueup").exists(), "looking leaves no trace");
    console.press("a");
    console.shows(&["+ create", "service.web"]);
    console.press("y");
    console.shows(&["apply: 1 created"]);
    console.shows(&["▸ service.web"]);
    console.press("++\r");
    console.shows(&["scale: service.web 1 → 3"]);
    let pids = project.running("sleep");
    console.press("q");
    assert_eq!(console.exit_code(), 0);

    processes::kill(project.agent().unwrap());
    let mut console = open(&project);
    console.shows(&["service.web", "3/3 ●●●", "in sync"]);
    console.shows(&["agent up"]);
    assert_eq!((pids.len(), project.running("sleep")), (3, pids));
    console.press("s0\r");
    console.shows(&["Scale service.web to 0?"]);
    console.press("y");
    console.shows(&["service.web", "0/0", "in sync"]);
    assert!(project.running("sleep").is_empty());
}

#[test]
fn the_console_stays_responsive_while_a_refresh_hangs_and_x_cancels_it() {
    let api = Api::start();
    let project = Project::applied(&api.manifest_with_long_timeout(&["a", "b", "c", "slow"]));
    api.content().held = Some("get /slow");
    let (mut console, onlooker) = (open(&project), open(&project));
    console.press("r");
    for terminal in [&console, &onlooker] {
        terminal.shows(&["█░", "3/4", "/s"]);
        terminal.shows(&["reading", "http.slow"]);
    }
    console.press("j");
    console.shows(&["▸ http.b"]);
    console.press("x");
    console.shows(&["refresh: cancelled, 3 read"]);
    onlooker.no_longer_shows("reading");
}

#[test]
fn an_interrupted_step_is_explained_and_resolved_in_the_console() {
    let project =
        Project::new("[script.bucket]\ncreate = 'touch begun; exec sleep 3600'\ndelete = 'true'");
    let apply = project.start("apply --yes");
    wait_until("the script runs", || project.read("begun").is_some());
    let mut console = open(&project);
    console.shows(&["creating", "script.bucket"]);
    processes::kill(apply.pid());
    console.shows(&["▸ script.bucket", "undecided"]);
    console.press("\r");
    console.shows(&["Does script.bucket exist?"]);
    console.press("1");
    console.shows(&["script.bucket is adopted"]);
    console.shows(&["▸ script.bucket", "in sync"]);
    assert!(project.running("sleep").is_empty());
}

#[test]
fn a_change_is_rolled_back_from_the_history_once_its_steps_are_shown() {
    let project = Project::applied(&format!("{SLEEPERS}env = {{ V = 'one' }}"));
    for version in ["two", "three"] {
        project.run(&format!("set web env.V={version}")).exits(0);
    }
    let mut console = open(&project);
    console.press("H");
    console.shows(&["+ env.V = three"]);
    console.press("Gu");
    console.shows(&["env.V", "\"three\" → \"one\""]);
    console.shows(&["Roll service.web back", "This replaces 1 instance"]);
    console.press("y");
    console.shows(&["rollback: service.web to revision"]);
    console.shows(&["+ env.V = one"]);
    assert_eq!(processes::variable(project.pids()[0], "V").as_deref(), Some("one"));
}

#[test]
fn a_failed_rollout_can_be_retried() {
    let project = Project::applied("[service.web]\ncommand = 'test -e broken || exec sleep 3600'");
    project.write("broken", "");
    project.run("set web env.V=2").exits(1);
    let (mut console, before) = (open(&project), project.pids());
    console.shows(&["▸ service.web", "failed"]);
    project.remove("broken");
    console.press("t");
    console.shows(&["✓ retry service.web"]);
    assert_ne!(project.pids(), before);
}

#[test]
fn a_failed_restart_can_be_retried_from_the_steps_pane() {
    let project = Project::applied("[service.web]\ncommand = 'test -e broken || exec sleep 3600'");
    project.write("broken", "");
    project.run("restart web").exits(1);
    let (mut console, before) = (open(&project), project.pids());
    console.shows(&["✗ restart service.web"]);
    project.remove("broken");
    console.press("2t");
    console.shows(&["✓ restart service.web"]);
    assert_ne!(project.pids(), before);
}

#[test]
fn a_built_in_balancer_is_restarted_and_the_stacks_key_is_shown() {
    let project = Project::applied("[balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:0'");
    let (mut console, before) = (open(&project), project.balancers()[0]);
    console.shows(&["▸ balancer.edge"]);
    console.press("R");
    console.shows(&["balancer.edge will be replaced by a new process"]);
    console.press("y");
    console.shows(&["✓ restart balancer.edge"]);
    let after = project.balancers()[0];
    assert!(after.0 != before.0 && after.1 == before.1, "{before:?} {after:?}");
    console.press(":state key\r");
    console.shows(&[project.run("state key").exits(0).out.trim()]);
}

#[test]
fn marked_records_with_dependencies_are_deleted_with_one_confirmation() {
    let file = |name, more| format!("[file.{name}]\npath = '{name}'\ncontent = ''\n{more}\n");
    let project = Project::applied(
        &[file("a", ""), file("b", "depends_on = ['file.a']"), file("c", "")].concat(),
    );
    let mut console = open(&project);
    console.press("D");
    console.shows(&["file.a is needed by file.b"]);
    console.press(" j D");
    console.shows(&["Delete file.a, file.b?"]);
    console.press("y");
    console.shows(&["delete: 2 deleted"]);
    assert_eq!(["a", "b", "c"].map(|name| project.read(name).is_some()), [false, false, true]);
}

#[test]
fn scaling_to_zero_with_set_also_needs_confirmation() {
    let project = Project::applied(SLEEPERS);
    let mut console = open(&project);
    console.press(":set web instances=0\r");
    console.shows(&["Scale service.web to 0?", "stops 1 instance"]);
    console.press("\r");
    console.shows(&["cancelled; nothing was changed"]);
    assert_eq!(project.record("web")["spec"]["instances"], 1);
}

#[test]
fn the_state_is_exported_verified_and_imported_from_the_palette() {
    let project = Project::applied("[file.a]\npath = 'a'\ncontent = 'one'");
    let mut console = open(&project);
    for (line, answer) in [
        ("export saved", "exported the state to"),
        ("export saved", "already exists"),
        ("set a content=two", "1 updated"),
    ] {
        console.press(&format!(":{line}\r"));
        console.shows(&[answer]);
    }
    console.press(":state verify saved\r");
    console.shows(&["1 record, 1 resource, no faults"]);
    console.press("\r:state import saved\r");
    console.shows(&["y Import"]);
    console.press("y");
    console.shows(&["✓ import"]);
    assert_eq!(project.record("a")["spec"]["content"], "one");
}

#[test]
fn a_missing_manifest_is_reported_and_a_new_one_is_noticed() {
    let project = Project::new("");
    project.remove("trueup.toml");
    let mut console =
        open_with(&project, &[], &[("EDITOR", "printf '[file.a]\\npath=\"a\"\\ncontent=\"\"' >")]);
    console.shows(&["There is no trueup.toml"]);
    console.press("M");
    console.shows(&["the manifest has 1 record"]);
    console.shows(&["Nothing has been applied yet"]);
}

#[test]
fn an_unreadable_store_is_retried() {
    let project = Project::applied("[file.a]\npath = 'a'\ncontent = ''");
    let (store, aside) = (project.root.join(".trueup/state.db"), project.root.join("aside"));
    fs::rename(&store, &aside).unwrap();
    let mut console = open(&project);
    console.shows(&["The state cannot be read"]);
    fs::rename(&aside, &store).unwrap();
    console.shows(&["▸ file.a", "in sync"]);

    // An open handle to a deleted file must not count as a store.
    fs::remove_file(&store).unwrap();
    console.shows(&["disconnected"]);
    console.press(":set a content=lost\r");
    console.shows(&["set: the store is damaged"]);
    assert_eq!(project.read("a").unwrap(), "");
}

#[test]
fn a_command_prompts_on_a_terminal_and_can_be_declined() {
    let project = Project::new("[file.a]\npath = \"a\"\ncontent = \"\"");
    for (answer, code) in [("\r", 2), ("y\r", 0)] {
        let mut command = Terminal::open(&project, &["apply"], &[]);
        command.shows(&["Apply 1 step? [y/N]"]);
        command.press(answer);
        assert_eq!((command.exit_code(), project.read("a").is_some()), (code, code == 0));
    }
}

#[test]
fn the_console_reports_that_it_needs_a_terminal() {
    let project = Project::new(SLEEPERS);
    project.run("-C .").exits(2).says("needs a terminal");
    project.run("demo").exits(2).says("needs a terminal");
    assert!(project.running("").is_empty());
}
