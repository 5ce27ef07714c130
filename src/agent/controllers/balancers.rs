//! Reconciles one balancer. A built-in balancer is a process; any other is only an entry that route
//! bindings depend on.

use std::net::SocketAddr;

use super::{
    Controller,
    context::{Blocker, Context, Reconciled},
};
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

pub struct Balancers;

impl Controller for Balancers {
    fn kind(&self) -> &str {
        balancer::KIND
    }

    fn reconcile(&mut self, cx: &mut Context, address: &Address, out: &mut Reconciled) {
        reconcile(cx, address, out);
    }

    fn runs_without_store(&self) -> bool {
        true
    }
}

fn reconcile(cx: &mut Context, address: &Address, out: &mut Reconciled) {
    let state = cx.state;
    if cx.resume(out, state.copies(address)) {
        return;
    }
    let current = state.entry(address).map(|entry| &entry.value);
    if let Some(other) = current.map(Entry::place).filter(|other| *other != cx.place) {
        let phase =
            if placement::is_unreachable(state, &other) { Phase::Blocked } else { Phase::Working };
        return out.report((phase, format!("waiting for {other} to release this balancer")));
    }
    if let Some(entry) = current.filter(|entry| entry.step.is_some()) {
        return advance(cx, entry, out);
    }
    let Some(record) = state.records.get(address) else {
        match (cx.dependent(address), current) {
            (Some(blocker), _) if !cx.holds_needed_port(address) => out.report(blocker),
            (_, Some(entry)) if entry.group => cx.remove_group(out, address),
            (_, Some(entry)) => cx.begin(out, entry.clone(), StepStatus::Deleting),
            (_, None) => {}
        }
        return;
    };
    if let Some(entry) = current.filter(|_| !record.places().contains(&cx.place)) {
        return hand_over(cx, entry, record, out);
    }
    let applied = current.filter(|entry| record.is_applied_in(entry));
    let inputs = match (cx.inputs(record), applied) {
        (Ok(inputs), _) => inputs,
        // Dependencies matter only for a change, and none is pending.
        (Err(_), Some(entry)) => entry.inputs.clone(),
        (Err(blocker), None) => return out.report(blocker),
    };
    if !balancer::is_builtin(&inputs) && current.is_none_or(|entry| entry.group) {
        // Its route bindings still need the timeout after the record is deleted.
        let mut group = Entry { timeout: record.timeout().map(Span), ..cx.group(address) };
        cx.mark_record_applied(&mut group, record, inputs);
        cx.save(out, &group);
        out.phase = Phase::Settled;
        return;
    }
    let is_same = |entry: &&Entry| {
        balancer::LAUNCH_FIELDS.iter().all(|&field| entry.inputs[field] == inputs[field])
    };
    let Some(entry) = current.filter(is_same) else {
        return match fresh(cx, address, inputs, current) {
            Ok(mut entry) => {
                entry.dependencies = cx.edges(&entry, &record.dependencies);
                cx.begin(
                    out,
                    entry,
                    if current.is_some() { StepStatus::Updating } else { StepStatus::Creating },
                );
            }
            Err(blocker) => out.report(blocker),
        };
    };
    let Some(process) = cx.processes.report(entry) else { return };
    if let Some(reason) = rollout::failure_reason(&process, START_WITHIN, cx.now) {
        out.report((Phase::Failed, reason));
    } else if process.state == ProcessState::Healthy {
        let mut entry = Entry { problems: Vec::new(), ..entry.clone() };
        cx.mark_record_applied(&mut entry, record, inputs);
        cx.save(out, &entry);
        out.phase = Phase::Settled;
    }
}

/// Hands a balancer over to another place. Its route bindings are removed first, then its process,
/// leaving a group entry from which the other agent starts. Nothing has to stop if one agent serves
/// both places.
fn hand_over(cx: &Context, entry: &Entry, record: &Record, out: &mut Reconciled) {
    let (state, address) = (cx.state, &entry.address);
    let successor = record.places().swap_remove(0);
    if cx.here.serves(&successor) {
        return cx.save(out, &Entry { home: successor.home(), ..entry.clone() });
    }
    let mut bindings =
        state.entries_of(route::KIND).filter(|it| !it.group && it.place() == cx.place);
    if bindings.any(|binding| binding.dependencies.contains(address)) {
        return out.report((
            Phase::Working,
            "moving to another host; waiting for its routes to drain".to_owned(),
        ));
    }
    let blank = |generation| Entry {
        group: true,
        ..Entry::new(address.clone(), generation, Fields::new())
    };
    if entry.group {
        cx.save(out, &Entry { home: successor.home(), ..blank(entry.generation) });
    } else {
        cx.begin(out, blank(entry.generation + 1), StepStatus::Updating);
    }
}

/// Builds the entry for a new process. Fails if the new listen address is unavailable, so that the
/// old process keeps running.
fn fresh(
    cx: &mut Context,
    address: &Address,
    inputs: Fields,
    old: Option<&Entry>,
) -> Result<Entry, Blocker> {
    let generation = cx.state.next_generation(address);
    let Spec::Builtin { mut listen, .. } =
        fields::parse(&inputs).map_err(|cause| (Phase::Failed, cause))?
    else {
        return Ok(Entry { group: true, ..Entry::new(address.clone(), generation, inputs) });
    };
    let refused = |listen: SocketAddr, error| (Phase::Failed, os::port::refusal(listen, &error));
    let is_restart = old.is_some_and(|old| old.inputs["listen"] == inputs["listen"]);
    let old = old.and_then(|old| cx.processes.get(old)?.listen);
    // An automatically chosen port is kept across a restart.
    if let Some(old) = old.filter(|old| listen.port() == 0 && is_restart && old.ip() == listen.ip())
    {
        listen = old;
    } else if listen.port() == 0 {
        listen.set_port(cx.free_port(listen.ip()).map_err(|error| refused(listen, error))?);
    } else if let Some(other) =
        cx.processes.stopping_port_holder(cx.state, listen.port()).filter(|&other| other != address)
    {
        return Err((Phase::Working, format!("waiting for {other} to release the port")));
    } else if let Some(old) = old {
        let tried =
            if old.port() == listen.port() { SocketAddr::new(listen.ip(), 0) } else { listen };
        cx.processes.context.system.check_port(tried).map_err(|error| refused(listen, error))?;
    }
    let mut outputs = builtin::outputs(listen);
    if let Some(ip) =
        placement::address(cx.state, &cx.place).filter(|_| listen.ip().is_unspecified())
    {
        outputs.insert(
            "url".to_owned(),
            format!("http://{}", SocketAddr::new(ip, listen.port())).into(),
        );
    }
    Ok(Entry { outputs, ..Entry::new(address.clone(), generation, inputs) })
}

fn advance(cx: &mut Context, entry: &Entry, out: &mut Reconciled) {
    out.show(entry, StepState::Running, None);
    let copies = cx.state.copies(&entry.address).map(|old| &old.value);
    let older: Vec<_> = copies.filter(|old| old.generation < entry.generation).collect();
    if entry.group && older.iter().all(|old| cx.processes.has_stopped(old)) {
        return cx.finish(out, entry.clone(), &older, StepState::Done, None);
    }
    let Some(process) = cx.processes.report(entry) else { return };
    if entry.status() == Some(StepStatus::Deleting) {
        match cx.dependent(&entry.address) {
            Some(blocker) => out.report(blocker),
            None if process.state == ProcessState::Stopped => {
                cx.finish(out, entry.clone(), &[], StepState::Done, None);
            }
            None => {}
        }
        cx.processes.stop(entry, None);
    } else if let Some(reason) = rollout::failure_reason(&process, START_WITHIN, cx.now) {
        cx.finish(
            out,
            Entry { problems: vec![reason.clone()], ..entry.clone() },
            &older,
            StepState::Failed,
            Some(reason),
        );
    } else if process.state == ProcessState::Healthy {
        let url = balancer::url(entry).map(str::to_owned);
        cx.finish(out, entry.clone(), &older, StepState::Done, url);
    }
}
