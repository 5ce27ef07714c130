//! One version of a service, and one instance of that version.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::spec::{Fingerprinted, Health, Port};
use crate::{
    model::{Hash, Span, fields},
    os::launch::Program,
    providers::process::{Check, Launch, Probe},
};

const STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    #[serde(flatten)]
    pub fixed: Fingerprinted,
    #[serde(default)]
    pub health: Health,
    pub stop_signal: Option<String>,
    pub stop_timeout: Option<Span>,
}

impl Version {
    /// Unset fields are left out, so a field added by a later trueup rolls nothing.
    pub fn fingerprint(&self) -> Hash {
        Hash::of_fields(&fields::of(&self.fixed))
    }

    /// The port of the instance at `index`, where it is not chosen at its start.
    pub fn fixed_port(&self, index: u32) -> Option<u16> {
        let Some(Port::From(first)) = self.fixed.port else { return None };
        u16::try_from(u32::from(first) + index).ok()
    }

    /// Whether more is known of an instance's health than that it is alive.
    pub fn is_probed(&self) -> bool {
        self.health.command.is_some()
            || (self.fixed.port.is_some()
                && (self.health.http.is_some() || self.health.tcp != Some(false)))
    }
}

/// The inputs of an instance's entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub version: Version,
    pub port: Option<u16>,
}

impl Instance {
    pub fn endpoint(&self) -> Option<SocketAddr> {
        self.port.map(super::endpoint)
    }

    pub fn launch(&self, index: u32) -> Launch {
        let Version { fixed, health, stop_signal, stop_timeout } = &self.version;
        let mut env = fixed.env.clone();
        env.insert("INSTANCE".to_owned(), index.to_string());
        env.extend(self.port.map(|port| ("PORT".to_owned(), port.to_string())));
        let check = match (&health.command, &health.http, self.endpoint()) {
            (Some(command), ..) => Some(Check::Command(command.argv())),
            (_, Some(path), Some(endpoint)) => Some(Check::Http(format!(
                "http://{endpoint}/{}",
                path.strip_prefix('/').unwrap_or(path)
            ))),
            (_, _, endpoint) => endpoint.filter(|_| self.version.is_probed()).map(Check::Tcp),
        };
        let probe = |check| Probe {
            check,
            interval: health.interval.0,
            timeout: health.timeout.0,
            failures: health.failures,
        };
        Launch {
            program: Program {
                argv: fixed.command.argv(),
                dir: fixed.dir.clone().unwrap_or_else(|| ".".into()),
                env,
            },
            listen: self.endpoint(),
            probe: check.map(probe),
            stop_signal: stop_signal.clone().unwrap_or_else(|| "TERM".to_owned()),
            stop_timeout: stop_timeout.map_or(STOP_TIMEOUT, |span| span.0),
        }
    }
}
