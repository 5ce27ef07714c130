//! Variables, live overrides, and reviewed plans.

use serde_json::{Value, json};

use crate::harness::{Project, Ran};

pub const FILES: &str = r#"
[vars]
release = "v1"

[file.a]
path = "a"
content = "a ${{ var.release }}"

[file.b]
path = "b"
content = "b ${{ var.release }}"
"#;

pub fn run_as(project: &Project, actor: &str, line: &str) -> Ran {
    project.run_after(&format!("export TRUEUP_ACTOR={actor}"), line)
}

fn name(actor: &Value) -> &str {
    actor.as_str().unwrap().split('@').next().unwrap()
}

fn hash(project: &Project, flags: &str) -> String {
    project.run(&format!("plan --json{flags}")).exits(0).json()["hash"].as_str().unwrap().to_owned()
}

#[test]
fn a_value_is_remembered_and_shown_until_the_manifest_changes_it() {
    let project = Project::applied(FILES);
    project.run("plan --var release=v2").exits(0).says("value (edit): \"v1\" → \"v2\"");
    run_as(&project, "ana", "apply --yes --var release=v2").exits(0);
    run_as(&project, "ben", "apply --yes --reset").exits(0).says("nothing to do");
    assert_eq!(project.read("b").unwrap(), "b v2");
    let status = project.status();
    let var = &status["vars"][0];
    assert_eq!([&var["name"], &var["value"], &var["manifest"]], ["release", "v2", "v1"]);
    assert_eq!([name(&var["changed_by"]), name(&status["last_apply"]["actor"])], ["ana"; 2]);
    assert_eq!(status["overrides"], json!([]));
    project.run("plan").exits(0).says("Last applied by ana@");
    project.run("status").exits(0).says("v2");
    project.run("history a").exits(0).says("var.release: v1 → v2");

    project.edit_manifest("\"v1\"", "1.10");
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("a").unwrap(), "a 1.10");
    project.run("delete var.release --yes").exits(2).says("is needed by");
}

#[test]
fn an_invalid_variable_changes_nothing() {
    let project = Project::applied(FILES);
    let before = project.export();
    for (flags, why) in [
        ("--var relase=v2", "did you mean `release`"),
        ("--var release", "NAME=VALUE"),
        ("--var release=", "is empty"),
        ("--var release=a --var release=b", "two values"),
        ("--var release=${{~secret.KEY~}}", "plain text"),
        ("a --var release=v2", "file.b"),
        ("--if-plan abc", "12 digits"),
    ] {
        project.run(&format!("apply --yes {flags}")).exits(2).says(why);
    }
    project.edit_manifest("b ${{ var.release", "b ${{ var.relase");
    project.run("plan").exits(2).says("trueup.toml:11: file.b.content: there is no var.relase");
    assert_eq!(project.export(), before);
}

#[test]
fn a_record_that_starts_using_a_variable_never_misses_a_concurrent_change() {
    let project = Project::applied(FILES);
    for round in 0..10 {
        project.run("set b content=plain").exits(0);
        let lines =
            ["set b content=${{~var.release~}}".to_owned(), format!("set release value={round}")];
        for running in lines.map(|line| project.start(&line)) {
            running.finish().exits(0);
        }
        project.run("state verify").exits(0);
        assert_eq!(project.read("b").unwrap(), round.to_string());
    }
}

#[test]
fn each_value_set_live_keeps_its_author_until_a_reset() {
    let project =
        Project::applied(&format!("{FILES}[service.web]\ncommand = [\"sleep\", \"1000\"]\n"));
    run_as(&project, "ana", "scale web 2").exits(0);
    project
        .run_after("unset TRUEUP_ACTOR; export SUDO_USER=ben", "set web annotation=hot")
        .exits(0);
    project.edit_manifest("\"1000\"", "\"${{ var.release }}\"");
    run_as(&project, "ci", "apply --yes --var release=2000").exits(0);
    for listing in [project.status(), project.run("plan --json").exits(0).json()] {
        let overrides = listing["overrides"].as_array().unwrap().iter();
        let signed = overrides.map(|it| (it["field"].as_str().unwrap(), name(&it["changed_by"])));
        assert_eq!(signed.collect::<Vec<_>>(), [("annotation", "ben"), ("instances", "ana")]);
    }
    project.run("status").exits(0).says("instances = 2, where the manifest has 1 (ana@");
    project.run("plan --reset").exits(0).says("Set live, and now overridden");
    project.run("apply --yes --reset").exits(0);
    assert_eq!(
        (project.running("sleep 2000").len(), &project.status()["overrides"]),
        (1, &json!([]))
    );
}

#[test]
fn if_plan_applies_only_what_was_reviewed() {
    let service = "[service.web]\ncommand = \"exec sleep 1000 ${{ var.release }}\"\n";
    let project = Project::new(&format!("{FILES}{service}").replace("v1", "1"));
    project.run(&format!("apply --if-plan {}", hash(&project, ""))).exits(0);
    let refused = |line: &str| {
        let before = project.export();
        project.run(line).exits(3).says("review it again");
        assert_eq!(project.export(), before);
    };
    let reviewed = hash(&project, " --var release=2");
    refused(&format!("apply --var release=3 --if-plan {reviewed}"));
    let apply = format!("apply --var release=2 --if-plan {}", &reviewed[..12]);
    project.run("set a mode=0600").exits(0);
    refused(&apply);
    project.run("rollback a").exits(0);
    project.edit_manifest("\"b ", "\"B ");
    refused(&apply);
    project.edit_manifest("\"B ", "\"b ");
    project.run("scale web 2").exits(0);
    project.run(&apply).exits(0);
    assert_eq!(project.read("a").unwrap(), "a 2");
    refused(&apply);

    project.edit_manifest(service, "");
    let apply = format!("apply --if-plan {}", hash(&project, ""));
    project.run(&apply).exits(2).says("--prune");
    project.run(&format!("{apply} --prune")).exits(0);
}

#[test]
fn a_first_plan_with_a_secret_in_it_can_be_reviewed() {
    let manifest = FILES.replace("a ${{ var.release", "${{ secret.KEY");
    let project = Project::new(&manifest.replace("b ${{ var.release", "${{ file.a.digest"));
    project.write(".env", "KEY=hunter2\n");
    project.run(&format!("apply --if-plan {}", hash(&project, ""))).exits(0);
    project.run("plan --check").exits(0);
}
