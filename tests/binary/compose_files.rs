//! `init --from` with Docker Compose files. Nothing here needs a container engine.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use serde_json::{Value, json};

use crate::harness::{Project, servers};

/// Each fixture's folder and main file. All their passwords contain "tulip".
const FIXTURES: [(&str, &str); 3] =
    [("shop", "compose.yaml"), ("texts", "compose.yaml"), ("layers", "docker-compose.yml")];

fn fixture(name: &str) -> Project {
    let project = Project::empty();
    let from = format!("{}/tests/fixtures/compose/{name}/.", env!("CARGO_MANIFEST_DIR"));
    assert!(Command::new("cp").args(["-R", &from]).arg(&project.root).status().unwrap().success());
    project
}

fn manifest(project: &Project) -> Value {
    toml::from_str(&project.read("trueup.toml").unwrap()).unwrap()
}

#[test]
fn projects_convert_to_valid_manifests_without_their_passwords() {
    for (name, file) in FIXTURES {
        let project = fixture(name);
        let before = project.read(".env").unwrap_or_default();
        let ran = project.run(&format!("init --from {file} --json")).exits(0);
        project.run("validate").exits(0);
        let (text, after) =
            (project.read("trueup.toml").unwrap(), project.read(".env").unwrap_or_default());
        assert!(!text.contains("tulip") && !ran.out.contains("tulip"), "{text}");
        for note in ran.json()["notes"].as_array().unwrap() {
            let line = note["subject"].as_str().unwrap().split(':').nth(1);
            assert!(line.is_some_and(|it| it.parse::<u32>().is_ok()), "{note}");
        }
        let added = after.strip_prefix(&before).unwrap();
        insta::assert_snapshot!(name, format!("{text}\n--- added to .env{added}"));
    }
}

#[test]
fn a_new_dotenv_is_private_and_a_second_conversion_adds_nothing() {
    let project = Project::empty();
    project.write("stack.txt", "services: {db: {image: x, environment: {DB_PASSWORD: pa$$ word}}}");
    project.run("init --from stack.txt").exits(0).says("stack.txt:1: secret.DB_PASSWORD");
    let mode = fs::metadata(project.root.join(".env")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    let first = (manifest(&project), project.read(".env"));
    project.remove("trueup.toml");
    project.run("init --from stack.txt").exits(0);
    assert_eq!((manifest(&project), project.read(".env")), first);
}

#[test]
fn files_that_are_named_replace_the_usual_override() {
    let project = fixture("layers");
    project.write("live.yml", "services: {other: {command: live}}");
    project.run("init --from docker-compose.yml --from live.yml").exits(0);
    let services = &manifest(&project)["service"];
    assert_eq!(services["other"]["command"], json!(["live"]));
    assert_eq!(services["app"]["command"], json!(["serve", "--slow"]));
}

#[test]
fn a_file_in_another_folder_keeps_its_paths_and_its_project_name() {
    let project = Project::empty();
    fs::create_dir(project.root.join("deploy")).unwrap();
    project.write("deploy/compose.yml", "services: {a: {build: .., volumes: ['./conf:/conf']}}");
    project.run("init --from deploy/compose.yml").exits(0);
    let all = manifest(&project);
    assert_eq!([&all["name"], &all["service"]["a"]["build"]], ["deploy", "."]);
    assert_eq!(all["service"]["a"]["volumes"], json!(["./deploy/conf:/conf"]));
}

#[test]
fn plain_init_points_to_a_compose_file() {
    fixture("layers").run("init").exits(0).says("trueup init --from docker-compose.yml");
}

#[test]
fn a_file_that_expands_without_bound_is_refused_and_nothing_is_written() {
    let lines = |line: fn(usize) -> String| (1..30).map(line).collect::<String>();
    let aliases = lines(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1));
    let variables = lines(|n| format!("V{n}=$V{0}$V{0}$V{0}\n", n - 1));
    let service = "services:\n  a: {image: x}\n";
    for (file, dotenv, says) in [
        (format!("x-0: &a0 [a]\n{aliases}{service}"), String::new(), "32 MiB"),
        (service.to_owned(), format!("V0=a\n{variables}"), "32 MiB"),
        (format!("{service}x: {}{}", "[".repeat(99), "]".repeat(99)), String::new(), "64 levels"),
    ] {
        let project = Project::empty();
        project.write("compose.yaml", &file);
        project.write(".env", &dotenv);
        project.run("init --from compose.yaml").exits(2).says(says);
        assert_eq!((project.read("trueup.toml"), project.read(".env")), (None, Some(dotenv)));
    }
}

/// Returns what Compose makes of the project, with every profile active.
fn compose_config(project: &Project) -> Value {
    let ran = Command::new(servers::program("docker-compose"))
        .args(["--profile", "*", "config", "--format", "json"])
        .current_dir(&project.root)
        .env_clear()
        .env("HOME", project.outer())
        .env("DOCKER_HOST", format!("unix://{}/none.sock", project.outer().display()))
        .output()
        .unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    // It doubles each `$`, so that its output is a Compose file again.
    serde_json::from_str(&String::from_utf8(ran.stdout).unwrap().replace("$$", "$")).unwrap()
}

/// Reads the few forms of line that the fixtures and `init` write.
fn variables(project: &Project, file: &str) -> BTreeMap<String, String> {
    let text = project.read(file).unwrap_or_default();
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    let value = |it: &str| match it.chars().next() {
        Some('"') => serde_json::from_str(&it.replace("\\$", "$")).unwrap(),
        _ => it.trim_matches('\'').to_owned(),
    };
    pairs.map(|(name, written)| (name.to_owned(), value(written))).collect()
}

/// Returns the manifest with its secrets filled in and its escapes undone.
fn resolved(project: &Project) -> Value {
    let (text, secrets) = (manifest(project).to_string(), variables(project, ".env"));
    let references = regex::Regex::new(r"\$\$\{\{|\$\{\{ secret\.(\w+) \}\}").unwrap();
    let text = references.replace_all(&text, |found: &regex::Captures| {
        let quoted = json!(found.get(1).map_or("${{", |name| &secrets[name.as_str()])).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    });
    serde_json::from_str(&text).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Returns each mount as the engine's volume or path, the target, and whether it is read-only.
fn mounts(project: &Project, all: &Value, own: &Value) -> BTreeSet<(String, String, bool)> {
    let mount = |item: &Value| {
        let item = text(item);
        let parts: Vec<_> = item.split(':').chain([""]).collect();
        let [source, target, options, ..] = parts[..] else { return ("null".into(), item, false) };
        let source = match source.split_once('/') {
            Some((".", rest)) => project.root.join(rest),
            Some(("..", rest)) => project.root.with_file_name(rest),
            _ if options.contains("ex") => source.into(),
            _ => format!("{}_{source}", text(&all["name"])).into(),
        };
        (source.display().to_string(), target.to_owned(), options.contains("ro"))
    };
    items(&own["volumes"]).map(mount).collect()
}

fn compose_mounts(config: &Value, theirs: &Value) -> BTreeSet<(String, String, bool)> {
    let volumes = items(&theirs["volumes"]).map(|it| {
        let source = config["volumes"][text(&it["source"])].get("name").unwrap_or(&it["source"]);
        (text(source), text(&it["target"]).trim_end_matches('/').into(), it["read_only"] == true)
    });
    let secrets = items(&theirs["secrets"]).map(|it| {
        let target =
            Path::new("/run/secrets").join(text(it.get("target").unwrap_or(&it["source"])));
        (text(&config["secrets"][text(&it["source"])]["file"]), target.display().to_string(), true)
    });
    volumes.chain(secrets).collect()
}

/// Returns the service's ports as `HOST:CONTAINER`, whether they are routes or in `publish`.
fn ports(all: &Value, name: &str, own: &Value) -> BTreeSet<String> {
    let routes = all["route"].as_object().unwrap_or(&serde_json::Map::new()).clone();
    let listening = routes.values().filter(|route| route["service"] == name).map(|route| {
        let balancer = &all["balancer"][text(&route["balancers"][0])];
        let listen = text(route.get("listen").unwrap_or(&balancer["listen"]));
        format!("{}:{}", listen.rsplit(':').next().unwrap(), own["container_port"])
    });
    listening.chain(items(&own["publish"]).map(|it| text(it).replace("/udp", ""))).collect()
}

fn health_test(own: &Value) -> Value {
    match &own["health"]["command"] {
        Value::Array(words) if words[0] == "/bin/sh" => json!(["CMD-SHELL", words[2]]),
        Value::Array(words) => [&[json!("CMD")], &words[..]].concat().into(),
        Value::Null => Value::Null,
        script => json!(["CMD-SHELL", script]),
    }
}

#[test]
#[ignore = "needs docker-compose"]
fn the_manifests_agree_with_docker_compose_config() {
    for (name, file) in FIXTURES {
        let project = fixture(name);
        let config = compose_config(&project);
        project.run(&format!("init --from {file}")).exits(0);
        let all = resolved(&project);
        assert_eq!(all["name"], config["name"]);
        for (name, theirs) in config["services"].as_object().unwrap() {
            let name = name.replace('.', "-");
            let own = all["service"].get(&name).unwrap_or(&all["task"][&name]);
            let mut env = variables(&project, own["env_file"].as_str().unwrap_or("none"));
            env.extend(serde_json::from_value(own["env"].clone()).unwrap_or(BTreeMap::new()));
            let mut expected = theirs["environment"].as_object().cloned().unwrap_or_default();
            expected.retain(|_, value| !value.is_null());
            assert_eq!(json!(env), json!(expected), "{name}");
            assert_eq!(own["command"], theirs["command"], "{name}");
            assert_eq!(own["entrypoint"], theirs["entrypoint"], "{name}");
            assert_eq!(health_test(own), theirs["healthcheck"]["test"], "{name}");
            assert_eq!(own["instances"], theirs["deploy"]["replicas"], "{name}");
            assert_eq!(own["container"]["dns"], theirs["dns"], "{name}");
            assert!(own["image"] == theirs["image"] || !own["build"].is_null(), "{name}");
            assert_eq!(mounts(&project, &all, own), compose_mounts(&config, theirs), "{name}");
            let published = |it: &Value| format!("{}:{}", text(&it["published"]), it["target"]);
            assert_eq!(
                ports(&all, &name, own),
                items(&theirs["ports"]).map(published).collect(),
                "{name}"
            );
            let needs =
                items(&own["depends_on"]).map(|it| text(it).split('.').nth(1).unwrap().to_owned());
            let expected =
                theirs["depends_on"].as_object().into_iter().flatten().map(|(it, _)| it.clone());
            assert_eq!(needs.collect::<BTreeSet<_>>(), expected.collect(), "{name}");
        }
    }
}
