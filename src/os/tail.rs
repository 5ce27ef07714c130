//! The end of what a process writes to a pipe, in bounded memory.

use std::{collections::VecDeque, convert::Infallible, io, os::fd::OwnedFd};

use tokio::{io::AsyncReadExt, net::unix::pipe::Receiver};

const CHUNK: usize = 16 << 10;
/// A pipe holds 1 MiB at the very most.
const CHUNKS_IN_A_PIPE: usize = 64;

pub struct Tail {
    pipe: Receiver,
    kept: VecDeque<u8>,
    most: usize,
    is_cut: bool,
}

impl Tail {
    /// Also gives the end for the process to write to.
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

    /// Keeps the pipe from filling up, until it is dropped.
    pub async fn follow(&mut self) -> Infallible {
        let mut chunk = vec![0; CHUNK];
        while let Ok(length @ 1..) = self.pipe.read(&mut chunk).await {
            self.keep(&chunk[..length]);
        }
        std::future::pending().await
    }

    /// Takes what is in the pipe by now, and waits for nothing. It starts with a whole line.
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
