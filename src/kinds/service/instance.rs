//! One instance of a version, and how it is launched.

use std::net::{Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::version::Version;
use crate::{
    logs,
    model::Span,
    os::launch::Program,
    runtime::{
        command::CommandLine,
        container_spec::Container,
        limits::bytes,
        process::{Check, Launch, PreStart, Probe, Reload, STOP_SIGNAL, STOP_TIMEOUT},
        spec::Health,
    },
};

/// The inputs of an instance's entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub version: Version,
    pub port: Option<u16>,
}

impl Version {
    /// Returns whether the instance at `index` runs this version.
    pub fn is_run_by(&self, instance: &Instance, index: u32) -> bool {
        self.fixed == instance.version.fixed
            && self.restarts.at(index) == instance.version.restarts.all
    }
}

impl Instance {
    pub fn endpoint(&self) -> Option<SocketAddr> {
        self.port.map(|port| (self.version.ip(), port).into())
    }

    /// Returns the port that the program listens on.
    fn own_port(&self) -> Option<u16> {
        self.version.fixed.container.port.or(self.port)
    }

    /// Returns the address to check. In a container, the unspecified address stands for a port that
    /// is not published.
    fn checked_endpoint(&self) -> Option<SocketAddr> {
        let version = &self.version;
        let port = version.health.port.or(self.own_port())?;
        if version.image().is_none() || version.fixed.container.settings().network.is_some() {
            return Some((version.ip(), port).into());
        }
        let published = self.endpoint().filter(|_| Some(port) == self.own_port());
        published.or(Some((Ipv4Addr::UNSPECIFIED, port).into()))
    }

    fn probe(&self) -> Option<Probe> {
        let (version, health) = (&self.version, &self.version.health);
        let of_image = version.image_check();
        let command = health.command.as_ref().map(CommandLine::argv);
        let command = command.or(of_image.map(|it| it.command.clone()));
        let check = match (command, &health.http, self.checked_endpoint()) {
            (Some(argv), ..) => Check::Command(argv),
            (_, Some(path), Some(endpoint)) => {
                Check::Http(format!("http://{endpoint}/{}", path.strip_prefix('/').unwrap_or(path)))
            }
            (_, _, endpoint) => Check::Tcp(endpoint.filter(|_| version.is_probed())?),
        };
        let usual = Health::default();
        let choose = |own: Span, usual: Span, of_image: Option<Span>| {
            of_image.filter(|_| own == usual).unwrap_or(own).0
        };
        Some(Probe {
            check,
            headers: health.headers.clone(),
            interval: choose(health.interval, usual.interval, of_image.map(|it| it.interval)),
            timeout: choose(health.timeout, usual.timeout, of_image.map(|it| it.timeout)),
            failures: health.failures,
            grace: version.grace(),
            restart_after: health.restart.after(),
        })
    }

    pub fn launch(&self, index: u32) -> Launch {
        let Version { fixed, stop_signal, stop_timeout, log_limit, reloading, .. } = &self.version;
        let image = self.version.image();
        let mut env = fixed.env.clone();
        env.entry("INSTANCE".to_owned()).or_insert(index.to_string());
        if let Some(port) = self.own_port() {
            env.entry("PORT".to_owned()).or_insert(port.to_string());
        }
        if let Some(ip) = fixed.address {
            let has_own_network = image.is_some() && fixed.container.settings().network.is_none();
            let ip = if has_own_network { Ipv4Addr::UNSPECIFIED.into() } else { ip };
            env.entry("HOST".to_owned()).or_insert(ip.to_string());
        }
        let stop_signal = stop_signal.as_ref().or(image.and_then(|it| it.stop_signal.as_ref()));
        Launch {
            container: image.map(|_| Container { ip: fixed.address, ..fixed.container.clone() }),
            program: Program {
                argv: fixed.command.iter().flat_map(CommandLine::argv).collect(),
                dir: fixed.dir.clone().unwrap_or_else(|| ".".into()),
                env,
                user: fixed.user.clone(),
                part_of: None,
                limits: fixed.limits.parsed(),
                may_use_low_ports: self
                    .port
                    .is_some_and(|it| it < crate::os::port::FIRST_UNPRIVILEGED),
            },
            pre_start: (fixed.pre_start.as_ref()).map(|command| PreStart {
                argv: command.argv(),
                timeout: self.version.start_timeout(),
            }),
            reload: reloading
                .token()
                .map(|token| Reload { signal: reloading.signal().to_owned(), token }),
            listen: self.endpoint(),
            also_listens: None,
            takes_over: false,
            probe: self.probe(),
            stop_signal: stop_signal.cloned().unwrap_or_else(|| STOP_SIGNAL.to_owned()),
            stop_timeout: stop_timeout.map_or(STOP_TIMEOUT, |span| span.0),
            env_file: self.version.env_file(),
            log_limit: log_limit.as_deref().and_then(bytes).unwrap_or(logs::LIMIT),
        }
    }
}
