//! HTTP/1 bodies. Chunks are parsed strictly and re-encoded, so the two ends cannot disagree on
//! where a body ends.

use std::{
    io::Write,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body, Frame};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use crate::proxy::{
    body::{Fault, Sink},
    headers::{Framing, HeaderSink, room_for},
    stream::{CHUNK, LARGEST_HEAD, Reader, send},
};

/// What a [`BodyReader`] expects next.
enum Next {
    /// This many bytes, and then the end of the body or of the chunk.
    Bytes {
        left: u64,
        in_chunk: bool,
    },
    UntilClose,
    ChunkSize,
    ChunkEnd,
    /// More trailers, after these lines.
    Trailers(Vec<u8>),
    Nothing,
}

pub struct BodyReader<'a, R> {
    pub reader: &'a mut Reader<R>,
    next: Next,
}

impl<'a, R: AsyncRead + Unpin> BodyReader<'a, R> {
    pub fn new(reader: &'a mut Reader<R>, framing: Framing) -> Self {
        let mut body = Self { reader, next: Next::Nothing };
        body.expect(framing);
        body
    }

    pub fn expect(&mut self, framing: Framing) {
        self.next = match framing {
            Framing::None | Framing::Length(0) => Next::Nothing,
            Framing::Length(left) => Next::Bytes { left, in_chunk: false },
            Framing::Chunked => Next::ChunkSize,
            Framing::UntilClose => Next::UntilClose,
        };
    }

    /// Returns the next frame that the buffer holds, if any.
    fn buffered(&mut self) -> Result<Option<Frame<Bytes>>, Fault> {
        let buffer = &mut self.reader.buffer;
        while !buffer.is_empty() {
            self.next = match &mut self.next {
                Next::Nothing => break,
                Next::UntilClose => return Ok(Some(Frame::data(buffer.split().freeze()))),
                Next::Bytes { left, in_chunk } => {
                    let data =
                        buffer.split_to(buffer.len().min((*left).try_into().unwrap_or(usize::MAX)));
                    *left -= data.len() as u64;
                    if *left == 0 {
                        self.next = if *in_chunk { Next::ChunkEnd } else { Next::Nothing };
                    }
                    return Ok(Some(Frame::data(data.freeze())));
                }
                next => match (next, line(buffer)?) {
                    (_, None) => break,
                    (Next::ChunkSize, Some(line)) => match chunk_size(&line)? {
                        0 => Next::Trailers(Vec::new()),
                        left => Next::Bytes { left, in_chunk: true },
                    },
                    (Next::ChunkEnd, Some(line)) if line.len() == 2 => Next::ChunkSize,
                    (Next::Trailers(all), Some(line)) if all.len() <= LARGEST_HEAD => {
                        all.extend_from_slice(&line);
                        if line.len() > 2 {
                            continue;
                        }
                        let trailers = trailers(all)?;
                        self.next = Next::Nothing;
                        return Ok((!trailers.is_empty()).then(|| Frame::trailers(trailers)));
                    }
                    _ => return Err(Fault::Sender),
                },
            };
        }
        Ok(None)
    }
}

/// Takes one line, including its CRLF, if all of it has arrived.
fn line(buffer: &mut BytesMut) -> Result<Option<BytesMut>, Fault> {
    match memchr::memchr(b'\n', buffer) {
        Some(at) if buffer[..at].ends_with(b"\r") => Ok(Some(buffer.split_to(at + 1))),
        None if buffer.len() <= LARGEST_HEAD => Ok(None),
        _ => Err(Fault::Sender),
    }
}

fn chunk_size(line: &[u8]) -> Result<u64, Fault> {
    match httparse::parse_chunk_size(line) {
        Ok(httparse::Status::Complete((_, size))) if line[0].is_ascii_hexdigit() => Ok(size),
        _ => Err(Fault::Sender),
    }
}

fn trailers(lines: &[u8]) -> Result<HeaderMap, Fault> {
    let (mut room, mut all) = (room_for(lines), HeaderMap::new());
    let Ok(httparse::Status::Complete((_, trailers))) = httparse::parse_headers(lines, &mut room)
    else {
        return Err(Fault::Sender);
    };
    for trailer in trailers {
        all.add(trailer.name, trailer.value);
    }
    Ok(all)
}

impl<R: AsyncRead + Unpin> Body for BodyReader<'_, R> {
    type Data = Bytes;
    type Error = Fault;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        loop {
            let frame = self.buffered()?;
            if frame.is_some() || self.is_end_stream() {
                return Poll::Ready(frame.map(Ok));
            }
            match (ready!(self.reader.poll_fill(cx)), &self.next) {
                (Ok(true), _) => {}
                (Ok(false), Next::UntilClose) => self.next = Next::Nothing,
                _ => return Poll::Ready(Some(Err(Fault::Sender))),
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.next, Next::Nothing)
    }
}

pub struct BodyWriter<'a, W> {
    pub to: &'a mut W,
    /// Pending output, which starts with the head.
    pub out: Vec<u8>,
    /// A length counts down, so that a body that differs from its length is never passed on.
    pub framing: Framing,
    /// How long the receiver may go without accepting data.
    pub stall: Duration,
}

impl<W> BodyWriter<'_, W> {
    pub fn is_full(&self) -> bool {
        self.out.len() >= CHUNK
    }
}

impl<W: AsyncWrite + Unpin> Sink for BodyWriter<'_, W> {
    async fn data(&mut self, data: Bytes, _: bool) -> Result<(), Fault> {
        if self.is_full() {
            self.flush().await?;
        }
        match &mut self.framing {
            _ if data.is_empty() => return Ok(()),
            Framing::None => return Err(Fault::Sender),
            Framing::Length(left) => {
                *left = left.checked_sub(data.len() as u64).ok_or(Fault::Sender)?;
            }
            Framing::Chunked => _ = write!(self.out, "{:x}\r\n", data.len()),
            Framing::UntilClose => {}
        }
        self.out.extend_from_slice(&data);
        if self.framing == Framing::Chunked {
            self.out.extend_from_slice(b"\r\n");
        }
        Ok(())
    }

    fn end(&mut self, trailers: HeaderMap) -> Result<(), Fault> {
        match self.framing {
            Framing::Length(1..) => return Err(Fault::Sender),
            Framing::Chunked => {
                self.out.extend_from_slice(b"0\r\n");
                trailers.iter().for_each(|(name, value)| self.out.add(name.as_str(), value));
                self.out.extend_from_slice(b"\r\n");
            }
            _ => {}
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        if !self.out.is_empty() {
            send(self.to, &self.out, self.stall).await.map_err(|_| Fault::Receiver)?;
            self.out.clear();
        }
        Ok(())
    }

    async fn abort(&mut self) {
        let _ = tokio::time::timeout(self.stall, self.to.shutdown()).await;
    }
}
