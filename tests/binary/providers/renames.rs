//! A renamed record keeps its own resource, and a doubtful rename loses nothing.

use serde_json::json;

use super::{RANDOM, assert_settled, with_postgres};
use crate::harness::providers::{applied, outputs, resource};

#[test]
#[ignore = "needs OpenTofu's providers"]
fn many_resources_that_one_record_refers_to_are_renamed_at_once() {
    let strings: Vec<_> = (1..=12)
        .map(|at| resource(&format!("old{at}"), "random_string", &json!({ "length": at })))
        .collect();
    let references: Vec<_> =
        (1..=12).map(|at| format!("${{{{ resource.old{at}.result }}}}")).collect();
    let project = applied(&format!(
        "{RANDOM}{}[file.all]\npath = 'all'\ncontent = '{}'",
        strings.concat(),
        references.join(" ")
    ));
    let before = project.read("all");
    project.edit_manifest("resource.old", "resource.new");
    project.run("apply --yes --prune").exits(0);
    assert_eq!(project.read("all"), before);
    assert_settled(&project);
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn equal_inputs_do_not_swap_resources_or_hide_an_import() {
    let number = |name| resource(name, "random_integer", &json!({ "min": 1, "max": 1_000_000 }));
    let project =
        applied(&format!("{RANDOM}{}{}import = '7,1,1000000'\n", number("a"), number("b")));
    let first = outputs(&project, "a");
    project.write("trueup.toml", &format!("{RANDOM}{}{}", number("a2"), number("b2")));
    project.run("apply --yes --prune").exits(2).says("apply one of those changes at a time");
    project.write(
        "trueup.toml",
        &format!("{RANDOM}{}{}import = '42,1,1000000'\n", number("a"), number("c")),
    );
    project.run("apply --yes --prune").exits(0);
    assert_eq!((outputs(&project, "a"), &outputs(&project, "c")["result"]), (first, &json!(42)));
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn a_record_that_is_renamed_and_changed_at_once_keeps_its_database() {
    let (project, server) =
        with_postgres(&resource("a", "postgresql_database", &json!({ "name": "shop" })));
    project.run("apply --yes").exits(0);
    let oid = || server.sql("select oid from pg_database where datname = 'shop'");
    let before = oid();
    project.edit_manifest("[resource.a]", "[resource.b]\nimport = 'shop'");
    project.edit_manifest("name = \"shop\"", "name = \"shop\", connection_limit = 5");
    project
        .run("apply --yes --prune")
        .exits(2)
        .says("resource.b would import the resource of resource.a");
    project.edit_manifest("import = 'shop'", "");
    project.run("apply --yes --prune").exits(2).says("resource.b has the same name as resource.a");
    let failing = "name = \"other\", template = \"missing\"";
    project.edit_manifest("name = \"shop\"", failing);
    project
        .run("apply --yes --prune")
        .exits(1)
        .says("resource.b was not created, and may be the same resource");
    project.run("reconcile --yes --prune").exits(1);

    project.run("state forget a --yes").exits(0);
    project.edit_manifest(failing, "name = \"shop\"");
    project.edit_manifest("[resource.b]", "[resource.b]\nimport = 'shop'");
    project.run("apply --yes").exits(0);
    assert_eq!(oid(), before);
    assert_settled(&project);
}
