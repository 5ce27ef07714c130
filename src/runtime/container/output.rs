//! Copies a container's output from the engine to the instance's log. The engine keeps what is
//! written while no agent runs, and a cursor file says how far the copy has got.

use std::{fs, io, os::unix::fs::FileExt, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use bollard::query_parameters::LogsOptions;
use futures_util::StreamExt;
use jiff::Timestamp;
use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe::Sender,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    engine::{Engine, RETRY_PAUSE},
    owner::run_folder,
};
use crate::{
    logs::LogWriter,
    model::EntryId,
    os::{self, Folder, files},
};

/// The most messages that are written at once.
const BATCH: usize = 512;
/// How long the last read waits for the engine's next message.
const LAST_READ: Duration = Duration::from_secs(5);

pub struct Output {
    engine: Engine,
    container: String,
    log: PathBuf,
    cursor_file: PathBuf,
    writer: Arc<LogWriter>,
    /// The pipe to the log writer.
    pipe: Option<Sender>,
    /// The time of the last message that was copied.
    cursor: Option<Timestamp>,
}

fn cursor_file(folder: &Folder, entry: &EntryId) -> PathBuf {
    run_folder(folder).join("cursors").join(format!(
        "{}@{}",
        entry.address.file_stem(),
        entry.generation
    ))
}

pub fn forget(folder: &Folder, entry: &EntryId) {
    let _ = files::remove_if_there(&cursor_file(folder, entry));
}

/// Splits a message into the time that the engine has put before it, and the rest.
fn split(message: &[u8]) -> Option<(Timestamp, &[u8])> {
    let space = memchr::memchr(b' ', message)?;
    Some((str::from_utf8(&message[..space]).ok()?.parse().ok()?, &message[space + 1..]))
}

impl Output {
    pub fn new(engine: &Engine, writer: &Arc<LogWriter>, entry: &EntryId, container: &str) -> Self {
        let cursor_file = cursor_file(&engine.folder, entry);
        let _ = cursor_file.parent().map(fs::create_dir_all);
        let saved = fs::read_to_string(&cursor_file).unwrap_or_default();
        let cursor = saved.strip_prefix(container).and_then(|it| it.trim().parse().ok());
        let (log, container) = (engine.folder.log(&entry.address), container.to_owned());
        Self {
            engine: engine.clone(),
            container,
            log,
            cursor_file,
            writer: writer.clone(),
            pipe: None,
            cursor,
        }
    }

    /// Copies until `done`, and then what is left.
    pub async fn follow(mut self, done: CancellationToken) {
        while !done.is_cancelled() {
            self.copy(Some(&done)).await;
            done.run_until_cancelled(sleep(RETRY_PAUSE)).await;
        }
        self.catch_up().await;
    }

    pub async fn catch_up(mut self) {
        self.copy(None).await;
    }

    async fn copy(&mut self, follow_until: Option<&CancellationToken>) {
        let options = LogsOptions {
            follow: follow_until.is_some(),
            stdout: true,
            stderr: true,
            timestamps: true,
            since: self.cursor.and_then(|it| it.as_second().try_into().ok()).unwrap_or(0),
            ..Default::default()
        };
        let messages = self.engine.docker().logs(&self.container, Some(options));
        let (mut batches, mut copied) = (pin!(messages.ready_chunks(BATCH)), self.cursor);
        loop {
            let batch = match follow_until {
                Some(done) => done.run_until_cancelled(batches.next()).await,
                None => timeout(LAST_READ, batches.next()).await.ok(),
            };
            let Some(batch) = batch.flatten() else { return };
            let (mut bytes, mut last) = (Vec::new(), self.cursor);
            for (at, text) in batch.iter().flatten().filter_map(|it| split(it.as_ref())) {
                // The two streams' times can be out of order, so only the start is skipped.
                if copied.is_none_or(|copied| at > copied) {
                    (copied, last) = (None, last.max(Some(at)));
                    bytes.extend(text);
                }
            }
            if let Some(last) = last.filter(|_| !bytes.is_empty()) {
                if self.write(&bytes).await.is_err() {
                    self.pipe = None;
                    return;
                }
                self.cursor = Some(last);
                self.save(last);
            }
            if batch.iter().any(Result::is_err) {
                return;
            }
        }
    }

    /// Overwrites the file with text of the same length, so that it is never empty.
    fn save(&self, cursor: Timestamp) {
        let text = format!("{} {cursor:.9}\n", self.container);
        let _ = files::open_private(&self.cursor_file)
            .and_then(|it| it.write_all_at(text.as_bytes(), 0));
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let pipe = if let Some(pipe) = &mut self.pipe {
            pipe
        } else {
            let (writer, log) = (self.writer.clone(), self.log.clone());
            self.pipe.insert(Sender::from_owned_fd(os::blocking(move || writer.pipe(&log)).await?)?)
        };
        pipe.write_all(bytes).await
    }
}
