//! The built-in balancer from outside: how it is launched, and what its control socket speaks.
//!
//! One connection carries one [`Order`] as JSON, and the [`Pool`] as it then is comes back.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Pool, PoolChange, Target, Trouble, target::Result};
use crate::{
    logs,
    model::{Endpoints, Entry, Fields, Hash, fields, text::root_cause},
    os::{self, Folder, launch::Program},
    providers::process::{Check, Launch, Probe},
};

/// For which a balancer that is told to stop goes on with the requests that it has.
pub const GRACE: Duration = Duration::from_secs(5);

pub const START_WITHIN: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case")]
pub enum Order {
    Read { pool: String },
    Change { pool: String, change: PoolChange },
    Release { pool: String },
}

/// Relative to the project's folder. A socket's name is short, and a balancer's need not be.
fn socket(folder: &Folder, name: &str) -> PathBuf {
    let path = folder.run().join(format!("{name:.64}-{:.8}.sock", Hash::of_bytes(name.as_bytes())));
    path.strip_prefix(folder.root()).map_or_else(|_| path.clone(), PathBuf::from)
}

/// Where this machine reaches what listens on `listen`, which may be on all addresses.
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
        listen: Some(listen),
        probe: Some(Probe {
            check: Check::Socket(socket),
            interval: 5 * second,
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

    async fn send(&self, order: &Order) -> Result<Pool> {
        let exchange = async {
            let mut stream = os::socket::connect(&self.0).await?;
            stream.write_all(&serde_json::to_vec(order)?).await?;
            stream.shutdown().await?;
            let mut reply = Vec::new();
            stream.read_to_end(&mut reply).await?;
            io::Result::Ok(serde_json::from_slice(&reply)?)
        };
        exchange.await.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                Trouble::Absent("not running".to_owned())
            }
            _ => format!("its control socket failed: {}", root_cause(&error)).into(),
        })
    }
}

#[async_trait]
impl Target for Builtin {
    async fn ping(&self) -> Result<()> {
        self.read("").await.map(drop)
    }

    async fn read(&self, pool: &str) -> Result<Pool> {
        self.send(&Order::Read { pool: pool.to_owned() }).await
    }

    async fn change(&self, pool: &str, change: PoolChange) -> Result<Pool> {
        let rule = change.rule.clone();
        let changed = self.send(&Order::Change { pool: pool.to_owned(), change }).await?;
        if changed.rule != rule {
            let why = "it was started by an earlier trueup, which lacks these settings; `trueup restart` it";
            return Err(why.to_owned().into());
        }
        Ok(changed)
    }

    /// Pools live in the balancer's memory, so one that is not running has none.
    async fn release(&self, pool: &str, _: &Endpoints) -> Result<()> {
        match self.send(&Order::Release { pool: pool.to_owned() }).await {
            Err(Trouble::Absent(_)) | Ok(_) => Ok(()),
            Err(failed) => Err(failed),
        }
    }

    async fn drain(&self, pool: &str, members: &Endpoints) -> Result<Endpoints> {
        Ok(&self.read(pool).await?.draining & members)
    }
}
