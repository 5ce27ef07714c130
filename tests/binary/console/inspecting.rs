//! Inspecting services from the console: logs, usage, a shell, the clipboard and user commands.

use super::{open, open_with};
use crate::harness::{Project, Terminal, wait_until};

const LOGGING_SERVICE: &str = r#"
[service.web]
command = 'printf "\033[35mviolet\033[m from $INSTANCE\nkey \033[1m$TOKEN\033[m\n"; exec tail -n +1 -F ../feed'
instances = 2
dir = "home"
env = { TOKEN = "${{ secret.TOKEN }}" }
rollout = { min_healthy = "0s" }
"#;

fn logging_project() -> Project {
    let project = Project::new(LOGGING_SERVICE);
    std::fs::create_dir(project.root.join("home")).unwrap();
    project.write(".env", "TOKEN=hunter2hunter2");
    project.write("feed", "");
    project.run("apply --yes").exits(0);
    project
}

#[test]
fn logs_are_merged_and_followed_with_their_colours_and_no_secret() {
    let project = logging_project();
    let mut console = open(&project);
    console.press("l");
    console.shows(&["[0] violet from 0"]);
    console.shows(&["[1] violet from 1"]);
    project.write("feed", "later \x1b]0;title\x07\n");
    console.shows(&[r"[1] later \u{1b}]0;title\u{7}"]);
    console.press("i");
    console.no_longer_shows("from 1");
    console.shows(&["key (secret TOKEN)"]);
    let sent = console.sent();
    assert!(sent.contains("38;5;5") && !sent.contains("hunter2") && !sent.contains("\x1b]0;"));
}

#[test]
fn a_busy_instance_shows_in_its_sparkline() {
    let project = Project::applied(
        "[service.web]\ncommand = 'while :; do :; done'\nrollout = { min_healthy = '0s' }",
    );
    open(&project).shows(&["▸ service.web", "▇", "%", "M"]);
}

#[test]
fn a_shell_opens_in_the_instances_folder_and_environment() {
    let project = logging_project();
    let mut console =
        open_with(&project, &[], &[("SHELL", "/bin/sh"), ("STRAY", "the operator's")]);
    console.press("ijj$");
    console.shows(&["environment of service.web[1]"]);
    console.press("echo \"$INSTANCE $TOKEN$STRAY\" > seen; exit\r");
    console.shows(&["▸", "web[1]"]);
    assert_eq!(project.read("home/seen").unwrap(), "1 hunter2hunter2\n");
    console.press("q");
    assert_eq!(console.exit_code(), 0);
}

#[test]
fn copying_writes_to_the_terminals_clipboard() {
    let project = Project::applied("[file.a]\npath = 'a'\ncontent = ''");
    let mut console = open(&project);
    console.press("Y");
    wait_until("`file.a` is sent", || console.sent().contains("\x1b]52;c;ZmlsZS5h\x07"));
}

#[test]
fn a_user_command_can_be_cancelled() {
    let project = Project::applied("[file.a]\npath = 'a'\ncontent = ''");
    project.write("settings", "[commands.slow]\nrun = 'sleep 3600'");
    let mut console = open_with(&project, &[], &[("TRUEUP_CONFIG", "settings")]);
    console.press(":slow\r");
    wait_until("it runs", || !project.running("sleep").is_empty());
    console.press("x");
    console.shows(&["slow was cancelled"]);
    wait_until("it is gone", || project.running("sleep").is_empty());
}

#[test]
fn settings_add_user_commands_and_invalid_settings_are_rejected() {
    let project = Project::applied("[file.a]\npath = 'a'\ncontent = ''");
    let settings = [("TRUEUP_CONFIG", "settings")];
    project.write(
        "settings",
        "[commands.greet]\nkey = 'U'\nrun = 'echo \"$1 to $TRUEUP_NAME\"; sleep 3600 & exit 7'",
    );
    let mut console = open_with(&project, &[], &settings);
    console.press(":greet '$(hello)'\r");
    console.shows(&["$(hello) to a"]);
    console.shows(&["failed (exit status: 7)"]);
    wait_until("what it left is gone", || project.running("sleep").is_empty());

    project.write("settings", "mouse = true\nteme = 'dark'");
    let mut refused = Terminal::open(&project, &[], &settings);
    assert_eq!(refused.exit_code(), 2);
    refused.shows(&["settings:2", "unknown field `teme`"]);
}
