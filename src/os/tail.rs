//! Captures the tail of what a process writes to a pipe, in bounded memory.

use std::{collections::VecDeque, convert::Infallible, io, os::fd::OwnedFd};

use tokio::{io::AsyncReadExt, net::unix::pipe::Receiver};

const CHUNK: usize = 16 << 10;
/// Enough chunks for a full pipe, which buffers at most 1 MiB.
const CHUNKS_IN_A_PIPE: usize = 64;

pub struct Tail {
    pipe: Receiver,
    kept: VecDeque<u8>,
    most: usize,
    is_cut: bool,
}

impl Tail {
    /// Creates a pipe that keeps its last `most` bytes. Also returns the write end for the process.
    pub fn pipe(most: usize) -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        let pipe = Receiver::from_owned_fd(reader.into())?;
        Ok((Self { pipe, kept: VecDeque::new(), most, is_cut: false }, writer.into()))
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.kept.extend(bytes);
        let excess = self.kept.len().saturating_sub(self.most);
        self.is_cut |= excess > 0;
        self.kept.drain(..excess);
    }

    /// Reads continuously so that the pipe does not fill up, until the future is dropped.
    pub async fn follow(&mut self) -> Infallible {
        let mut chunk = vec![0; CHUNK];
        while let Ok(length @ 1..) = self.pipe.read(&mut chunk).await {
            self.keep(&chunk[..length]);
        }
        std::future::pending().await
    }

    /// Reads what is in the pipe now, without waiting, and returns the tail. A truncated first line
    /// is dropped, unless it is the only one.
    pub fn finish(mut self) -> String {
        let mut chunk = vec![0; CHUNK];
        for _ in 0..CHUNKS_IN_A_PIPE {
            let Ok(length @ 1..) = rustix::io::read(&self.pipe, &mut chunk[..]) else { break };
            self.keep(&chunk[..length]);
        }
        let text = String::from_utf8_lossy(self.kept.make_contiguous());
        let whole = text.trim_end().split_once('\n').filter(|_| self.is_cut);
        whole.map_or(&*text, |(_, rest)| rest).to_owned()
    }
}
