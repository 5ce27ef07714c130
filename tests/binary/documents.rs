//! `http` documents, against a server that does not always behave.

use serde_json::json;

use crate::harness::{
    Project,
    api::Api,
    processes::{self, Signal},
    wait_until,
};

#[test]
fn a_document_is_put_repaired_and_deleted() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["a"]));
    assert_eq!(api.take_requests(), ["get /a", "put /a"]);
    api.content().documents.insert("/a".into(), r#"{"on": true, "added": "by the server"}"#.into());
    project.run("reconcile").exits(0);
    assert_eq!(api.take_requests(), ["get /a"], "with nothing to do, nothing is written");
    api.content().documents.insert("/a".into(), r#"{"on": false}"#.into());
    project.run("reconcile --check").exits(4).says("body.on");
    project.run("reconcile --yes").exits(0);
    assert_eq!(api.content().documents["/a"], r#"{"on":true}"#);
    project.run("delete a --yes").exits(0);
    assert!(api.content().documents.is_empty());
}

#[test]
fn a_read_that_cannot_tell_exits_1_and_leads_to_no_write() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["a"]));
    api.take_requests();
    for answer in [(403, "no"), (500, "oops"), (200, "<html>"), (302, "")] {
        api.content().answer = Some(answer);
        project.run("refresh").exits(1).says("http.a");
        project.run("reconcile --yes").exits(1);
    }
    api.content().held = Some("get");
    project.run("refresh --timeout 50ms").exits(1).says("no answer within 50ms");
    assert!(api.take_requests().iter().all(|request| request == "get /a"));
    project.run("plan --check").exits(0);
}

#[test]
fn an_apply_that_is_killed_leaves_an_interrupted_step_for_the_next_to_settle() {
    let api = Api::start();
    let project = Project::new(&api.manifest(&["a"]));
    api.content().held = Some("put");
    let apply = project.start("apply --yes");
    wait_until("the document is written", || !api.content().documents.is_empty());
    let step = |interrupted: bool| json!(["http.a", "creating", interrupted]);
    let shown = || {
        project.status()["steps"]
            .as_array()
            .unwrap()
            .iter()
            .map(|s| json!([s["address"], s["status"], s["interrupted"]]))
            .collect::<Vec<_>>()
    };
    assert_eq!(shown(), [step(false)]);
    processes::signal(apply.pid(), Signal::KILL);
    apply.finish();
    assert_eq!(shown(), [step(true)]);
    api.take_requests();
    project.run("apply --yes").exits(0);
    assert_eq!((api.take_requests(), shown()), (vec!["get /a".to_owned()], vec![]));
}

#[test]
fn ctrl_c_ends_a_refresh_and_keeps_what_it_found() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["a", "b"]));
    api.take_requests();
    api.content().documents.remove("/a");
    api.content().held = Some("get /b");
    let refresh = project.start("refresh --parallel 1 --timeout 1h");
    wait_until("the second read hangs", || api.content().requests.len() == 2);
    processes::signal(refresh.pid(), Signal::INT);
    refresh.finish().exits(1).says("cancelled");
    project.run("plan --check").exits(4).says("http.a (it is gone)");
}

#[test]
fn a_document_survives_a_change_to_another_url_of_itself() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["a"]));
    project.edit_manifest("/a\"", "/a?token=new\"");
    project.run("apply --yes").exits(0);
    assert_eq!(api.content().documents["/a"], r#"{"on":true}"#);
    project.run("reconcile --check").exits(0);
}
