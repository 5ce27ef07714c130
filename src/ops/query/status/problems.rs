//! Lists a status's problems: all that is wrong, whether or not users notice.

use std::collections::BTreeMap;

use super::document::{Problem, Status, TargetState};
use crate::{
    kinds::{condition::Condition, placement, route, service},
    model::{Address, ProcessState},
    monitor::{Cause, Level},
    ops::{
        query::interruption,
        stack::{Stack, start_agent::wants_agent},
    },
    render::Severity,
    store::State,
};

/// Returns at most one problem per address: the most informative one.
pub fn find(status: &Status, stack: &Stack, state: &State) -> Vec<Problem> {
    let mut found = BTreeMap::new();
    let mut note = |address: &Address, message: String| {
        found.entry(Some(address.clone())).or_insert(message);
    };
    let (now, mut minor) = (status.time(), Vec::new());
    for address in state.roots() {
        let condition = Condition::of(&stack.kinds, state, &address);
        if condition.severity() >= Severity::Warning {
            let (word, detail) = (condition.word(), condition.detail().unwrap_or_default());
            let leftover_process = interruption::leftover_process(&stack.kinds, state, &address);
            let detail = leftover_process.as_deref().unwrap_or(detail);
            let lead = if detail.starts_with(word) { String::new() } else { format!("{word}: ") };
            note(&address, lead + detail);
            continue;
        }
        // A crash-looping process may be up right now, and a record that lags behind its inputs
        // has no step to show it.
        let seen = condition.into_watched(&stack.kinds, state, &address, now);
        if matches!(seen, Condition::Degraded(_) | Condition::Pending) {
            minor.push((address, seen));
        }
    }
    for service in status.services.iter().filter(|service| service.ready < service.desired as usize)
    {
        note(&service.address, format!("{} of {} ready", service.ready, service.desired));
    }
    for record in state.records_of(service::KIND) {
        if service::desired(&record.spec) > 0 && placement::due(state, record) == 0 {
            note(&record.address, "every host that would run an instance is drained".to_owned());
        }
    }
    for balancer in
        status.balancers.iter().filter(|balancer| balancer.state != ProcessState::Healthy)
    {
        note(&balancer.address, balancer.error.clone().unwrap_or(balancer.state.name().into()));
    }
    for route in &status.routes {
        for target in route.balancers.iter().filter(|target| target.state != TargetState::Ok) {
            note(
                &route.address,
                format!(
                    "{}: {}",
                    target.name,
                    target
                        .error
                        .as_deref()
                        .unwrap_or("its members do not match the healthy instances")
                ),
            );
        }
    }
    let is_listed = |cause: &&Cause| {
        cause.level.affects_users()
            || (cause.level == Level::Warning
                && cause.address.as_ref().is_some_and(|it| it.kind() == route::KIND))
    };
    for cause in status.verdict.causes.iter().filter(is_listed) {
        cause.address.iter().for_each(|address| note(address, cause.message.clone()));
    }
    for (address, seen) in minor {
        note(&address, format!("{}: {}", seen.word(), seen.detail().unwrap_or_default()));
    }
    if status.agent.is_none() && wants_agent(&stack.kinds, state, &stack.here) {
        found.insert(
                None,
                "no agent is running, so crashed instances are not restarted; run `trueup reconcile` to start one"
                    .to_owned(),
            );
    }
    found.into_iter().map(|(address, message)| Problem { address, message }).collect()
}
