//! Keeps one environment from taking a file, port, pool or document of another.
//!
//! Environments often run on different machines with the same paths and ports. So what is on one
//! machine counts only if the other environment has been applied in this folder.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use serde_json::json;

use super::{batch::Changes, edit};
use crate::{
    kinds::{Kinds, balancer, file, host, http, resource, route, script, var},
    manifest::Manifest,
    model::{
        Address, Fields, Hash, Place, Record, fields,
        template::{self, Reference},
        text,
    },
    ops::stack::{
        Stack,
        error::Result,
        source::{Location, Source},
    },
    os::Folder,
    schema::Problem,
    store::{Range, Sqlite, State, keys},
};

/// Specs with their variables filled in.
type Specs = BTreeMap<Address, Fields>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Resource {
    name: String,
    /// Whether the name means something else on each machine.
    is_local: bool,
}

/// Each resource with the record and the field that name it.
type Resources = BTreeMap<Resource, (Address, String)>;

/// Refuses changes that give this environment something new that another one has.
pub async fn check(stack: &Stack, state: &State, changes: &Changes) -> Result<()> {
    let others = others_of(&stack.folder);
    if others.is_empty() {
        return Ok(());
    }
    let stored = || state.records.values().map(|record| &record.value);
    let kept = stored().filter(|record| !changes.contains_key(&record.address));
    let before = resources(&stack.folder, &stack.kinds, &of_records(stored()));
    let mut added =
        resources(&stack.folder, &stack.kinds, &of_records(kept.chain(changes.values().flatten())));
    added.retain(|resource, _| !before.contains_key(resource));
    let mut problems = Vec::new();
    for other in others.iter().filter(|_| !added.is_empty()) {
        let is_embedded =
            Source::declared(other.clone()).locate().is_ok_and(|it| it == Location::Embedded);
        let mut theirs = declared(other, &stack.kinds, !is_embedded && other.state().exists());
        if is_embedded && Sqlite::exists_in(&other.state()) {
            let store = Sqlite::open(&other.state()).await?;
            let applied = State::load(&store, &[Range::prefix(keys::RECORDS)]).await?.records;
            theirs.extend(resources(
                &stack.folder,
                &stack.kinds,
                &of_records(applied.values().map(|it| &it.value)),
            ));
        }
        problems.extend(conflicts(&added, other, &theirs));
    }
    edit::refuse(problems)
}

/// Returns what the manifest shares with that of another environment, wherever the two run.
pub fn declared_conflicts(
    folder: &Folder,
    kinds: &Kinds,
    manifest: &Manifest,
) -> Vec<(Address, Problem)> {
    let others = others_of(folder);
    if others.is_empty() {
        return Vec::new();
    }
    let ours = resources(folder, kinds, &of_manifest(manifest));
    others
        .iter()
        .flat_map(|other| conflicts(&ours, other, &declared(other, kinds, false)))
        .collect()
}

/// Returns the other environments. The default one and a named one count for each other only where
/// they have been applied: the manifest may be just a base, and `trueup.old.toml` just a copy.
fn others_of(folder: &Folder) -> Vec<Folder> {
    let mut others = folder.other_environments();
    others.retain(|other| {
        other.environment().and(folder.environment()).is_some() || other.state().exists()
    });
    others
}

fn conflicts(ours: &Resources, other: &Folder, theirs: &Resources) -> Vec<(Address, Problem)> {
    let (environment, mut reported) = (text::environment(other.environment()), BTreeSet::new());
    let conflict = |(resource, (address, field)): (&Resource, &(Address, String))| {
        let (owner, _) = theirs.get(resource).filter(|_| reported.insert(address.clone()))?;
        let why = format!("{} already belongs to {owner} in {environment}", resource.name);
        Some((address.clone(), Problem::at(field, why)))
    };
    ours.iter().filter_map(conflict).collect()
}

fn declared(folder: &Folder, kinds: &Kinds, with_local: bool) -> Resources {
    let specs = Manifest::load(folder, kinds).map(|it| of_manifest(&it)).unwrap_or_default();
    let mut all = resources(folder, kinds, &specs);
    all.retain(|resource, _| with_local || !resource.is_local);
    all
}

fn of_records<'a>(records: impl Iterator<Item = &'a Record>) -> Specs {
    records.map(|it| (it.address.clone(), with_vars(&it.spec, &it.vars))).collect()
}

fn of_manifest(manifest: &Manifest) -> Specs {
    let values = var::values(manifest.specs.iter().map(|(at, it)| (at, &it.spec)));
    manifest.specs.iter().map(|(at, it)| (at.clone(), with_vars(&it.spec, &values))).collect()
}

fn with_vars(spec: &Fields, values: &var::Values) -> Fields {
    let lookup = |reference: &Reference| match reference {
        Reference::Var(address) => values.get(address.name()).cloned(),
        _ => None,
    };
    template::fill_plain(spec, |it| lookup(it).unwrap_or_else(|| it.to_string()))
        .unwrap_or_else(|_| spec.clone())
}

fn resources(folder: &Folder, kinds: &Kinds, specs: &Specs) -> Resources {
    let mut all = Resources::new();
    for (address, spec) in specs {
        let Some(kind) = kinds.get(address.kind()) else { continue };
        let mut add = |field: &str, name: String, is_local: bool, host: Option<IpAddr>| {
            let remote = host.filter(|ip| is_local && !ip.is_loopback());
            let resource = match remote {
                Some(ip) => Resource { name: format!("{name} on {ip}"), is_local: false },
                None => Resource { name, is_local },
            };
            // What depends on a secret or an output differs from one environment to the next.
            if !template::is_template(&resource.name) {
                all.insert(resource, (address.clone(), field.to_owned()));
            }
        };
        // A route listens wherever its balancers are.
        let balancers = route_balancers(specs, address, spec);
        let owners = if balancers.is_empty() { vec![spec] } else { balancers };
        for host in owners.into_iter().flat_map(|owner| hosts(specs, owner)) {
            for (field, listen) in kind.listens(spec, host) {
                add(field, format!("port {}", listen.port()), true, host);
            }
            match address.kind() {
                file::KIND if host.is_none() && !kind.claims(address, spec).is_empty() => {
                    let path = folder.resolve(spec["path"].as_str().unwrap_or_default());
                    let shown = path.strip_prefix(folder.root()).unwrap_or(&path).display();
                    add("path", format!("the file {shown}"), true, None);
                }
                file::KIND | http::KIND => {
                    for (field, name) in kind.claims(address, spec) {
                        let is_local = address.kind() == file::KIND || !is_remote(&name);
                        add(&field, name, is_local, host);
                    }
                }
                resource::KIND => {
                    let provider = resource::spec::provider_of(spec).and_then(|it| specs.get(&it));
                    let config = provider
                        .map(|it| &it["config"])
                        .filter(|it| !it.to_string().contains("${{"));
                    for ((field, name), config) in
                        kind.claims(address, spec).into_iter().zip(config)
                    {
                        let hash = Hash::of_bytes(config.to_string().as_bytes());
                        add(
                            &field,
                            format!("{name} with this configuration ({hash:.8})"),
                            true,
                            None,
                        );
                    }
                }
                script::KIND if !fields::mention(spec, "${{") => {
                    let same =
                        json!({ "of": [spec["create"], spec["inputs"], spec["env"], spec["dir"]] });
                    let hash = Hash::of_fields(&fields::of(&same));
                    add(
                        "inputs",
                        format!("the resource of this script with these inputs ({hash:.8})"),
                        true,
                        host,
                    );
                }
                _ => {}
            }
        }
        for theirs in route_balancers(specs, address, spec) {
            let Ok(parsed) = fields::parse::<balancer::Spec>(theirs) else { continue };
            let Some((field, place)) = parsed.place() else { continue };
            let pool = spec["pool"].as_str().unwrap_or(address.name());
            let name = match field {
                "path" => format!("the file {}", place.replace("{pool}", pool)),
                _ => format!("the pool {pool} of the balancer at {place}"),
            };
            for host in hosts(specs, theirs) {
                add("pool", name.clone(), !is_remote(place), host);
            }
        }
    }
    all
}

/// Returns the address of each host that the spec names, or a single `None` for this machine.
fn hosts(specs: &Specs, spec: &Fields) -> Vec<Option<IpAddr>> {
    let named = Place::named_in(spec);
    let hosts = named
        .iter()
        .filter_map(|place| host::address(specs.get(place.address()).filter(|_| place.is_host())?));
    hosts.map(Some).chain(named.is_empty().then_some(None)).collect()
}

fn route_balancers<'a>(specs: &'a Specs, address: &Address, spec: &Fields) -> Vec<&'a Fields> {
    let addresses = route::balancers(spec).filter(|_| address.kind() == route::KIND);
    addresses.filter_map(|address| specs.get(&address)).collect()
}

/// Whether a URL, a `HOST:PORT` or a path leads to another machine.
fn is_remote(place: &str) -> bool {
    let url = match place {
        _ if place.contains("://") => place.to_owned(),
        _ if place.contains(':') && !place.contains('/') => format!("http://{place}"),
        _ => return false,
    };
    let host = reqwest::Url::parse(&url).ok().and_then(|url| url.host_str().map(str::to_owned));
    host.is_some_and(|host| {
        let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host != "localhost" && !ip.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
    })
}
