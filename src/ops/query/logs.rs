//! The `logs` operation: merges the output of a record's processes, wherever they run, and makes it
//! safe to display.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::ControlFlow,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use tokio::{
    sync::mpsc::{self, Receiver, Sender},
    time::{Instant, sleep, timeout_at},
};

use crate::{
    kinds::{placement, service, task},
    model::{Address, Place},
    ops::{
        remote::{
            Relay,
            logs::{DEFAULT_REMOTE_TAIL, LogFilter, LogLine, LogRequest, files, read_here},
        },
        stack::{
            Stack,
            error::{Error, Result},
            lookup,
        },
    },
    store::{Range, State, keys},
};

/// The name of the agent's own log, unless a record has that name.
const AGENT: &str = "agent";
/// When following, how long to wait for the existing lines of every host and cluster, so that they
/// can be sorted.
const EXISTING_LINES_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogQuery {
    /// Records or instances, as the operator typed them.
    pub names: Vec<String>,
    /// How many of the last matching lines to start with. `None` is all of them.
    pub tail: Option<usize>,
    /// Whether to continue with new lines, including those of new instances.
    pub follow: bool,
    pub filter: LogFilter,
}

/// Passes the lines to `emit`, in the order in which they were written, until it returns `Break`.
pub async fn logs(
    stack: &Stack,
    &LogQuery { ref names, tail, follow, ref filter }: &LogQuery,
    emit: impl FnMut(&[LogLine]) -> ControlFlow<()>,
) -> Result<()> {
    filter.pattern().map_err(Error::Invalid)?;
    let mut subjects = BTreeSet::new();
    for name in names {
        subjects.insert(subject(stack, name).await?);
    }
    // A service's log includes those of its instances.
    let is_included = |it: &Address| it.part().is_some() && subjects.contains(&Some(it.root()));
    let subjects: Vec<_> =
        subjects.iter().filter(|it| !it.as_ref().is_some_and(is_included)).cloned().collect();
    let mut all = Vec::new();
    for subject in subjects.iter().flatten() {
        all.extend(sources(stack, subject).await?.into_iter().map(|source| (subject, source)));
    }
    if all.iter().all(|(_, (manager, cluster))| cluster.is_none() && stack.here.serves(manager)) {
        for subject in subjects.iter().flatten() {
            let is_to_come =
                [service::KIND, task::KIND].contains(&subject.kind()) && subject.part().is_none();
            if !is_to_come && files::files(stack, Some(subject)).is_empty() {
                return Err(Error::Missing(format!("{subject} has no log")));
            }
        }
        return files::read(stack, &subjects, (tail, follow), filter, emit).await;
    }
    if subjects.contains(&None) {
        return Err(Error::Invalid(
            "the agent's log cannot be merged with logs from other machines".into(),
        ));
    }
    let relay = Relay::new(stack);
    let (mut readers, mut receivers) = (Vec::new(), Vec::new());
    for (subject, (manager, cluster)) in all {
        let (sink, receiver) = mpsc::channel(2);
        let (subject, filter, tail) =
            (subject.clone(), filter.clone(), tail.unwrap_or(DEFAULT_REMOTE_TAIL));
        let wanted = LogRequest { subject, cluster, tail, follow, filter };
        readers.push(stream_from(stack, &relay, manager, wanted, sink));
        receivers.push(receiver);
    }
    let merged = merge(receivers, (tail, follow), emit);
    let results = if follow {
        tokio::select! { () = merged => Vec::new(), results = join_all(readers) => results }
    } else {
        tokio::join!(merged, join_all(readers)).1
    };
    relay.close().await;
    let failures =
        results.into_iter().filter_map(Result::err).reduce(|all, next| format!("{all}; {next}"));
    failures.map_or(Ok(()), |why| Err(Error::Failed(format!("some logs are missing: {why}"))))
}

/// Resolves `name`, including deleted records, whose logs are kept. Returns `None` for the agent's
/// log.
pub async fn subject(stack: &Stack, name: &str) -> Result<Option<Address>> {
    let (record, index) = lookup::split_index(name)?;
    let present = lookup::find(stack, record, Some(service::KIND)).await;
    let address = match present {
        Err(Error::Missing(_)) if name == AGENT => return Ok(None),
        Err(Error::Missing(_)) => lookup::find_any(stack, record, None).await?,
        other => other?,
    };
    Ok(Some(index.map_or(address.clone(), |index| address.with_part(index))))
}

/// Returns each machine that has some of the logs, with the cluster that it reads them from, if
/// any.
async fn sources(stack: &Stack, subject: &Address) -> Result<Vec<(Place, Option<Place>)>> {
    let root = subject.root();
    let mut ranges = keys::of_kinds([crate::kinds::cluster::KIND].into_iter());
    ranges.extend(keys::about(&root));
    ranges.extend([Range::Prefix(keys::parts(&root)), Range::prefix(keys::PRESENCES)]);
    let state = State::load(&*stack.store, &ranges).await?;
    let wanted = state.records.get(&root).map(|record| record.places()).unwrap_or_default();
    let places: Vec<_> = match subject.index() {
        Some(index) => {
            let has = state.copies(subject).map(|copy| copy.place());
            has.chain(placement::of_index(&wanted, index).cloned()).collect()
        }
        None => state.family(&root).flat_map(|entry| entry.places()).chain(wanted).collect(),
    };
    // One folder may be both a host and a machine, so deduplicate.
    let mut sources = BTreeMap::new();
    for place in places {
        let (manager, cluster) =
            (placement::manager(&state, &place), Some(place).filter(Place::is_cluster));
        let presence = state.presences.get(manager.address());
        let folder = presence.map_or(&manager, |presence| &presence.value.machine).clone();
        sources.insert(
            ((!stack.here.serves(&manager)).then_some(folder), cluster.clone()),
            (manager, cluster),
        );
    }
    Ok(sources.into_values().collect())
}

/// Streams one machine's logs to `sink`. When following, a failure is reported as a log line and
/// retried.
async fn stream_from(
    stack: &Stack,
    relay: &Relay,
    manager: Place,
    mut wanted: LogRequest,
    sink: Sender<Vec<LogLine>>,
) -> Result<(), String> {
    let mut last_error = None;
    loop {
        let results = if stack.here.serves(&manager) {
            read_here(stack, wanted.clone(), sink.clone()).await
        } else {
            relay.logs(&manager, wanted.clone(), &sink).await
        };
        if !wanted.follow {
            return results;
        }
        if let Some(why) =
            results.err().filter(|why| last_error.replace(why.clone()).as_ref() != Some(why))
        {
            let _ = sink.send(vec![LogLine::remark(&wanted.subject.root(), &why)]).await;
            let _ = sink.send(Vec::new()).await;
        }
        wanted.tail = 0;
        sleep(RETRY_AFTER).await;
    }
}

/// Emits the existing lines of all sources sorted by time, then new lines as they arrive.
async fn merge(
    mut receivers: Vec<Receiver<Vec<LogLine>>>,
    (tail, follow): (Option<usize>, bool),
    mut emit: impl FnMut(&[LogLine]) -> ControlFlow<()>,
) {
    let deadline =
        Instant::now() + if follow { EXISTING_LINES_TIMEOUT } else { crate::model::Span::LONGEST };
    let gathering = receivers.iter_mut().map(|receiver| async move {
        let mut lines = Vec::new();
        while let Ok(Some(batch)) = timeout_at(deadline, receiver.recv()).await {
            let is_all = follow && (batch.is_empty() || Instant::now() >= deadline);
            lines.extend(batch);
            if is_all {
                break;
            }
        }
        lines
    });
    let mut earlier = join_all(gathering).await.concat();
    earlier.sort_by_key(|line| line.at);
    let skipped = tail.map_or(0, |tail| earlier.len().saturating_sub(tail));
    let each = |mut receiver: Receiver<_>| stream::poll_fn(move |task| receiver.poll_recv(task));
    let mut later = stream::select_all(receivers.into_iter().map(each));
    let mut flow = emit(&earlier[skipped..]);
    while flow.is_continue() {
        // Call `emit` even when nothing arrives, so that it can ask to stop.
        match timeout_at(Instant::now() + RETRY_AFTER, later.next()).await {
            Ok(None) => return,
            batch => flow = emit(&batch.ok().flatten().unwrap_or_default()),
        }
    }
}
