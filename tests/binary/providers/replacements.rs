//! What a replacement does to the resources around it.

use serde_json::json;

use super::{LOCAL, RANDOM, assert_settled, local_file, with_postgres};
use crate::harness::providers::{applied, resource};

#[test]
#[ignore = "needs OpenTofu's providers"]
fn no_dependent_is_deleted_before_the_backup_has_succeeded() {
    let backup = "depends_on = ['task.backup']\n[task.backup]\ncommand = 'true'\n";
    let project = applied(&format!(
        "{LOCAL}{}{}{backup}",
        local_file("b", "${{ resource.a.id }}"),
        local_file("a", "one")
    ));
    project.edit_manifest("\"one\"", "\"two\"");
    project.edit_manifest("'true'", "'test -e b && test -e go'");
    project.run("apply --yes --prune").exits(1);
    assert_eq!((project.read("a").unwrap(), project.read("b").is_some()), ("one".into(), true));
    project.write("go", "");
    project.run("apply --yes --prune").exits(0).says("1 ran, 2 created, 2 deleted");
    assert_settled(&project);
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn a_dependent_whose_reference_becomes_null_is_not_deleted() {
    let pet = resource("pet", "random_pet", &json!({ "prefix": "one" }));
    let project =
        applied(&format!("{LOCAL}{RANDOM}{pet}{}", local_file("b", "${{ resource.pet.prefix }}")));
    project.edit_manifest("prefix = \"one\"", "");
    project.run("plan").says("will fail: ${{ resource.pet.prefix }} will have no value");
    project.run("apply --yes --prune").exits(1);
    assert_eq!(project.read("b").unwrap(), "one");
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn what_goes_with_a_replaced_database_is_created_again() {
    let database =
        resource("db", "postgresql_database", &json!({ "name": "shop" })) + "import = 'shop'\n";
    let schema = resource(
        "sales",
        "postgresql_schema",
        &json!({ "name": "sales", "database": "${{ resource.db.name }}" }),
    );
    let (project, server) = with_postgres(&(database + &schema));
    server.sql("create database shop");
    project.run("apply --yes").exits(0);
    project.edit_manifest("name = \"shop\"", "name = \"shop\", template = \"template1\"");
    project
        .run("plan")
        .says("resource.sales (created again if it goes with a dependency that is replaced)");
    project.run("apply db --yes --prune").exits(2).says("resource.sales depends on it");
    project.run("apply --yes --prune").exits(0).says("2 created");
    assert_settled(&project);
    project
        .run("set db inputs.encoding=SQL_ASCII inputs.template=template0 --yes --prune")
        .exits(0)
        .says("resource.sales");
    project.run("refresh --check").exits(0);
    project.run("apply --yes --prune --reset").exits(0);

    // After a create that fails, `import` does not count again.
    project.edit_manifest("template1", "missing");
    project.run("apply --yes --prune").exits(1).says("\"missing\" does not exist");
    project.edit_manifest("missing", "template0");
    project.run("apply --yes").exits(0).says("2 created");
    assert_settled(&project);
}
