//! Finds the balancers that are dead or in doubt, and the routes that suffer from it.

use std::collections::BTreeMap;

use super::{Evidence, first_line};
use crate::{
    kinds::{balancer, condition::Condition, placement, route},
    model::{Action, Address, ProcessState, Record, text},
    monitor::{Cause, Contact, Level},
    store::Stored,
};

/// Returns what is wrong with a balancer. `Down` here means only that it is dead.
fn trouble(evidence: Evidence, record: &Record) -> Option<(Level, String)> {
    let (state, address) = (evidence.state, &record.address);
    if let Some(why) =
        record.places().iter().find_map(|it| placement::unreachable_reason(state, it))
    {
        return Some((Level::Unknown, format!("cannot be checked, because {why}")));
    }
    let starting = || Some((Level::Starting, "is starting".to_owned()));
    let processes = || state.family(address).filter_map(|entry| state.processes.get(&entry.id()));
    if balancer::is_builtin(&record.spec) && processes().all(|it| it.state != ProcessState::Healthy)
    {
        let reason = processes().last().and_then(|process| process.reason.clone());
        let why = match evidence.condition(address) {
            Condition::Changing(Action::Create) | Condition::Pending => return starting(),
            Condition::Failed(why) => Some(why),
            _ => reason,
        };
        let why = why.map(|why| format!(" ({})", first_line(&why))).unwrap_or_default();
        return Some((Level::Down, format!("is not working{why}")));
    }
    match evidence.report.balancers.get(address) {
        Some(Contact::Dead(why)) => Some((Level::Down, format!("is not working ({why})"))),
        Some(Contact::Doubtful(why)) => {
            Some((Level::Unknown, format!("cannot be checked ({why})")))
        }
        None if evidence.report.missing.is_none() => starting(),
        _ => match evidence.condition(address) {
            Condition::Failed(why) => {
                Some((Level::Warning, format!("failed: {}", first_line(&why))))
            }
            _ => None,
        },
    }
}

pub(super) fn causes(evidence: Evidence) -> Vec<Cause> {
    let state = evidence.state;
    let troubles: BTreeMap<&Address, _> = (state.records_of(balancer::KIND))
        .filter_map(|record| Some((&record.address, (record, trouble(evidence, record)?))))
        .collect();
    let balancers = |route: &Record| {
        route::bindings(route).filter_map(|it| route::balancer_of(&it)).collect::<Vec<_>>()
    };
    let is_dead = |address: &Address| matches!(troubles.get(address), Some((_, (Level::Down, _))));
    let cause = |(record, (level, what)): &(&Stored<Record>, (Level, String))| {
        let (address, name) = (&record.address, record.address.name());
        let routes = state.records_of(route::KIND).filter(|it| balancers(it).contains(address));
        let (cut_off, others): (Vec<_>, Vec<_>) =
            routes.partition(|it| balancers(it).iter().all(is_dead));
        let listed = |routes: &[&Stored<Record>]| {
            text::and_listed(routes.iter().map(|it| it.address.name()))
        };
        let (level, effect) = match level {
            Level::Down if !cut_off.is_empty() => {
                (Level::Down, format!(", so nothing serves {}", listed(&cut_off)))
            }
            Level::Down if !others.is_empty() => {
                (Level::Degraded, format!(", so only other balancers serve {}", listed(&others)))
            }
            Level::Down => (Level::Warning, String::new()),
            other => (*other, String::new()),
        };
        let mut cause = Cause::new(address, level, format!("balancer {name} {what}{effect}"));
        if level >= Level::Unknown {
            cause.affects.extend(cut_off.iter().chain(&others).map(|route| route.address.clone()));
        }
        match (is_dead(address), balancer::is_builtin(&record.spec)) {
            (true, true) => {
                cause.with_remedy(format!("restart {name}"), format!("restart {address}"))
            }
            (true, false) => cause.with_remedy(format!("check {name} again"), "status".to_owned()),
            (false, _) => cause,
        }
    };
    troubles.values().map(cause).collect()
}
