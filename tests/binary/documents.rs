//! `http` documents, against a server that sometimes misbehaves.

use serde_json::json;

use crate::harness::{
    Project,
    api::{Api, Fault},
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
fn an_inconclusive_read_exits_1_and_causes_no_write() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["a"]));
    api.take_requests();
    let before = project.export()["resources"].clone();
    for answer in [(403, "no"), (500, "oops"), (200, "<html>"), (302, "")] {
        api.content().answer = Some(answer);
        project.run("refresh").exits(1).says("http.a");
        project.run("reconcile --yes").exits(1);
    }
    api.content().held = Some("get");
    project.run("refresh --timeout 50ms").exits(1).says("no answer within 50ms");
    assert!(api.take_requests().iter().all(|request| request == "get /a"));
    project.run("plan --check").exits(0);
    assert_eq!(project.export()["resources"], before);
}

#[test]
fn an_inconclusive_read_keeps_known_drift_in_the_plan() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["a"]));
    api.content().documents.insert("/a".into(), "{}".into());
    project.run("refresh").exits(0);
    api.content().answer = Some((500, ""));
    project.run("refresh").exits(1);
    project.run("plan --check").exits(4).says("body.on (drift)");
}

#[test]
fn a_reply_that_is_too_large_or_too_deep_is_unknown() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["a"]));
    api.content().documents.insert("/a".into(), format!("{}{{}}", " ".repeat(9 << 20)));
    project.run("refresh").exits(1).says("more than 8 MiB");
    api.content().documents.insert("/a".into(), format!("{}{}", "[".repeat(126), "]".repeat(126)));
    project.run("refresh").exits(1).says("levels deep");
}

#[test]
fn a_killed_apply_leaves_an_interrupted_step_that_the_next_resolves() {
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
fn ctrl_c_cancels_a_refresh_and_keeps_its_results() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["a", "b"]));
    api.take_requests();
    api.content().documents.remove("/a");
    api.content().held = Some("get /b");
    let refresh = project.start("refresh --parallel 1 --timeout 1h");
    wait_until("the second read hangs", || api.content().requests.len() == 2);
    processes::signal(refresh.pid(), Signal::INT);
    refresh.finish().exits(1).says("cancelled");
    project.run("plan --check").exits(4).says("http.a (the resource is missing)");
}

#[test]
fn changing_to_another_url_of_the_same_document_does_not_delete_it() {
    let api = Api::start();
    let project = Project::applied(&api.manifest(&["a"]));
    project.edit_manifest("/a\"", "/a?token=new\"");
    project.run("apply --yes").exits(0);
    assert_eq!(api.content().documents["/a"], r#"{"on":true}"#);
    project.run("reconcile --check").exits(0);
}

#[test]
fn an_etag_prevents_overwriting_an_unseen_change() {
    let api = Api::start();
    api.content().tagged = true;
    let project = Project::applied(&api.manifest(&["a"]));
    api.content().faults.push_back(("put", Fault::Race(r#"{"on": true, "theirs": 1}"#)));
    api.take_requests();
    project.run("set a body.on=2").exits(0);
    assert_eq!(api.take_requests(), ["get /a", "put /a", "get /a", "put /a"]);

    api.content().faults.push_back(("put", Fault::Race(r#"{"on": "by hand"}"#)));
    project.run("set a body.on=3").exits(1).says("body.on changed outside trueup");
    assert_eq!(api.content().documents["/a"], r#"{"on": "by hand"}"#);
    project.run("refresh").exits(0);
    project.run("apply --yes").exits(0);
    assert_eq!(api.content().documents["/a"], r#"{"on":3}"#);
    project.run("destroy --yes").exits(0);
    assert!(api.content().documents.is_empty());
}

#[test]
fn a_create_does_not_overwrite_a_concurrently_created_document() {
    let api = Api::start();
    api.content().faults.push_back(("put", Fault::Race("{}")));
    Project::new(&api.manifest(&["a"])).run("apply --yes").exits(1).says("different content");
    assert_eq!(api.content().documents["/a"], "{}");
}

#[test]
fn a_busy_server_is_retried_unless_retry_after_exceeds_the_timeout() {
    let api = Api::start();
    let project = Project::new(&api.posted("a"));
    api.content().faults.push_back(("post", Fault::Refuse(429, "Retry-After: 3600\r\n")));
    project.run("apply --yes").exits(1).says("would exceed the timeout");
    assert_eq!(api.take_requests(), ["post /items"]);
    api.content().faults.extend([
        ("post", Fault::Refuse(429, "Retry-After: 0\r\n")),
        ("post", Fault::Refuse(503, "Retry-After: Wed, 21 Oct 2015 07:28:00 GMT\r\n")),
    ]);
    project.run("apply --yes").exits(0);
    assert_eq!((api.take_requests().len(), api.content().documents.len()), (4, 1));
}

#[test]
fn an_assigned_id_is_kept_through_updates_and_renames_and_passed_on_as_a_number() {
    let api = Api::start();
    let child = api.manifest(&["child"]).replace("on = true", "parent = \"${{ http.a.id }}\"");
    let project = Project::new(&(api.posted("a") + &child));
    project.run("plan").exits(0).says("(known after apply)");
    project.run("apply --yes").exits(0);
    assert_eq!(api.content().documents["/child"], r#"{"parent":1}"#);
    project.edit_manifest("n = 1", "n = 2");
    assert_eq!(project.run("plan --json").json()["steps"].as_array().unwrap().len(), 1);
    project.run("apply --yes").exits(0);
    project.edit_manifest("http.a", "http.b");
    project.run("apply --yes --prune").exits(0).says("taken over from http.a");
    assert_eq!(api.content().documents["/items/1"], r#"{"n":2}"#);

    api.content().documents.remove("/items/1");
    project.run("reconcile").exits(0);
    assert_eq!(api.content().documents["/child"], r#"{"parent":2}"#);
    project.run("destroy --yes").exits(0);
    assert!(api.content().documents.is_empty());
}

#[test]
fn a_post_with_a_lost_reply_needs_manual_resolution_while_other_steps_continue() {
    let api = Api::start();
    let others = api.manifest(&["free", "bound"]) + "depends_on = [\"http.a\"]";
    let project = Project::new(&(api.posted("a") + &others));
    api.content().faults.push_back(("post", Fault::HangUp));
    project.run("apply --yes").exits(5).says("trueup state resolve http.a --exists --output id=");
    for line in ["apply --yes --json", "reconcile --json", "refresh --json"] {
        assert_eq!(project.run(line).exits(5).json()["undecided"], json!(["http.a"]));
    }
    assert_eq!(api.content().documents.keys().collect::<Vec<_>>(), ["/free", "/items/1"]);
    project.run("state resolve a --exists").exits(2).says("--output id=");
    project.run("state resolve a --exists --output id=1").exits(0);
    project.run("apply --yes").exits(0);
    project.run("reconcile --check").exits(0);
    assert_eq!(api.content().posts, 1);
}

#[test]
fn a_reference_in_a_url_is_escaped_as_one_segment() {
    let api = Api::start();
    let script = "[script.s]\ncreate = ['echo', '{\"name\": \"../x?y\"}']\ndelete = 'true'\n";
    let _project = Project::applied(
        &(api.manifest(&["a"]).replace("/a\"", "/d/${{ script.s.name }}\"") + script),
    );
    assert_eq!(api.content().documents.keys().collect::<Vec<_>>(), ["/d/..%2fx%3fy"]);
}

#[test]
fn a_post_is_not_repeated_after_a_5xx() {
    for status in [500, 503, 524] {
        let api = Api::start();
        let project = Project::new(&api.posted("a"));
        api.content().faults.push_back(("post", Fault::Refuse(status, "")));
        project.run("apply --yes").exits(5);
        project.run("state resolve a --exists --output id=9").exits(2).says("finds nothing");
        project.run("state resolve a --absent").exits(0);
        project.run("apply --yes").exits(0);
    }
}

#[test]
fn a_posted_document_has_one_owner_however_it_is_addressed() {
    let api = Api::start();
    let project = Project::applied(&api.posted("a"));
    api.content().posts = 0;
    project.edit_manifest("/items\"", "/items?v=2\"");
    project.run("apply --yes").exits(0);
    let by_url = api.manifest(&["b"]).replace("/b\"", "/items/1\"").replace("on = true", "n = 1");
    project.edit_manifest("[http.a]", &format!("{by_url}[http.a]"));
    project.run("apply --yes").exits(1).says("belongs to http.a");
    project.write("trueup.toml", &by_url);
    project.run("apply --yes --prune").exits(0);
    assert!(!api.take_requests().contains(&"delete /items/1".to_owned()));
    project.run("state verify").exits(0);
}

#[test]
fn a_post_that_returns_another_records_id_needs_manual_resolution() {
    let api = Api::start();
    let project = Project::applied(&api.posted("a"));
    api.content().posts = 0;
    project.write("trueup.toml", &(api.posted("a") + &api.posted("b")));
    project.run("apply --yes").exits(5).says("belongs to http.a");
    project.run("state resolve b --exists --output id=1").exits(2).says("belongs to http.a");
    project.run("state verify").exits(0);
}

#[test]
fn ctrl_c_cancels_the_wait_for_a_busy_server() {
    let api = Api::start();
    let project = Project::new(&api.posted("a"));
    api.content().faults.push_back(("post", Fault::Refuse(429, "Retry-After: 1000\r\n")));
    let apply = project.start("apply --yes --timeout 1h");
    wait_until("it has been refused", || api.content().faults.is_empty());
    processes::signal(apply.pid(), Signal::INT);
    apply.finish().exits(1).says("cancelled before the next retry");
    assert_eq!(project.status()["steps"], json!([]));
}

#[test]
fn a_post_is_polled_until_its_document_appears_and_is_not_repeated() {
    for status in [201, 202] {
        let api = Api::start();
        let project = Project::new(&(api.posted("a") + "timeout = '1h'"));
        api.content().faults.push_back(("post", Fault::Refuse(status, "Location: /items/7\r\n")));
        let mut apply = project.start("apply --yes");
        wait_until("it is looked for", || api.content().requests.len() > 2);
        assert!(apply.is_running());
        api.content().documents.insert("/items/7".into(), r#"{"n": 1}"#.into());
        apply.finish().exits(0);
        project.run("reconcile --yes").exits(0);
        assert_eq!(project.export()["resources"][0]["outputs"]["id"], "7");
        assert_eq!(api.content().posts, 0);
    }
}

#[test]
fn a_post_that_may_have_taken_effect_is_never_repeated() {
    let located = "Location: /items/7\r\n";
    for (status, headers, is_repeated) in [
        (202, located, false),
        (202, "", false),
        (204, "", false),
        (207, located, false),
        (301, located, false),
        (303, located, false),
        (304, "", false),
        (499, "", false),
        (500, "", false),
        (307, located, true),
        (422, "", true),
    ] {
        let api = Api::start();
        let project = Project::new(&(api.posted("a") + "timeout = '2s'"));
        api.content().faults.push_back(("post", Fault::Refuse(status, headers)));
        project.run("apply --yes").exits(if is_repeated { 1 } else { 5 });
        project.run("reconcile --yes");
        project.run("apply --yes");
        assert_eq!(api.content().posts, u32::from(is_repeated), "{status}");
    }
}

#[test]
fn a_put_or_delete_answered_with_202_succeeds_only_once_visible() {
    let api = Api::start();
    let project = Project::applied(&(api.manifest(&["a"]) + "timeout = '2s'"));
    for (method, line) in [("put", "set a body.on=false"), ("delete", "delete a --yes")] {
        api.content().faults.push_back((method, Fault::Refuse(202, "")));
        project.run(line).exits(1).says("the change is not visible at");
    }
}
