//! The client side of the built-in balancer: how to launch it, and its control socket protocol.
//!
//! Each connection carries one [`ControlRequest`] as JSON. The reply is the resulting [`Pool`].

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{
    BalancerDriver, BalancerError, Measured, Pool, PoolChange, Pools, Rule, driver::Result,
};
use crate::{
    logs,
    model::{Endpoints, Entry, Fields, Hash, fields, traffic::PoolTraffic},
    os::{Folder, launch::Program},
    runtime::process::{Check, Launch, Probe, control_socket},
};

/// How long a stopping balancer continues to serve in-flight requests.
pub const GRACE: Duration = Duration::from_secs(5);

pub const START_WITHIN: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "one exists at a time")]
pub enum ControlRequest {
    /// Reading the pool with an empty name returns problems that affect the whole balancer.
    Read {
        pool: String,
    },
    /// The reply is a list of pools in the same order.
    ReadAll {
        pools: BTreeSet<String>,
    },
    Change {
        pool: String,
        change: PoolChange,
    },
    Release {
        pool: String,
    },
    /// The reply is a [`TrafficReply`]. The balancer then starts counting again.
    Traffic,
    /// From the process that replaces this one: send the listening sockets and the pools, and then
    /// stop accepting connections. Every later release has to understand both.
    HandOver,
    Retire,
}

/// What a balancer's entry keeps about its process.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// The build that started it. The first release, which cannot hand over, did not record that.
    pub build: Option<String>,
    /// Whether it starts while the process before it is still running.
    pub takes_over: bool,
}

impl Lineage {
    pub fn of(entry: &Entry) -> Self {
        fields::parse(&entry.private).unwrap_or_default()
    }
}

/// The time since the last such reply, and the pools that had requests in it.
pub type TrafficReply = (Duration, BTreeMap<String, PoolTraffic>);

/// The ending of the link to the control socket of the balancer's newest process.
const LINK: &str = "current";
/// The ending of a control socket. The first release has nothing before it, and no link.
const SOCKET: &str = "sock";

/// Returns the path of a control socket or its link, relative to the project folder. The name is
/// truncated and hashed because socket paths have a length limit.
fn socket(folder: &Folder, name: &str, ending: &str) -> PathBuf {
    let path =
        folder.run().join(format!("{name:.64}-{:.8}.{ending}", Hash::of_bytes(name.as_bytes())));
    path.strip_prefix(folder.root()).map_or_else(|_| path.clone(), PathBuf::from)
}

/// Returns the address at which this machine can connect to `listen`, using loopback for a wildcard
/// address.
pub fn reachable(listen: SocketAddr) -> SocketAddr {
    let ip: IpAddr = match listen.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(ip) if ip.is_unspecified() => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    SocketAddr::new(ip, listen.port())
}

/// `host` is the address of the balancer's host, if it is on one.
pub fn outputs(listen: SocketAddr, tls: Option<SocketAddr>, host: Option<IpAddr>) -> Fields {
    let mut all = Fields::new();
    for (prefix, scheme, listen) in [("", "http", Some(listen)), ("tls_", "https", tls)] {
        let Some(listen) = listen else { continue };
        let url = format!("{scheme}://{}", reachable_on(host, listen));
        let own = [("listen", json!(listen)), ("port", json!(listen.port())), ("url", json!(url))];
        all.extend(own.map(|(name, value)| (format!("{prefix}{name}"), value)));
    }
    all
}

/// Like [`reachable`], from anywhere if the listener is on the host with this address.
pub fn reachable_on(host: Option<IpAddr>, listen: SocketAddr) -> SocketAddr {
    let host = host.filter(|_| listen.ip().is_unspecified());
    host.map_or(reachable(listen), |ip| SocketAddr::new(ip, listen.port()))
}

/// Returns the address that the entry's process listens on for `listen` or `tls_listen`.
pub fn address_of(entry: &Entry, field: &str) -> Option<SocketAddr> {
    entry.outputs.get(field)?.as_str()?.parse().ok()
}

pub fn launch(folder: &Folder, entry: &Entry) -> Option<Launch> {
    let (listen, tls_listen) = (address_of(entry, "listen")?, address_of(entry, "tls_listen"));
    let (name, Lineage { build, takes_over }) = (entry.address.name(), Lineage::of(entry));
    let ending = build.map_or(SOCKET.to_owned(), |_| format!("{}.{SOCKET}", entry.generation));
    let (link, socket) = (socket(folder, name, LINK), socket(folder, name, &ending));
    let mut program = Program::trueup(&[
        "proxy",
        "--listen",
        &listen.to_string(),
        "--control",
        &socket.to_string_lossy(),
        "--link",
        &link.to_string_lossy(),
    ]);
    program.argv.extend(tls_listen.map(|it| format!("--tls-listen={it}")));
    program.argv.extend(takes_over.then(|| "--take-over".to_owned()));
    let second = Duration::from_secs(1);
    Some(Launch {
        program: Program { may_use_low_ports: true, ..program },
        also_listens: tls_listen,
        takes_over,
        pre_start: None,
        reload: None,
        listen: Some(listen),
        probe: Some(Probe {
            check: Check::Socket(socket),
            headers: BTreeMap::new(),
            interval: 2 * second,
            timeout: 2 * second,
            failures: 3,
            grace: START_WITHIN,
            restart_after: None,
        }),
        stop_signal: "TERM".to_owned(),
        stop_timeout: GRACE + second,
        env_file: None,
        log_limit: logs::LIMIT,
    })
}

/// The paths at which the balancer may be, in the order in which they are tried.
pub struct Builtin([PathBuf; 2]);

impl Builtin {
    pub fn new(folder: &Folder, name: &str) -> Self {
        Self([LINK, SOCKET].map(|ending| folder.root().join(socket(folder, name, ending))))
    }

    async fn send<T: DeserializeOwned>(&self, order: &ControlRequest) -> Result<T> {
        for path in &self.0 {
            if let Some(reply) = control_socket::request(path, order).await? {
                return Ok(reply);
            }
        }
        Err(BalancerError::Absent(control_socket::NOT_RUNNING.to_owned()))
    }
}

#[async_trait]
impl BalancerDriver for Builtin {
    async fn ping(&self) -> Result<()> {
        self.read("").await.map(drop)
    }

    async fn read(&self, pool: &str) -> Result<Pool> {
        self.send(&ControlRequest::Read { pool: pool.to_owned() }).await
    }

    async fn read_all(&self, pools: &BTreeSet<String>) -> Result<Pools> {
        let mut found =
            self.send::<Vec<Pool>>(&ControlRequest::ReadAll { pools: pools.clone() }).await;
        // A balancer of the first release stays until it can be replaced, and closes the connection
        // on a request that it does not know.
        if matches!(found, Err(BalancerError::Failed(_))) {
            let each = stream::iter(pools).then(|pool| self.read(pool)).boxed();
            found = each.try_collect().await;
        }
        Ok(pools.iter().cloned().zip(found?.into_iter().map(Ok)).collect())
    }

    async fn change(&self, pool: &str, change: PoolChange) -> Result<Pool> {
        let (rule, weights) = (change.rule.clone(), change.weights.clone());
        let changed: Pool =
            self.send(&ControlRequest::Change { pool: pool.to_owned(), change }).await?;
        // A balancer that cannot hold requests serves as it did before.
        let comparable = |rule: Option<Rule>| rule.map(|it| Rule { awaits_members: false, ..it });
        if comparable(changed.rule.clone()) != comparable(rule)
            || weights.is_some_and(|it| it != changed.weights)
        {
            let why = "the balancer was started by an older trueup that lacks these settings; restart it with `trueup restart`";
            return Err(why.to_owned().into());
        }
        Ok(changed)
    }

    /// Pools exist only in the balancer's memory, so there is nothing to release if it is not
    /// running.
    async fn release(&self, pool: &str, _: &Endpoints) -> Result<()> {
        match self.send::<Pool>(&ControlRequest::Release { pool: pool.to_owned() }).await {
            Err(BalancerError::Absent(_)) | Ok(_) => Ok(()),
            Err(failed) => Err(failed),
        }
    }

    async fn drain(&self, pool: &str, members: &Endpoints) -> Result<Endpoints> {
        Ok(&self.read(pool).await?.draining & members)
    }

    async fn traffic(&self, _: &BTreeSet<String>) -> Result<Measured> {
        match self.send::<TrafficReply>(&ControlRequest::Traffic).await {
            Ok((span, pools)) => Ok(Measured::Since(span, pools)),
            Err(BalancerError::Failed(_)) => self.ping().await.map(|()| {
                Measured::Nothing(
                    "it was started by an older trueup; restart it with `trueup restart`",
                )
            }),
            Err(absent) => Err(absent),
        }
    }
}
