//! Keeps a service's guarded rollout: begins it, lets [`guard`] judge its traffic, promotes its
//! canary, and takes a failure to every host.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    agent::controllers::context::{Blocker, Context, Reconciled},
    engine::Journal,
    kinds::{
        guarded, placement,
        service::{Halt, Label, RolloutState, Version},
    },
    model::{
        Address, Entry, Fields, Phase, Place, Record, Span,
        rollout::{Canary, GuardedRollout, RolloutFailure, RolloutStage},
    },
    rollout::guard::{self, Judgement},
    store::keys,
};

/// How long a rollout waits for a balancer's agent to say whether the service has traffic.
const FIRST_REPORT_WITHIN: Duration = Duration::from_secs(5);

/// What the guarded rollout means for this round.
#[derive(Default)]
pub struct Guard {
    pub rollout: Option<GuardedRollout>,
    /// Whether the new version must not replace any instance yet.
    pub holds: bool,
    /// Whether the new version's instances have been taken out of the balancers.
    is_excluded: bool,
}

impl Guard {
    /// Takes over the stored rollout, as is right while it is unknown which version is wanted.
    pub fn stored(cx: &Context, service: &Address) -> Self {
        Self {
            rollout: cx.state.rollouts.get(service).map(|it| it.value.clone()),
            ..Self::default()
        }
    }

    /// Brings the rollout up to date with the wanted version and with the traffic.
    pub fn advance(
        &mut self,
        cx: &Context,
        record: &Record,
        (wanted, inputs): (&Version, &Fields),
        rollout_state: &RolloutState,
    ) {
        let service = &record.address;
        let applied = cx.state.entry(service).map(|it| &it.inputs).filter(|it| *it != inputs);
        let applied = applied.and_then(|it| Version::of(it).ok());
        let Some(applied) = applied.filter(|it| it.id() != wanted.id()) else {
            return self.rollout = None;
        };
        let is_over =
            |it: &RolloutFailure| it.attempt != wanted.settings() || cx.is_resumed(service, it.at);
        // As in `Halt::is_about`, a version that has failed stays so if only its restarts change.
        let is_new = applied.id().launch != wanted.id().launch;
        if let Some(failed) = self.rollout.as_mut().filter(|it| is_new && it.failure().is_some()) {
            failed.version.restarts = wanted.id().restarts;
        }
        self.rollout.take_if(|it| it.version != wanted.id() || it.failure().is_some_and(is_over));
        if self.rollout.is_none() && rollout_state.halted.is_none() {
            self.rollout = begin(cx, record, wanted, &applied);
        }
        let Some(rollout) = &mut self.rollout else { return };
        if rollout.canary().is_some() {
            rollout.stage =
                wanted.rollout.canary().map_or(RolloutStage::Rolling, RolloutStage::Canary);
        }
        let has_old = guarded::serving(cx.state, service, rollout).1 > 0;
        if rollout.failure().is_none() {
            let judgement = guard::judge(rollout, &guarded::comparison(cx.state, service, rollout));
            self.holds = match (judgement, rollout.canary()) {
                (Judgement::Worse(evidence), _) => {
                    rollout.stage = failed(cx, wanted, evidence, true);
                    false
                }
                (Judgement::Passed, Some(Canary { is_manual: false, .. })) => {
                    rollout.stage = RolloutStage::Rolling;
                    false
                }
                (_, Some(_)) => true,
                (Judgement::Undecided, None) => has_old,
                (Judgement::Passed, None) => has_old && lacks_report(cx, service, rollout),
            };
        }
        self.is_excluded = has_old && self.fails_requests();
    }

    /// Halts this place's rollout if it has failed anywhere, and resumes it if it has begun anew.
    pub fn share_failure(&self, wanted: &Version, placement: &mut Entry, own: &mut RolloutState) {
        let Some(rollout) = &self.rollout else { return own.previous = None };
        let Some(RolloutFailure { at, reason, .. }) = rollout.failure() else {
            if own.halted.take_if(|halt| halt.at < rollout.began).is_some() {
                own.batch = None;
            }
            return;
        };
        own.halted.get_or_insert_with(|| Halt::new(wanted, *at, reason.clone()));
        // This host had finished before the failure.
        if let Some((good, spec)) = own.previous.take() {
            (own.good, own.good_spec, placement.applied) = (Some(good), spec, None);
        }
    }

    /// Makes this place's failure one of the whole rollout, if other hosts must follow it.
    pub fn note_halt(&mut self, cx: &Context, wanted: &Version, halt: &Halt) {
        let concerns_all = |it: &&mut GuardedRollout| {
            it.canary().is_some() || (wanted.rollout.revert && it.failure().is_none())
        };
        if let Some(rollout) = self.rollout.as_mut().filter(concerns_all) {
            rollout.stage = failed(cx, wanted, halt.reason.clone(), false);
        }
    }

    pub fn fails_requests(&self) -> bool {
        self.rollout.as_ref().and_then(GuardedRollout::failure).is_some_and(|it| it.fails_requests)
    }

    /// Returns whether an instance of this version has been taken out of the balancers.
    pub fn is_faulty(&self, version: &Version) -> bool {
        self.is_excluded && self.rollout.as_ref().is_some_and(|it| version.has(&it.version))
    }

    /// Returns the indices that get a canary, while there is one.
    pub fn canaries(&self, cx: &Context, service: &Address) -> Option<BTreeSet<u32>> {
        guarded::canary_indices(cx.state, service, self.rollout.as_ref().filter(|_| self.holds)?)
    }

    /// Returns what the canary is waiting for.
    pub fn canary_status(&self, cx: &Context, record: &Record) -> Option<Blocker> {
        let (rollout, service) = (self.rollout.as_ref()?, &record.address);
        let (canary, name) = (rollout.canary().filter(|_| self.holds)?, &rollout.new_name);
        let is_watched =
            guarded::comparison(cx.state, service, rollout).watched() >= canary.watch.0;
        Some(if placement::due(cx.state, record) == 0 {
            (Phase::Blocked, format!("the canary of {name} waits for the service to run again"))
        } else if is_watched && canary.is_manual {
            let command = format!("trueup promote {}", service.name());
            (Phase::Working, format!("the canary of {name} is waiting for `{command}`"))
        } else {
            (Phase::Working, format!("watching the canary of {name} for {}", Span(canary.watch.0)))
        })
    }

    /// Stores the rollout, and makes the round's moves conditional on the stage that they are for.
    pub fn save(self, cx: &Context, service: &Address, out: &mut Reconciled) {
        let (stored, key) = (cx.state.rollouts.get(service), keys::rollout(service));
        if stored.map(|it| &it.value) != self.rollout.as_ref() {
            Journal::guard(&mut out.txn, cx.state, service);
            match &self.rollout {
                Some(rollout) => out.txn.put(key.clone(), rollout),
                None => out.txn.remove(key.clone()),
            };
        }
        if !out.txn.is_empty() && (stored.is_some() || self.rollout.is_some()) {
            out.txn.expect(key, stored.map(|it| it.revision));
        }
    }
}

fn failed(cx: &Context, wanted: &Version, reason: String, fails_requests: bool) -> RolloutStage {
    let (attempt, at) = (wanted.settings(), cx.state.revision);
    RolloutStage::Failed(RolloutFailure { attempt, at, reason, fails_requests })
}

/// Returns a new rollout, unless it would have nothing to compare or to share.
fn begin(
    cx: &Context,
    record: &Record,
    wanted: &Version,
    applied: &Version,
) -> Option<GuardedRollout> {
    let (state, service) = (cx.state, &record.address);
    // A restart has no other version to keep, and a rollback must not wait.
    let is_rollback =
        record.skips_canary && state.entry(service).is_some_and(|it| !record.is_applied_in(it));
    let canary = wanted
        .rollout
        .canary()
        .filter(|_| applied.id().launch != wanted.id().launch && !is_rollback);
    let is_needed = canary.is_some()
        || (wanted.rollout.revert && cx.place.is_host())
        || guarded::balancer_places(state, service).next().is_some();
    let mut rollout = is_needed.then(|| GuardedRollout {
        version: wanted.id(),
        began: state.revision,
        since: cx.now,
        deployed: wanted.label.as_ref().map_or(record.changed_at, |label| label.at),
        new_name: wanted.label.as_ref().map(Label::name).unwrap_or_default(),
        old_name: String::new(),
        stage: RolloutStage::Rolling,
    })?;
    let instances = state.parts(service).filter(|it| !it.group && !it.place().is_cluster());
    let (new, old): (Vec<_>, Vec<_>) = instances.partition(|it| guarded::is_new(&rollout, it));
    // An old instance may also be the canary of an earlier deploy, which is the newest copy.
    let oldest = old.into_iter().min_by_key(|it| Label::of(it).map(|label| label.revision))?;
    rollout.old_name =
        Label::of(oldest).map_or_else(|| "the old version".to_owned(), |it| it.name());
    if rollout.old_name == rollout.new_name {
        rollout.new_name += " restarted";
    }
    // After an import, the rollout may be past its canary already.
    if let Some(canary) = canary.filter(|it| new.len() <= it.count as usize) {
        rollout.stage = RolloutStage::Canary(canary);
    }
    Some(rollout)
}

/// Returns whether a balancer's agent is about to publish its first comparison.
fn lacks_report(cx: &Context, service: &Address, rollout: &GuardedRollout) -> bool {
    let state = cx.state;
    let machine = |place: &Place| state.presences.get(place.address()).map(|it| &it.value.machine);
    let has_reported = |place: Place| {
        guarded::comparisons(state, service, rollout)
            .any(|(agent, _)| machine(&agent) == machine(&place))
    };
    cx.now.since(rollout.since) < FIRST_REPORT_WITHIN
        && guarded::balancer_places(state, service)
            .any(|place| !placement::is_unreachable(state, &place) && !has_reported(place))
}
