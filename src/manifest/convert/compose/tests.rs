use std::fs;

use serde_json::{Value, json};

use super::*;
use crate::fuzz;

/// Converts `compose.yaml` in a folder with these files, and returns the valid manifest's text.
fn convert_files(files: &[(&str, &str)]) -> Result<(Conversion, String), String> {
    let temporary = tempfile::tempdir().unwrap();
    let root = temporary.path().join("_My App.2");
    fs::create_dir(&root).unwrap();
    for (name, text) in files {
        fs::write(root.join(name), text).unwrap();
    }
    let folder = Folder::at(&root).unwrap();
    let shell = [("FROM_SHELL".to_owned(), "shell".to_owned())].into();
    let (mut converted, _) = convert(&folder, &folder.root().join("compose.yaml"), &[], &shell)?;
    let text = converted.valid_text(&folder, "it")?;
    Ok((converted, text))
}

fn manifest(files: &[(&str, &str)]) -> Value {
    toml::from_str(&convert_files(files).unwrap().1).unwrap()
}

fn services(text: &str) -> Value {
    manifest(&[("compose.yaml", &format!("services: {{{text}}}"))])
}

#[test]
fn the_stack_is_named_as_compose_names_the_project() {
    let (plain, named) =
        ("services: {a: {image: x}}", "name: $FROM_SHELL\nservices: {a: {image: x}}");
    assert_eq!(manifest(&[("compose.yaml", plain)])["name"], "myapp2");
    assert_eq!(manifest(&[("compose.yaml", named)])["name"], "shell");
    let dotenv = (".env", "COMPOSE_PROJECT_NAME=old");
    assert_eq!(manifest(&[("compose.yaml", named), dotenv])["name"], "old");
}

#[test]
fn dotenv_chooses_profiles_and_files_and_the_shell_wins_over_it() {
    let text =
        "services: {a: {image: $FROM_SHELL, profiles: [on]}, b: {image: x, profiles: [off]}}";
    let dotenv = "COMPOSE_PROFILES=other,on\nFROM_SHELL=file\nCOMPOSE_FILE=compose.yaml:more.yaml";
    let more = ("more.yaml", "services: {a: {user: me}}");
    let all = &manifest(&[("compose.yaml", text), (".env", dotenv), more])["service"];
    assert_eq!(
        [&all["a"]["image"], &all["a"]["user"], &all["b"]["state"]],
        ["shell", "me", "stopped"]
    );
    assert!(all["a"]["state"].is_null());
}

#[test]
fn only_what_evidently_runs_once_becomes_a_task() {
    for (name, keys, is_task) in [
        ("db-init", "restart: on-failure", true),
        ("app", "command: ./manage.py migrate", true),
        ("app", "restart: 'no', command: make", true),
        ("app", "restart: 'no', command: --skip-ssl", false),
        ("app", "restart: 'no', command: redis-server --appendonly yes", false),
        ("app", "restart: 'no', command: 'php artisan queue:work'", false),
        ("mongo-init", "command: 'sh -c \"mongosh init.js; sleep infinity\"'", false),
        ("cassandra-seed", "user: a", false),
        ("mc", "entrypoint: 'sh -c \"mc mb m/b; exit 0;\"'", true),
        ("app", "command: sh -c './manage.py migrate && gunicorn app'", false),
        ("app", "restart: 'no'", false),
        ("worker", "restart: 'no', command: make", false),
        ("setup", "ports: ['81:80']", false),
        ("seed", "restart: always", false),
    ] {
        let manifest = services(&format!("{name}: {{image: x, {keys}}}"));
        assert_eq!(manifest["task"][name].is_object(), is_task, "{name}: {keys}");
    }
}

#[test]
fn only_a_lone_service_that_serves_nothing_stops_first() {
    for (keys, stops_first) in [
        ("restart: always", true),
        ("network_mode: host, ports: ['80:80']", true),
        ("ports: ['8080:80']", false),
        ("expose: [80]", false),
        ("scale: 2", false),
    ] {
        let service = &services(&format!("a: {{image: x, {keys}}}"))["service"]["a"];
        assert_eq!(service["rollout"]["stop_first"] == true, stops_first, "{keys}");
    }
}

#[test]
fn the_http_port_gets_the_route_and_tcp_alone_gets_one_balancer() {
    let check = "healthcheck: {test: 'wget -q localhost:9001/up'}";
    let web = services(&format!("a: {{image: x, ports: ['22:22', '[::1]:91:9001'], {check}}}"));
    assert_eq!(web["service"]["a"]["container_port"], 9001);
    assert_eq!(web["service"]["a"]["publish"], json!(["22:22"]));
    assert_eq!(web["balancer"], json!({ "port-91": { "kind": "builtin", "listen": "[::1]:91" } }));
    let tcp = services("a: {image: x, ports: ['5432:5432']}, b: {image: x, ports: ['6379:6379']}");
    assert_eq!(tcp["balancer"].as_object().unwrap().len(), 1);
    assert_eq!(tcp["route"]["b-6379"]["listen"], "127.0.0.1:6379");
}

#[test]
fn a_stopped_service_takes_no_port_from_a_running_one() {
    let ports = "image: x, ports: ['8080:80', '22:22']";
    let all = services(&format!("a: {{{ports}, profiles: [dev]}}, b: {{{ports}}}"));
    assert_eq!(all["service"]["b"]["publish"], json!(["22:22"]));
    assert_eq!(all["route"]["b-8080"]["service"], "b");
    assert!(all["service"]["a"]["publish"].is_null());
}

#[test]
fn a_volume_with_a_driver_is_used_but_not_created() {
    let text = "services: {a: {image: x, volumes: ['nfs:/a', 'local:/b', 'old:/c']}}
volumes:
  nfs: {driver_opts: {type: nfs, o: 'addr=10.0.0.1', device: ':/a'}}
  local: {driver: local, driver_opts: {type: none, o: bind, device: /srv/b}}
  old: {external: {name: older}}";
    let volumes = &manifest(&[("compose.yaml", text)])["service"]["a"]["volumes"];
    assert_eq!(*volumes, json!(["myapp2_nfs:/a:external", "/srv/b:/b", "older:/c:external"]));
}

#[test]
fn an_inline_config_becomes_a_file() {
    let text = "services: {a: {image: x, configs: [{source: site, target: /etc/site}]}}
configs: {site: {content: 'password = tulip'}}";
    let all = manifest(&[("compose.yaml", text)]);
    assert_eq!(all["file"]["config-site"]["content"], "password = ${{ secret.A_PASSWORD }}");
    assert_eq!(all["service"]["a"]["volumes"], json!(["./compose-configs/site:/etc/site:ro"]));
    assert_eq!(all["service"]["a"]["restart_on"], json!(["file.config-site"]));
}

#[test]
fn what_trueup_refuses_is_left_out_alone_and_by_line() {
    let text = "services:\n a:\n  image: x\n  init: true\n  hostname: a b\n  volumes:\n  - b!:/b\n  - c:/c
  labels: {api.token: tulip, plain: 1}\n  network_mode: service:b\n b: {build: 'https://example.org/b.git'}";
    let (converted, text) = convert_files(&[("compose.yaml", text)]).unwrap();
    let all: Value = toml::from_str(&text).unwrap();
    let service = &all["service"]["a"];
    assert_eq!(service["volumes"], json!(["c:/c"]));
    assert_eq!(service["container"], json!({ "init": true, "labels": { "plain": "1" } }));
    assert!(service["state"] == "stopped" && all["service"]["b"].is_null());
    let line = |note: &crate::manifest::convert::Note| note.subject.split(':').nth(1)?.parse().ok();
    let lines: std::collections::BTreeSet<_> = converted.notes.iter().map(line).collect();
    assert_eq!(lines, [5, 7, 9, 10, 11].map(Some).into(), "{text}");
}

#[test]
fn a_service_with_no_usable_image_leaves_no_route_or_dependency_behind() {
    let all = services("a: {image: 'x:$NONE', ports: ['81:80']}, b: {image: x, depends_on: [a]}");
    assert!(all["service"]["a"].is_null() && all["balancer"].is_null());
    assert!(all["service"]["b"]["image"] == "x" && all["service"]["b"]["depends_on"].is_null());
}

#[test]
fn mistakes_name_their_line() {
    for (text, says) in [
        ("a: {image: x, extends: b}\n b: {extends: a}", "`extends` goes round in a cycle"),
        ("a: {extends: {file: compose.yaml, service: a}}", ":2: `extends` goes round"),
        ("a: {extends: {file: none.yaml, service: a}}", ":2: cannot read none.yaml"),
        ("a: {image: x}\ninclude: [compose.yaml]", ":3: compose.yaml includes itself"),
        ("a: {image: '${TAG:?}'}", ":2: TAG is required"),
        ("a: {image: x, user: '${PASSWORD:-tulip}'}", ":2: PASSWORD is a password"),
        ("a: {image: '${TAG'}", ":2: write a variable as"),
        ("a: {image: x}\n a: {image: y}", ":3: `a` is already set on line 2"),
        ("a: {command: x}", ":2: the service `a` needs `image` or `build`"),
        ("a: {image: x, depends_on: [b]}", ":2: there is no service `b`"),
        ("a: {image: x, command: '\"'}", ":2: a quote is never closed"),
        ("a: {image: x, ports: ['1-60000:1-60000']}", ":2: a service can publish up to 1,000"),
        ("a: {image: x, ports: [http]}", ":2: expected a port"),
        ("a: &a {image: x, labels: *a}", ":2: an alias is inside its own anchor"),
        ("a: [", "compose.yaml:2: "),
    ] {
        let why = convert_files(&[("compose.yaml", &format!("services:\n {text}"))]).err().unwrap();
        assert!(why.starts_with("compose.yaml:") && why.contains(says), "{text}: {why}");
    }
}

#[test]
fn fuzzed_files_never_leak_a_dotenv_secret() {
    let sample = r#"x-a: &a {image: "x:${TAG:-1}", environment: [URL=db://u:$PASSWORD@h, PASSWORD]}
services:
  a: {<<: *a, command: "é --pass '${PASSWORD}' $$b 2>c", ports: ["81-82:80-81"], volumes: [./a:/b:ro]}
  b: {extends: a, ports: !reset [], healthcheck: {test: "a $PASSWORD", interval: 1.5s}, mem_limit: 1g}"#;
    fuzz::run(&[sample], |text| {
        let converted = convert_files(&[("compose.yaml", text), (".env", "PASSWORD=hunter2")]);
        let shown = converted.as_ref().map_or_else(String::clone, |(_, text)| text.clone());
        assert!(!shown.contains("hunter2"), "{shown}");
        converted.is_ok()
    });
}

#[test]
fn the_main_port_is_the_one_that_the_program_serves_on() {
    for (keys, port) in [
        ("ports: ['9229:9229', '3001:3001']", 3001),
        ("ports: ['80:80', '8443:8443'], environment: [PORT=8443]", 8443),
        ("ports: ['7000:7000', '9090:9090'], healthcheck: {test: nc -z localhost 9090}", 9090),
    ] {
        let converted = services(&format!("a: {{image: x, {keys}}}"));
        assert_eq!(converted["service"]["a"]["container_port"], port, "{keys}");
    }
}

#[test]
fn null_in_an_override_restores_the_images_command() {
    let base = ("compose.yaml", "services: {a: {image: x, command: foo, entrypoint: bar}}");
    let over = ("compose.override.yaml", "services: {a: {command: null, entrypoint: null}}");
    let service = &manifest(&[base, over])["service"]["a"];
    assert!(service["command"].is_null() && service["entrypoint"].is_null(), "{service}");
}

#[test]
fn a_password_is_known_by_its_ending_and_a_common_word_is_one_only_there() {
    let all = services(
        "db: {image: x, environment: {ADMINPASS: Sesame1, DB_PASSWORD: test, CACHE_BYPASS: cookie}}, \
         a: {build: {context: ., args: {NODE_ENV: test}}}",
    );
    let env = &all["service"]["db"]["env"];
    assert_eq!([&env["ADMINPASS"], &env["CACHE_BYPASS"]], ["${{ secret.ADMINPASS }}", "cookie"]);
    assert_eq!(all["service"]["a"]["build"]["args"]["NODE_ENV"], "test");
}

#[test]
fn a_service_that_is_not_started_changes_nothing_for_those_that_are() {
    let all = services(
        "dev: {image: app, build: {context: ., target: dev}, profiles: [x], depends_on: [gone], ports: ['2000-9000:2000-9000/udp']}, \
         bare: {profiles: [x]}, prod: {image: app, build: {context: ., target: prod}}, user: {image: app}",
    );
    assert_eq!(all["service"]["user"]["build"]["target"], "prod");
    assert!(all["service"]["bare"].is_null());
}

#[test]
fn a_name_server_at_a_fixed_address_of_the_old_network_is_left_out() {
    let all = services(
        "dns: {image: x, networks: {n: {ipv4_address: 172.22.1.254}}}, a: {image: x, dns: [172.22.1.254, 9.9.9.9]}",
    );
    assert_eq!(all["service"]["a"]["container"]["dns"], json!(["9.9.9.9"]));
}
