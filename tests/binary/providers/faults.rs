//! Kills, crashes, hangs and partial results.

use serde_json::json;

use super::{LOCAL, append, assert_settled, local_file, with_postgres};
use crate::harness::{
    Project,
    docker::Docker,
    postgres::Postgres,
    processes,
    providers::{self, outputs, resource, table},
    wait_until,
};

fn role(name: &str) -> String {
    resource(
        name,
        "postgresql_role",
        &json!({ "name": name, "login": true, "password": "first-Word" }),
    )
}

/// Runs the command until a change of a role waits in the server, and then kills only trueup. The
/// server rolls that change back.
fn kill_during(project: &Project, server: &Postgres, line: &str) {
    let (lock, running) = (server.lock_roles(), project.start(line));
    server.wait_until_blocked();
    assert_eq!(providers::running(project).len(), 1);
    processes::kill(running.pid());
    running.finish();
    wait_until("the provider has ended too", || providers::running(project).is_empty());
    drop(lock);
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn a_killed_create_is_undecided_until_it_gets_its_id() {
    let (project, server) = with_postgres(&role("app"));
    kill_during(&project, &server, "apply --yes");
    project
        .run("apply --yes")
        .exits(5)
        .says("trueup state resolve resource.app --exists --output id=VALUE");
    assert_eq!(server.roles(), "");
    project.run("state resolve app --exists").exits(2).says("add `--output id=VALUE`");
    project
        .run("state resolve app --exists --output id=app")
        .exits(2)
        .says("there is no postgresql_role with the id `app`");

    server.sql("create role app login password 'first-Word'");
    project.run("state resolve app --exists --output id=app").exits(0);
    project.run("apply --yes").exits(0).says("nothing to do");
    assert_settled(&project);

    append(&project, &role("second"));
    kill_during(&project, &server, "apply --yes");
    project.run("state resolve second --absent").exits(0);
    project.run("apply --yes").exits(0);
    assert_eq!(server.roles(), "app second");
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn a_killed_update_or_delete_is_settled_by_a_read() {
    let (project, server) = with_postgres(&role("app"));
    project.run("apply --yes").exits(0);
    kill_during(&project, &server, "set app inputs.password=second-Word");
    project.run("reconcile --yes").exits(0);
    server.sql_as("app", "second-Word", "select").unwrap();

    // This update lands, and changes the id.
    kill_during(&project, &server, "set app inputs.name=renamed");
    server.sql("alter role app rename to renamed");
    project.run("reconcile --yes").exits(0);
    assert_eq!(
        (server.roles(), outputs(&project, "app")["id"].clone()),
        ("renamed".into(), "renamed".into())
    );

    for lands in [false, true] {
        project.run("apply --yes").exits(0);
        kill_during(&project, &server, "delete app --yes");
        if lands {
            server.sql("drop role app");
        }
        project.run("reconcile --yes").exits(0);
        assert_eq!(
            (server.roles(), project.export()["resources"].as_array().unwrap().len()),
            (String::new(), 1)
        );
    }
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn a_provider_that_crashes_or_hangs_fails_only_its_own_steps() {
    for crashes in [true, false] {
        let timeout = if crashes { "" } else { "timeout = '10s'\n" };
        let (project, server) = with_postgres(&format!(
            "{}{timeout}{LOCAL}{}",
            role("app"),
            local_file("other", "fine")
        ));
        let (_lock, running) = (server.lock_roles(), project.start("apply --yes"));
        server.wait_until_blocked();
        let own = providers::running(&project)
            .into_iter()
            .filter(|&it| processes::command_line(it).contains("postgresql"));
        own.filter(|_| crashes).for_each(processes::kill);
        running.finish().exits(5).says(if crashes {
            "the provider crashed"
        } else {
            "did not answer within 10s"
        });
        assert_eq!(project.read("other").unwrap(), "fine");
        assert_eq!(providers::running(&project), [].into());
    }
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn a_provider_is_asked_to_stop_at_the_deadline() {
    let sleep = resource("nap", "time_sleep", &json!({ "create_duration": "1h" }));
    let project =
        providers::project(&format!("{}{sleep}timeout = '5s'\n", table("time", &json!({}))));
    project.run("apply --yes").exits(5).says("did not answer within 5s, and was stopped");
    project.wait_until_nothing_runs();
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn a_failed_update_is_retried_even_if_no_read_shows_it() {
    let (project, server) = with_postgres(&role("app"));
    project.run("apply --yes").exits(0);
    project.edit_manifest("\"first-Word\"", "\"second-Word\", roles = [\"staff\"]");
    project.run("apply --yes").exits(1).says("\"staff\" does not exist");
    server.sql_as("app", "first-Word", "select").unwrap();
    server.sql("create role staff");
    project.run("apply --yes").exits(0);
    server.sql_as("app", "second-Word", "select").unwrap();
    assert_settled(&project);
}

#[test]
#[ignore = "needs OpenTofu's providers and a container engine"]
fn a_partly_created_resource_is_kept_and_then_replaced() {
    let inputs =
        json!({ "name": "IMAGE", "image": "IMAGE:1", "command": ["/missing"], "must_run": false });
    let mut project =
        Docker::new(&(table("docker", &json!({})) + &resource("web", "docker_container", &inputs)));
    providers::offline(&mut project);
    project.run("apply --yes").exits(1).says("its create failed partway");
    assert_eq!(outputs(&project, "web")["id"], project.inspect(&project.name)["Id"]);
    project.run("refresh").says("1 unhealthy");
    project.edit_manifest("[\"/missing\"]", "[\"sleep\", \"60\"]");
    project.run("apply --yes").exits(2).says("add --prune");
    project.run("apply --yes --prune").exits(0);
    assert_eq!(project.inspect(&project.name)["State"]["Running"], true);
    project.run("destroy --yes").exits(0);
}
