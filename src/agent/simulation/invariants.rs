//! What must hold at every commit and side effect, and once the agent has converged.

use std::collections::BTreeSet;

use super::world::{DRAIN_TIMEOUT, FOREIGN, Model, Pool, Process};
use crate::{
    drivers::balancer::PoolChange,
    engine::verify::{self, FlawKind},
    kinds::{
        balancer, guarded, route,
        service::{self, Instance, RolloutState, Version},
    },
    model::{Address, Endpoints, Entry, Record, StepStatus, fields},
    store::{State, keys},
};

/// Returns whether the instance runs what its record asks for.
fn is_current(record: &Record, entry: &Entry) -> bool {
    let mut wanted = fields::overlaid(&record.spec, record.extra.clone());
    let running: Instance = fields::parse(&entry.inputs).unwrap();
    wanted.insert("env".to_owned(), fields::of(&running.version.fixed.env).into());
    fields::parse::<Version>(&wanted).unwrap().is_run_by(&running, entry.address.index().unwrap())
}

fn is_halted(state: &State, service: &Address) -> bool {
    state.entry(service).is_some_and(|group| RolloutState::of(group).halted.is_some())
}

fn runs_good_version(state: &State, entry: &Entry) -> bool {
    let good = state.entry(&entry.address.root()).and_then(|it| RolloutState::of(it).good);
    let running: Instance = fields::parse(&entry.inputs).unwrap();
    good.is_some_and(|it| it.is_run_by(&running, entry.address.index().unwrap()))
}

/// Every running process has an entry, and no entry runs twice. A container that writes to a volume
/// never runs together with its successor.
pub fn check_processes(model: &mut Model) {
    let has_volume = |it: &&Process| it.launch.container.iter().any(|it| !it.volumes.is_empty());
    let writers: Vec<_> =
        model.processes.values().filter(has_volume).map(|it| it.entry.clone()).collect();
    let clash =
        writers.iter().find(|one| writers.iter().any(|it| it.address == one.address && it != *one));
    model.require(clash.is_none(), || format!("{clash:?} shares its volume with another version"));
    let mut seen = BTreeSet::new();
    let entries: Vec<_> = model.processes.values().map(|it| it.entry.clone()).collect();
    for id in entries {
        model.require(model.state.entries.contains_key(&id), || {
            format!("{id} runs without an entry")
        });
        model.require(seen.insert(id.clone()), || format!("{id} runs twice"));
    }
}

/// The snapshot verifies, and each step that begins has a reason.
pub fn check_commit(model: &mut Model, before: &State) {
    let state = model.state.clone();
    let records: Vec<_> = state.records.values().map(|record| &record.value).collect();
    let entries: Vec<_> = state.entries.values().map(|entry| &entry.value).collect();
    let index: Vec<_> =
        model.items.values().filter(|it| keys::is_index(&it.key)).cloned().collect();
    let mut flaws =
        verify::flaws(&records, &entries, |_| (FlawKind::MissingDependency, "dependency"));
    flaws.extend(verify::index_flaws(&records, &entries, &index));
    model.require(flaws.is_empty(), || format!("the snapshot does not verify: {flaws:?}"));
    check_processes(model);

    for id in before.entries.keys().filter(|id| !state.entries.contains_key(id)) {
        model.log(format!("{id} is removed"));
    }
    for (service, replacing) in &mut model.replacing {
        let is_done = |&index: &u32| {
            let copies: Vec<_> = before.copies(&service.with_part(index)).collect();
            matches!(copies[..], [only] if only.step.is_none() && only.problems.is_empty())
        };
        let desired = before.records.get(service).map_or(0, |it| service::desired(&it.spec));
        replacing
            .retain(|index| *index < desired && !is_done(index) && !is_halted(&state, service));
    }
    for entry in entries.into_iter().filter(|entry| !entry.group) {
        let old = before.entries.get(&entry.id());
        if old.is_none_or(|old| old.status() != entry.status()) {
            model.log(format!("{} is {:?} {:?}", entry.id(), entry.status(), entry.problems));
            match (entry.address.kind(), entry.status()) {
                (service::KIND, Some(_)) => check_instance_step(model, before, entry),
                (route::KIND, Some(StepStatus::Deleting)) => check_unbind(model, entry),
                _ => {}
            }
        }
    }
}

/// Only a changed count, a changed version or a failure starts or retires an instance, and a
/// rollout replaces one batch at a time.
fn check_instance_step(model: &mut Model, before: &State, entry: &Entry) {
    let (id, service, index) = (entry.id(), entry.address.root(), entry.address.index().unwrap());
    let Some(record) = before.records.get(&service) else { return };
    let is_wanted = index < service::desired(&record.spec);
    let is_halted = is_halted(before, &service) || is_halted(&model.state, &service);
    let others = before.copies(&entry.address).filter(|it| it.generation != entry.generation);
    let others: Vec<_> = others.collect();
    let replaces = if entry.status() == Some(StepStatus::Creating) {
        model.require(is_wanted, || format!("{id} is created beyond the count"));
        let is_needless = !is_halted && others.iter().any(|it| is_current(record, it));
        model.require(!is_needless, || format!("{id} replaces an instance of the same version"));
        let is_resumed = !self::is_halted(&model.state, &service);
        let ignores_halt = !is_resumed && is_current(record, entry) && !others.is_empty();
        model.require(!ignores_halt, || format!("{id} continues a rollout that has failed"));
        !others.is_empty()
    } else {
        let is_only = is_wanted && others.is_empty() && entry.problems.is_empty();
        let is_needed = is_only && !is_halted && is_current(record, entry);
        model.require(!is_needed, || format!("{id} is retired although nothing changed for it"));
        let canary = |state: &State| {
            state.rollouts.get(&service).filter(|it| it.canary().is_some()).cloned()
        };
        let is_displaced =
            canary(before).zip(canary(&model.state)).is_some_and(|(before, rollout)| {
                before == rollout
                    && runs_good_version(&model.state, entry)
                    && others.iter().any(|it| guarded::is_new(&rollout, it))
            });
        model.require(!(is_displaced && is_wanted), || format!("{id} is retired for a canary"));
        is_only
    };
    if replaces && !is_halted {
        let batch = record.spec["rollout"]["batch"].as_u64().unwrap();
        let replacing = model.replacing.entry(service.clone()).or_default();
        replacing.insert(index);
        let count = replacing.len() as u64;
        model.require(count <= batch, || format!("{service} replaces {count} instances at once"));
    }
}

/// A binding is deleted only on request, never because its balancer cannot be read.
fn check_unbind(model: &mut Model, entry: &Entry) {
    let route = model.state.records.get(&entry.address.root());
    // A job may still be working on a removal that a later edit has taken back.
    let is_wanted = route.is_some_and(|route| {
        route::bindings(route).any(|it| it == entry.address)
            && route.serial == 1
            && model.state.entry(&route.address).is_some_and(|it| route.is_applied_in(it))
    });
    model.require(!is_wanted, || format!("{} is deleted although its route lists it", entry.id()));
}

/// A process is stopped only if it is retired, replaced or unhealthy. A retired one has been
/// drained first, unless that has timed out.
pub fn check_stop(model: &mut Model, pid: i32) {
    let process = &model.processes[&pid];
    let (id, endpoint, is_sick) =
        (process.entry.clone(), process.launch.listen, process.has_failed_check);
    model.log(format!("{id} (pid {pid}) gets its stop signal"));
    let step = model.state.in_flight(&id.address).and_then(|it| Some((it.id(), it.step.clone()?)));
    match step {
        _ if is_sick => {}
        Some((of, step)) if of == id && step.status == StepStatus::Deleting => {
            let holder = model.pools.iter().find(|(_, pool)| {
                let is_busy = |at| pool.busy_until.get(&at).is_some_and(|until| model.now < *until);
                endpoint.is_some_and(|at| pool.serving.contains(&at) || is_busy(at))
            });
            let holder = holder.map(|(name, _)| name.clone());
            let is_late = model.now.since(step.since) >= DRAIN_TIMEOUT;
            model.require(holder.is_none() || is_late, || {
                format!("{id} stops while {holder:?} uses it")
            });
        }
        Some((_, step))
            if id.address.kind() == balancer::KIND && step.status == StepStatus::Updating => {}
        _ => model.require(false, || format!("{id} is stopped for no reason")),
    }
}

/// Members are recorded, and have been healthy, before they get traffic. Foreign members stay.
pub fn check_pool_change(model: &mut Model, balancer: &str, pool: &str, change: &PoolChange) {
    let binding = Address::new(route::KIND, pool).unwrap().with_part(balancer);
    let mut recorded = route::owned(&model.state, &binding);
    // While a shared store is down, the agent may add an instance that only its own entry records.
    if model.is_shared {
        recorded.extend(
            model.state.entries_of(service::KIND).filter_map(|it| service::endpoint_of(it)),
        );
    }
    for member in &change.add {
        model.require(recorded.contains(member), || format!("{binding} adds {member} unrecorded"));
        let is_healthy = model.has_been_healthy.contains(member);
        model.require(is_healthy, || {
            format!("{binding} adds {member}, which has never been healthy")
        });
    }
    model.require(!change.drain.contains(&FOREIGN), || {
        format!("{binding} removes a foreign member")
    });
}

/// Returns how the world differs from the records, if it does.
pub fn difference(model: &Model) -> Option<String> {
    let state = &model.state;
    if let Some(address) = state.claims.keys().next() {
        return Some(format!("{address} is still claimed"));
    }
    if let Some(id) =
        state.entries.keys().find(|id| !state.records.contains_key(&id.address.root()))
    {
        return Some(format!("{id} has no record"));
    }
    if let Some(service) =
        state.rollouts.keys().chain(state.comparisons.keys().map(|it| &it.0)).next()
    {
        return Some(format!("{service} still has a rollout or a comparison"));
    }
    let is_weighted = |pool: &Pool| pool.serving.iter().any(|it| pool.weights.contains_key(it));
    if let Some((key, _)) = model.pools.iter().find(|(_, pool)| is_weighted(pool)) {
        return Some(format!("{key:?} still has weights"));
    }
    let running = |service: Address| {
        model.processes.values().filter(move |it| it.entry.address.root() == service)
    };
    for record in state.records_of(service::KIND) {
        let all: Vec<_> =
            running(record.address.clone()).map(|it| &state.entries[&it.entry]).collect();
        let mut indices: Vec<_> = all.iter().filter_map(|it| it.address.index()).collect();
        indices.sort_unstable();
        if !indices.iter().copied().eq(0..service::desired(&record.spec))
            || !all.iter().all(|entry| is_current(record, entry))
        {
            return Some(format!("{} runs {indices:?}, or an old version", record.address));
        }
    }
    let mut pools: Vec<_> =
        model.pools.iter().map(|(key, it)| (key.clone(), it.serving.clone())).collect();
    for record in state.records_of(route::KIND) {
        let service = Address::new(service::KIND, record.spec["service"].as_str()?).ok()?;
        let members: Endpoints = running(service).filter_map(|it| it.launch.listen).collect();
        for binding in route::bindings(record) {
            let key = (binding.part()?.to_owned(), binding.name().to_owned());
            let found = pools.extract_if(.., |(it, _)| *it == key).next().unwrap_or_default().1;
            if found != members {
                return Some(format!("{binding} serves {found:?}, not {members:?}"));
            }
        }
    }
    let left = pools.into_iter().find(|(_, serving)| !serving.is_empty());
    left.map(|(key, serving)| format!("{key:?} has no route and still serves {serving:?}"))
}
