//! Plan output, and stale plans.

use serde_json::json;

use crate::harness::{Project, Terminal};

const FILE: &str = "[file.a]\npath = 'a'\ncontent = 'one'\nmode = '0644'\n";

#[test]
fn each_difference_has_its_cause_and_an_overridden_live_value_is_named() {
    let project = Project::applied(&format!("{FILE}annotation = 'old'"));
    project.run("set a mode=0600 annotation=live").exits(0);
    project.write("a", "by hand");
    project.run("refresh").exits(0);
    project.edit_manifest("0644", "0640");
    let plan = project.run("plan").exits(0);
    for line in [
        "mode (edit): \"0600\" → \"0640\"",
        "content (drift): \"by hand\" → \"one\"",
        "overridden by the manifest:\n    file.a mode = \"0600\", where the manifest has \"0640\"",
        "and kept:\n    file.a annotation = \"live\"",
    ] {
        plan.says(line);
    }
    assert_eq!(project.run("plan --json").json()["overridden"][0]["live"], json!("0600"));
}

#[test]
fn a_plan_that_goes_stale_during_confirmation_is_a_conflict() {
    let project = Project::applied(FILE);
    project.edit_manifest("one", "two");
    let mut terminal = Terminal::open(&project, &["apply"], &[]);
    terminal.shows(&["[y/N]"]);
    project.write("a", "by hand");
    project.run("refresh").exits(0);
    terminal.press("y\r");
    assert_eq!(terminal.exit_code(), 3);
    assert_eq!(project.read("a").unwrap(), "by hand");
}

#[test]
fn a_file_that_blocks_its_replacement_is_deleted_first() {
    let project = Project::applied(FILE);
    project.run("set a path=a/inside").exits(0);
    assert_eq!(project.read("a/inside").unwrap(), "one");
}

#[test]
fn a_targeted_apply_includes_dependencies_and_nothing_else() {
    let more = "[file.b]\npath = 'b'\ncontent = ''\ndepends_on = ['file.a']\n[file.c]\npath = 'c'\ncontent = ''";
    let project = Project::new(&format!("{FILE}{more}"));
    project.run("apply b --yes").exits(0);
    assert_eq!(["a", "b", "c"].map(|name| project.read(name).is_some()), [true, true, false]);
}

#[test]
fn a_record_made_external_keeps_its_resource_unless_it_names_another() {
    let project = Project::applied(&format!("{FILE}protect = true"));
    project.write("b", "theirs");
    project.write("trueup.toml", "[file.a]\npath = 'b'\nexternal = true\nprotect = true");
    project.run("apply --yes").exits(2).says("protected");
    project.edit_manifest("protect = true", "");
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("a"), None);

    let project = Project::applied(FILE);
    project.write("trueup.toml", "[file.a]\npath = 'a'\nexternal = true");
    project.run("apply --yes").exits(0);
    project.run("destroy --yes").exits(0);
    assert_eq!(project.read("a").unwrap(), "one");
}
