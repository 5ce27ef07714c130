//! Runs a plan's steps in parallel, each as soon as its prerequisites have succeeded.

use std::collections::{BTreeMap, VecDeque};

use async_trait::async_trait;
use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{
    Context, decision::Cause, plan::Plan, planned_step::Step, step::Runner, step_result::StepResult,
};
use crate::{
    model::{Action, Address, StepState},
    store::State,
};

/// The maximum number of blocked steps that are listed as waiting.
const WAITING_SHOWN: usize = 6;

/// Hands a step to the agent, and waits for the result.
#[async_trait]
pub trait Delegate: Sync {
    async fn run(&self, step: &Step) -> StepResult;

    /// Whether the operator has agreed to this resource being deleted and recreated.
    fn may_recreate(&self, _address: &Address) -> bool {
        true
    }
}

/// Executes the plan and returns one result per step. `planned` contains the records as they were
/// planned and committed. A step is skipped if its record has changed since, or if a step that it
/// depends on failed.
pub async fn execute(
    context: Context<'_>,
    plan: &Plan,
    planned: &State,
    delegate: &dyn Delegate,
) -> Vec<StepResult> {
    let steps = &plan.steps[..];
    context.progress.stage(steps.iter().filter(|step| step.is_shown()).count());
    let mut schedule = Schedule {
        context,
        plan,
        steps,
        results: vec![None; steps.len()],
        not_created: BTreeMap::new(),
    };
    for is_late in [false, true] {
        schedule.run(Half { steps, is_late }, planned, delegate).await;
    }
    schedule
        .results
        .into_iter()
        .map(|result| result.unwrap_or_else(StepResult::cancelled))
        .collect()
}

/// The deletes at the end of a plan, or all the steps before them.
#[derive(Clone, Copy)]
struct Half<'a> {
    steps: &'a [Step],
    is_late: bool,
}

impl<'a> Half<'a> {
    fn has(self, at: usize) -> bool {
        (self.steps[at].action == Action::Delete && !self.steps[at].early) == self.is_late
    }

    fn all(self) -> impl Iterator<Item = usize> + 'a {
        (0..self.steps.len()).filter(move |&at| self.has(at))
    }

    fn before(self, step: &'a Step) -> impl DoubleEndedIterator<Item = usize> + 'a {
        step.after.iter().copied().filter(move |&at| self.has(at))
    }
}

struct Schedule<'a> {
    context: Context<'a>,
    plan: &'a Plan,
    steps: &'a [Step],
    results: Vec<Option<StepResult>>,
    /// By [`Step::resource_type`], an address whose create or import did not succeed.
    not_created: BTreeMap<&'a str, &'a Address>,
}

impl Schedule<'_> {
    async fn run(&mut self, half: Half<'_>, planned: &State, delegate: &dyn Delegate) {
        let Self { context, plan, steps, .. } = *self;
        let mut dependents = vec![Vec::new(); steps.len()];
        let mut unmet = vec![0_usize; steps.len()];
        for at in half.all() {
            for before in half.before(&steps[at]) {
                dependents[before].push(at);
                unmet[at] += 1;
            }
        }
        let mut shown = self.show_waiting(half);
        let mut ready: VecDeque<usize> = half.all().filter(|&at| unmet[at] == 0).collect();
        let mut running = FuturesUnordered::new();
        let mut room = context.limits.parallel * context.limits.light;
        loop {
            while let Some(at) = ready.pop_front() {
                let step = &steps[at];
                let weight = weight(context, step, planned);
                if weight > room {
                    ready.push_front(at);
                    break;
                }
                room -= weight;
                let blocker = self.blocker(step);
                running.push(async move {
                    let result = match blocker {
                        Some(skipped) => skipped,
                        None => perform(context, step, plan, planned, delegate).await,
                    };
                    (at, weight, result)
                });
            }
            let Some((at, weight, result)) = running.next().await else {
                // Only old copies that depend on each other's addresses can remain; any order will
                // do.
                let Some(stuck) = half.all().find(|&at| self.results[at].is_none()) else {
                    return;
                };
                unmet[stuck] = usize::MAX;
                ready.push_back(stuck);
                continue;
            };
            room += weight;
            self.report(&steps[at], &result);
            if let Step {
                action: Action::Create | Action::Import,
                resource_type: Some(of),
                address,
                ..
            } = &steps[at]
                && !result.succeeded()
            {
                self.not_created.insert(of, address);
            }
            self.results[at] = Some(result);
            for &dependent in &dependents[at] {
                unmet[dependent] -= 1;
                match (unmet[dependent], steps[dependent].delegated) {
                    (0, true) => ready.push_front(dependent),
                    (0, false) => ready.push_back(dependent),
                    _ if shown.get(&dependent) == Some(&at) => {
                        if let Some((next, note)) = self.awaited(&steps[dependent], half) {
                            context.progress.note(&steps[dependent].address, &note);
                            shown.insert(dependent, next);
                        }
                    }
                    _ => {}
                }
            }
        }
    }

    fn is_stopping(&self) -> bool {
        self.context.cancel.is_cancelled() || self.context.session.has_hit_full_disk()
    }

    fn blocker(&self, step: &Step) -> Option<StepResult> {
        if self.context.session.has_hit_full_disk() {
            return Some(StepResult::Skipped("the disk is full".to_owned()));
        }
        if self.context.cancel.is_cancelled() {
            return Some(StepResult::cancelled());
        }
        if let Some(why) = step.problem.clone().filter(|_| step.held) {
            return Some(StepResult::Failed(why));
        }
        if let Some(new) = step.resource_type.as_deref().and_then(|it| self.not_created.get(it))
            && step.removes()
            && step.cause != Cause::LetGo
        {
            return Some(StepResult::Skipped(format!(
                "{new} was not created, and may be the same resource; `trueup delete {}` deletes it anyway",
                step.address
            )));
        }
        let failed =
            |&&at: &&usize| self.results[at].as_ref().is_some_and(|result| !result.succeeded());
        let &before = step.after.iter().find(failed)?;
        Some(StepResult::Skipped(format!("{} did not succeed", self.steps[before].address)))
    }

    /// Returns the last unfinished prerequisite of `step`, and a progress note that names it.
    fn awaited(&self, step: &Step, half: Half<'_>) -> Option<(usize, String)> {
        let at = half.before(step).rfind(|&at| self.results[at].is_none())?;
        Some((at, format!("for {}", self.steps[at].address)))
    }

    /// Shows blocked steps as waiting. Returns each step shown, with the prerequisite that its note
    /// names.
    fn show_waiting(&self, half: Half<'_>) -> BTreeMap<usize, usize> {
        let waiting = half.all().filter(|&at| self.steps[at].is_shown());
        let waiting = waiting.filter_map(|at| Some((at, self.awaited(&self.steps[at], half)?)));
        let show = |(at, (before, note))| {
            let Step { address, action, .. }: &Step = &self.steps[at];
            self.context.progress.wait(address, *action, note);
            (at, before)
        };
        waiting.take(WAITING_SHOWN).map(show).collect()
    }

    fn report(&self, step: &Step, result: &StepResult) {
        let progress = self.context.progress;
        let end = |action, state, note| progress.finish(&step.address, action, state, note);
        match result {
            StepResult::Done(action) => end(*action, StepState::Done, None),
            StepResult::LetGo => end(
                step.action,
                StepState::Done,
                Some("no longer managed; resource left in place".to_owned()),
            ),
            StepResult::Found => {
                let note = "already existed, so a delete leaves it in place";
                end(step.action, StepState::Done, Some(note.to_owned()));
            }
            StepResult::TookOver(from) => {
                end(step.action, StepState::Done, Some(format!("taken over from {from}")));
            }
            StepResult::Failed(cause) | StepResult::Undecided(cause) => {
                end(step.action, StepState::Failed, Some(cause.clone()));
            }
            StepResult::Unneeded if step.action == Action::Resume => {
                end(
                    step.action,
                    StepState::Done,
                    Some("the earlier step had already completed".to_owned()),
                );
            }
            StepResult::Skipped(cause) if step.is_shown() && !self.is_stopping() => {
                end(step.action, StepState::Skipped, Some(cause.clone()));
            }
            StepResult::Skipped(_) | StepResult::Unneeded => progress.forget(&step.address),
        }
        if step.is_shown() && *result != StepResult::cancelled() {
            progress.advance();
        }
    }
}

/// Returns the step's share of the concurrency limit, in light steps. Waiting for the agent counts
/// as zero.
fn weight(context: Context<'_>, step: &Step, planned: &State) -> usize {
    let Some(editor) = context.providers.provider(step.address.kind()).editor() else { return 0 };
    let record = planned.records.get(&step.address);
    if record.is_some_and(|record| editor.is_light(&record.spec)) {
        1
    } else {
        context.limits.light
    }
}

async fn perform(
    context: Context<'_>,
    step: &Step,
    plan: &Plan,
    planned: &State,
    delegate: &dyn Delegate,
) -> StepResult {
    if step.is_shown() {
        context.progress.start(&step.address, step.action);
    }
    match context.providers.provider(step.address.kind()).editor() {
        Some(editor) => {
            let may_recreate = delegate.may_recreate(&step.address);
            Runner::new(context, editor, step, plan, planned, may_recreate).run().await
        }
        None => delegate.run(step).await,
    }
}
