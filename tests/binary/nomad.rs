//! Services that Nomad runs.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::{
    BINARY, Project,
    clusters::Nomad,
    etcd::Etcd,
    http,
    interceptor::Interceptor,
    load::Load,
    processes::{self, Signal},
    wait_until,
};

pub const EDGE: &str = r#"
[balancer.edge]
kind = "builtin"
listen = "127.0.0.1:0"
[route.web]
service = "web"
balancers = ["edge"]
"#;

pub fn manifest(nomad: &Nomad, service: &str) -> String {
    format!(
        "[cluster.eu]\nkind = 'nomad'\naddress = '{}'\n\
         [service.web]\ncommand = 'echo \"${{WORD:-none}}\"; exec {BINARY} sample web'\nport = 'auto'\n\
         stop_timeout = '2m'\nhealth = {{ http = '/health', interval = '1s' }}\n{service}\n{EDGE}",
        nomad.address
    )
}

fn instances_reached(project: &Project) -> usize {
    let port = project.balancers()[0].1;
    (0..24).map(|_| http::get(port, "/").unwrap().body).collect::<BTreeSet<_>>().len()
}

pub fn count(nomad: &Nomad, job: &str) -> Value {
    nomad.api("GET", job, None).unwrap()["TaskGroups"][0]["Count"].clone()
}

#[test]
#[ignore = "needs Nomad"]
fn nomad_runs_and_scales_processes_behind_a_route() {
    let nomad = Nomad::open();
    let interceptor =
        Interceptor::before(nomad.address.rsplit(':').next().unwrap().parse().unwrap(), "/scale");
    let manifest = manifest(&nomad, "on = 'cluster.eu'\ninstances = 2");
    let project = Project::applied(
        &manifest.replace(&nomad.address, &format!("http://127.0.0.1:{}", interceptor.port)),
    );
    assert_eq!((nomad.running(BINARY), instances_reached(&project)), (2, 2));
    let load = Load::of_gets(project.balancers()[0].1);
    let scale = project.start("scale web 4");
    interceptor.before_first_write(|| {
        let mut job = nomad.api("GET", "job/web", None).unwrap();
        job["Priority"] = 60.into();
        nomad.api("POST", "jobs", Some(&json!({ "Job": job }))).unwrap();
    });
    scale.finish().exits(0);
    assert!(interceptor.writes() > 1, "the stale write was not refused");
    assert_eq!((nomad.running(BINARY), instances_reached(&project)), (4, 4));
    assert_eq!(project.instances("state"), ["healthy"; 4]);
    project.run("scale web -2").exits(0);
    assert_eq!((nomad.running(BINARY), instances_reached(&project)), (2, 2));
    project.run("logs web[1]").exits(0).says("web[1] | none");

    // A job setting that was changed outside trueup survives a rollout.
    project.run("set service.web env.WORD=second").exits(0);
    project.run("logs web").exits(0).says("web[0] | second");
    assert_eq!(nomad.api("GET", "job/web", None).unwrap()["Priority"], 60);
    load.assert_none_failed();

    nomad
        .api("POST", "job/web/scale", Some(&json!({ "Count": 3, "Target": { "Group": "web" } })))
        .unwrap();
    wait_until("the route follows", || {
        project.instances("state") == ["healthy"; 3] && instances_reached(&project) == 3
    });
    project.run("refresh").exits(0).says("drifted: instances");
    assert_eq!(count(&nomad, "job/web"), 3);
    project.run("plan --check").exits(4);
    project.run("reconcile").exits(0);
    assert_eq!((count(&nomad, "job/web"), nomad.running(BINARY)), (json!(2), 2));
    project.run("plan --check").exits(0);
    project.run("state verify").exits(0);

    // The job survives a different shell environment, a renamed cluster, and another stack with the
    // same name.
    project.run_after("export NOMAD_NAMESPACE=prod NOMAD_REGION=far", "plan --check").exits(0);
    project.edit_manifest("cluster.eu", "cluster.europe");
    project.run("apply --yes --prune --reset").exits(0);
    let namesake = Project::new(&project.read("trueup.toml").unwrap());
    namesake.run("apply --yes").exits(1).says("was not created by this stack");
    namesake.run("destroy --yes").exits(0);
    project.run("refresh --check").exits(0);
    assert_eq!(nomad.running(BINARY), 2);

    project.run("destroy --yes").exits(0);
    assert_eq!((nomad.api("GET", "jobs", None).unwrap(), nomad.running(BINARY)), (json!([]), 0));
    project.wait_until_nothing_runs();
}

#[test]
#[ignore = "needs Nomad"]
fn more_services_than_nomads_connection_limit_are_watched_and_refreshed() {
    let nomad = Nomad::open();
    let service = |number| {
        format!(
            "[service.s{number}]\non = 'cluster.eu'\ncommand = ['/bin/sleep', '1000']\ninstances = 0\n"
        )
    };
    let cluster = format!("[cluster.eu]\nkind = 'nomad'\naddress = '{}'\n", nomad.address);
    let project = Project::applied(&(cluster + &(0..120).map(service).collect::<String>()));
    project.run("scale s7 1").exits(0);
    project.run("refresh --check --parallel 200").exits(0);
    project.run("destroy --yes").exits(0);
    assert_eq!(nomad.api("GET", "jobs", None).unwrap(), json!([]));
}

#[test]
#[ignore = "needs Nomad"]
fn an_existing_job_is_attached_to_with_a_token_and_certificate_and_never_deleted() {
    let nomad = Nomad::secure();
    let _ = nomad.api("POST", "namespace/team", Some(&json!({ "Name": "team" })));
    let task = json!({ "Name": "nap", "Driver": "raw_exec", "Config": { "command": "/bin/sleep", "args": ["1000"] } });
    let group = json!({ "Name": "nap", "Count": 2, "Tasks": [task], "Update": { "MinHealthyTime": 1_000_000_000 } });
    let job =
        json!({ "ID": "old", "Namespace": "team", "Datacenters": ["*"], "TaskGroups": [group] });
    nomad.api("POST", "jobs", Some(&json!({ "Job": job }))).unwrap();

    let project = Project::empty();
    for name in ["ca.pem", "ana.pem", "ana.key"] {
        project.write(name, &nomad.home.read(name).unwrap());
    }
    let variables = format!(
        "export NOMAD_ADDR={} NOMAD_NAMESPACE=team NOMAD_CACERT=ca.pem NOMAD_CLIENT_CERT=ana.pem \
         NOMAD_CLIENT_KEY=ana.key NOMAD_TLS_SERVER_NAME=server.global.nomad",
        nomad.address
    );
    project.run_after(&variables, "init --from nomad").exits(1).says("NOMAD_TOKEN");
    project.write(".env", &format!("NOMAD_TOKEN={}\n", nomad.token));
    project.run_after(&variables, "init --from nomad").exits(0).says("service.old");
    project.run_after(&variables, "init --from nomad").exits(2).says("already");
    project.run_after(&variables, "apply --yes").exits(0);
    assert_eq!(nomad.api("GET", "job/old?namespace=team", None).unwrap()["Version"], 0);

    // The second scale arrives during the first one's deployment, and Nomad makes it wait.
    project.run("scale old 3").exits(0);
    project.run_after("export NOMAD_ADDR=http://127.0.0.1:1", "scale old -2").exits(0);
    assert_eq!(
        (count(&nomad, "job/old?namespace=team"), nomad.running("/bin/sleep")),
        (json!(1), 1)
    );
    project.run("restart old").exits(2).says("attached");
    assert!(!project.export().to_string().contains(&nomad.token));
    project.run("destroy --yes").exits(0);
    assert_eq!(nomad.running("/bin/sleep"), 1);

    // A service that happens to have the job's name does not overwrite it either.
    project.edit_manifest("attach = \"old\"", "command = 'true'");
    project.run_after(&variables, "apply --yes").exits(1).says("was not created by this stack");
    project.run("destroy --yes").exits(0);
    assert_eq!(nomad.api("GET", "job/old?namespace=team", None).unwrap()["Stop"], false);
}

#[test]
#[ignore = "needs Nomad and etcd"]
fn a_bad_version_is_reported_without_secrets_and_the_service_can_move_off_the_cluster() {
    let (nomad, etcd) = (Nomad::open(), Etcd::of(1));
    let project = Project::applied(&(etcd.head("") + &manifest(&nomad, "on = 'cluster.eu'")));
    project.write(".env", "TOKEN=hunter2-hunter2\n");
    let bad = "set service.web command=sleep~1000~#~${{~secret.TOKEN~}} rollout.timeout=6s";
    assert!(!format!("{:?}", project.run(bad).exits(1)).contains("hunter2"));
    let stored = etcd.ctl("get --prefix /").unwrap();
    assert!(!stored.contains("hunter2"));
    project.run("rollback service.web --yes").exits(0);

    project.run("set service.web --unset on").exits(0);
    assert_eq!(
        (nomad.running(BINARY), project.running(BINARY).len(), instances_reached(&project)),
        (0, 1, 1)
    );
    project.run("state verify").exits(0);
}

#[test]
#[ignore = "needs Nomad and etcd"]
fn a_service_on_a_host_and_a_cluster_has_a_row_for_each_and_neither_blocks_the_other() {
    let (nomad, etcd, host) = (Nomad::open(), Etcd::of(1), Project::empty());
    let _agent = host.start(&format!("agent --host a --store {}/trueup/shop", etcd.url()));
    let spread = manifest(&nomad, "on = ['host.a', 'cluster.eu']\ninstances = 3")
        .replace("kind = 'nomad'", "kind = 'nomad'\non = 'host.a'\ntimeout = '3s'")
        .replace("[balancer.edge]", "[balancer.edge]\non = 'host.a'");
    wait_until("the agent is up", || etcd.keys("presence/host.a").len() == 1);
    let operator =
        Project::applied(&format!("{}[host.a]\naddress = '127.0.0.2'\n{spread}", etcd.head("")));
    assert_eq!(
        (operator.instances("host"), instances_reached(&operator)),
        (["a", "eu", "a"].map(Value::from).into(), 3)
    );
    operator.run("logs web").exits(0).says("web[1] | none");
    operator.run("refresh --check").exits(0);

    let rows = |summary: Value| -> Value {
        let rows = summary["targets"].as_array().unwrap().iter().filter(|it| it["route"].is_null());
        rows.map(|it| json!([it["name"], it["state"], it["ready"]])).collect()
    };
    processes::signal(nomad.pid, Signal::STOP);
    let scaled = operator.run("scale web 5 --json").exits(1).json();
    assert_eq!(rows(scaled), json!([["cluster.eu", "unknown", 0], ["host.a", "ok", 3]]));
    assert_eq!(instances_reached(&operator), 4);
    processes::signal(nomad.pid, Signal::CONT);
    wait_until("the cluster has caught up", || operator.instances("state") == ["healthy"; 5]);
    let reconciled = operator.run("reconcile --json").exits(0).json();
    assert_eq!(rows(reconciled), json!([["cluster.eu", "ok", 2], ["host.a", "ok", 3]]));

    operator.run("set service.web on=host.a").exits(0);
    assert_eq!((nomad.running(BINARY), instances_reached(&operator)), (0, 5));
    operator.run("state verify").exits(0);
    operator.wait_until_nothing_runs();
}
