//! Reads what this machine's agent has observed, for this machine or for a remote caller.

use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    engine::within,
    model::{Timestamp, text},
    monitor::{self, Archive, Chart, EventFilter, Report, ReportRequest},
    os::{self, Folder, clock},
    runtime::process::control_socket,
    store::keys,
};

pub const TIMEOUT: Duration = Duration::from_secs(5);
/// The most bytes of figures or events in an answer that goes through the store.
const SUMMARY_BYTES: usize = 64 << 10;
/// The same for a past state, which is sent only when an operator looks at one.
const STATE_BYTES: usize = 512 << 10;

/// Each variant's comment gives the type of its answer. It is null if nothing has been recorded.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    /// A [`Report`].
    Report(ReportRequest),
    /// The figures of the last steps, by their start.
    Steps { until: Timestamp, count: u32 },
    /// A sample for each column.
    Chart(Chart),
    /// The events, and whether older ones were left out for their size.
    Events(EventFilter),
    /// A [`monitor::Moment`].
    Moment { at: Timestamp, with_state: bool },
}

/// Asks this folder's agent for its report. Returns `None` if no agent listens.
pub async fn report(folder: &Folder, request: ReportRequest) -> Result<Option<Report>, String> {
    let answer = within(TIMEOUT, control_socket::request(&monitor::socket(folder), &request)).await;
    answer.flatten().map_err(|why| format!("the agent does not answer ({why})"))
}

fn size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(usize::MAX, |json| json.len())
}

/// Answers a query. The answer for a remote caller is cut to a bounded size.
pub async fn answer(folder: &Folder, query: Query, is_remote: bool) -> Result<Value, String> {
    let limit = if is_remote { SUMMARY_BYTES } else { usize::MAX };
    if let Query::Report(request) = query {
        let mut report = report(folder, request).await?;
        if let Some(report) = &mut report {
            report.figures.shrink(limit);
        }
        return Ok(json!(report));
    }
    let path = folder.archive();
    let read = move || {
        let Some(archive) = Archive::open(&path)? else { return Ok(Value::Null) };
        read(&archive, query, is_remote.then_some(limit))
    };
    let answer = os::blocking(read).await;
    let answer = answer
        .map_err(|why| format!("cannot read the recorded past: {}", text::root_cause(&why)))?;
    if is_remote && size(&answer) > STATE_BYTES {
        return Err(
            "the stack's past is too large to send through the store; look at it on a host".into(),
        );
    }
    Ok(answer)
}

fn read(archive: &Archive, query: Query, limit: Option<usize>) -> rusqlite::Result<Value> {
    Ok(match query {
        Query::Report(_) => Value::Null,
        Query::Steps { until, count } => {
            let mut steps: Vec<_> = archive.steps(until, count)?.into_iter().collect();
            keep_last(&mut steps, limit);
            json!(steps)
        }
        Query::Chart(chart) => json!(archive.chart(&chart, clock::now())?),
        Query::Events(filter) => {
            let mut events = archive.events(&filter)?;
            let is_cut = keep_last(&mut events, limit);
            json!((events, is_cut))
        }
        Query::Moment { at, with_state } => {
            let mut moment = archive.moment(at)?;
            moment.items.retain(|_| with_state);
            if let Some(limit) = limit {
                moment.figures.shrink(limit);
                if size(&moment) > STATE_BYTES {
                    moment.items.retain(|(key, ..)| !key.starts_with(keys::OPERATIONS));
                }
            }
            json!(moment)
        }
    })
}

/// Drops the first items until the rest take at most `limit` bytes. Returns whether it dropped any.
fn keep_last(items: &mut Vec<impl Serialize>, limit: Option<usize>) -> bool {
    let Some(limit) = limit else { return false };
    let mut total = 0;
    let too_many = items.iter().rposition(|item| {
        total += size(item) + 1;
        total > limit
    });
    too_many.map(|last| items.drain(..=last)).is_some()
}

pub fn decode<T: DeserializeOwned>(answer: Value) -> Result<Option<T>, String> {
    serde_json::from_value(answer).map_err(|error| error.to_string())
}
