//! A real Nomad and a real Kubernetes control plane, both listening only on loopback.

use std::{
    os::unix::net::UnixDatagram,
    path::Path,
    process::{Command, Stdio},
    sync::{Mutex, MutexGuard, PoisonError},
};

use serde_json::{Value, json};

use super::{
    Project,
    etcd::Etcd,
    http,
    processes::{self, Signal},
    servers::{self, launch, program, tool},
    wait_for, wait_until,
};

/// Only one Nomad may run at a time: two clients on one machine delete each other's cgroups.
static NOMAD_LOCK: Mutex<()> = Mutex::new(());

/// Configuration that stops Nomad from probing for clouds, Consul, Docker and updates.
const NOMAD: &str = r#"
disable_update_check = true
bind_addr = "127.0.0.1"
consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
client {
  network_interface = "lo"
  cpu_total_compute = 10000
  memory_total_mb = 10000
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist"     = "raw_exec"
  }
}
plugin "raw_exec" {
  config { enabled = true }
}
"#;

const SECURE: &str = r#"
acl { enabled = true }
tls {
  http = true
  verify_https_client = true
  ca_file = "ca.pem"
  cert_file = "server.global.nomad.pem"
  key_file = "server.global.nomad.key"
}
"#;

pub struct Nomad {
    pub home: Project,
    pub pid: i32,
    pub address: String,
    /// Flags for the `nomad` CLI.
    flags: Vec<String>,
    pub token: String,
    _held: (UnixDatagram, MutexGuard<'static, ()>),
}

impl Nomad {
    pub fn open() -> Self {
        Self::start(false)
    }

    /// Starts a Nomad that requires a token and the client certificate `ana.pem` from its home
    /// folder.
    pub fn secure() -> Self {
        Self::start(true)
    }

    fn start(is_secure: bool) -> Self {
        let turn = NOMAD_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        let (home, (port, ports)) = (Project::empty(), http::fixed_ports());
        let own = format!(
            "data_dir = {}\nports {{\nhttp = {port}\nrpc = {}\nserf = {}\n}}\n",
            json!(home.outer().join("nomad")),
            port + 1,
            port + 2
        );
        home.write("nomad.hcl", &[&*own, NOMAD, if is_secure { SECURE } else { "" }].concat());
        servers::certificates(&home, &["server.global.nomad", "ana"]);
        let pid = launch(
            &home,
            Command::new(program("nomad")).args(["agent", "-dev", "-config=nomad.hcl"]),
            port,
        );
        let address = format!("{}://127.0.0.1:{port}", if is_secure { "https" } else { "http" });
        let mut flags = vec![format!("-address={address}")];
        let tls = ["-ca-cert=ca.pem", "-client-cert=ana.pem", "-client-key=ana.key"];
        flags.extend(tls.into_iter().filter(|_| is_secure).map(str::to_owned));
        let mut nomad =
            Self { home, pid, address, flags, token: String::new(), _held: (ports, turn) };
        if is_secure {
            let made =
                wait_for("Nomad gives a token", || nomad.api("POST", "acl/bootstrap", None).ok());
            made["SecretID"].as_str().unwrap().clone_into(&mut nomad.token);
            nomad.flags.push(format!("-token={}", nomad.token));
        }
        let is_ready = |nodes: Value| {
            nodes[0]["Status"] == "ready" && nodes[0]["Drivers"]["raw_exec"]["Healthy"] == true
        };
        wait_until("Nomad's node is ready", || nomad.api("GET", "nodes", None).is_ok_and(is_ready));
        nomad
    }

    pub fn api(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value, String> {
        let (path, body) = (format!("/v1/{path}"), body.map(Value::to_string));
        let mut words = vec!["operator", "api", "-X", method];
        words.extend(self.flags.iter().map(String::as_str).chain([&*path]));
        self.home.write("body.json", &body.unwrap_or_default());
        let mut command = Command::new(program("nomad"));
        command.args(words).current_dir(&self.home.root).stderr(Stdio::null());
        let ran =
            command.stdin(std::fs::File::open(self.home.root.join("body.json")).unwrap()).output();
        let said = String::from_utf8_lossy(&ran.unwrap().stdout).into_owned();
        serde_json::from_str(&said).map_err(|_| said)
    }

    /// Counts its allocations' processes whose command line starts with `command`.
    pub fn running(&self, command: &str) -> usize {
        self.home.running(command).len()
    }
}

/// Nomad stops its tasks on SIGINT. When run as root it leaves their folders mounted, so those are
/// unmounted here.
impl Drop for Nomad {
    fn drop(&mut self) {
        processes::signal(self.pid, Signal::CONT);
        processes::signal(self.pid, Signal::INT);
        for _ in 0..3000 {
            if processes::is_alive(self.pid) {
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        }
        let mounts = std::fs::read_to_string("/proc/mounts").unwrap_or_default();
        let mounts = mounts.lines().filter_map(|line| line.split(' ').nth(1));
        for own in mounts.filter(|path| Path::new(path).starts_with(self.home.outer())) {
            let _ = Command::new("umount").args(["--lazy", own]).status();
        }
    }
}

/// A control plane with no kubelet: a pod runs only in the sense that a test sets its status.
pub struct Kubernetes {
    pub home: Project,
    port: u16,
    _held: (Etcd, UnixDatagram),
}

impl Kubernetes {
    /// Starts the cluster. Its context `test` uses the namespace `shop`, and is not the current
    /// context.
    pub fn start() -> Self {
        let (etcd, home, (port, ports)) = (Etcd::of(1), Project::empty(), http::fixed_ports());
        servers::certificates(&home, &["server"]);
        tool(&home, "openssl", &["genrsa", "-out", "sa.key", "2048"]).unwrap();
        home.write("tokens.csv", "localtest,admin,1,system:masters\n");
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:{} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
             --endpoint-reconciler-type=none --secure-port={port} --token-auth-file=tokens.csv \
             --tls-cert-file=server.pem --tls-private-key-file=server.key --authorization-mode=RBAC \
             --service-account-key-file=sa.key --service-account-signing-key-file=sa.key \
             --service-account-issuer=https://127.0.0.1:{port} --service-cluster-ip-range=10.0.0.0/24",
            etcd.members[0].port
        );
        launch(&home, Command::new(program("kube-apiserver")).args(flags.split(' ')), port);
        let context = |name, namespace| json!({ "name": name, "context": { "cluster": "it", "user": "it", "namespace": namespace } });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "other",
            "contexts": [context("test", "shop"), context("other", "default")],
            "users": [{ "name": "it", "user": { "token": "localtest" } }],
            "clusters": [{
                "name": "it",
                "cluster": { "server": format!("https://127.0.0.1:{port}"), "certificate-authority": "ca.pem" },
            }],
        });
        home.write("kubeconfig", &config.to_string());
        let cluster = Self { home, port, _held: (etcd, ports) };
        wait_until("the API server is ready", || cluster.ctl("get --raw /readyz").is_ok());
        cluster.ctl("create namespace shop").unwrap();
        let flags = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
                     --controllers=deployment,replicaset,serviceaccount,garbagecollector,namespace";
        launch(
            &cluster.home,
            Command::new(program("kube-controller-manager")).args(flags.split(' ')),
            port,
        );
        wait_until("the controllers run", || cluster.ctl("get serviceaccount default").is_ok());
        cluster
    }

    /// Starts a plain HTTP proxy that needs no token, and returns its port.
    pub fn plain_http_port(&self) -> u16 {
        let flags = ["--kubeconfig=kubeconfig", "proxy", &format!("--port={}", self.port + 2)]
            .map(str::to_owned);
        launch(&self.home, Command::new(program("kubectl")).args(flags), self.port + 2);
        self.port + 2
    }

    pub fn kubeconfig(&self) -> String {
        self.home.root.join("kubeconfig").display().to_string()
    }

    pub fn ctl(&self, line: &str) -> Result<String, String> {
        let words =
            ["--kubeconfig=kubeconfig", "--context=test"].into_iter().chain(line.split(' '));
        tool(&self.home, "kubectl", &words.collect::<Vec<_>>())
    }

    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.ctl(&format!("get {what} -o json")).unwrap()).unwrap()
    }

    /// Binds a pod to a node whose kubelet is a file server that serves `text` at this path and
    /// query.
    pub fn serve_log(&self, pod: &str, request: &str, text: &str) {
        let port = self.port + 1;
        let node = json!({
            "apiVersion": "v1", "kind": "Node", "metadata": { "name": "n" },
            "status": {
                "addresses": [{ "type": "InternalIP", "address": "127.0.0.1" }],
                "daemonEndpoints": { "kubeletEndpoint": { "Port": port } },
            },
        });
        let binding = json!({
            "apiVersion": "v1", "kind": "Binding", "metadata": { "name": pod }, "target": { "name": "n" },
        });
        for object in [node, binding] {
            self.home.write("object.json", &object.to_string());
            self.ctl("create -f object.json").unwrap();
        }
        let folder = format!("containerLogs/shop/{pod}");
        std::fs::create_dir_all(self.home.root.join(&folder)).unwrap();
        self.home.write(&format!("{folder}/{request}"), text);
        let flags = format!(
            "s_server -WWW -quiet -cert server.pem -key server.key -accept 127.0.0.1:{port}"
        );
        launch(&self.home, Command::new("openssl").args(flags.split(' ')), port);
    }

    /// Acts as the kubelet: gives each new pod a loopback address and marks it ready.
    pub fn start_pods(&self) {
        let pods = self.get("pods")["items"].as_array().unwrap().clone();
        let taken: Vec<_> = pods.iter().map(|pod| &pod["status"]["podIP"]).collect();
        let mut free = (10..250)
            .map(|last| json!(format!("127.0.0.{last}")))
            .filter(|ip| !taken.contains(&ip));
        for pod in pods.iter().filter(|pod| pod["status"]["podIP"].is_null()) {
            let ready = json!([{ "type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z" }]);
            let status = json!({ "status": { "phase": "Running", "podIP": free.next(), "conditions": ready } });
            let name = pod["metadata"]["name"].as_str().unwrap();
            let _ = self
                .ctl(&format!("patch pod {name} --subresource=status --type=merge -p {status}"));
        }
    }
}
