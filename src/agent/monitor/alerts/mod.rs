//! Runs each alert: decides what to tell, stores that, and delivers it.
//!
//! Every agent does this. An alert's state is written with a compare, so only one of them sends
//! each message.

mod delivery;
mod rules;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::rules::Sender;
use super::{Monitor, TICK};
use crate::{
    kinds::{alert, placement},
    model::{Address, Entry, Place, Revision, Timestamp, alert::AlertState, fields},
    monitor::{Event, EventKind},
    os::clock,
    store::{Commit, Txn, keys},
};

const STORE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long another agent may be away before its problems are taken over.
const AWAY_FOR: Duration = Duration::from_mins(5);

/// Keeps one task for each alert, so that a receiver that hangs delays no other.
pub async fn run(monitor: &Arc<Monitor>) {
    let mut tasks = BTreeMap::<_, AbortOnDropHandle<()>>::new();
    loop {
        let (wanted, removed): (Vec<_>, Vec<_>) = {
            let state = &monitor.seen.lock().state;
            let removed = state.alerts.keys().filter(|address| state.entry(address).is_none());
            (
                state.entries_of(alert::KIND).map(|it| it.address.clone()).collect(),
                removed.map(keys::alert).collect(),
            )
        };
        tasks.retain(|address, task| wanted.contains(address) && !task.is_finished());
        for address in wanted {
            let start =
                || AbortOnDropHandle::new(tokio::spawn(Alert::new(monitor, &address).run()));
            tasks.entry(address.clone()).or_insert_with(start);
        }
        for key in removed {
            let removal = Arc::new(Txn::default().remove(key).clone());
            let _ = timeout(STORE_TIMEOUT, monitor.stack.store.commit(removal)).await;
        }
        monitor.tick.notified().await;
    }
}

struct Alert {
    monitor: Arc<Monitor>,
    address: Address,
    state: AlertState,
    /// The revision of the stored state that `state` is based on.
    revision: Option<Revision>,
    /// Whether `state` has changes that the store did not take. Messages are sent even so, because
    /// a full disk or a lost store is when they are most needed.
    is_unsaved: bool,
    /// The result of the last delivery, until it is stored.
    outcome: Option<Result<(), String>>,
    /// Since when each other agent has been away.
    away: BTreeMap<Place, Timestamp>,
}

impl Alert {
    fn new(monitor: &Arc<Monitor>, address: &Address) -> Self {
        let (state, revision, is_unsaved, outcome, away) = Default::default();
        Self {
            monitor: monitor.clone(),
            address: address.clone(),
            state,
            revision,
            is_unsaved,
            outcome,
            away,
        }
    }

    async fn run(mut self) {
        let monitor = self.monitor.clone();
        loop {
            let turn = monitor.deliveries.read().await;
            loop {
                let Some((entry, next, is_sending)) = self.decide() else { return };
                let is_interrupted = self.outcome.is_none()
                    && self.state.sending.is_some()
                    && next.sending != self.state.sending;
                if !self.save(next).await {
                    break;
                }
                if is_interrupted {
                    let text = "the agent died while it sent a message, which may not have arrived";
                    self.record(EventKind::Failed, text.to_owned());
                }
                self.outcome = None;
                if !is_sending {
                    break;
                }
                self.outcome = Some(self.deliver(&entry).await);
            }
            drop(turn);
            sleep(TICK / 2).await;
        }
    }

    async fn deliver(&self, entry: &Entry) -> Result<(), String> {
        let message =
            self.state.message(&self.stack_name(), self.monitor.stack.folder.environment());
        let outcome = delivery::deliver(&self.monitor, entry, &message).await;
        match &outcome {
            Ok(()) => self.record(EventKind::Alert, format!("sent: {}", message.text)),
            Err(why) => {
                self.record(EventKind::Failed, format!("a message was not delivered: {why}"));
            }
        }
        outcome
    }

    fn record(&self, kind: EventKind, text: String) {
        self.monitor.record(Event::new(clock::now(), &self.address, kind, text));
    }

    fn stack_name(&self) -> String {
        let name = self.monitor.seen.lock().state.name.clone();
        name.unwrap_or_else(|| self.monitor.stack.folder.name())
    }

    /// Returns the alert's entry, its next state, and whether that begins a delivery.
    fn decide(&mut self) -> Option<(Entry, AlertState, bool)> {
        let (seen, here, now) = (self.monitor.seen.lock(), &self.monitor.stack.here, clock::now());
        let entry = seen.state.entry(&self.address)?.value.clone();
        if let Some(stored) =
            seen.state.alerts.get(&self.address).filter(|it| Some(it.revision) > self.revision)
        {
            (self.state, self.revision, self.is_unsaved) =
                (stored.value.clone(), Some(stored.revision), false);
        }
        let others = self.state.firing.values().map(|firing| &firing.seen_by);
        let others = others.filter(|it| {
            it.is_local() == here.shared || placement::is_unreachable(&seen.state, it)
        });
        self.away =
            others.map(|it| (it.clone(), self.away.get(it).copied().unwrap_or(now))).collect();
        let sender = Sender {
            place: here.places().last().unwrap_or_else(Place::local),
            gone: self
                .away
                .iter()
                .filter(|(_, at)| now.since(**at) > AWAY_FOR)
                .map(|(it, _)| it.clone())
                .collect(),
            after: fields::parse::<alert::Spec>(&entry.inputs).ok()?.after(),
            timeout: entry.timeout.map_or(alert::TIMEOUT, |span| span.0),
            now,
        };
        let mut next = self.state.clone();
        next.conclude(&sender, self.outcome.clone());
        next.observe(&sender, &seen.incidents);
        let is_sending = next.begin(&sender);
        Some((entry, next, is_sending))
    }

    /// Stores the next state. Returns false if another agent has changed it first.
    async fn save(&mut self, next: AlertState) -> bool {
        if next == self.state && !self.is_unsaved {
            return true;
        }
        let (key, mut txn) = (keys::alert(&self.address), Txn::default());
        txn.expect(key.clone(), self.revision).put(key.clone(), &next);
        let store = &self.monitor.stack.store;
        match timeout(STORE_TIMEOUT, store.commit(txn.into())).await {
            Ok(Ok(Commit::Rejected)) => {
                // An import removes the key, and then no newer revision ever arrives.
                if let Ok(Ok(None)) = timeout(STORE_TIMEOUT, store.get(&key)).await {
                    self.revision = None;
                }
                return false;
            }
            Ok(Ok(Commit::Done(revision))) => {
                (self.revision, self.is_unsaved) = (Some(revision), false);
            }
            _ => self.is_unsaved = true,
        }
        self.state = next;
        true
    }
}
