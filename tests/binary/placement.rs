//! Validation and errors for stores, hosts and clusters, in cases that need no server.

use crate::harness::{Project, http, load::Load, wait_until};

const HOST: &str = "[host.a]\naddress = '127.0.0.2'\n";
const CLUSTERS: &str = "[cluster.n]\nkind = 'nomad'\naddress = 'http://127.0.0.1:1'\n\
                        [cluster.k]\nkind = 'kubernetes'\nkubeconfig = 'none'\n";

#[test]
fn an_invalid_placement_is_rejected_with_its_line() {
    let service = |fields: &str| format!("{CLUSTERS}[service.web]\n{fields}\n");
    let task = |on: &str| {
        format!("{HOST}{CLUSTERS}[host.b]\naddress = '::1'\n[task.t]\ncommand = 'x'\n{on}\n")
    };
    for (manifest, words) in [
        (task(""), "task.t.on: is required when the stack has hosts"),
        (task("on = 'host.z'"), ":13: task.t.on.0: there is no host.z"),
        (task("on = 'a'"), "must be host.NAME, not `a`"),
        (task("on = 'cluster.n'"), "must be host.NAME, not `cluster.n`"),
        (task("on = ['host.a', 'host.b']"), "only one host"),
        (task("on = []"), "must name a host.NAME"),
        (format!("{HOST}[host.b]\naddress = '127.0.0.2'"), "already belongs to host.a"),
        ("[host.a]\naddress = 'a.example'".into(), "must be the IP address"),
        (service("on = ['cluster.n', 'cluster.n']\ncommand = 'x'"), "lists cluster.n twice"),
        (service("on = 'cluster.n'"), "is required unless `image` or `attach` is set"),
        (service("on = 'cluster.k'\ncommand = 'x'"), "cluster.k runs images"),
        (service("on = 'cluster.n'\nattach = 'x'"), "instances: is required with `attach`"),
        (
            service("on = 'cluster.n'\nattach = 'x'\ninstances = 1\nenv.A = 1"),
            "manages only the instance count",
        ),
        (
            service(
                "on = 'cluster.n'\ncommand = 'x'\n[service.WEB]\non = 'cluster.n'\ncommand = 'x'",
            ),
            "web on cluster.n already belongs to",
        ),
        ("[cluster.n]\nkind = 'nomad'\ncontext = 'x'".into(), "is not valid for kind = \"nomad\""),
        ("[cluster.n]\nkind = 'nomad'\ntoken = 'abc'".into(), "would be stored in plain text"),
        (format!("store = 'redis://x'\n{HOST}"), ":1: store: must be etcd://"),
        (format!("store = \"etcd://x\n{HOST}"), ":1:"),
        (format!("store = 3\n{HOST}"), ":1: store:"),
    ] {
        Project::new(&manifest).run("plan").exits(2).says(words);
    }
}

#[test]
fn an_unreachable_store_is_named_without_its_password() {
    let (port, _held) = http::fixed_ports();
    let project = Project::new(&format!("store = 'etcd://ana:s3cret@127.0.0.1:{port}'\n{HOST}"));
    let ran = project.run("status").exits(1);
    ran.says(&format!("etcd://ana@127.0.0.1:{port}/trueup/default cannot be reached"));
    assert!(!ran.err.contains("s3cret") && !project.root.join(".trueup").exists());
    project.run("status --store embedded").exits(0);
    Project::empty()
        .run(&format!("get --store etcd://127.0.0.1:{port}"))
        .exits(2)
        .says("must name the stack");
}

#[test]
fn a_folder_with_an_embedded_store_can_be_its_own_host() {
    let service =
        "[service.web]\ncommand = ['./trueup', 'sample', 'web']\nport = 'auto'\ninstances = 2\n";
    let file = "[file.f]\npath = 'f'\ncontent = 'f'\n";
    let edge = "[route.web]
service = 'web'
balancers = ['edge']
[balancer.edge]
kind = 'builtin'
listen = '127.0.0.1:0'
";
    let project = Project::applied(&[service, file, edge].concat());
    let balancers = project.balancers();
    let load = Load::of_gets(balancers[0].1);
    project.write(
        "trueup.toml",
        &[
            HOST.to_owned(),
            [service, file, edge, ""].join(
                "on = 'host.a'
",
            ),
        ]
        .concat(),
    );
    let _agent = project.start("agent --host a --take-over");
    wait_until("the agent is that host", || {
        project.run("logs agent").out.contains("agent exiting")
    });
    project.run("apply --yes").exits(0);
    assert_eq!(
        (project.instances("host"), project.running("./trueup sample").len()),
        (vec!["a".into(); 2], 2)
    );
    assert_eq!(project.read("f").unwrap(), "f");
    load.assert_none_failed();
    assert_eq!(project.balancers(), balancers);
    project.run("stop a").exits(0).says("no instances of service.web are running");
    assert_eq!(project.running("./trueup sample").len(), 0);
    project.run("state verify").exits(0);
}
