//! `[balancer.NAME]`: a load balancer into which routes are reconciled.
//!
//! trueup runs the built-in kind itself. For the other kinds it manages only pool members. To add a
//! kind, write a module that implements [`BalancerDriver`] and add a variant to [`Spec`].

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

/// The inputs that restart a built-in balancer's process when they change.
pub const LAUNCH_FIELDS: &[&str] = &["kind", "listen", "restarts"];

pub struct Balancer(pub Folder);

#[async_trait]
impl Provider for Balancer {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    /// Observes a built-in balancer's process. An external balancer's entry is only a group; its
    /// route bindings are read instead.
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
        is_bare.then(|| Problem::at("path", "is required, because HAProxy drops trueup's servers on every reload and then returns 503; set it to the file that defines the backend, like path = \"/etc/haproxy/haproxy.cfg\""))
    }

    fn listens(&self, spec: &Fields, _: Option<IpAddr>) -> Vec<(&'static str, SocketAddr)> {
        let listen = spec.get("listen").and_then(|it| it.as_str()?.parse::<SocketAddr>().ok());
        listen.filter(|it| it.port() != 0).map(|it| ("listen", it)).into_iter().collect()
    }

    fn claims(&self, _: &Address, spec: &Fields) -> Vec<Claim> {
        fields::parse(spec).ok().and_then(|spec: Spec| spec.claim()).into_iter().collect()
    }
}

/// Returns whether the spec is for a built-in balancer, which is assumed if `kind` is unset.
pub fn is_builtin(spec: &Fields) -> bool {
    spec.get("kind").is_none_or(|kind| kind == "builtin")
}

/// Returns the URL at which clients on this machine reach the balancer.
pub fn url(entry: &Entry) -> Option<&str> {
    entry.outputs.get("url").and_then(Value::as_str)
}
