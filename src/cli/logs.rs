//! The `logs` command, with text or JSON output.

use std::{fmt::Write, ops::ControlFlow};

use super::{exit::Exit, options::Options, output};
use crate::{
    model::text,
    ops::{self, LogLine, Result},
};

/// How many existing lines `--follow` prints first, unless `--tail` is given.
const DEFAULT_FOLLOW_TAIL: usize = 100;

#[derive(clap::Args)]
pub struct Logs {
    /// A service, one instance such as web[2], a task, a built-in balancer, a script, or `agent`
    name: String,
    /// Keep printing new lines, including those from new instances
    #[arg(short, long)]
    follow: bool,
    /// Show only the last N lines of the merged output [default: all; with --follow, 100]
    #[arg(long, short = 'n', value_name = "N")]
    tail: Option<usize>,
    /// Show when each line was written, in UTC
    #[arg(short, long)]
    timestamps: bool,
}

pub async fn logs(options: &Options, args: Logs) -> Result<Exit> {
    let tail = args.tail.or(args.follow.then_some(DEFAULT_FOLLOW_TAIL));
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
    ops::logs(&options.stack().await?, &args.name, tail, args.follow, print).await?;
    Ok(Exit::Done)
}

impl Logs {
    fn write(&self, page: &mut String, line: &LogLine) {
        if self.timestamps {
            let _ = write!(page, "{}.{:03} ", line.at, line.at.0 % 1000);
        }
        if let Some((address, index)) = line.address.as_ref().zip(line.index) {
            let _ = write!(page, "{}[{index}] | ", address.name());
        }
        // Keep tabs: stack traces are indented with them, and they cannot control the terminal.
        let pieces: Vec<_> = line.text.split('\t').map(text::printable).collect();
        *page += &pieces.join("\t");
    }
}
