//! Decides which instances of a service get traffic, wherever they run.
//!
//! Each agent reports its instances' health. If an agent is unreachable, its instances keep getting
//! traffic as long as they pass this agent's probes.

use std::net::SocketAddr;

use super::probes::{Probes, passes};
use crate::{
    agent::controllers::context::Context,
    drivers::balancer::{
        Rule,
        weights::{self, Weights},
    },
    kinds::{
        guarded, placement,
        route::RouteBinding,
        service::{self, Instance, RolloutState},
    },
    model::{
        Address, Endpoints, Entry, Place, ProcessState, fields, rollout::RolloutStage, secret_ref,
    },
    runtime::process::HttpCheck,
    store::State,
};

/// Returns the instance's HTTP health check, unless it contains a secret, which this agent may not
/// have.
pub fn http_check(entry: &Entry) -> Option<HttpCheck> {
    let instance: Instance = fields::parse(&entry.inputs).ok()?;
    instance
        .launch(0)
        .probe?
        .http()
        .filter(|check| secret_ref::all_in(&fields::of(check)).is_empty())
}

/// Returns whether a place is another machine with no address, whose instances listen only on its
/// loopback.
pub fn is_out_of_reach(cx: &Context, place: &Place) -> bool {
    !place.is_host() && !place.is_cluster() && !cx.here.serves(place)
}

/// Returns the binding with the members and weights that it should have. Canaries get their share.
/// A version that fails requests gets none, unless nothing else is left to serve.
pub fn fill(cx: &Context, probes: &mut Probes, binding: RouteBinding) -> RouteBinding {
    let Ok(service) = Address::new(service::KIND, &binding.service) else { return binding };
    let (mut members, mut weights) = (healthy(cx, probes, &service), Weights::new());
    if let Some(rollout) = cx.state.rollouts.get(&service) {
        let new = || -> Endpoints {
            let new = cx.state.parts(&service).filter(|it| guarded::is_new(rollout, it));
            new.filter_map(|entry| service::endpoint_of(entry)).collect()
        };
        match &rollout.stage {
            RolloutStage::Canary(canary) if binding.balancer.has_weights() => {
                weights = weights::for_canaries(&members, &new(), canary.share);
            }
            RolloutStage::Failed(failure) if failure.fails_requests => {
                members = Some(&members - &new()).filter(|it| !it.is_empty()).unwrap_or(members);
            }
            _ => {}
        }
    }
    let awaits_members = members.is_empty() && is_being_replaced(cx.state, &service);
    let rule = binding.rule.clone().map(|rule| Rule { awaits_members, ..rule });
    RouteBinding { rule, members, weights, ..binding }
}

/// Returns whether a rollout has stopped an instance to make room for its replacement, and has
/// neither finished nor returned to the last good version.
fn is_being_replaced(state: &State, service: &Address) -> bool {
    let has_gap = |placement: &Entry| {
        let RolloutState { batch, good, .. } = RolloutState::of(placement);
        let is_at_rest = |entry: &Entry| {
            let running = fields::parse::<Instance>(&entry.inputs).ok().zip(entry.address.index());
            let is_good =
                running.zip(good.as_ref()).is_some_and(|((it, at), good)| good.is_run_by(&it, at));
            entry.step.is_none() && is_good
        };
        let is_back =
            |&index: &u32| state.entry(&service.with_part(index)).is_some_and(|it| is_at_rest(it));
        batch.is_some_and(|batch| batch.has_gap && !batch.indices.iter().all(is_back))
    };
    state.records.get(service).is_some_and(|record| service::desired(&record.spec) > 0)
        && state.family(service).any(|entry| entry.group && has_gap(entry))
}

/// Returns the endpoints of the healthy instances, from the end of their create to the start of
/// their delete.
fn healthy(cx: &Context, probes: &mut Probes, service: &Address) -> Endpoints {
    let (state, mut members) = (cx.state, Endpoints::new());
    for entry in state.parts(service).filter(|entry| !entry.group) {
        let place = entry.place();
        let is_unreachable = placement::is_unreachable(state, &place);
        if let Some(cluster_report) = state.cluster_reports.get(&entry.address) {
            let healthy =
                cluster_report.members.iter().filter(|it| it.state == ProcessState::Healthy);
            let is_unreachable = is_unreachable || cluster_report.error.is_some();
            let stays = |&at: &SocketAddr| !is_unreachable || passes(probes, at, true, || None);
            members.extend(healthy.filter_map(|member| member.endpoint).filter(stays));
        } else if entry.step.is_some() || !entry.problems.is_empty() || is_out_of_reach(cx, &place)
        {
        } else if let Some(supervised) = cx.processes.get(entry) {
            members.extend(
                supervised
                    .listen
                    .filter(|_| supervised.supervisor.report().state == ProcessState::Healthy),
            );
        } else {
            let was = state
                .processes
                .get(&entry.id())
                .is_some_and(|it| it.state == ProcessState::Healthy);
            let is = |&at: &SocketAddr| {
                if is_unreachable { passes(probes, at, was, || http_check(entry)) } else { was }
            };
            members.extend(service::endpoint_of(entry).filter(is));
        }
    }
    members
}
