//! Reconciles one balancer. A built-in balancer is a process; any other is only an entry that route
//! bindings depend on.

use std::net::SocketAddr;

use super::pass::{Obstacle, Pass, Tending};
use crate::{
    drivers::balancer::builtin::{self, START_WITHIN},
    kinds::{
        balancer::{self, Spec},
        placement, route,
    },
    model::{
        Address, Entry, Fields, Phase, ProcessState, Record, Span, StepState, StepStatus, fields,
    },
    os, rollout,
};

pub fn tend(pass: &mut Pass, address: &Address, tending: &mut Tending) {
    let state = pass.state;
    if pass.resume(tending, state.copies(address)) {
        return;
    }
    let current = state.entry(address).map(|entry| &entry.value);
    if let Some(other) = current.map(Entry::place).filter(|other| *other != pass.place) {
        let phase =
            if placement::is_unreachable(state, &other) { Phase::Blocked } else { Phase::Working };
        return tending.stand((phase, format!("waiting for {other} to release this balancer")));
    }
    if let Some(entry) = current.filter(|entry| entry.step.is_some()) {
        return advance(pass, entry, tending);
    }
    let Some(record) = state.records.get(address) else {
        match (pass.dependent(address), current) {
            (Some(obstacle), _) if !pass.is_in_the_way(address) => tending.stand(obstacle),
            (_, Some(entry)) if entry.group => pass.dissolve(tending, address),
            (_, Some(entry)) => pass.begin(tending, entry.clone(), StepStatus::Deleting),
            (_, None) => {}
        }
        return;
    };
    if let Some(entry) = current.filter(|_| !record.places().contains(&pass.place)) {
        return hand_over(pass, entry, record, tending);
    }
    let applied = current.filter(|entry| record.is_applied_in(entry));
    let inputs = match (pass.inputs(record), applied) {
        (Ok(inputs), _) => inputs,
        // Dependencies matter only for a change, and none is pending.
        (Err(_), Some(entry)) => entry.inputs.clone(),
        (Err(obstacle), None) => return tending.stand(obstacle),
    };
    if !balancer::is_builtin(&inputs) && current.is_none_or(|entry| entry.group) {
        // Its route bindings still need the timeout after the record is deleted.
        let mut group = Entry { timeout: record.timeout().map(Span), ..pass.group(address) };
        pass.fulfil(&mut group, record, inputs);
        pass.save(tending, &group);
        tending.phase = Phase::Settled;
        return;
    }
    let is_same = |entry: &&Entry| {
        balancer::LAUNCH_FIELDS.iter().all(|&field| entry.inputs[field] == inputs[field])
    };
    let Some(entry) = current.filter(is_same) else {
        return match fresh(pass, address, inputs, current) {
            Ok(mut entry) => {
                entry.dependencies = pass.edges(&entry, &record.dependencies);
                pass.begin(
                    tending,
                    entry,
                    if current.is_some() { StepStatus::Updating } else { StepStatus::Creating },
                );
            }
            Err(obstacle) => tending.stand(obstacle),
        };
    };
    let Some(process) = pass.processes.report(entry) else { return };
    if let Some(reason) = rollout::ailment(&process, START_WITHIN, pass.now) {
        tending.stand((Phase::Failed, reason));
    } else if process.state == ProcessState::Healthy {
        let mut entry = Entry { problems: Vec::new(), ..entry.clone() };
        pass.fulfil(&mut entry, record, inputs);
        pass.save(tending, &entry);
        tending.phase = Phase::Settled;
    }
}

/// Hands a balancer over to another place. Its route bindings are removed first, then its process,
/// leaving a group entry from which the other agent starts. Nothing has to stop if one agent serves
/// both places.
fn hand_over(pass: &Pass, entry: &Entry, record: &Record, tending: &mut Tending) {
    let (state, address) = (pass.state, &entry.address);
    let heir = record.places().swap_remove(0);
    if pass.here.serves(&heir) {
        return pass.save(tending, &Entry { home: heir.home(), ..entry.clone() });
    }
    let mut links =
        state.entries_of(route::KIND).filter(|it| !it.group && it.place() == pass.place);
    if links.any(|link| link.dependencies.contains(address)) {
        return tending.stand((
            Phase::Working,
            "moving to another host; waiting for its routes to drain".to_owned(),
        ));
    }
    let blank = |generation| Entry {
        group: true,
        ..Entry::new(address.clone(), generation, Fields::new())
    };
    if entry.group {
        pass.save(tending, &Entry { home: heir.home(), ..blank(entry.generation) });
    } else {
        pass.begin(tending, blank(entry.generation + 1), StepStatus::Updating);
    }
}

/// Builds the entry for a new process. Fails if the new listen address is unavailable, so that the
/// old process keeps running.
fn fresh(
    pass: &mut Pass,
    address: &Address,
    inputs: Fields,
    old: Option<&Entry>,
) -> Result<Entry, Obstacle> {
    let generation = pass.state.next_generation(address);
    let Spec::Builtin { mut listen, .. } =
        fields::parse(&inputs).map_err(|cause| (Phase::Failed, cause))?
    else {
        return Ok(Entry { group: true, ..Entry::new(address.clone(), generation, inputs) });
    };
    let refused = |listen: SocketAddr, error| (Phase::Failed, os::port::refusal(listen, &error));
    let is_restart = old.is_some_and(|old| old.inputs["listen"] == inputs["listen"]);
    let old = old.and_then(|old| pass.processes.get(old)?.listen);
    // An automatically chosen port is kept across a restart.
    if let Some(old) = old.filter(|old| listen.port() == 0 && is_restart && old.ip() == listen.ip())
    {
        listen = old;
    } else if listen.port() == 0 {
        listen.set_port(pass.free_port(listen.ip()).map_err(|error| refused(listen, error))?);
    } else if let Some(other) =
        pass.processes.vacating(pass.state, listen.port()).filter(|&other| other != address)
    {
        return Err((Phase::Working, format!("waiting for {other} to release the port")));
    } else if let Some(old) = old {
        let tried =
            if old.port() == listen.port() { SocketAddr::new(listen.ip(), 0) } else { listen };
        os::port::check(tried).map_err(|error| refused(listen, error))?;
    }
    let mut outputs = builtin::outputs(listen);
    if let Some(ip) =
        placement::address(pass.state, &pass.place).filter(|_| listen.ip().is_unspecified())
    {
        outputs.insert(
            "url".to_owned(),
            format!("http://{}", SocketAddr::new(ip, listen.port())).into(),
        );
    }
    Ok(Entry { outputs, ..Entry::new(address.clone(), generation, inputs) })
}

fn advance(pass: &mut Pass, entry: &Entry, tending: &mut Tending) {
    tending.show(entry, StepState::Running, None);
    let copies = pass.state.copies(&entry.address).map(|old| &old.value);
    let older: Vec<_> = copies.filter(|old| old.generation < entry.generation).collect();
    if entry.group && older.iter().all(|old| pass.processes.has_stopped(old)) {
        return pass.finish(tending, entry.clone(), &older, StepState::Done, None);
    }
    let Some(process) = pass.processes.report(entry) else { return };
    if entry.status() == Some(StepStatus::Deleting) {
        match pass.dependent(&entry.address) {
            Some(obstacle) => tending.stand(obstacle),
            None if process.state == ProcessState::Stopped => {
                pass.finish(tending, entry.clone(), &[], StepState::Done, None);
            }
            None => {}
        }
        pass.processes.stop(entry, None);
    } else if let Some(reason) = rollout::ailment(&process, START_WITHIN, pass.now) {
        pass.finish(
            tending,
            Entry { problems: vec![reason.clone()], ..entry.clone() },
            &older,
            StepState::Failed,
            Some(reason),
        );
    } else if process.state == ProcessState::Healthy {
        let url = balancer::url(entry).map(str::to_owned);
        pass.finish(tending, entry.clone(), &older, StepState::Done, url);
    }
}
