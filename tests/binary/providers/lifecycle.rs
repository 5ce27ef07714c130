//! Resources among other records: references, prompts, history, renames and the console.

use serde_json::json;

use super::{LOCAL, RANDOM, append, assert_settled, local_file, with_postgres};
use crate::harness::{
    Terminal,
    etcd::Etcd,
    postgres, processes,
    providers::{self, applied, outputs, resource},
    wait_until,
};

#[test]
#[ignore = "needs OpenTofu's providers"]
fn outputs_feed_files_and_services_and_the_other_way_round() {
    let project = providers::project(&format!(
        "{LOCAL}{RANDOM}{}{}
        [file.name]\npath = 'name'\ncontent = '${{{{ resource.pet.id }}}}'
        [service.web]\ncommand = 'exec sleep 3600'\nenv = {{ PET = '${{{{ resource.pet.id }}}}' }}",
        resource("pet", "random_pet", &json!({ "length": 2 })),
        local_file("both", "${{ file.name.sha256 }} ${{ service.web.digest }}"),
    ));
    let plan = project.run("plan").exits(0);
    plan.says("+ create  resource.pet\n    inputs.length = 2\n    inputs.separator = \"-\"\n    outputs.id = \"(known after apply)\"");
    assert!(!plan.out.contains("access_digest") && !project.root.join(".trueup").exists());
    project.run("apply --yes").exits(0);
    let (pet, both) = (outputs(&project, "pet")["id"].clone(), project.read("both").unwrap());
    assert_eq!(project.read("name").unwrap(), pet);
    assert_eq!(processes::variable(project.pids()[0], "PET").unwrap(), pet);
    assert_settled(&project);

    project.edit_manifest("length = 2", "length = 3");
    let plan = project.run("plan").exits(0);
    plan.says("± replace resource.pet (inputs.length cannot change in place; the old one is deleted first, with all its data)");
    plan.says("Restarts:");
    project.run("apply --yes").exits(2).says("add --prune");
    project.run("apply --yes --prune").exits(0);
    assert_eq!(project.read("name").unwrap().split('-').count(), 3);
    assert_ne!(project.read("both").unwrap(), both);
    assert_settled(&project);
    project.run("destroy --yes").exits(0);
    assert_eq!(project.read("both"), None);
    project.wait_until_nothing_runs();
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn set_rollback_protect_and_reconcile_work_as_for_any_kind() {
    let database = resource("db", "postgresql_database", &json!({ "name": "shop" }));
    let (project, server) = with_postgres(&(database + "protect = true\n"));
    let limit = || server.sql("select datconnlimit from pg_database where datname = 'shop'");
    project.run("apply --yes").exits(0);
    project.run("set db inputs.connection_limit=7").exits(0).says("1 updated");
    project.run("history db").says("inputs.connection_limit");
    project
        .run("set db inputs.conection_limit=7")
        .exits(2)
        .says("did you mean `connection_limit`?");
    project.run("set db inputs.template=template1 --yes --prune").exits(2).says("is protected");
    assert_eq!(limit(), "7");
    project.run("rollback db --yes").exits(0);
    assert_eq!(limit(), "-1");

    server.sql("alter database shop connection limit 2");
    project.run("plan --check").exits(0);
    project.run("refresh").exits(0).says("drifted: inputs.connection_limit");
    project.run("plan").says("inputs.connection_limit (drift): 2 → -1");
    project.run("reconcile --yes").exits(0);
    assert_eq!(limit(), "-1");

    project.edit_manifest("protect = true", "ignore_changes = ['connection_limit']");
    project.run("apply --yes").exits(0);
    server.sql("alter database shop connection limit 2");
    assert_settled(&project);
    project.run("set db inputs.allow_connections=false").exits(0);
    assert_eq!(limit(), "2");
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn a_rename_or_new_credentials_touch_nothing_and_a_delete_uses_the_new_ones() {
    let roles =
        ["kept", "dropped"].map(|it| resource(it, "postgresql_role", &json!({ "name": it })));
    let (project, server) = with_postgres(&roles.concat());
    project.run("apply --yes").exits(0);
    let oid = || server.sql("select oid from pg_roles where rolname = 'kept'");
    let before = oid();
    project.edit_manifest("resource.kept", "resource.renamed");
    project.run("apply --yes --prune").exits(0).says("taken over from resource.kept");

    server.sql("create role other superuser login password 'other-Word'");
    project.edit_manifest("\"postgres\"", "\"other\"");
    project.edit_manifest(postgres::PASSWORD, "other-Word");
    project.edit_manifest("provider.postgresql", "provider.pg");
    project.edit_manifest(&roles[1], "");
    project.edit_manifest("provider = 'postgresql'", "provider = 'pg'");
    project.run("apply --yes --prune").exits(0);
    assert_eq!((oid(), server.roles()), (before, "kept other".into()));

    server.sql("alter role other password 'third-Word'");
    project.run("refresh").exits(1).says("password authentication failed");
    project.edit_manifest("other-Word", "third-Word");
    project.run("plan").says("plan: 1 to update");
    let manifest = project.read("trueup.toml").unwrap();
    project.write("trueup.toml", manifest.split("[resource").next().unwrap());
    project.run("apply --yes --prune").exits(0);
    assert_eq!(server.roles(), "other");
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn a_resource_that_went_missing_unnoticed_is_created_once_and_an_import_deletes_nothing() {
    let (project, server) =
        with_postgres(&resource("app", "postgresql_role", &json!({ "name": "app" })));
    project.run("apply --yes").exits(0);
    server.sql("drop role app");
    project.edit_manifest("name = \"app\"", "name = \"app\", login = true");
    project.run("plan").says("+ create  resource.app (the resource is missing)");
    project.run("apply --yes").exits(0);
    assert_settled(&project);
    assert_eq!(server.roles(), "app");

    server.sql("create database old");
    append(
        &project,
        &(resource("old", "postgresql_database", &json!({ "name": "old", "lc_collate": "POSIX" }))
            + "import = 'odl'\n"),
    );
    project
        .run("apply --yes --prune")
        .exits(1)
        .says("there is no postgresql_database with the id `odl`");
    project.edit_manifest("odl", "old");
    project
        .run("apply --yes --prune")
        .exits(1)
        .says("differs in inputs.lc_collate, so it would be deleted");
    append(&project, "ignore_changes = ['lc_collate']\n");
    project.run("apply --yes").exits(0).says("1 imported");
    assert_settled(&project);
    server.sql("drop database old");
    project.run("reconcile --yes").exits(0).says("1 created");
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn a_replacement_can_create_first_and_change_the_type() {
    let project =
        applied(&format!("{LOCAL}{}create_before_destroy = true\n", local_file("a", "one")));
    project.edit_manifest("filename = \"a\"", "filename = \"b\"");
    project.run("apply --yes").exits(2).says("add --prune");
    project.run("plan").says("the new one is created first");
    project.run("apply --yes --prune").exits(0).says("1 created, 1 deleted");
    assert_eq!((project.read("a"), project.read("b")), (None, Some("one".into())));
    // Deleting the old copy removes the new one's file.
    project.edit_manifest("content =", "file_permission = \"0600\", content =");
    project.run("apply --yes --prune").exits(0);
    assert_eq!(project.read("b").unwrap(), "one");

    project.edit_manifest("create_before_destroy = true", "");
    project.edit_manifest("local_file", "local_sensitive_file");
    project.run("apply --yes --prune").exits(0).says("replaced");
    assert_eq!(project.read("b").unwrap(), "one");
    assert_settled(&project);
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn a_data_source_is_read_again_by_a_refresh() {
    let read = resource("read", "local_file", &json!({ "filename": "given" }));
    let project = providers::project(&format!(
        "{LOCAL}{read}external = true\n{}",
        local_file("copy", "${{ resource.read.content }}")
    ));
    project.write("given", "one");
    project.run("plan").says("inputs.content = \"one\"");
    project.run("apply --yes").exits(0);
    project.write("given", "two");
    project.run("refresh").exits(0).says("1 drifted");
    project.run("apply --yes --prune").exits(0);
    assert_eq!(project.read("copy").unwrap(), "two");
    project.run("destroy --yes").exits(0);
    assert_eq!((project.read("given").unwrap(), project.read("copy")), ("two".into(), None));
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn one_process_serves_all_resources_and_an_idle_plan_starts_none() {
    let files: Vec<_> = (0..40).map(|at| local_file(&format!("f{at}"), "")).collect();
    let project =
        providers::project(&format!("[provider.local]\npath = 'provider'\n{}", files.concat()));
    let starts = || project.read("starts").unwrap_or_default().lines().count();
    let script =
        format!("#!/bin/sh\necho >>starts\nexec '{}'\n", providers::program_of("local").display());
    project.write("script", &script);
    // Another test's child could inherit the file while it is open for writing, and block its exec.
    project.run_after("install script provider", "apply --yes").exits(0);
    assert_eq!(starts(), 2, "one for the schema, and one for all the rest");

    // Only a program's schema is cached, because a script could start another one next time.
    project.edit_manifest(
        "path = 'provider'",
        &format!("path = '{}'", providers::program_of("local").display()),
    );
    project.run("apply --yes").exits(0).says("1 updated");
    // No provider can start without a temporary folder.
    project.run_after("export TMPDIR=/nowhere", "plan --check").exits(0);
    project.run_after("export TMPDIR=/nowhere", "refresh").exits(1).says("cannot start");
    assert_eq!(providers::running(&project), [].into());
}

#[test]
#[ignore = "needs OpenTofu's providers and etcd"]
fn another_folder_with_the_key_manages_the_resources() {
    let etcd = Etcd::of(1);
    let project = applied(&format!(
        "{}{RANDOM}{}",
        etcd.head(""),
        resource("n", "random_integer", &json!({ "min": 1, "max": 9 }))
    ));
    let mut other = providers::project(&etcd.head(""));
    other.run("refresh").exits(1).says("lacks the stack's key");
    other.env.insert("TRUEUP_KEY", project.run("state key").out.trim().to_owned());
    other.run("refresh").exits(0).says("2 read");
    other.run("set n inputs.min=9 --yes --prune").exits(0);
    assert_eq!(outputs(&project, "n")["result"], 9);
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn the_console_shows_drift_repairs_it_and_explains_the_type() {
    let (project, server) = with_postgres(&resource(
        "app",
        "postgresql_role",
        &json!({ "name": "app", "login": true }),
    ));
    project.run("apply --yes").exits(0);
    let env: Vec<_> = project.env.iter().map(|(name, value)| (*name, value.as_str())).collect();
    let mut console = Terminal::open(&project, &[], &env);
    console.resize(44, 150);
    console.shows(&["resource.app", "postgresql_role app"]);
    console.shows(&["provider.postgresql", "cyrilgdn/postgresql 1.26"]);
    assert_eq!(providers::running(&project), [].into());
    server.sql("alter role app nologin");
    console.press("r");
    console.shows(&["≠ inputs.login", "true", "true", "false"]);
    assert!(!console.screen().contains("not applied"));
    console.press("c");
    console.shows(&["inputs.login (drift): false → true"]);
    console.press("y");
    console.shows(&["1 updated"]);
    assert_eq!(server.sql("select rolcanlogin from pg_roles where rolname = 'app'"), "t");
    console.press(":explain\r");
    console.shows(&["name (string, required)"]);
    wait_until("the provider has ended", || providers::running(&project).is_empty());
}
