//! `[route.NAME]`: keeps a service's healthy instances in a pool on each of the route's balancers.
//!
//! The route's own entry is only a group. The resources are its [`RouteBinding`]s, one per
//! balancer.

use std::{sync::LazyLock, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    KindStatus, balancer,
    condition::Condition,
    kind::{self, Claim, Kind, Outputs},
    service,
};
use crate::{
    drivers::balancer::{BalancerDriver, Pool, PoolChange, Rule, weights::Weights},
    engine::{Call, Editor, Provider, within},
    model::{Address, Difference, Endpoints, Entry, Fields, Observation, Record, Span, fields},
    os::Folder,
    schema::{BaseType, Problem, Schema, Shape, optional, required},
    store::State,
};

pub const KIND: &str = "route";

static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    kind::schema([
        required(
            "service",
            "The service whose healthy instances are the pool's members.",
            Shape::Address(Some(service::KIND.to_owned())),
        ),
        required(
            "balancers",
            "The balancers that send traffic to the service.",
            Shape::list(Shape::Address(Some(balancer::KIND.to_owned()))),
        ),
        optional(
            "pool",
            "The name of the pool on each balancer. Defaults to the route's name.",
            Shape::custom(BaseType::Text, |value| {
                plain(value, "_-.:", "letters, digits and _ - . :").map(Value::from)
            }),
        ),
        optional(
            "host",
            "Built-in balancers only: the request host to match.",
            Shape::custom(BaseType::Text, |value| {
                Ok(plain(value, "_-.", "a host name, without a port")?.to_lowercase().into())
            }),
        ),
        optional(
            "path",
            "Built-in balancers only: the request path prefix to match.",
            Shape::custom(BaseType::Text, |value| match value.as_str() {
                Some(path)
                    if path.starts_with('/')
                        && path
                            .bytes()
                            .all(|byte| byte.is_ascii_graphic() && !b"?#${".contains(&byte)) =>
                {
                    Ok(format!("/{}", path.trim_matches('/')).into())
                }
                _ => Err(format!("must be a plain path that starts with /, not {value}")),
            }),
        ),
        optional(
            "drain_timeout",
            "The maximum time to wait for requests to finish before an instance is stopped.",
            Shape::Delay,
        ),
        optional(
            "reply_timeout",
            "Built-in balancers only: the maximum time to wait for a response to start.",
            Shape::Duration,
        ),
    ])
});

fn plain<'a>(value: &'a Value, marks: &str, wanted: &str) -> Result<&'a str, String> {
    let fits = |text: &&str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    value.as_str().filter(fits).ok_or_else(|| format!("must be {wanted}, not {value}"))
}

#[derive(Clone, Debug, Deserialize)]
pub struct Spec {
    pub service: String,
    pub balancers: Vec<String>,
    pool: Option<String>,
    host: Option<String>,
    path: Option<String>,
    drain_timeout: Option<Span>,
    reply_timeout: Option<Span>,
}

impl Spec {
    pub fn rule(&self) -> Rule {
        Rule {
            host: self.host.clone(),
            path: self.path.clone().unwrap_or_else(|| "/".to_owned()),
            reply_timeout: self.reply_timeout,
            ..Rule::default()
        }
    }

    /// Returns whether `other` is the route's service or one of its balancers.
    pub fn uses(&self, other: &Address) -> bool {
        match other.kind() {
            service::KIND => other.name() == self.service,
            balancer::KIND => self.balancers.iter().any(|name| name == other.name()),
            _ => false,
        }
    }

    pub fn pool(&self, route: &Address) -> String {
        self.pool.clone().unwrap_or_else(|| route.name().to_owned())
    }

    pub fn binding(
        &self,
        folder: &Folder,
        at: &Address,
        balancer: balancer::Spec,
        members: Endpoints,
    ) -> RouteBinding {
        let drain_timeout = self.drain_timeout.unwrap_or(Span::seconds(30));
        let rule = match &balancer {
            balancer::Spec::Builtin { trusted_proxies, access_log, .. } => Some(Rule {
                trusted_proxies: trusted_proxies.clone(),
                access_log: *access_log,
                ..self.rule()
            }),
            _ => None,
        };
        RouteBinding {
            rule,
            on: balancer.identity(folder, at.part().unwrap_or_default()),
            balancer,
            service: self.service.clone(),
            pool: self.pool(at),
            drain_timeout,
            members,
            weights: Weights::new(),
        }
    }
}

/// The inputs of a route on one balancer. The balancer's name is the part in the entry's address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RouteBinding {
    pub balancer: balancer::Spec,
    /// The balancer's identity.
    #[serde(default)]
    pub on: String,
    pub service: String,
    pub pool: String,
    pub rule: Option<Rule>,
    pub drain_timeout: Span,
    /// Members are recorded here before they are added. A route never removes any other member.
    pub members: Endpoints,
    /// Set while some of the members are canaries.
    #[serde(default, skip_serializing_if = "Weights::is_empty")]
    pub weights: Weights,
}

impl RouteBinding {
    pub fn recorded(entry: &Entry) -> Option<Self> {
        fields::parse(&entry.inputs).ok()
    }

    pub fn driver(&self, folder: &Folder, address: &Address) -> Box<dyn BalancerDriver> {
        self.balancer.driver(folder, address.part().unwrap_or_default())
    }

    /// Returns whether both use the same pool on the same balancer.
    pub fn shares_pool(&self, other: &Self) -> bool {
        (&self.on, &self.pool) == (&other.on, &other.pool)
    }

    /// Returns how long a removed member counts as busy, regardless of what its balancer reports.
    pub fn fixed_drain_wait(&self) -> Duration {
        let wait = self.balancer.drain_wait().min(self.drain_timeout.0);
        if self.balancer.reloads() { wait } else { Duration::ZERO }
    }

    /// Returns the maximum time that stopping an instance waits for this binding. It allows for the
    /// reload that precedes a fixed drain wait, so that the wait does not cause a timeout warning.
    pub fn drain_limit(&self) -> Duration {
        let reload = if self.balancer.reloads() { Duration::from_secs(1) } else { Duration::ZERO };
        self.drain_timeout.0.max(self.fixed_drain_wait() + reload)
    }

    /// Returns the change, if any, that gives `found` this binding's members and removes all other
    /// `owned` ones.
    pub fn change(&self, found: &Pool, owned: &Endpoints) -> Option<PoolChange> {
        let add = &self.members - &found.serving;
        let drain = &(&(&found.serving | &found.partial) & owned) - &self.members;
        let is_misweighted = |member| {
            self.weights.get(member).is_some_and(|it| found.weights.get(member) != Some(it))
        };
        let needed = !add.is_empty()
            || !drain.is_empty()
            || found.rule != self.rule
            || self.members.iter().any(is_misweighted);
        let weights = Some(self.weights.clone()).filter(|it| !it.is_empty());
        needed.then(|| PoolChange { rule: self.rule.clone(), add, drain, weights })
    }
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

/// The key under which a binding's entry keeps the members of a step whose outcome is unknown.
pub const INHERITED: &str = "inherited";

/// The key under which a binding's entry notes that its pool may have weights.
pub const WEIGHTED: &str = "weighted";

/// Returns whether the binding at `address` may have set weights, and not yet removed them.
pub fn is_weighted(state: &State, address: &Address) -> bool {
    state
        .copies(address)
        .any(|it| it.inputs.contains_key("weights") || it.private.contains_key(WEIGHTED))
}

/// Returns every member that the binding at `address` may have added, and therefore may remove.
pub fn owned(state: &State, address: &Address) -> Endpoints {
    let sets = state
        .copies(address)
        .flat_map(|copy| [copy.inputs.get("members"), copy.private.get(INHERITED)]);
    sets.flatten().filter_map(|set| Endpoints::deserialize(set).ok()).flatten().collect()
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

    fn keeps_outputs(&self, _: &Fields, edits: &[Difference]) -> bool {
        edits.iter().all(|edit| !["path", "balancers"].contains(&edit.field.as_str()))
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
        &SCHEMA
    }

    fn validate(&self, spec: &Fields) -> Vec<Problem> {
        let names = fields::parse::<Spec>(spec).map(|spec| spec.balancers).unwrap_or_default();
        let twice = names.iter().enumerate().find(|&(at, name)| names[..at].contains(name));
        twice
            .map(|(_, name)| Problem::at("balancers", format!("lists {name} twice")))
            .into_iter()
            .collect()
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
    ) -> Option<Claim> {
        let spec = fields::parse::<Spec>(spec).ok()?;
        let Rule { host, path, .. } = spec.rule();
        (other.kind() == balancer::KIND && spec.uses(other) && balancer::is_builtin(theirs)).then(
            || {
                (
                    "path".to_owned(),
                    format!("the path {}{path} on {}", host.unwrap_or_default(), other.name()),
                )
            },
        )
    }

    fn status(&self, state: &State, address: &Address) -> Option<KindStatus> {
        let condition = has_no_targets(state.records.get(address)?).then_some(Condition::NoTargets);
        Some(KindStatus { condition, ..KindStatus::default() })
    }

    fn has_home(&self) -> bool {
        true
    }

    fn incompatibility(
        &self,
        (_, field): (&Fields, &str),
        other: &Address,
        theirs: &Fields,
    ) -> Option<String> {
        (field == "service" && !theirs.contains_key("port"))
            .then(|| format!("{other} has no `port` to route to"))
    }
}
