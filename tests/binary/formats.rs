//! Golden tests of the names and hashes that other programs, and other releases of trueup, rely on.
//!
//! A line may be added to one of these snapshots. A line that changes or disappears breaks users'
//! scripts, or restarts their services at the next upgrade.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::harness::Project;

const MANIFEST: &str = r#"
[vars]
release = "1"

[service.web]
command = ["./trueup", "sample", "web"]
instances = 2
port = "auto"
env = { RELEASE = "${{ var.release }}" }
health = { http = "/", interval = "1s" }
stop_signal = "INT"
stop_timeout = "3s"
depends_on = ["task.migrate"]

[service.worker]
command = "sleep 1000"

[balancer.edge]
kind = "builtin"
listen = "127.0.0.1:0"

[route.web]
service = "web"
balancers = ["edge"]

[task.migrate]
command = "echo ${{ var.release }}"

[file.config]
path = "config.txt"
content = "release ${{ var.release }}"
"#;

/// The fields whose values are pinned, at any depth. Of all other fields only the type is pinned.
const PINNED: &str = "action address applied condition fingerprint format hash kind outcome phase spec \
                      state status stop_signal stop_timeout succeeded type verb";

fn describe(value: &Value, path: &str, lines: &mut BTreeSet<String>) {
    let is_pinned = path.split(['.', '[']).any(|key| PINNED.split(' ').any(|it| it == key));
    let shown = match value {
        Value::Object(fields) if !fields.is_empty() => {
            return fields
                .iter()
                .for_each(|(key, it)| describe(it, &format!("{path}.{key}"), lines));
        }
        Value::Array(items) if !items.is_empty() => {
            return items.iter().for_each(|it| describe(it, &format!("{path}[]"), lines));
        }
        Value::String(_) if !is_pinned => "text".to_owned(),
        Value::Number(_) if !is_pinned => "number".to_owned(),
        Value::Bool(_) if !is_pinned => "flag".to_owned(),
        other => other.to_string(),
    };
    lines.insert(format!("{path} = {shown}"));
}

/// One sorted line for each distinct field.
fn outline(documents: &[(&str, Value)]) -> String {
    let mut lines = BTreeSet::new();
    for (name, document) in documents {
        describe(document, name, &mut lines);
    }
    Vec::from_iter(lines).join("\n")
}

#[test]
fn json_output_stored_state_and_launch_files_keep_their_names_and_hashes() {
    let project = Project::new(MANIFEST);
    let json = |line| project.run(line).exits(0).json();
    let mut plan = json("plan --json");
    // It covers the stack's random id.
    plan["hash"] = Value::Null;
    let output = [
        ("plan", plan),
        ("apply", json("apply --yes --json")),
        ("get", json("get service.web --json")),
        ("history", json("history service.web --json")),
        ("report", json("status --json")),
    ];
    insta::assert_snapshot!("json_output", outline(&output));
    insta::assert_snapshot!("export", outline(&[("export", project.export())]));

    let launch_files: Vec<_> = (project.files_under(".trueup/run").into_iter())
        .filter(|(path, _)| path.extension().is_some_and(|it| it == "json"))
        .map(|(_, content)| ("file", serde_json::from_slice(&content).unwrap()))
        .collect();
    assert_eq!(launch_files.len(), 4);
    insta::assert_snapshot!("launch_files", outline(&launch_files));
}
