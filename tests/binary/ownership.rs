//! trueup deletes nothing that it did not create, and no resource, port or prefix has two owners.

use std::process::Command;

use crate::harness::{Project, api::Api, etcd::Etcd, http, wait_until};

const APP_CONF: &str = "[file.app]\npath = 'app.conf'\ncontent = 'one'\n";

fn copy_of(original: &Project) -> Project {
    let copy = Project::empty();
    copy.remove("trueup");
    let mut cp = Command::new("cp");
    assert!(cp.arg("-r").arg(original.root.join(".")).arg(&copy.root).status().unwrap().success());
    copy
}

/// Returns the content of the only backup, asserting that the output names it.
fn backup_text(project: &Project, said: &str) -> String {
    let backups = project.files_under(".trueup/backups");
    let [(path, text)] = Vec::from_iter(backups).try_into().unwrap();
    assert!(said.contains(path.file_name().unwrap().to_str().unwrap()), "{said}");
    String::from_utf8(text).unwrap()
}

#[test]
fn a_copied_folder_cannot_change_the_originals_resources_and_a_moved_one_can() {
    let (api, original) = (Api::start(), Project::empty());
    let outside = original.outer().join("outside.conf");
    let file = format!("[file.outside]\npath = '{}'\ncontent = 'x'\n", outside.display());
    original.write("trueup.toml", &(file + &api.manifest(&["flag"])));
    original.run("apply --yes").exits(0);

    let copy = copy_of(&original);
    for line in ["destroy --yes", "delete flag --yes", "set outside content=y", "reconcile --yes"] {
        copy.run(line).exits(2).says("the state here is a copy of the state in");
    }
    assert_eq!(std::fs::read_to_string(&outside).unwrap(), "x");
    assert_eq!(api.content().documents.len(), 1);

    let mut moved = original;
    let new_root = moved.root.with_file_name("moved");
    std::fs::rename(&moved.root, &new_root).unwrap();
    moved.root = new_root;
    moved.run("destroy --yes").exits(0);
    assert_eq!((outside.exists(), api.content().documents.len()), (false, 0));
}

#[test]
fn a_copy_does_not_delete_the_originals_relative_files() {
    let original = Project::applied(APP_CONF);
    let destroyed = copy_of(&original).run("destroy --yes");
    assert_eq!(original.read("app.conf").as_deref(), Some("one"), "{destroyed:?}");
}

#[test]
fn a_pre_existing_file_is_not_deleted_unless_adopted() {
    let project = Project::new(APP_CONF);
    project.write("app.conf", "one");
    project.run("apply --yes").exits(0).says("a delete leaves it in place");
    project.run("set app content=two").exits(0);
    project.run("set app path=moved.conf").exits(0);
    project.run("destroy --yes").exits(0);
    assert_eq!(
        (project.read("app.conf").as_deref(), project.read("moved.conf")),
        (Some("two"), None)
    );

    project.write("app.conf", "one");
    project.run("apply --yes").exits(0);
    project.run("set app adopt=true").exits(0);
    project.run("destroy --yes").exits(0);
    assert_eq!(project.read("app.conf"), None);
}

#[test]
fn a_pre_existing_document_is_not_deleted_and_keeps_its_other_fields() {
    let api = Api::start();
    api.content()
        .documents
        .insert("/flag".into(), r#"{"on": true, "owner": "another team"}"#.into());
    let project = Project::applied(&api.manifest(&["flag", "own"]));
    project.run("set flag body.on=false").exits(0);
    project.run("destroy --yes").exits(0);
    let left = serde_json::json!({ "on": false, "owner": "another team" }).to_string();
    assert_eq!(api.content().documents, [("/flag".to_owned(), left)].into());
}

#[test]
fn an_outside_edit_shows_in_the_plan_and_is_backed_up_when_overwritten() {
    let project = Project::applied(APP_CONF);
    project.write("app.conf", "by hand");
    project.edit_manifest("'one'", "'two'");
    project.run("plan").exits(0).says("content (drift): \"by hand\"");
    let applied = project.run("apply --yes").exits(0);
    assert_eq!(project.read("app.conf").unwrap(), "two");
    assert_eq!(backup_text(&project, &(applied.out + &applied.err)), "by hand");
}

#[test]
fn an_outside_edit_is_backed_up_when_its_file_is_deleted() {
    let project = Project::applied(APP_CONF);
    project.write("app.conf", "by hand");
    let destroyed = project.run("destroy --yes").exits(0);
    assert_eq!(backup_text(&project, &(destroyed.out + &destroyed.err)), "by hand");
}

#[test]
fn an_outside_edit_of_a_document_shows_in_the_plan_and_is_backed_up() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["flag"]));
    api.content().documents.insert("/flag".into(), r#"{"on": "by hand"}"#.into());
    project.edit_manifest("on = true", "on = false");
    project.run("plan").exits(0).says("(drift): \"by hand\"");
    let applied = project.run("apply --yes").exits(0);
    assert!(backup_text(&project, &(applied.out + &applied.err)).contains("by hand"));
}

#[test]
fn a_field_added_to_a_document_is_backed_up_unless_the_server_generated_it() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["flag"]));
    api.content()
        .documents
        .insert("/flag".into(), r#"{"on": true, "id": 1, "updated_at": 5}"#.into());
    project.run("set flag body.on=false").exits(0);
    api.content().documents.insert("/flag".into(), r#"{"on": false, "note": "by hand"}"#.into());
    let set = project.run("set flag body.on=true").exits(0);
    assert!(backup_text(&project, &(set.out + &set.err)).contains("by hand"));
}

#[test]
fn apply_fails_if_a_folder_has_replaced_a_file() {
    let project = Project::applied(APP_CONF);
    project.remove("app.conf");
    std::fs::create_dir(project.root.join("app.conf")).unwrap();
    project.run("apply --yes").exits(1).says("file.app");
}

#[test]
fn apply_recreates_a_missing_file() {
    let project = Project::applied(APP_CONF);
    project.remove("app.conf");
    project.run("plan --check").exits(4).says("the resource is missing");
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("app.conf").unwrap(), "one");
}

fn sleeper(name: &str, port: u16) -> String {
    format!(
        "[service.{name}]\ncommand = 'exec sleep 3600'\nport = {port}\nhealth = {{ command = 'true' }}\nrollout = {{ min_healthy = '0s' }}\n"
    )
}

#[test]
fn a_service_cannot_grow_into_a_balancers_port() {
    let (port, _reserved) = http::fixed_ports();
    let balancer = format!("[balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:{}'", port + 1);
    let project = Project::applied(&(sleeper("web", port) + &balancer));
    project.run("scale web 2").exits(2).says("balancer.edge");
    project.run(&format!("set edge listen=127.0.0.1:{port}")).exits(2).says("service.web");
    assert_eq!(project.record("web")["spec"]["instances"], 1);
}

#[test]
fn only_one_of_several_concurrent_claims_on_a_port_succeeds() {
    let (port, _reserved) = http::fixed_ports();
    let names = ["a", "b", "c"];
    let services = names.into_iter().zip(port..).map(|(name, port)| sleeper(name, port));
    let project = Project::applied(&services.collect::<String>());
    let sets = names.map(|name| project.start(&format!("set {name} port={}", port + 3)));
    let done = sets.map(|set| set.finish().code).into_iter().filter(|code| *code == Some(0));
    let holders = names.into_iter().filter(|name| project.record(name)["spec"]["port"] == port + 3);
    assert_eq!((done.count(), holders.count()), (1, 1));
    project.run("state verify").exits(0);
}

#[test]
#[ignore = "needs etcd"]
fn two_manifests_with_no_name_do_not_share_a_prefix() {
    let etcd = Etcd::of(1);
    let manifest =
        |name| format!("store = '{}'\n[service.{name}]\ncommand = 'exec sleep 3600'\n", etcd.url());
    let (first, second) = (Project::applied(&manifest("web")), Project::new(&manifest("api")));
    let pids = first.pids();
    for line in ["apply --yes --prune", "destroy --yes", "stop web"] {
        second.run(line).exits(2).says("Give this manifest a `name`");
    }
    second.edit_manifest("store =", "name = 'second'\nstore =");
    second.run("apply --yes --prune").exits(0);
    assert_eq!(first.pids(), pids);
    Project::new(&manifest("web")).run("scale web 2").exits(0);
    wait_until("a teammate's checkout has scaled it", || first.pids().len() == 2);
}
