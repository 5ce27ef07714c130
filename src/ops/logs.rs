//! `logs`: what a record's processes have written, merged and safe to show.

use std::{fs, ops::ControlFlow, path::PathBuf, time::Duration};

use serde::Serialize;

use super::{Error, Result, Stack, lookup, secrets::Sealer};
use crate::{
    logs::{Content, Line, Merge},
    model::{Address, Timestamp, text},
    providers::{service, task},
    secrets::Mask,
};

/// Between two looks while following.
const PAUSE: Duration = Duration::from_millis(50);
/// In characters. It is well below what is read of a line, so no secret is cut before it is masked.
const LONGEST_LINE: usize = 16 << 10;
/// Stands for the agent's own log, unless a record has that name.
const AGENT: &str = "agent";

#[derive(Debug, Serialize)]
pub struct LogLine {
    /// None for the agent.
    pub address: Option<Address>,
    pub index: Option<u32>,
    pub at: Timestamp,
    pub text: String,
    /// The same with its colours, where it has any, and no secret that they could hide from the mask.
    #[serde(skip)]
    pub coloured: Option<String>,
}

/// Gives each line of the record or instance that `name` stands for, until `give` has had enough.
/// With `follow` it goes on to those that are yet to come, of new instances too.
pub async fn logs(
    stack: &Stack,
    name: &str,
    tail: Option<usize>,
    follow: bool,
    mut give: impl FnMut(&[LogLine]) -> ControlFlow<()>,
) -> Result<()> {
    let subject = subject(stack, name).await?;
    let failed =
        |error| Error::Failed(format!("cannot read the logs: {}", text::root_cause(&error)));
    let mut merge = Merge::new(tail, follow);
    let mut vault = Sealer::open(stack, []).await?.vault;
    for round in 1_u64.. {
        for (address, path) in files(stack, subject.as_ref()) {
            merge.add(&address, &path).map_err(failed)?;
        }
        let (mask, mut lines) = (vault.mask(Vec::new()), Vec::new());
        let flow = merge.round(|address, line| {
            lines.push(shown(address.as_ref(), line, &mask));
            if lines.len() < 256 {
                ControlFlow::Continue(())
            } else {
                give(&std::mem::take(&mut lines))
            }
        });
        if flow.map_err(failed)?.is_break() || give(&lines).is_break() || !follow {
            break;
        }
        if !merge.look().map_err(failed)? {
            tokio::time::sleep(PAUSE).await;
        }
        // A secret may have been rotated, or come into use.
        if round % 20 == 0
            && let Ok(sealer) = Sealer::open(stack, []).await
        {
            vault = sealer.vault.succeeding(&vault);
        }
    }
    Ok(())
}

/// A deleted record's logs stay.
async fn subject(stack: &Stack, name: &str) -> Result<Option<Address>> {
    let (record, index) = lookup::split_index(name)?;
    let present = lookup::find(stack, record, Some(service::KIND)).await;
    let address = match present {
        Err(Error::Missing(_)) if name == AGENT => return Ok(None),
        Err(Error::Missing(_)) => lookup::find_past(stack, record).await?,
        other => other?,
    };
    let subject = index.map_or(address.clone(), |index| address.with_part(index));
    let is_to_come = [service::KIND, task::KIND].contains(&address.kind()) && index.is_none();
    if !is_to_come && files(stack, Some(&subject)).is_empty() {
        return Err(Error::Missing(format!("{subject} has no log")));
    }
    Ok(Some(subject))
}

fn files(stack: &Stack, subject: Option<&Address>) -> Vec<(Option<Address>, PathBuf)> {
    let folder = &stack.folder;
    let Some(subject) = subject else { return vec![(None, folder.agent_log())] };
    let stem = subject.file_stem();
    let found = fs::read_dir(folder.logs()).into_iter().flatten().flatten().filter_map(|file| {
        let name = file.file_name().into_string().ok()?;
        let address = match name.strip_prefix(&stem)?.strip_suffix(".log")? {
            "" => subject.clone(),
            rest => subject.with_part(rest.strip_prefix('.')?.parse::<u32>().ok()?),
        };
        Some((Some(address), file.path()))
    });
    found.collect()
}

fn shown(address: Option<&Address>, Line { at, content }: Line, mask: &Mask) -> LogLine {
    let mut coloured = None;
    let text = match content {
        Content::Lost(bytes) => format!("… {} went to the cap unread", text::size(bytes)),
        Content::Text { bytes, headless, more } => {
            let written = String::from_utf8_lossy(&bytes);
            let written = written.trim_end_matches('\r');
            let plain = text::without_colours(written);
            let mut line = mask.line(&plain);
            let rest = line.split_off(line.floor_char_boundary(LONGEST_LINE)).len() as u64 + more;
            let cut = (rest > 0).then(|| format!("… and {} more", text::size(rest)));
            let line = [if headless { "…" } else { "" }, &line, &cut.unwrap_or_default()].concat();
            coloured = (plain != written && plain == line).then(|| written.to_owned());
            line
        }
    };
    let index = address.and_then(Address::index);
    LogLine { address: address.cloned(), index, at, text, coloured }
}
