//! Reads both forms of `ports`.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::RangeInclusive,
};

use super::node::{Line, Node};

/// The limit on one service's ports, after expanding ranges.
const MAX_PORTS: usize = 1000;

#[derive(Clone)]
pub struct Port<'a> {
    pub ip: Option<IpAddr>,
    /// The machine's port, or 0 for any free one.
    pub published: u16,
    /// Whether `published` is the first of a range from which Docker would pick.
    pub is_picked: bool,
    pub target: u16,
    pub protocol: &'a str,
    pub app_protocol: Option<&'a str>,
    pub at: &'a Line,
}

impl Port<'_> {
    pub fn listen(&self) -> SocketAddr {
        SocketAddr::new(self.ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), self.published)
    }
}

pub fn read(items: &[Node]) -> Result<Vec<Port<'_>>, String> {
    let mut ports = Vec::new();
    let mut seen = BTreeSet::new();
    for item in items {
        let (ip, published, target, protocol) = parts(item)?;
        let wrong = || item.at.error("expected a port such as 8080:80 or 127.0.0.1:53:53/udp");
        let ip = ip.trim_matches(['[', ']']);
        let ip = (!ip.is_empty()).then(|| ip.parse()).transpose().map_err(|_| wrong())?;
        let targets = range(target).filter(|it| *it.start() > 0).ok_or_else(wrong)?;
        let published =
            if published.is_empty() { 0..=0 } else { range(published).ok_or_else(wrong)? };
        if ports.len() + targets.len() > MAX_PORTS {
            let why = "a service can publish up to 1,000 ports; for more, use network_mode: host";
            return Err(item.at.error(why));
        }
        let is_picked = targets.len() == 1 && published.len() > 1;
        if !is_picked && *published.end() > 0 && published.len() != targets.len() {
            return Err(item.at.error("the two port ranges differ in length"));
        }
        let app_protocol = item.get_str("app_protocol");
        for (target, published) in targets.zip(published.chain(std::iter::repeat(0))) {
            if seen.insert((ip, published, target, protocol)) {
                ports.push(Port {
                    ip,
                    published,
                    is_picked,
                    target,
                    protocol,
                    app_protocol,
                    at: &item.at,
                });
            }
        }
    }
    Ok(ports)
}

/// Returns the IP address, the machine's port, the container's port and the protocol.
fn parts(item: &Node) -> Result<(&str, &str, &str, &str), String> {
    let (ip, published, target, protocol) = if item.is_map() {
        let part = |key| item.get_str(key).unwrap_or_default();
        (part("host_ip"), part("published"), part("target"), part("protocol"))
    } else {
        let text = item.str()?;
        let (text, protocol) = text.split_once('/').unwrap_or((text, ""));
        let mut parts = text.rsplitn(3, ':');
        let [target, published, ip] = [(); 3].map(|()| parts.next().unwrap_or_default());
        (ip, published, target, protocol)
    };
    let known = ["tcp", "udp", "sctp"].into_iter();
    let protocol =
        known.into_iter().find(|it| protocol.is_empty() || it.eq_ignore_ascii_case(protocol));
    let protocol =
        protocol.ok_or_else(|| item.at.error("a port's protocol is tcp, udp or sctp"))?;
    Ok((ip, published, target, protocol))
}

fn range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
}
