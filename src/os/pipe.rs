//! Pipes for process output, and polling many of them at once.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd, RawFd},
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    time::Duration,
};

use rustix::{
    event::{Timespec, epoll},
    fs::OFlags,
    io::retry_on_intr,
};

use crate::model::ProcessId;

/// Returns the read end, and the end for the process. The latter is open for reading too, so the
/// process gets no SIGPIPE when its reader dies, and its output stays buffered for the next reader.
pub fn for_output() -> io::Result<(File, File)> {
    let (reader, writer) = io::pipe()?;
    rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    Ok((OwnedFd::from(reader).into(), both_ends(&writer)?))
}

/// Returns an input that is empty but never reaches end of file, because it is also open for
/// writing.
pub fn endless() -> io::Result<File> {
    both_ends(&io::pipe()?.0)
}

fn both_ends(pipe: &impl AsRawFd) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/self/fd/{}", pipe.as_raw_fd()))
}

/// Opens a new read end of a running process's output pipe, which must have this inode.
pub fn output_of(process: &ProcessId, inode: u64) -> Option<File> {
    let is_it = |path: &String| {
        fs::metadata(path).is_ok_and(|it| it.file_type().is_fifo() && it.ino() == inode)
    };
    let path = [1, 2].map(|fd| format!("/proc/{}/fd/{fd}", process.pid)).into_iter().find(is_it)?;
    File::options().read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(path).ok()
}

pub struct Poller(OwnedFd, Vec<epoll::Event>);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?, Vec::with_capacity(64)))
    }

    pub fn add(&self, source: impl AsFd) -> io::Result<()> {
        let number = epoll::EventData::new_u64(source.as_fd().as_raw_fd().cast_unsigned().into());
        Ok(epoll::add(&self.0, source, number, epoll::EventFlags::IN)?)
    }

    pub fn remove(&self, source: impl AsFd) {
        let _ = epoll::delete(&self.0, source);
    }

    /// Waits until some sources are readable or closed, or until `limit` has passed.
    pub fn ready(&mut self, limit: Option<Duration>) -> io::Result<Vec<RawFd>> {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        self.1.clear();
        retry_on_intr(|| {
            epoll::wait(&self.0, rustix::buffer::spare_capacity(&mut self.1), limit.as_ref())
        })?;
        Ok(self.1.iter().filter_map(|event| { event.data }.u64().try_into().ok()).collect())
    }
}
