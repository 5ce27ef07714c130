//! What an earlier trueup has stored or started, and what a later one has.
//!
//! Nothing in `tests/fixtures` is ever rewritten: it is what each format has left on users' disks.

use std::{fs, path::Path};

use serde_json::Value;

use crate::{
    harness::{BINARY, Project, etcd::Etcd, load::Load, processes, wait_until},
    leaks::assert_nowhere,
};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

fn kept(state: &[&str]) -> (Project, Value) {
    kept_in("format-1", state)
}

/// The project as it was, with these files of its state folder.
fn kept_in(fixture: &str, state: &[&str]) -> (Project, Value) {
    let project = Project::empty();
    fs::create_dir(project.root.join(".trueup")).unwrap();
    let inside = state.iter().map(|&name| (name, ".trueup"));
    for (name, folder) in inside.chain([("trueup.toml", "."), ("export.json", ".")]) {
        fs::copy(
            Path::new(FIXTURES).join(fixture).join(name),
            project.root.join(folder).join(name),
        )
        .unwrap();
    }
    project.write(".env", "TOKEN=not-a-real-secret");
    let export = serde_json::from_str(&project.read("export.json").unwrap()).unwrap();
    (project, export)
}

/// A later trueup may add fields, and may lose or change none but the key, which no export has any more.
#[track_caller]
fn assert_holds(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (Value::Object(_), Value::Object(fields)) => {
            let is_kept = |name| name != "format" && !(name == "key" && path.ends_with("secrets"));
            for (name, value) in fields.iter().filter(|(name, _)| is_kept(*name)) {
                assert_holds(&now[name], value, &format!("{path}.{name}"));
            }
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            for (at, (now, then)) in now.iter().zip(then).enumerate() {
                assert_holds(now, then, &format!("{path}.{at}"));
            }
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

/// Only the files, which were in another folder, and the step that was interrupted have anything to do.
#[track_caller]
fn assert_nothing_would_restart_or_run_again(project: &Project) {
    let plan = project.run("plan --json").exits(0).json();
    for step in plan["steps"].as_array().unwrap() {
        let address = step["address"].as_str().unwrap();
        assert!(address.starts_with("file.") || address == "script.stuck", "{step}");
    }
    assert_eq!(plan["overrides"][0]["live"], 3);
}

#[test]
fn a_store_of_format_1_opens_whole() {
    let (project, export) = kept(&["state.db", "state.revision"]);
    project.run("state verify").exits(0).says("13 records, 19 resources, no faults");
    assert_holds(&project.export(), &export, "");
    assert_nothing_would_restart_or_run_again(&project);
    assert_eq!(project.status()["steps"][0]["undecided"], true);
    project.run("history file.gone").exits(0).says("operator@ops-1");
}

#[test]
fn an_export_of_format_1_is_imported_whole() {
    let (project, mut export) = kept(&[]);
    project.run("state verify export.json").exits(0);
    // The balancer's port may be taken here, which fails a step and loses nothing.
    let imported = project.run("state import export.json --yes");
    assert!(matches!(imported.code, Some(0 | 1)), "{imported:?}");
    let now = project.export();
    for record in export["records"].as_array_mut().unwrap() {
        // The import is itself a change of each record.
        record.as_object_mut().unwrap().retain(|field, _| field != "revision" && field != "serial");
    }
    for part in ["name", "mark", "records", "secrets", "last_apply", "last_rollback"] {
        assert_holds(&now[part], &export[part], part);
    }
    for address in ["task.migrate", "file.config", "http.flag", "script.bucket"] {
        let [now, then] = [&now, &export].map(|state| {
            state["resources"]
                .as_array()
                .unwrap()
                .iter()
                .find(|it| it["address"] == address)
                .unwrap()
        });
        assert_holds(now, then, address);
    }
    project.run("history file.gone").exits(0).says("operator@ops-1");
}

/// Of a stack with a secret, an `env_file` and a password that a script has made up.
#[track_caller]
fn assert_secrets_work_and_are_not_stored(project: &Project) {
    project.write("web.env", "MAIL_PASSWORD=sunshine\n");
    project.run("plan --check").exits(0);
    project.run("reconcile").exits(0);
    project.run("plan --check").exits(0);
    project.run("state verify").exits(0);
    assert_eq!((project.export()["format"].clone(), project.read("runs")), (2.into(), None));
    let values = ["PASSWORD", "TOKEN", "MAIL_PASSWORD"];
    let values = values.map(|name| processes::variable(project.pids()[0], name).unwrap());
    assert_eq!(values, ["plum-kettle", "not-a-real-secret", "sunshine"]);

    let key = project.run("state key").exits(0).out;
    project.kill_everything();
    let store = rusqlite::Connection::open(project.root.join(".trueup/state.db")).unwrap();
    store.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    drop(store);
    for value in ["plum-kettle", key.trim()] {
        assert_nowhere(project, value, ".trueup/state.db", &[]);
    }
}

#[test]
fn a_store_of_format_1_is_migrated_with_nothing_to_restart_or_run_again() {
    let (project, export) = kept_in("format-1-secrets", &["state.db", "state.revision"]);
    assert!(export.to_string().contains("plum-kettle"));
    assert_secrets_work_and_are_not_stored(&project);
}

#[test]
fn an_export_of_format_1_is_migrated_as_it_is_imported() {
    let (project, _) = kept_in("format-1-secrets", &[]);
    project.write("web.env", "MAIL_PASSWORD=sunshine\n");
    project.run("state import export.json").exits(0);
    assert_secrets_work_and_are_not_stored(&project);
}

#[test]
fn a_store_of_format_2_opens_whole() {
    let (project, export) = kept_in("format-2", &["state.db", "state.revision", "key"]);
    assert_holds(&project.export(), &export, "");
    assert_secrets_work_and_are_not_stored(&project);
}

#[test]
fn a_newer_store_or_export_is_refused_untouched() {
    let (project, mut export) = kept(&["state.db", "state.revision"]);
    export["format"] = 3.into();
    project.write("newer.json", &export.to_string());
    let before = project.files_under(".trueup/state.db");
    for line in ["state import newer.json --yes", "state verify newer.json"] {
        project.run(line).exits(2).says("has format 3, and this trueup reads formats 1 to 2");
    }
    assert_eq!(project.files_under(".trueup/state.db"), before);

    let store = rusqlite::Connection::open(project.root.join(".trueup/state.db")).unwrap();
    store.pragma_update(None, "user_version", 3).unwrap();
    drop(store);
    let before = project.files_under(".trueup/state.db");
    for line in ["get", "apply --yes", "destroy --yes", "agent", "state import export.json --yes"] {
        project.run(line).exits(1).says("has format 3 and this trueup reads up to 2");
        assert_eq!(project.files_under(".trueup/state.db"), before, "{line}");
    }
}

#[test]
#[ignore = "needs etcd"]
fn a_store_in_etcd_bears_its_format_and_a_newer_one_is_refused_untouched() {
    let etcd = Etcd::of(1);
    let project = Project::applied(&(etcd.head("") + "[task.a]\ncommand = 'true'\n"));
    project.write("export.json", &project.export().to_string());
    assert_eq!(etcd.ctl("get --print-value-only /trueup/shop/~format").unwrap().trim(), "2");
    etcd.ctl("put /trueup/shop/~format 3").unwrap();
    let stored = || {
        ["record/", "entry/", "change/", "~format"]
            .map(|it| etcd.ctl(&format!("get --prefix /trueup/shop/{it}")))
    };
    let before = stored();
    for line in ["get", "apply --yes", "destroy --yes", "state import export.json --yes"] {
        project.run(line).exits(1).says("has format 3 and this trueup reads up to 2");
    }
    assert_eq!(stored(), before);
}

#[test]
fn replacing_the_binary_under_running_services_restarts_none() {
    let project = Project::new(
        r#"
[service.web]
command = ["./trueup", "sample", "web"]
instances = 2
port = "auto"
[balancer.edge]
kind = "builtin"
listen = "127.0.0.1:0"
[route.web]
service = "web"
balancers = ["edge"]
"#,
    );
    let install = || {
        // Another process copies it, so that no thread here forks while it is open for writing.
        let line = "cp \"$0\" next && mv next trueup";
        let mut shell = std::process::Command::new("sh");
        assert!(
            shell.args(["-c", line, BINARY]).current_dir(&project.root).status().unwrap().success()
        );
    };
    let installed = |line| project.run_after("exec ./trueup \"$@\"", line);
    install();
    installed("apply --yes").exits(0);
    let (pids, balancers, agent) = (project.pids(), project.balancers(), project.agent().unwrap());
    let load = Load::on([balancers[0].1]);

    // The agent's own file is gone now, and it still has to start things.
    install();
    assert!(
        fs::read_link(format!("/proc/{agent}/exe"))
            .unwrap()
            .to_string_lossy()
            .ends_with("(deleted)")
    );
    project.edit_manifest(
        "[route.web]",
        "[balancer.more]\nkind = 'builtin'\nlisten = '127.0.0.1:0'\n[route.web]",
    );
    installed("apply --yes").exits(0);
    assert_eq!(project.agent(), Some(agent));

    processes::signal(agent, processes::Signal::TERM);
    wait_until("the old agent has gone", || project.agent().is_none());
    installed("scale web +1").exits(0);
    installed("reconcile").exits(0);
    load.assert_none_failed();
    assert_eq!((&project.pids()[..2], project.balancers()[0]), (&pids[..], balancers[0]));
    assert_eq!(project.instances("restarts"), [0, 0, 0]);
}
