//! Sensitive attributes and private state never reach the store, an export or the screen.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{LOCAL, RANDOM, assert_settled, local_file, with_postgres};
use crate::harness::providers::{self, outputs, resource};

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn nothing_sensitive_is_stored_or_shown() {
    let records = [
        format!("{LOCAL}{RANDOM}[provider.tls]\nsource = 'hashicorp/tls'\n"),
        resource("word", "random_password", &json!({ "length": 20, "special": false })),
        resource("key", "tls_private_key", &json!({ "algorithm": "ED25519" })),
        resource(
            "made",
            "postgresql_role",
            &json!({ "name": "made", "login": true, "password": "${{ resource.word.result }}" }),
        ),
        resource(
            "written",
            "postgresql_role",
            &json!({ "name": "written", "login": true, "password": "l1teral-m4rk3r" }),
        ),
        local_file(
            "all",
            "${{ resource.word.result }}\n${{ secret.TOKEN }}\n${{ resource.key.private_key_pem }}",
        ),
        resource("echo", "local_file", &json!({ "filename": "${{ resource.all.filename }}" }))
            + "external = true\n",
    ];
    let (project, server) = with_postgres(&records.concat());
    project.write(".env", "TOKEN=t0ken-m4rk3r");
    let hash = project.run("plan --json").exits(0).json()["hash"].take();
    let mut said = project.run("plan").out
        + &project.run(&format!("apply --if-plan {}", hash.as_str().unwrap())).exits(0).out;
    assert_settled(&project);
    let all = project.read("all").unwrap();
    let (word, key) = (all.lines().next().unwrap(), all.lines().nth(3).unwrap());
    server.sql_as("made", word, "select").unwrap();
    server.sql_as("written", "l1teral-m4rk3r", "select").unwrap();

    project.edit_manifest("l1teral-m4rk3r", "next-m4rk3r");
    project
        .run("plan")
        .says("inputs.password (edit): \"(sensitive)\" → \"(another sensitive value)\"");
    for line in [
        "plan --json",
        "apply --yes",
        "set written inputs.password=l1ve-m4rk3r --json",
        "get written",
        "get provider.postgresql",
        "history",
        "history written --json",
        "status --json",
        "state export",
    ] {
        let ran = project.run(line).exits(0);
        said += &(ran.out + &ran.err);
    }
    server.sql_as("written", "l1ve-m4rk3r", "select").unwrap();
    let stored = project
        .files_under(".trueup")
        .into_values()
        .map(|it| String::from_utf8_lossy(&it).into_owned());
    for text in stored.chain([said]) {
        for secret in [word, key, "m4rk3r", "PRIVATE KEY", "schema_version"] {
            assert!(!text.contains(secret), "{secret}");
        }
    }
    assert!(
        outputs(&project, "key")["public_key_openssh"]
            .as_str()
            .unwrap()
            .starts_with("ssh-ed25519 ")
    );
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn an_export_restores_the_resources_only_with_the_key() {
    let manifest =
        format!("{RANDOM}{}", resource("word", "random_password", &json!({ "length": 20 })));
    let (project, mut other) = (providers::applied(&manifest), providers::project(&manifest));
    other.write("state.json", &project.run("state export").out);
    other.run("state import state.json --yes").exits(0).says("lacks the stack's key");
    other.run("refresh").exits(1).says("cannot decrypt its state");
    other.env.insert("TRUEUP_KEY", project.run("state key").out.trim().to_owned());
    other.run("refresh").exits(0);
    assert_settled(&other);
    assert_eq!(outputs(&other, "word"), outputs(&project, "word"));
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn a_secret_stays_hidden_as_a_number_and_when_it_is_read_back() {
    let records = [
        resource(
            "pin",
            "random_integer",
            &json!({ "min": "${{ secret.PIN }}", "max": "${{ secret.PIN }}" }),
        ),
        resource("word", "random_password", &json!({ "length": 21, "special": false })),
        local_file("kept", "${{ resource.word.result }}"),
        resource("echo", "local_file", &json!({ "filename": "${{ resource.kept.filename }}" })),
    ];
    let project =
        providers::project(&format!("{LOCAL}{RANDOM}{}external = true", records.concat()));
    project.write(".env", "PIN=471108159");
    let plan = project.run("plan").exits(0).out;
    project.run("apply --yes").exits(0);
    assert_settled(&project);
    let (word, all) = (project.read("kept").unwrap(), plan + &project.run("state export").out);
    let hash = Sha256::digest(&word);
    let hex = hash.iter().map(|it| format!("{it:02x}")).collect::<Vec<_>>().concat();
    for secret in ["471108159", &word, &STANDARD.encode(&word), &hex, &STANDARD.encode(hash)] {
        assert!(!all.contains(secret), "{secret}");
    }
}

#[test]
#[ignore = "needs OpenTofu's providers and PostgreSQL"]
fn a_new_write_only_value_is_refused_until_the_provider_would_send_it() {
    let inputs = json!({ "name": "app", "login": true, "password_wo": "${{ secret.WORD }}", "password_wo_version": "v1" });
    let (project, server) = with_postgres(&resource("app", "postgresql_role", &inputs));
    project.write(".env", "WORD=first-m4rk3r");
    project.run("apply --yes").exits(0);
    project.write(".env", "WORD=second-m4rk3r");
    project.run("plan").says("change inputs.password_wo_version too");
    project.run("apply --yes").exits(1).says("would not send the new inputs.password_wo");
    server.sql_as("app", "first-m4rk3r", "select").unwrap();
    project.edit_manifest("v1", "v2");
    project.run("apply --yes").exits(0);
    server.sql_as("app", "second-m4rk3r", "select").unwrap();
    assert_settled(&project);
}
