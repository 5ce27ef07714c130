//! Reads the log files in this folder.

use std::{collections::VecDeque, fs, ops::ControlFlow, path::PathBuf, time::Duration};

use super::{LogFilter, LogLine, shown};
use crate::{
    logs::{Line, Merge},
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

/// Reads the logs of `subjects`, in which `None` is the agent. File reads block the thread.
pub async fn read(
    stack: &Stack,
    subjects: &[Option<Address>],
    (tail, follow): (Option<usize>, bool),
    filter: &LogFilter,
    mut emit: impl FnMut(&[LogLine]) -> ControlFlow<()>,
) -> Result<()> {
    let pattern = filter.pattern().map_err(Error::Invalid)?;
    let failed =
        |error| Error::Failed(format!("cannot read the logs: {}", text::root_cause(&error)));
    if let Err(error) = fs::read_dir(stack.folder.logs())
        && !os::files::is_missing(&error)
    {
        return Err(failed(error));
    }
    // The tail counts only matching lines, so a filtered log is read from its start.
    let mut own_tail = tail.filter(|&tail| tail > 0 && !filter.is_empty());
    let mut merge = Merge::new(tail.filter(|_| own_tail.is_none()), follow);
    let mut vault = stack.vault(Reader::Command).await?;
    for round in 1_u64.. {
        for (address, path) in subjects.iter().flat_map(|subject| files(stack, subject.as_ref())) {
            merge.add(&address, &path).map_err(failed)?;
        }
        let (mask, mut lines, mut last) = (vault.mask(Vec::new()), Vec::new(), VecDeque::new());
        let mut give = |address: &Option<Address>, line: &Line| {
            lines.push(shown(address.as_ref(), line, &mask));
            if lines.len() < 256 {
                ControlFlow::Continue(())
            } else {
                emit(&std::mem::take(&mut lines))
            }
        };
        let flow = merge.round(|address, line| {
            let is_wanted = filter.has_in_range(line.at)
                && pattern.as_ref().is_none_or(|it| it.is_match(&shown(None, &line, &mask).text));
            match own_tail {
                _ if !is_wanted => {}
                None => return give(address, &line),
                Some(tail) => {
                    last.push_back((address.clone(), line));
                    last.drain(..last.len().saturating_sub(tail));
                }
            }
            ControlFlow::Continue(())
        });
        own_tail = None;
        if flow.map_err(failed)?.is_break()
            || last.iter().try_for_each(|(address, line)| give(address, line)).is_break()
            || emit(&lines).is_break()
            || !follow
        {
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
