//! Gets a new version's image, and checks its volumes, before the rollout stops anything. The apply
//! has pulled the image on one machine, but not on every host, and a rollback's may have been pruned.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use crate::{
    agent::{
        controllers::context::{Blocker, Context},
        workers::{Next, Status, Workers},
    },
    kinds::{
        placement,
        service::{Instance, RolloutState, Version},
    },
    model::{Address, Phase, Record, Revision},
    runtime::{failure::Failure, spec::Fingerprinted},
};

pub type Preflights = Workers<Address, Fingerprinted, Preflight>;

pub struct Preflight {
    result: Option<Result<(), Failure>>,
    progress: Arc<Mutex<Option<String>>>,
    /// The newest request about the service when it began.
    asked: Revision,
}

impl Status<Fingerprinted> for Preflight {
    type Outcome = Result<(), Failure>;
    const WRITES: bool = false;

    fn record(&mut self, _: &Fingerprinted, outcome: Self::Outcome) -> Next {
        match self.result.insert(outcome) {
            Ok(()) => Next::Never,
            Err(_) => {
                Next::BackOff { first: Duration::from_secs(1), longest: Duration::from_mins(1) }
            }
        }
    }
}

pub fn pass(
    cx: &Context,
    preflights: &mut Preflights,
    (record, version): (&Record, &Version),
    rollout_state: &RolloutState,
) -> Result<(), Blocker> {
    let address = &record.address;
    let Some(index) =
        version.image().and_then(|_| placement::indices(cx.state, record, &cx.place).pop_first())
    else {
        return Ok(());
    };
    // A new agent must not interrupt a rollout that has begun, or forget one that has failed.
    let mut running =
        cx.instances(address).filter_map(|it| cx.processes.get(it)?.instance.as_ref());
    if running.any(|it| it.version.fixed == version.fixed)
        || rollout_state.batch.as_ref().is_some_and(|it| it.version == version.fingerprint())
    {
        return Ok(());
    }
    // An operator who tries again must not get the last try's failure.
    let asked = cx.state.asked(address);
    if preflights
        .all
        .get(address)
        .is_some_and(|it| it.status.asked < asked && matches!(it.status.result, Some(Err(_))))
    {
        preflights.all.remove(address);
    }
    let fresh = || Preflight { result: None, progress: Arc::default(), asked };
    let worker = preflights.want(address.clone(), version.fixed.clone(), fresh);
    worker.start_if_due(|_, status| {
        let (context, instance) = (cx.processes.context.clone(), address.with_part(index));
        let launch = Instance { version: version.clone(), port: None }.launch(index);
        status.progress = Arc::default();
        let progress = status.progress.clone();
        async move {
            let report = |note: &str| *progress.lock() = Some(note.to_owned());
            context.runtimes.of(&launch).preflight(&instance, &launch, &report).await
        }
    });
    match worker.status.result.clone().filter(|_| worker.is_current()) {
        Some(result) => result.map_err(|why| (Phase::Failed, why.into())),
        None => Err((
            Phase::Working,
            worker
                .status
                .progress
                .lock()
                .clone()
                .unwrap_or_else(|| "checking its image".to_owned()),
        )),
    }
}
