//! Sends requests to the agent and waits until it has converged.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Run, summary::Summary};
use crate::{
    engine::{Cause, Delegate, Progress, Step, StepResult},
    kinds::placement::{self, CombinedReport},
    model::{
        Action, Address, Ask, Id, Phase, Place, Record, Revision, Span, StepReport, StepState,
        TargetReport, Verb, place::ON,
    },
    ops::{remote::GRACE, stack::error::Result},
    os::clock,
    store::{State, StoreError, Txn, Watch, keys},
};

/// How often a waiting operation checks that an agent is still running.
const AGENT_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long the store may be unreachable during a wait, such as in a leader election.
const MAX_OUTAGE: Duration = Duration::from_secs(15);
/// The limit on followed records listed in an operation, which is rewritten to the store at each
/// step.
const MAX_LISTED: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Settled,
    /// Until the count is right. A blocked or unfinished rollout is only a warning.
    Counted,
    /// Like `Counted`, but starting from a count of 0, so a failing version fails this change.
    Started,
}

/// One watch on the agent's reports, shared by all of an operation's waits.
pub struct Follower<'a> {
    run: &'a Run<'a>,
    view: watch::Receiver<View>,
    _task: Option<AbortOnDropHandle<()>>,
}

#[derive(Default)]
struct View {
    state: State,
    broken: Option<StoreError>,
}

impl<'a> Follower<'a> {
    /// Starts watching, and relays the agent's steps for the records in `scope` as the operation's
    /// own.
    pub async fn start(run: &'a Run<'a>, scope: &BTreeSet<Address>) -> Result<Self> {
        Self::counting(run, scope, None).await
    }

    /// Like [`Self::start`], and also advances the operation's progress for each `counted` action
    /// on that record's parts.
    pub async fn counting(
        run: &'a Run<'a>,
        scope: &BTreeSet<Address>,
        counted: Option<(Address, Action)>,
    ) -> Result<Self> {
        let kinds = &run.stack.kinds;
        let scope: BTreeSet<_> =
            scope.iter().filter(|address| kinds.is_delegated(address)).cloned().collect();
        if scope.is_empty() {
            return Ok(Self { run, view: watch::channel(View::default()).1, _task: None });
        }
        run.progress.edit(|own| own.follows = scope.iter().take(MAX_LISTED).cloned().collect());
        let mut ranges = keys::under(&[
            keys::CONVERGENCE,
            keys::TARGETS,
            keys::ROLLOUTS,
            keys::OPERATIONS,
            keys::PRESENCES,
        ]);
        ranges.extend(keys::of_kinds(kinds.with_places()));
        let state = State::load(run.store(), &ranges).await?;
        let watch = run.store().watch(&ranges, state.revision);
        let mut relay = StepForwarder {
            progress: run.progress.clone(),
            scope,
            counted,
            seen: BTreeMap::new(),
            active: BTreeSet::new(),
        };
        relay.relay_steps(&state);
        let (sender, view) = watch::channel(View { state, broken: None });
        Ok(Self {
            run,
            view,
            _task: Some(AbortOnDropHandle::new(tokio::spawn(relay.follow(watch, sender)))),
        })
    }

    /// Writes a request for each address. Returns the revision that the agent's answer will carry.
    pub async fn ask<'b>(
        &self,
        addresses: impl IntoIterator<Item = &'b Address>,
        ask: Ask,
    ) -> Result<Revision, StoreError> {
        let (mut txn, lease) = (Txn::default(), self.run.session.lease());
        for address in addresses {
            txn.put_leased(lease, keys::request(address, lease), &ask);
        }
        Ok(self.run.session.commit(txn).await?.revision().unwrap_or_default())
    }

    /// Waits until the address has converged at `revision` or later. Success may include a warning.
    pub async fn wait(
        &self,
        address: &Address,
        revision: Revision,
        until: Until,
    ) -> Result<Option<String>, String> {
        self.wait_in(None, address, revision, until).await
    }

    /// Like [`Self::wait`], but considers only one host or cluster if `only` is given.
    pub async fn wait_in(
        &self,
        only: Option<&Place>,
        address: &Address,
        revision: Revision,
        until: Until,
    ) -> Result<Option<String>, String> {
        let (mut view, here, began) = (self.view.clone(), &self.run.stack.here, Instant::now());
        if view.borrow().state.records.get(address).is_some_and(|it| it.spec.contains_key(ON)) {
            self.run.report_placements(address);
        }
        let is_ours = |state: &State, place: &Place| placement::is_ours(state, here, place);
        let limit =
            self.run.limits.timeout.or_else(|| view.borrow().state.records.get(address)?.timeout());
        let settled = async {
            let (mut canary, mut had_canary) = (None, false);
            loop {
                let needs_agent = |state: &State| {
                    !here.shared
                        || placement::all(state, address).iter().any(|it| is_ours(state, it))
                };
                if needs_agent(&view.borrow().state) {
                    self.run.stack.start_agent().await?;
                }
                let mut verdict = None;
                let has_verdict = view.wait_for(|view| {
                    let combined = CombinedReport::within(&view.state, address, only);
                    // Do not give up on a missing agent yet: this folder's is being started, and
                    // another may be about to start.
                    let is_awaited = |place| began.elapsed() < GRACE || is_ours(&view.state, place);
                    let at_work = |state: &State| self.others_may_unblock(state);
                    if view.broken.is_some() || !combined.missed.iter().any(is_awaited) {
                        verdict = view.verdict(address, &combined, (revision, until), at_work);
                    }
                    verdict.is_some()
                });
                drop(timeout(AGENT_CHECK_INTERVAL, has_verdict).await);
                if had_canary && !view.borrow().state.records.contains_key(address) {
                    return Err("it was deleted before its canary was promoted".to_owned());
                }
                if let Some(verdict) = verdict {
                    return verdict;
                }
                self.show_wait(address);
                if until == Until::Settled {
                    self.show_canary(address, &mut canary);
                    had_canary |=
                        canary.is_some() && view.borrow().state.records.contains_key(address);
                }
            }
        };
        let limit = limit.unwrap_or(Duration::MAX);
        let ended = self.run.cancel.run_until_cancelled(timeout(limit, settled)).await;
        self.run.progress.edit(|own| {
            own.active.retain(|step| step.address != *address || step.state != StepState::Waiting);
        });
        match ended {
            Some(Ok(verdict)) => verdict,
            Some(Err(_)) => Err(format!(
                "not finished within {}; the agent is still working on it",
                Span(limit)
            )),
            None => Ok(Some(format!(
                "no longer waiting for {address}; the agent is still working on it"
            ))),
        }
    }

    /// Shows a long wait in the operation's progress, unless a step on the record is already shown.
    fn show_wait(&self, address: &Address) {
        let why =
            CombinedReport::of(&self.view.borrow().state, address).report.and_then(|it| it.message);
        let note =
            format!("for the agent{}", why.map(|why| format!(": {why}")).unwrap_or_default());
        self.run.progress.edit(|own| {
            match own.active.iter_mut().find(|it| it.address == *address) {
                Some(step) if step.state == StepState::Waiting => step.note = Some(note),
                Some(_) => {}
                None => {
                    let step = StepReport::running(address.clone(), Action::Update, own.started);
                    own.active.push(StepReport {
                        state: StepState::Waiting,
                        note: Some(note),
                        ..step
                    });
                }
            }
        });
    }

    /// Says what the service's canary is waiting for, if that differs from what was `shown` last.
    fn show_canary(&self, address: &Address, shown: &mut Option<String>) {
        let note = self.view.borrow().state.rollouts.get(address).and_then(|rollout| {
            let (canary, name) = (rollout.canary()?, &rollout.new_name);
            let end = if canary.is_manual {
                format!(", then `trueup promote {}`", address.name())
            } else {
                String::new()
            };
            Some(format!("{} of {name}: {} of watching{end}", StepReport::FOR_CANARY, canary.watch))
        });
        if note.is_some() || shown.is_some() {
            self.run.progress.note(address, note.as_deref().unwrap_or_default());
        }
        if std::mem::replace(shown, note.clone()) != note && note.is_some() {
            let step = StepReport::running(address.clone(), Action::Update, clock::now());
            self.run.progress.relay(&StepReport { state: StepState::Waiting, note, ..step });
        }
    }

    /// Returns whether another operation may still run the step that a blocked record needs. One
    /// that is only waiting for the agent counts only if it started first, so that two never wait
    /// for each other.
    fn others_may_unblock(&self, state: &State) -> bool {
        let own = (self.run.progress.watch().borrow().started, self.run.session.lease());
        let others =
            state.operations.values().filter(|other| other.id != own.1 && other.verb.takes_steps());
        others.flat_map(|other| other.active.iter().map(move |step| (other, step))).any(
            |(other, step)| {
                let acts = step.state == StepState::Running
                    && !self.run.stack.kinds.is_delegated(&step.address);
                acts || (other.started, other.id) < own
            },
        )
    }

    /// Has the agent check all these addresses at once, and reports those that have problems.
    pub async fn verify(&self, addresses: &[&Address], ask: Ask) -> Result<Summary> {
        let mut summary = Summary::default();
        if addresses.is_empty() {
            return Ok(summary);
        }
        let revision = self.ask(addresses.iter().copied(), ask).await?;
        let verdicts =
            join_all(addresses.iter().map(|address| self.wait(address, revision, Until::Settled)))
                .await;
        for (address, verdict) in addresses.iter().zip(verdicts) {
            let targets = self.targets(address);
            for report in targets.iter().filter(|report| report.answers >= revision) {
                summary.add_target(report);
            }
            match verdict {
                // A target's error is reported under the target's own name.
                Err(_) if targets.iter().any(|report| report.error.is_some()) => {}
                verdict => summary.add_wait(address, verdict),
            }
        }
        Ok(summary)
    }

    /// Returns a warning if what converged is a later change to the record rather than ours.
    pub fn superseded_warning(&self, ours: &Record) -> Option<String> {
        let view = self.view.borrow();
        let now = view.state.records.get(&ours.address);
        let now = now.filter(|now| (&now.hash, &now.vars) != (&ours.hash, &ours.vars))?;
        Some(format!(
            "{} was changed again during this operation by {}, and now runs with that change; see `trueup history {0}`",
            ours.address, now.changed_by
        ))
    }

    pub fn targets(&self, route: &Address) -> Vec<TargetReport> {
        let view = self.view.borrow();
        let reports = view.state.targets.range(route..).map(|(_, report)| &report.value);
        reports.take_while(|report| report.address.is_within(route)).cloned().collect()
    }
}

impl View {
    fn verdict(
        &self,
        address: &Address,
        combined: &CombinedReport,
        (revision, until): (Revision, Until),
        others_may_unblock: impl Fn(&State) -> bool,
    ) -> Option<Result<Option<String>, String>> {
        let state = &self.state;
        if let Some(error) = &self.broken {
            return Some(Err(error.to_string()));
        }
        if state.revision < revision {
            return None;
        }
        if !state.records.contains_key(address) && state.family(address).next().is_none() {
            return Some(Ok(None));
        }
        let report = combined.since(revision)?;
        let message = report.message.clone().unwrap_or_default();
        // A host is unreachable, and the other hosts have finished what they can.
        if let Some(unreachable_message) =
            combined.unreachable_message(state).filter(|_| report.phase != Phase::Working)
        {
            let others = report.message.as_ref().map(|it| format!("; {it}")).unwrap_or_default();
            return Some(Err(format!(
                "{unreachable_message}; it will catch up when its agent is back{others}"
            )));
        }
        match report.phase {
            Phase::Settled => state.records.contains_key(address).then_some(Ok(None)),
            Phase::Failed if until == Until::Started => Some(Err(message)),
            _ if until != Until::Settled
                && combined.missed.is_empty()
                && report.at_count
                && report.message.is_some() =>
            {
                Some(Ok(Some(format!("{address}: {message}"))))
            }
            Phase::Working => None,
            // Another operator's steps may still unblock the record.
            Phase::Blocked if others_may_unblock(state) => None,
            Phase::Blocked | Phase::Failed => Some(Err(message)),
        }
    }
}

#[async_trait]
impl Delegate for Follower<'_> {
    fn may_recreate(&self, address: &Address) -> bool {
        self.run.may_recreate(address)
    }

    async fn run(&self, step: &Step) -> StepResult {
        let is_count_drift = step.cause == Cause::Drift
            && step.repairs.iter().any(|it| it.field.ends_with("instances"));
        let ask = match (step.action, self.run.author().verb) {
            (Action::Delete, _) => Ask::Look,
            _ if is_count_drift => Ask::Retry,
            (_, Verb::Apply | Verb::Rollback | Verb::Retry | Verb::Run) => Ask::Resume,
            _ => Ask::Retry,
        };
        let revision = match self.ask([&step.address], ask).await {
            Ok(revision) => revision,
            Err(error) => return error.into(),
        };
        match self.wait(&step.address, revision, Until::Settled).await {
            Ok(None) => StepResult::Done(step.action),
            Ok(Some(_)) => StepResult::cancelled(),
            Err(error) => StepResult::Failed(error),
        }
    }
}

struct StepForwarder {
    progress: Progress,
    scope: BTreeSet<Address>,
    counted: Option<(Address, Action)>,
    /// How many of each agent's finished steps have been relayed.
    seen: BTreeMap<Id, usize>,
    /// The steps already relayed as started or waiting.
    active: BTreeSet<(Address, Action, bool)>,
}

impl StepForwarder {
    async fn follow(mut self, mut watch: Box<dyn Watch>, view: watch::Sender<View>) {
        let mut failing = None;
        while view.borrow().broken.is_none() {
            let update = watch.next().await;
            match &update {
                Err(StoreError::Unreachable { .. })
                    if failing.get_or_insert_with(Instant::now).elapsed() < MAX_OUTAGE =>
                {
                    continue;
                }
                _ => failing = None,
            }
            // Relay the steps before any wait can see the result that they led to.
            view.send_modify(|view| {
                view.broken = update.and_then(|update| view.state.apply(&update)).err();
                self.relay_steps(&view.state);
            });
        }
    }

    fn relay_steps(&mut self, state: &State) {
        let started = self.progress.watch().borrow().started;
        // A step on a record as a whole is reported by the operation itself, unless it has a warning.
        let ours =
            |address: &Address| address.part().is_some() && self.scope.contains(&address.root());
        let warns = |step: &StepReport| {
            step.state == StepState::Warned && self.scope.contains(&step.address)
        };
        let mut active = BTreeSet::new();
        for agent in state.operations.values().filter(|operation| operation.verb == Verb::Agent) {
            let seen = self.seen.insert(agent.id, agent.logged).unwrap_or(0);
            let finished = agent.finished_after(seen).filter(|step| step.ended >= Some(started));
            let mut fresh: Vec<_> =
                finished.filter(|step| ours(&step.address) || warns(step)).collect();
            for step in agent.value.active.iter().filter(|step| ours(&step.address)) {
                let key = (step.address.clone(), step.action, step.state == StepState::Waiting);
                fresh.extend((!self.active.contains(&key)).then_some(step));
                active.extend([(key.0.clone(), key.1, false), key]);
            }
            for step in fresh {
                self.progress.relay(step);
                if matches!(step.state, StepState::Done | StepState::Warned)
                    && self.counted == Some((step.address.root(), step.action))
                {
                    self.progress.advance();
                }
            }
        }
        self.active = active;
    }
}
