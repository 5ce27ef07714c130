//! Secrets must not leak when they are short, generated, in an `env_file` or in a command, and
//! neither must the stack's key.

use crate::harness::{Project, etcd::Etcd, processes, wait_until};

/// Asserts that `value` is in no file under `path`, and in no output of the usual read commands or
/// of `lines`.
#[track_caller]
pub fn assert_nowhere(project: &Project, value: &str, path: &str, lines: &[&str]) {
    for (path, content) in project.files_under(path) {
        assert!(!String::from_utf8_lossy(&content).contains(value), "{}", path.display());
    }
    for line in ["status", "get", "history --json", "state export"].iter().chain(lines) {
        let ran = project.run(line);
        assert!(!ran.out.contains(value) && !ran.err.contains(value), "{ran:?}");
    }
}

fn with_env(manifest: &str, env: &str) -> Project {
    let project = Project::new(manifest);
    project.write(".env", env);
    project
}

#[test]
fn a_short_secret_is_masked() {
    let project = with_env(
        "[script.s]\ncreate = 'echo \"bad pin: $PIN.\" >&2; exit 1'\ndelete = 'true'\nenv = { PIN = '${{ secret.PIN }}' }",
        "PIN=q7Z",
    );
    project.run("apply --yes").exits(1).says("bad pin: (secret PIN).");
    assert_nowhere(&project, "q7Z.", ".trueup", &["logs s"]);
}

pub const GENERATED_PASSWORD: &str = r#"
[script.user]
create = '''printf '{"id": 7, "password": "%s"}' "$(cat made-up)"'''
delete = 'printf %s "$TRUEUP_OUTPUTS" > outputs'
[file.conf]
path = "app.conf"
content = "user ${{ script.user.id }}, password ${{ script.user.password }}"
"#;

#[test]
fn a_password_generated_by_a_script_is_encrypted_and_reaches_its_dependents() {
    let project = Project::new(GENERATED_PASSWORD);
    project.write("made-up", "plum-kettle");
    let applied = project.run("apply --yes").exits(0);
    assert!(!applied.out.contains("plum-kettle"), "{applied:?}");
    assert_eq!(project.read("app.conf").unwrap(), "user 7, password plum-kettle");
    project.run("reconcile --check").exits(0);
    project.write("app.conf", "by hand: plum-kettle");
    assert_nowhere(&project, "plum-kettle", ".trueup", &["refresh", "plan", "reconcile --yes"]);
    assert_nowhere(&project, "plum-kettle", ".trueup", &[]);
    assert_eq!(project.read("app.conf").unwrap(), "user 7, password plum-kettle");
    project.run("destroy --yes").exits(0);
    assert!(project.read("outputs").unwrap().contains("\"plum-kettle\""));
}

#[test]
fn an_export_and_manifest_do_not_reveal_whether_a_guessed_secret_is_right() {
    let manifest = "name = 'shop'\n[file.a]\npath = 'a'\ncontent = '${{ secret.PIN }}'\n\
                    [service.web]\ncommand = 'exec sleep 3600'\nenv_file = 'web.env'\ninstances = 0";
    let project = with_env(manifest, "PIN=4711");
    project.write("web.env", "PASSWORD=sunshine");
    project.run("apply --yes").exits(0);
    let key = project.run("state key").exits(0).out;
    assert_nowhere(&project, key.trim(), ".trueup/state.db", &[]);
    assert_nowhere(&project, key.trim(), ".trueup/state.db-wal", &[]);

    let export = project.export().to_string();
    let guess = |env: &str, password: &str| {
        let thief = with_env(manifest, env);
        thief.write("web.env", &format!("PASSWORD={password}"));
        thief.write("a", "");
        thief.write("export.json", &export);
        thief.run("state import export.json").exits(0);
        let steps = thief.run("plan --json").exits(0).json()["steps"].take();
        let is_rotated =
            |step: &serde_json::Value| (step["address"].clone(), step["rotated"].clone());
        steps.as_array().unwrap().iter().map(is_rotated).collect::<Vec<_>>()
    };
    let right = guess("PIN=4711", "sunshine");
    assert_eq!(right.len(), 2);
    assert_eq!(right, guess("PIN=0815", "rain"));
    assert_ne!(right, guess(&format!("PIN=4711\nTRUEUP_KEY={key}"), "sunshine"));
}

#[test]
fn the_log_of_an_interrupted_task_is_masked() {
    let project = with_env(
        "[task.t]\ncommand = 'echo before $TOKEN; until test -e go; do sleep 0.05; done; echo after $TOKEN'\nenv = { TOKEN = '${{ secret.TOKEN }}' }",
        "TOKEN=opensesame",
    );
    let log = || project.read(".trueup/logs/task.t.log").unwrap_or_default();
    let apply = project.start("apply --yes");
    wait_until("it has printed", || log().contains("before (secret TOKEN)"));
    processes::kill(apply.pid());
    project.write("go", "");
    wait_until("it has printed again", || log().contains("after (secret TOKEN)"));
    assert_nowhere(&project, "opensesame", ".trueup", &["logs t"]);
}

#[test]
fn a_password_from_an_env_file_is_masked_and_plain_values_are_not() {
    let say = "echo $DB_PASSWORD $DEBUG $WEB_PORT $MODE";
    let project = Project::new(&format!(
        "[task.t]\ncommand = '{say}; exit 1'\nenv_file = 'app.env'\n\
         [service.web]\ncommand = '{say}; exec sleep 3600'\nenv_file = 'app.env'"
    ));
    project.write("app.env", "DB_PASSWORD=sunshine\nDEBUG=true\nWEB_PORT=8080\nMODE=production");
    let masked = "(secret DB_PASSWORD) true 8080 production";
    project.run("apply --yes").exits(1).says(masked);
    project.write("app.env", "DB_PASSWORD=changed-since");
    for line in ["logs t", "logs web"] {
        project.run(line).exits(0).says(masked);
    }
    assert_nowhere(&project, "sunshine", ".trueup/state.db-wal", &["history"]);
}

#[test]
fn a_secret_in_shell_text_is_in_no_command_line() {
    let command = "printf %s ${{ secret.TOKEN }} > got-$$; sleep 3600; true";
    let project = with_env(
        &format!(
            "[service.web]\ncommand = '{command}'\n[task.t]\ncommand = '{command}'\n[script.s]\ncreate = '{command}'\ndelete = 'true'\ntimeout = '1h'"
        ),
        "TOKEN=\"open 'sesame' $HOME\"",
    );
    let _apply = project.start("apply --yes");
    wait_until("all three run", || project.running("sleep").len() == 3);
    for pid in processes::within(project.outer()) {
        assert!(
            !processes::command_line(pid).contains("sesame"),
            "{}",
            processes::command_line(pid)
        );
    }
    for shell in project.running("/bin/sh") {
        assert_eq!(project.read(&format!("got-{shell}")).unwrap(), "open 'sesame' $HOME");
    }
}

#[test]
fn a_secret_that_would_break_its_url_is_refused_until_it_is_encoded() {
    let project = with_env(
        "[file.conf]\npath = 'conf'\ncontent = 'postgres://shop:${{ secret.PW }}@db/shop'",
        "PW=p@ss/word",
    );
    project.run("plan").exits(2).says("${{ secret.PW | url }}");
    project.edit_manifest("secret.PW", "secret.PW | url");
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("conf").unwrap(), "postgres://shop:p%40ss%2Fword@db/shop");
    project.run("reconcile --check").exits(0);
}

#[test]
#[ignore = "needs etcd"]
fn a_teammate_gets_the_key_from_an_agent_and_etcd_never_stores_it() {
    let etcd = Etcd::of(1);
    let manifest = etcd.head("")
        + "[service.web]\ncommand = 'exec sleep 3600'\nenv = { PIN = '${{ secret.PIN }}' }";
    let [first, second] = [(); 2].map(|()| with_env(&manifest, "PIN=4711"));
    first.run("apply --yes").exits(0);
    second.run("plan --check").exits(0);
    let key = first.run("state key").exits(0).out;
    assert_eq!(second.run("state key").exits(0).out, key);
    assert!(!etcd.ctl("get --prefix /trueup/").unwrap().contains(key.trim()));
}
