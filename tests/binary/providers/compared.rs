//! Runs the same scenarios through OpenTofu and trueup, and compares the actions and the attributes.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::{
    Project,
    docker::Docker,
    postgres::Postgres,
    providers::{self, moto, tofu},
    servers,
};

/// The actions by resource, and the attributes afterwards.
type Outcome = (BTreeMap<String, String>, Value);

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    OpenTofu,
    Trueup,
}

/// One tool's run of a scenario.
struct Run<'a> {
    tool: Tool,
    project: &'a Project,
    providers: Value,
    /// By name: `type` and `inputs`, and perhaps `import` or `external`. In the inputs,
    /// `@name.attribute` is a reference.
    resources: Value,
    outcomes: Vec<(&'static str, Outcome)>,
}

fn with_references(value: &Value, reference: &impl Fn(&str, &str) -> String) -> Value {
    match value {
        Value::Array(all) => all.iter().map(|it| with_references(it, reference)).collect(),
        Value::Object(all) => {
            all.iter().map(|(key, it)| (key.clone(), with_references(it, reference))).collect()
        }
        _ => (value.as_str().and_then(|it| it.strip_prefix('@')?.split_once('.')))
            .map_or(value.clone(), |(name, attribute)| reference(name, attribute).into()),
    }
}

fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl Run<'_> {
    /// Changes the resources by JSON pointer, with null for a removal. Then refreshes, plans and
    /// applies, and checks that the actions are as `expected`.
    #[track_caller]
    fn stage(&mut self, name: &'static str, edits: &Value, expected: &str) {
        for (pointer, value) in members(edits) {
            let (parent, key) = pointer.rsplit_once('/').unwrap();
            let table = self.resources.pointer_mut(parent).unwrap().as_object_mut().unwrap();
            table.insert(key.to_owned(), value.clone());
            table.retain(|_, it| !it.is_null());
        }
        let (tool, outcome) = match self.tool {
            Tool::OpenTofu => ("OpenTofu", self.with_tofu()),
            Tool::Trueup => ("trueup", self.with_trueup()),
        };
        let actions: Vec<_> =
            outcome.0.iter().map(|(name, action)| format!("{action} {name}")).collect();
        assert_eq!(actions.join(", "), expected, "{name}, with {tool}");
        self.outcomes.push((name, outcome));
    }

    fn with_tofu(&self) -> Outcome {
        let mut config = json!({ "provider": self.providers, "import": [] });
        for (name, _) in members(&self.providers) {
            config["terraform"]["required_providers"][name]["source"] =
                providers::source(name).into();
        }
        let address = |name: &str| {
            let own = &self.resources[name];
            format!(
                "{}{}.{name}",
                if own["external"] == true { "data." } else { "" },
                own["type"].as_str().unwrap()
            )
        };
        for (name, own) in members(&self.resources) {
            let inputs = with_references(&own["inputs"], &|name, attribute| {
                format!("${{{}.{attribute}}}", address(name))
            });
            config[if own["external"] == true { "data" } else { "resource" }]
                [own["type"].as_str().unwrap()][name] = inputs;
            config["import"]
                .as_array_mut()
                .unwrap()
                .extend(own.get("import").map(|id| json!({ "to": address(name), "id": id })));
        }
        config.as_object_mut().unwrap().retain(|_, it| *it != json!([]));
        self.project.write("main.tf.json", &config.to_string());
        if self.outcomes.is_empty() {
            tofu(self.project, "init");
        }
        tofu(self.project, "plan -out plan");
        let plan: Value = serde_json::from_str(&tofu(self.project, "show -json plan")).unwrap();
        tofu(self.project, "apply plan");
        let actions = items(&plan["resource_changes"])
            .filter(|it| it["mode"] == "managed")
            .filter_map(|it| {
                let action = match it["change"]["actions"].as_array().unwrap().as_slice() {
                    _ if it["change"].get("importing").is_some() => "import",
                    [only] => only.as_str().filter(|&it| it != "no-op")?,
                    _ => "replace",
                };
                Some((it["name"].as_str()?.to_owned(), action.to_owned()))
            });
        let state: Value =
            serde_json::from_str(&self.project.read("terraform.tfstate").unwrap()).unwrap();
        let named = |it: &Value| {
            (it["name"].as_str().unwrap().to_owned(), it["instances"][0]["attributes"].clone())
        };
        (actions.collect(), items(&state["resources"]).map(named).collect())
    }

    fn with_trueup(&self) -> Outcome {
        let mut manifest: Vec<_> =
            members(&self.providers).map(|(name, config)| providers::table(name, config)).collect();
        for (name, own) in members(&self.resources) {
            let inputs = with_references(&own["inputs"], &|name, attribute| {
                format!("${{{{ resource.{name}.{attribute} }}}}")
            });
            manifest.push(providers::resource(name, own["type"].as_str().unwrap(), &inputs));
            manifest.extend(
                ["import", "external"]
                    .iter()
                    .filter_map(|it| Some(format!("{it} = {}\n", own.get(it)?))),
            );
        }
        self.project.write("trueup.toml", &manifest.concat());
        self.project.run("refresh").exits(0);
        let plan = self.project.run("plan --json").exits(0).json();
        self.project.run("apply --yes --prune").exits(0);
        self.project.run("plan --check").exits(0);
        let name = |it: &Value| Some(it["address"].as_str()?.strip_prefix("resource.")?.to_owned());
        let export = self.project.export();
        let actions = items(&plan["steps"])
            .filter(|it| {
                !["read", "record"].contains(&it["action"].as_str().unwrap())
                    && it["cause"] != "let_go"
            })
            .filter_map(|it| Some((name(it)?, it["action"].as_str()?.to_owned())));
        let outputs =
            items(&export["resources"]).filter_map(|it| Some((name(it)?, it["outputs"].clone())));
        (actions.collect(), outputs.collect())
    }
}

/// Drops nulls and empty lists, and sorts sets. Of a value that is secret or differs from run to run, keeps only
/// that it is set.
fn comparable(value: &Value, varying: &[&str]) -> Value {
    match value {
        Value::Array(all) => {
            let mut all: Vec<_> = all.iter().map(|it| comparable(it, varying)).collect();
            all.sort_by_key(Value::to_string);
            all.into()
        }
        Value::Object(all) => (all.iter().filter(|(_, it)| !it.is_null() && **it != json!([])))
            .map(|(key, it)| {
                (
                    key.clone(),
                    if varying.contains(&&**key) { true.into() } else { comparable(it, varying) },
                )
            })
            .collect(),
        other => other.clone(),
    }
}

/// Runs the scenario once with each tool, and destroys all at its end. It returns the servers that
/// have to outlive that.
fn compare<T>(varying: &[&str], scenario: impl Fn(&mut Run) -> T) {
    let [theirs, ours] = [Tool::OpenTofu, Tool::Trueup].map(|tool| {
        let project = providers::project("");
        let mut run = Run {
            tool,
            project: &project,
            providers: json!({}),
            resources: json!({}),
            outcomes: Vec::new(),
        };
        let _servers = scenario(&mut run);
        let managed = members(&run.resources).filter(|(_, it)| it["external"] != true);
        let deletes =
            managed.map(|(name, _)| format!("delete {name}")).collect::<Vec<_>>().join(", ");
        run.resources = json!({});
        run.stage("destroy", &json!({}), &deletes);
        run.outcomes
    });
    let [theirs, ours] = [theirs, ours].map(|all| {
        let each = all.iter().map(|(stage, (_, attributes))| {
            format!("{stage}: {:#}\n", comparable(attributes, varying))
        });
        each.collect::<String>()
    });
    assert!(theirs == ours, "{}", similar::TextDiff::from_lines(&theirs, &ours).unified_diff());
}

#[test]
#[ignore = "needs OpenTofu and its providers"]
fn local_files() {
    compare(&[], |run| {
        run.providers = json!({ "local": {} });
        let all = json!({
            "/a": { "type": "local_file", "inputs": { "filename": "a", "content": "one é" } },
            "/b": { "type": "local_file", "inputs": { "filename": "b", "content": "@a.content_md5", "file_permission": "0600" } },
            "/seen": { "type": "local_file", "external": true, "inputs": { "filename": "@b.filename" } },
        });
        run.stage("create", &all, "create a, create b");
        run.stage("nothing", &json!({}), "");
        run.stage(
            "replace",
            &json!({ "/a/inputs/content": "two", "/seen": null }),
            "replace a, replace b",
        );
        run.project.write("b", "by hand");
        run.stage("drift", &json!({}), "create b");
        run.project.remove("b");
        run.stage("gone", &json!({}), "create b");
    });
}

#[test]
#[ignore = "needs OpenTofu and its providers"]
fn random_values_and_certificates() {
    let varying = [
        "result",
        "bcrypt_hash",
        "id",
        "private_key_pem",
        "private_key_openssh",
        "private_key_pem_pkcs8",
        "public_key_pem",
        "public_key_openssh",
        "public_key_fingerprint_md5",
        "public_key_fingerprint_sha256",
        "cert_pem",
        "validity_start_time",
        "validity_end_time",
    ];
    compare(&varying, |run| {
        run.providers = json!({ "random": {}, "tls": {} });
        let certificate = json!({
            "private_key_pem": "@key.private_key_pem", "validity_period_hours": 24, "allowed_uses": ["server_auth"],
            "subject": { "common_name": "shop.test" }, "dns_names": ["b.test", "a.test"],
        });
        let all = json!({
            "/word": { "type": "random_password", "inputs": { "length": 12, "keepers": { "n": "1" } } },
            "/key": { "type": "tls_private_key", "inputs": { "algorithm": "ECDSA", "ecdsa_curve": "P256" } },
            "/cert": { "type": "tls_self_signed_cert", "inputs": certificate },
        });
        run.stage("create", &all, "create cert, create key, create word");
        run.stage("update", &json!({ "/cert/inputs/early_renewal_hours": 1 }), "update cert");
        let replace = json!({ "/key/inputs/ecdsa_curve": "P384", "/word/inputs/keepers/n": "2" });
        run.stage("replace", &replace, "replace cert, replace key, replace word");
        run.stage("block", &json!({ "/cert/inputs/subject/organization": "Shop" }), "replace cert");
        let import = json!({ "/n": { "type": "random_integer", "import": "15,1,50", "inputs": { "min": 1, "max": 50 } } });
        run.stage("import", &import, "import n");
    });
}

#[test]
#[ignore = "needs OpenTofu, its providers and PostgreSQL"]
fn postgresql_roles_and_databases() {
    compare(&["password"], |run| {
        let server = Postgres::start(run.project);
        run.providers = json!({ "postgresql": server.config() });
        let grant = json!({ "database": "@db.name", "role": "@app.name", "object_type": "database", "privileges": ["CREATE", "CONNECT"] });
        let all = json!({
            "/app": { "type": "postgresql_role", "inputs": { "name": "app", "login": true, "password": "first-Word" } },
            "/db": { "type": "postgresql_database", "inputs": { "name": "shop", "connection_limit": 5 } },
            "/grant": { "type": "postgresql_grant", "inputs": grant },
        });
        run.stage("create", &all, "create app, create db, create grant");
        run.stage("set order", &json!({ "/grant/inputs/privileges": ["CONNECT", "CREATE"] }), "");
        let update =
            json!({ "/db/inputs/connection_limit": null, "/app/inputs/password": "second-Word" });
        run.stage("update", &update, "update app, update db");
        assert_eq!(server.sql_as("app", "second-Word", "select 1").unwrap(), "1");
        server.sql("alter role app createdb");
        run.stage("drift", &json!({}), "update app");
        run.stage(
            "replace",
            &json!({ "/db/inputs/template": "template1", "/grant": null }),
            "replace db, delete grant",
        );
        server.sql("drop database shop");
        run.stage("gone", &json!({}), "create db");
        server.sql("create role old connection limit 3");
        let import = json!({ "/old": { "type": "postgresql_role", "import": "old", "inputs": { "name": "old", "connection_limit": 4 } } });
        run.stage("import", &import, "import old");
        run.stage(
            "rename",
            &json!({ "/old/inputs/name": "new", "/old/import": null }),
            "update old",
        );
        assert_eq!(server.roles(), "app new");
        server
    });
}

#[test]
#[ignore = "needs OpenTofu, its providers and a container engine"]
fn docker_containers_over_protocol_6() {
    let docker = Docker::new("");
    let name = &docker.name;
    let varying = ["id", "hostname", "network_data", "ipam_config", "mountpoint"];
    compare(&varying, |run| {
        run.providers = json!({ "docker": {} });
        let labels =
            json!([{ "label": "trueup.stack", "value": name }, { "label": "a", "value": "b" }]);
        let image = docker.docker("inspect --format {{.Id}} IMAGE:1");
        let container = json!({
            "name": name, "image": image, "restart": "no", "env": ["B=2", "A=1"], "network_mode": "bridge",
            "networks_advanced": [{ "name": "@net.name" }], "volumes": [{ "volume_name": "@data.id", "container_path": "/data" }],
        });
        let all = json!({
            "/net": { "type": "docker_network", "inputs": { "name": name, "labels": labels } },
            "/data": { "type": "docker_volume", "inputs": { "name": name, "labels": labels } },
            "/web": { "type": "docker_container", "inputs": container },
        });
        run.stage("create", &all, "create data, create net, create web");
        run.stage("update", &json!({ "/web/inputs/restart": "always" }), "update web");
        docker.docker("update --restart no IMAGE");
        run.stage("drift", &json!({}), "update web");
        // The engine refuses to remove the volume until its container is gone.
        run.stage(
            "replace",
            &json!({ "/data/inputs/labels/1/value": "c" }),
            "replace data, replace web",
        );
        docker.docker("rm -f IMAGE");
        run.stage("gone", &json!({}), "create web");
        docker.docker("volume create --label trueup.stack=IMAGE IMAGE-old");
        let inputs = json!({ "name": format!("{name}-old"), "labels": [labels[0]] });
        run.stage("import", &json!({ "/old": { "type": "docker_volume", "import": inputs["name"], "inputs": inputs } }), "import old");
    });
    assert_eq!(docker.volumes(), [""; 0]);
}

#[test]
#[ignore = "needs OpenTofu, its providers and moto"]
fn alone_aws_buckets_and_parameters() {
    compare(&["value", "version_id"], |run| {
        let (port, config, reserved) = moto(run.project);
        let project = run.project;
        let ssm = |action: &str, body: Value| {
            let target = format!("X-Amz-Target: AmazonSSM.{action}");
            let signed = "Authorization: AWS4-HMAC-SHA256 Credential=test/20270101/eu-west-1/ssm/aws4_request";
            let kind = "Content-Type: application/x-amz-json-1.1";
            let (body, url) = (body.to_string(), format!("http://127.0.0.1:{port}/"));
            servers::tool(
                project,
                "curl",
                &[
                    "-sf",
                    "--noproxy",
                    "*",
                    "-H",
                    &target,
                    "-H",
                    signed,
                    "-H",
                    kind,
                    "-d",
                    &body,
                    &url,
                ],
            )
            .unwrap();
        };
        run.providers = json!({ "aws": config });
        let all = json!({
            "/files": { "type": "aws_s3_bucket", "inputs": { "bucket": "shop-files", "tags": { "a": "1" } } },
            "/page": { "type": "aws_s3_object", "inputs": { "bucket": "@files.id", "key": "index.html", "content": "one" } },
            "/flag": { "type": "aws_ssm_parameter", "inputs": { "name": "/shop/flag", "type": "String", "value": "first-Word" } },
        });
        run.stage("create", &all, "create files, create flag, create page");
        run.providers["aws"]["default_tags"]["tags"]["team"] = "two".into();
        run.stage(
            "provider's tags",
            &json!({ "/page/inputs/content": "two" }),
            "update files, update flag, update page",
        );
        ssm(
            "PutParameter",
            json!({ "Name": "/shop/flag", "Value": "by hand", "Overwrite": true, "Type": "String" }),
        );
        // A bucket is deleted only when it is empty.
        run.stage(
            "drift and replace",
            &json!({ "/files/inputs/bucket": "shop-more" }),
            "replace files, update flag, replace page",
        );
        ssm("DeleteParameter", json!({ "Name": "/shop/flag" }));
        ssm("PutParameter", json!({ "Name": "/shop/old", "Value": "old-Word", "Type": "String" }));
        let inputs = json!({ "name": "/shop/old", "type": "String", "value": "old-Word" });
        let import = json!({ "/old": { "type": "aws_ssm_parameter", "import": "/shop/old", "inputs": inputs } });
        // moto drops the tags that a bucket is created with, so the bucket has drifted too.
        run.stage("gone and import", &import, "update files, create flag, import old");
        reserved
    });
}
