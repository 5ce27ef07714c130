//! Reconciles one route: computes each balancer's desired members, and reports the combined status.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::json;

use super::{
    links::{Departures, Standing, Wish},
    members,
    pass::{Pass, Tending},
};
use crate::{
    engine::{Limits, resolve},
    kinds::{
        balancer, placement,
        route::{self, Link, Spec},
        service,
    },
    model::{Address, Endpoints, Entry, Phase, ProcessState, Record, StepStatus, fields},
    store::State,
};

/// How long a balancer that reloads waits for more instances, so as to add them all in one write.
const GATHER_FOR: Duration = Duration::from_secs(1);

pub fn tend(pass: &mut Pass, address: &Address, tending: &mut Tending) {
    let state = pass.state;
    let record = state.records.get(address);
    let spec = record.and_then(|record| fields::parse::<Spec>(&record.spec).ok());
    let mut group = pass.group(address);
    if record.is_some() && state.entry(address).is_none() {
        return pass.save(tending, &group);
    }
    if follow_balancers(pass, address, tending) {
        return pass.links.keep_all_of(address);
    }
    // A blocked route keeps its existing bindings up to date, but creates and removes none.
    let frozen = match record.zip(spec.as_ref()) {
        Some((record, spec)) => {
            pass.unmet(record.dependencies.iter().filter(|need| !spec.uses(need)))
        }
        None => pass.dependent(address).or_else(|| pass.unmet(successors(pass, address))),
    };
    let unmet = frozen.clone().or_else(|| pass.unmet(&record?.dependencies));
    let wanted = spec
        .as_ref()
        .filter(|_| frozen.is_none())
        .map(|spec| wanted(pass, address, spec))
        .unwrap_or_default();
    // An old binding also stays until all its replacements are ready.
    let is_due_here =
        |at: &Address| placement::of_link(state, at).is_none_or(|it| it == pass.place);
    let is_made = |at| {
        let place = placement::of_link(state, at);
        state.copies(at).any(|copy| copy.step.is_none() && Some(copy.place()) == place)
    };
    let are_made = wanted.keys().all(is_made);
    let stays = |at| (unmet.is_some() || !are_made) && is_due_here(at);
    let old = (state.parts(address).filter(|entry| entry.place() == pass.place)).map(|entry| {
        (entry.address.clone(), Link::recorded(entry).filter(|_| stays(&entry.address)))
    });
    let own = wanted.iter().filter(|(at, _)| is_due_here(at));
    let links: BTreeMap<_, _> =
        old.chain(own.map(|(at, link)| (at.clone(), Some(link.clone())))).collect();

    let (mut pending, mut errors) = (false, Vec::new());
    for (at, link) in links {
        let matters = link.is_none() || wanted.contains_key(&at);
        // A balancer that moved from another host does not bring its bindings along.
        let standing = wish(pass, &at, link)
            .filter(|_| state.copies(&at).all(|copy| copy.place() == pass.place))
            .map_or(Standing::Pending, |wish| pass.links.want(state, &at, wish));
        match standing {
            Standing::Pending if matters => pending = true,
            Standing::Failed(error) if matters => {
                errors.push(format!("{}: {error}", at.part().unwrap_or_default()));
            }
            _ => {}
        }
    }
    let service = spec.as_ref().and_then(|spec| Address::new(service::KIND, &spec.service).ok());
    let places = service.and_then(|at| Some(state.records.get(&at)?.places())).unwrap_or_default();
    if let Some(far) =
        places.iter().find(|it| !wanted.is_empty() && members::is_out_of_reach(pass, it))
    {
        errors.push(format!("its service runs on {far}, which has no network address; set `on` for both the service and the balancer"));
    }
    match (record, unmet) {
        _ if pending => {}
        _ if !errors.is_empty() => tending.stand((Phase::Failed, errors.join("; "))),
        // A service's rollout does not affect the status of a route that is already applied.
        (Some(record), Some(_)) if record.is_applied_in(&group) => {
            tending.phase = Phase::Settled;
        }
        (_, Some(obstacle)) => tending.stand(obstacle),
        (None, None) => pass.dissolve(tending, address),
        // The agent that creates the last binding marks the route as applied.
        (Some(_), None) if !are_made => tending.phase = Phase::Settled,
        (Some(record), None) => match pass.inputs(record) {
            Err(obstacle) => tending.stand(obstacle),
            Ok(inputs) => {
                pass.fulfil(&mut group, record, inputs);
                let url = spec.and_then(|spec| url(pass, &spec));
                group.outputs = fields::of(&url.map(|url| json!({ "url": url })));
                tending.phase = Phase::Settled;
            }
        },
    }
    if record.is_some() {
        pass.save(tending, &group);
    }
}

/// Moves bindings, unchanged, whose balancer has moved to another of this agent's places. Returns
/// whether any moved.
fn follow_balancers(pass: &Pass, route: &Address, tending: &mut Tending) -> bool {
    let state = pass.state;
    for link in state.parts(route).filter(|link| link.place() == pass.place && link.step.is_none())
    {
        let heir = placement::of_link(state, &link.address);
        if let Some(heir) = heir.filter(|heir| *heir != pass.place && pass.here.serves(heir)) {
            pass.save(tending, &Entry { home: heir.home(), ..link.value.clone() });
        }
    }
    !tending.txn.is_empty()
}

/// Returns the bindings that the spec requires, without members. A binding that switches service
/// keeps the old service until the new one is ready, and then switches in one write.
fn wanted(pass: &Pass, route: &Address, spec: &Spec) -> BTreeMap<Address, Link> {
    let is_ready = Address::new(service::KIND, &spec.service)
        .is_ok_and(|service| resolve::is_ready(pass.state, &service));
    let link = |name: &String| {
        let address = route.with_part(name);
        let new = spec.link(
            pass.processes.folder(),
            &address,
            fields::parse(&balancer_of(pass, name)?.spec).ok()?,
            Endpoints::new(),
        );
        let old = pass.state.entry(&address).and_then(|entry| Link::recorded(entry));
        Some((address, old.filter(|old| !is_ready && old.service != new.service).unwrap_or(new)))
    };
    spec.balancers.iter().filter_map(link).collect()
}

/// Route records, indexed by the pool and by the host and path that they use on a balancer.
#[derive(Default)]
pub struct RouteIndex {
    by_pool: BTreeMap<String, Routes>,
    by_host_and_path: BTreeMap<(Option<String>, String), Routes>,
}

impl RouteIndex {
    fn of(state: &State) -> Self {
        let mut index = Self::default();
        for record in state.records_of(route::KIND) {
            let Ok(spec) = fields::parse::<Spec>(&record.spec) else { continue };
            let (address, rule) = (&record.value.address, spec.rule());
            index
                .by_pool
                .entry(spec.pool(address))
                .or_default()
                .push((address.clone(), spec.clone()));
            index
                .by_host_and_path
                .entry((rule.host, rule.path))
                .or_default()
                .push((address.clone(), spec));
        }
        index
    }
}

type Routes = Vec<(Address, Spec)>;

fn index<'a>(pass: &'a Pass) -> &'a RouteIndex {
    pass.lookups.routes.get_or_init(|| RouteIndex::of(pass.state))
}

/// Returns the routes that take over one of this route's pools or paths, as after a rename.
fn successors<'a>(pass: &'a Pass, route: &Address) -> BTreeSet<&'a Address> {
    let mut found = BTreeSet::new();
    for entry in pass.state.parts(route) {
        let Some(link) = Link::recorded(entry) else { continue };
        let is_named =
            |spec: &Spec| spec.balancers.iter().any(|it| Some(&**it) == entry.address.part());
        // An external balancer may have been renamed together with the route.
        let with_pool = index(pass).by_pool.get(&link.pool).into_iter().flatten();
        let with_pool = with_pool.filter(|(_, spec)| !link.balancer.is_builtin() || is_named(spec));
        let with_path =
            link.rule.clone().and_then(|it| index(pass).by_host_and_path.get(&(it.host, it.path)));
        let with_path = with_path.into_iter().flatten().filter(|(_, spec)| is_named(spec));
        found.extend(with_pool.chain(with_path).map(|(address, _)| address));
    }
    found
}

fn balancer_of<'a>(pass: &Pass<'a>, name: &str) -> Option<&'a Record> {
    pass.state.records.get(&Address::new(balancer::KIND, name).ok()?).map(|record| &record.value)
}

/// Returns a binding's desired state, or `None` while its balancer has not been created yet.
fn wish(pass: &Pass, at: &Address, link: Option<Link>) -> Option<Wish> {
    let (state, name) = (pass.state, at.part()?);
    let address = Address::new(balancer::KIND, name).ok()?;
    let (record, entry) =
        (balancer_of(pass, name), state.entry(&address).map(|entry| &entry.value));
    let is_coming = record.is_some_and(|record| record.places().contains(&pass.place))
        && pass.phase_of(&address) == Some(Phase::Working);
    if is_coming && entry.is_none_or(|entry| entry.place() != pass.place) {
        return None;
    }
    let process = entry.and_then(|entry| pass.processes.report(entry));
    let is_up = process.as_ref().is_some_and(|process| process.state == ProcessState::Healthy);
    let recorded = state.entry(at).and_then(|entry| Link::recorded(entry));
    let link = link.map(|link| Link { members: members::of(pass, &link.service), ..link });
    let gathers = link
        .as_ref()
        .zip(recorded.as_ref())
        .is_some_and(|(new, old)| more_are_coming(pass, old, new));
    let unset = link
        .as_ref()
        .or(recorded.as_ref())
        .map_or(balancer::TIMEOUT, |link| link.balancer.timeout());
    Some(Wish {
        heirs: heirs(pass, at, link.as_ref()),
        link,
        asked: state.asked(&at.root()),
        process: process.and_then(|process| process.process),
        starting: (is_coming && !is_up) || gathers,
        timeout: Limits::default().stated(record, entry).unwrap_or(unset),
        balancer: entry.map(|_| address),
        home: pass.place.home(),
    })
}

/// Returns the desired bindings that take over a pool that this binding is leaving, under another
/// route or another name for the balancer.
fn heirs(pass: &Pass, at: &Address, link: Option<&Link>) -> Vec<Link> {
    let copies = || pass.state.copies(at).map(|copy| &copy.value);
    let departed = Departures::of(copies()).departed.into_iter().map(|departure| departure.link);
    let mut left: Vec<_> = copies().filter_map(Link::recorded).chain(departed).collect();
    left.retain(|old| link.is_none_or(|link| !link.shares_pool(old)));
    let pools: BTreeSet<_> = left.iter().map(|old| &old.pool).collect();
    let routes = pools.into_iter().filter_map(|pool| index(pass).by_pool.get(pool)).flatten();
    routes
        .flat_map(|(route, spec)| wanted(pass, route, spec))
        .filter(|(other, _)| placement::of_link(pass.state, other).as_ref() == Some(&pass.place))
        .filter(|(other, heir)| other != at && left.iter().any(|old| old.shares_pool(heir)))
        .map(|(_, heir)| Link { members: members::of(pass, &heir.service), ..heir })
        .collect()
}

/// Returns whether a write that only adds members to a non-empty pool should wait for more.
fn more_are_coming(pass: &Pass, old: &Link, new: &Link) -> bool {
    let Ok(service) = Address::new(service::KIND, &new.service) else { return false };
    let mut steps = pass.state.parts(&service).filter_map(|entry| entry.step.as_ref());
    new.balancer.reloads()
        && !old.members.is_empty()
        && old.members.len() < new.members.len()
        && old.members.is_subset(&new.members)
        && steps.any(|step| {
            step.status == StepStatus::Creating && pass.now.since(step.since) < GATHER_FOR
        })
}

/// Returns the route's URL on its first built-in balancer.
fn url(pass: &Pass, spec: &Spec) -> Option<String> {
    let mut entries = spec
        .balancers
        .iter()
        .filter_map(|name| pass.state.entry(&balancer_of(pass, name)?.address));
    let base = entries.find_map(|entry| balancer::url(entry))?;
    Some(format!("{base}{}", spec.rule().path.trim_end_matches('/')))
}
