//! A multi-host setup: three agents in separate folders, their etcd, and an operator's folder.

use serde_json::Value;

use super::{Project, Running, etcd::Etcd, processes, wait_until};

pub const HOSTS: &str = r#"
[host.a]
address = "127.0.0.2"
[host.b]
address = "127.0.0.3"
[host.c]
address = "127.0.0.4"
"#;

pub const NAMES: [&str; 3] = ["a", "b", "c"];
pub const WEB: &str = "./trueup sample";

pub struct Site {
    pub operator: Project,
    pub hosts: [Project; 3],
    pub agents: Vec<Running>,
    pub etcd: Etcd,
}

impl Site {
    /// Starts etcd and the agents. The hosts' folders have no manifest.
    pub fn new(manifest: &str) -> Self {
        let etcd = Etcd::of(1);
        let operator = Project::new(&[&etcd.head(""), HOSTS, manifest].concat());
        let mut site =
            Self { operator, hosts: NAMES.map(|_| Project::empty()), agents: Vec::new(), etcd };
        site.agents = (0..3).map(|host| site.agent(host)).collect();
        wait_until("all agents are up", || site.etcd.keys("presence/host.").len() == 3);
        site
    }

    pub fn applied(manifest: &str) -> Self {
        let site = Self::new(manifest);
        site.operator.run("apply --yes").exits(0);
        site
    }

    pub fn agent(&self, host: usize) -> Running {
        self.hosts[host].start(&format!(
            "agent --host {} --store {}/trueup/shop?lease=8s",
            NAMES[host],
            self.etcd.url()
        ))
    }

    pub fn kill_agent(&self, host: usize) {
        processes::kill(self.agents[host].pid());
        wait_until("it is silent", || {
            self.etcd.keys(&format!("presence/host.{}", NAMES[host])).is_empty()
        });
    }

    /// Returns the release of each process on each host.
    pub fn releases(&self) -> [String; 3] {
        let release = |pid| processes::variable(pid, "RELEASE");
        self.hosts
            .each_ref()
            .map(|host| host.running(WEB).into_iter().filter_map(release).collect())
    }

    /// Returns the addresses that the balancer reports as serving.
    pub fn served(&self) -> Vec<String> {
        let serving = &self.operator.status()["routes"][0]["serving"];
        serving.as_object().into_iter().flat_map(|it| it.keys().cloned()).collect()
    }

    pub fn rows(&self, field: &str) -> Value {
        self.operator.status()["services"][0]["places"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it[field].clone())
            .collect()
    }
}
