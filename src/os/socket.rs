//! Unix sockets in folders of any depth.
//!
//! A socket's path is limited to 107 bytes, so it is reached through a descriptor of its folder.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{Mode, OFlags};
use tokio::net::{UnixListener, UnixStream};

fn shortcut(path: &Path) -> io::Result<(OwnedFd, PathBuf)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let folder = rustix::fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
    Ok((folder, short))
}

/// Listens at `path`, replacing any socket that an earlier process left there.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    super::files::remove_if_there(path)?;
    let (_folder, short) = shortcut(path)?;
    UnixListener::bind(short)
}

pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let (_folder, short) = shortcut(path)?;
    loop {
        match UnixStream::connect(&short).await {
            // The backlog is full. Retry, since a blocking connect would wait too.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(Duration::from_millis(fastrand::u64(2..20))).await;
            }
            connected => return connected,
        }
    }
}
