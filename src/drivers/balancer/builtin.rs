//! The client side of the built-in balancer: how to launch it, and its control socket protocol.
//!
//! Each connection carries one [`ControlRequest`] as JSON. The reply is the resulting [`Pool`].

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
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
    runtime::process::{
        Check, Launch, Probe,
        control_socket::{self, NOT_RUNNING},
    },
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
        container: None,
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

/// Returns the control sockets of all of a balancer's processes, which are beside its `link`.
pub fn sockets_beside(link: &Path) -> Vec<PathBuf> {
    let beside = link.parent().and_then(|folder| fs::read_dir(folder).ok());
    let paths = beside.into_iter().flatten().flatten().map(|entry| entry.path());
    let is_socket = |path: &PathBuf| path.extension().is_some_and(|it| it == SOCKET);
    paths.filter(|path| is_socket(path) && path.file_prefix() == link.file_prefix()).collect()
}

pub struct Builtin {
    link: PathBuf,
}

impl Builtin {
    pub fn new(folder: &Folder, name: &str) -> Self {
        Self { link: folder.root().join(socket(folder, name, LINK)) }
    }

    /// Asks the newest process. If that has gone without taking over, asks the one that still serves.
    async fn send<T: DeserializeOwned>(&self, order: &ControlRequest) -> Result<T> {
        let mut failure = match control_socket::request(&self.link, order).await {
            Ok(Some(reply)) => return Ok(reply),
            outcome => outcome.err(),
        };
        for socket in sockets_beside(&self.link) {
            // A process that has retired fails the check, but may still have requests open.
            match control_socket::check(&socket).await {
                Ok(_) => {
                    if let Some(reply) = control_socket::request(&socket, order).await? {
                        return Ok(reply);
                    }
                }
                Err(why) if why == NOT_RUNNING => {}
                Err(why) => failure = Some(why),
            }
        }
        Err(failure.map_or_else(|| BalancerError::Absent(NOT_RUNNING.to_owned()), Into::into))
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::os;

    /// Stands in for a process that gives `reply` to everything.
    fn process(socket: &Path, reply: &'static str) {
        let listener = os::socket::listen(socket).unwrap();
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                stream.read_to_end(&mut Vec::new()).await.unwrap();
                stream.write_all(reply.as_bytes()).await.unwrap();
            }
        });
    }

    #[tokio::test]
    async fn a_balancer_is_absent_only_if_none_of_its_processes_is_left() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name| folder.path().join(name);
        let driver = Builtin { link: at("edge.current") };
        symlink("edge.3.sock", &driver.link).unwrap();
        process(&at("other.1.sock"), "{}");
        assert!(matches!(driver.ping().await, Err(BalancerError::Absent(_))));

        // One that has retired closes the connection of a health check.
        process(&at("edge.1.sock"), "");
        assert!(matches!(driver.ping().await, Err(BalancerError::Failed(_))));

        let pool = serde_json::to_string(&Pool::default()).unwrap();
        process(&at("edge.2.sock"), pool.leak());
        driver.ping().await.unwrap();

        // The newest exits with the request in its queue.
        let newest = os::socket::listen(&at("edge.3.sock")).unwrap();
        let exit = async move { drop(newest.accept().await) };
        tokio::join!(driver.ping(), exit).0.unwrap();
    }
}
