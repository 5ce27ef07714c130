//! Environments, `include`, `[defaults]`, variables in any field, and `validate`.

use std::fs;

use serde_json::json;

use crate::harness::{Project, Terminal, etcd::Etcd, http, processes};

const BASE: &str = r#"
[vars]
folder = "production"
count = 2
[file.config]
path = "${{ var.folder }}/config"
content = "${{ secret.TOKEN }}"
[service.web]
command = "exec sleep 3600"
instances = "${{ var.count }}"
env = { A = "base", B = "base" }
rollout = { min_healthy = "0s" }
[task.report]
command = "touch reported"
"#;

const STAGING: &str = r#"
task.report = false
[vars]
folder = "staging"
count = 1
[service.web]
env = { B = "staging" }
"#;

fn two_environments(head: &str) -> Project {
    let project = Project::new(&[head, BASE].concat());
    project.write("trueup.staging.toml", STAGING);
    project.write(".env", "TOKEN=of-production");
    project.write(".env.staging", "TOKEN=of-staging");
    project
}

fn assert_they_keep_apart(project: &Project) {
    project.run("-e staging apply --yes").exits(0).says("[staging]");
    let staged = project.running("sleep");
    let variables = ["A", "B"].map(|name| processes::variable(*staged.first().unwrap(), name));
    assert_eq!(variables.map(Option::unwrap), ["base", "staging"]);
    assert_eq!((staged.len(), project.read("reported")), (1, None));

    project.run("apply --yes").exits(0);
    let configs = ["production/config", "staging/config"].map(|it| project.read(it).unwrap());
    assert_eq!(configs, ["of-production", "of-staging"]);
    let status = project.run_after("export TRUEUP_ENV=staging", "status --json").exits(0).json();
    assert_eq!(status["environment"], "staging");
    assert_eq!(project.status()["environment"], json!(null));

    project.write("export.json", &project.run("-e staging state export").exits(0).out);
    project.run("state import export.json").exits(2).says("staging");
    let pids = project.pids();
    project.run("-e staging destroy").exits(2).says("[staging]");
    project.run("-e staging destroy --yes").exits(0);
    assert_eq!(project.running("sleep"), pids.into_iter().collect());
    project.run("refresh --check").exits(0);
}

#[test]
fn each_environment_has_its_own_values_secrets_and_state() {
    assert_they_keep_apart(&two_environments(""));
}

#[test]
#[ignore = "needs etcd"]
fn environments_that_share_a_store_url_keep_apart() {
    let etcd = Etcd::of(1);
    let project = two_environments(&etcd.head(""));
    assert_they_keep_apart(&project);
    let theirs = format!("-e staging --store {}/trueup/shop destroy --yes", etcd.url());
    project.run(&theirs).exits(2).says("the default environment");
    assert_eq!(project.running("sleep").len(), 2);
}

#[test]
fn an_environment_gets_no_secret_of_another_and_a_misspelt_one_is_refused() {
    let project = two_environments("");
    project.remove(".env.staging");
    project.run("-e staging apply --yes").exits(2).says(".env.staging");
    project.run("-e stagin apply --yes").exits(2).says("staging");
    project.run("-e ../x status").exits(2);
    assert!(!project.root.join(".trueup.stagin").exists());
}

#[test]
fn an_environment_cannot_take_the_file_or_the_port_of_another() {
    let (project, (port, _held)) = (two_environments(""), http::fixed_ports());
    project.run("apply --yes").exits(0);
    project.run("-e staging apply --yes").exits(0);
    let owner = "already belongs to file.config in the default environment";
    project.run("-e staging apply --yes --var folder=production").exits(2).says(owner);
    project.run("-e staging set var.folder value=production --yes").exits(2).says(owner);
    assert_eq!(project.read("production/config").unwrap(), "of-production");

    let edge = format!("[balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:{port}'");
    project.edit_manifest("[task.report]", &format!("{edge}\n[task.report]"));
    project.run("apply --yes").exits(0);
    project.run("-e staging apply --yes").exits(2).says(&format!("port {port} already belongs"));
}

#[test]
fn another_spelling_of_a_path_does_not_reach_the_other_environment() {
    let project = two_environments("");
    project.run("apply --yes").exits(0);
    std::os::unix::fs::symlink("production", project.root.join("staging")).unwrap();
    project.run("-e staging apply --yes").exits(2).says("production/config already belongs");
    project.remove("staging");
    project.run("-e staging apply --yes").exits(0);
    for path in
        [".env", "../my~café/.env", &project.root.join(".env").to_str().unwrap().replace(' ', "~")]
    {
        project.run(&format!("-e staging set web env_file={path}")).exits(0);
        assert_eq!(project.run("-e staging run web -- printenv TOKEN").out, "of-staging\n");
    }
}

#[test]
fn a_program_that_calls_trueup_reaches_its_own_environment() {
    let project = Project::new(
        "[task.a]\ncommand = 'echo ${TRUEUP_ENV-none} >> seen'\n\
         [script.b]\ncreate = 'echo ${TRUEUP_ENV-none} >> seen'\ndelete = 'true'\n\
         [service.c]\ncommand = 'echo ${TRUEUP_ENV-none} >> seen; exec sleep 3600'\n\
         health = { command = 'test $(wc -l < seen) -ge 3', interval = '50ms' }\nrollout = { min_healthy = '0s' }",
    );
    project.write("trueup.staging.toml", "");
    project.run_after("export TRUEUP_ENV=production", "-e staging apply --yes").exits(0);
    project.run("-e staging run a").exits(0);
    assert_eq!(project.read("seen").unwrap(), "staging\n".repeat(4));
    assert_eq!(project.run("-e staging run c -- printenv TRUEUP_ENV").out, "staging\n");
}

#[test]
fn a_backup_of_the_state_or_the_manifest_is_not_in_the_way() {
    let manifest = "[file.a]\npath = 'a'\ncontent = ''\n";
    let project = Project::applied(manifest);
    fs::rename(project.root.join(".trueup"), project.root.join(".trueup.old")).unwrap();
    project.run("apply --yes").exits(0);
    let remote = format!("{manifest}[http.b]\nurl = 'https://api.example/b'\nbody = {{}}");
    project.write("trueup.toml", &remote);
    project.write("trueup.example.toml", &remote);
    project.run("validate").exits(0);
    project.write("trueup.staging.toml", "");
    project.run("-e staging validate").exits(2).says("already belongs to http.b");
}

#[test]
fn a_wrong_variable_is_reported_where_it_is_set() {
    let project = two_environments("");
    project.write("trueup.staging.toml", "[vars]\ncount = 'x'\nfoldr = 'staging'");
    let ran = project.run("-e staging validate").exits(2);
    ran.says("see trueup.staging.toml:2");
    ran.says("trueup.staging.toml:3: vars.foldr: is not used; did you mean `folder`?");
}

#[test]
fn the_console_and_its_questions_name_the_environment() {
    let project = two_environments("");
    project.run("-e staging apply --yes").exits(0);
    let mut console = Terminal::open(&project, &["-e", "staging"], &[]);
    console.shows(&["web", "1/1"]);
    console.shows(&["trueup", "staging", "agent up"]);
    console.press(":stop web\r");
    console.shows(&["[staging] Stop"]);
    project.run("-e staging unit").exits(0).says("agent --take-over -e staging");
}

#[test]
fn a_variable_works_in_numbers_addresses_and_durations() {
    let (port, _held) = http::fixed_ports();
    let project = Project::applied(&format!(
        "[vars]\ncount = 1\nport = {port}\nwait = '3s'\nbehind = 'web'\n{}",
        r#"
[service.web]
command = ["./trueup", "sample", "web"]
instances = "${{ var.count }}"
port = "auto"
stop_timeout = "${{ var.wait }}"
[balancer.edge]
kind = "builtin"
listen = "127.0.0.1:${{ var.port }}"
[route.shop]
service = "${{ var.behind }}"
balancers = ["edge"]
"#
    ));
    assert_eq!(http::get(port, "/").unwrap().status(), 200);
    project.run("set var.count value=3").exits(0);
    assert_eq!(project.pids().len(), 3);
    project.run("plan --check").exits(0);
    project.run("rollback --yes var.count").exits(0);
    assert_eq!(project.pids().len(), 1);

    project.run("apply --yes --var count=many").exits(2).says("service.web.instances");
    project.run("set var.wait value=soon").exits(2).says("stop_timeout");
    project.run("set var.behind value=wbe").exits(2).says("service.wbe");
    project.run(&format!("apply --yes --var port={}", port + 1)).exits(0);
    assert_eq!(http::get(port + 1, "/").unwrap().status(), 200);
}

#[test]
fn included_files_get_the_defaults_and_errors_name_their_file_and_line() {
    let project = Project::new(
        "include = ['parts/*.toml']\n[defaults.task]\nenv = { A = 'a', B = 'b' }\ntimeout = '1m'\n",
    );
    project.run("validate").exits(2).says("trueup.toml:1: include: `parts/*.toml` matches no file");
    fs::create_dir(project.root.join("parts")).unwrap();
    project.write("parts/one.toml", "[task.one]\ncommand = 'echo $A$B > one'\nenv = { B = 'c' }");
    project.write("parts/two.toml", "[task.two]\ncommand = 'echo $A$B > two'\nunset = ['env.A']");
    project.run("apply --yes").exits(0);
    assert_eq!(["one", "two"].map(|it| project.read(it).unwrap()), ["ac\n", "b\n"]);

    project.write(
        "parts/z.toml",
        "\n[task.one]\ncommand = 'x'\n[task.z]\ncomand = 'x'\n[defaults.task]",
    );
    project.edit_manifest("'1m'", "'soon'");
    project.write("trueup.test.toml", "\n\n[task.two]\ndepends_on = ['task.tow']");
    let ran = project.run("-e test validate").exits(2);
    for error in [
        "trueup.toml:4: defaults.task.timeout",
        "parts/z.toml:2: task.one: is already declared at parts/one.toml:1",
        "parts/z.toml:6: defaults.task: is already declared at trueup.toml:2",
        "parts/z.toml:5: task.z.comand: unknown field",
        "trueup.test.toml:4: task.two.depends_on",
    ] {
        assert_eq!(ran.err.matches(error).count(), 1, "{error}: {}", ran.err);
    }
}

#[test]
fn validate_needs_no_store_secrets_or_network() {
    let (listener, port) = http::listen();
    listener.set_nonblocking(true).unwrap();
    let project = Project::new(&format!(
        "store = 'etcd://127.0.0.1:{port}/shop'\n[secrets]\ncommand = 'touch asked'\n{BASE}\
         [http.doc]\nurl = 'http://127.0.0.1:{port}/doc'\nbody = {{ a = 1 }}"
    ));
    let records = project.run("validate --json").exits(0).json()["records"].take();
    assert!(records.as_array().unwrap().contains(&json!("http.doc")));
    assert!(listener.accept().is_err());
    assert_eq!(fs::read_dir(&project.root).unwrap().count(), 2);
}
