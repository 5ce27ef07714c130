//! A script's resource may contain data, so it is deleted only on explicit request.

use crate::harness::{Project, processes, site::Site, wait_until};

const DB: &str = r#"
[script.db]
inputs = { size = 1 }
create = "mkdir db"
read = "test -d db || exit 3"
delete = "rm -rf db"
"#;

fn with_data(manifest: &str) -> Project {
    let project = Project::applied(manifest);
    project.write("db/rows", "precious");
    project
}

fn has_data(project: &Project) -> bool {
    project.read("db/rows").is_some_and(|rows| rows == "precious")
}

#[test]
fn a_rename_with_a_change_is_rejected_with_instructions() {
    for manifest in [DB.to_owned(), DB.replace("read =", "# read =")] {
        let project = with_data(&manifest);
        project.edit_manifest(
            "[script.db]\ninputs = { size = 1 }",
            "[script.main]\ninputs = { size = 2 }",
        );
        project.run("apply --yes --prune").exits(2).says("apply the new name with no other change");
        project.edit_manifest("size = 2", "size = 1");
        project.run("apply --yes --prune").exits(0).says("taken over from script.db");
        assert!(has_data(&project));
    }
}

#[test]
fn a_rename_is_rejected_without_a_read_or_when_done_in_two_applies() {
    let project = with_data(&DB.replace("read =", "# read ="));
    project.write("trueup.toml", "[script.main]\ncreate = 'mkdir -p db/'\ndelete = 'rm -r db/'");
    project.run("apply --yes --prune").exits(2).says("run `trueup delete script.db` first");
    assert!(has_data(&project));

    let (project, renamed) = (with_data(DB), DB.replace("script.db", "script.main"));
    project.write("trueup.toml", &format!("{DB}{renamed}"));
    project.run("apply --yes").exits(0);
    project.write("trueup.toml", &renamed);
    project.run("apply --yes --prune").exits(2).says("trueup state forget script.db");
    project.run("state forget db --yes").exits(0);
    project.run("plan --check").exits(0);
    assert!(has_data(&project));
}

#[test]
fn a_rollback_that_deletes_a_scripts_resource_needs_prune() {
    let file = "[file.f]\npath = 'f'\ncontent = ''\n";
    let project = Project::applied(file);
    project.write("trueup.toml", &format!("{file}{DB}"));
    project.run("apply --yes").exits(0);
    project.write("db/rows", "precious");
    project.run("rollback --operation last --yes").exits(2).says("add --prune");
    assert!(has_data(&project));
    project.run("rollback --operation last --yes --prune").exits(0);
    assert!(!has_data(&project));
}

#[test]
fn a_replace_that_deletes_first_is_shown_as_a_delete_and_needs_prune() {
    let project = with_data(DB);
    project.edit_manifest("size = 1", "size = 2");
    let plan = project.run("plan").exits(0);
    plan.says("deleted first, with all its data");
    let hash = project.run("plan --json").json()["hash"].as_str().unwrap().to_owned();
    for line in ["apply --yes", &format!("apply --if-plan {hash}"), "set db inputs.size=3 --yes"] {
        project.run(line).exits(2).says("add --prune");
    }
    assert!(has_data(&project));
    assert_eq!(project.record("db")["spec"]["inputs"]["size"], 1);
    project.run("apply --yes --prune").exits(0);
    assert!(!has_data(&project) && project.root.join("db").is_dir());
}

#[test]
fn a_create_that_fails_on_an_unmanaged_resource_never_deletes_it() {
    let refusing = DB.replace("\"mkdir db\"", r#"'''echo '{"errors": ["exists"]}'; exit 1'''"#);
    let blind = [&refusing, &refusing.replace("exit 1", "exit 0"), DB]
        .map(|it| it.replace("read =", "# read ="));
    for manifest in blind.into_iter().chain([refusing]) {
        let project = Project::new(&manifest);
        std::fs::create_dir(project.root.join("db")).unwrap();
        project.write("db/rows", "precious");
        for line in
            ["apply --yes", "apply --yes --prune", "reconcile --yes --prune", "destroy --yes"]
        {
            let ran = project.run(line);
            assert!(has_data(&project), "{manifest}\n{ran:?}");
        }
    }
}

const HALF_WAY: &str =
    "[script.vm]\ncreate = 'echo made >> things; exit 1'\ndelete = 'rm things'\n";

#[test]
fn after_a_partly_failed_create_read_runs_first() {
    let project = Project::new(&format!("{HALF_WAY}read = 'test -e things || exit 3'"));
    project.run("apply --yes").exits(1);
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("things").unwrap(), "made\n");
    project.run("destroy --yes").exits(0);
    assert_eq!(project.read("things"), None, "it was not there before, so it is trueup's");
}

#[test]
fn with_no_read_a_failed_create_needs_manual_resolution_even_after_an_import() {
    let project = Project::new(HALF_WAY);
    project.run("apply --yes").exits(1).says("trueup state resolve script.vm --exists");
    project.run("apply --yes").exits(5);
    project.write("export.json", &project.export().to_string());
    std::fs::remove_dir_all(project.root.join(".trueup")).unwrap();
    project.run("state import export.json").exits(0).says("that step stays interrupted");
    project.run("apply --yes").exits(5);
    assert_eq!(project.read("things").unwrap(), "made\n");
    project.run("state resolve vm --exists").exits(0);
    project.run("apply --yes").exits(0);
}

#[test]
#[ignore = "needs etcd"]
fn a_move_between_hosts_is_a_delete_and_a_create() {
    let site = Site::applied(&format!("{DB}on = 'host.a'"));
    let [a, b, _] = &site.hosts;
    a.write("db/rows", "precious");
    site.operator.edit_manifest("on = 'host.a'", "on = 'host.b'");
    site.operator.run("plan").exits(0).says("deleted on host.a");
    site.operator.run("apply --yes").exits(2).says("add --prune");
    assert!(has_data(a));
    site.operator.run("apply --yes --prune").exits(0);
    assert_eq!([a, b].map(|host| host.root.join("db").exists()), [false, true]);
}

#[test]
#[ignore = "needs etcd"]
fn a_create_still_running_on_a_host_after_its_command_died_is_not_repeated() {
    let site = Site::new(
        "[script.vm]\non = 'host.a'\ncreate = 'echo begun >> calls; until test -e go; do sleep 0.05; done; touch thing'\n\
         read = 'test -e thing || exit 3'\ndelete = 'rm thing'\ntimeout = '1h'",
    );
    site.operator.edit_manifest(&site.etcd.url(), &format!("{}?lease=3s", site.etcd.url()));
    let (host, first) = (&site.hosts[0], site.operator.start("apply --yes"));
    wait_until("the create has begun", || host.read("calls").is_some());
    processes::kill(first.pid());
    wait_until("its claim has ended", || site.etcd.keys("claim/").is_empty());
    let second = site.operator.start("apply --yes");
    wait_until("the next command is at that step", || !site.etcd.keys("claim/").is_empty());
    host.write("go", "");
    second.finish().exits(0);
    assert_eq!(
        (host.read("calls").unwrap().as_str(), host.read("thing").is_some()),
        ("begun\n", true)
    );
}
