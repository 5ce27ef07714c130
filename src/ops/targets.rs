//! Asks every balancer at once what it serves. This only reads.

use std::collections::BTreeSet;

use futures_util::{Stream, StreamExt};

use super::{InstanceView, Stack, instances};
use crate::{
    engine::{self, Limits},
    model::{Address, Endpoints, ProcessState, TargetReport, fields},
    os::clock,
    providers::{balancer, route, service},
    store::State,
};

/// One report for each balancer of each route, as it answers.
pub fn check<'a>(
    stack: &'a Stack,
    state: &'a State,
    routes: &'a BTreeSet<Address>,
    limits: Limits,
) -> impl Stream<Item = TargetReport> + 'a {
    let mut work = Vec::new();
    for record in routes.iter().filter_map(|address| state.records.get(address)) {
        let Ok(spec) = fields::parse::<route::Spec>(&record.spec) else { continue };
        for name in &spec.balancers {
            let address = record.address.with_part(name);
            let balancer = Address::new(balancer::KIND, name)
                .ok()
                .and_then(|address| state.records.get(&address))
                .map(|record| &record.value);
            let limit = limits.stated(balancer, None).unwrap_or(balancer::TIMEOUT);
            let link =
                (balancer.and_then(|record| fields::parse(&record.spec).ok())).map(|balancer| {
                    spec.link(&stack.folder, &address, balancer, healthy(state, &spec.service))
                });
            work.push((address.clone(), limit, async move {
                let link = link.ok_or("it has no record")?;
                let found = link.target(&stack.folder, &address).read(&link.pool).await?;
                // No read shows that a write keeps failing, as it may in its check or its reload.
                let failing =
                    state.targets.get(&address).filter(|_| state.in_flight(&address).is_some());
                let error = failing.and_then(|it| it.error.clone()).or(found.complaint.clone());
                Ok((link.change(&found, &route::owned(state, &address)), found, error))
            }));
        }
    }
    engine::fan_out(work).map(|answer| {
        let took_ms = answer.took.as_millis().try_into().unwrap_or(u64::MAX);
        let report = TargetReport {
            took_ms,
            check: true,
            ..TargetReport::empty(answer.target, clock::now())
        };
        match answer.result {
            Ok((change, found, error)) => TargetReport { error, ..found.reported(report, change) },
            Err(error) => TargetReport { error: Some(error), ..report },
        }
    })
}

fn healthy(state: &State, service: &str) -> Endpoints {
    let Ok(address) = Address::new(service::KIND, service) else { return Endpoints::new() };
    let instances = instances(state, &address).into_iter().map(InstanceView::confirmed);
    instances
        .filter(|instance| instance.state == ProcessState::Healthy)
        .filter_map(|instance| instance.port)
        .map(service::endpoint)
        .collect()
}
