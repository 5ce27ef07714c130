//! Streams a body from one connection to another. Chunks are parsed strictly and re-encoded, so the
//! two ends cannot disagree on where the body ends.

use std::{io::Write, time::Duration};

use bytes::Buf;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::Instant,
};

use super::{
    headers::{Framing, is_safe_trailer, room_for, write_header},
    stream::{LARGEST_HEAD, Reader, send},
};

#[derive(Debug, PartialEq)]
pub enum Fault {
    /// The body was truncated or has invalid chunks.
    Sender,
    /// The receiver closed the connection or stalled.
    Receiver,
}

/// When a body last made progress, and whether it is now waiting for the sender.
pub struct Progress(Mutex<(Instant, bool)>);

impl Progress {
    pub fn new() -> Self {
        Self((Instant::now(), false).into())
    }

    pub fn note(&self, awaits_sender: bool) {
        *self.0.lock() = (Instant::now(), awaits_sender);
    }

    pub fn last(&self) -> (Instant, bool) {
        *self.0.lock()
    }
}

pub struct Relay<'a, R, W> {
    pub from: &'a mut Reader<R>,
    pub to: &'a mut W,
    /// Pending output, which starts with the head. It is flushed before each wait for more input.
    pub out: Vec<u8>,
    pub writes_chunks: bool,
    /// How long the receiver may go without accepting data.
    pub stall: Duration,
    pub progress: &'a Progress,
}

impl<R: AsyncRead + Unpin, W: AsyncWrite + Unpin> Relay<'_, R, W> {
    /// Relays the whole body. The final bytes are written by [`Self::flush`].
    pub async fn read_body(&mut self, framing: Framing) -> Result<(), Fault> {
        match framing {
            Framing::None => return Ok(()),
            Framing::Length(length) => return self.copy(length).await,
            Framing::UntilClose => loop {
                self.pass(self.from.buffer.len());
                if !self.more().await? {
                    break;
                }
            },
            Framing::Chunked => {
                while let length @ 1.. = chunk_size(&self.line().await?).ok_or(Fault::Sender)? {
                    self.copy(length).await?;
                    if self.line().await? != b"\r\n" {
                        return Err(Fault::Sender);
                    }
                }
            }
        }
        let trailers =
            if framing == Framing::Chunked { self.trailers().await? } else { Vec::new() };
        if self.writes_chunks {
            self.out.extend([&b"0\r\n"[..], &trailers, b"\r\n"].concat());
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<(), Fault> {
        send(self.to, &self.out, self.stall).await.map_err(|_| Fault::Receiver)?;
        self.out.clear();
        Ok(())
    }

    /// Reads more input. Returns false if the sender has closed its side.
    async fn more(&mut self) -> Result<bool, Fault> {
        self.flush().await?;
        self.progress.note(true);
        let has_more = self.from.fill().await.map_err(|_| Fault::Sender)?;
        self.progress.note(false);
        Ok(has_more)
    }

    fn pass(&mut self, length: usize) {
        let data = &self.from.buffer[..length];
        if !self.writes_chunks {
            self.out.extend_from_slice(data);
        } else if length > 0 {
            let _ = write!(self.out, "{length:x}\r\n");
            self.out.extend_from_slice(data);
            self.out.extend_from_slice(b"\r\n");
        }
        self.from.buffer.advance(length);
    }

    async fn copy(&mut self, mut left: u64) -> Result<(), Fault> {
        loop {
            let length = self.from.buffer.len().min(left.try_into().unwrap_or(usize::MAX));
            self.pass(length);
            left -= length as u64;
            if left == 0 {
                return Ok(());
            }
            self.more().await?.then_some(()).ok_or(Fault::Sender)?;
        }
    }

    /// Reads one line, including its CRLF.
    async fn line(&mut self) -> Result<Vec<u8>, Fault> {
        loop {
            if let Some(at) = memchr::memchr(b'\n', &self.from.buffer) {
                let line = self.from.buffer[..=at].to_vec();
                self.from.buffer.advance(at + 1);
                return line.ends_with(b"\r\n").then_some(line).ok_or(Fault::Sender);
            }
            if self.from.buffer.len() > LARGEST_HEAD || !self.more().await? {
                return Err(Fault::Sender);
            }
        }
    }

    /// Reads the trailers, and returns the lines that are safe to forward.
    async fn trailers(&mut self) -> Result<Vec<u8>, Fault> {
        let (mut all, mut line) = (Vec::new(), Vec::new());
        while line != b"\r\n" && all.len() <= LARGEST_HEAD {
            line = self.line().await?;
            all.extend(&line);
        }
        let (mut room, mut kept) = (room_for(&all), Vec::new());
        let Ok(httparse::Status::Complete((_, trailers))) =
            httparse::parse_headers(&all, &mut room)
        else {
            return Err(Fault::Sender);
        };
        for trailer in trailers.iter().filter(|trailer| is_safe_trailer(trailer.name)) {
            write_header(&mut kept, trailer.name, trailer.value);
        }
        Ok(kept)
    }
}

fn chunk_size(line: &[u8]) -> Option<u64> {
    match httparse::parse_chunk_size(line) {
        Ok(httparse::Status::Complete((_, size))) if line[0].is_ascii_hexdigit() => Some(size),
        _ => None,
    }
}
