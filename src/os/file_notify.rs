//! Wakes other processes by writing to a file that they watch.

use std::{
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
    path::Path,
    time::Duration,
};

use rustix::fs::inotify;
use tokio::io::unix::AsyncFd;

use super::files;

/// How often a listener polls when the user has run out of inotify instances.
const POLL: Duration = Duration::from_millis(20);

pub struct Notifier(File);

impl Notifier {
    pub fn open(path: &Path) -> io::Result<Self> {
        files::open_private(path).map(Self)
    }

    /// Wakes the listeners. A notification can be lost, so listeners also poll occasionally.
    pub fn notify(&self) {
        let _ = self.0.write_at(b"\n", 0);
    }
}

pub struct Listener(Option<AsyncFd<OwnedFd>>);

impl Listener {
    /// Watches `path`. If it is a folder, a write to any file in it is a notification.
    pub fn new(path: &Path) -> Self {
        let watch = || -> io::Result<_> {
            let fd = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
            inotify::add_watch(&fd, path, inotify::WatchFlags::MODIFY)?;
            super::pollable(fd)
        };
        Self(watch().ok())
    }

    /// Waits for a notification since the last call. May also return spuriously.
    pub async fn notified(&self) {
        if let Some(fd) = &self.0
            && let Ok(mut ready) = fd.readable().await
        {
            let mut events = [0; 1024];
            while rustix::io::read(fd.get_ref(), &mut events).is_ok() {}
            ready.clear_ready();
        } else {
            tokio::time::sleep(POLL).await;
        }
    }
}
