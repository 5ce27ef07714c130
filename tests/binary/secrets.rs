//! Secrets reach the resources, but never anything that trueup stores or prints.

use std::{cell::RefCell, os::unix::fs::PermissionsExt};

use crate::harness::{
    Project, Ran,
    api::{Api, Fault},
    processes, wait_until,
};

/// Secret values in lower case, because the test server lower-cases headers. Each has a part that
/// no encoding changes.
const OLD: &str = "m4rk3r0ld/+'x";
const NEW: &str = "m4rk3rn3w&$y";

const SERVICE: &str = r#"
[service.web]
command = 'printf "%s %s" "$TOKEN" ${{ secret.TOKEN }} > seen.$INSTANCE; exec sleep 1000'
env = { TOKEN = "${{ secret.TOKEN }}" }
rollout = { min_healthy = "0s" }
"#;

fn everywhere(api: &Api) -> String {
    let script = r#"echo "bad $TOKEN" >&2; printf '{"dsn": "db://%s"}' "$TOKEN""#;
    let document = api.manifest(&["a"]).replace("/a\"", "/a?key=${{ secret.TOKEN }}\"");
    let document = document.replace("on = true", "key = '${{ secret.TOKEN }}'");
    format!(
        "{SERVICE}
{document}headers = {{ Authorization = 'Bearer ${{{{ secret.TOKEN }}}}' }}
[http.copy]
url = '${{{{ http.a.url }}}}'
external = true
[script.db]
env = {{ TOKEN = '${{{{ secret.TOKEN }}}}' }}
create = '''{script} '''
read = '''{script} '''
delete = 'true'
[file.conf]
path = 'conf'
content = '${{{{ secret.TOKEN }}}} ${{{{ script.db.dsn }}}}'
"
    )
}

pub fn set_token(project: &Project, value: &str) {
    project.write(".env", &format!("TOKEN=\"{value}\"\n"));
}

fn sees(project: &Project, value: &str) {
    let wanted = format!("{value} {value}");
    wait_until("the instance has it", || project.read("seen.0").as_ref() == Some(&wanted));
}

#[test]
fn a_secret_appears_nowhere_even_when_it_is_echoed_or_rotated() {
    let api = Api::start();
    let project = Project::new(&everywhere(&api));
    let printed = RefCell::new(String::new());
    let run = |line: &str| -> Ran {
        let ran = project.run(line);
        printed.borrow_mut().extend([ran.out.as_str(), ran.err.as_str()]);
        ran
    };
    let look_everywhere = || {
        for line in ["plan", "status", "get", "get a", "history", "refresh --check", "state export"]
        {
            run(line);
            run(&format!("{line} --json"));
        }
        let mut all = project.files_under(".trueup");
        all.insert("the output".into(), printed.borrow().clone().into());
        all.retain(|_, content| content.windows(6).any(|window| window == b"m4rk3r"));
        assert!(all.is_empty(), "it is in {:?}", all.keys());
    };

    set_token(&project, OLD);
    api.content().faults.push_back(("put", Fault::Echo));
    run("apply --yes").exits(1).says("400 Bad Request: bearer (secret TOKEN)");
    run("apply --yes").exits(0);
    assert_eq!(project.read("conf").unwrap(), format!("{OLD} db://{OLD}"));
    assert_eq!(project.root.join("conf").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    sees(&project, OLD);
    project.write("conf", &format!("{OLD} and an edit"));
    run("reconcile").exits(2).says("holds a secret");
    look_everywhere();

    set_token(&project, NEW);
    run("refresh").exits(0);
    run("plan --check").exits(4).says("secret TOKEN has changed");
    look_everywhere();
    run("apply --yes").exits(0);
    assert!(api.content().documents["/a"].contains(NEW));
    sees(&project, NEW);
    assert_eq!(project.read("conf").unwrap(), format!("{NEW} db://{NEW}"));
    run("plan --check").exits(0);
    run("destroy --yes").exits(0);
    look_everywhere();
}

#[test]
fn an_instance_restarts_with_its_old_secret_until_the_next_apply() {
    let project = Project::new(SERVICE);
    set_token(&project, OLD);
    project.run("apply --yes").exits(0);
    sees(&project, OLD);
    set_token(&project, NEW);
    project.remove("seen.0");
    processes::kill(project.pids()[0]);
    sees(&project, OLD);
}

#[test]
fn a_missing_secret_fails_before_anything_stops() {
    let api = Api::start();
    let header = "headers = { Key = '${{ secret.KEY }}' }";
    let project = Project::new(&format!("{SERVICE}{}{header}", api.manifest(&["a"])));
    let ran = project.run_after("export TOKEN=t KEY=k", "apply --yes").exits(2);
    ran.says("trueup.toml:3: service.web.command: the secret TOKEN is not in .env");
    set_token(&project, OLD);
    project.run_after("export KEY=from-the-shell", "apply --yes").exits(0);
    assert!(api.content().head.contains("key: from-the-shell"));
    let pids = project.pids();

    project.run("destroy --yes").exits(2).says("the secret KEY is not set");
    project.run("refresh").exits(1).says("the secret KEY is not set");
    project.run("set web env.X=${{secret.TOKNE}}").exits(2).says(".env has `TOKEN`");
    project.remove(".env");
    project.run("apply --yes").exits(2);
    assert_eq!((project.pids(), api.content().documents.len()), (pids, 1));
    project.run("scale web 0").exits(0);
}

#[test]
fn a_value_is_still_recognised_after_its_rotation_is_applied() {
    let api = Api::start();
    let project =
        Project::new(&(api.manifest(&["a"]) + "headers = { Key = '${{ secret.TOKEN }}' }"));
    for value in ["first-value", "second-value"] {
        set_token(&project, value);
        project.run("apply --yes").exits(0);
    }
    api.content().answer = Some((403, "first-value was revoked"));
    project.run("refresh").exits(1).says("(secret TOKEN) was revoked");
}

#[test]
fn rotating_a_secret_in_a_path_never_touches_another_resource() {
    let project = Project::new("[file.a]\npath = '${{ secret.TOKEN }}'\ncontent = 'ours'");
    set_token(&project, "stage");
    project.run("apply --yes").exits(0);
    project.write("prod", "theirs");
    set_token(&project, "prod");
    for line in ["apply --yes", "destroy --yes"] {
        project.run(line).exits(2).says("the previous value of the secret TOKEN");
    }
    project.run("reconcile --yes").exits(1);
    assert_eq!(project.read("prod").unwrap(), "theirs");
}

#[test]
fn an_id_that_happens_to_contain_a_secret_is_not_changed_by_a_rotation() {
    let says = r#"echo "{\"id\": \"postgres-1\"}""#;
    let project = Project::new(&format!(
        "[script.db]\nenv = {{ PW = '${{{{ secret.TOKEN }}}}' }}\ncreate = '{says}'\nread = '{says}'\ndelete = 'echo $TRUEUP_OUTPUTS > deleted'"
    ));
    for value in ["postgres", NEW] {
        set_token(&project, value);
        project.run("apply --yes").exits(0);
    }
    project.run("destroy --yes").exits(0);
    assert_eq!(project.read("deleted").unwrap(), "{\"id\":\"postgres-1\"}\n");
}

#[test]
fn an_output_containing_a_secret_is_checked_for_drift_and_can_stop_using_it() {
    let project = Project::new(
        r#"[script.db]
env = { PW = "${{ secret.TOKEN }}" }
create = 'echo "{\"url\": \"db:$PW\"}" | tee said'
update = 'echo "{\"url\": \"db:$PW\"}" | tee said'
read = 'cat said'
delete = 'true'
[file.f]
path = 'f'
content = '${{ script.db.url }}'"#,
    );
    for value in ["first-value", "second-value"] {
        set_token(&project, value);
        project.run("apply --yes").exits(0);
    }
    project.run("refresh --check").exits(4).says("still contains an earlier value");
    project.run("reconcile").exits(0);
    assert!(project.read("said").unwrap().contains("second-value"));
    project.edit_manifest("${{ secret.TOKEN }}", "none");
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("f").unwrap(), "db:none");
}
