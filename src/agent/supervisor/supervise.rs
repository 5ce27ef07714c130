//! The task that keeps one instance running: adopts or starts it, watches it, and restarts it.

use super::{
    Mode, Orders, Shared,
    exit::{End, KILLED},
    health, start_order,
};
use crate::{
    model::{Address, ProcessState, fields},
    os::process::Stopped,
    runtime::{Instance, StartError, process::Launch},
};
use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

async fn until(orders: &watch::Receiver<Orders>, mode: Mode) -> Mode {
    orders
        .clone()
        .wait_for(|orders| orders.mode >= mode)
        .await
        .map_or(Mode::Detach, |orders| orders.mode)
}

pub(super) async fn supervise(
    shared: Arc<Shared>,
    orders: watch::Receiver<Orders>,
    needs: Option<BTreeSet<Address>>,
) {
    if let Some(needs) = needs {
        tokio::select! {
            biased;
            () = start_order::wait_for(&shared, &needs) => {}
            _ = until(&orders, Mode::NoRestart) => shared.is_waiting.store(false, Relaxed),
        }
    }
    let mut has_adopted = false;
    loop {
        let Orders { launch, mode } = orders.borrow().clone();
        let began = Instant::now();
        let end = match obtain(&shared, &launch, mode, &mut has_adopted).await {
            Ok(None) => break,
            Ok(Some(instance)) => tokio::select! {
                biased;
                _ = until(&orders, Mode::Detach) => return,
                end = monitor(&shared, instance, launch.port(), &orders) => end,
            },
            Err(error) => error.into(),
        };
        if orders.borrow().mode != Mode::Run {
            break;
        }
        let pause = shared.note(&end, began.elapsed());
        if !pause.is_zero() {
            tokio::select! {
                biased;
                _ = until(&orders, Mode::NoRestart) => break,
                () = sleep(pause) => {}
                () = shared.hurry.notified() => {}
            }
        }
        shared.update(|report| (report.restarts, report.next_try) = (report.restarts + 1, None));
    }
    shared.restarts.lock().mark_recovered(&shared.id);
    let Orders { launch, mode } = orders.borrow().clone();
    if mode != Mode::Detach {
        shared.runtimes.of(&launch).remove(&shared.id);
        shared.update(|report| {
            (report.state, report.process, report.next_try) = (ProcessState::Stopped, None, None);
        });
    }
}

/// Adopts the instance that an earlier agent left running, or else starts one if it is still needed.
async fn obtain(
    shared: &Shared,
    launch: &Launch,
    mode: Mode,
    has_adopted: &mut bool,
) -> Result<Option<Box<dyn Instance>>, StartError> {
    let runtime = shared.runtimes.of(launch);
    if !*has_adopted {
        let running = runtime.adopt(&shared.id, launch, mode != Mode::Run).await?;
        *has_adopted = true;
        if running.is_some() {
            return Ok(running);
        }
    }
    if mode != Mode::Run {
        return Ok(None);
    }
    let vault = shared.secrets.vault_for(&fields::of(launch));
    let rereads_env = shared.rereads_env.swap(false, Relaxed);
    let started = runtime.start(&shared.id, launch, vault, rereads_env).await;
    if matches!(started, Err(StartError::PortTaken(..))) {
        shared.rereads_env.fetch_or(rereads_env, Relaxed);
    }
    started.map(Some)
}

/// Monitors an instance until it and everything that it started have exited.
async fn monitor(
    shared: &Shared,
    instance: Box<dyn Instance>,
    port: Option<u16>,
    orders: &watch::Receiver<Orders>,
) -> End {
    shared.update(|report| {
        report.port_taken = None;
        if report.process.as_ref() != Some(instance.id()) {
            (report.state, report.process) = (ProcessState::Starting, Some(instance.id().clone()));
        }
    });
    let stop = async {
        if until(orders, Mode::Stop).await == Mode::Detach {
            std::future::pending::<()>().await;
        }
    };
    // Its old port may have become free just as it was assigned a new one.
    let moved = async {
        if orders.clone().wait_for(|orders| orders.launch.port() != port).await.is_err() {
            std::future::pending::<()>().await;
        }
    };
    let (state, failure_reason) = tokio::select! {
        biased;
        () = instance.exited() => (ProcessState::Crashed, None),
        () = stop => (ProcessState::Stopping, None),
        () = moved => (ProcessState::Starting, None),
        cause = health::until_restart_is_due(shared, instance.id(), orders.clone()) => (ProcessState::Unhealthy, Some(cause)),
    };
    shared.restarts.lock().withdraw(&shared.id);
    shared.update(|report| report.state = state);
    if state == ProcessState::Crashed {
        return End::Exited(instance.reap().await);
    }
    let launch = orders.borrow().launch.clone();
    let Stopped { exit, timed_out } = instance.stop(&launch).await;
    if timed_out {
        shared.update(|report| report.reason = Some(KILLED.to_owned()));
    }
    failure_reason.map_or(End::Exited(exit), |cause| End::Unhealthy(format!("unhealthy: {cause}")))
}
