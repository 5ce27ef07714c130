//! The task that keeps one instance running: adopts or starts it, watches it, and restarts it.

use super::{
    Directive, Mode, Shared,
    exit::{End, KILLED},
    health,
    reload::Reloader,
    start_order,
};
use crate::{
    model::{Address, ProcessState, fields},
    monitor::EventKind,
    os::process::Stopped,
    runtime::{Exit, Instance, StartError, failure::Failure, process::Launch},
};
use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

/// The reason reported for an instance that has no process yet.
pub const IN_PRE_START: &str = "running pre_start";

/// The pause before a runtime that did not answer is asked again.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

async fn until(directive: &watch::Receiver<Directive>, mode: Mode) -> Mode {
    directive
        .clone()
        .wait_for(|directive| directive.mode >= mode)
        .await
        .map_or(Mode::Detach, |directive| directive.mode)
}

pub(super) async fn supervise(
    shared: Arc<Shared>,
    directive: watch::Receiver<Directive>,
    needs: Option<BTreeSet<Address>>,
) {
    if let Some(needs) = needs {
        tokio::select! {
            biased;
            () = start_order::wait_for(&shared, &needs) => {}
            _ = until(&directive, Mode::NoRestart) => shared.is_waiting.store(false, Relaxed),
        }
    }
    let mut has_adopted = false;
    loop {
        let Directive { launch, mode } = directive.borrow().clone();
        let began = Instant::now();
        // A container's start can be cut off anywhere, and its engine may keep it waiting for long.
        let started = tokio::select! {
            biased;
            _ = until(&directive, Mode::Detach), if launch.container.is_some() => return,
            started = adopt_or_start(&shared, (&launch, mode), &directive, &mut has_adopted) => started,
        };
        let end = match started {
            Err(StartError::Unknown(why)) => {
                shared.note_unknown(why);
                sleep(RETRY_PAUSE).await;
                continue;
            }
            Ok(None) => break,
            Ok(Some(instance)) => tokio::select! {
                biased;
                _ = until(&directive, Mode::Detach) => return,
                end = monitor(&shared, instance, launch.port(), &directive) => end,
            },
            Err(error) => error.into(),
        };
        if directive.borrow().mode != Mode::Run {
            break;
        }
        let pause = shared.note(&end, began.elapsed());
        if !pause.is_zero() {
            tokio::select! {
                biased;
                _ = until(&directive, Mode::NoRestart) => break,
                () = sleep(pause) => {}
                () = shared.skip_backoff.notified() => {}
            }
        }
        match end {
            End::Exited(_) => {
                shared.record(EventKind::Restart, "restarted after it had exited".to_owned());
            }
            End::Unhealthy(why) => {
                shared.record(EventKind::Restart, format!("restarted because it was {why}"));
            }
            End::NotStarted(_) | End::PortTaken(..) => {}
        }
        shared.update(|report| (report.restarts, report.next_try) = (report.restarts + 1, None));
    }
    shared.restarts.lock().mark_recovered(&shared.id);
    let Directive { launch, mode } = directive.borrow().clone();
    if mode != Mode::Detach {
        let runtime = shared.runtimes.of(&launch);
        let removed = async {
            while let Err(why) = runtime.remove(&shared.id, &launch).await {
                shared.note_unknown(why.into());
                sleep(RETRY_PAUSE).await;
            }
        };
        tokio::select! {
            biased;
            () = removed => {}
            _ = until(&directive, Mode::Detach) => return,
        }
        shared.update(|report| {
            (report.state, report.process, report.next_try) = (ProcessState::Stopped, None, None);
        });
    }
}

/// Adopts the instance that an earlier agent left running, or else starts one if still needed.
async fn adopt_or_start(
    shared: &Shared,
    (launch, mode): (&Launch, Mode),
    directive: &watch::Receiver<Directive>,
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
    if launch.pre_start.is_some() {
        shared.update(|report| {
            if report.crashes == 0 {
                report.reason = Some(IN_PRE_START.to_owned());
            }
        });
        let prepared = tokio::select! {
            biased;
            _ = until(directive, Mode::NoRestart) => return Ok(None),
            prepared = runtime.prepare(&shared.id, launch, &vault, rereads_env) => prepared,
        };
        shared.update(|report| drop(report.reason.take_if(|it| it == IN_PRE_START)));
        prepared?;
    }
    let started = runtime.start(&shared.id, launch, vault, rereads_env).await;
    // A start can fail after its process has begun to run.
    *has_adopted = started.is_ok();
    if matches!(started, Err(StartError::PortTaken(..) | StartError::Unknown(_))) {
        shared.rereads_env.fetch_or(rereads_env, Relaxed);
    }
    started.map(Some)
}

/// Monitors an instance until it and everything that it started have exited.
async fn monitor(
    shared: &Shared,
    instance: Box<dyn Instance>,
    port: Option<u16>,
    directive: &watch::Receiver<Directive>,
) -> End {
    shared.update(|report| {
        (report.port_taken, report.container) = (None, instance.container().map(str::to_owned));
        if report.state == ProcessState::Unknown {
            (report.state, report.reason) = (ProcessState::Starting, None);
        }
        if report.process.as_ref() != Some(instance.id()) || report.started.is_none() {
            report.started = shared.system.start_of(instance.id());
        }
        if report.process.as_ref() != Some(instance.id()) {
            (report.state, report.process) = (ProcessState::Starting, Some(instance.id().clone()));
        }
    });
    let stop = async {
        if until(directive, Mode::Stop).await == Mode::Detach {
            std::future::pending::<()>().await;
        }
    };
    // Its old port may have become free just as it was assigned a new one.
    let moved = async {
        if directive.clone().wait_for(|directive| directive.launch.port() != port).await.is_err() {
            std::future::pending::<()>().await;
        }
    };
    let reloader = Reloader::new(shared);
    let (state, failure_reason) = tokio::select! {
        biased;
        () = instance.exited() => (ProcessState::Crashed, None),
        () = stop => (ProcessState::Stopping, None),
        () = moved => (ProcessState::Starting, None),
        cause = health::until_restart_is_due(shared, instance.id(), directive.clone()) => (ProcessState::Unhealthy, Some(cause)),
        never = reloader.follow(&*instance, directive.clone()) => match never {},
    };
    shared.restarts.lock().withdraw(&shared.id);
    // A crash must not show before the failure of its reload, or the next instance would be reloaded.
    if state != ProcessState::Crashed || !reloader.is_in_progress() {
        shared.update(|report| report.state = state);
    }
    if state == ProcessState::Crashed {
        let exit = instance.reap().await;
        reloader.note_exit(&exit.reason);
        shared.update(|report| report.state = state);
        return End::Exited(exit);
    }
    if let Some(cause) = &failure_reason {
        reloader.note_exit(cause);
    }
    let launch = directive.borrow().launch.clone();
    while let Err(Failure::Unknown(why)) = shared.runtimes.of(&launch).ping().await {
        shared.update(|report| report.reason = Some(format!("cannot be stopped: {why}")));
        sleep(RETRY_PAUSE).await;
    }
    let Stopped { exit, timed_out } = instance.stop(&launch).await;
    if timed_out {
        shared.update(|report| report.reason = Some(KILLED.to_owned()));
    }
    let exit = Exit { reason: exit, output: String::new(), is_clean: false };
    failure_reason.map_or(End::Exited(exit), |cause| End::Unhealthy(format!("unhealthy: {cause}")))
}
