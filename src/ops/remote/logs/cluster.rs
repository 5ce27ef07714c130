//! Reads the logs of a service's allocations or pods.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, stream::SelectAll};
use tokio::{
    sync::mpsc::Sender,
    time::{Instant, timeout},
};

use super::{LogLine, LogRequest, shown};
use crate::{
    engine::within,
    kinds::{cluster, placement},
    logs::{Content, Line},
    model::{Address, Place, ProcessState},
    ops::stack::Stack,
    os::clock,
    runtime::cluster::{Assignment, Output, connect},
    secrets::Reader,
    store::{State, keys},
};

/// After this long without output, the existing log counts as fully read.
const QUIET: Duration = Duration::from_millis(400);
/// How often to check for new instances.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The most bytes to buffer for an unterminated line.
const MAX_PARTIAL_LINE: usize = 64 << 10;

/// A stream's next lines, or its error.
type Piece = (Address, Result<Vec<Vec<u8>>, String>);

fn by_lines(address: Address, output: Output) -> futures_util::stream::BoxStream<'static, Piece> {
    let mut open = Vec::new();
    let ended = futures_util::stream::iter([None]);
    let split = move |chunk: Option<Result<bytes::Bytes, String>>| {
        let lines = chunk.transpose().map(|chunk| {
            open.extend(chunk.iter().flatten());
            let whole = memchr::memrchr(b'\n', &open).map_or(0, |last| last + 1);
            let whole = if chunk.is_none() || open.len() > whole + MAX_PARTIAL_LINE {
                open.len()
            } else {
                whole
            };
            let done: Vec<_> = open.drain(..whole).collect();
            let lines = done.split_inclusive(|&byte| byte == b'\n');
            lines.map(|line| line.strip_suffix(b"\n").unwrap_or(line).to_vec()).collect()
        });
        (address.clone(), lines)
    };
    output.map(Some).chain(ended).map(split).boxed()
}

/// Streams a cluster's logs to `sink`. Clusters do not timestamp lines, so each gets its arrival
/// time.
pub async fn read(
    stack: &Stack,
    place: &Place,
    LogRequest { subject, tail, follow, filter, .. }: &LogRequest,
    sink: &Sender<Vec<LogLine>>,
) -> Result<(), String> {
    let (service, placement) = (subject.root(), place.placement_of(&subject.root()));
    let ranges = [keys::about(&service), keys::about(&placement)].concat();
    let state = State::load(&*stack.store, &ranges).await.map_err(|error| error.to_string())?;
    let Some(assignment) = state.entry(&placement).and_then(|it| Assignment::recorded(it)) else {
        return Ok(());
    };
    let vault = stack.vault(Reader::Command).await.map_err(|error| error.to_string())?;
    let cluster = connect(&stack.folder, &assignment.cluster, &vault).await?;
    let (mut streams, mut opened, mut looked) =
        (SelectAll::new(), BTreeSet::new(), None::<Instant>);
    let (mut failure, pattern) = (None, filter.pattern()?);
    if filter.has_times() {
        let remark =
            format!("the lines from {place} have no times, so they are not filtered by time");
        let _ = sink.send(vec![LogLine::remark(&service, &remark)]).await;
    }
    loop {
        if looked.is_none_or(|looked| *follow && looked.elapsed() >= POLL_INTERVAL) {
            let tail = if looked.is_none() {
                *tail
            } else {
                crate::ops::remote::logs::DEFAULT_REMOTE_TAIL
            };
            let found =
                within(cluster::TIMEOUT, cluster.read(&assignment)).await??.unwrap_or_default();
            for member in &found.members {
                let address =
                    service.with_part(placement::index_of(&state, &service, place, member));
                let has_begun = member.state != ProcessState::Starting || !*follow;
                if has_begun
                    && (subject.part().is_none() || *subject == address)
                    && opened.insert((member.id.clone(), member.restarts))
                {
                    let outputs = cluster.logs(&found, (&assignment, member), tail, *follow).await;
                    streams.extend(outputs.into_iter().map(|it| by_lines(address.clone(), it)));
                }
            }
            looked = Some(Instant::now());
        }
        let lines = match timeout(if *follow { QUIET } else { cluster::TIMEOUT }, streams.next())
            .await
        {
            Ok(Some((_, Ok(lines)))) if lines.is_empty() => continue,
            Ok(Some((address, Ok(lines)))) => {
                let mask = vault.mask(Vec::new());
                let text = |bytes| Content::Text { bytes, headless: false, more: 0 };
                let line = |bytes| {
                    shown(Some(&address), &Line { at: clock::now(), content: text(bytes) }, &mask)
                };
                let matches = |it: &LogLine| {
                    pattern.as_ref().is_none_or(|pattern| pattern.is_match(&it.text))
                };
                let lines: Vec<_> = lines.into_iter().map(line).filter(matches).collect();
                if lines.is_empty() {
                    continue;
                }
                lines
            }
            Ok(Some((address, Err(why)))) if *follow => vec![LogLine::remark(&address, &why)],
            Ok(Some((address, Err(why)))) => {
                failure.get_or_insert(format!("{address}: {why}"));
                continue;
            }
            Ok(None) if *follow => {
                tokio::time::sleep(QUIET).await;
                Vec::new()
            }
            Ok(None) => return failure.map_or(Ok(()), Err),
            Err(_) if *follow => Vec::new(),
            Err(_) => return Err(format!("{place} has stopped sending its logs")),
        };
        if sink.send(lines).await.is_err() {
            return Ok(());
        }
    }
}
