//! Reads the log files in this folder.

use std::{fs, ops::ControlFlow, path::PathBuf, time::Duration};

use super::{LogLine, shown};
use crate::{
    logs::Merge,
    model::{Address, text},
    ops::stack::{
        Stack,
        error::{Error, Result},
    },
    os,
    secrets::Reader,
};

/// The poll interval while following.
const PAUSE: Duration = Duration::from_millis(50);

/// Reads the logs of `subject`, or the agent's log if it is `None`. File reads block the thread.
pub async fn read(
    stack: &Stack,
    subject: Option<&Address>,
    (tail, follow): (Option<usize>, bool),
    mut emit: impl FnMut(&[LogLine]) -> ControlFlow<()>,
) -> Result<()> {
    let failed =
        |error| Error::Failed(format!("cannot read the logs: {}", text::root_cause(&error)));
    if let Err(error) = fs::read_dir(stack.folder.logs())
        && !os::files::is_missing(&error)
    {
        return Err(failed(error));
    }
    let mut merge = Merge::new(tail, follow);
    let mut vault = stack.vault(Reader::Command).await?;
    for round in 1_u64.. {
        for (address, path) in files(stack, subject) {
            merge.add(&address, &path).map_err(failed)?;
        }
        let (mask, mut lines) = (vault.mask(Vec::new()), Vec::new());
        let flow = merge.round(|address, line| {
            lines.push(shown(address.as_ref(), line, &mask));
            if lines.len() < 256 {
                ControlFlow::Continue(())
            } else {
                emit(&std::mem::take(&mut lines))
            }
        });
        if flow.map_err(failed)?.is_break() || emit(&lines).is_break() || !follow {
            break;
        }
        if !merge.poll().map_err(failed)? {
            tokio::time::sleep(PAUSE).await;
        }
        // Reload the secrets to mask: one may have been rotated or newly used.
        if round % 20 == 0
            && let Ok(fresh) = stack.vault(Reader::Command).await
        {
            vault = fresh.with_values_from(&vault);
        }
    }
    Ok(())
}

pub fn files(stack: &Stack, subject: Option<&Address>) -> Vec<(Option<Address>, PathBuf)> {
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
