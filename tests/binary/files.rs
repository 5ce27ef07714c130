//! Files: creation, drift, repair, and never overwriting a file that trueup does not manage.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;

use crate::harness::Project;

const TWO: &str = r#"
[file.a]
path = "etc/a.conf"
content = "one\n"
mode = "0640"

[file.b]
path = "b.conf"
content = "${{ file.a.sha256 }}"
"#;

fn mode(project: &Project, name: &str) -> u32 {
    fs::metadata(project.root.join(name)).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_plan_writes_nothing_and_is_empty_after_apply() {
    let project = Project::new(TWO);
    let plan = project.run("plan --check --json").exits(4).json();
    let steps: Vec<_> = plan["steps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|step| json!([step["address"], step["action"]]))
        .collect();
    assert_eq!(steps, [json!(["file.a", "create"]), json!(["file.b", "create"])]);
    assert_eq!(fs::read_dir(&project.root).unwrap().count(), 2);
    project.run("apply --yes").exits(0);
    assert_eq!(
        (project.read("etc/a.conf").unwrap(), mode(&project, "etc/a.conf")),
        ("one\n".to_owned(), 0o640)
    );
    assert_eq!(project.run("plan --check --json").exits(0).json()["steps"], json!([]));
    assert_eq!(
        (mode(&project, ".trueup"), project.read(".trueup/.gitignore").unwrap()),
        (0o700, "*\n".to_owned())
    );
    assert!(project.running("").is_empty(), "files need no agent");
}

#[test]
fn drift_is_found_by_refresh_and_repaired_by_reconcile() {
    let project = Project::applied(TWO);
    let b = project.read("b.conf");
    project.write("etc/a.conf", "by hand");
    project.remove("b.conf");
    for check in ["refresh --check --json", "reconcile --check --json"] {
        assert_eq!(project.run(check).exits(4).json()["drifted"], json!(["file.a", "file.b"]));
    }
    let plan = project.run("plan --json").exits(0).json();
    assert_eq!(plan["steps"].as_array().unwrap().len(), 1, "only what is gone needs no refresh");
    project.run("refresh").exits(0).says("2 drifted");
    project.run("plan --check").exits(4).says("content (drift): \"by hand\" → \"one\\n\"");
    project.run("status --check").exits(4);

    project.run("reconcile").exits(2).says("outside trueup to file.a");
    assert_eq!(project.read("etc/a.conf").unwrap(), "by hand");
    project.run("reconcile b").exits(0);
    assert_eq!(project.read("b.conf"), b);
    project.remove("trueup.toml");
    project.run("reconcile --yes").exits(0);
    assert_eq!(project.read("etc/a.conf").unwrap(), "one\n");
    project.run("reconcile --check").exits(0);
}

#[test]
fn set_rewrites_the_file_and_those_that_refer_to_it() {
    let project = Project::applied(TWO);
    let before = project.read("b.conf");
    project.run("set file.a content=007").exits(0);
    assert_eq!(
        (project.read("etc/a.conf").unwrap(), mode(&project, "etc/a.conf")),
        ("007".to_owned(), 0o640)
    );
    assert_ne!(project.read("b.conf"), before);
    project.run("set file.a path=moved").exits(0);
    assert_eq!((project.read("etc/a.conf"), project.read("moved")), (None, Some("007".to_owned())));
}

#[test]
fn an_existing_file_is_adopted_only_if_equal_or_on_request() {
    let project = Project::new(
        "[file.same]\npath = \"same\"\ncontent = \"x\"\n[file.other]\npath = \"other\"\ncontent = \"x\"\n",
    );
    project.write("same", "x");
    project.write("other", "precious");
    project.run("apply --yes").exits(1).says("adopt = true");
    project.run("destroy --yes").exits(0);
    assert_eq!(
        (project.read("same"), project.read("other").unwrap()),
        (Some("x".to_owned()), "precious".to_owned())
    );
    project.edit_manifest("path = \"other\"", "path = \"other\"\nadopt = true");
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("other").unwrap(), "x");
}

#[test]
fn a_source_is_read_at_apply_and_an_external_file_is_left_alone() {
    let project = Project::new(
        "[file.theirs]\npath = \"theirs\"\nexternal = true\n[file.mine]\npath = \"mine\"\nsource = \"mine.in\"",
    );
    project.write("theirs", "kept");
    project.write("mine.in", "see ${{ file.theirs.path }}");
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("mine").unwrap(), format!("see {}/theirs", project.root.display()));
    project.run("destroy --yes").exits(0);
    assert_eq!((project.read("mine"), project.read("theirs").unwrap()), (None, "kept".to_owned()));
}

#[test]
fn another_path_to_the_same_file_neither_deletes_it_nor_owns_it_twice() {
    let project = Project::applied("[file.a]\npath = \"real/x\"\ncontent = \"1\"\n");
    std::os::unix::fs::symlink("real", project.root.join("link")).unwrap();
    project.write("trueup.toml", "[file.a]\npath = \"link/x\"\ncontent = \"2\"\n");
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("real/x").unwrap(), "2");
    project.edit_manifest("[file.a]", "[file.b]\npath = \"real/x\"\ncontent = \"2\"\n[file.a]");
    project.run("apply --yes").exits(1).says("real/x belongs to file.a");
    project.run("delete b --yes").exits(0);
    assert_eq!(project.read("real/x").unwrap(), "2");
}

#[test]
fn two_files_swap_their_paths() {
    let manifest = |a, b| {
        format!(
            "[file.a]\npath = \"{a}\"\ncontent = \"a\"\n[file.b]\npath = \"{b}\"\ncontent = \"b\""
        )
    };
    let project = Project::applied(&manifest("x", "y"));
    project.write("trueup.toml", &manifest("y", "x"));
    project.run("apply --yes").exits(0);
    assert_eq!([project.read("x").unwrap(), project.read("y").unwrap()], ["b", "a"]);
    project.run("plan --check").exits(0);
}

#[test]
fn set_overwrites_known_drift_only_after_confirmation() {
    let project = Project::applied(TWO);
    project.write("etc/a.conf", "by hand");
    project.run("refresh").exits(0);
    project.run("set a annotation=hello protect=true").exits(0);
    project.run("set a mode=0600").exits(2).says("outside trueup to file.a");
    assert_eq!(project.read("etc/a.conf").unwrap(), "by hand");
    project.run("set a mode=0600 --yes").exits(0);
    assert_eq!(project.read("etc/a.conf").unwrap(), "one\n");
}

#[test]
fn moving_the_folder_updates_references_to_paths() {
    let mut project = Project::applied(&TWO.replace("sha256", "path"));
    let moved = project.root.with_file_name("moved");
    fs::rename(&project.root, &moved).unwrap();
    project.root = moved;
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("b.conf").unwrap(), format!("{}/etc/a.conf", project.root.display()));
}

#[test]
fn concurrent_sets_all_succeed_and_the_last_one_wins() {
    let project = Project::applied(TWO);
    let racers: Vec<_> = (0..12).map(|n| project.start(&format!("set a content=v{n}"))).collect();
    for racer in racers {
        racer.finish().exits(0);
    }
    assert_eq!(project.record("a")["spec"]["content"], project.read("etc/a.conf").unwrap());
    project.run("reconcile --check").exits(0);
}
