//! `[route.NAME]`: keeps a service's healthy instances in a pool on each of the route's balancers.
//!
//! The route's own entry is only a group. The resources are its [`RouteBinding`]s, one per
//! balancer.

mod binding;
pub mod certificates;
mod schema;
mod spec;

use std::net::{IpAddr, SocketAddr};

use async_trait::async_trait;
use serde_json::json;

pub use self::{
    binding::{INHERITED, RouteBinding, WEIGHTED, is_weighted, owned},
    spec::Spec,
};
use super::{
    KindStatus, balancer,
    condition::Condition,
    kind::{self, Claim, Kind, Outputs},
    service,
};
use crate::{
    drivers::balancer::Rule,
    engine::{Call, Editor, Provider, within},
    model::{Address, Difference, Entry, Fields, Observation, Record, fields},
    os::Folder,
    schema::{Problem, Schema},
    store::State,
};

pub const KIND: &str = "route";
/// The field that `pause` sets, and its value.
pub const PAUSED: (&str, &str) = ("state", "paused");

pub fn is_paused(spec: &Fields) -> bool {
    spec[PAUSED.0] == PAUSED.1
}

pub fn is_in_maintenance(spec: &Fields) -> bool {
    spec.get("maintenance").is_some_and(|it| it != false)
}

/// Describes what a route with no service does.
pub fn instead_of_service(spec: &Fields) -> Option<String> {
    let files = spec["files"].as_str().map(|folder| format!("files in {folder}"));
    files.or_else(|| Some(format!("redirect to {}", spec["redirect"].as_str()?)))
}

/// Returns the balancers that a route's spec lists.
pub fn balancers(spec: &Fields) -> impl Iterator<Item = Address> {
    let names = spec["balancers"].as_array().into_iter().flatten();
    names.filter_map(|name| Address::new(balancer::KIND, name.as_str()?).ok())
}

/// Returns the addresses of the route's bindings, such as `route.shop[edge-a]`.
pub fn bindings(route: &Record) -> impl Iterator<Item = Address> {
    let names = route.spec.get("balancers").and_then(serde_json::Value::as_array);
    names.into_iter().flatten().filter_map(|name| Some(route.address.with_part(name.as_str()?)))
}

/// Returns the service that a route sends its traffic to.
pub fn service_of(route: &Record) -> Option<Address> {
    Address::new(service::KIND, route.spec.get("service")?.as_str()?).ok()
}

/// Returns the balancer of a route binding.
pub fn balancer_of(binding: &Address) -> Option<Address> {
    Address::new(balancer::KIND, binding.part()?).ok()
}

pub fn has_no_targets(record: &Record) -> bool {
    record.address.kind() == KIND && bindings(record).next().is_none()
}

pub struct Route(pub Folder);

#[async_trait]
impl Provider for Route {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    async fn read(&self, entry: &Entry, _: &Call) -> Observation {
        let read = async {
            let binding: RouteBinding = fields::parse(&entry.inputs)?;
            let found = binding.driver(&self.0, &entry.address).read(&binding.pool).await?;
            let shown = |rule: Option<&Rule>, members| {
                fields::of(&json!({ "rule": rule, "members": members }))
            };
            let applied = shown(binding.rule.as_ref(), binding.members.clone());
            let drift: Vec<Difference> = fields::diff(
                &applied,
                &shown(found.rule.as_ref(), &found.serving & &binding.members),
            );
            Ok::<_, String>(Observation::present(drift, Fields::new()))
        };
        within(balancer::TIMEOUT, read).await.flatten().unwrap_or_else(Observation::unknown)
    }

    fn keeps_outputs(&self, inputs: &Fields, edits: &[Difference]) -> bool {
        let moves = |field: &str| {
            fields::is_among(field, &["path", "balancers", "tls", "listen"])
                || (field == "host" && inputs.contains_key("tls"))
        };
        !edits.iter().any(|edit| moves(&edit.field))
    }

    fn editor(&self) -> Option<&dyn Editor> {
        None
    }
}

impl Kind for Route {
    fn name(&self) -> &str {
        KIND
    }

    fn schema(&self) -> &Schema {
        &schema::SCHEMA
    }

    fn validate(&self, spec: &Fields) -> Vec<Problem> {
        schema::rules(spec)
    }

    fn unsafe_setting(&self, spec: &Fields) -> Option<Problem> {
        let is_pattern = spec["path"].as_str().is_some_and(|path| path.ends_with("/*"));
        is_pattern
            .then(|| Problem::at("path", "matches everything below it already; leave out the *"))
    }

    fn outputs(&self, _: &Fields) -> Outputs {
        Outputs::named(&["url"])
    }

    fn claims(&self, address: &Address, spec: &Fields) -> Vec<Claim> {
        let Ok(spec) = fields::parse::<Spec>(spec) else { return Vec::new() };
        let pool = spec.pool(address);
        spec.balancers
            .iter()
            .map(|name| ("pool".to_owned(), format!("the pool {pool} on {name}")))
            .collect()
    }

    /// Only a built-in balancer routes by host and path, so only there is the path claimed.
    fn claims_on(
        &self,
        (_, spec): (&Address, &Fields),
        other: &Address,
        theirs: &Fields,
    ) -> Vec<Claim> {
        let is_routed = |spec: &Spec| {
            other.kind() == balancer::KIND && spec.uses(other) && balancer::is_builtin(theirs)
        };
        let Some(rule) = fields::parse(spec).ok().filter(is_routed).map(|it| it.rule()) else {
            return Vec::new();
        };
        let claim =
            |host| ("path".to_owned(), format!("the path {host}{} on {}", rule.path, other.name()));
        rule.hosts_or_any().filter(|_| rule.listen.is_none()).map(claim).collect()
    }

    fn listens(&self, spec: &Fields, _: Option<IpAddr>) -> Vec<(&'static str, SocketAddr)> {
        let listen = spec["listen"].as_str().and_then(|it| it.parse().ok());
        listen.map(|it| ("listen", it)).into_iter().collect()
    }

    fn status(&self, state: &State, address: &Address) -> Option<KindStatus> {
        let record = state.records.get(address)?;
        let condition = has_no_targets(record).then_some(Condition::NoTargets);
        Some(KindStatus { condition, ..certificates::status(&self.0, state, record) })
    }

    fn has_home(&self) -> bool {
        true
    }

    fn incompatibility(
        &self,
        (spec, field): (&Fields, &str),
        other: &Address,
        theirs: &Fields,
    ) -> Option<String> {
        match field {
            "service" if !theirs.contains_key("port") => {
                Some(format!("{other} has no `port` to route to"))
            }
            "balancers" => schema::unsupported_by(spec, other, theirs),
            _ => None,
        }
    }
}
