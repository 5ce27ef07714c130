//! Starts the log writer process and passes pipes to it.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::Path,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::copy::FLUSH;
use crate::{
    model::ProcessId,
    os::{
        Folder, channel,
        launch::{self, Input, Program, Streams},
        pipe,
    },
};

/// Where a process's output goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    /// The pipe's inode.
    pub pipe: u64,
    pub writer: ProcessId,
}

/// A handle to the log writer process, which starts with the first pipe, outlives this process, and
/// exits when its last pipe closes. All methods block.
pub struct LogWriter {
    folder: Folder,
    /// The names and values of the secrets to mask before output reaches the disk.
    secrets: Vec<(String, String)>,
    running: Mutex<Option<(OwnedFd, ProcessId)>>,
}

impl LogWriter {
    pub fn new(folder: &Folder, secrets: Vec<(String, String)>) -> Self {
        Self { folder: folder.clone(), secrets, running: Mutex::default() }
    }

    /// Returns streams whose output is appended to `log`.
    pub fn streams(&self, log: &Path) -> io::Result<(Streams, Output)> {
        let (reader, theirs) = pipe::for_output()?;
        Ok((Streams::into_file(theirs)?, self.attach(&reader, log)?))
    }

    /// Returns a pipe to `log` for this process to write to. A write fails if the writer has died.
    pub fn pipe(&self, log: &Path) -> io::Result<OwnedFd> {
        let (reader, ours) = io::pipe()?;
        rustix::fs::fcntl_setfl(&reader, rustix::fs::OFlags::NONBLOCK)?;
        self.attach(&OwnedFd::from(reader).into(), log).map(|_| ours.into())
    }

    /// Takes over the output of a process whose log writer has died. Returns `None` if the process
    /// no longer has that pipe.
    pub fn take_over(
        &self,
        process: &ProcessId,
        output: &Output,
        log: &Path,
    ) -> io::Result<Option<Output>> {
        pipe::output_of(process, output.pipe).map(|reader| self.attach(&reader, log)).transpose()
    }

    fn attach(&self, reader: &File, log: &Path) -> io::Result<Output> {
        // The path is relative to the state folder, so it stays valid if that folder is moved or a
        // release is removed.
        let log = log.strip_prefix(self.folder.state()).unwrap_or(log).as_os_str().as_bytes();
        let send = |(channel, writer): &(OwnedFd, ProcessId)| {
            channel::send(channel, log, Some(reader.as_fd()))?;
            Ok(Output { pipe: reader.metadata()?.ino(), writer: writer.clone() })
        };
        let mut running = self.running.lock();
        match running.as_ref().map(send) {
            Some(Ok(output)) => Ok(output),
            _ => send(running.insert(self.start()?)),
        }
    }

    fn start(&self) -> io::Result<(OwnedFd, ProcessId)> {
        let (ours, theirs) = channel::pair()?;
        let input = Input::Text(serde_json::to_string(&self.secrets)?);
        let streams = Streams { input, stdout: theirs, ..Streams::silent()? };
        let program = Program { dir: self.folder.state(), ..Program::trueup(&["log-writer"]) };
        let (child, id) = launch::start_with(&program, &self.folder, streams, |_| Ok(()))?;
        std::thread::Builder::new().spawn(move || child.wait())?;
        Ok((ours, id))
    }

    /// Blocks until all output written so far is in the logs.
    pub fn flush(&self) {
        if let Some((channel, _)) = &*self.running.lock() {
            let _ = channel::send(channel, FLUSH, None).and_then(|()| channel::receive(channel));
        }
    }
}
