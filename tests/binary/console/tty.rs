//! Terminal handling: pasting, resizing, job control, and restoring the terminal on exit.

use std::{
    fs,
    io::{Read, Write},
};

use portable_pty::{CommandBuilder, PtySize, native_pty_system};

use super::{open, open_with};
use crate::{
    harness::{
        BINARY, Project, Terminal,
        api::Api,
        processes::{self, Signal},
        wait_for, wait_until,
    },
    scaling::SLEEPERS,
};

#[test]
fn pasted_text_is_not_interpreted_as_keys() {
    let project = Project::applied(SLEEPERS);
    let mut console = open(&project);
    console.press("\x1b[200~++\rDyq\x1b[201~?");
    console.shows(&["Help"]);
    assert_eq!(project.record("web")["spec"]["instances"], 1);
}

#[test]
fn the_terminal_is_restored_after_quit_ctrl_c_and_signals() {
    let project = Project::applied(SLEEPERS);
    let pids = project.running("sleep");
    for ending in [Ok("q"), Ok("\x03"), Err(Signal::TERM), Err(Signal::HUP)] {
        let mut console = open_with(&project, &["--mouse"], &[]);
        match ending {
            Ok(keys) => console.press(keys),
            Err(signal) => processes::signal(console.pid(), signal),
        }
        assert_eq!(console.exit_code(), 0);
    }
    assert_eq!(project.running("sleep"), pids);
}

#[test]
fn the_terminal_is_restored_after_every_signal_that_ends_the_console() {
    let project = Project::applied("[file.a]\npath = 'a'\ncontent = ''");
    for signal in [
        Signal::INT,
        Signal::QUIT,
        Signal::ABORT,
        Signal::USR1,
        Signal::USR2,
        Signal::ALARM,
        Signal::XCPU,
        Signal::VTALARM,
        Signal::PROF,
        Signal::SYS,
        Signal::TRAP,
        Signal::POWER,
        Signal::ILL,
        Signal::FPE,
    ] {
        let mut console = open(&project);
        processes::signal(console.pid(), signal);
        console.exit_code();
    }
}

#[test]
fn a_signal_that_suspends_the_console_gives_the_shell_its_screen_back() {
    let project = Project::applied(SLEEPERS);
    let (mut shell, console) = under_a_shell(&project, &[]);
    for signal in [Signal::TSTP, Signal::TTIN, Signal::TTOU] {
        processes::signal(console, signal);
        wait_until("it is suspended", || is_stopped(console));
        shell.no_longer_shows("Desired");
        shell.press("fg\r");
        shell.shows(&["Desired"]);
        shell.shows(&["service.web"]);
    }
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
fn the_layout_adapts_to_any_terminal_size() {
    let project = Project::applied(SLEEPERS);
    let console = open(&project);
    console.resize(2, 3);
    console.no_longer_shows("Desired");
    console.resize(24, 80);
    console.shows(&["2 Steps", "3 Reconcile"]);
    console.resize(60, 250);
    console.shows(&["1 Desired", "2 Steps"]);
}

#[test]
fn only_changed_cells_are_redrawn() {
    let project = Project::applied("[file.a]\npath = 'a'\ncontent = ''");
    let mut console = open(&project);
    console.shows(&["▸ file.a"]);
    console.press("jkjk ");
    console.shows(&["1 marked"]);
    assert_eq!(console.sent().matches("ADDRESS").count(), 1);
}

#[test]
fn no_color_disables_colour() {
    let project = Project::applied(SLEEPERS);
    for (value, is_coloured) in [("", true), ("1", false)] {
        let console = open_with(&project, &[], &[("NO_COLOR", value)]);
        console.shows(&["service.web", "in sync"]);
        assert_eq!(console.sent().contains("38;5;"), is_coloured);
    }
}

fn is_stopped(pid: i32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads.all(|it| {
        fs::read_to_string(it.path().join("status")).is_ok_and(|it| it.contains("State:\tT"))
    })
}

/// Returns a shell with job control, and the pid of the console that it started.
fn under_a_shell(project: &Project, env: &[(&str, &str)]) -> (Terminal, i32) {
    let mut shell = Terminal::running("/bin/sh", project, &["-i"], env);
    shell.press("./trueup --parallel 33\r");
    shell.shows(&["▸"]);
    (shell, project.running("./trueup --parallel 33").pop_first().unwrap())
}

#[test]
fn a_suspended_console_blocks_nobody_and_catches_up() {
    let project = Project::applied(SLEEPERS);
    let (mut shell, console) = under_a_shell(&project, &[]);
    for count in 2..5 {
        // Suspend the console in the middle of one of its own writes.
        shell.press(&format!(":set web annotation=a{count}\r\x1aw"));
        wait_until("it is suspended", || is_stopped(console));
        project.run(&format!("scale web {count}")).exits(0);
        shell.press("\x15fg\r");
        shell.shows(&["service.web", &format!("{count}/{count}"), "in sync"]);
    }
}

#[test]
fn a_console_resumed_in_the_background_can_be_terminated() {
    let project = Project::applied(SLEEPERS);
    let (mut shell, console) = under_a_shell(&project, &[]);
    shell.press("\x1a");
    wait_until("it is suspended", || is_stopped(console));
    shell.press("bg\r");
    wait_until("it goes on", || !is_stopped(console));
    processes::signal(console, Signal::TERM);
    wait_until("it has ended", || !processes::is_alive(console));
}

#[test]
fn the_console_survives_ctrl_z_and_ctrl_c_in_an_editor() {
    let project = Project::applied(SLEEPERS);
    let (mut shell, console) = under_a_shell(&project, &[("EDITOR", "exec cat -")]);
    shell.press("e");
    let editor = wait_for("the editor runs", || project.running("cat -").pop_first());
    shell.press("\x1a");
    wait_until("it is suspended", || is_stopped(console));
    shell.press("fg\r");
    wait_until("the editor goes on", || !is_stopped(editor));
    shell.press("\x03");
    shell.shows(&["failed (signal"]);
    shell.press("+\r");
    shell.shows(&["scale: service.web 1 → 2"]);
}

#[test]
fn a_console_with_a_step_in_flight_is_not_suspended_from_its_editor() {
    let api = Api::start();
    let project = Project::applied(&api.manifest_with_long_timeout(&["slow"]));
    api.content().held = Some("put /slow");
    let (mut shell, _) =
        under_a_shell(&project, &[("EDITOR", "kill -TSTP 0; echo went on; exec cat -")]);
    shell.press(":set slow body.version=2\r");
    shell.shows(&["updating", "http.slow"]);
    shell.press("M");
    shell.shows(&["went on"]);
}

#[test]
fn a_killed_editors_input_and_terminal_modes_are_discarded() {
    let project = Project::applied(SLEEPERS);
    let editor =
        "echo editing; until test -e pasted; do sleep 0.01; done; stty raw -echo; kill -9 $$;";
    let mut console = open_with(&project, &[], &[("EDITOR", editor)]);
    console.press("e");
    console.shows(&["editing"]);
    console.press(&format!("{} Sy", "0".repeat(300)));
    console.shows(&["0 Sy"]);
    project.write("pasted", "");
    console.shows(&["failed (signal"]);
    console.press("q");
    assert_eq!((console.exit_code(), project.running("sleep 3600").len()), (0, 1));
}

#[test]
fn the_console_exits_when_its_terminal_closes_and_services_keep_running() {
    let api = Api::start();
    let project = Project::applied(&(api.manifest_with_long_timeout(&["slow"]) + SLEEPERS));
    let pids = project.pids();
    api.content().held = Some("put /slow");
    // Only a controlling terminal sends a SIGHUP.
    for (controlling, version) in [(true, 2), (false, 3)] {
        api.take_requests();
        let pty = native_pty_system().openpty(PtySize::default()).unwrap();
        let mut command = CommandBuilder::new(BINARY);
        command.cwd(&project.root);
        command.set_controlling_tty(controlling);
        command.env("XDG_CONFIG_HOME", project.outer());
        let mut console = pty.slave.spawn_command(command).unwrap();
        let (mut output, mut seen) = (pty.master.try_clone_reader().unwrap(), Vec::new());
        while !String::from_utf8_lossy(&seen).contains("ADDRESS") {
            let mut bytes = [0; 4096];
            let count = output.read(&mut bytes).unwrap();
            seen.extend(&bytes[..count]);
        }
        let mut keyboard = pty.master.take_writer().unwrap();
        write!(keyboard, ":set slow body.version={version}\r").unwrap();
        wait_until("its step hangs", || api.content().requests.contains(&"put /slow".to_owned()));
        drop((output, keyboard, pty));
        assert!(wait_for("the console has ended", || console.try_wait().unwrap()).success());
    }
    assert_eq!(project.pids(), pids);
}
