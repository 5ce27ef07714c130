//! One run's section of a task's log. Output passes through a dedicated log writer, which masks
//! secrets before they reach the disk and survives the trueup command that started it.

use std::{
    convert::Infallible,
    fs::File,
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use crate::{
    logs::{self, Log, LogWriter},
    model::{Address, text},
    os::{self, Folder, launch::Streams, log_file},
    secrets::Mask,
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How many bytes at the end of the log are read to find the last lines.
const END: u64 = 32 << 10;
/// How many lines a failure message quotes, and how many characters of each.
const QUOTED: (usize, usize) = (3, 120);

pub struct Transcript<'a> {
    mask: &'a Mask<'a>,
    path: PathBuf,
    log: Log,
    writer: Arc<LogWriter>,
    /// The position at which the command's own output starts.
    start: u64,
}

impl<'a> Transcript<'a> {
    pub fn begin(
        folder: &Folder,
        address: &Address,
        actor: &str,
        mask: &'a Mask<'a>,
    ) -> io::Result<Self> {
        let path = folder.log(address);
        let (mut file, log) = (log_file::open(&path)?, Log::at(&path));
        // Index any output of an interrupted run first, so that it keeps its own timestamp.
        let _ = log.index_and_trim(logs::LIMIT);
        end_line(&file, &log)?;
        writeln!(file, "--- run by {actor}")?;
        let writer = LogWriter::new(folder, mask.values()).into();
        Ok(Self { mask, path, writer, start: log.extent()?.end, log })
    }

    pub async fn streams(&self) -> io::Result<Streams> {
        let (writer, path) = (self.writer.clone(), self.path.clone());
        Ok(os::blocking(move || writer.streams(&path)).await?.0)
    }

    /// Returns the last complete, non-blank lines, masked. Partial lines are skipped because they
    /// could contain part of a secret.
    fn last_lines(&self, most: usize) -> Vec<String> {
        let end = self.log.extent().map_or(0, |extent| extent.end);
        let (from, bytes) =
            self.log.read(self.start.max(end.saturating_sub(END)), end).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let whole = text.split_inclusive('\n').skip((from > self.start).into());
        let lines = whole.filter(|line| line.ends_with('\n') && !line.trim().is_empty());
        let lines: Vec<_> = lines.collect();
        let shown = |line: &&str| {
            let state = String::from_utf8_lossy(logs::last_state(line.as_bytes()));
            self.mask.line(text::without_colours(&state).trim())
        };
        lines[lines.len().saturating_sub(most)..].iter().map(shown).collect()
    }

    /// Keeps the log under its size limit, and reports its last line.
    pub async fn follow(&self, report: impl Fn(&str)) -> Infallible {
        let mut shown = None;
        loop {
            let _ = self.log.index_and_trim(logs::LIMIT);
            if let Some(line) = self.last_lines(1).pop().filter(|it| shown.as_ref() != Some(it)) {
                report(&line);
                shown = Some(line);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Closes the run's section, and returns the end of the output to append to a message. A
    /// failure to write the log is ignored, because the run has already happened.
    pub async fn end(&self, how: &str) -> String {
        let (writer, file) = (self.writer.clone(), log_file::open(&self.path).ok());
        os::blocking(move || writer.flush()).await;
        let _ = file.as_ref().map(|file| end_line(file, &self.log));
        let lines = self.last_lines(QUOTED.0);
        let _ = file.map(|mut file| writeln!(file, "--- {}", self.mask.text(how)));
        let _ = self.log.index_and_trim(logs::LIMIT);
        let lines: Vec<_> = lines.iter().map(|line| text::shorten(line, QUOTED.1)).collect();
        if lines.is_empty() { String::new() } else { format!(": {}", lines.join(" / ")) }
    }
}

fn end_line(mut file: &File, log: &Log) -> io::Result<()> {
    let end = log.extent()?.end;
    match log.read(end.saturating_sub(1), end)?.1[..] {
        [] | [b'\n'] => Ok(()),
        _ => writeln!(file),
    }
}
