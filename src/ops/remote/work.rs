//! The agent's side of remote calls.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Answer, Call, RemoteRequest, exec,
    logs::{LogLine, LogRequest, read_here},
    monitor,
};
use crate::{
    engine::{
        Applied, Caller, Fault, Left, Progress, ProviderAction, ProviderCall, Providers, Reply,
        within,
    },
    model::{Action, Address, InFlight, Operation, Place, Verb},
    ops::stack::Stack,
    os::clock,
    runtime::container::{image, volumes},
    secrets::Reader,
    store::{Commit, Compare, Item, Mirror, Range, Result, Session, StoreError, Txn},
};

/// The minimum interval between progress notes for a step.
const NOTE_EVERY: Duration = Duration::from_millis(300);
/// How long to keep trying to write a result to an unreachable store.
const RESULT_RETRY_TIMEOUT: Duration = Duration::from_mins(10);
/// The most bytes of log lines sent through the store at once.
const BATCH: usize = 64 << 10;
/// The heartbeat interval for a quiet log. The heartbeat detects that the reader has left.
const HEARTBEAT: Duration = Duration::from_secs(5);

/// The last successful step on this machine for each address whose steps are not safe to repeat, in
/// case the caller died before storing the result. Each slot is locked while a step runs.
static SUCCESSES: Mutex<BTreeMap<Address, Arc<tokio::sync::Mutex<Option<Success>>>>> =
    Mutex::new(BTreeMap::new());

type Success = (Option<InFlight>, Applied);

async fn run(
    stack: &Stack,
    provider_call: ProviderCall,
    progress: Option<&Progress>,
) -> Result<Reply, Fault> {
    let ProviderCall { act, entry, limit } = provider_call;
    let is_making = matches!(act, ProviderAction::Create { .. } | ProviderAction::Update { .. });
    let is_tracked = entry.owns.is_none() && !matches!(act, ProviderAction::Read);
    let slot =
        is_tracked.then(|| SUCCESSES.lock().entry(entry.address.clone()).or_default().clone());
    // Wait for a running script. A task may run for hours, so its provider reports that it is
    // running instead.
    let mut last = match &slot {
        Some(slot) if stack.kinds.runs_once(&entry.address) => slot.try_lock().ok(),
        Some(slot) => Some(
            timeout(limit, slot.lock())
                .await
                .map_err(|_| "an earlier step on this resource is still running".to_owned())?,
        ),
        None => None,
    };
    if let (ProviderAction::Abandon, Some(Some((step, applied)))) = (&act, last.as_deref())
        && *step == entry.step
    {
        return Ok(Reply::Left(Left::Succeeded(applied.clone())));
    }
    let vault = &stack.vault(Reader::Agent).await.map_err(|error| error.to_string())?;
    if is_making && entry.places().iter().any(Place::is_host) {
        vault.check_matches_applied(&entry.inputs)?;
    }
    let (provider, cancel) =
        (stack.kinds.provider(entry.address.kind()), &CancellationToken::new());
    let reply =
        Caller { progress, ..Caller::new(provider, vault, limit, cancel) }.run(act, &entry).await?;
    if let (Reply::Applied(applied), Some(last), true) = (&reply, &mut last, is_making) {
        **last = Some((entry.step, applied.clone()));
    }
    Ok(reply)
}

/// Performs any order that has a single reply. Secrets are resolved and masked on this machine.
pub async fn perform(
    stack: &Stack,
    order: RemoteRequest,
    progress: Option<&Progress>,
) -> Result<Value, Fault> {
    let folder = &stack.folder;
    match order {
        RemoteRequest::ProviderCall(provider_call) => {
            Ok(json!(run(stack, *provider_call, progress).await?))
        }
        RemoteRequest::Pool { address, binding, limit } => {
            let found = within(limit, binding.driver(folder, &address).read(&binding.pool)).await?;
            Ok(json!(found.map_err(String::from)?))
        }
        RemoteRequest::Ping { address, spec, limit } => {
            within(limit, spec.driver(folder, address.name()).ping())
                .await?
                .map_err(String::from)?;
            Ok(Value::Null)
        }
        RemoteRequest::Image(query) => {
            let address = query.address.clone();
            let note = |note: &str| progress.iter().for_each(|it| it.note(&address, note));
            Ok(json!(Box::pin(image::resolve(folder, *query, &note)).await.map_err(String::from)?))
        }
        RemoteRequest::ListVolumes => Ok(json!(volumes::list(folder).await.map_err(String::from)?)),
        RemoteRequest::RemoveVolume(name) => {
            Ok(json!(volumes::remove(folder, &name).await.map_err(String::from)?))
        }
        RemoteRequest::Monitor(query) => Ok(monitor::answer(folder, query, true).await?),
        RemoteRequest::Logs(_) | RemoteRequest::Exec { .. } => {
            Err("this request cannot be answered in one reply".to_owned().into())
        }
    }
}

/// Takes the call in `item`, unless it has been withdrawn, and answers it.
pub async fn answer_call(stack: &Stack, session: &Session, item: Item) -> Result<()> {
    let call: Call = item.decode()?.value;
    let taken = |note| {
        let mut txn = Txn::default();
        txn.put_leased(session.lease(), call.answer_key(), &Answer::Taken(note));
        txn
    };
    let mut txn = taken(None);
    txn.expect(item.key.clone(), Some(item.revision)).remove(item.key);
    if session.commit(txn).await? == Commit::Rejected {
        return Ok(());
    }
    let result = match call.order.clone() {
        RemoteRequest::Logs(wanted) => send_logs(stack, session, &call, wanted).await,
        RemoteRequest::Exec { address, key } => {
            exec::serve((stack, session), &call, &address, &key).await.map_err(Fault::Failed)
        }
        order => {
            let own =
                Operation::new(call.id, Verb::Agent, String::new(), String::new(), clock::now());
            let (progress, done) = (Progress::new(own, |_| ()), CancellationToken::new());
            match &order {
                RemoteRequest::ProviderCall(call) => {
                    progress.start(&call.entry.address, Action::Run);
                }
                RemoteRequest::Image(query) => progress.start(&query.address, Action::Run),
                _ => {}
            }
            let work = async {
                let _done = done.clone().drop_guard();
                perform(stack, order, Some(&progress)).await
            };
            let mut seen = progress.watch();
            let publish_notes = async {
                while done.run_until_cancelled(seen.changed()).await.is_some() {
                    let note =
                        seen.borrow_and_update().active.first().and_then(|it| it.note.clone());
                    let mut txn = taken(note);
                    txn.require(Compare::Exists(call.answer_key()));
                    let _ = session.commit(txn).await;
                    done.run_until_cancelled(sleep(NOTE_EVERY)).await;
                }
            };
            tokio::join!(work, publish_notes).0
        }
    };
    store_result(stack, &call, result).await
}

/// Writes the call's result. Bypasses the agent's session, whose lease may have expired during long
/// work.
async fn store_result(stack: &Stack, call: &Call, result: Result<Value, Fault>) -> Result<()> {
    let done = |result| {
        Arc::new(
            Txn::default().put_leased(call.lease, call.answer_key(), &Answer::Done(result)).clone(),
        )
    };
    let (began, mut txn) = (Instant::now(), done(result));
    loop {
        match stack.store.commit(txn.clone()).await {
            Ok(_) => return Ok(()),
            // The caller is no longer waiting.
            Err(StoreError::LeaseEnded) => {
                let gone = Txn::default().remove(call.answer_key()).clone();
                return stack.store.commit(Arc::new(gone)).await.map(drop);
            }
            Err(error @ StoreError::TooLarge { .. }) => {
                txn = done(Err(Fault::Unknown(format!("the result is too large: {error}"))));
            }
            Err(error) if began.elapsed() >= RESULT_RETRY_TIMEOUT => return Err(error),
            Err(_) => sleep(Duration::from_secs(1)).await,
        }
    }
}

async fn send_logs(
    stack: &Stack,
    session: &Session,
    call: &Call,
    wanted: LogRequest,
) -> Result<Value, Fault> {
    let (sink, mut batches) = mpsc::channel(2);
    let send = async move {
        let key = call.lines_key();
        let mut changes = Mirror::open(&*stack.store, &[Range::Key(key.clone())]).await?;
        let mut put = async |lines: &[LogLine]| {
            let lines: Vec<_> = lines.iter().map(|line| (line, &line.coloured)).collect();
            let mut txn = Txn::default();
            txn.expect(key.clone(), None).put_leased(call.lease, key.clone(), &lines);
            while session.commit(txn.clone()).await? == Commit::Rejected {
                while !changes.advance().await? {}
            }
            Ok::<_, StoreError>(())
        };
        // An empty batch means that the log has been read to its end. Send that once, then only as
        // a heartbeat.
        let mut last_heartbeat = None::<Instant>;
        while let Some(lines) = timeout(HEARTBEAT, batches.recv()).await.unwrap_or(Some(Vec::new()))
        {
            let mut rest: &[LogLine] = &lines;
            if rest.is_empty()
                && last_heartbeat.is_none_or(|last_heartbeat| last_heartbeat.elapsed() >= HEARTBEAT)
            {
                last_heartbeat = Some(Instant::now());
                put(rest).await?;
            }
            while !rest.is_empty() {
                let mut size = 0;
                let fits = |line: &&LogLine| {
                    size += 2 * line.text.len() + 100;
                    size <= BATCH
                };
                let (batch, later) = rest.split_at(rest.iter().take_while(fits).count().max(1));
                put(batch).await?;
                rest = later;
            }
        }
        Ok::<_, StoreError>(())
    };
    let (read, delivered) = tokio::join!(read_here(stack, wanted, sink), send);
    read?;
    delivered.map(|()| Value::Null).map_err(|error| error.to_string().into())
}
