//! Tasks that the agent runs: on a schedule, or on request.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::{Project, Terminal, processes, site::Site, wait_for, wait_until};

/// Logs each run, waits while the file `hold` exists, and fails if the file `fail` exists.
const COMMAND: &str = "command = '''echo >> ran; echo working
while test -e hold; do sleep 0.02; done; test ! -e fail || { echo no space >&2; exit 7; }'''\n";

fn backup(settings: &str) -> String {
    format!("[task.backup]\n{COMMAND}{settings}\n")
}

fn task(project: &Project) -> Value {
    project.status()["tasks"][0].take()
}

/// Returns the runs, oldest first.
fn runs(project: &Project) -> Vec<Value> {
    task(project)["runs"].as_array().unwrap().iter().rev().cloned().collect()
}

fn wait_for_run(project: &Project, what: &str, is_it: impl Fn(&Value) -> bool) -> Value {
    wait_for(&format!("a run {what}"), || runs(project).into_iter().rfind(&is_it))
}

fn started(project: &Project) -> usize {
    project.read("ran").unwrap_or_default().len()
}

fn wait_for_another_start(project: &Project) {
    let before = started(project);
    wait_until("another run starts", || started(project) > before);
}

fn pause(project: &Project) {
    project.run("stop backup").exits(0);
    // The agent may have claimed a run just before it saw the pause.
    wait_until("the agent has paused", || {
        project.export()["task_runs"]["task.backup"]["timing"].is_null()
            && runs(project).iter().all(|run| run["state"] != "running")
    });
}

#[test]
fn an_apply_only_schedules_a_task_and_run_runs_it_now() {
    let project = Project::new(&backup("schedule = '30 2 29 2 *'\ntimezone = 'Asia/Kolkata'"));
    assert_eq!(project.run("apply --yes --json").exits(0).json()["ran"], 0);
    let status = task(&project);
    assert_eq!(status["state"], "scheduled");
    assert_eq!(status["next_due"].as_u64().unwrap() % 86_400_000, 21 * 3_600_000);
    project.run("plan --check").exits(0);
    assert_eq!(started(&project), 0);

    project.run("run backup").exits(0);
    let [run] = &runs(&project)[..] else { panic!() };
    assert_eq!((&run["state"], &run["exit_code"]), (&json!("done"), &json!(0)));
    assert!(run["took_ms"].is_u64() && run["by"] != "schedule");
    project.run("logs backup").exits(0).says("working");
    project.run("history").exits(0).says("task.backup[1]");

    project.edit_manifest("working", "at work");
    project.run("apply --yes").exits(0);
    assert_eq!(started(&project), 1);
    project.run("run backup").exits(0);
    project.run("logs backup[2]").exits(0).says("at work");
    assert!(!project.run("logs backup[1]").exits(0).out.contains("at work"));

    project.write("export.json", &project.run("state export").exits(0).out);
    project.run("state import export.json").exits(0);
    assert_eq!(runs(&project).len(), 2);
    project.run("state verify").exits(0);
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn run_repeats_a_task_that_an_apply_has_run() {
    let project = Project::applied(&backup(""));
    project.run("run backup").exits(0);
    assert_eq!(started(&project), 2);
    project.run("plan --check").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn each_due_time_runs_once_however_often_the_agent_is_killed() {
    let project = Project::applied(&backup("every = '1s'"));
    for _ in 0..4 {
        wait_for_another_start(&project);
        processes::kill(project.agent().unwrap());
        project.run("reconcile").exits(0);
    }
    pause(&project);
    let all = runs(&project);
    assert!(all.iter().all(|run| run["state"] == "done"), "{all:?}");
    assert_eq!(all.last().unwrap()["number"], started(&project));
    let due: BTreeSet<_> = all.iter().map(|run| run["due"].as_u64().unwrap()).collect();
    assert_eq!(due.len(), all.len());
}

#[test]
fn a_run_outlives_its_agent_and_holds_back_the_next_unless_it_may_overlap() {
    let project = Project::new(&backup("every = '1s'"));
    project.write("hold", "");
    project.run("apply --yes").exits(0);
    wait_for_run(&project, "has held back two", |run| run["skipped"].as_u64() >= Some(2));
    project.run("run backup").exits(3).says("run 1 of task.backup is still going");
    processes::kill(project.agent().unwrap());
    project.run("reconcile").exits(0);
    assert_eq!(started(&project), 1);

    project.run("set backup overlap=true").exits(0);
    wait_until("three run at once", || started(&project) >= 3);
    project.remove("hold");
    wait_for_run(&project, "1 is done", |run| run["number"] == 1 && run["state"] == "done");
}

#[test]
fn a_reboot_fails_the_run_in_progress_and_what_it_missed_is_made_up_for_once() {
    let project = Project::new(&backup("every = '1s'"));
    project.write("hold", "");
    project.run("apply --yes").exits(0);
    wait_until("it runs", || started(&project) == 1);
    project.kill_everything();
    project.remove("hold");
    // Three due times pass while the machine is off.
    std::thread::sleep(std::time::Duration::from_secs(3));
    let _agent = project.start("agent");
    let late = wait_for_run(&project, "makes up", |run| run["missed"].as_u64() >= Some(2));
    assert_eq!(late["number"], 2);
    assert!(runs(&project)[0]["error"].as_str().unwrap().contains("interrupted"));
    let event = project.wait_for_event("missed", "task.backup");
    assert!(event["message"].as_str().unwrap().contains("missed runs since"), "{event}");
}

#[test]
fn a_failed_run_is_a_problem_an_event_and_an_alert_until_one_succeeds() {
    let alert = "[alert.ops]\ncommand = 'cat >> sent'\nafter = '0s'";
    let project = Project::applied(&(backup("schedule = 'manual'") + alert));
    project.write("fail", "");
    project.run("run backup").exits(1).says("no space");
    assert_eq!(runs(&project)[0]["exit_code"], 7);
    project.run("status --check").exits(4).says("exited with status 7");
    project.wait_for_event("failed", "task.backup");
    let has_sent = |text| project.read("sent").is_some_and(|it| it.contains(text));
    wait_until("it alerts", || has_sent("firing") && has_sent("no space"));

    project.remove("fail");
    project.run("run backup").exits(0);
    project.run("status --check").exits(0);
    wait_until("the alert is over", || has_sent("resolved"));
}

#[test]
fn a_paused_schedule_runs_nothing_and_makes_up_for_nothing() {
    let project = Project::applied(&backup("every = '1s'"));
    wait_for_another_start(&project);
    pause(&project);
    let (before, status) = (started(&project), task(&project));
    assert_eq!((&status["state"], &status["next_due"]), (&json!("stopped"), &Value::Null));
    project.run("apply --yes").exits(0);
    project.wait_until_nothing_runs();
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(started(&project), before);

    project.run("start backup").exits(0);
    let next = wait_for_run(&project, "follows", |run| run["number"] == before + 1);
    assert_eq!(next["missed"], 0);
}

#[test]
fn a_run_is_stopped_by_cancel_by_ctrl_c_by_its_timeout_and_by_a_delete() {
    let project = Project::applied(&backup("schedule = 'manual'"));
    project.write("hold", "");
    let begin = || {
        let (before, run) = (started(&project), project.start("run backup"));
        wait_until("it runs", || started(&project) > before);
        run
    };
    let run = begin();
    project.run("run backup --cancel").exits(0);
    run.finish().exits(1).says("asked for that");
    let run = begin();
    processes::signal(run.pid(), processes::Signal::INT);
    assert_ne!(run.finish().code, Some(0));
    assert!(runs(&project).iter().all(|run| run["state"] == "cancelled"));
    project.run("status --check").exits(0);

    project.run("set backup timeout=300ms").exits(0);
    project.run("run backup").exits(1).says("300ms");
    project.run("set backup --unset timeout").exits(0);
    let run = begin();
    project.run("destroy --yes").exits(0);
    run.finish().exits(1);
    project.wait_until_nothing_runs();
}

#[test]
fn a_cancel_or_a_timeout_also_stops_what_has_left_the_process_group() {
    let project = Project::applied(
        "[task.a]\nschedule = 'manual'\ncommand = 'setsid sleep 3601 & timeout 3600 sleep 3601; true'",
    );
    let run = project.start("run a");
    wait_until("both run", || project.running("sleep 3601").len() == 2);
    project.edit_manifest("task.a", "task.b");
    project.run("plan").exits(0).says("deleting task.a stops its run 1");
    project.run("run a --cancel").exits(0);
    assert!(project.running("sleep 3601").is_empty());
    run.finish().exits(1);
    project.run("run a --timeout 500ms").exits(1).says("longer than --timeout");
    project.run("set a timeout=500ms").exits(0);
    project.run("run a").exits(1).says("timed out");
    assert!(project.running("sleep 3601").is_empty());
}

#[test]
fn taking_the_schedule_away_does_not_run_the_task() {
    let project = Project::applied(&backup("schedule = 'manual'"));
    project.run("set backup --unset schedule").exits(2).says("would run now");
    project.run("set backup every=24h --unset schedule").exits(0);
    project.run("rollback backup --yes").exits(0);
    assert_eq!(task(&project)["state"], "manual");
}

#[test]
fn run_is_refused_if_only_the_shell_has_a_secret() {
    let project = Project::new(&backup("env = { T = '${{ secret.T }}' }"));
    project.run_after("export T=of-the-shell", "apply --yes").exits(0);
    project.run_after("export T=of-the-shell", "run backup").exits(2).says("the secret T");
    project.run("status --check").exits(0);
}

#[test]
fn a_run_gets_its_secrets_and_its_log_does_not() {
    let project = Project::new(
        "[task.a]\nschedule = 'manual'\nenv = { T = '${{ secret.T }}' }\ncommand = 'echo $T > got; echo $T; exit 1'",
    );
    project.write(".env", "T=m4rk3r-of-a-run");
    project.run("apply --yes").exits(0);
    project.run("run a").exits(1).says("(secret T)");
    assert_eq!(project.read("got").unwrap(), "m4rk3r-of-a-run\n");
    crate::leaks::assert_nowhere(&project, "m4rk3r", ".trueup/logs", &["logs a", "events"]);
}

#[test]
fn a_wrong_schedule_is_refused_with_its_line() {
    for (settings, error) in [
        ("schedule = '61 * * * *'", "trueup.toml:4: task.backup.schedule: must be five cron"),
        ("schedule = '0 0 31 2 *'", "is never due"),
        ("schedule = '@daily'\ntimezone = 'Europe/Berln'", "`Europe/Berlin`"),
        ("every = '10ms'", "at least 1s"),
        ("every = '1h'\nschedule = '@daily'", "cannot be given together"),
    ] {
        Project::new(&backup(settings)).run("validate").exits(2).says(error);
    }
}

#[test]
fn the_console_runs_a_task_and_shows_its_runs() {
    let project = Project::applied(&backup("schedule = '30 2 29 2 *'"));
    let mut console = Terminal::open(&project, &[], &[]);
    console.shows(&["backup", "next run"]);
    project.write("fail", "");
    console.press(":run backup\r");
    console.shows(&["Run task.backup"]);
    console.press("y");
    console.shows(&["exited with status 7"]);
    assert_eq!(started(&project), 1);
}

#[test]
#[ignore = "needs etcd"]
fn a_task_that_moves_between_hosts_runs_each_due_time_once() {
    let mut site = Site::applied(&backup("every = '1s'\non = 'host.a'"));
    wait_for_another_start(&site.hosts[0]);
    site.operator.run("set backup on=host.b").exits(0);
    wait_for_another_start(&site.hosts[1]);
    site.kill_agent(1);
    site.operator.run("run backup").exits(1).says("host.b is unreachable");
    site.agents[1] = site.agent(1);
    let Site { operator, hosts, .. } = &site;
    wait_for_run(operator, "makes up", |run| run["missed"].as_u64() > Some(0));
    pause(operator);
    operator.run("run backup").exits(0);
    operator.run("logs backup").exits(0).says("working");
    let all = runs(operator);
    assert_eq!(all.last().unwrap()["number"], hosts.iter().map(started).sum::<usize>());
    let due: BTreeSet<_> = all.iter().map(|run| run["due"].to_string()).collect();
    assert_eq!((due.len(), started(operator)), (all.len(), 0));
}
