//! Deployments that other tools also write to: rollouts, counts, sidecars, secrets and credentials.

use serde_json::{Value, json};

use crate::{
    harness::{Project, clusters::Kubernetes, processes, wait_until},
    kubernetes::run,
};

fn project(cluster: &Kubernetes, service: &str) -> Project {
    Project::new(&format!(
        "[cluster.k]\nkind = 'kubernetes'\nkubeconfig = '{}'\ncontext = 'test'\n[service.web]\non = 'cluster.k'\n{service}",
        cluster.kubeconfig()
    ))
}

fn deployment_with_a_sidecar() -> Value {
    let hook = |word| json!({ "exec": { "command": [word] } });
    let sidecar =
        json!({ "name": "mesh", "image": "envoy:1", "ports": [{ "containerPort": 15000 }] });
    let app = json!({
        "name": "shop",
        "image": "shop:1",
        "args": ["--quiet"],
        "env": [{ "name": "THEIRS", "value": "1" }],
        "ports": [{ "name": "metrics", "containerPort": 9100 }, { "name": "http", "containerPort": 8000 }],
        "readinessProbe": { "httpGet": { "path": "/up", "port": "http" } },
        "lifecycle": { "preStop": hook("drain"), "postStart": hook("warm") },
    });
    let labels = json!({ "app": "web" });
    let pod = json!({ "terminationGracePeriodSeconds": 90, "containers": [sidecar, app] });
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": { "name": "web" },
        "spec": { "replicas": 2, "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": pod } },
    })
}

#[test]
#[ignore = "needs Kubernetes"]
fn an_existing_deployment_is_routed_to_its_app_port_and_keeps_its_fields_and_count() {
    let cluster = Kubernetes::start();
    cluster.home.write("web.json", &deployment_with_a_sidecar().to_string());
    cluster.ctl("apply -f web.json").unwrap();
    let project = project(&cluster, "attach = 'web'\nport = 'auto'\ninstances = 2");
    run(&cluster, &project, "apply --yes").exits(0);
    assert_eq!(project.instances("port"), [8000; 2]);

    let spec = || cluster.get("deployment web")["spec"].take();
    let mut pod = spec()["template"]["spec"].take();
    project.edit_manifest("attach = 'web'", "adopt = true\nimage = 'shop:2'");
    run(&cluster, &project, "apply --yes").exits(0);
    cluster.ctl("scale deployment web --replicas=4").unwrap();
    project.run("refresh").exits(0).says("drifted: instances");
    project.edit_manifest("shop:2", "shop:3");
    run(&cluster, &project, "apply --yes").exits(0);
    run(&cluster, &project, "restart web").exits(0);

    let mut now = spec();
    let variables = now["template"]["spec"]["containers"][1]["env"].as_array_mut().unwrap();
    variables.retain(|it| *it != json!({ "name": "PORT", "value": "8000" }));
    pod["containers"][1]["image"] = "shop:3".into();
    assert_eq!(now["template"]["spec"], pod);
    assert_eq!(
        json!([now["replicas"], now["strategy"]["rollingUpdate"]["maxUnavailable"]]),
        json!([4, 0])
    );
    assert_eq!(project.instances("port"), [8000; 4]);

    // With no other change, an apply after a refresh restores the count.
    project.run("refresh").exits(0).says("drifted: instances");
    run(&cluster, &project, "apply --yes").exits(0);
    assert_eq!(spec()["replicas"], 2);
}

#[test]
#[ignore = "needs Kubernetes"]
fn an_adopted_deployment_keeps_its_count_and_the_order_of_its_variables() {
    let cluster = Kubernetes::start();
    cluster.ctl("create deployment web --image=shop:1 --replicas=3").unwrap();
    for variable in ["WORD=old", "URL=db://$(WORD)", "PORT=8000"] {
        cluster.ctl(&format!("set env deployment/web {variable}")).unwrap();
    }
    let project = project(
        &cluster,
        "adopt = true\nimage = 'shop:2'\nport = 8000\nenv = { WORD = 'new', A = '1' }",
    );
    run(&cluster, &project, "apply --yes").exits(0);
    let spec = cluster.get("deployment web")["spec"].take();
    let env = spec["template"]["spec"]["containers"][0]["env"].as_array().unwrap();
    assert_eq!(env.iter().map(|it| &it["name"]).collect::<Vec<_>>(), ["WORD", "URL", "PORT", "A"]);
    assert_eq!(spec["replicas"], 3);
    cluster.ctl("rollout pause deployment/web").unwrap();
    run(&cluster, &project, "set web image=shop:3").exits(1).says("is paused");
}

#[test]
#[ignore = "needs Kubernetes"]
fn the_old_pod_stays_until_the_new_one_is_ready() {
    let cluster = Kubernetes::start();
    let project = project(&cluster, "image = 'shop:1'\nport = 8000");
    run(&cluster, &project, "apply --yes").exits(0);
    let old = project.instances("id")[0].clone();
    let _set = project.start("set web image=shop:2");
    wait_until("the new one is there beside the old", || {
        let states = project.instances("state");
        states == ["healthy", "starting"] || states == ["starting", "healthy"]
    });
    assert!(project.instances("id").contains(&old));
    cluster.start_pods();
    wait_until("the old one has gone", || !project.instances("id").contains(&old));
}

#[test]
#[ignore = "needs Kubernetes"]
fn secrets_are_stored_in_a_kubernetes_secret_and_deleted_with_the_deployment() {
    let cluster = Kubernetes::start();
    let project = project(
        &cluster,
        "image = 'shop:1'\ncommand = ['serve', '--key=${{ secret.TOKEN }}']\nenv = { TOKEN = '${{ secret.TOKEN }}', PLAIN = '1' }\nenv_file = 'app.env'",
    );
    project.write("app.env", "URL=db://hunter2@h\n");
    for token in ["hunter2-a", "hunter2-b", "hunter2-c"] {
        project.write(".env", &format!("TOKEN={token}\n"));
        run(&cluster, &project, "apply --yes").exits(0);
    }
    assert!(
        !cluster
            .get("deployments,replicasets,pods --show-managed-fields")
            .to_string()
            .contains("hunter2")
    );
    let container =
        cluster.get("deployment web")["spec"]["template"]["spec"]["containers"][0].take();
    assert_eq!(container["command"], json!(["serve", "$(TRUEUP_ARG_1)"]));
    let value = |variable: &Value| {
        let source = &variable["valueFrom"]["secretKeyRef"];
        let template =
            format!("go-template={{{{.data.{}|base64decode}}}}", source["key"].as_str()?);
        cluster.ctl(&format!("get secret {} -o {template}", source["name"].as_str()?)).ok()
    };
    let mut values: Vec<_> =
        container["env"].as_array().unwrap().iter().filter_map(value).collect();
    values.sort();
    assert_eq!(values, ["--key=hunter2-c", "db://hunter2@h", "hunter2-c"]);
    assert_eq!(cluster.get("secrets")["items"].as_array().unwrap().len(), 2);
    project.run("destroy --yes").exits(0);
    assert_eq!(cluster.get("secrets")["items"], json!([]));
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_credential_plug_in_gets_the_variables_of_the_shell_and_of_dotenv() {
    let cluster = Kubernetes::start();
    let version = "client.authentication.k8s.io/v1";
    let credential = json!({ "apiVersion": version, "kind": "ExecCredential", "status": { "token": "localtest" } });
    let script = format!(
        "test \"$CLOUD_PROFILE\" = prod || {{ echo no profile >&2; exit 1; }}; echo '{credential}'"
    );
    let mut config: Value =
        serde_json::from_str(&cluster.home.read("kubeconfig").unwrap()).unwrap();
    config["users"][0]["user"] = json!({
        "exec": { "apiVersion": version, "command": "/bin/sh", "args": ["-c", script], "interactiveMode": "IfAvailable" },
    });
    cluster.home.write("with-plug-in", &config.to_string());
    let project = project(&cluster, "image = 'shop:1'\ninstances = 0");
    project.edit_manifest("/kubeconfig'", "/with-plug-in'");
    project.run("apply --yes").exits(1).says("no profile");
    project.write(".env", "CLOUD_PROFILE=prod\n");
    project.run("apply --yes").exits(0);

    project.remove(".env");
    processes::kill(project.agent().unwrap());
    project.run_after("export CLOUD_PROFILE=prod", "set web image=shop:2").exits(0);
    assert_eq!(
        cluster.get("deployment web")["spec"]["template"]["spec"]["containers"][0]["image"],
        "shop:2"
    );
}
