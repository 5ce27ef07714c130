//! The `events` command, with text or JSON output.

use std::ops::ControlFlow;

use super::{
    exit::Exit,
    options::{Options, past_time},
    output,
};
use crate::{
    model::Timestamp,
    monitor::Event,
    ops::{self, Result},
    render::{self, Severity},
};

/// The width of a time and a kind, under which a crash's last lines are indented.
const INDENT: usize = 32;

#[derive(clap::Args)]
pub struct Events {
    /// Only the events of this record, or of one instance such as web[2]
    address: Option<String>,
    /// Start that long ago (1h), or at a time in UTC (14:05) [default: all that are kept]
    #[arg(long, value_name = "WHEN", value_parser = past_time)]
    since: Option<Timestamp>,
    /// Keep printing new events
    #[arg(short, long)]
    follow: bool,
}

pub async fn events(options: &Options, args: Events) -> Result<Exit> {
    let print = |events: &[Event]| {
        let is_written = |event| if options.json { output::try_json(event) } else { write(event) };
        if events.iter().all(is_written) {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    };
    let how = (args.since.unwrap_or_default(), args.follow);
    ops::events(&options.stack().await?, args.address.as_deref(), how, print).await?;
    Ok(Exit::Done)
}

fn write(event: &Event) -> bool {
    let Event { at, address, count, since, .. } = event;
    let repeats =
        if *count > 1 { format!(" ({count} times since {since})") } else { String::new() };
    let line = format!("{at}  {:<9}  {address}: {}{repeats}", event.kind.name(), event.summary());
    let mut output = event.message.lines().skip(1).map(|line| format!("{:INDENT$}| {line}", ""));
    output::try_line(render::event_style(event.kind).0, &line)
        && output.all(|line| output::try_line(Severity::Faint, &line))
}
