//! Tries a changed health check on one healthy instance before applying it to all. A mistake in the
//! check would otherwise remove the whole service from its balancers.

use crate::{
    agent::{
        controllers::context::{Blocker, Context},
        workers::{Next, Status, Workers},
    },
    kinds::service::{Instance, RejectedCheck, Version},
    model::{Address, Entry, Phase, ProcessId, ProcessState, fields},
    runtime::{process::Launch, spec::Health},
};

/// The most times that a trial repeats a failing check.
const MAX_TRIES: u32 = 3;

pub type HealthCheckTrials = Workers<Address, Health, Trial>;

/// A trial's result, once it has one.
pub struct Trial(Option<Result<(), String>>);

impl Status<Health> for Trial {
    type Outcome = Result<(), String>;
    const WRITES: bool = false;

    fn record(&mut self, _: &Health, outcome: Self::Outcome) -> Next {
        self.0 = Some(outcome);
        Next::Never
    }
}

/// Tries the version's health check. If no instance is healthy, the check is accepted untested,
/// unless it was `rejected` before. A check that instances already use is not tried again, since
/// they would revert to the old one during the trial.
pub fn try_health_check(
    cx: &Context,
    trials: &mut HealthCheckTrials,
    (service, version): (&Address, &Version),
    rejected: &mut Option<RejectedCheck>,
) -> Result<(), Blocker> {
    rejected
        .take_if(|it| !it.health.is_same_check(&version.health) || cx.is_resumed(service, it.at));
    let candidate = |entry: &Entry| {
        let supervised = cx.processes.get(entry)?;
        let (old, report) = (supervised.instance.as_ref()?, supervised.supervisor.report());
        let is_fit = entry.step.is_none()
            && report.state == ProcessState::Healthy
            && old.version.fixed == version.fixed;
        let process = report.process.filter(|_| is_fit)?;
        let new = Instance { version: version.clone(), port: old.port };
        Some((entry.address.clone(), (new.launch(entry.address.index()?), process)))
    };
    let mut running =
        cx.state.parts(service).filter_map(|entry| cx.processes.get(entry)?.instance.as_ref());
    let is_in_use = running.any(|it| {
        it.version.fixed == version.fixed && it.version.health.is_same_check(&version.health)
    });
    if rejected.is_none()
        && !is_in_use
        && let Some((instance, on)) = cx.state.parts(service).find_map(|entry| candidate(entry))
    {
        let pending = || (Phase::Working, format!("testing the new health check on {instance}"));
        if let Err(cause) =
            result(cx, trials, (service, &version.health), on).ok_or_else(pending)?
        {
            trials.all.remove(service);
            *rejected = Some(RejectedCheck {
                health: version.health.clone(),
                at: cx.state.revision,
                reason: format!(
                    "the new health check fails on {instance}: {cause}; keeping the old check"
                ),
            });
        }
    }
    rejected.as_ref().map_or(Ok(()), |check| Err((Phase::Failed, check.reason.clone())))
}

/// Starts or polls the trial.
fn result(
    cx: &Context,
    trials: &mut HealthCheckTrials,
    (service, health): (&Address, &Health),
    (launch, process): (Launch, ProcessId),
) -> Option<Result<(), String>> {
    let context = cx.processes.context.clone();
    let trial = trials.want(service.clone(), health.clone(), || Trial(None));
    trial.start_if_due(|health, _| async move {
        let vault = context.secrets.vault_for(&fields::of(&launch));
        let mut outcome = Ok(());
        for _ in 0..health.failures.min(MAX_TRIES) {
            let checked = context.runtimes.of(&launch).probe(&launch, &process, &vault).await;
            outcome = checked.map(drop).map_err(String::from);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    });
    trial.status.0.clone().filter(|_| trial.is_current())
}
