//! The `history` command.

use super::{exit::Exit, options::Options, output};
use crate::{
    model::{Difference, text},
    ops::{self, Event, Result},
    render::{Severity, diff},
};

/// The number of rows shown unless `--limit` is given.
const DEFAULT_LIMIT: usize = 30;
const MAX_VALUE_WIDTH: usize = 32;

pub async fn history(options: &Options, name: Option<&str>, limit: Option<usize>) -> Result<Exit> {
    let mut events = ops::history(&options.stack().await?, name).await?;
    let all = events.len();
    events.truncate(limit.unwrap_or(if options.json { all } else { DEFAULT_LIMIT }));
    if options.json {
        output::json(&events);
    } else if all == 0 {
        output::message(Severity::Plain, "Nothing has been changed here yet.");
    } else {
        let header = [
            "REVISION",
            "WHEN (UTC)",
            "WHO",
            "OPERATION",
            "COMMAND",
            "ADDRESS",
            "OUTCOME",
            "CHANGES",
        ];
        output::table(&header, events.iter().map(row).collect());
        if events.len() < all {
            let more = format!("… and {} more; --limit {all} shows them", all - events.len());
            output::message(Severity::Faint, &more);
        }
    }
    Ok(Exit::Done)
}

fn edit(edit: &Difference) -> String {
    text::printable(&format!("{}: {}", edit.field, diff::brief(edit, MAX_VALUE_WIDTH))).into_owned()
}

fn row(event: &Event) -> (Severity, Vec<String>) {
    let (severity, outcome) = event.outcome.look();
    let what = Some(text::listed(event.edits.iter().map(edit).chain(event.remarks())));
    let what = what.filter(|what| !what.is_empty());
    let message = event.message.iter().map(|message| text::shorten(message, 100));
    let cells = vec![
        event.revision.map_or("-".to_owned(), |revision| revision.to_string()),
        event.author.at.to_string(),
        event.author.actor.clone(),
        event.author.operation.short(),
        event.author.verb.name().to_owned(),
        event.address.to_string(),
        outcome.to_owned(),
        what.into_iter().chain(message).collect::<Vec<_>>().join("; "),
    ];
    (severity, cells)
}
