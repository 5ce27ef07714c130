//! Background readers for pane 4: logs and history.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use tokio::{runtime::Handle, sync::mpsc::error::TrySendError, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{Context, UPDATE_INTERVAL};
use crate::{
    console::{
        message::Message,
        state::{LogEntry, Subject},
    },
    ops::{self, LogLine, LogQuery, Result},
    os,
};

/// The delay before retrying a log that could not be read.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The pause after each batch of lines, so that a flood of logs does not take CPU from the service.
const BETWEEN_BATCHES: Duration = Duration::from_millis(4);
const MAX_EVENTS: usize = 500;

pub async fn logs(
    context: Arc<Context>,
    opened: u64,
    wanted: (LogQuery, bool),
    ended: CancellationToken,
) -> Result<Option<Message>> {
    // Wait briefly first, so that scrolling past a row does not open its log.
    let mut pause = 3 * UPDATE_INTERVAL;
    while ended.run_until_cancelled(sleep(pause)).await.is_some() {
        let (own, wanted, ended, runtime) =
            (context.clone(), wanted.clone(), ended.clone(), Handle::current());
        // Reading the files blocks.
        let read =
            os::blocking(move || runtime.block_on(stream_logs(&own, opened, &wanted, &ended)));
        let Err((error, has_sent)) = read.await else { break };
        context.send(Message::Logs(opened, Err(error.to_string()))).await;
        if has_sent {
            break;
        }
        pause = RETRY_AFTER;
    }
    Ok(None)
}

/// Streams a log to the console. An error also reports whether anything was sent before it.
async fn stream_logs(
    context: &Context,
    opened: u64,
    (query, is_raw): &(LogQuery, bool),
    ended: &CancellationToken,
) -> Result<(), (ops::Error, bool)> {
    let mut has_sent = false;
    let give = |lines: &[LogLine]| {
        let entries = lines.iter().map(|line| LogEntry::new(line, *is_raw)).collect();
        let adds_information = !std::mem::replace(&mut has_sent, true) || !lines.is_empty();
        let mut unsent = adds_information.then_some(Message::Logs(opened, Ok(entries)));
        while let Some(message) = unsent.take().filter(|_| !ended.is_cancelled()) {
            if let Err(TrySendError::Full(message)) = context.messages.try_send(message) {
                unsent = Some(message);
            }
            std::thread::sleep(BETWEEN_BATCHES);
        }
        if ended.is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let streamed = async { ops::logs(&context.connection.stack().await?, query, give).await };
    streamed.await.map_err(|error| (error, has_sent))
}

pub async fn history(context: Arc<Context>, subject: Subject) -> Result<Option<Message>> {
    let name = if let Subject::Of(address) = &subject { Some(address.as_str()) } else { None };
    let events = async { ops::history(&context.connection.stack().await?, name).await }.await;
    let events = events.map(|events| events.into_iter().take(MAX_EVENTS).collect());
    Ok(Some(Message::History(subject, events.map_err(|error| error.to_string()))))
}
