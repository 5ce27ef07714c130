//! Balancer fields, their validation, and the behaviour that differs between balancer kinds.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{KIND, Target, builtin, caddy, file, haproxy};
use crate::{
    model::{Address, Endpoints, Fields, Span, fields, place::ON, template},
    os::{Folder, paths},
    providers::{
        kind::{self, Claim},
        schema::{Field, NON_EMPTY, Problem, Shape, Takes, optional, required},
    },
};

/// The default timeout for one request to a balancer.
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// The default timeout for balancers that run the user's check and reload commands.
const COMMANDS_TIMEOUT: Duration = Duration::from_secs(30);
const DRAIN_WAIT: Duration = Duration::from_secs(5);

pub const FIELDS: &[Field] = &[
    required(
        "kind",
        "The type of balancer, which determines its other fields.",
        Shape::Choice(&["builtin", "haproxy", "caddy", "file"]),
    ),
    optional(
        "listen",
        "builtin: the IP address and port to listen on; port 0 picks a free port.",
        Shape::Custom(Takes::Text, listen),
    ),
    optional(
        "trusted_proxies",
        "builtin: the addresses or networks whose X-Forwarded-* headers are trusted and forwarded.",
        Shape::List(&Shape::Custom(Takes::Text, network)),
    ),
    optional("socket", "haproxy: the admin socket, as a path or HOST:PORT.", NON_EMPTY),
    optional(
        "options",
        "haproxy: options appended to each server line.",
        Shape::Text(haproxy::check_options),
    ),
    optional(
        "never_reloaded",
        "haproxy: set if HAProxy is never reloaded, which makes `path` optional.",
        Shape::Flag,
    ),
    optional(
        "admin",
        "caddy: the address of the admin API.",
        Shape::Text(|text| caddy::admin_socket(text).map(drop)),
    ),
    optional(
        "path",
        "file, haproxy: the file that members are written to; {pool} is replaced by the pool's name.",
        NON_EMPTY,
    ),
    optional(
        "line",
        "file: the line written for each member, with {address} and {port} placeholders.",
        Shape::Text(file::check_line),
    ),
    optional(
        "empty",
        "file: the line written when the pool has no members.",
        Shape::Text(file::check_one_line),
    ),
    optional("check", "file: a command that validates the new file.", Shape::Command),
    optional("reload", "file: a command that makes the server reload the file.", Shape::Command),
    optional(
        "drain_wait",
        "How long to wait for requests to finish if the balancer cannot report draining.",
        Shape::Delay,
    ),
    kind::ON_HOST,
];

/// Each kind with its required and optional fields.
const BY_KIND: [(&str, &[&str], &[&str]); 4] = [
    ("builtin", &["listen"], &["trusted_proxies"]),
    ("haproxy", &["socket"], &["path", "never_reloaded", "options", "drain_wait"]),
    ("caddy", &["admin"], &["drain_wait"]),
    ("file", &["path", "line"], &["empty", "check", "reload", "drain_wait"]),
];

fn listen(value: &Value) -> Result<Value, String> {
    match value.as_str().map(str::parse::<SocketAddr>) {
        Some(Ok(address)) => Ok(address.to_string().into()),
        _ => Err(format!("must be an IP address and a port, like \"127.0.0.1:8080\", not {value}")),
    }
}

fn network(value: &Value) -> Result<Value, String> {
    let parse =
        |text: &str| text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    let network = value.as_str().and_then(parse).map(|network| network.to_string().into());
    network.ok_or_else(|| {
        format!("must be an IP address or a network, like \"10.0.0.0/8\", not {value}")
    })
}

pub fn rules(spec: &Fields) -> Vec<Problem> {
    let of_spec = BY_KIND.iter().find(|(kind, ..)| spec.get("kind").is_some_and(|it| it == kind));
    let Some((kind, needed, allowed)) = of_spec else { return Vec::new() };
    let missing = needed.iter().filter(|&&field| !spec.contains_key(field));
    let missing =
        missing.map(|field| Problem::at(field, format!("is required with kind = \"{kind}\"")));
    let given = spec
        .iter()
        .filter(|(field, _)| !["kind", ON].contains(&field.as_str()))
        .filter_map(|(field, value)| {
            if !needed.contains(&&**field) && !allowed.contains(&&**field) {
                let own = [*needed, *allowed].concat().join(", ");
                return Some(Problem::at(
                    field,
                    format!("is not valid for kind = \"{kind}\", which takes {own}"),
                ));
            }
            template::is_template(&fields::show(value))
                .then(|| Problem::at(field, "balancer fields cannot contain ${{ }} references"))
        });
    missing.chain(given).collect()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Spec {
    /// Port 0 picks a free port, which is then kept.
    Builtin {
        listen: SocketAddr,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        trusted_proxies: Vec<IpNet>,
    },
    Haproxy(haproxy::Spec),
    Caddy(caddy::Spec),
    File(file::Spec),
}

impl Spec {
    pub fn target(&self, folder: &Folder, name: &str) -> Box<dyn Target> {
        self.target_replacing(folder, name, &[], &Endpoints::new())
    }

    /// Returns a driver whose writes also clean up the `owned` members that `earlier` specs of this
    /// balancer wrote in another format or to another file.
    pub fn target_replacing(
        &self,
        folder: &Folder,
        name: &str,
        earlier: &[Self],
        owned: &Endpoints,
    ) -> Box<dyn Target> {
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

    pub(super) fn claim(&self) -> Option<Claim> {
        match self {
            Self::Builtin { listen, .. } if listen.port() != 0 => {
                Some(("listen", builtin::reachable(*listen).to_string()))
            }
            _ => self.place().map(|(field, place)| (field, format!("the balancer at {place}"))),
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
    pub fn pace(&self, draining: bool) -> Duration {
        let (resting, busy) = match self {
            Self::Builtin { .. } => (1000, 20),
            Self::Haproxy(_) => (500, 50),
            Self::Caddy(_) | Self::File(_) => (1000, 250),
        };
        Duration::from_millis(if draining { busy } else { resting })
    }
}
