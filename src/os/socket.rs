//! Unix sockets in folders of any depth.
//!
//! A socket's path is limited to 107 bytes, so it is reached through a descriptor of its folder.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    fs::{Mode, OFlags},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
};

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

/// Sends open files to the other process: one byte with each, and then one without.
pub async fn send_files(
    stream: &mut UnixStream,
    files: impl Iterator<Item = impl AsFd>,
) -> io::Result<()> {
    for file in files {
        let send = || {
            let (file, mut space) =
                ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&file));
            Ok(sendmsg(&*stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
        };
        stream.async_io(Interest::WRITABLE, send).await?;
    }
    stream.write_all(&[0]).await
}

/// Receives what [`send_files`] has sent.
pub async fn receive_files(stream: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        }))
    };
    let mut files = Vec::new();
    while let Some(file) = stream.async_io(Interest::READABLE, receive).await? {
        files.push(file);
    }
    Ok(files)
}
