//! Decides which instances get their reload signal next. They take turns, so that a configuration
//! that kills them does not kill all.

use std::collections::BTreeSet;

use crate::{
    agent::controllers::context::{Blocker, Context},
    kinds::service::Version,
    model::{Address, EntryId, Phase, ProcessState},
};

#[derive(Default)]
pub struct Reloads {
    /// The instances that must keep their old token for now.
    pub waiting: BTreeSet<EntryId>,
    /// What to report while the reload is not over.
    pub status: Option<Blocker>,
}

impl Reloads {
    pub fn of(cx: &Context, service: &Address, version: &Version) -> Self {
        let Some(token) = version.reloading.token() else { return Self::default() };
        let (mut due, mut running, mut failure) = (Vec::new(), 0, None);
        for entry in cx.instances(service).filter(|it| it.step.is_none()) {
            let Some((supervised, index)) = cx.processes.get(entry).zip(entry.address.index())
            else {
                continue;
            };
            let Some(instance) =
                supervised.instance.as_ref().filter(|it| version.is_run_by(it, index))
            else {
                continue;
            };
            let report = supervised.supervisor.report();
            // One that is not running reads the new configuration when it starts.
            let is_up = matches!(report.state, ProcessState::Healthy | ProcessState::Unhealthy);
            match report.reload.filter(|it| it.token == token) {
                _ if instance.version.reloading.token().as_ref() != Some(&token) => {
                    due.push(entry.id());
                }
                Some(done) => {
                    failure = failure.or(done.error.map(|why| (entry.address.clone(), why)));
                }
                None => running += usize::from(is_up),
            }
        }
        let room =
            if failure.is_some() { 0 } else { version.rollout.batch.saturating_sub(running) };
        let status = match failure {
            Some((instance, why)) => {
                let rest =
                    if due.is_empty() { "" } else { "; the other instances were not reloaded" };
                Some((Phase::Failed, format!("the reload failed: {instance} {why}{rest}")))
            }
            None => {
                (running > 0 || !due.is_empty()).then(|| (Phase::Working, "reloading".to_owned()))
            }
        };
        Self { waiting: due.into_iter().skip(room).collect(), status }
    }
}
