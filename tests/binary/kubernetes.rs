//! Services that are Deployments, against a real API server and its controllers.

use serde_json::{Value, json};

use crate::harness::{
    Project, Ran, Running, clusters::Kubernetes, interceptor::Interceptor, wait_until,
};

pub fn run(cluster: &Kubernetes, project: &Project, line: &str) -> Ran {
    finish(cluster, project.start(line))
}

/// Waits for the command, marking each new pod as ready in the meantime.
fn finish(cluster: &Kubernetes, mut running: Running) -> Ran {
    wait_until("it has ended", || {
        cluster.start_pods();
        !running.is_running()
    });
    running.finish()
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_deployment_is_created_scaled_and_rolled_and_outside_edits_are_kept() {
    let cluster = Kubernetes::start();
    let interceptor = Interceptor::before(cluster.plain_http_port(), "/scale");
    let project = Project::new(
        r#"
[cluster.k]
kind = "kubernetes"
kubeconfig = "kubeconfig"
context = "test"
[service.web]
on = "cluster.k"
image = "shop:1"
command = "serve $PORT"
env = { OLD = "1" }
port = 8000
health = { http = "/health" }
instances = 2
[balancer.list]
kind = "file"
path = "members"
line = "{address}:{port}"
drain_wait = "0s"
[route.web]
service = "web"
balancers = ["list"]
"#,
    );
    let mut config: Value =
        serde_json::from_str(&cluster.home.read("kubeconfig").unwrap()).unwrap();
    config["clusters"][0]["cluster"] =
        json!({ "server": format!("http://127.0.0.1:{}", interceptor.port) });
    project.write("kubeconfig", &config.to_string());
    let members = || project.read("members").unwrap().matches(":8000").count();
    let container =
        || cluster.get("deployment web")["spec"]["template"]["spec"]["containers"][0].clone();
    run(&cluster, &project, "apply --yes").exits(0);
    assert_eq!((project.instances("state"), members()), (vec![json!("healthy"); 2], 2));
    assert_eq!(container()["command"], json!(["/bin/sh", "-c", "serve $$PORT"]));

    let scale = project.start("scale web 4");
    interceptor
        .before_first_write(|| drop(cluster.ctl("annotate deployment web edit=kept").unwrap()));
    finish(&cluster, scale).exits(0);
    let deployment = cluster.get("deployment web");
    assert_eq!(
        json!([deployment["spec"]["replicas"], deployment["metadata"]["annotations"]["edit"]]),
        json!([4, "kept"])
    );
    assert!(interceptor.writes() > 1, "the stale write was not refused");
    assert_eq!(members(), 4);

    cluster.ctl("set resources deployment web --limits=memory=64Mi").unwrap();
    run(
        &cluster,
        &project,
        "set service.web image=shop:2 health.tcp=true --unset env --unset health.http",
    )
    .exits(0);
    let now = container();
    assert_eq!(
        json!([now["image"], now["resources"]["limits"], now["env"]]),
        json!(["shop:2", { "memory": "64Mi" }, [{ "name": "PORT", "value": "8000" }]])
    );
    assert_eq!(now["readinessProbe"]["tcpSocket"]["port"], 8000);

    cluster.ctl("scale deployment web --replicas=1").unwrap();
    wait_until("the route follows", || members() == 1);
    project.run("refresh --check").exits(4).says("drifted: instances");
    assert_eq!(cluster.get("deployment web")["spec"]["replicas"], 1);
    run(&cluster, &project, "reconcile").exits(0);
    assert_eq!(cluster.get("deployment web")["spec"]["replicas"], 4);

    // The next reconcile also clears drift that was corrected outside trueup.
    cluster.ctl("scale deployment web --replicas=5").unwrap();
    project.run("refresh").exits(0).says("drifted: instances");
    cluster.ctl("scale deployment web --replicas=4").unwrap();
    run(&cluster, &project, "reconcile").exits(0);
    project.run("plan --check").exits(0);

    cluster.ctl("delete deployment web").unwrap();
    wait_until("it is missed", || project.run("status").out.contains("Deployment web is missing"));
    run(&cluster, &project, "reconcile").exits(0);
    project.run("destroy --yes").exits(0);
    assert_eq!(cluster.get("deployments")["items"], json!([]));
}

#[test]
#[ignore = "needs Kubernetes"]
fn an_existing_deployment_is_attached_to_and_never_deleted() {
    let cluster = Kubernetes::start();
    cluster.ctl("create deployment old --image=shop:1 --replicas=3 --port=9000").unwrap();
    let project = Project::empty();
    project.write(".env", &format!("KUBECONFIG='{}'\n", cluster.kubeconfig()));
    project.run("init --from kubernetes").exits(1).says("nothing is running in that namespace");
    project.run("init --from kubernetes --context test").exits(0);
    run(&cluster, &project, "apply --yes").exits(0);
    assert_eq!(cluster.get("deployment old")["metadata"]["generation"], 1);
    assert_eq!(project.instances("port"), [9000; 3]);
    cluster.serve_log(project.instances("id")[1].as_str().unwrap(), "shop?tailLines=2", "one\ntwo");
    assert_eq!(project.run("logs old[1] -n 2").exits(0).out, "old[1] | one\nold[1] | two\n");

    cluster.ctl("label deployment old team=shop").unwrap();
    run(&cluster, &project, "scale old +1").exits(0);
    project.run("destroy --yes").exits(0);
    let left = cluster.get("deployment old");
    assert_eq!(
        json!([left["spec"]["replicas"], left["metadata"]["labels"]["team"]]),
        json!([4, "shop"])
    );
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_move_to_another_namespace_is_a_delete() {
    let cluster = Kubernetes::start();
    let project = Project::new(&format!(
        "[cluster.k]\nkind = 'kubernetes'\nkubeconfig = '{}/kubeconfig'\ncontext = 'test'\n[service.web]\non = 'cluster.k'\nimage = 'shop:1'",
        cluster.home.root.display()
    ));
    run(&cluster, &project, "apply --yes").exits(0);
    run(&cluster, &project, "set k namespace=shop --yes").exits(0);
    project.edit_manifest("[service.web]", "namespace = 'other'\n[service.web]");
    project.run("plan").exits(0).says("what trueup created there is deleted");
    for line in ["apply --yes", "set k namespace=other --yes"] {
        project.run(line).exits(2).says("add --prune");
    }
    assert_eq!(cluster.get("deployment web")["spec"]["replicas"], 1);
}
