//! Exit code 0 means that a command has done its work, and a plan predicts what will happen.

use serde_json::{Value, json};

use crate::harness::{Project, processes};

const WEB: &str = "[service.web]\ncommand = 'exec sleep 3600'\nrollout = { min_healthy = '0s' }\n";

#[test]
fn a_state_folder_that_cannot_be_read_is_an_error() {
    let project = Project::new(WEB);
    // Root can read any folder, but nobody can follow a symlink loop.
    std::os::unix::fs::symlink(".trueup", project.root.join(".trueup")).unwrap();
    for line in ["status --check", "get", "state export", "history", "plan", "state verify"] {
        project.run(line).exits(1).says(".trueup");
    }
}

#[test]
fn apply_fails_on_a_service_that_keeps_crashing_soon_after_its_start() {
    let project = Project::new("[service.web]\ncommand = 'sleep 2; exit 1'");
    project.run("apply --yes").exits(1).says("exited with status 1");
    project.run("status --check").exits(4);
}

#[test]
fn a_restart_during_a_failed_task_does_not_happen_again_later() {
    let project = Project::applied(&format!(
        "{WEB}depends_on = ['task.t']\n[task.t]\ncommand = '! test -e broken'\nrun_on = [1]"
    ));
    project.write("broken", "");
    project.edit_manifest("[1]", "[2]");
    project.run("apply --yes").exits(1);
    project.run("restart web").exits(0);
    let pids = project.pids();
    project.remove("broken");
    project.run("apply --yes").exits(0);
    project.run("reconcile").exits(0);
    assert_eq!(project.pids(), pids);
}

#[test]
fn a_plan_names_the_services_that_will_restart_and_no_others() {
    let service = |name: &str, more: &str| format!("{}{more}\n", WEB.replace("web", name));
    let project = Project::new(
        &[
            "[vars]\nrelease = 'one'\n[file.conf]\npath = 'conf'\ncontent = 'first'\n".to_owned(),
            service("by-secret", "env = { T = '${{ secret.TOKEN }}' }"),
            service("by-var", "env = { R = '${{ var.release }}' }"),
            service("by-file", "restart_on = ['file.conf']"),
            service("by-path", "env = { CONF = '${{ file.conf.path }}' }\nstop_timeout = '9s'"),
        ]
        .concat(),
    );
    project.write(".env", "TOKEN=opensesame");
    project.run("apply --yes").exits(0);
    let pids = || -> Vec<(Value, Value)> {
        let services = project.status()["services"].take();
        let pid = |it: &Value| (it["address"].clone(), it["instances"][0]["pid"].clone());
        services.as_array().unwrap().iter().map(pid).collect()
    };
    let restarts = |name: Option<&str>, reason: &str| {
        let (before, expected) =
            (pids(), Vec::from_iter(name.map(|it| json!(format!("service.{it}")))));
        let planned = project.run("plan --json").exits(0).json()["restarts"].take();
        let named: Vec<_> =
            planned.as_array().unwrap().iter().map(|it| it["address"].clone()).collect();
        assert_eq!(named, expected);
        assert!(planned.to_string().contains(reason), "{planned}");
        assert_eq!(project.run("plan").out.contains("Restarts:"), name.is_some());
        project.run("apply --yes").exits(0);
        let restarted = pids().into_iter().filter(|it| !before.contains(it));
        assert_eq!(restarted.map(|(address, _)| address).collect::<Vec<_>>(), expected);
    };
    project.write(".env", "TOKEN=rotated-since");
    restarts(Some("by-secret"), "TOKEN");
    project.edit_manifest("'one'", "'two'");
    restarts(Some("by-var"), "release");
    project.edit_manifest("'first'", "'second'");
    restarts(Some("by-file"), "file.conf");
    project.edit_manifest("'9s'", "'8s'");
    restarts(None, "");
}

#[test]
fn a_stop_is_not_reported_as_a_delete_and_a_protected_service_needs_confirmation() {
    let project = Project::applied(&format!("{WEB}protect = true"));
    let pid = project.pids()[0];
    for line in ["stop web", "scale web 0", "set web state=stopped"] {
        project.run(line).exits(2).says("service.web is protected");
    }
    assert!(processes::is_alive(pid));
    let stopped = project.run("stop web --yes").exits(0);
    assert!(stopped.out.contains("stopped") && !stopped.out.contains("delet"), "{stopped:?}");
}

#[test]
fn a_second_rollback_of_the_last_deploy_fails_and_names_the_one_before() {
    let project = Project::applied(
        "[vars]\nrelease = '1'\n[file.release]\npath = 'release'\ncontent = '${{ var.release }}'",
    );
    let second = project.run("apply --yes --var release=2 --json").exits(0).json()["id"].take();
    project.run("apply --yes --var release=3").exits(0);
    project.run("rollback --operation last").exits(0).says("release 2 → 3");
    let advice = format!("rollback --operation {:.8}", second.as_str().unwrap());
    project.run("rollback --operation last").exits(2).says(&advice);
    assert_eq!(project.read("release").unwrap(), "2");
    project.run(&advice).exits(0).says("release 1 → 2");
    assert_eq!(project.read("release").unwrap(), "1");
}

#[test]
fn removing_instances_from_the_manifest_keeps_the_current_count() {
    let project = Project::applied(&format!("{WEB}instances = 2"));
    project.run("scale web 5").exits(0);
    project.edit_manifest("instances = 2", "");
    project.run("apply --yes").exits(0);
    assert_eq!(project.pids().len(), 5);
}
