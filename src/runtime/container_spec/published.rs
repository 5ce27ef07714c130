//! One item of `publish`.

use std::{net::IpAddr, num::NonZeroU16, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Published {
    /// `None` stands for loopback, or the host's address.
    pub ip: Option<IpAddr>,
    pub port: u16,
    pub container_port: u16,
    pub is_udp: bool,
}

impl FromStr for Published {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (mapping, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
            let mut parts = mapping.rsplitn(3, ':');
            let mut number = || Some(parts.next()?.parse::<NonZeroU16>().ok()?.get());
            let (container_port, port) = (number()?, number()?);
            let ip = parts.next().map(|ip| ip.trim_matches(['[', ']']).parse()).transpose().ok()?;
            let is_udp = protocol == "udp";
            (is_udp || protocol == "tcp").then_some(Self { ip, port, container_port, is_udp })
        };
        parse().ok_or_else(|| {
            format!("must be like \"9000:80\" or \"0.0.0.0:53:53/udp\", not `{text}`")
        })
    }
}
