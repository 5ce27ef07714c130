//! Tells where a canary or an autoscaler will not work as its service's spec suggests.

use std::collections::BTreeSet;

use crate::{
    engine::{Plan, Step},
    kinds::{
        balancer, route,
        service::{
            self,
            autoscale::{self, Autoscale, Figure},
        },
    },
    model::{Address, Record, fields, text},
    runtime::spec::LAUNCH_FIELDS,
    store::State,
};

/// Returns the warnings for the services in `scope`. `before` has the records that the plan changes.
pub fn warnings(
    plan: &Plan,
    (before, state): (&State, &State),
    scope: &BTreeSet<Address>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    for record in state.records_of(service::KIND).filter(|it| scope.contains(&it.address)) {
        let has_canary = service::has_canary(&record.spec);
        if !has_canary && !autoscale::is_set(&record.spec) {
            continue;
        }
        let address = &record.address;
        let routes = state
            .records_of(route::KIND)
            .filter(|it| route::service_of(it).as_ref() == Some(address));
        let bindings: Vec<_> = routes.flat_map(|it| route::bindings(it)).collect();
        let is_planned = |at: &Address| plan.steps.iter().any(|step| step.address == *at);
        if is_planned(address) || bindings.iter().any(|it| is_planned(&it.root())) {
            let balancers: BTreeSet<_> = bindings.iter().filter_map(route::balancer_of).collect();
            warnings.extend(has_canary.then(|| about_canary(state, address, &balancers)).flatten());
            warnings.extend(about_requests(state, record, &balancers));
        }
        let was_applied = state.entry(address).is_some_and(|it| it.applied.is_some());
        let is_new = |step: &Step| {
            step.address == *address
                && step.edits.iter().any(|it| fields::is_among(&it.field, LAUNCH_FIELDS))
        };
        if has_canary
            && was_applied
            && state.parts(address).all(|it| it.group)
            && plan.steps.iter().any(is_new)
        {
            warnings.push(format!("{address} has no instance, so its new version gets no canary"));
        }
        warnings.extend(about_count(record, before.records.get(address).map(|it| &it.value)));
    }
    warnings
}

fn those<'a>(
    state: &State,
    balancers: &'a BTreeSet<Address>,
    test: impl Fn(&balancer::Spec) -> bool,
) -> Vec<&'a Address> {
    let spec = |at| fields::parse(&state.records.get(at)?.spec).ok();
    balancers.iter().filter(|at| spec(*at).is_some_and(|it| test(&it))).collect()
}

fn about_canary(state: &State, service: &Address, balancers: &BTreeSet<Address>) -> Option<String> {
    let blind = those(state, balancers, |it| !it.has_weights());
    let names = text::and_listed(&blind);
    let why = "which gives no figures for each instance and cannot apply `share`";
    match blind.len() {
        _ if balancers.is_empty() => Some(format!(
            "{service}: only health is judged for its canary, because no route leads to it"
        )),
        0 => None,
        _ => Some(format!("{service}: only health is judged for its canary on {names}, {why}")),
    }
}

fn about_requests(state: &State, record: &Record, balancers: &BTreeSet<Address>) -> Option<String> {
    Autoscale::of(&record.spec).filter(|it| it.figure == Figure::Requests)?;
    let why = match those(state, balancers, |it| matches!(it, balancer::Spec::File(_))).first() {
        Some(blind) => format!("{blind} gives no figures"),
        None if balancers.is_empty() => "no route leads to it".to_owned(),
        None => return None,
    };
    Some(format!("{}: its autoscaler will hold the count, because {why}", record.address))
}

fn about_count(record: &Record, before: Option<&Record>) -> Option<String> {
    let before =
        before.filter(|it| autoscale::is_set(&it.spec) && autoscale::is_set(&record.spec))?;
    let declared = record.manifest.get(service::COUNT)?;
    (before.manifest.get(service::COUNT) != Some(declared) && record.spec[service::COUNT] != *declared).then(|| {
        format!(
            "{} is autoscaled, so it keeps its count of {}; change `min_instances`, or use `trueup scale`",
            record.address,
            service::count(&record.spec)
        )
    })
}
