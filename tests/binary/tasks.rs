//! Tasks, and one-off commands.

use serde_json::json;

use crate::harness::{Project, processes, wait_until};

/// A task that logs each run, waits while the file `hold` exists, and fails if the file `fail`
/// exists.
pub const MIGRATE: &str = r#"
[vars]
release = "1"

[task.migrate]
command = """echo $V >> ran; echo step one of $V
while test -e hold; do sleep 0.02; done; test ! -e fail"""
env = { V = "${{ var.release }}" }

[file.after]
path = "after"
content = "${{ var.release }}"
depends_on = ["task.migrate"]
"#;

fn facts(project: &Project) -> [String; 2] {
    ["ran", "after"].map(|name| project.read(name).unwrap_or_default().replace('\n', ""))
}

#[test]
fn a_task_runs_once_for_each_change_and_for_nothing_else() {
    let project = Project::new(MIGRATE);
    project.run("plan").exits(0).says("> run     task.migrate");
    assert_eq!(project.run("apply --yes --json").exits(0).json()["ran"], 1);
    for line in ["apply --yes", "refresh", "reconcile", "set migrate annotation=x timeout=1h"] {
        project.run(line).exits(0);
    }
    project.edit_manifest("task.migrate", "task.schema");
    project.run("apply --yes --prune --reset").exits(0);
    assert_eq!(facts(&project), ["1", "1"]);

    project.run("set schema run_on=[\"again\"]").exits(0);
    project.run("apply --yes --var release=2").exits(0);
    project.run("rollback var.release").exits(0);
    project.run("reconcile").exits(0);
    assert_eq!(facts(&project), ["112", "1"]);
    project.run("history schema").exits(0).says("not run again");
    let log = project.run("logs schema").exits(0);
    log.says("step one of 2");
    log.says("--- exited with status 0");

    project.write("export.json", &project.run("state export").exits(0).out);
    project.run("state import export.json").exits(0);
    project.run("plan --check").exits(0).says("Last applied by");
    project.run("destroy --yes").exits(0);
    assert_eq!(facts(&project), ["112", ""]);
}

#[test]
fn concurrent_applies_run_a_task_once_and_all_report_its_failure() {
    let project = Project::applied(MIGRATE);
    for (release, code) in [(2, 0), (3, 1)] {
        project.write("hold", "");
        let line = format!("apply --yes --json --var release={release}");
        let first = project.start(&line);
        wait_until("it runs", || facts(&project)[0].ends_with(&release.to_string()));
        let others = [&*line, "apply --yes --json", "reconcile --json"].map(|it| project.start(it));
        wait_until("they wait", || others.iter().all(|it| it.printed().contains("\"for ")));
        project.run("logs migrate").exits(0).says(&format!("step one of {release}"));
        if code == 1 {
            project.write("fail", "");
        }
        project.remove("hold");
        for operator in others.into_iter().chain([first]) {
            operator.finish().exits(code);
        }
    }
    assert_eq!(facts(&project), ["123", "2"]);
    assert_eq!(project.status()["tasks"][0]["state"], "failed");
    project.remove("fail");
    project.run("set migrate annotation=x").exits(1).says("only a new apply");
    project.run("plan").exits(0).says("retry after a failure");
    project.run("apply --yes").exits(0);
    assert_eq!(facts(&project), ["1233", "3"]);
}

#[test]
fn an_interrupted_run_needs_manual_resolution() {
    let project = Project::applied(MIGRATE);
    for (release, finding, after) in [(2, "--exists", "12"), (3, "--absent", "1233")] {
        project.write("hold", "");
        let apply = project.start(&format!("apply --yes --var release={release}"));
        wait_until("it runs", || facts(&project)[0].ends_with(&release.to_string()));
        processes::kill(apply.pid());
        apply.finish();
        assert_eq!(project.status()["steps"][0]["undecided"], true);
        for line in ["apply --yes", "reconcile"] {
            project.run(line).exits(5).says("still active as process");
        }
        project.run("status --check").exits(4).says("still active");
        project.run("state resolve migrate --absent").exits(3).says("still active");
        project.remove("hold");
        project.wait_until_nothing_runs();
        project.run("apply --yes").exits(5).says("state resolve task.migrate --exists");
        assert_eq!(facts(&project)[1], (release - 1).to_string());
        project.run(&format!("state resolve migrate {finding}")).exits(0);
        project.run("reconcile").exits((finding == "--absent").into());
        project.run("apply --yes").exits(0);
        assert_eq!(facts(&project), [after, &release.to_string()]);
    }
    project.run("state resolve migrate --exists").exits(2).says("no interrupted or pending run");
    project.write("hold", "");
    project.run("apply --yes --var release=4 --timeout 300ms").exits(5).says("timed out after");
    project.wait_until_nothing_runs();
}

#[test]
fn a_first_run_that_fails_starts_no_service_and_shows_no_secret() {
    let project = Project::new(
        r#"
        [task.seed]
        command = "echo using $KEY and [$STRAY]; exit 3"
        env = { KEY = "${{ secret.KEY }}" }

        [service.web]
        command = ["sleep", "1000"]
        depends_on = ["task.seed"]
        "#,
    );
    project.write(".env", "KEY=hunter2-hunter2\n");
    let failed = project.run("apply --yes").exits(1);
    failed.says("and []");
    project.run("scale web 2").exits(1).says("task.seed");
    assert!(project.running("sleep").is_empty());
    let stored = project.files_under(".trueup").into_values();
    for text in
        stored.map(|it| String::from_utf8_lossy(&it).into_owned()).chain([failed.out, failed.err])
    {
        assert!(!text.contains("hunter2"));
    }
    assert_eq!(project.status()["tasks"][0]["last_run"], json!(null));
    project.run("destroy --yes").exits(0);
}

#[test]
fn run_uses_the_services_environment_and_returns_the_commands_exit_code() {
    let project = Project::new(
        r#"
        [service.web]
        command = ["sleep", "1000"]
        dir = "app"
        env_file = "more.env"
        env = { KEY = "${{ secret.KEY }}", MODE = "prod" }
        instances = 0

        [file.keep]
        path = "app/keep"
        content = ""
        "#,
    );
    project.write(".env", "KEY=hunter2\n");
    project.write("more.env", "MODE=test\nMORE=yes\n");
    project.run("apply --yes").exits(0);
    let ran = project.run("run web -- sh -c echo~$(ls)~$KEY~$MODE~$MORE~[$STRAY$PORT];exit~42");
    assert_eq!(ran.exits(42).out, "keep hunter2 prod yes []\n");
    assert_eq!(project.run("run web -- echo --json $KEY").exits(0).out, "--json $KEY\n");
    project.run("run web -- no-such-program").exits(127).says("no-such-program");
    project.run("run web -- ./keep").exits(126);
    project.run("run keep -- true").exits(2).says("for services and tasks");
    project.run("run wbe -- true").exits(2).says("did you mean");
    project.run("run web").exits(2);
}

#[test]
fn no_other_command_bypasses_a_failed_task() {
    let project = Project::applied(MIGRATE);
    project.write("fail", "");
    project.run("apply --yes --var release=2").exits(1);
    for line in ["set after annotation=x", "reconcile after"] {
        project.run(line).exits(1).says("waiting for task.migrate");
    }
    project.remove("fail");
    assert_eq!(facts(&project), ["12", "1"]);
    project.edit_manifest("task.migrate", "task.schema");
    project.run("apply --yes --prune").exits(0);
    assert_eq!(facts(&project), ["122", "2"]);
}

#[test]
fn an_edited_program_runs_again_and_a_rollback_of_its_release_does_not_run_it() {
    let watched = "run_on = [\"${{ file.sql.digest }}\"]\n[file.sql]\npath = \"sql\"\nexternal = true\n[file.after]";
    let project = Project::new(&MIGRATE.replace("[file.after]", watched));
    project.write("sql", "one");
    project.run("apply --yes").exits(0);
    project.write("sql", "two");
    project.run("apply --yes --var release=2").exits(0);
    project.write("sql", "three");
    project.run("apply --yes").exits(0);
    project.run("rollback --operation last").exits(2).says("changed no record");
    project.run("rollback release").exits(0);
    assert_eq!(facts(&project), ["122", "1"]);
}

#[test]
fn a_superseded_deploy_does_not_report_success() {
    let project = Project::applied(MIGRATE);
    project.write("hold", "");
    let first = project.start("apply --yes --var release=2");
    wait_until("it runs", || facts(&project)[0] == "12");
    let second = project.start("apply --yes --var release=3");
    wait_until("it is stored", || project.record("release")["spec"]["value"] == "3");
    project.remove("hold");
    let first = first.finish().exits(1);
    first.says("changed value during this operation");
    assert!(!first.err.contains("rollback"));
    second.finish().exits(0);
    assert_eq!(facts(&project), ["123", "3"]);
}
