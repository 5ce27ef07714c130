//! Which requests a built-in balancer sends to a pool, and how. External balancers configure this
//! themselves.

use std::{collections::BTreeMap, net::SocketAddr, ops::Not, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::model::Span;

/// Headers that apply to a single connection, or are regenerated for the next one.
pub const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

const PAUSE_TIMEOUT: Duration = Duration::from_secs(30);

/// The fields that a route's spec has too are named as they are there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[expect(clippy::struct_excessive_bools, reason = "the flags are independent")]
pub struct Rule {
    #[serde(rename = "host")]
    pub hosts: Hosts,
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<Tls>,
    #[serde(skip_serializing_if = "Protocol::is_http")]
    pub protocol: Protocol,
    /// The address of a TCP route.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listen: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub redirect: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<Maintenance>,
    #[serde(skip_serializing_if = "Not::not")]
    pub strip_path: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub request_headers: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Not::not")]
    pub compress: bool,
    /// In bytes.
    #[serde(rename = "max_body_bytes", skip_serializing_if = "Option::is_none")]
    pub max_body: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_timeout: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_timeout: Option<Span>,
    #[serde(skip_serializing_if = "Not::not")]
    pub is_paused: bool,
    /// Whether requests wait while the pool is empty, because its instances are being replaced.
    #[serde(skip_serializing_if = "Not::not")]
    pub awaits_members: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trusted_proxies: Vec<IpNet>,
    #[serde(skip_serializing_if = "Not::not")]
    pub access_log: bool,
}

impl Rule {
    /// Returns the hosts without a closing dot, or one empty name if the route takes any host.
    pub fn hosts_or_any(&self) -> impl Iterator<Item = &str> {
        let named = self.hosts.0.iter().map(|host| host.trim_end_matches('.'));
        named.chain(self.hosts.0.is_empty().then_some(""))
    }

    /// Returns the start of the path that is taken off each request, if any.
    pub fn prefix(&self) -> Option<&str> {
        (self.strip_path && self.path != "/").then_some(&self.path)
    }

    /// Returns whether no request goes to an instance.
    pub fn answers_itself(&self) -> bool {
        self.maintenance.is_some() || self.files.is_some() || self.redirect.is_some()
    }

    /// Returns how long a request is held at most.
    pub fn hold_limit(&self) -> Duration {
        self.pause_timeout.map_or(PAUSE_TIMEOUT, |span| span.0)
    }
}

/// Host names and wildcards. A single one is written without a list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "WrittenHosts", into = "WrittenHosts")]
pub struct Hosts(pub Vec<String>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum WrittenHosts {
    One(Option<String>),
    Several(Vec<String>),
}

impl FromIterator<String> for Hosts {
    fn from_iter<T: IntoIterator<Item = String>>(all: T) -> Self {
        Self(Vec::from_iter(all))
    }
}

impl From<WrittenHosts> for Hosts {
    fn from(written: WrittenHosts) -> Self {
        match written {
            WrittenHosts::One(host) => host.into_iter().collect(),
            WrittenHosts::Several(all) => Self(all),
        }
    }
}

impl From<Hosts> for WrittenHosts {
    fn from(Hosts(mut all): Hosts) -> Self {
        if all.len() > 1 { Self::Several(all) } else { Self::One(all.pop()) }
    }
}

pub fn is_wildcard(host: &str) -> bool {
    host.starts_with("*.")
}

/// Returns the wildcard that matches a name. As in a certificate, it stands for one label.
pub fn wildcard_for(name: &str) -> Option<String> {
    let (label, parent) = name.split_once('.')?;
    (!label.is_empty()).then(|| format!("*.{parent}"))
}

/// Returns the name of the certificate that the agent gets for a host, which is empty for any.
pub fn certificate_name(host: &str) -> &str {
    if host.is_empty() { "localhost" } else { host }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tls {
    Auto,
    Local,
    #[serde(untagged)]
    Files {
        cert: String,
        key: String,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    #[default]
    Http,
    H2c,
    Tcp,
}

impl Protocol {
    #[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
    fn is_http(&self) -> bool {
        *self == Self::Http
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Maintenance {
    /// The built-in page.
    Plain(bool),
    Page(String),
}

impl Maintenance {
    pub fn page(&self) -> Option<&str> {
        if let Self::Page(path) = self { Some(path) } else { None }
    }
}
