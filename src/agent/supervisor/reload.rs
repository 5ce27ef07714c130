//! Sends a running instance its reload signal, and checks that it survives.

use std::{convert::Infallible, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};

use super::{Directive, Shared};
use crate::{
    model::{ProcessState, ReloadReport, fields},
    monitor::EventKind,
    runtime::{
        Instance,
        process::{Launch, Reload},
    },
};

/// How long a program gets to read its configuration before it is checked.
const SETTLE_TIME: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Reloader<'a> {
    shared: &'a Shared,
    /// The reload whose signal has been sent, until its outcome is known.
    sent: Mutex<Option<Reload>>,
}

impl<'a> Reloader<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self { shared, sent: Mutex::default() }
    }

    pub async fn follow(
        &self,
        instance: &dyn Instance,
        mut directive: watch::Receiver<Directive>,
    ) -> Infallible {
        loop {
            let launch = directive.borrow_and_update().launch.clone();
            let done = self.shared.report.lock().reload.as_ref().map(|it| it.token.clone());
            if let Some(reload) =
                launch.reload.as_ref().filter(|it| Some(&it.token) != done.as_ref())
            {
                // A program that is still starting may have no handler yet.
                while self.shared.report.lock().state == ProcessState::Starting {
                    sleep(POLL_INTERVAL).await;
                }
                *self.sent.lock() = Some(reload.clone());
                let mut error = None;
                if instance.reload(reload).await {
                    self.shared.record(EventKind::Reload, format!("got {}", reload.signal));
                    error = self.check(instance, &launch).await.err();
                }
                self.conclude(
                    error.map(|why| {
                        format!("failed its health check after {}: {why}", reload.signal)
                    }),
                );
            }
            if directive.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Fails if as many checks in a row fail as make an instance unhealthy.
    async fn check(&self, instance: &dyn Instance, launch: &Launch) -> Result<(), String> {
        sleep(SETTLE_TIME).await;
        let Some(probe) = &launch.probe else { return Ok(()) };
        let (vault, mut tries) = (self.shared.secrets.vault_for(&fields::of(launch)), 1);
        loop {
            match self.shared.runtimes.of(launch).probe(launch, instance.id(), &vault).await {
                Err(_) if tries < probe.failures => tries += 1,
                result => return result.map(drop).map_err(String::from),
            }
            sleep(probe.interval).await;
        }
    }

    pub fn is_in_progress(&self) -> bool {
        self.sent.lock().is_some()
    }

    /// Fails the reload in progress, if there is one.
    pub fn note_exit(&self, reason: &str) {
        let signal = self.sent.lock().as_ref().map(|it| it.signal.clone());
        self.conclude(signal.map(|signal| format!("did not survive {signal}: {reason}")));
    }

    fn conclude(&self, error: Option<String>) {
        if let Some(Reload { token, .. }) = self.sent.lock().take() {
            self.shared.update(|report| report.reload = Some(ReloadReport { token, error }));
        }
    }
}
