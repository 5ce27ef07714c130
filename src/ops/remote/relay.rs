//! The caller's side of remote calls.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{
    sync::{OnceCell, mpsc, watch},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Answer, Call, RemoteRequest,
    exec::{Input, Output, Pipe},
    logs::{LogFilter, LogLine, LogRequest},
    perform,
    session_key::SessionKey,
};
use crate::{
    engine::{Fault, Progress, ProviderCall, Providers, Remote, Reply},
    kinds::placement,
    model::{Address, Place, Revision, Span},
    ops::stack::Stack,
    os::clock,
    store::{Commit, Item, Range, Session, State, StoreError, Txn, Update, Watch, keys},
};

/// How long to wait for an agent that is still starting.
pub const GRACE: Duration = Duration::from_secs(2);
/// How long to wait for a call to be taken. A running agent takes it immediately.
const TAKEN_WITHIN: Duration = Duration::from_secs(10);
/// Time added to a call's own timeout for the round trip.
const SLACK: Duration = Duration::from_secs(10);
/// How long the store may be unreachable while a call is running.
const MAX_OUTAGE: Duration = Duration::from_secs(30);

/// Sends calls to other machines' agents. Writes nothing to the store until the first call.
pub struct Relay {
    stack: Stack,
    /// The operation's session, if there is one, so that its calls end together with its claims.
    session: OnceCell<Arc<Session>>,
    line: OnceCell<SharedWatch>,
    /// The keys of answers already read. They are removed with the next call, or when the lease
    /// ends.
    read_answers: Mutex<Vec<String>>,
}

/// The watch shared by all calls.
struct SharedWatch {
    watched: watch::Receiver<WatchedKeys>,
    opened: Instant,
    _task: AbortOnDropHandle<()>,
}

/// The running agents and their answers.
#[derive(Default)]
struct WatchedKeys {
    revision: Revision,
    items: BTreeMap<String, Item>,
    /// The error, once the store has been unreachable for too long.
    broken: Option<String>,
}

impl WatchedKeys {
    fn take(&mut self, update: Update) {
        if update.reset {
            self.items.clear();
        }
        update.removed.iter().for_each(|key| drop(self.items.remove(key)));
        self.items.extend(update.put.into_iter().map(|item| (item.key.clone(), item)));
        (self.revision, self.broken) = (update.revision, None);
    }

    async fn follow(watched: watch::Sender<Self>, mut watch: Box<dyn Watch>) {
        let mut failing = None;
        loop {
            match watch.next().await {
                Ok(update) => {
                    failing = None;
                    watched.send_modify(|watched| watched.take(update));
                }
                Err(error) if failing.get_or_insert_with(Instant::now).elapsed() >= MAX_OUTAGE => {
                    watched.send_modify(|watched| watched.broken = Some(error.to_string()));
                }
                Err(_) => {}
            }
        }
    }
}

fn unsent(error: StoreError) -> Fault {
    match error {
        StoreError::Unconfirmed(_) => Fault::Unknown(error.to_string()),
        other => Fault::Failed(other.to_string()),
    }
}

impl Relay {
    pub fn new(stack: &Stack) -> Self {
        Self::within(stack, None)
    }

    pub fn within(stack: &Stack, session: Option<Arc<Session>>) -> Self {
        let session = OnceCell::new_with(session);
        Self {
            stack: stack.clone(),
            session,
            line: OnceCell::new(),
            read_answers: Mutex::default(),
        }
    }

    /// Closes the session. Call this only on a relay that has its own session.
    pub async fn close(self) {
        if let Some(session) = self.session.get() {
            session.close().await;
        }
    }

    async fn manager(&self, place: &Place) -> Result<Place, StoreError> {
        if !place.is_cluster() {
            return Ok(place.clone());
        }
        let state = State::load(&*self.stack.store, &keys::about(place.address())).await?;
        Ok(placement::manager(&state, place))
    }

    async fn open(&self) -> Result<(&Session, &SharedWatch), StoreError> {
        let store = &self.stack.store;
        let session = || async { Session::open(store.clone()).await.map(Arc::new) };
        let session = self.session.get_or_try_init(session).await?;
        let line = || async {
            let ranges =
                [Range::prefix(keys::PRESENCES), Range::Prefix(keys::answers(session.lease()))];
            let mut watched = WatchedKeys::default();
            watched.take(store.list(&ranges).await?.into());
            let watch = store.watch(&ranges, watched.revision);
            let (sender, watched) = watch::channel(watched);
            let task = tokio::spawn(WatchedKeys::follow(sender, watch));
            Ok::<_, StoreError>(SharedWatch {
                watched,
                opened: Instant::now(),
                _task: AbortOnDropHandle::new(task),
            })
        };
        Ok((session, self.line.get_or_try_init(line).await?))
    }

    /// Places a call and returns once the agent has taken it. After a `Fault::Failed`, the agent
    /// never will.
    async fn place(
        &self,
        place: &Place,
        order: RemoteRequest,
    ) -> Result<(Call, watch::Receiver<WatchedKeys>), Fault> {
        let (session, line) = self.open().await.map_err(unsent)?;
        let (manager, mut watched) =
            (self.manager(place).await.map_err(unsent)?, line.watched.clone());
        let is_up = |watched: &WatchedKeys| watched.items.contains_key(&keys::presence(&manager));
        let silent = || Fault::Failed(format!("{manager} is unreachable"));
        timeout_at(line.opened + GRACE, watched.wait_for(is_up))
            .await
            .map(drop)
            .map_err(|_| silent())?;

        let call = Call { id: clock::fresh_id(), lease: session.lease(), order };
        let (key, mut txn) = (format!("{}{}", keys::calls(&manager), call.id), Txn::default());
        self.read_answers.lock().drain(..).for_each(|read_answers| _ = txn.remove(read_answers));
        txn.put_leased(call.lease, key.clone(), &call);
        if matches!(call.order, RemoteRequest::Exec { .. }) {
            // The agent stops the command when this key goes, with the caller's lease.
            txn.put_leased(call.lease, call.key_for("open"), &true);
        }
        let placed = session.commit(txn).await.map_err(unsent)?.revision();
        let is_taken = |watched: &WatchedKeys| watched.items.contains_key(&call.answer_key());
        let is_over = |watched: &WatchedKeys| is_taken(watched) || !is_up(watched);
        drop(timeout(TAKEN_WITHIN, watched.wait_for(is_over)).await);
        if is_taken(&watched.borrow()) {
            return Ok((call, watched));
        }
        let unsure = |error: StoreError| Fault::Unknown(error.to_string());
        let withdrawal = Txn::default().expect(key.clone(), placed).remove(key).clone();
        if session.commit(withdrawal).await.map_err(unsure)? != Commit::Rejected {
            return Err(silent());
        }
        // The call was taken after all. The watch has seen that once it has seen any later commit.
        let later = session.commit(Txn::default()).await.map_err(unsure)?.revision();
        drop(watched.wait_for(|it| Some(it.revision) >= later || it.broken.is_some()).await);
        Ok((call, watched))
    }

    /// Returns the result if it has arrived, and otherwise the latest progress note.
    fn poll_answer<T: DeserializeOwned>(
        &self,
        place: &Place,
        call: &Call,
        watched: &WatchedKeys,
    ) -> Result<Result<T, Option<String>>, Fault> {
        let unreadable = |why: String| {
            Fault::Unknown(format!("this trueup cannot read the answer from {place}: {why}"))
        };
        watched.broken.clone().map_or(Ok(()), |why| Err(Fault::Unknown(why)))?;
        let item = (watched.items.get(&call.answer_key()))
            .ok_or_else(|| Fault::Unknown(format!("{place} stopped responding during the call")))?;
        match item.decode().map_err(|error| unreadable(error.to_string()))?.value {
            Answer::Taken(note) => Ok(Err(note)),
            Answer::Done(result) => {
                self.read_answers.lock().push(item.key.clone());
                serde_json::from_value(result?)
                    .map(Ok)
                    .map_err(|error| unreadable(error.to_string()))
            }
        }
    }

    /// Runs a request on another machine, and passes its progress on.
    pub async fn call<T: DeserializeOwned>(
        &self,
        place: &Place,
        (order, limit): (RemoteRequest, Duration),
        on_note: impl Fn(&str),
    ) -> Result<T, Fault> {
        let (call, mut watched) = self.place(place, order).await?;
        let deadline = Instant::now() + limit + SLACK;
        loop {
            let looked = self.poll_answer(place, &call, &watched.borrow_and_update())?;
            match looked {
                Ok(result) => return Ok(result),
                Err(note) => note.iter().for_each(|note| on_note(note)),
            }
            if !matches!(timeout_at(deadline, watched.changed()).await, Ok(Ok(()))) {
                return Err(Fault::Unknown(format!(
                    "{place} did not answer within {}",
                    Span(limit)
                )));
            }
        }
    }

    /// Runs a query on the machine that serves `place`, which may be this one.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        place: &Place,
        order: RemoteRequest,
        limit: Duration,
    ) -> Result<T, String> {
        if !self.stack.here.serves(place) {
            return self.call(place, (order, limit), |_| ()).await.map_err(Fault::cause);
        }
        let answer = perform(&self.stack, order, None).await.map_err(Fault::cause)?;
        serde_json::from_value(answer).map_err(|error| error.to_string())
    }

    /// Runs a command in a record's environment on another machine, and returns its exit code. The
    /// first of the `inputs` starts it.
    pub async fn exec(
        &self,
        (place, address): (&Place, &Address),
        mut inputs: mpsc::Receiver<Input>,
        mut print: impl FnMut(Output) -> Result<(), String>,
    ) -> Result<u8, String> {
        let own = SessionKey::generate();
        let order = RemoteRequest::Exec { address: address.clone(), key: own.public() };
        let (call, mut watched) = self.place(place, order).await.map_err(Fault::cause)?;
        let (store, (session, _)) =
            (&*self.stack.store, self.open().await.map_err(|it| it.to_string())?);
        let failure = async {
            loop {
                let answer = self.poll_answer::<()>(place, &call, &watched.borrow_and_update());
                match answer {
                    Err(fault) => return fault.cause(),
                    Ok(Err(_)) if watched.changed().await.is_ok() => {}
                    // The last messages are still to be read.
                    Ok(_) => return std::future::pending().await,
                }
            }
        };
        let exchange = async {
            let mut input = Pipe::open(store, session, &call, "input").await?;
            let mut output = Pipe::open(store, session, &call, "output").await?;
            let Output::Ready(theirs) = output.receive(&own).await? else {
                return Err(format!("{place} did not send its key"));
            };
            let send = async {
                while let Some(message) = inputs.recv().await {
                    input.send(&theirs, &message).await?;
                }
                std::future::pending().await
            };
            let receive = async {
                loop {
                    match output.receive(&own).await? {
                        Output::Exit(code) => return Ok(code),
                        other => print(other)?,
                    }
                }
            };
            tokio::select! { failed = send => failed, code = receive => code }
        };
        tokio::select! { why = failure => Err(why), code = exchange => code }
    }

    /// Forwards the log lines that the remote agent reads, until they end or `sink` is closed.
    pub async fn logs(
        &self,
        place: &Place,
        wanted: LogRequest,
        sink: &mpsc::Sender<Vec<LogLine>>,
    ) -> Result<(), String> {
        // An agent of an older release ignores the filter.
        let filter =
            if wanted.cluster.is_none() { wanted.filter.clone() } else { LogFilter::default() };
        let pattern = filter.pattern()?;
        let is_wanted = |line: &LogLine| {
            filter.has_in_range(line.at)
                && pattern.as_ref().is_none_or(|it| it.is_match(&line.text))
        };
        let (call, mut watched) =
            self.place(place, RemoteRequest::Logs(wanted)).await.map_err(Fault::cause)?;
        let (session, _) = self.open().await.map_err(|error| error.to_string())?;
        let mut fetched = None;
        loop {
            let (lines, ended) = {
                let watched = watched.borrow_and_update();
                let lines =
                    watched.items.get(&call.lines_key()).filter(|it| Some(it.revision) > fetched);
                (lines.cloned(), self.poll_answer::<()>(place, &call, &watched))
            };
            if let Some(lines) = lines {
                fetched = Some(lines.revision);
                let batch: Vec<(LogLine, _)> = lines.decode().map_err(|it| it.to_string())?.value;
                let batch = batch.into_iter().map(|(line, coloured)| LogLine { coloured, ..line });
                if sink.send(batch.filter(is_wanted).collect()).await.is_err() {
                    return Ok(());
                }
                let next = Txn::default().remove(lines.key).clone();
                let _ = session.commit(next).await.map_err(|error| error.to_string())?;
            }
            if ended.map_err(Fault::cause)?.is_ok() || watched.changed().await.is_err() {
                return Ok(());
            }
        }
    }
}

#[async_trait]
impl Remote for Relay {
    async fn is_here(&self, place: &Place) -> bool {
        self.manager(place).await.is_ok_and(|manager| self.stack.here.is(&manager))
    }

    async fn is_forgotten(&self, place: &Place) -> bool {
        let state = State::load(&*self.stack.store, &keys::about(place.address())).await;
        place.is_host() && state.is_ok_and(|state| state.roots().is_empty())
    }

    async fn send(
        &self,
        place: &Place,
        provider_call: ProviderCall,
        progress: Option<&Progress>,
    ) -> Result<Reply, Fault> {
        let address = provider_call.entry.address.clone();
        let limit = provider_call.limit + self.stack.kinds.provider(address.kind()).grace();
        let on_note =
            |note: &str| progress.iter().for_each(|progress| progress.note(&address, note));
        self.call(place, (RemoteRequest::ProviderCall(provider_call.into()), limit), on_note).await
    }
}
