//! Secrets from an age-encrypted file, or from a command.

use serde_json::json;

use crate::{
    harness::{Project, Ran, processes, servers::tool, site::Site, wait_until},
    leaks::assert_nowhere,
};

const APP: &str = "[service.app]\ncommand = 'exec sleep 3600'\nenv = { TOKEN = '${{ secret.TOKEN }}' }\n\
    rollout = { min_healthy = '0s' }\n";

/// Runs trueup as someone whose age key is under the folder `who`, with the file `input` as input.
fn run_as(project: &Project, who: &str, line: &str) -> Ran {
    let setup = format!("export XDG_CONFIG_HOME=\"$PWD/{who}\"; touch input; exec < input");
    project.run_after(&setup, line)
}

fn set(project: &Project, who: &str, line: &str, value: &str) -> Ran {
    project.write("input", value);
    let ran = run_as(project, who, line);
    project.remove("input");
    ran
}

fn key_of(project: &Project, who: &str) -> String {
    run_as(project, who, "secret key").exits(0).out.trim().to_owned()
}

fn token(project: &Project) -> Option<String> {
    processes::variable(*project.running("sleep").first()?, "TOKEN")
}

fn with_file() -> Project {
    Project::new(&format!("[secrets]\nfile = 'secrets.age'\n{APP}"))
}

#[test]
fn a_secret_is_set_listed_deployed_rotated_and_removed_and_is_never_in_the_open() {
    let project = with_file();
    run_as(&project, "ana", "apply --yes").exits(2).says("trueup secret set TOKEN");
    let odd = "m4rk3r 'a' \"b\" $HOME \\n #x\nsecond line\n";
    set(&project, "ana", "secret set TOKEN", odd).exits(0).says("keep a copy");
    set(&project, "ana", "secret set OTHER", "m4rk3r-other\n").exits(0);
    let listed = run_as(&project, "ana", "secret list --json").exits(0).json();
    assert_eq!(listed[1], json!({ "name": "TOKEN", "source": "secrets.age" }));
    run_as(&project, "ana", "apply --yes").exits(0);
    assert_eq!(token(&project).unwrap(), odd);

    set(&project, "ana", "secret set TOKEN", "m4rk3r-rotated\r\n").exits(0);
    project.kill_everything();
    let _agent = project.start("agent");
    wait_until("the applied value is back", || token(&project).as_deref() == Some(odd));
    run_as(&project, "ana", "apply --yes").exits(0);
    assert_eq!(token(&project).unwrap(), "m4rk3r-rotated");
    assert_nowhere(&project, "m4rk3r", ".", &["secret list", "plan"]);

    run_as(&project, "ana", "secret remove OTHR").exits(2).says("`OTHER`");
    run_as(&project, "ana", "secret remove OTHER").exits(0);
    assert!(!run_as(&project, "ana", "secret list").exits(0).out.contains("OTHER"));
}

#[test]
fn a_teammate_reads_the_file_once_it_is_encrypted_for_their_key() {
    let project = with_file();
    set(&project, "ana", "secret set TOKEN", "hunter2-hunter2").exits(0);
    let (ana, ben) = (key_of(&project, "ana"), key_of(&project, "ben"));
    let before = project.read("secrets.age");
    set(&project, "ben", "secret set MINE", "x").exits(1).says(&ben);
    run_as(&project, "ben", "plan").exits(2).says("no key for secrets.age");
    assert_eq!(project.read("secrets.age"), before);

    project.edit_manifest("[service", &format!("recipients = ['{ana}', '{ben}']\n[service"));
    run_as(&project, "ana", "secret rekey").exits(0).says("2 keys");
    run_as(&project, "ben", "apply --yes").exits(0);
    assert_eq!(token(&project).unwrap(), "hunter2-hunter2");

    // Git may change the line ends, or leave a conflict.
    let text = project.read("secrets.age").unwrap();
    project.write("secrets.age", &text.replace('\n', "\r\n"));
    run_as(&project, "ben", "plan --check").exits(0);
    project.write("secrets.age", &format!("<<<<<<< HEAD\n{text}=======\n{text}>>>>>>> x\n"));
    run_as(&project, "ben", "plan").exits(2).says("merge conflict");
    project.write("secrets.age", "TOKEN=m4rk3r-plain");
    run_as(&project, "ben", "apply --yes").exits(2).says("not a file that age has encrypted");
    assert_nowhere(&project, "m4rk3r", ".trueup", &[]);
}

#[test]
fn each_environment_has_its_own_file() {
    let project = with_file();
    project.write("trueup.staging.toml", "");
    set(&project, "ana", "secret set TOKEN", "of-production").exits(0);
    run_as(&project, "ana", "-e staging plan")
        .exits(2)
        .says("`trueup -e staging secret set TOKEN`");
    set(&project, "ana", "-e staging secret set TOKEN", "of-staging").exits(0);
    run_as(&project, "ana", "-e staging apply --yes").exits(0);
    assert_eq!(token(&project).unwrap(), "of-staging");

    let before = project.read("secrets.age");
    project.write("trueup.staging.toml", "[secrets]\nfile = './secrets.age'");
    for line in ["-e staging secret set TOKEN", "-e staging plan", "-e staging validate"] {
        set(&project, "ana", line, "x").exits(2).says("the secrets of the default environment");
    }
    assert_eq!(project.read("secrets.age"), before);
}

#[test]
fn a_command_gives_the_secrets_and_a_restart_does_not_need_it() {
    let project = Project::new(&format!("[secrets]\ncommand = 'cat vault'\n{APP}"));
    project
        .run("apply --yes")
        .exits(2)
        .says("the secrets command exited with status 1: cat: vault");
    project.write("vault", "TOKEN=m4rk3r-of-the-vault\n");
    project.run("apply --yes").exits(0);
    project.run("secret set TOKEN").exits(2).says("come from a command");
    project.remove("vault");
    project.kill_everything();
    let _agent = project.start("agent");
    wait_until("it is back", || token(&project).as_deref() == Some("m4rk3r-of-the-vault"));
    assert_nowhere(&project, "m4rk3r", ".trueup", &[]);

    project.write("trueup.staging.toml", "");
    project.run("-e staging validate").exits(2).says("the same secrets");

    project.write("vault", "TOKEN=m4rk3r-new\n");
    project.edit_manifest("cat vault", "cat vault; cat vault >&2; false");
    project.run("plan").exits(2).says("status 1: TOKEN=(secret TOKEN)");
}

#[test]
#[ignore = "needs age"]
fn the_age_tool_reads_and_writes_the_file() {
    let project = with_file();
    set(&project, "ana", "secret set TOKEN", "from-trueup").exits(0);
    let plain = tool(&project, "age", &["-d", "-i", "ana/trueup/age.key", "secrets.age"]).unwrap();
    assert!(plain.starts_with("TOKEN=") && plain.contains("from-trueup"), "{plain}");
    project.write("plain", "TOKEN=from-the-age-tool\n");
    tool(&project, "age", &["-r", &key_of(&project, "ana"), "-o", "secrets.age", "plain"]).unwrap();
    run_as(&project, "ana", "apply --yes").exits(0);
    assert_eq!(token(&project).unwrap(), "from-the-age-tool");
}

#[test]
#[ignore = "needs etcd"]
fn a_host_runs_the_secrets_command_itself() {
    let site = Site::new(&format!("{APP}on = ['host.a']\n[secrets]\ncommand = 'cat vault'\n"));
    let Site { operator, hosts: [a, ..], .. } = &site;
    operator.write("vault", "TOKEN=m4rk3r-shared");
    operator.run("apply --yes").exits(1).says("the secrets command exited with status 1");
    a.write("vault", "TOKEN=m4rk3r-shared");
    operator.run("apply --yes").exits(0);
    assert_eq!(token(a).unwrap(), "m4rk3r-shared");
    assert!(!site.etcd.ctl("get --prefix /").unwrap().contains("m4rk3r"));
}

#[test]
#[ignore = "needs etcd"]
fn a_host_needs_only_its_own_key() {
    let site = Site::new(&format!("{APP}on = ['host.a']\n[secrets]\nfile = 'secrets.age'\n"));
    let Site { operator, hosts: [a, ..], .. } = &site;
    let keys = [key_of(operator, "ana"), key_of(a, "config")];
    let private = a.read("config/trueup/age.key").unwrap();
    a.write(".env", &format!("TRUEUP_AGE_KEY={}", private.lines().last().unwrap()));
    set(operator, "ana", "secret set TOKEN", "m4rk3r-first").exits(0);
    run_as(operator, "ana", "apply --yes").exits(1).says(&keys[1]);

    operator.edit_manifest("'secrets.age'", &format!("'secrets.age'\nrecipients = {keys:?}"));
    run_as(operator, "ana", "secret rekey").exits(0);
    run_as(operator, "ana", "apply --yes").exits(0);
    assert_eq!(token(a).unwrap(), "m4rk3r-first");
    set(operator, "ana", "secret set TOKEN", "m4rk3r-second").exits(0);
    run_as(operator, "ana", "apply --yes").exits(0);
    assert_eq!(token(a).unwrap(), "m4rk3r-second");
    assert!(!site.etcd.ctl("get --prefix /").unwrap().contains("m4rk3r"));
    assert_nowhere(a, "m4rk3r", ".", &[]);
}
