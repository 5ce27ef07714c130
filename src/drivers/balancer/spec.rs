//! A balancer's settings, and the behaviour that differs between kinds of balancer.

use std::{net::SocketAddr, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{BalancerDriver, builtin, caddy, file, haproxy};
use crate::{
    model::{Address, Endpoints, Span},
    os::{Folder, paths},
};

/// The kind of balancer records.
pub const KIND: &str = "balancer";
/// The default timeout for one request to a balancer.
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// The default timeout for balancers that run the user's check and reload commands.
const COMMANDS_TIMEOUT: Duration = Duration::from_secs(30);
const DRAIN_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Spec {
    /// Port 0 picks a free port, which is then kept.
    Builtin {
        listen: SocketAddr,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tls_listen: Option<SocketAddr>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        trusted_proxies: Vec<IpNet>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        access_log: bool,
    },
    Haproxy(haproxy::Spec),
    Caddy(caddy::Spec),
    File(file::Spec),
}

impl Spec {
    pub fn driver(&self, folder: &Folder, name: &str) -> Box<dyn BalancerDriver> {
        self.driver_replacing(folder, name, &[], &Endpoints::new())
    }

    /// Returns a driver whose writes also clean up the `owned` members that `earlier` specs of this
    /// balancer wrote in another format or to another file.
    pub fn driver_replacing(
        &self,
        folder: &Folder,
        name: &str,
        earlier: &[Self],
        owned: &Endpoints,
    ) -> Box<dyn BalancerDriver> {
        let (folder, owned) = (folder.clone(), owned.clone());
        match self.clone() {
            Self::Builtin { .. } => Box::new(builtin::Builtin::new(&folder, name)),
            Self::Haproxy(spec) => {
                let earlier =
                    (earlier.iter().filter_map(Self::mirror_file).cloned().collect(), owned);
                Box::new(haproxy::Haproxy { folder, spec, wait: self.drain_wait(), earlier })
            }
            Self::Caddy(spec) => Box::new(caddy::Caddy { folder, spec }),
            Self::File(spec) => {
                let of_file =
                    |old: &Self| if let Self::File(old) = old { Some(old.clone()) } else { None };
                let earlier = (earlier.iter().filter_map(of_file).collect(), owned);
                let address =
                    Address::new(KIND, name).unwrap_or_else(|_| Address::before_all(KIND));
                Box::new(file::MembersFile { folder, address, spec, earlier })
            }
        }
    }

    /// Returns the config file that mirrors the members. It is kept up to date even while the
    /// balancer is down.
    pub fn mirror_file(&self) -> Option<&String> {
        if let Self::Haproxy(spec) = self { spec.path.as_ref() } else { None }
    }

    /// Returns a key that is equal for two specs of the same balancer, however its path is spelled.
    pub fn identity(&self, folder: &Folder, name: &str) -> String {
        let place = self.place().map_or(name, |(_, place)| place);
        let place = match self {
            Self::Builtin { .. } => place.into(),
            _ => paths::tidy(&folder.root().join(place.replace("localhost:", "127.0.0.1:"))),
        };
        format!("{} {}", self.kind(), place.strip_prefix(folder.root()).unwrap_or(&place).display())
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Builtin { .. } => "builtin",
            Self::Haproxy(_) => "haproxy",
            Self::Caddy(_) => "caddy",
            Self::File(_) => "file",
        }
    }

    /// Returns whether it can give a member a share of the requests, and counts each member's.
    pub fn has_weights(&self) -> bool {
        matches!(self, Self::Builtin { .. } | Self::Haproxy(_))
    }

    pub fn is_builtin(&self) -> bool {
        matches!(self, Self::Builtin { .. })
    }

    /// Returns the field that locates an external balancer, and its value.
    pub fn place(&self) -> Option<(&'static str, &str)> {
        match self {
            Self::Builtin { .. } => None,
            Self::Haproxy(spec) => Some(("socket", &spec.socket)),
            Self::Caddy(spec) => Some(("admin", &spec.admin)),
            Self::File(spec) => Some(("path", &spec.path)),
        }
    }

    /// Returns whether every change reloads the balancer, after which in-flight requests cannot be
    /// queried.
    pub fn reloads(&self) -> bool {
        matches!(self, Self::Caddy(_) | Self::File(_))
    }

    /// Returns how long to wait for in-flight requests that the balancer cannot report.
    pub fn drain_wait(&self) -> Duration {
        let stated: Option<Span> = match self {
            Self::Builtin { .. } => return Duration::ZERO,
            Self::Haproxy(spec) => spec.drain_wait,
            Self::Caddy(spec) => spec.drain_wait,
            Self::File(spec) => spec.drain_wait,
        };
        stated.map_or(DRAIN_WAIT, |span| span.0)
    }

    pub fn timeout(&self) -> Duration {
        if matches!(self, Self::File(_)) { COMMANDS_TIMEOUT } else { TIMEOUT }
    }

    /// Returns the maximum delay between retries of a failing write. It is short for HAProxy, whose
    /// writes are cheap and may be needed to refill a pool after a reload.
    pub fn max_retry_delay(&self) -> Duration {
        Duration::from_secs(if self.reloads() { 10 } else { 1 })
    }

    /// Returns the polling interval, for drift checks or while a member drains. It is longer for
    /// Caddy, which logs every read.
    pub fn poll_interval(&self, draining: bool) -> Duration {
        let (resting, busy) = match self {
            Self::Builtin { .. } => (1000, 20),
            Self::Haproxy(_) => (500, 50),
            Self::Caddy(_) | Self::File(_) => (1000, 250),
        };
        Duration::from_millis(if draining { busy } else { resting })
    }
}
