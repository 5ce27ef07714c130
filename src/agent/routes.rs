//! Tends one route: says what each of its balancers should hold, and sums up how they stand.

use std::collections::BTreeMap;

use serde_json::json;

use super::{
    links::{Standing, Wish},
    pass::{Pass, Tending},
};
use crate::{
    engine::resolve,
    model::{Address, Endpoints, Phase, ProcessState, Record, fields},
    providers::{
        balancer,
        route::{self, Link, Spec},
        service,
    },
    store::Stored,
};

pub fn tend(pass: &mut Pass, address: &Address, tending: &mut Tending) {
    let state = pass.state;
    let record = state.records.get(address);
    let spec = record.and_then(|record| fields::parse::<Spec>(&record.spec).ok());
    let mut group = pass.group(address);
    if record.is_some() && state.entry(address).is_none() {
        return pass.save(tending, &group);
    }
    // While it has to wait, a route keeps the links that it has true, and makes or drops none.
    let frozen = match record.zip(spec.as_ref()) {
        Some((record, spec)) => {
            pass.unmet(record.dependencies.iter().filter(|need| !spec.uses(need)))
        }
        None => pass.dependent(address).or_else(|| pass.unmet(heirs(pass, address))),
    };
    let unmet = frozen.clone().or_else(|| pass.unmet(&record?.dependencies));
    let wanted = spec
        .as_ref()
        .filter(|_| frozen.is_none())
        .map(|spec| wanted(pass, address, spec))
        .unwrap_or_default();
    // An old link also stays until all that takes its place is ready.
    let old = state
        .parts(address)
        .map(|entry| (entry.address.clone(), Link::recorded(entry).filter(|_| unmet.is_some())));
    let links: BTreeMap<_, _> =
        old.chain(wanted.iter().map(|(at, link)| (at.clone(), Some(link.clone())))).collect();

    let (mut pending, mut errors) = (false, Vec::new());
    for (at, link) in links {
        let matters = link.is_none() || wanted.contains_key(&at);
        let standing = wish(pass, &at, link)
            .map_or(Standing::Pending, |wish| pass.links.want(state, &at, wish));
        match standing {
            Standing::Pending if matters => pending = true,
            Standing::Failed(error) if matters => {
                errors.push(format!("{}: {error}", at.part().unwrap_or_default()));
            }
            _ => {}
        }
    }
    match (record, unmet) {
        _ if pending => {}
        _ if !errors.is_empty() => tending.stand((Phase::Failed, errors.join("; "))),
        // A service in mid-rollout is no news to a route that is applied.
        (Some(record), Some(_)) if record.is_applied_in(&group) => {
            tending.phase = Phase::Settled;
        }
        (_, Some(obstacle)) => tending.stand(obstacle),
        (None, None) => pass.dissolve(tending, address),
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

/// The links that the spec asks for, less their members. One that is to serve another service
/// keeps to its old one until the new one is ready, and then changes over in one write.
fn wanted(pass: &Pass, route: &Address, spec: &Spec) -> BTreeMap<Address, Link> {
    let is_ready = Address::new(service::KIND, &spec.service)
        .is_ok_and(|service| resolve::is_ready(pass.state, &service));
    let link = |name: &String| {
        let address = route.with_part(name);
        let new =
            spec.link(route, fields::parse(&balancer_of(pass, name)?.spec).ok()?, Endpoints::new());
        let old = pass.state.entry(&address).and_then(|entry| Link::recorded(entry));
        Some((address, old.filter(|old| !is_ready && old.service != new.service).unwrap_or(new)))
    };
    spec.balancers.iter().filter_map(link).collect()
}

/// The routes that take over a pool or a path of this one's, as after a rename.
fn heirs<'a>(pass: &Pass<'a>, route: &Address) -> Vec<&'a Address> {
    let links = pass
        .state
        .parts(route)
        .filter_map(|entry| Some((entry.address.part()?, Link::recorded(entry)?)));
    let held: Vec<_> = links
        .flat_map(|(balancer, link)| route::claims(balancer, &link.pool, &link.rule))
        .map(|(_, thing)| thing)
        .collect();
    let inherits = |record: &&Stored<Record>| {
        pass.kinds.claims(record).iter().any(|thing| held.contains(thing))
    };
    pass.state
        .records_of(route::KIND)
        .filter(inherits)
        .map(|record| &record.value.address)
        .collect()
}

fn balancer_of<'a>(pass: &Pass<'a>, name: &str) -> Option<&'a Record> {
    pass.state.records.get(&Address::new(balancer::KIND, name).ok()?).map(|record| &record.value)
}

/// `None` while the balancer has yet to be made, when there is nobody to ask or to wait for.
fn wish(pass: &Pass, at: &Address, link: Option<Link>) -> Option<Wish> {
    let (state, name) = (pass.state, at.part()?);
    let address = Address::new(balancer::KIND, name).ok()?;
    let (record, entry) = (state.records.get(&address), state.entry(&address));
    let is_coming = record.is_some()
        && pass.tended.get(&address).is_some_and(|tended| tended.phase == Phase::Working);
    if is_coming && entry.is_none() {
        return None;
    }
    let process = entry.and_then(|entry| pass.processes.report(entry));
    let is_up = process.as_ref().is_some_and(|process| process.state == ProcessState::Healthy);
    let pool = state.entry(at).and_then(|entry| Link::recorded(entry)).map(|link| link.pool);
    let others = state.entries_of(route::KIND).filter(|other| {
        other.address != *at
            && other.address.part() == Some(name)
            && state.records.contains_key(&other.address.root())
    });
    let heir = || {
        others
            .filter_map(|other| Link::recorded(other))
            .find(|other| Some(&other.pool) == pool.as_ref())
    };
    Some(Wish {
        heir: if link.is_none() { heir() } else { None },
        link: link.map(|link| Link { members: members(pass, &link.service), ..link }),
        asked: state.asked(&at.root()),
        process: process.and_then(|process| process.process),
        starting: is_coming && !is_up,
        timeout: record.and_then(|record| record.timeout()).unwrap_or(balancer::TIMEOUT),
        balancer: entry.map(|_| address),
    })
}

/// An instance gets traffic from the end of its create to the start of its delete, while healthy.
fn members(pass: &Pass, service: &str) -> Endpoints {
    let Ok(service) = Address::new(service::KIND, service) else { return Endpoints::new() };
    let admitted = pass
        .state
        .parts(&service)
        .filter(|entry| entry.step.is_none() && entry.problems.is_empty());
    (admitted.filter_map(|entry| pass.processes.get(entry)))
        .filter(|kept| kept.supervisor.report().state == ProcessState::Healthy)
        .filter_map(|kept| kept.listen)
        .collect()
}

/// Through the first of its balancers.
fn url(pass: &Pass, spec: &Spec) -> Option<String> {
    let entry = pass.state.entry(&balancer_of(pass, spec.balancers.first()?)?.address)?;
    Some(format!("{}{}", balancer::url(entry)?, spec.rule().path.trim_end_matches('/')))
}
