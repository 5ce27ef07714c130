//! The `logs` command, with text or JSON output.

use std::{
    fmt::Write,
    io::{IsTerminal, stdout},
    ops::ControlFlow,
};

use super::{
    exit::Exit,
    options::{Options, past_time},
    output,
};
use crate::{
    model::{Address, Timestamp, text},
    ops::{self, LogFilter, LogLine, LogQuery, Result},
    render::json_line,
};

/// How many existing lines `--follow` prints first, unless `--tail` is given.
const DEFAULT_FOLLOW_TAIL: usize = 100;

#[derive(clap::Args)]
pub struct Logs {
    /// Services, instances such as web[2], tasks, built-in balancers, scripts, or `agent`
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// Keep printing new lines, including those from new instances
    #[arg(short, long)]
    follow: bool,
    /// Show only the last N lines of the merged output [default: all; with --follow, 100]
    #[arg(long, short = 'n', value_name = "N")]
    tail: Option<usize>,
    /// Show when each line was written, in UTC
    #[arg(short, long)]
    timestamps: bool,
    /// Only lines written since that long ago (1h), or since a time in UTC (14:05)
    #[arg(long, value_name = "WHEN", value_parser = past_time)]
    since: Option<Timestamp>,
    /// Only lines written until then
    #[arg(long, value_name = "WHEN", value_parser = past_time, conflicts_with = "follow")]
    until: Option<Timestamp>,
    /// Only lines that match this regular expression; start it with (?i) to ignore case
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    grep: Option<String>,
    /// Print JSON lines as they were written, which is the default unless output is to a terminal
    #[arg(long)]
    raw: bool,
}

pub async fn logs(options: &Options, args: Logs) -> Result<Exit> {
    let tail = args.tail.or((args.follow && args.since.is_none()).then_some(DEFAULT_FOLLOW_TAIL));
    let filter = LogFilter { since: args.since, until: args.until, grep: args.grep.clone() };
    let query = LogQuery { names: args.names.clone(), tail, follow: args.follow, filter };
    let args = Logs { raw: args.raw || !stdout().is_terminal(), ..args };
    let print = |lines: &[LogLine]| {
        let mut page = String::new();
        for line in lines {
            if options.json {
                page += &output::safe_json(&serde_json::to_string(line).unwrap_or_default());
            } else {
                args.write(&mut page, line);
            }
            page.push('\n');
        }
        if output::page(&page) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    ops::logs(&options.stack().await?, &query, print).await?;
    Ok(Exit::Done)
}

impl Logs {
    fn write(&self, page: &mut String, line: &LogLine) {
        if self.timestamps {
            let _ = write!(page, "{}.{:03} ", line.at, line.at.0 % 1000);
        }
        if line.index.is_some() || self.names.len() > 1 {
            let _ = write!(page, "{} | ", line.address.as_ref().map_or("agent", Address::short));
        }
        let fields = if self.raw { None } else { json_line::pieces(&line.text) };
        let fields = fields.map(|pieces| pieces.into_iter().map(|(_, text)| text).collect());
        // Keep tabs: stack traces are indented with them, and they cannot control the terminal.
        let pieces: Vec<_> =
            fields.as_ref().unwrap_or(&line.text).split('\t').map(text::printable).collect();
        *page += &pieces.join("\t");
    }
}
