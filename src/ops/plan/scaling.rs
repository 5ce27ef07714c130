//! Predicts the steps that a change to one service causes.

use std::collections::BTreeSet;

use crate::{
    engine::{Providers, resolve},
    kinds::{route, service},
    model::{Action, Address, Place, Record, fields},
    ops::{
        query::instances,
        stack::{Stack, error::Result},
    },
    store::{Range, State, keys},
};

/// The effect of scaling a service to a given count.
#[derive(Debug, PartialEq)]
pub struct Scaling {
    /// The indices that gain an instance. `deleted` has those that lose theirs.
    pub created: Vec<u32>,
    pub deleted: Vec<u32>,
    /// The route bindings whose members change as a result.
    pub bindings: Vec<Address>,
}

pub fn scaling(state: &State, record: &Record, count: u32) -> Scaling {
    let wanted = 0..if service::is_stopped(&record.spec) { 0 } else { count };
    let present: BTreeSet<_> = instances::instances(state, &record.address)
        .iter()
        .map(|instance| instance.index)
        .collect();
    let serves = |route: &&Record| {
        route.spec.get("service").is_some_and(|name| name == record.address.name())
    };
    let routes = state.records_of(route::KIND).map(|route| &route.value).filter(serves);
    Scaling {
        created: wanted.clone().filter(|index| !present.contains(index)).collect(),
        deleted: present.iter().rev().copied().filter(|index| !wanted.contains(index)).collect(),
        bindings: routes.flat_map(route::bindings).collect(),
    }
}

/// Counts the service's instances that differ from `record` and would be replaced.
pub async fn outdated(stack: &Stack, record: &Record) -> Result<u32> {
    if record.address.kind() != service::KIND {
        return Ok(0);
    }
    let mut ranges = vec![Range::Prefix(keys::parts(&record.address))];
    ranges.extend(record.dependencies.iter().flat_map(keys::about));
    let state = State::load(&*stack.store, &ranges).await?;
    let inputs = resolve::inputs(stack.kinds.provider(service::KIND), record, &state);
    let Ok(version) = inputs.and_then(|it| service::Version::of(&it)) else {
        return Ok(0);
    };
    let is_outdated = |&index: &u32| {
        let running = state.copies(&record.address.with_part(index)).rfind(|it| it.step.is_none());
        let running = running.and_then(|entry| fields::parse(&entry.inputs).ok());
        running.is_some_and(|mut instance: service::Instance| {
            instance.version.fixed.address = None;
            !version.is_run_by(&instance, index)
        })
    };
    Ok((0..service::desired(&record.spec)).filter(is_outdated).map(|_| 1).sum())
}

/// Returns the instance action that measures a change's progress, and how many such steps there
/// will be.
pub fn measure(before: &Record, after: &Record, outdated: u32) -> Option<(Action, u32)> {
    let [had, has] = [before, after].map(|record| service::desired(&record.spec));
    // A cluster does not report a step for each instance.
    let is_counted =
        after.address.kind() == service::KIND && !after.places().iter().any(Place::is_cluster);
    is_counted.then(|| match outdated + has.saturating_sub(had) {
        0 => (Action::Delete, had - has),
        made => (Action::Create, made),
    })
}
