//! Reconciles one balancer. A built-in balancer is a process; any other is only an entry that route
//! bindings depend on.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::{
    Controller,
    context::{Blocker, Context, Reconciled},
};
use crate::{
    agent::supervisor::KILLED,
    drivers::balancer::builtin::{self, GRACE, Lineage, START_WITHIN},
    kinds::{
        balancer::{self, Spec},
        placement,
        route::{self, RouteBinding},
    },
    model::{
        Address, Ask, Entry, Fields, Phase, ProcessState, Record, Revision, Span, StepState,
        StepStatus, fields,
    },
    os, rollout,
};

#[derive(Default)]
pub struct Balancers {
    failed: Failures,
}

/// When and why each balancer's latest process failed to take over from the one that still serves.
type Failures = BTreeMap<Address, (Revision, String)>;

impl Controller for Balancers {
    fn kind(&self) -> &str {
        balancer::KIND
    }

    fn reconcile(&mut self, cx: &mut Context, address: &Address, out: &mut Reconciled) {
        reconcile(cx, &mut self.failed, address, out);
    }

    fn runs_without_store(&self) -> bool {
        true
    }
}

fn reconcile(cx: &mut Context, failed: &mut Failures, address: &Address, out: &mut Reconciled) {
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
        return advance(cx, failed, entry, out);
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
            && !is_outdated(cx, entry)
    };
    let Some(entry) = current.filter(is_same) else {
        let is_retried = |at| {
            state.requests_for(address).any(|ask| ask.value >= Ask::Repair && ask.revision > at)
        };
        match failed.get(address) {
            Some((at, why)) if record.revision <= *at && !is_retried(*at) => {
                return out.report((Phase::Failed, why.clone()));
            }
            _ => failed.remove(address),
        };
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

/// Returns whether the entry's process can be replaced without refusing a connection.
fn can_hand_over(cx: &Context, entry: &Entry) -> bool {
    let healthy = cx.processes.report(entry).filter(|it| it.state == ProcessState::Healthy);
    healthy.and_then(|it| it.process).is_some_and(|process| {
        Lineage::of(entry).build.is_some() || cx.processes.context.system.can_copy_sockets(&process)
    })
}

/// Returns whether another build started the entry's process, and users would not notice if it were
/// replaced now.
fn is_outdated(cx: &Context, entry: &Entry) -> bool {
    Lineage::of(entry).build.as_deref() != Some(cx.processes.context.system.build())
        && can_hand_over(cx, entry)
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
    let Spec::Builtin { listen, tls_listen, .. } =
        fields::parse(&inputs).map_err(|cause| (Phase::Failed, cause))?
    else {
        return Ok(Entry { group: true, ..Entry::new(address.clone(), generation, inputs) });
    };
    let running = old.filter(|old| cx.processes.get(old).is_some());
    let lineage = Lineage {
        build: Some(cx.processes.context.system.build().to_owned()),
        takes_over: running.is_some_and(|old| can_hand_over(cx, old)),
    };
    let mut choose =
        |field, wanted| choose_address(cx, (address, running), (field, wanted), &inputs);
    let listen = choose("listen", listen)?;
    let tls_listen = tls_listen.map(|wanted| choose("tls_listen", wanted)).transpose()?;
    let outputs = builtin::outputs(listen, tls_listen, placement::address(cx.state, &cx.place));
    Ok(Entry {
        outputs,
        private: fields::of(&lineage),
        ..Entry::new(address.clone(), generation, inputs)
    })
}

/// Returns the address that a new process gets for one of its fields.
fn choose_address(
    cx: &mut Context,
    (address, old): (&Address, Option<&Entry>),
    (field, mut listen): (&str, SocketAddr),
    inputs: &Fields,
) -> Result<SocketAddr, Blocker> {
    let refused = move |error| (Phase::Failed, os::port::refusal(listen, &error));
    // An automatically chosen port is kept across a restart.
    let kept = old
        .filter(|old| old.inputs[field] == inputs[field])
        .and_then(|old| builtin::address_of(old, field));
    if let Some(kept) = kept.filter(|_| listen.port() == 0) {
        return Ok(kept);
    } else if listen.port() == 0 {
        listen.set_port(cx.free_port(listen.ip()).map_err(refused)?);
    } else if let Some(other) =
        cx.processes.stopping_port_holder(cx.state, listen.port()).filter(|&other| other != address)
    {
        return Err((Phase::Working, format!("waiting for {other} to release the port")));
    } else if let Some(old) = old.and_then(|old| cx.processes.get(old)) {
        let is_own = old.ports.contains(&listen.port());
        let tried = if is_own { SocketAddr::new(listen.ip(), 0) } else { listen };
        cx.processes.context.system.check_port(tried).map_err(refused)?;
    }
    Ok(listen)
}

/// Returns how long a replaced process gets to finish its requests: its routes' longest
/// `drain_timeout`, after the time for which a request may still be held.
fn drain_limit(cx: &Context, balancer: &Address) -> Duration {
    let limit = |binding: RouteBinding| {
        let holding = binding.rule.filter(|rule| rule.is_paused || rule.awaits_members);
        binding.drain_timeout.0 + holding.map(|rule| rule.hold_limit()).unwrap_or_default()
    };
    let own =
        cx.state.entries_of(route::KIND).filter(|it| it.address.part() == Some(balancer.name()));
    own.filter_map(|it| RouteBinding::recorded(it)).map(limit).fold(GRACE, Duration::max)
}

/// Stops the `old` process once the entry's own has taken over from it, or if it hangs. If the new
/// one fails instead, the step fails and the old one stays.
fn take_over(
    cx: &mut Context,
    failed: &mut Failures,
    (entry, old): (&Entry, &Entry),
    out: &mut Reconciled,
) {
    let Some((new, before)) = cx.processes.report(entry).zip(cx.processes.report(old)) else {
        return;
    };
    let mut note = None;
    if let Some((_, why)) = failed.get(&entry.address) {
        cx.processes.stop(entry, None);
        if new.state == ProcessState::Stopped {
            return cx.abandon(out, entry, why.clone());
        }
    } else if new.state == ProcessState::Healthy {
        cx.processes.stop_within(old, drain_limit(cx, &entry.address));
        note = Some("the old process is finishing its requests".to_owned());
    } else if before.state != ProcessState::Healthy {
        cx.processes.stop(old, None);
    } else if let Some(reason) = rollout::failure_reason(&new, START_WITHIN, cx.now) {
        let why = format!(
            "the old process still serves, because the new one failed: {reason} (see `trueup logs {}`)",
            entry.address
        );
        failed.insert(entry.address.clone(), (cx.state.revision, why));
    }
    out.show(entry, StepState::Running, note);
}

fn advance(cx: &mut Context, failed: &mut Failures, entry: &Entry, out: &mut Reconciled) {
    let copies = cx.state.copies(&entry.address).map(|old| &old.value);
    let older: Vec<_> = copies.filter(|old| old.generation < entry.generation).collect();
    let is_waited_for =
        |old: &&&Entry| !cx.processes.has_stopped(old) || failed.contains_key(&entry.address);
    if let Some(old) = older.iter().find(is_waited_for).filter(|_| Lineage::of(entry).takes_over) {
        return take_over(cx, failed, (entry, old), out);
    }
    out.show(entry, StepState::Running, None);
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
        let was_killed = |old: &&Entry| {
            cx.processes.report(old).is_some_and(|it| it.reason.as_deref() == Some(KILLED))
        };
        let (state, note) = if older.iter().any(was_killed) {
            (StepState::Warned, Some("the old process was killed with connections still open"))
        } else {
            (StepState::Done, balancer::url(entry))
        };
        cx.finish(out, entry.clone(), &older, state, note.map(str::to_owned));
    }
}
