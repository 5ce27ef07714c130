//! `state export`, `import`, `verify` and `forget`.

use serde_json::{Value, json};

use crate::harness::{Project, Ran, api::Api, wait_until};

const FILES: &str = "name = 'shop'
[file.a]
path = 'a'
content = 'key ${{ secret.KEY }}'
[file.b]
path = 'b'
content = '${{ file.a.path }}'
";

const ROUTED: &str = "[service.web]
command = ['./trueup', 'sample', 'web']
port = 'auto'
[balancer.edge]
kind = 'builtin'
listen = '127.0.0.1:0'
[route.web]
service = 'web'
balancers = ['edge']
";

fn applied(more: &str) -> Project {
    let project = Project::new(&format!("{FILES}{more}"));
    project.write(".env", "KEY=opensesame");
    project.run("apply --yes").exits(0);
    project
}

fn import(project: &Project, export: &Value) -> Ran {
    project.write("state.json", &export.to_string());
    project.run("state import state.json --json")
}

fn find<'a>(export: &'a mut Value, list: &str, address: &str) -> &'a mut Value {
    export[list].as_array_mut().unwrap().iter_mut().find(|item| item["address"] == address).unwrap()
}

#[test]
fn an_export_restores_a_lost_state_with_its_history_and_nothing_to_do() {
    let project = applied("");
    project.run("set b annotation=kept").exits(0);
    let (export, key) = (project.export(), project.run("state key").exits(0).out);
    std::fs::remove_dir_all(project.root.join(".trueup")).unwrap();
    project.write(".env", &format!("KEY=opensesame\nTRUEUP_KEY={key}"));
    import(&project, &export).exits(0);
    assert_eq!(project.export()["resources"], export["resources"]);
    project.run("state verify").exits(0);
    project.run("plan --check").exits(0);
    project.run("rollback b").exits(0);
    project.run("delete a --yes").exits(2).says("needed by file.b");
    project.run("destroy --yes").exits(0);
    assert_eq!((project.read("a"), project.read("b")), (None, None));
}

#[test]
fn an_import_backs_up_the_old_state_and_loses_no_running_instance() {
    let project = applied(ROUTED);
    let (older, pids) = (project.export(), project.pids());
    project.run("scale web 3").exits(0);
    let summary = import(&project, &older).exits(0).json();
    wait_until("the count is back", || project.running("./trueup sample").len() == 1);
    assert_eq!(project.pids()[..1], pids);
    let kept = std::fs::read(summary["backup"].as_str().unwrap()).unwrap();
    let mut kept: Value = serde_json::from_slice(&kept).unwrap();
    assert_eq!(find(&mut kept, "records", "service.web")["spec"]["instances"], 3);
    project.run("state verify").exits(0);
}

#[test]
fn verify_lists_every_fault_and_import_refuses_them() {
    let project = applied(ROUTED);
    let sound = project.export();
    let mut broken = sound.clone();
    let twice = find(&mut broken, "resources", "file.b").clone();
    find(&mut broken, "resources", "file.a")["dependencies"] = json!(["file.b", "file.gone"]);
    find(&mut broken, "records", "file.b")["spec"]["mode"] = json!("0600");
    broken["records"].as_array_mut().unwrap().retain(|record| record["address"] != "balancer.edge");
    let resources = broken["resources"].as_array_mut().unwrap();
    resources.retain(|resource| resource["address"] != "route.web");
    resources.push(twice);

    import(&project, &broken).exits(2).says("6 faults");
    assert_eq!(project.export()["records"], sound["records"]);
    let faults = project.run("state verify state.json --json").exits(1).json()["faults"].clone();
    let mut kinds: Vec<_> =
        faults.as_array().unwrap().iter().map(|f| f["kind"].as_str().unwrap()).collect();
    kinds.sort_unstable();
    let expected = [
        "bad_hash",
        "cycle",
        "duplicate_address",
        "missing_balancer",
        "missing_dependency",
        "missing_parent",
    ];
    assert_eq!(kinds, expected);
    for text in ["", "{}", "{\"format\": 2}", "{\"format\": 1, \"records\": 7}"] {
        project.write("state.json", text);
        project.run("state import state.json").exits(2);
    }
}

#[test]
fn another_stacks_state_and_a_busy_stack_are_refused() {
    let api = Api::start();
    let project = applied(&api.manifest(&["d"]));
    let mut export = project.export();
    api.content().held = Some("put");
    let set = project.start("set d body.on=false --timeout 1h");
    wait_until("it is at work", || api.content().documents["/d"].contains("false"));
    import(&project, &export).exits(3).says("busy");
    api.content().held = None;
    set.finish().exits(0);
    export["name"] = json!("other");
    import(&project, &export).exits(2).says("another stack");
    import(&Project::new(FILES), &export).exits(2).says("another stack");
}

#[test]
fn an_import_reverts_steps_in_flight_with_a_warning_and_keeps_applied_resources() {
    let project = applied("");
    let sound = project.export();
    let mut export = sound.clone();
    let mut updating = find(&mut export, "resources", "file.a").clone();
    let mut creating = json!({"address": "file.c", "status": "creating", "inputs": {}});
    (updating["status"], updating["generation"]) = (json!("updating"), json!(9));
    creating["dependencies"] = json!(["file.a"]);
    find(&mut export, "resources", "file.b")["status"] = json!("deleting");
    export["resources"].as_array_mut().unwrap().extend([updating, creating]);
    let warnings = import(&project, &export).exits(0).json()["warnings"].clone();
    assert_eq!(warnings.as_array().unwrap().len(), 3, "{warnings}");
    assert_eq!(project.export()["resources"], sound["resources"]);
    project.run("state verify").exits(0);
}

#[test]
fn a_forgotten_resource_is_left_untouched() {
    let project = applied("");
    project.run("state forget a").exits(0).says("its record is kept for file.b");
    project.run("state verify").exits(0);
    project.run("state forget b").exits(0);
    project.run("destroy --yes").exits(0);
    assert!(project.read("a").is_some() && project.read("b").is_some());
    project.run("state forget b").exits(2);
}

#[test]
fn a_failed_delete_of_an_old_copy_is_retried_until_it_is_forgotten() {
    let (old, new) = (Api::start(), Api::start());
    let project = Project::applied(&old.manifest(&["a"]));
    old.content().answer = Some((403, "no"));
    project.write("trueup.toml", &new.manifest(&["a"]));
    for _ in 0..2 {
        project.run("apply --yes").exits(1).says("DELETE returned 403");
    }
    project.run("state forget a --old").exits(0);
    project.run("apply --yes").exits(0);
    project.run("destroy --yes").exits(0);
    assert!(new.content().documents.is_empty());
}
