//! The log writer process: copies each pipe that it receives into a log file, and keeps the file
//! under its size limit.
//!
//! Standard input carries the secret values to mask. Standard output is the channel on which the
//! pipes arrive, each with the path of its log.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStringExt, fs::MetadataExt},
    },
    path::PathBuf,
    time::{Duration, Instant},
};

use super::{LIMIT, Log, progress::Throttle};
use crate::{
    os::{channel, current_process, log_file, pipe::Poller},
    secrets::{Mask, Vault},
};

/// Message that requests a flush of all pipes. The writer echoes it when the flush is complete.
pub const FLUSH: &[u8] = b"\0";
/// The default capacity of a pipe.
const CHUNK: usize = 64 << 10;
/// The maximum capacity of a pipe is 1 MiB.
const CHUNKS_IN_A_PIPE: usize = 16;
/// How many bytes at the end of an unfinished line are buffered, because they may be the first half
/// of a secret.
const BUFFERED_TAIL: usize = 8 << 10;
/// How often a log's length is recorded in its index. This timestamps the lines when no agent is
/// running.
const INDEX_INTERVAL: Duration = Duration::from_secs(1);
/// The minimum interval between two logged updates of a progress bar.
const PROGRESS_EVERY: Duration = Duration::from_secs(1);

pub fn run() -> io::Result<()> {
    current_process::raise_file_limit();
    current_process::show_as(c"trueup-logs");
    let secrets: Vec<(String, String)> = serde_json::from_reader(io::stdin())?;
    let vault = Vault::default();
    let mask = vault.mask(Vec::new());
    for (name, value) in &secrets {
        mask.learn(name, value);
    }
    let mask = (!secrets.is_empty()).then_some(&mask);

    let (mut poller, orders) = (Poller::new()?, io::stdout());
    poller.add(&orders)?;
    let (mut sources, mut chunk, mut is_open) =
        (BTreeMap::<_, Source>::new(), vec![0; CHUNK], true);
    let mut progress_due = None::<Instant>;
    while is_open || !sources.is_empty() {
        if progress_due.take_if(|due| *due <= Instant::now()).is_some() {
            for source in sources.values_mut() {
                source.write_progress(mask);
            }
        }
        for ready in poller.ready(progress_due.map(|due| due.duration_since(Instant::now())))? {
            if let Some(source) = sources.get_mut(&ready) {
                let copied = source.copy(&mut chunk, mask);
                if source.progress.is_holding() {
                    progress_due.get_or_insert_with(|| Instant::now() + PROGRESS_EVERY);
                }
                if copied == Copied::End {
                    source.finish_line(mask);
                    poller.remove(&source.pipe);
                    sources.remove(&ready);
                }
            } else if ready == orders.as_raw_fd() {
                match channel::receive(&orders) {
                    Ok(Some((path, Some(pipe)))) => {
                        poller.add(&pipe)?;
                        let sink = Sink::open(OsString::from_vec(path).into());
                        sources.insert(
                            pipe.as_raw_fd(),
                            Source {
                                pipe: pipe.into(),
                                sink,
                                progress: Throttle::default(),
                                line: Vec::new(),
                            },
                        );
                    }
                    Ok(Some((message, None))) => {
                        for source in sources.values_mut().filter(|_| message == FLUSH) {
                            (0..CHUNKS_IN_A_PIPE)
                                .find(|_| source.copy(&mut chunk, mask) != Copied::Chunk);
                            source.finish_line(mask);
                        }
                        let _ = channel::send(&orders, FLUSH, None);
                    }
                    Ok(None) | Err(_) => {
                        poller.remove(&orders);
                        is_open = false;
                    }
                }
            }
        }
    }
    Ok(())
}

struct Source {
    pipe: File,
    sink: Sink,
    progress: Throttle,
    /// Bytes that have been read but not yet masked.
    line: Vec<u8>,
}

#[derive(PartialEq)]
enum Copied {
    Chunk,
    Nothing,
    End,
}

impl Source {
    fn copy(&mut self, chunk: &mut [u8], mask: Option<&Mask>) -> Copied {
        let bytes = match self.pipe.read(chunk) {
            Ok(0) => return Copied::End,
            Ok(length) => &chunk[..length],
            Err(_) => return Copied::Nothing,
        };
        let bytes = self.progress.pass(bytes);
        self.write(&bytes, mask);
        Copied::Chunk
    }

    fn write_progress(&mut self, mask: Option<&Mask>) {
        let state = self.progress.release();
        self.write(&state, mask);
    }

    fn write(&mut self, bytes: &[u8], mask: Option<&Mask>) {
        let Some(mask) = mask else { return self.sink.write(bytes) };
        self.line.extend(bytes);
        let rest = self.line.split_off(memchr::memrchr(b'\n', &self.line).map_or(0, |at| at + 1));
        self.sink.write(&mask.bytes(&std::mem::replace(&mut self.line, rest)));
        if self.line.len() > CHUNK {
            let mut masked = mask.bytes(&self.line);
            self.line = masked.split_off(masked.len().saturating_sub(BUFFERED_TAIL));
            self.sink.write(&masked);
        }
    }

    fn finish_line(&mut self, mask: Option<&Mask>) {
        self.write_progress(mask);
        let line = std::mem::take(&mut self.line);
        self.sink.write(&mask.map(|mask| mask.bytes(&line)).unwrap_or_default());
    }
}

struct Sink {
    path: PathBuf,
    /// The open file and its inode.
    file: Option<(File, u64)>,
    limit: u64,
    last_indexed: Instant,
}

impl Sink {
    fn open(path: PathBuf) -> Self {
        let mut sink = Self { path, file: None, limit: LIMIT, last_indexed: Instant::now() };
        sink.reopen();
        sink
    }

    /// Reopens the log. Recreates the logs folder if it is missing, but never the state folder that
    /// contains it.
    fn reopen(&mut self) {
        let _ = self.path.parent().map(fs::create_dir);
        let file = log_file::open(&self.path).ok();
        self.file = file.and_then(|file| file.metadata().ok().map(|meta| (file, meta.ino())));
        self.index_and_trim();
    }

    fn index_and_trim(&mut self) {
        let log = Log::at(&self.path);
        (self.limit, self.last_indexed) = (log.limit().unwrap_or(self.limit), Instant::now());
        let _ = log.index_and_trim(self.limit);
    }

    /// Appends to the log. If the disk is full the output is dropped, so that the process is not
    /// blocked.
    fn write(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let named = fs::metadata(&self.path).ok();
        // The log has been removed or renamed.
        if named.is_none()
            || named.as_ref().map(MetadataExt::ino) != self.file.as_ref().map(|it| it.1)
        {
            self.reopen();
        }
        let _ = self.file.as_mut().map(|(file, _)| file.write_all(bytes));
        // Punching a hole at the front of a file does not reduce its length, so count its blocks
        // too.
        let size = named.map_or(0, |meta| meta.len().min(meta.blocks() * 512)) + bytes.len() as u64;
        if size > self.limit || self.last_indexed.elapsed() >= INDEX_INTERVAL {
            self.index_and_trim();
        }
    }
}
