//! Safety checks: preconditions, races, confirmations and validation.

use serde_json::json;

use crate::{harness::Project, scaling::SLEEPERS};

const CHANGES: [&str; 5] =
    ["scale web 5", "set web env.A=1", "stop web", "start web", "delete web --yes"];

#[test]
fn a_stale_revision_or_hash_exits_3_and_changes_nothing() {
    let project = Project::applied(SLEEPERS);
    let stale = project.record("web");
    project.run("set web stop_timeout=5s").exits(0);
    let (current, pids) = (project.record("web"), project.pids());
    for change in CHANGES {
        project
            .run(&format!("{change} --if-revision {}", stale["revision"]))
            .exits(3)
            .says("conflict");
        let refused = project
            .run(&format!("{change} --json --if-hash {}", stale["hash"].as_str().unwrap()))
            .exits(3);
        assert_eq!(
            (&refused.json()["event"], &refused.json()["exit"]),
            (&json!("summary"), &json!(3))
        );
    }
    assert_eq!((project.record("web"), project.pids()), (current, pids));
}

#[test]
fn a_current_revision_or_hash_lets_the_change_through() {
    let project = Project::applied(SLEEPERS);
    let first = project.record("web");
    project.run(&format!("scale web 2 --if-revision {}", first["revision"])).exits(0);
    project.run("stop web").exits(0);
    // Neither the count nor the target state is part of the hash.
    project
        .run(&format!("delete web --yes --if-hash {}", first["hash"].as_str().unwrap()))
        .exits(0);
    project.run(&format!("scale web 2 --if-revision {}", first["revision"])).exits(3);
    project.run("apply --yes").exits(0);
    project.run(&format!("scale web 2 --if-revision {}", first["revision"])).exits(3);
}

#[test]
fn exactly_one_of_many_writes_expecting_the_same_revision_wins() {
    let project = Project::applied(SLEEPERS);
    let revision = &project.record("web")["revision"];
    let racers: Vec<_> = (2..10)
        .map(|count| project.start(&format!("scale web {count} --if-revision {revision}")))
        .collect();
    let mut codes: Vec<_> = racers.into_iter().map(|racer| racer.finish().code.unwrap()).collect();
    codes.sort_unstable();
    assert_eq!(codes, [0, 3, 3, 3, 3, 3, 3, 3]);
}

#[test]
fn stop_racing_delete_never_leaves_half_a_record() {
    let project = Project::new(SLEEPERS);
    for round in 0..16 {
        project.run("apply --yes").exits(0);
        assert_eq!(project.record("web")["spec"]["state"], "running");
        let (stop, delete) = if round % 2 == 0 {
            (project.start("stop web"), project.start("delete web --yes"))
        } else {
            let delete = project.start("delete web --yes");
            (project.start("stop web"), delete)
        };
        delete.finish().exits(0);
        let stop = stop.finish();
        assert!(matches!(stop.code, Some(0 | 2 | 3)), "{stop:?}");
        assert_eq!(project.run("get --json").exits(0).json(), json!([]));
        let status = project.status();
        assert_eq!([&status["services"], &status["steps"]], [&json!([]); 2]);
        assert!(project.running("sleep").is_empty());
    }
}

#[test]
fn a_confirmation_with_no_terminal_exits_2_and_changes_nothing() {
    let project = Project::new("[file.a]\npath = \"a\"\ncontent = \"x\"");
    project.run("apply").exits(2).says("--yes");
    assert_eq!((project.read("a"), project.run("get --json").json()), (None, json!([])));
    project.run("apply --yes").exits(0);
    project.run("delete a").exits(2);
    project.run("destroy").exits(2);
    project.write("trueup.toml", "[file.b]\npath = \"b\"\ncontent = \"x\"");
    project.run("apply --yes").exits(2).says("--prune");
    assert_eq!((project.read("a").is_some(), project.read("b")), (true, None));
    project.run("apply --yes --prune").exits(0);
    assert_eq!((project.read("a"), project.read("b").is_some()), (None, true));
}

#[test]
fn mistakes_in_the_manifest_are_all_reported_and_change_nothing() {
    let good = "[file.a]\npath = \"a\"\ncontent = \"1\"\n";
    let bad = "[file.a]\npath = \"a\"\ncontent = \"2\"\n[service.web]\ncommand = \"x\"\ninstanses = 2\ndepends_on = [\"file.b\"]\n";
    let project = Project::new(bad);
    project.run("apply --yes").exits(2);
    assert!(!project.root.join(".trueup").exists());
    project.write("trueup.toml", good);
    project.run("apply --yes").exits(0);
    let before = project.run("get --json").json();
    project.write("trueup.toml", bad);
    for command in ["plan", "apply --yes"] {
        let refused = project.run(command).exits(2);
        refused
            .says("trueup.toml:6: service.web.instanses: unknown field; did you mean `instances`?");
        refused.says(
            "trueup.toml:7: service.web.depends_on.0: there is no file.b; expected one of: a",
        );
    }
    assert_eq!(
        (project.run("get --json").json(), project.read("a").unwrap()),
        (before, "1".to_owned())
    );
}

#[test]
fn a_record_with_dependents_or_protection_cannot_be_deleted() {
    let project = Project::applied(
        "[file.a]\npath = \"a\"\ncontent = \"\"\n[file.b]\npath = \"b\"\ncontent = \"${{ file.a.path }}\"\nprotect = true",
    );
    project.run("delete a --yes").exits(2).says("needed by file.b");
    project.run("delete b --yes").exits(2).says("protected");
    project.run("destroy --yes").exits(2).says("protected");
    project.run("set b path=c").exits(2).says("protected");
    assert!(project.read("a").is_some() && project.read("b").is_some());
    project.run("set b protect=false").exits(0);
    project.run("destroy --yes").exits(0);
    assert_eq!((project.read("a"), project.read("b")), (None, None));
}

#[test]
fn set_is_validated_like_the_manifest() {
    let project = Project::applied(
        "[file.a]\npath = \"a\"\ncontent = \"\"\n[file.b]\npath = \"b\"\ncontent = \"${{ file.a.path }}\"",
    );
    let before = project.run("get --json").json();
    project.run("set a conten=x").exits(2).says("did you mean `content`?");
    project.run("set a path=b").exits(2).says("already belongs to");
    project.run("set a content=${{file.b.path}}").exits(2).says("cycle");
    project.run("set a content=${{file.c.path}}").exits(2).says("there is no file.c");
    project.run("scale a 2").exits(2).says("for services");
    assert_eq!(project.run("get --json").json(), before);
}

#[test]
fn escape_sequences_never_reach_the_terminal() {
    let project = Project::new(
        "name = \"\\u001b[2J\"\n[file.a]\npath = \"\\u001b[31m\"\ncontent = \"\\u009b\"\nannotation = \"\\u001b]0;x\\u0007\"",
    );
    for command in ["plan", "apply --yes", "get a", "status", "get \x1b[1m"] {
        let ran = project.run(command);
        assert!(!(ran.out.clone() + &ran.err).contains(['\x1b', '\u{9b}', '\x07']), "{ran:?}");
    }
}
