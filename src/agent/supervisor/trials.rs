//! Tries a changed health check on one healthy instance before applying it to all. A mistake in the
//! check would otherwise remove the whole service from its balancers.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::OnceCell;

use super::SupervisorContext;
use crate::{
    model::{Address, ProcessId, fields},
    runtime::{
        process::{Launch, check_health},
        spec::Health,
    },
};

struct Trial {
    health: Health,
    result: Arc<OnceCell<Result<(), String>>>,
}

#[derive(Default)]
pub struct HealthCheckTrials(BTreeMap<Address, Trial>);

impl HealthCheckTrials {
    /// Starts or polls the trial, and returns `None` until it has a result. A failure is returned
    /// only once, so the caller must remember it.
    pub fn result(
        &mut self,
        context: &Arc<SupervisorContext>,
        service: &Address,
        health: &Health,
        (launch, process): (Launch, ProcessId),
    ) -> Option<Result<(), String>> {
        if let Some(last) = self.0.get(service).filter(|last| last.health == *health) {
            let result = last.result.get().cloned();
            if matches!(result, Some(Err(_))) {
                self.forget(service);
            }
            return result;
        }
        let (context, result, tries) =
            (context.clone(), Arc::new(OnceCell::new()), health.failures.min(3));
        let audition = Trial { health: health.clone(), result: result.clone() };
        self.0.insert(service.clone(), audition);
        tokio::spawn(async move {
            let vault = context.secrets.vault_for(&fields::of(&launch));
            let check =
                async || check_health(&context.folder, &launch, &process, &vault).await.map(drop);
            let mut outcome = check().await;
            for _ in 1..tries {
                if outcome.is_ok() {
                    break;
                }
                outcome = check().await;
            }
            let _ = result.set(outcome);
            context.wake.notify_one();
        });
        None
    }

    pub fn forget(&mut self, service: &Address) {
        self.0.remove(service);
    }
}
