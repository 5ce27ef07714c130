//! `script` resources, as real commands.

use serde_json::json;

use crate::harness::{
    Project,
    processes::{self, Signal},
    wait_until,
};

/// A script that stores its inputs in the file `thing`, and logs each change to `calls`.
const THING: &str = r#"
[script.thing]
inputs = { size = 1 }
create = '''echo create >> calls; cat > thing; echo making it; echo '{"id": "it'"'"'s; $(id)"}' '''
read = "test -e thing || exit 3; cat thing"
update = 'echo "update $TRUEUP_OLD_INPUTS" >> calls; cat > thing'
delete = 'echo "delete $TRUEUP_OUTPUTS" >> calls; rm thing'
"#;

const UPDATE: &str = "update = '";

fn calls(project: &Project) -> Vec<String> {
    let calls = project.read("calls").unwrap_or_default();
    project.write("calls", "");
    calls.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

#[test]
fn inputs_arrive_on_standard_input_and_outputs_stay_text_in_a_shell_command() {
    let user = "[script.user]\ncreate = 'printf %s ${{ script.thing.id }} > used'\ndelete = 'rm used; cp thing last'";
    let project = Project::applied(&format!("{THING}{user}"));
    assert_eq!(project.read("thing").unwrap(), "{\"size\":1}\n");
    assert_eq!(project.read("used").unwrap(), "it's; $(id)");
    project.run("set thing inputs.size=2").exits(0);
    project.run("destroy --yes").exits(0);
    assert_eq!(project.read("last").unwrap(), "{\"size\":2}\n", "the dependent goes first");
    let told = "create\nupdate {\"size\":1}\ndelete {\"id\":\"it's; $(id)\"}\n";
    assert_eq!((project.read("calls").unwrap().as_str(), project.read("thing")), (told, None));
}

#[test]
fn a_read_reports_present_changed_absent_or_unknown() {
    let project = Project::applied(THING);
    project.write("thing", r#"{"size": 9}"#);
    project.run("reconcile").exits(2).says("inputs.size (drift): 9 → 1");
    project.run("reconcile --yes").exits(0);
    project.remove("thing");
    project.run("reconcile").exits(0);
    assert_eq!(calls(&project), ["create", "update", "create"]);
    project.run("set thing read=echo~no~access~>&2;~exit~1").exits(0);
    project.run("reconcile").exits(1).says("read exited with status 1: no access");
    assert_eq!(calls(&project), [""; 0]);
}

#[test]
fn outputs_that_a_read_finds_changed_reach_dependents_on_apply_and_no_sooner() {
    let file = "[file.f]\npath = 'f'\ncontent = '${{ script.thing.id }}'";
    let project = Project::applied(&format!("{THING}{file}"));
    project.write("thing", r#"{"id": "moved"}"#);
    project.run("refresh").exits(0);
    assert_eq!(project.export()["resources"][1]["outputs"], json!({"id": "moved"}));
    assert_eq!(project.read("f").unwrap(), "it's; $(id)");
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("f").unwrap(), "moved");
    project.run("plan --check").exits(0);
}

#[test]
fn without_update_an_input_change_deletes_first_but_a_command_edit_or_rename_does_not() {
    let project = Project::applied(&THING.replace(UPDATE, "# '"));
    project.edit_manifest("rm thing", "rm -f thing");
    project.run("apply --yes").exits(0);
    project.edit_manifest("script.thing", "script.other");
    project.run("apply --yes --prune").exits(0);
    assert_eq!(calls(&project), ["create"]);
    project.edit_manifest("size = 1 }", "size = 2 }\nprotect = true");
    project.run("apply --yes").exits(2).says("protected");
    project.edit_manifest("protect = true", "");
    project.run("plan").exits(0).says("the old one is deleted first");
    project.run("apply --yes --prune").exits(0);
    assert_eq!(calls(&project), ["delete", "create"]);
}

#[test]
fn a_failure_shows_standard_error_and_keeps_all_of_it() {
    let project = Project::new("[script.s]\ncreate = 'seq 2000 >&2; exit 7'\ndelete = 'true'");
    let ran = project.run("apply --yes").exits(1);
    ran.says("create exited with status 7");
    ran.says("1999 / 2000");
    assert!(project.read(".trueup/logs/script.s.log").unwrap().contains("\n1\n2\n3\n"));
}

#[test]
fn a_list_of_errors_keeps_the_entry_and_the_next_apply_tries_again() {
    let report = "cat > thing; cat report";
    let project = Project::new(&format!(
        "[script.s]\ncreate = '{report}'\nupdate = 'echo update >> calls; {report}'\nread = 'cat report'\ndelete = 'true'"
    ));
    project.write("report", r#"{"id": 1, "errors": ["no quota"]}"#);
    for _ in 0..2 {
        project.run("apply --yes").exits(1).says("no quota");
        assert_eq!(project.export()["resources"][0]["problems"], json!(["no quota"]));
    }
    project.run("refresh --check").exits(4).says("unhealthy: no quota");
    project.write("report", "{}");
    project.run("reconcile").exits(0);
    assert_eq!(calls(&project), ["update"], "a healthy read clears it");
    assert_eq!(project.export()["resources"][0]["problems"], json!([]));
}

#[test]
fn an_external_script_is_only_read_and_adopt_takes_over_the_existing_resource() {
    let project = Project::new(&format!("{THING}external = true"));
    project.run("apply --yes").exits(1).says("does not exist");
    project.write("thing", r#"{"size": 1, "errors": ["warming up"]}"#);
    project.run("apply --yes").exits(1).says("warming up");
    project.write("thing", r#"{"size": 1}"#);
    project.run("apply --yes").exits(0);
    project.run("destroy --yes").exits(0);
    project.edit_manifest("external", "adopt");
    project.run("apply --yes").exits(0);
    assert_eq!(calls(&project), [""; 0]);
    project.run("destroy --yes").exits(0);
    assert_eq!(project.read("thing"), None);
}

#[test]
fn a_timeout_kills_the_process_group_and_applies_after_the_record_is_deleted() {
    let hang = "trap \"\" TERM; sleep 1000 & echo stuck >&2; wait";
    let project = Project::applied(&format!("[script.s]\ncreate = 'true'\ndelete = '{hang}'"));
    project.run("set s timeout=1s").exits(0);
    project.run("destroy --yes").exits(5).says("delete timed out after 1s");
    assert_eq!(project.running("sleep"), [].into());
    project.run("state resolve s --absent").exits(0);
    assert_eq!(project.export()["resources"], json!([]));
}

#[test]
fn background_processes_of_a_create_are_not_waited_for() {
    let project = Project::applied("[script.s]\ncreate = 'sleep 1000 & echo {}'\ndelete = 'true'");
    wait_until("it runs on", || project.running("sleep").len() == 1);
}

/// Returns a project whose apply was killed during a create, after the resource was created.
fn interrupted(more: &str) -> Project {
    let create = "echo create >> calls; touch thing; sleep 1000 & wait";
    let project = Project::new(&format!(
        "[script.s]\ncreate = '{create}'\ndelete = 'rm thing'\ntimeout = '1h'\n{more}\n[file.f]\npath = 'f'\ncontent = ''\ndepends_on = ['script.s']"
    ));
    let apply = project.start("apply --yes");
    wait_until("it has made the thing", || !project.running("sleep").is_empty());
    project.run("state resolve s --exists").exits(3).says("is still changing script.s");
    processes::signal(apply.pid(), Signal::KILL);
    apply.finish();
    project
}

#[test]
fn the_next_run_kills_an_orphaned_script_and_adopts_what_it_created() {
    let project = interrupted("read = 'test -e thing || exit 3'");
    project.run("apply --yes").exits(0);
    assert_eq!((calls(&project), project.running("sleep")), (vec!["create".to_owned()], [].into()));
}

#[test]
fn an_interrupted_create_with_no_read_needs_manual_resolution_or_a_new_read() {
    for settle in ["state resolve script.s --exists", "set s read=true"] {
        let project = interrupted("");
        project.run("apply --yes").exits(5).says("trueup state resolve script.s --exists");
        assert_eq!((project.running("sleep"), project.read("f")), ([].into(), None));
        assert_eq!(project.status()["steps"][0]["undecided"], true);
        project.run(settle).exits(0);
        project.run("apply --yes").exits(0);
        assert_eq!((calls(&project).len(), project.read("f").is_some()), (1, true));
    }
}

#[test]
fn a_command_that_a_signal_kills_inside_a_shell_may_have_done_its_work() {
    let tool = "sh -c \"echo create >> calls; touch thing; kill -9 \\$\\$\"; exit $?";
    let project = Project::new(&format!(
        "[script.s]\ncreate = '{tool}'\nread = 'test -e thing || exit 3'\ndelete = 'true'"
    ));
    project.run("apply --yes").exits(1).says("status 137");
    project.run("apply --yes").exits(0);
    assert_eq!(calls(&project), ["create"]);
}

#[test]
fn an_interrupted_move_does_not_lose_the_unmoved_resource() {
    let project = Project::applied(
        r#"[script.s]
inputs = { name = "one" }
create = 'echo data > $(cut -d\" -f4)'
read = 'test -e $(cut -d\" -f4) || exit 3'
update = 'test -e go || kill -9 $$; mv one two'
delete = 'true'"#,
    );
    project.write("one", "precious");
    project.run("set s inputs.name=two").exits(1);
    project.write("go", "");
    project.run("reconcile").exits(0);
    assert_eq!(project.read("two").unwrap(), "precious");
}

#[test]
fn a_rename_keeps_the_resource_after_a_crash_and_in_a_targeted_apply() {
    let project = interrupted("read = 'test -e thing || exit 3'");
    project.edit_manifest("script.s", "script.t");
    project.run("apply t --yes").exits(2);
    project.run("apply t f --yes --prune").exits(0).says("taken over from script.s");
    assert_eq!((calls(&project).len(), project.read("thing").is_some()), (1, true));
}

#[test]
fn set_and_rollback_never_delete_without_confirmation_or_when_protected() {
    let project = Project::applied(&THING.replace(UPDATE, "# '"));
    project.run("set thing inputs.size=2").exits(2).says("Delete script.thing");
    project.run("set thing inputs.size=2 --yes").exits(2).says("add --prune");
    project.run("set thing inputs.size=2 --yes --prune").exits(0);
    project.run("set thing protect=true").exits(0);
    project.run("rollback thing --to 1 --yes --prune").exits(2).says("protected");
    assert_eq!(calls(&project), ["create", "delete", "create"]);
}

#[test]
fn a_missing_output_fails_only_the_records_that_refer_to_it() {
    let file = |name, content| format!("[file.{name}]\npath = '{name}'\ncontent = '{content}'\n");
    let project = Project::new(&(THING.to_owned() + &file("f", "${{ script.thing.di }}")));
    project.run("apply --yes").exits(1).says("the outputs of script.thing are id");
    project.edit_manifest("[file.f]", &(file("g", "") + "[file.f]"));
    project.run("plan").exits(0).says("will fail:");
    project.run("apply --yes").exits(1);
    assert!(project.read("g").is_some());
}
