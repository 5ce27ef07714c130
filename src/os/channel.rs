//! Messages between two processes, each of which may carry a file descriptor.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    io::retry_on_intr,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
    },
};

/// The maximum message length, which is enough for a path.
const LONGEST: usize = 4096;

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// Sends a message, which must not be empty.
pub fn send(channel: impl AsFd, message: &[u8], file: Option<BorrowedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut files = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        files.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    retry_on_intr(|| {
        net::sendmsg(&channel, &[IoSlice::new(message)], &mut files, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

/// Receives a message. Returns `None` once the other end is closed.
pub fn receive(channel: impl AsFd) -> io::Result<Option<(Vec<u8>, Option<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut files, mut message) = (RecvAncillaryBuffer::new(&mut space), vec![0; LONGEST]);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let got = retry_on_intr(|| {
        net::recvmsg(&channel, &mut [IoSliceMut::new(&mut message)], &mut files, flags)
    })?;
    message.truncate(got.bytes);
    let file = files.drain().find_map(|it| match it {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((!message.is_empty()).then_some((message, file)))
}
