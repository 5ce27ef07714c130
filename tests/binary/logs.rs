//! `logs`, and log size limits.

use std::{fs, os::unix::fs::MetadataExt};

use crate::harness::{Project, Terminal, processes, wait_until};

/// A service whose instances each print what a test writes to `say-INDEX`.
const LOGGING_SERVICE: &str = r#"
[service.web]
command = 'while :; do test -e say-$INSTANCE && cat say-$INSTANCE && rm say-$INSTANCE; sleep 0.02; done'
rollout = { min_healthy = "0s" }
instances = 2
"#;

fn say(project: &Project, index: u32, text: impl AsRef<[u8]>) {
    let name = format!("say-{index}");
    fs::write(project.root.join("staged"), text).unwrap();
    fs::rename(project.root.join("staged"), project.root.join(&name)).unwrap();
    wait_until("it is said", || !project.root.join(&name).exists());
}

fn on_disk(project: &Project) -> u64 {
    fs::metadata(project.root.join(".trueup/logs/service.web.0.log")).unwrap().blocks() * 512
}

#[test]
fn lines_are_merged_in_order_and_followed_into_new_instances() {
    let project = Project::applied(LOGGING_SERVICE);
    let index =
        |at| fs::metadata(project.root.join(format!(".trueup/logs/.index/service.web.{at}.log")));
    for (at, line) in [(1, "one\n"), (0, "two\n"), (1, "three\n")] {
        let noted = index(at).map_or(0, |it| it.len());
        say(&project, at, line);
        wait_until("its time is noted", || index(at).is_ok_and(|it| it.len() > noted));
    }
    assert_eq!(
        project.run("logs web").exits(0).out,
        "web[1] | one\nweb[0] | two\nweb[1] | three\n"
    );
    assert_eq!(project.run("logs web --tail 2").out, "web[0] | two\nweb[1] | three\n");
    let line = project.run("logs service.web[0] --json").exits(0).json();
    assert_eq!((&line["address"], &line["text"]), (&"service.web[0]".into(), &"two".into()));

    let follower = project.start("logs web -f --tail 1");
    wait_until("it has begun", || follower.printed() == "web[1] | three\n");
    project.run("scale web 3").exits(0);
    say(&project, 2, "no end of line");
    wait_until("it shows", || follower.printed() == "web[1] | three\nweb[2] | no end of line\n");
    project.run("logs web[7]").exits(2);
    project.run("logs wbe").exits(2).says("did you mean `web`");
    project.run("destroy --yes").exits(0);
    project.run("logs web").exits(0).says("three");
}

#[test]
fn a_huge_line_bad_bytes_escapes_and_secrets_are_made_safe() {
    let project = Project::new(&format!(
        "{LOGGING_SERVICE}env = {{ T = \"${{{{ secret.T }}}}\" }}\nlog_limit = \"20MB\""
    ));
    project.write(".env", "T='hunter2-hunter2\nsecond line'");
    project.run("apply --yes").exits(0);
    say(
        &project,
        0,
        [
            vec![b'x'; 10_000_000],
            b"\n\xff\xfe \x1b[31mred\x1b[0m\t\x1b]0;title\x07 hunter2-hunter2\r\n".into(),
        ]
        .concat(),
    );
    let out = project.run("logs web").exits(0).out;
    let lines: Vec<_> = out.lines().collect();
    assert!(lines[0].len() < 20_000 && lines[0].ends_with("x… and 9.5 MiB more"));
    assert_eq!(lines[1], "web[0] | \u{fffd}\u{fffd} red\t\\u{1b}]0;title\\u{7} (secret T)");
}

#[test]
fn a_flood_is_capped_and_loses_none_of_its_last_lines_while_a_viewer_is_stuck() {
    let project = Project::applied(
        "[service.web]\ncommand = 'until test -e go; do sleep 0.02; done; seq 4000000; touch done; exec sleep 3600'\n\
         rollout = { min_healthy = \"0s\" }",
    );
    let viewer = project.start("logs web -f");
    processes::signal(viewer.pid(), processes::Signal::STOP);
    project.write("go", "");
    wait_until("it is through", || project.read("done").is_some());
    wait_until("the default cap holds", || on_disk(&project) <= 10 << 20);
    project.run("set web log_limit=64KiB").exits(0);
    wait_until("its own cap holds", || on_disk(&project) <= 72 << 10);
    let out = project.run("logs web").exits(0).out;
    let numbers: Vec<u32> = out.lines().skip(1).map(|line| line[9..].parse().unwrap()).collect();
    assert!(
        numbers.len() > 5000 && numbers.iter().rev().copied().eq((numbers[0]..=4_000_000).rev())
    );
    processes::signal(viewer.pid(), processes::Signal::CONT);
    wait_until("the viewer has caught up", || viewer.printed().ends_with("| 4000000\n"));
    let closed = project.run_after("\"$0\" logs web | head -1; set -- get web", "get").exits(0);
    assert_eq!(closed.err, "");
}

#[test]
fn a_log_is_within_its_cap_when_the_agent_exits() {
    let project = Project::applied(
        "[service.web]\ncommand = 'trap \"seq 200000; exit\" TERM; touch up; sleep 3600 & wait'\n\
         log_limit = \"64KiB\"\nrollout = { min_healthy = \"0s\" }",
    );
    wait_until("it is up", || project.read("up").is_some());
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
    assert!(on_disk(&project) <= 72 << 10);
    assert_eq!(project.run("logs web -n 1").out, "web[0] | 200000\n");
}

#[test]
fn redirecting_to_dev_stderr_does_not_truncate_the_log() {
    let project = Project::applied(
        "[task.t]\ncommand = 'echo first; echo second > /dev/stderr'\n\
         [service.web]\ncommand = 'echo first; echo second > /dev/stderr; exec sleep 3600'",
    );
    project.run("logs web").exits(0).says("web[0] | first\nweb[0] | second\n");
    assert!(project.read(".trueup/logs/task.t.log").unwrap().contains("first\nsecond\n"));
}

#[test]
fn logging_continues_after_the_file_is_removed_or_renamed() {
    let project = Project::applied(LOGGING_SERVICE);
    let log = project.root.join(".trueup/logs/service.web.0.log");
    let is_logged = |line| {
        say(&project, 0, line);
        wait_until("it is in the log", || project.run("logs web[0]").out.contains(line));
    };
    is_logged("one\n");
    fs::remove_file(&log).unwrap();
    is_logged("two\n");
    fs::rename(&log, log.with_extension("old")).unwrap();
    is_logged("three\n");
}

#[test]
fn a_log_is_capped_with_no_agent() {
    let project = Project::applied(&format!("{LOGGING_SERVICE}log_limit = '1MiB'"));
    processes::kill(project.agent().unwrap());
    say(&project, 0, "a line of a flood\n".repeat(1 << 19) + "the last\n");
    wait_until("all of it is in", || project.run("logs web[0] -n 1").out.contains("the last"));
    assert!(on_disk(&project) <= (1 << 20) + (64 << 10), "{}", on_disk(&project));
    assert_eq!(project.agent(), None);
}

#[test]
fn an_instance_and_its_output_outlive_the_log_writer() {
    let project = Project::applied(LOGGING_SERVICE);
    let pids = project.pids();
    let is_writer = |pid: &i32| processes::command_line(*pid).contains(" log-writer");
    processes::kill(processes::within(project.outer()).into_iter().find(is_writer).unwrap());
    say(&project, 0, "after\n");
    wait_until("it is in the log", || project.run("logs web[0]").out.contains("after"));
    assert_eq!(project.pids(), pids);
}

#[test]
fn a_progress_bar_shows_its_last_state_and_takes_little_room() {
    let project = Project::applied(LOGGING_SERVICE);
    let bar = (1..=2000).map(|at| format!("\r{at:>40} of 2000")).collect::<Vec<_>>().concat();
    say(&project, 0, bar + "\ndone\n");
    let shown = format!("web[0] | {:>40} of 2000\nweb[0] | done\n", 2000);
    wait_until("it shows", || project.run("logs web").out == shown);
    assert!(on_disk(&project) < 16 << 10);
}

#[test]
fn a_log_that_is_removed_or_renamed_stays_capped_and_shows_new_lines() {
    let project = Project::applied(&format!("{LOGGING_SERVICE}log_limit = '64KiB'"));
    let log = project.root.join(".trueup/logs/service.web.0.log");
    let rotated = project.root.join("rotated");
    for (round, is_renamed) in [false, true].into_iter().enumerate() {
        say(&project, 0, "before\n");
        let held = fs::File::open(&log).unwrap();
        if is_renamed { fs::rename(&log, &rotated) } else { fs::remove_file(&log) }.unwrap();
        say(&project, 0, format!("{}last {round}\n", "0123456789\n".repeat(800_000)));
        wait_until("it shows", || {
            project.run("logs web[0] -n 1").out == format!("web[0] | last {round}\n")
        });
        wait_until("the cap holds", || on_disk(&project) <= 72 << 10);
        assert!(held.metadata().unwrap().blocks() * 512 < 1 << 20);
    }
}

#[test]
fn logs_of_several_services_are_filtered_by_pattern_and_time() {
    let other = "[service.api]\ncommand = 'echo order 1 failed; echo fine; exec sleep 1000'";
    let project = Project::applied(&format!("{LOGGING_SERVICE}{other}"));
    say(&project, 0, "order 2 failed\norder 3 shipped\n");
    let lines = |arguments: &str| project.run(&format!("logs web api {arguments}")).exits(0).out;
    wait_until("all are there", || lines("-t").lines().count() == 4);
    let failed = lines(r"--grep order~\d+~failed");
    assert_eq!(failed, "api[0] | order 1 failed\nweb[0] | order 2 failed\n");
    assert_eq!(lines("--grep (?i)FAILED -n 1"), "web[0] | order 2 failed\n");

    let between = jiff::Timestamp::now() + std::time::Duration::from_secs(1);
    wait_until("that time has passed", || jiff::Timestamp::now() > between);
    say(&project, 1, "order 4 failed\n");
    wait_until("only it is new", || {
        lines(&format!("--since {between}")) == "web[1] | order 4 failed\n"
    });
    assert_eq!(lines(&format!("--until {between} --since 1h --grep failed")), failed);
    project.run("logs web --grep (").exits(2).says("is not a regular expression");
}

#[test]
fn json_lines_are_formatted_for_a_terminal_and_unchanged_for_a_pipe() {
    let project = Project::applied(LOGGING_SERVICE);
    let line = r#"{"level":"warn","msg":"slow query","ms":812}"#;
    say(&project, 0, format!("{line}\n"));
    wait_until("it is logged", || project.run("logs web[0]").out.contains(line));
    Terminal::open(&project, &["logs", "web", "-f"], &[]).shows(&["WARN", "slow query ms=812"]);
}
