//! Reports where a service's rollout stands in one place, and marks the service as applied there
//! once it is over.

use super::{guard::Guard, steps::instance_failure_message};
use crate::{
    agent::controllers::context::{Blocker, Context, Reconciled, placements},
    kinds::service::{self, RolloutState, Version},
    model::{Entry, Fields, Phase, Record},
    rollout::{self, Verdict},
};

/// What a round has found.
pub struct Outcome {
    pub verdict: Verdict,
    /// The wanted version and the inputs that it comes from, or why they are not known.
    pub desired: Result<(Version, Fields), Blocker>,
    /// The good version with a newer restart counter, if that is rolled out instead.
    pub restarted: Option<Version>,
    /// Set while a reload is not over.
    pub reload: Option<Blocker>,
    pub first: Option<rollout::Instance>,
}

pub fn conclude(
    cx: &Context,
    (record, guard): (&Record, &Guard),
    Outcome { verdict, desired, restarted, reload, first }: Outcome,
    (placement_entry, rollout_state): (&mut Entry, &mut RolloutState),
    out: &mut Reconciled,
) {
    out.at_count = matches!(verdict, Verdict::Steady | Verdict::Rolling);
    if let Some(status) = guard.canary_status(cx, record).filter(|_| out.at_count) {
        out.is_waiting_long = out.active.is_empty();
        return out.report(status);
    }
    let is_cause = |phase| phase == Phase::Failed && matches!(verdict, Verdict::Unhealthy { .. });
    if let Some(reload) = reload.filter(|&(phase, _)| verdict == Verdict::Steady || is_cause(phase))
    {
        return out.report(reload);
    }
    if let Some(restarted) = restarted.filter(|_| verdict == Verdict::Steady) {
        if let Some(halt) = &rollout_state.halted {
            return out.report((Phase::Failed, format!("the restart failed: {}", halt.reason)));
        }
        (rollout_state.good, rollout_state.batch) = (Some(restarted), None);
    }
    match (&verdict, desired, &rollout_state.halted) {
        (Verdict::Working, ..) => {}
        (Verdict::Rolling, ..) => out.report((Phase::Working, "rollout in progress".into())),
        (Verdict::Unhealthy { index, reason }, ..) => {
            out.report((
                Phase::Failed,
                instance_failure_message(&record.address.with_part(index), reason),
            ));
        }
        // Dependencies matter only for a rollout, and none is pending.
        (Verdict::Steady, Err(_), None) if record.is_applied_in(placement_entry) => {
            out.phase = Phase::Settled;
        }
        (_, Err(blocker), _) => out.report(blocker),
        (_, _, Some(halt)) => out.report((
            Phase::Failed,
            format!("rollout failed; keeping the last good version: {}", halt.reason),
        )),
        (_, Ok((version, inputs)), None) => {
            (out.phase, rollout_state.batch) = (Phase::Settled, None);
            if first.is_some() {
                let may_fail = |old: &Version| {
                    cx.place.is_host()
                        && guard.rollout.as_ref().is_some_and(|it| !old.has(&it.version))
                };
                let spec = rollout_state.good_spec.replace(record.hash.clone());
                if let Some(old) = rollout_state.good.replace(version).filter(may_fail) {
                    rollout_state.previous = Some((old, spec));
                }
            }
            if cx.place.is_host() {
                placements::mark_placement_applied(placement_entry, record, &inputs);
                placement_entry.inputs.clone_from(&inputs);
                cx.mark_applied_if_complete(out, record, inputs);
            } else {
                cx.mark_record_applied(placement_entry, record, inputs);
                if let Some(first) = first {
                    placement_entry.outputs =
                        first.port.map(service::endpoint).map(service::outputs).unwrap_or_default();
                }
            }
        }
    }
}
