//! Mistakes in a manifest, and `explain`.

use serde_json::json;

use super::{LOCAL, local_file, with_postgres};
use crate::harness::{Project, providers};

#[test]
#[ignore = "needs OpenTofu's providers"]
fn a_mistake_names_its_line_and_the_nearest_attribute() {
    let project = providers::project(&format!(
        "{LOCAL}[resource.a]\nprovider = 'local'\ntype = 'local_file'\n[resource.a.inputs]\nfilename = 'a'\ncontnet = ''
        [resource.b]\nprovider = 'local'\ntype = 'local_flie'
        [file.c]\npath = 'c'\ncontent = '${{{{ resource.a.filenam }}}}'"
    ));
    for command in ["plan", "apply --yes", "validate"] {
        let ran = project.run(command).exits(2);
        ran.says(
            "trueup.toml:8: resource.a.inputs.contnet: unknown attribute; did you mean `content`?",
        );
        ran.says("trueup.toml:11: resource.b.type: provider.local has no resource type `local_flie`; did you mean `local_file`?");
        ran.says("trueup.toml:14: file.c.content: resource.a has no attribute `filenam`; did you mean `filename`?");
    }
    // Only the provider knows this rule.
    project.write("trueup.toml", &format!("{LOCAL}{}", local_file("a", "")));
    project.edit_manifest("content =", "file_permission = \"rwx\", content =");
    project.run("apply --yes").exits(2).says("trueup.toml:6: resource.a.inputs.file_permission: ");
    assert_eq!(project.export()["records"], json!([]));
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn a_providers_configuration_is_checked_too() {
    let (project, _server) =
        with_postgres(&providers::resource("a", "postgresql_role", &json!({ "name": "a" })));
    project.edit_manifest("host =", "max_connections = -5, hots =");
    project.run("plan").exits(2).says(
        "trueup.toml:3: provider.postgresql.config.hots: unknown attribute; did you mean `host`?",
    );
    project.edit_manifest("hots", "host");
    project
        .run("plan")
        .exits(2)
        .says("trueup.toml:3: provider.postgresql.config.max_connections: ");
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn explain_describes_types_and_providers() {
    let project = providers::project(&format!("{LOCAL}[provider.tls]\nsource = 'hashicorp/tls'"));
    let ran = project.run("explain tls_self_signed_cert").exits(0);
    for line in [
        "  validity_period_hours (number, required)",
        "\n      common_name (string, optional)",
        "  cert_pem (string, output)",
    ] {
        ran.says(line);
    }
    let both = project.run("explain local_file --json").exits(0).json();
    assert_eq!(
        [&both[0]["external"], &both[1]["external"], &both[0]["attributes"][0]["name"]],
        [&json!(false), &json!(true), &json!("filename")]
    );
    project.run("explain tls").exits(0).says("Resource types\n  tls_cert_request");
    project.run("explain tls_privat_key").exits(2).says("did you mean `tls_private_key`?");
}

#[test]
fn a_path_that_is_no_provider_is_refused() {
    let mut project = Project::new("[provider.a]\npath = 'missing'");
    project.env.insert("XDG_CACHE_HOME", project.outer().display().to_string());
    project.run("plan").exits(2).says("trueup.toml:2: provider.a.path: there is no such file");
    project.edit_manifest("missing", "/bin/pwd");
    project.run("validate").exits(0).says("the schema of provider.a is not cached");
    project.run("plan").exits(1).says("this is not a provider");
    project.edit_manifest("/bin/pwd", "/bin/false");
    project.run("apply --yes").exits(1).says("cannot start /bin/false: it exited");
    project.edit_manifest("path = '/bin/false'", "source = 'aws'");
    project.run("validate").exits(2).says("must be NAMESPACE/NAME");
    project.edit_manifest("'aws'", "'127.0.0.1:1/a/b'");
    project.run("validate").exits(0).says("no attribute was checked");
    project.wait_until_nothing_runs();
}
