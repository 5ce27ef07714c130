//! `metrics = "IP:PORT"`: where the agent serves its figures to Prometheus. The manifest's line
//! becomes the record `metrics.prometheus`, which is placed on every host.

use std::{
    net::{IpAddr, SocketAddr},
    sync::LazyLock,
};

use async_trait::async_trait;
use serde_json::Value;

use super::{
    balancer,
    kind::{self, Kind},
};
use crate::{
    engine::{Call, Editor, Provider},
    model::{Entry, Fields, Observation},
    schema::{BaseType, Schema, Shape, required},
};

pub const KIND: &str = "metrics";
pub const NAME: &str = "prometheus";
pub const LISTEN: &str = "listen";

static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    let fixed_port = |value: &Value| match balancer::listen(value)? {
        Value::String(text) if text.ends_with(":0") => Err("must have a port other than 0".into()),
        listen => Ok(listen),
    };
    kind::schema([
        required(
            LISTEN,
            "The IP address and port at which Prometheus reads /metrics.",
            Shape::custom(BaseType::Text, fixed_port),
        ),
        kind::on_hosts(),
    ])
});

/// Returns the address to listen on. On a host, a wildcard stands for the host's own address.
pub fn listen(spec: &Fields, host: Option<IpAddr>) -> Option<SocketAddr> {
    let given: SocketAddr = spec.get(LISTEN)?.as_str()?.parse().ok()?;
    Some(host.filter(|_| given.ip().is_unspecified()).map_or(given, |ip| (ip, given.port()).into()))
}

pub struct Metrics;

#[async_trait]
impl Provider for Metrics {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    /// Its entry is only a group, which is never read.
    async fn read(&self, _: &Entry, _: &Call) -> Observation {
        Observation::present(Vec::new(), Fields::new())
    }

    fn editor(&self) -> Option<&dyn Editor> {
        None
    }
}

impl Kind for Metrics {
    fn name(&self) -> &str {
        KIND
    }

    fn schema(&self) -> &Schema {
        &SCHEMA
    }

    fn needs_agent(&self, _: &Fields) -> bool {
        true
    }

    fn listens(&self, spec: &Fields, host: Option<IpAddr>) -> Vec<(&'static str, SocketAddr)> {
        listen(spec, host).map(|listen| (LISTEN, listen)).into_iter().collect()
    }
}
