//! `[balancer.NAME]`: a target into which routes are reconciled.
//!
//! trueup runs the built-in kind itself. The others are somebody else's, and only their pools'
//! members are trueup's. A kind is a module with a [`Target`], and a variant of [`Spec`].

pub mod builtin;
mod caddy;
mod file;
mod haproxy;
mod socket;
mod spec;
mod target;
mod text_file;

use std::net::{IpAddr, SocketAddr};

use async_trait::async_trait;
use serde_json::Value;
pub use spec::{Spec, TIMEOUT};
pub use target::{Pool, PoolChange, Pools, Rule, Target, Trouble};

use super::{
    kind::{self, Claim, Kind, Outputs},
    process,
    schema::{Field, Problem},
};
use crate::{
    engine::{Call, Editor, Provider},
    model::{Address, Difference, Entry, Fields, Observation, fields},
    os::Folder,
};

pub const KIND: &str = "balancer";

/// The inputs whose change replaces the process of a built-in one.
pub const LAUNCH_FIELDS: &[&str] = &["kind", "listen", "restarts"];

pub struct Balancer(pub Folder);

#[async_trait]
impl Provider for Balancer {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    /// Only a built-in one is read. Another's entry is a group, and its routes' links are read.
    async fn read(&self, entry: &Entry, call: &Call) -> Observation {
        process::observe(&self.0, &entry.id(), call.vault).await
    }

    fn keeps_outputs(&self, _: &Fields, edits: &[Difference]) -> bool {
        edits.iter().all(|edit| !["kind", "listen", "on"].contains(&edit.field.as_str()))
    }

    fn editor(&self) -> Option<&dyn Editor> {
        None
    }
}

impl Kind for Balancer {
    fn name(&self) -> &'static str {
        KIND
    }

    fn fields(&self) -> &'static [Field] {
        spec::FIELDS
    }

    fn rules(&self, spec: &Fields) -> Vec<Problem> {
        spec::rules(&kind::own_fields(spec))
    }

    fn outputs(&self, spec: &Fields) -> Outputs {
        Outputs::Named(if is_builtin(spec) { &["listen", "port", "url"] } else { &[] })
    }

    fn hazard(&self, spec: &Fields) -> Option<Problem> {
        let is_bare = spec["kind"] == "haproxy"
            && !spec.contains_key("path")
            && spec["never_reloaded"] != true;
        is_bare.then(|| Problem::at("path", "is required, since HAProxy forgets trueup's servers at each reload and then answers 503; add the line path = \"/etc/haproxy/haproxy.cfg\", with the file that has the backend"))
    }

    fn listens(&self, spec: &Fields, _: Option<IpAddr>) -> Vec<(&'static str, SocketAddr)> {
        let listen = spec.get("listen").and_then(|it| it.as_str()?.parse::<SocketAddr>().ok());
        listen.filter(|it| it.port() != 0).map(|it| ("listen", it)).into_iter().collect()
    }

    fn claims(&self, _: &Address, spec: &Fields) -> Vec<Claim> {
        fields::parse(spec).ok().and_then(|spec: Spec| spec.claim()).into_iter().collect()
    }
}

/// Also true of a spec that does not say.
pub fn is_builtin(spec: &Fields) -> bool {
    spec.get("kind").is_none_or(|kind| kind == "builtin")
}

/// Where clients on this machine reach the balancer.
pub fn url(entry: &Entry) -> Option<&str> {
    entry.outputs.get("url").and_then(Value::as_str)
}
