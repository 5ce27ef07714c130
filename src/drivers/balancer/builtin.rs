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

use super::{BalancerDriver, BalancerError, Measured, Pool, PoolChange, Pools, driver::Result};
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
}

/// The time since the last such reply, and the pools that had requests in it.
pub type TrafficReply = (Duration, BTreeMap<String, PoolTraffic>);

/// Returns the control socket's path, relative to the project folder. The name is truncated and
/// hashed because socket paths have a length limit.
fn socket(folder: &Folder, name: &str) -> PathBuf {
    let path = folder.run().join(format!("{name:.64}-{:.8}.sock", Hash::of_bytes(name.as_bytes())));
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

pub fn outputs(listen: SocketAddr) -> Fields {
    let url = format!("http://{}", reachable(listen));
    fields::of(&json!({ "listen": listen, "port": listen.port(), "url": url }))
}

pub fn launch(folder: &Folder, entry: &Entry) -> Option<Launch> {
    let listen: SocketAddr = entry.outputs.get("listen")?.as_str()?.parse().ok()?;
    let socket = socket(folder, entry.address.name());
    let second = Duration::from_secs(1);
    Some(Launch {
        program: Program::trueup(&[
            "proxy",
            "--listen",
            &listen.to_string(),
            "--control",
            &socket.to_string_lossy(),
        ]),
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

pub struct Builtin(PathBuf);

impl Builtin {
    pub fn new(folder: &Folder, name: &str) -> Self {
        Self(folder.root().join(socket(folder, name)))
    }

    async fn send<T: DeserializeOwned>(&self, order: &ControlRequest) -> Result<T> {
        let reply = control_socket::request(&self.0, order).await?;
        reply.ok_or_else(|| BalancerError::Absent(control_socket::NOT_RUNNING.to_owned()))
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
        // An upgrade does not restart balancers, and an older one closes the connection on a
        // request that it does not know.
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
        if changed.rule != rule || weights.is_some_and(|it| it != changed.weights) {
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
