//! A real etcd cluster, which is stopped when dropped.

use std::{os::unix::net::UnixDatagram, process::Command};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{Project, http, processes, servers, wait_for, wait_until};

pub struct Etcd {
    pub home: Project,
    pub members: Vec<Member>,
    is_secure: bool,
}

pub struct Member {
    pub pid: i32,
    /// The client port. The peer port is the next one.
    pub port: u16,
    _ports: UnixDatagram,
}

impl Etcd {
    pub fn of(size: usize) -> Self {
        Self::start(size, false)
    }

    /// Starts an etcd that requires a client certificate: `root.pem` or `ana.pem` in its home
    /// folder.
    pub fn secure() -> Self {
        Self::start(1, true)
    }

    fn start(size: usize, is_secure: bool) -> Self {
        let member = |(port, ports)| Member { pid: 0, port, _ports: ports };
        let members = std::iter::repeat_with(http::fixed_ports).take(size).map(member).collect();
        let mut etcd = Self { home: Project::empty(), members, is_secure };
        if is_secure {
            servers::certificates(&etcd.home, &["server", "root", "ana"]);
        }
        etcd.resume();
        etcd
    }

    /// Starts every member with its existing data, and waits for a leader.
    pub fn resume(&mut self) {
        self.launch();
        wait_until("etcd has a leader", || {
            self.ctl("member list").is_ok() && self.ctl("get none").is_ok()
        });
    }

    /// Starts every member without waiting for a leader.
    pub fn launch(&mut self) {
        let peer = |member: &Member| format!("http://127.0.0.1:{}", member.port + 1);
        let all: Vec<_> =
            self.members.iter().map(|it| format!("m{}={}", it.port, peer(it))).collect();
        let scheme = self.scheme();
        for member in &mut self.members {
            let (name, client) =
                (format!("m{}", member.port), format!("{scheme}://127.0.0.1:{}", member.port));
            let mut command = Command::new(servers::program("etcd"));
            command
                .args(["--name", &name, "--data-dir", &name, "--initial-cluster", &all.join(",")])
                .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
                .args([
                    "--listen-peer-urls",
                    &peer(member),
                    "--initial-advertise-peer-urls",
                    &peer(member),
                ]);
            if self.is_secure {
                command.args([
                    "--cert-file=server.pem",
                    "--key-file=server.key",
                    "--bcrypt-cost=4",
                ]);
                command.args(["--client-cert-auth", "--trusted-ca-file=ca.pem"]);
            }
            member.pid = servers::launch(&self.home, &mut command, member.port);
        }
    }

    pub fn kill(&self) {
        self.members.iter().for_each(|member| processes::kill(member.pid));
    }

    fn scheme(&self) -> &'static str {
        if self.is_secure { "https" } else { "http" }
    }

    fn endpoints(&self, before: &str) -> String {
        let each: Vec<_> =
            self.members.iter().map(|it| format!("{before}127.0.0.1:{}", it.port)).collect();
        each.join(",")
    }

    /// Returns the store URL without a key prefix.
    pub fn url(&self) -> String {
        format!("{}://{}", if self.is_secure { "etcds" } else { "etcd" }, self.endpoints(""))
    }

    /// Returns the first lines of a manifest for the stack `shop` in this store.
    pub fn head(&self, options: &str) -> String {
        format!("name = \"shop\"\nstore = \"{}{options}\"\n", self.url())
    }

    pub fn ctl(&self, line: &str) -> Result<String, String> {
        let endpoints = format!("--endpoints={}", self.endpoints(&format!("{}://", self.scheme())));
        let tls = ["--cacert=ca.pem", "--cert=root.pem", "--key=root.key"];
        let tls = tls.into_iter().filter(|_| self.is_secure);
        let words: Vec<_> = [&*endpoints].into_iter().chain(tls).chain(line.split(' ')).collect();
        servers::tool(&self.home, "etcdctl", &words)
    }

    /// Lists the keys of the stack `shop` that start with `beginning`, without the stack's prefix.
    pub fn keys(&self, beginning: &str) -> Vec<String> {
        let listed =
            self.ctl(&format!("get --prefix --keys-only /trueup/shop/{beginning}")).unwrap();
        listed
            .lines()
            .filter_map(|key| Some(key.strip_prefix("/trueup/shop/")?.to_owned()))
            .collect()
    }

    /// Writes these keys and values.
    pub fn copy<'a>(&self, pairs: impl Iterator<Item = (String, &'a str)>) {
        let mut connection = http::Connection::to(self.members[0].port).unwrap();
        for (key, value) in pairs {
            let body =
                json!({ "key": STANDARD.encode(key), "value": STANDARD.encode(value) }).to_string();
            let head = format!(
                "POST /v3/kv/put HTTP/1.1\r\nHost: etcd\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            connection.send(&(head + &body)).unwrap();
            assert_eq!(connection.receive().unwrap().status(), 200);
        }
    }

    pub fn leader(&self) -> &Member {
        wait_for("etcd has a leader", || {
            let all: Vec<Value> =
                serde_json::from_str(&self.ctl("endpoint status -w json").ok()?).ok()?;
            let leads = |it: &&Value| it["Status"]["leader"] == it["Status"]["header"]["member_id"];
            let endpoint = all.iter().find(leads)?["Endpoint"].as_str()?.to_owned();
            self.members.iter().find(|member| endpoint.ends_with(&format!(":{}", member.port)))
        })
    }
}
