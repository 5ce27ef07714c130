//! The `logs` operation: merges the output of a record's processes, wherever they run, and makes it
//! safe to display.

mod cluster;
mod files;

use std::{collections::BTreeMap, ops::ControlFlow, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};
use serde::{Deserialize, Serialize};
use tokio::{
    runtime::Handle,
    sync::mpsc::{self, Receiver, Sender, error::TrySendError},
    time::{Instant, sleep, timeout_at},
};

use super::{Error, Result, Stack, lookup, remote::Relay};
use crate::{
    kinds::{placement, service, task},
    logs::{Content, Line, last_state},
    model::{Address, Place, Timestamp, text},
    os::{self, clock},
    secrets::Mask,
    store::{Range, State, keys},
};

/// The limit on a displayed line. It is well below the length that is read, so no secret is cut
/// before it is masked.
const MAX_LINE_CHARS: usize = 16 << 10;
/// The name of the agent's own log, unless a record has that name.
const AGENT: &str = "agent";
/// The default number of existing lines fetched from each host or cluster. They travel through the
/// store.
const DEFAULT_REMOTE_TAIL: usize = 10_000;
/// When following, how long to wait for the existing lines of every host and cluster, so that they
/// can be sorted.
const GATHER_FOR: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogLine {
    /// `None` for the agent's log.
    pub address: Option<Address>,
    pub index: Option<u32>,
    pub at: Timestamp,
    pub text: String,
    /// The text with its colour codes, if it has any and they cannot hide a secret from the mask.
    #[serde(skip)]
    pub coloured: Option<String>,
}

impl LogLine {
    /// Creates a line from trueup itself, shown among the lines of `address`.
    fn remark(address: &Address, text: &str) -> Self {
        let (index, at, text) = (address.index(), clock::now(), format!("… {text}"));
        Self { address: Some(address.clone()), index, at, text, coloured: None }
    }
}

/// A request for logs from one machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct Wanted {
    subject: Address,
    /// The cluster to read from, instead of the machine's own files.
    cluster: Option<Place>,
    tail: usize,
    follow: bool,
}

/// Passes the lines of the record or instance called `name` to `emit` until it returns `Break`.
/// With `follow`, continues with new lines, including those of new instances.
pub async fn logs(
    stack: &Stack,
    name: &str,
    tail: Option<usize>,
    follow: bool,
    emit: impl FnMut(&[LogLine]) -> ControlFlow<()>,
) -> Result<()> {
    let Some(subject) = subject(stack, name).await? else {
        return files::read(stack, None, (tail, follow), emit).await;
    };
    let sources = sources(stack, &subject).await?;
    if sources.iter().all(|(keeper, cluster)| cluster.is_none() && stack.here.serves(keeper)) {
        let is_to_come =
            [service::KIND, task::KIND].contains(&subject.kind()) && subject.part().is_none();
        if !is_to_come && files::files(stack, Some(&subject)).is_empty() {
            return Err(Error::Missing(format!("{subject} has no log")));
        }
        return files::read(stack, Some(&subject), (tail, follow), emit).await;
    }
    let relay = Relay::new(stack);
    let (mut readers, mut receivers) = (Vec::new(), Vec::new());
    for (keeper, cluster) in sources {
        let (sink, receiver) = mpsc::channel(2);
        let tail = tail.unwrap_or(DEFAULT_REMOTE_TAIL);
        readers.push(stream_from(
            stack,
            &relay,
            keeper,
            Wanted { subject: subject.clone(), cluster, tail, follow },
            sink,
        ));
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
async fn subject(stack: &Stack, name: &str) -> Result<Option<Address>> {
    let (record, index) = lookup::split_index(name)?;
    let present = lookup::find(stack, record, Some(service::KIND)).await;
    let address = match present {
        Err(Error::Missing(_)) if name == AGENT => return Ok(None),
        Err(Error::Missing(_)) => lookup::find_past(stack, record).await?,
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
        let (keeper, cluster) =
            (placement::keeper(&state, &place), Some(place).filter(Place::is_cluster));
        let presence = state.presences.get(keeper.address());
        let folder = presence.map_or(&keeper, |presence| &presence.value.machine).clone();
        sources.insert(
            ((!stack.here.serves(&keeper)).then_some(folder), cluster.clone()),
            (keeper, cluster),
        );
    }
    Ok(sources.into_values().collect())
}

/// Streams one machine's logs to `sink`. When following, a failure is reported as a log line and
/// retried.
async fn stream_from(
    stack: &Stack,
    relay: &Relay,
    keeper: Place,
    mut wanted: Wanted,
    sink: Sender<Vec<LogLine>>,
) -> Result<(), String> {
    let mut last_error = None;
    loop {
        let results = if stack.here.serves(&keeper) {
            read_here(stack, wanted.clone(), sink.clone()).await
        } else {
            relay.logs(&keeper, wanted.clone(), &sink).await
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

/// Streams the logs that this machine can read. An empty batch means that all lines so far have
/// been sent.
pub async fn read_here(
    stack: &Stack,
    wanted: Wanted,
    sink: Sender<Vec<LogLine>>,
) -> Result<(), String> {
    if let Some(place) = &wanted.cluster {
        return cluster::read(stack, place, &wanted, &sink).await;
    }
    let (stack, runtime) = (stack.clone(), Handle::current());
    let emit = move |lines: &[LogLine]| {
        let mut sent = sink.try_send(lines.to_vec());
        while let Err(TrySendError::Full(lines)) = sent {
            std::thread::sleep(Duration::from_millis(5));
            sent = sink.try_send(lines);
        }
        if sent.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    let read = move || {
        let how = (Some(wanted.tail), wanted.follow);
        runtime.block_on(files::read(&stack, Some(&wanted.subject), how, emit))
    };
    os::blocking(read).await.map_err(|error| error.to_string())
}

/// Emits the existing lines of all sources sorted by time, then new lines as they arrive.
async fn merge(
    mut receivers: Vec<Receiver<Vec<LogLine>>>,
    (tail, follow): (Option<usize>, bool),
    mut emit: impl FnMut(&[LogLine]) -> ControlFlow<()>,
) {
    let deadline = Instant::now() + if follow { GATHER_FOR } else { crate::model::Span::LONGEST };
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

fn shown(address: Option<&Address>, Line { at, content }: Line, mask: &Mask) -> LogLine {
    let mut coloured = None;
    let text = match content {
        Content::Lost(bytes) => {
            format!("… {} dropped unread at the log size limit", text::size(bytes))
        }
        Content::Text { bytes, headless, more } => {
            let written = String::from_utf8_lossy(last_state(&bytes));
            let plain = text::without_colours(&written);
            let mut line = mask.line(&plain);
            let rest = line.split_off(line.floor_char_boundary(MAX_LINE_CHARS)).len() as u64 + more;
            let cut = (rest > 0).then(|| format!("… and {} more", text::size(rest)));
            let line = [if headless { "…" } else { "" }, &line, &cut.unwrap_or_default()].concat();
            coloured = (plain != written && plain == line).then(|| written.to_string());
            line
        }
    };
    let index = address.and_then(Address::index);
    LogLine { address: address.cloned(), index, at, text, coloured }
}
