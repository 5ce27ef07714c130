use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::{fuzz, model::template};

const PROCFILE: &str = "\
# the shop
web: bundle exec puma -p $PORT   # the front
release: ./migrate '#1'

mail-worker:\t./mail --queue \"$QUEUE\" --to $SMTP_HOST
api.v2: node api.js --port=${PORT}
this is no process
";

const COMPOSE: &str = r#"
version: "0.5"
name: shop
log_location: ./all.log
vars: { COLOUR: blue }
environment: ["MODE=dev"]
x-restart: &restart
  availability: { restart: always, backoff_seconds: 2 }
processes:
  db:
    <<: *restart
    command: postgres -D data
    readiness_probe:
      exec: { command: "pg_isready | grep -q accepting" }
      period_seconds: 1
      initial_delay_seconds: 5
    shutdown: { signal: 2, timeout_seconds: 30, command: pg_ctl stop }
  migrate:
    command: ./migrate $${STEP:-all}
    depends_on: { db: { condition: process_healthy } }
  web:
    description: the front
    entrypoint: [./web, "--colour={{ .COLOUR }}", 2]
    working_dir: site
    environment: ["URL=https://u:${TOKEN}@h/$$x", "PORT=8000", "PATH=$PATH:bin", "LEVEL=${LEVEL:-info}"]
    depends_on: { migrate: { condition: process_completed_successfully } }
    availability: { restart: no }
    readiness_probe:
      http_get: { host: 127.0.0.1, port: 8000, path: /up }
    liveness_probe: { exec: { command: "true" } }
  jobs:
    command: ./jobs --shard {{.PC_REPLICA_NUM}}
    replicas: ${SHARDS}
    namespace: background
    is_tty: false
    availability: { restart: always }
    readiness_probe: { http_get: { port: 9000 } }
  seed:
    command: ./seed
    environment: ["PATH=bin:${PATH}", "NAME=`$$-{{.PC_REPLICA_NUM}}"]
    availability: { restart: no }
  nginx:
    command: nginx
    is_daemon: true
"#;

fn context() -> SourceContext {
    let dotenv = [("QUEUE", "mail"), ("TOKEN", "hunter2"), ("SHARDS", "4")];
    SourceContext {
        folder: Folder::at(env!("CARGO_MANIFEST_DIR").as_ref()).unwrap(),
        dir: PathBuf::new(),
        env_files: vec![".env".to_owned()],
        composed: BTreeSet::new(),
        foreman: foreman::Options::default(),
        dotenv: Some(dotenv.map(|(name, value)| (name.into(), value.into())).into()),
    }
}

/// Returns the manifest's text, or its validation errors.
fn checked(converted: &Conversion) -> Result<String, String> {
    let (folder, text) =
        (Folder::at(env!("CARGO_MANIFEST_DIR").as_ref()).unwrap(), converted.text("it"));
    let manifest =
        parse::manifest(&text, &folder, &Kinds::new(&folder)).map_err(|it| it.to_string())?;
    assert_eq!(manifest.specs.len(), converted.tables.len(), "{text}");
    Ok(text)
}

#[test]
fn a_procfile_is_carried_over_and_the_rest_is_named() {
    insta::assert_snapshot!(checked(&procfile::convert(PROCFILE, &context()).unwrap()).unwrap());
}

#[test]
fn a_compose_file_is_carried_over_and_the_rest_is_named() {
    insta::assert_snapshot!(
        checked(&process_compose::convert(COMPOSE, &context()).unwrap()).unwrap()
    );
}

#[test]
fn a_port_in_the_web_command_becomes_the_service_port() {
    let converted = procfile::convert("web: bin/rails server -p 3000", &context()).unwrap();
    assert_eq!(converted.tables[0].1["port"], 3000);
}

#[test]
fn yaml_scalars_stay_as_they_are_spelled() {
    let text =
        "vars: {V: 3.10}\nprocesses: {a: {entrypoint: ['py{{.V}}', 0755, yes], disabled: Yes,
        environment: {MODE: off, Y: 010, EMPTY: }}}";
    let spec = json!({
        "command": ["py3.10", "0755", "yes"], "env": { "MODE": "off", "Y": "010", "EMPTY": "" },
        "state": "stopped",
    });
    assert_eq!(
        json!(
            process_compose::convert(
                text,
                &SourceContext { env_files: Vec::new(), dotenv: None, ..context() }
            )
            .unwrap()
            .tables[0]
                .1
        ),
        spec
    );
}

#[test]
fn a_variable_whose_value_changes_is_reported() {
    let text =
        "processes: {a: {command: 'x $QUEUE $MY_PC_REPLICA_NUM B=$B', environment: [QUEUE=own]}}";
    let notes = process_compose::convert(text, &context()).unwrap().notes;
    assert!(notes[0].message.starts_with("$QUEUE now has the process's own value"), "{notes:?}");
    assert!(notes[1].message.starts_with("uses $B, $MY_PC_REPLICA_NUM;"), "{notes:?}");
}

#[test]
fn a_file_in_another_folder_keeps_its_paths() {
    let context =
        SourceContext { dir: "app".into(), env_files: vec!["app/.env".into()], ..context() };
    let converted =
        process_compose::convert("processes: {a: {command: x, working_dir: b}}", &context);
    let spec = json!({ "command": "x", "dir": "app/b", "env_file": "app/.env" });
    assert_eq!(json!(converted.unwrap().tables[0].1), spec);
    let spec =
        json!({ "command": "x", "dir": "app", "env": { "PORT": "5000" }, "env_file": "app/.env" });
    assert_eq!(json!(procfile::convert("a: x", &context).unwrap().tables[0].1), spec);
}

#[test]
fn unsupported_settings_are_reported_and_the_rest_is_converted() {
    let procfile = |text| procfile::convert(text, &context());
    let compose = |text| process_compose::convert(text, &context());
    for (converted, note) in [
        (procfile("a: x\n\na: y"), "line 3 overrides line 1"),
        (procfile("a: x\nb: x \\\n  --more"), "line 2 ends in `\\`"),
        (
            compose("processes: {a: {command: x, environment: [NOT_SET_ANYWHERE]}}"),
            "is not set in your shell",
        ),
        (compose("processes: {a: {command: x, depends_on: {b: }}}"), "depends_on.b"),
        (compose("processes: {a: {command: x}, b: {}}"), "`command`"),
    ] {
        let converted = converted.unwrap();
        let text = checked(&converted).unwrap();
        assert!(converted.tables.len() == 1 && text.contains(note), "{text}");
    }
    for (refused, why) in [
        (procfile("{\"a\": 1}\n"), "no line of the form"),
        (compose("services: {a: {image: x}}"), "no `processes`"),
        (compose("processes:\n  a: {command: x}\n  a: {command: y}"), "line 3"),
    ] {
        assert!(refused.err().unwrap().contains(why), "{why}");
    }
}

#[test]
fn a_probed_port_goes_to_the_process_that_listens_there_and_changes_no_port_variable() {
    let probe = "readiness_probe: {http_get: {port: 9000}}";
    let specs = |processes: String| {
        let converted =
            process_compose::convert(&format!("processes: {{{processes}}}"), &context()).unwrap();
        checked(&converted).unwrap();
        converted.tables.into_iter().map(|(_, spec)| json!(spec)).collect::<Vec<_>>()
    };
    let both = specs(format!("mailer: {{command: x, {probe}}}, web: {{command: y, {probe}}}"));
    assert_eq!(
        json!([both[0]["port"], both[0]["health"]["port"], both[1]["port"]]),
        json!([null, 9000, 9000])
    );
    let alone = specs(format!("app: {{command: x, {probe}}}"));
    assert_eq!(alone[0]["command"], "unset PORT; x");
    let own = specs(format!("app: {{command: x, environment: [PORT=8000], {probe}}}"));
    assert_eq!(json!([own[0]["env"]["PORT"], own[0]["health"]["port"]]), json!(["8000", 9000]));
}

#[test]
fn fuzzed_procfiles_give_a_manifest_with_every_process_or_a_refusal() {
    fuzz::run(&[PROCFILE, "web: a\nworker: b"], |text| {
        let Ok(converted) = procfile::convert(text, &context()) else { return false };
        let mistakes = checked(&converted).err().unwrap_or_default();
        assert!(mistakes.is_empty() || mistakes.contains("NUL"), "{mistakes}");
        true
    });
}

#[test]
fn fuzzed_compose_files_never_leak_a_dotenv_value() {
    fuzz::run(&[COMPOSE], |text| {
        let Ok(converted) = process_compose::convert(text, &context()) else { return false };
        assert!(!converted.text("it").contains("hunter2"));
        checked(&converted).is_ok()
    });
}

proptest! {
    #[test]
    fn a_procfiles_command_keeps_its_words(
        name in "[a-z][a-z_-]{0,6}",
        gap in "[ \t]{0,2}",
        command in r#"[a-z][a-z:$é{} "'#]{0,16}"#,
    ) {
        let converted = procfile::convert(&format!("{name}{gap}:{gap}{command}"), &context());
        let (address, spec) = converted.unwrap().tables.remove(0);
        let filled = template::fill(&spec, |_| crate::model::quoting::Syntax::Plain, |_| crate::model::Planned::unknown()).map(|it| it.fields);
        let kept = filled.unwrap()["command"].as_str().unwrap().to_owned();
        prop_assert_eq!(address.name(), name);
        prop_assert_eq!(shell_words::split(&kept), shell_words::split(&command));
    }
}
