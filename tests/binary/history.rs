//! `history` and `rollback`.

use serde_json::{Value, json};

use crate::harness::{
    Project,
    api::Api,
    processes::{self, Signal},
    wait_until,
};

const FILE: &str = "[file.a]\npath = 'a'\ncontent = 'one'\n";

fn history(project: &Project, name: &str, field: &str) -> Vec<Value> {
    let events = project.run(&format!("history {name} --json")).exits(0).json();
    events.as_array().unwrap().iter().map(|event| event[field].clone()).collect()
}

#[test]
fn history_shows_who_changed_what_and_the_outcome() {
    let project = Project::applied(FILE);
    project.run_after("export TRUEUP_ACTOR=deployer", "set a content=two").exits(0);
    let revision = project.record("a")["revision"].clone();
    project.remove("a");
    project.run("reconcile").exits(0);
    project.write("taken", "theirs");
    project.run("set a path=taken").exits(1);
    assert_eq!(history(&project, "a", "verb"), ["set", "reconcile", "set", "apply"]);
    assert_eq!(history(&project, "a", "outcome"), ["failed", "done", "done", "done"]);
    assert_eq!(history(&project, "a", "revision")[2], revision);
    let edits = json!([{"field": "content", "from": "one", "to": "two"}]);
    assert_eq!(history(&project, "a", "edits")[2], edits);
    let table = project.run("history").exits(0);
    for text in ["deployer@", "content: one → two", "exists with different content"] {
        table.says(text);
    }
}

#[test]
fn a_killed_command_appears_in_history_as_interrupted() {
    let api = Api::start();
    let project = Project::new(&api.manifest(&["a"]));
    api.content().held = Some("put");
    let apply = project.start("apply --yes --timeout 1h");
    wait_until("it is at work", || !api.content().documents.is_empty());
    assert_eq!(history(&project, "a", "outcome"), ["running"]);
    processes::signal(apply.pid(), Signal::KILL);
    apply.finish();
    assert_eq!(history(&project, "a", "outcome"), ["interrupted"]);
}

#[test]
fn a_rollback_is_a_new_revision_that_an_apply_leaves_alone() {
    let project = Project::applied(FILE);
    let first = project.record("a");
    project.run("rollback a").exits(2).says("no other spec");
    for (from, to) in [("one", "two"), ("two", "three")] {
        project.edit_manifest(from, to);
        project.run("apply --yes").exits(0);
    }
    project.run(&format!("rollback a --if-revision {}", first["revision"])).exits(3);
    project.run("rollback a").exits(0);
    assert_eq!(project.read("a").unwrap(), "two");
    project.run("rollback a --to 999999").exits(2).says("no spec at revision 999999");
    let after =
        project.run(&format!("rollback a --to {} --json", first["revision"])).exits(0).json();
    assert_eq!(after["after"]["hash"], first["hash"]);
    assert!(after["after"]["revision"].as_u64() > after["before"]["revision"].as_u64());
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("a").unwrap(), "one");
}

#[test]
fn a_deleted_record_keeps_its_history_and_can_be_restored() {
    let project = Project::applied(FILE);
    project.run("delete a --yes").exits(0);
    project.run("rollback a").exits(0);
    assert_eq!(project.read("a").unwrap(), "one");
    assert_eq!(history(&project, "a", "what"), ["created", "deleted", "created"]);
}

#[test]
fn a_rollback_undoes_a_rollout_that_failed() {
    let project = Project::applied("[service.w]\ncommand = 'sleep 1000'");
    let pids = project.pids();
    project.run("set w command=false").exits(1);
    project.run("rollback w").exits(0);
    project.run("status --check").exits(0);
    assert_eq!(project.pids(), pids);
}

#[test]
fn only_the_last_fifty_changes_of_a_record_are_kept() {
    let project = Project::applied(&format!("{FILE}[file.b]\npath = 'b'\ncontent = ''"));
    for n in 0..52 {
        project.run(&format!("set a annotation={n}")).exits(0);
    }
    assert_eq!((history(&project, "a", "at").len(), history(&project, "b", "at").len()), (50, 1));
}
