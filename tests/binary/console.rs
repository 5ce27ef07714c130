//! The console in an ordinary project's folder, through a pty.

use crate::{
    harness::{
        Project, Terminal,
        api::Api,
        processes::{self, Signal},
    },
    scaling::SLEEPERS,
};

fn open(project: &Project) -> Terminal {
    let terminal = Terminal::open(project, &[], &[]);
    terminal.shows(&["q quit"]);
    terminal
}

#[test]
fn quitting_leaves_the_services_running_and_the_next_console_finds_them() {
    let project = Project::new(SLEEPERS);
    let mut console = open(&project);
    console.shows(&["Nothing is applied yet"]);
    console.press("a");
    console.shows(&["+ create", "service.web"]);
    console.press("y");
    console.shows(&["apply: 1 created"]);
    console.press("++\r");
    console.shows(&["service.web", "3/3 ●●●", "in sync"]);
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
fn keys_answer_while_a_refresh_hangs_and_x_cancels_it() {
    let api = Api::start();
    let project = Project::applied(
        &api.manifest(&["a", "b", "c", "slow"]).replace("body", "timeout = \"1h\"\nbody"),
    );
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
    onlooker.drops("reading");
}

#[test]
fn a_paste_is_not_taken_for_keys() {
    let project = Project::applied(SLEEPERS);
    let mut console = open(&project);
    console.press("\x1b[200~++\rDyq\x1b[201~?");
    console.shows(&["this help"]);
    assert_eq!(project.record("web")["spec"]["instances"], 1);
}

#[test]
fn the_terminal_is_restored_after_quit_ctrl_c_and_signals() {
    let project = Project::applied(SLEEPERS);
    let pids = project.running("sleep");
    for ending in [Ok("q"), Ok("\x03"), Err(Signal::TERM), Err(Signal::HUP)] {
        let mut console = open(&project);
        match ending {
            Ok(keys) => console.press(keys),
            Err(signal) => processes::signal(console.pid(), signal),
        }
        assert_eq!(console.exit_code(), 0);
    }
    assert_eq!(project.running("sleep"), pids);
}

#[test]
fn the_terminal_is_restored_after_a_panic_and_the_report_is_readable() {
    let project = Project::new(SLEEPERS);
    let mut console = Terminal::open(&project, &[], &[("TRUEUP_DEBUG_PANIC", "1")]);
    assert_eq!(console.exit_code(), 101);
    console.shows(&["This is a bug in trueup"]);
    assert!(!console.screen().contains("Desired"));
}

#[test]
fn a_command_asks_on_a_terminal_and_takes_no_for_an_answer() {
    let project = Project::new("[file.a]\npath = \"a\"\ncontent = \"\"");
    for (answer, code) in [("\r", 2), ("y\r", 0)] {
        let mut command = Terminal::open(&project, &["apply"], &[]);
        command.shows(&["Apply 1 step? [y/N]"]);
        command.press(answer);
        assert_eq!((command.exit_code(), project.read("a").is_some()), (code, code == 0));
    }
}

#[test]
fn without_a_terminal_the_console_says_so() {
    let project = Project::new(SLEEPERS);
    project.run("-C .").exits(2).says("needs a terminal");
    project.run("demo").exits(2).says("needs a terminal");
    assert!(project.running("").is_empty());
}
