//! Nomad jobs that other tools also write to: rollouts, counts, sidecars and secrets.

use serde_json::{Value, json};

use crate::{
    harness::{
        BINARY, Project,
        clusters::Nomad,
        http,
        load::{Connections, Load},
        processes, wait_until,
    },
    nomad::{EDGE, count, manifest},
};

fn variable(nomad: &Nomad, name: &str) -> Vec<String> {
    let pids = nomad.home.running(BINARY);
    pids.into_iter().filter_map(|pid| processes::variable(pid, name)).collect()
}

#[test]
#[ignore = "needs Nomad"]
fn a_slow_starting_job_rolls_out_with_no_failed_request_and_keeps_an_external_count() {
    let nomad = Nomad::open();
    let project = Project::applied(
        &manifest(&nomad, "on = 'cluster.eu'\ninstances = 1").replace("exec ", "sleep 3; exec "),
    );
    let load = Load::mixed(project.balancers()[0].1, Connections::StayOpen);
    project.run("set service.web env.WORD=second").exits(0);
    assert_eq!(variable(&nomad, "WORD"), ["second"]);

    let order = json!({ "Count": 3, "Target": { "Group": "web" } });
    nomad.api("POST", "job/web/scale", Some(&order)).unwrap();
    wait_until("they run", || project.instances("state") == ["healthy"; 3]);
    project.run("refresh").exits(0).says("drifted: instances");
    project.edit_manifest("sleep 3;", "sleep 2;");
    project.run("apply --yes").exits(0);
    project.run("restart web").exits(0);
    assert_eq!((count(&nomad, "job/web"), nomad.running(BINARY)), (json!(3), 3));
    load.assert_none_failed();
    project.run("set service.web instances=2 env.WORD=third").exits(0);
    assert_eq!(variable(&nomad, "WORD"), ["third"; 2]);
}

fn job_with_a_sidecar() -> Value {
    let task = |name, command, args: Value| json!({ "Name": name, "Driver": "raw_exec", "Config": { "command": command, "args": args } });
    let mut app = task("shop", BINARY, json!(["sample", "web"]));
    app["Env"] = json!({ "PORT": "${NOMAD_PORT_front}", "THEIRS": "1" });
    app["KillTimeout"] = 7_000_000_000_u64.into();
    app["Templates"] = json!([{ "DestPath": "local/note", "EmbeddedTmpl": "theirs" }]);
    let second = 1_000_000_000;
    let check = json!({ "Name": "up", "Type": "tcp", "Interval": second, "Timeout": second });
    let group = json!({
        "Name": "front",
        "Count": 2,
        "Update": { "MinHealthyTime": second },
        "Networks": [{ "Mode": "host", "DynamicPorts": [{ "Label": "stats" }, { "Label": "front" }] }],
        "Services": [{ "Name": "shop", "Provider": "nomad", "PortLabel": "front", "Tags": ["public"], "Checks": [check] }],
        "Tasks": [task("log-agent", "/bin/sleep", json!(["1000"])), app],
    });
    json!({ "Job": { "ID": "web", "Datacenters": ["*"], "TaskGroups": [group] } })
}

#[test]
#[ignore = "needs Nomad"]
fn an_existing_job_is_routed_to_its_app_port_and_keeps_its_fields_in_a_rollout() {
    let nomad = Nomad::open();
    nomad.api("POST", "jobs", Some(&job_with_a_sidecar())).unwrap();
    let project = Project::applied(&format!(
        "[cluster.eu]\nkind = 'nomad'\naddress = '{}'\n[service.web]\non = 'cluster.eu'\nattach = 'web'\nport = 'auto'\ninstances = 2\n{EDGE}",
        nomad.address
    ));
    let port = project.balancers()[0].1;
    assert_eq!(http::get(port, "/").unwrap().status(), 200);
    let theirs = || {
        let group = nomad.api("GET", "job/web", None).unwrap()["TaskGroups"][0].take();
        let fields = "/Name /Networks /Services /Update/MinHealthyTime /Tasks/0 /Tasks/1/Env/THEIRS /Tasks/1/KillTimeout /Tasks/1/Templates";
        fields.split(' ').map(|it| group.pointer(it).unwrap().clone()).collect::<Vec<_>>()
    };
    let before = theirs();
    project.edit_manifest(
        "attach = 'web'",
        &format!("adopt = true\ncommand = ['{BINARY}', 'sample', 'web']\nenv = {{ OURS = '1' }}"),
    );
    project.run("apply --yes").exits(0);
    assert_eq!((theirs(), variable(&nomad, "OURS").len()), (before.clone(), 2));
    let load = Load::mixed(port, Connections::StayOpen);
    project.run("set service.web --unset env").exits(0);
    assert_eq!((theirs(), variable(&nomad, "OURS").len()), (before, 0));
    load.assert_none_failed();
}

#[test]
#[ignore = "needs Nomad"]
fn one_group_with_no_check_is_adopted_rolled_and_deleted_and_nothing_else_is_disturbed() {
    let nomad = Nomad::open();
    let mut job = job_with_a_sidecar();
    let mut web = job["Job"]["TaskGroups"][0].take();
    web.as_object_mut().unwrap().remove("Services");
    web["Name"] = "web".into();
    let task = json!({ "Name": "it", "Driver": "raw_exec", "Config": { "command": "/bin/sleep", "args": ["2000"] } });
    job["Job"]["TaskGroups"] =
        json!([web, { "Name": "other", "Tasks": [task], "Update": web["Update"] }]);
    nomad.api("POST", "jobs", Some(&job)).unwrap();
    let project = Project::applied(&format!(
        "[cluster.eu]\nkind = 'nomad'\naddress = '{}'\n[service.web]\non = 'cluster.eu'\nattach = 'web'\ngroup = 'web'\nport = 'auto'\ninstances = 2\n{EDGE}",
        nomad.address
    ));
    let (port, other) = (project.balancers()[0].1, || nomad.home.running("/bin/sleep 2000"));
    wait_until("all run", || other().len() == 1 && http::get(port, "/").unwrap().status() == 200);
    let (before, load) = (other(), Load::mixed(port, Connections::StayOpen));
    let command = format!("adopt = true\ncommand = 'sleep 2; exec {BINARY} sample web'");
    project.edit_manifest("attach = 'web'\ngroup = 'web'", &command);
    project.run("apply --yes").exits(0);
    project.run("restart web").exits(0);
    load.assert_none_failed();
    project.run("destroy --yes").exits(0);
    assert_eq!((other(), nomad.running(BINARY)), (before, 0));
}

#[test]
#[ignore = "needs Nomad"]
fn secrets_are_stored_in_a_nomad_variable_and_deleted_with_the_job() {
    let nomad = Nomad::open();
    let service =
        "on = 'cluster.eu'\nenv = { TOKEN = '${{ secret.TOKEN }}' }\nenv_file = 'app.env'";
    let manifest =
        manifest(&nomad, service).replace("exec ", "export ARGUMENT=${{ secret.TOKEN }}; exec ");
    let project = Project::new(&manifest);
    let token = "hunter2 \"<$HOME>\" ${x} \\n\nsecond line é";
    project.write(".env", &format!("TOKEN='{token}'\n"));
    project.write("app.env", "URL=db://hunter2@h:${PORT}\n");
    let path = "var/nomad/jobs/web/web/web";
    nomad.api("PUT", path, Some(&json!({ "Items": { "theirs": "1" } }))).unwrap();
    project.run("apply --yes").exits(0);
    assert_eq!([variable(&nomad, "TOKEN"), variable(&nomad, "ARGUMENT")], [[token]; 2]);
    assert_eq!(
        variable(&nomad, "URL"),
        [format!("db://hunter2@h:{}", variable(&nomad, "PORT")[0])]
    );

    for new in ["hunter2-b", "hunter2-c"] {
        project.write(".env", &format!("TOKEN={new}\n"));
        project.run("apply --yes").exits(0);
        assert_eq!(variable(&nomad, "TOKEN"), [new]);
    }
    let items = || nomad.api("GET", path, None).unwrap()["Items"].take();
    assert!(
        items().to_string().contains("hunter2-b") && !items().to_string().contains("second line")
    );
    assert!(!nomad.api("GET", "job/web/versions", None).unwrap().to_string().contains("hunter2"));
    project
        .run("set service.web health.http=/?t=${{~secret.TOKEN~}}")
        .exits(2)
        .says("would expose a secret");
    project.write("app.env", "URL=edited\n");
    project.run("apply --yes").exits(0);
    assert_eq!(variable(&nomad, "URL"), ["edited"]);
    project.run("destroy --yes").exits(0);
    assert_eq!(items(), json!({ "theirs": "1" }));
}
