//! Reconciles one service in one cluster: computes what the cluster should run, and reports the
//! status.

mod keeper;
mod keepers;

use std::time::Duration;

use serde::Deserialize;

use self::keeper::{Standing, Wish};
pub use self::keepers::Keepers;
use super::{
    pass::{Obstacle, Pass, Tending},
    shares,
};
use crate::{
    engine::{Limits, resolve},
    kinds::{cluster, placement, service},
    model::{Address, Ask, Fields, Id, Phase, ProcessState, Record, Span, StepState, fields},
    runtime::{
        cluster::{Assignment, Owner, Workload},
        spec::Rollout,
    },
};

/// Extra time for the cluster to fail a rollout by itself, and possibly roll it back.
const OWN_VERDICT: Duration = Duration::from_secs(5);

pub fn tend(pass: &mut Pass, address: &Address, tending: &mut Tending) {
    let (state, at) = (pass.state, pass.place.placement_of(address));
    let record = state.records.get(address).map(|record| &record.value);
    if record.is_some() && state.entry(address).is_none() {
        return pass.save(tending, &pass.group(address));
    }
    let recorded = state.entry(&at).and_then(|share| Assignment::recorded(share));
    let placed = record.filter(|record| record.places().contains(&pass.place));
    let desired = placed.map(|record| desired(pass, record, recorded.as_ref()));
    let (wanted, obstacle) = match (&desired, record) {
        (Some(Ok((assignment, _))), _) => (Some(assignment.clone()), None),
        // Only a new version has to wait; a change of count never does.
        (Some(Err(obstacle)), Some(record)) => {
            let instances = count(pass, record);
            (recorded.clone().map(|it| Assignment { instances, ..it }), Some(obstacle.clone()))
        }
        (_, record) => {
            let held = match record {
                Some(record) => pass.handover_of_all(record),
                None => pass.dependent(address).filter(|_| !pass.has_only_stuck_routes(address)),
            };
            (recorded.clone().filter(|_| held.is_some()), held)
        }
    };
    let Some(watched) = wanted.clone().or(recorded.clone()) else {
        return match (
            obstacle.or_else(|| record.map_or_else(|| pass.dependent(address), |_| None)),
            record,
        ) {
            (Some(obstacle), _) => tending.stand(obstacle),
            (None, None) => pass.dissolve(tending, address),
            (None, Some(_)) => pass.save(tending, &pass.group(address)),
        };
    };
    let asked = |kinds: &[Ask]| {
        state
            .requests_for(address)
            .filter(|it| kinds.contains(&it.value))
            .map(|it| it.revision)
            .max()
    };
    let of_cluster = pass.place.address();
    let stated = Limits::default().stated(
        state.records.get(of_cluster).map(|it| &**it),
        state.entry(of_cluster).map(|it| &**it),
    );
    let wish = Wish {
        is_due: wanted != recorded || state.in_flight(&at).is_some(),
        is_wanted: wanted.is_some(),
        lets_go: recorded.as_ref().is_some_and(|made| is_attached_to(pass, made)),
        assignment: watched,
        adopts: record.is_some_and(Record::adopts),
        asked: state.asked(address),
        repair: asked(&[Ask::Repair, Ask::Retry]),
        resume: asked(&[Ask::Resume]),
        timeout: stated.unwrap_or(cluster::TIMEOUT),
    };
    let standing = pass.keepers.want(&at, &pass.place, &wish);
    if let Some(open) = state.in_flight(&at).filter(|open| !state.is_interrupted(open)) {
        tending.show(open, StepState::Running, None);
    }
    let Some(standing) = standing else { return };
    match (&standing.error, wish.is_due) {
        (Some(error), _) => return tending.stand((Phase::Failed, error.clone())),
        (None, true) => return,
        (None, false) => {}
    }
    let is_up = judge(pass, address, &wish.assignment, &standing, tending);
    let Some(mut share) = state.entry(&at).filter(|_| is_up).map(|it| it.value.clone()) else {
        return;
    };
    match (desired, placed, obstacle) {
        (Some(Ok((_, inputs))), Some(record), _) => {
            shares::mark_applied(&mut share, record, &inputs);
            pass.save(tending, &share);
            pass.tidy_shares(tending, record);
            pass.complete(tending, record, inputs);
        }
        (_, Some(record), Some(_)) if record.is_applied_in(&share) => {}
        (.., Some(obstacle)) => tending.stand(obstacle),
        _ => {}
    }
}

fn count(pass: &Pass, record: &Record) -> u32 {
    placement::indices(pass.state, record, &pass.place).iter().map(|_| 1).sum()
}

fn desired(
    pass: &Pass,
    record: &Record,
    recorded: Option<&Assignment>,
) -> Result<(Assignment, Fields), Obstacle> {
    pass.due_beneath(record).map_or(Ok(()), Err)?;
    let inputs = pass.inputs(record)?;
    let cluster = resolve::settled(pass.state, pass.place.address()).map(|it| it.inputs.clone());
    let stack = recorded.map(|it| it.owner.stack).or(pass.state.mark).unwrap_or(Id(0));
    let owner = Owner { stack, share: pass.place.placement_of(&record.address) };
    Ok((Assignment::new(owner, &inputs, cluster.unwrap_or_default(), count(pass, record)), inputs))
}

/// Returns whether a service now attaches to the workload that this one created, which must then be
/// kept.
fn is_attached_to(pass: &Pass, made: &Assignment) -> bool {
    let mut all = pass.state.records_of(service::KIND);
    all.any(|it| {
        it.spec.get("attach").is_some_and(|name| *name == made.name)
            && it.places().contains(&pass.place)
    })
}

/// Sets the status. Returns whether everything that the cluster should run is healthy and in the
/// balancers.
fn judge(
    pass: &Pass,
    service: &Address,
    assignment: &Assignment,
    standing: &Standing,
    tending: &mut Tending,
) -> bool {
    let (name, noun) = (&assignment.name, standing.noun);
    let Some(found) = &standing.found else {
        let remedy = if assignment.workload.is_some() {
            "; run `trueup reconcile` to recreate it"
        } else {
            ""
        };
        tending.stand((Phase::Failed, format!("{noun} {name} is missing{remedy}")));
        return false;
    };
    let (count, healthy) = (found.count as usize, found.healthy());
    let links = pass.links_of(service);
    let serving = found.members.iter().filter(|it| it.state == ProcessState::Healthy);
    let has_joined = |at| links.have_joined(at);
    let are_up = healthy == count && found.members.len() == count;
    tending.at_count = are_up && serving.filter_map(|member| member.endpoint).all(has_joined);
    let workload = assignment.workload.as_ref().and_then(|it| fields::parse::<Workload>(it).ok());
    let stated = pass.state.records.get(service).and_then(|it| it.spec.get("rollout"));
    let stated = stated.and_then(|it| Rollout::deserialize(it).ok()).unwrap_or_default();
    let patience = workload.as_ref().map_or(stated.timeout.0, |it| it.deadline() + OWN_VERDICT);
    let failure = if workload.is_some() && found.version != assignment.version() {
        Some(format!(
            "{noun} {name} is not running this version: it was rolled back or stopped in the cluster"
        ))
    } else if tending.at_count && (workload.is_none() || found.is_rolled_out) {
        tending.phase = Phase::Settled;
        tending.message = (found.count != assignment.instances).then(|| {
            format!("scaled to {count} outside trueup (desired {})", assignment.instances)
        });
        return true;
    } else {
        let late = format!("{healthy} of {count} ready; no progress for {}", Span(patience));
        found.failure.clone().or((standing.since.elapsed() >= patience).then_some(late))
    };
    let ailment = found.members.iter().find_map(|it| {
        Some(format!(
            "; {}: {} (see `trueup logs {}`)",
            it.handle(),
            it.reason.as_ref()?,
            service.name()
        ))
    });
    if let Some(failure) = failure {
        tending.stand((Phase::Failed, failure + &ailment.unwrap_or_default()));
    }
    false
}
