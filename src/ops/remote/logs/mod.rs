//! Reads the logs that this machine has, for itself or for a remote caller.

pub mod cluster;
pub mod files;

use std::{ops::ControlFlow, time::Duration};

use regex::Regex;
use serde::{Deserialize, Serialize};
use tokio::{
    runtime::Handle,
    sync::mpsc::{Sender, error::TrySendError},
};

use crate::{
    logs::{Content, Line, last_state},
    model::{Address, Place, Timestamp, text},
    ops::stack::{Stack, error::Result},
    os::{self, clock},
    secrets::Mask,
};

/// The limit on a displayed line. It is well below the length that is read, so no secret is cut
/// before it is masked.
pub const MAX_LINE_CHARS: usize = 16 << 10;

/// The default number of existing lines fetched from each host or cluster. They travel through the
/// store.
pub const DEFAULT_REMOTE_TAIL: usize = 10_000;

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
    pub fn remark(address: &Address, text: &str) -> Self {
        let (index, at, text) = (address.index(), clock::now(), format!("… {text}"));
        Self { address: Some(address.clone()), index, at, text, coloured: None }
    }
}

/// A request for logs from one machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct LogRequest {
    pub subject: Address,
    /// The cluster to read from, instead of the machine's own files.
    pub cluster: Option<Place>,
    pub tail: usize,
    pub follow: bool,
    #[serde(default, skip_serializing_if = "LogFilter::is_empty")]
    pub filter: LogFilter,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogFilter {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// A regular expression. It is matched after masking, so it cannot be used to guess a secret.
    pub grep: Option<String>,
}

impl LogFilter {
    pub fn pattern(&self) -> Result<Option<Regex>, String> {
        let compile = |text: &String| {
            Regex::new(text).map_err(|error| {
                let error = error.to_string();
                let why = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
                format!("`{}` is not a regular expression: {why}", text::shorten(text, 80))
            })
        };
        self.grep.as_ref().map(compile).transpose()
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn has_in_range(&self, at: Timestamp) -> bool {
        self.since.is_none_or(|since| at >= since) && self.until.is_none_or(|until| at <= until)
    }

    pub fn has_times(&self) -> bool {
        self.since.or(self.until).is_some()
    }
}

/// Streams the logs that this machine can read. An empty batch means that all lines so far have
/// been sent.
pub async fn read_here(
    stack: &Stack,
    wanted: LogRequest,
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
        runtime.block_on(files::read(&stack, &[Some(wanted.subject)], how, &wanted.filter, emit))
    };
    os::blocking(read).await.map_err(|error| error.to_string())
}

pub fn shown(address: Option<&Address>, Line { at, content }: &Line, mask: &Mask) -> LogLine {
    let mut coloured = None;
    let text = match content {
        Content::Lost(bytes) => {
            format!("… {} dropped unread at the log size limit", text::size(*bytes))
        }
        Content::Text { bytes, headless, more } => {
            let written = String::from_utf8_lossy(last_state(bytes));
            let plain = text::without_colours(&written);
            let mut line = mask.line(&plain);
            let rest = line.split_off(line.floor_char_boundary(MAX_LINE_CHARS)).len() as u64 + more;
            let cut = (rest > 0).then(|| format!("… and {} more", text::size(rest)));
            let line = [if *headless { "…" } else { "" }, &line, &cut.unwrap_or_default()].concat();
            coloured = (plain != written && plain == line).then(|| written.to_string());
            line
        }
    };
    let index = address.and_then(Address::index);
    LogLine { address: address.cloned(), index, at: *at, text, coloured }
}
