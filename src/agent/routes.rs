//! Tends one route: says what each of its balancers should hold, and sums up how they stand.

use std::collections::BTreeMap;

use serde_json::json;

use super::{
    links::{Standing, Wish},
    pass::{Pass, Tending},
};
use crate::{
    model::{Address, Endpoints, Phase, ProcessState, Record, fields},
    providers::{
        balancer,
        route::{Link, Spec},
        service,
    },
};

pub fn tend(pass: &mut Pass, address: &Address, tending: &mut Tending) {
    let state = pass.state;
    let record = state.records.get(address);
    let spec = record.and_then(|record| fields::parse::<Spec>(&record.spec).ok());
    let mut group = pass.group(address);
    if record.is_some() && state.entry(address).is_none() {
        return pass.save(tending, &group);
    }
    let obstacle = match record.zip(spec.as_ref()) {
        Some((record, spec)) => {
            pass.unmet(record.dependencies.iter().filter(|need| !spec.uses(need)))
        }
        None => pass.dependent(address),
    };
    // While it has to wait, a route keeps the links that it has true, and makes or drops none.
    let mut links: BTreeMap<Address, Option<Link>> = BTreeMap::new();
    for entry in state.parts(address) {
        links.insert(
            entry.address.clone(),
            fields::parse(&entry.inputs).ok().filter(|_| obstacle.is_some()),
        );
    }
    for (spec, name) in spec
        .iter()
        .filter(|_| obstacle.is_none())
        .flat_map(|spec| spec.balancers.iter().map(move |name| (spec, name)))
    {
        let balancer = balancer_of(pass, name).and_then(|record| fields::parse(&record.spec).ok());
        links.extend(balancer.map(|balancer| {
            (address.with_part(name), Some(spec.link(address, balancer, Endpoints::new())))
        }));
    }

    let (mut pending, mut errors) = (false, Vec::new());
    for (link_address, link) in links {
        let name = link_address.part().unwrap_or_default();
        let wish = wish(pass, address, name, link);
        match pass.links.want(state, &link_address, wish) {
            Standing::Pending => pending = true,
            Standing::Failed(error) => errors.push(format!("{name}: {error}")),
            Standing::InSync => {}
        }
    }
    let unmet = obstacle.or_else(|| pass.unmet(&record?.dependencies));
    match (record, unmet) {
        _ if pending => {}
        _ if !errors.is_empty() => tending.stand((Phase::Failed, errors.join("; "))),
        // A service in mid-rollout is no news to a route that is applied.
        (Some(record), Some(_)) if group.applied.as_ref() == Some(&record.hash) => {
            tending.phase = Phase::Settled
        }
        (_, Some(obstacle)) => tending.stand(obstacle),
        (None, None) => pass.dissolve(tending, address),
        (Some(record), None) => match pass.inputs(record) {
            Err(obstacle) => tending.stand(obstacle),
            Ok(inputs) => {
                pass.fulfil(&mut group, record, inputs);
                group.outputs = fields::of(
                    &spec.and_then(|spec| url(pass, &spec)).map(|url| json!({ "url": url })),
                );
                tending.phase = Phase::Settled;
            }
        },
    }
    if record.is_some() {
        pass.save(tending, &group);
    }
}

fn balancer_of<'a>(pass: &Pass<'a>, name: &str) -> Option<&'a Record> {
    pass.state.records.get(&Address::new(balancer::KIND, name).ok()?).map(|record| &record.value)
}

fn wish(pass: &Pass, route: &Address, name: &str, link: Option<Link>) -> Wish {
    let record = balancer_of(pass, name);
    let address = Address::new(balancer::KIND, name).ok();
    let entry = address.as_ref().and_then(|address| pass.state.entry(address));
    Wish {
        link: link.map(|link| Link { members: members(pass, &link.service), ..link }),
        asked: pass.state.asked(route),
        process: entry.and_then(|entry| pass.processes.report(entry)?.process),
        starting: record.is_some()
            && address
                .as_ref()
                .and_then(|address| pass.tended.get(address))
                .is_some_and(|tended| tended.phase == Phase::Working),
        balancer: address.filter(|_| entry.is_some()),
        timeout: record.and_then(Record::timeout).unwrap_or(balancer::TIMEOUT),
    }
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
