//! A buffered connection to a client or an instance.

use std::{io, net::SocketAddr, time::Duration};

use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    time::timeout,
};

/// How long a client may go without reading any of a reply, or sending any of a request's body.
pub const STALL: Duration = Duration::from_mins(1);
/// The maximum size of a head, and of a body's trailers.
pub const LARGEST_HEAD: usize = 64 << 10;

const CONNECT_WITHIN: Duration = Duration::from_secs(3);
const CHUNK: usize = 32 << 10;

pub struct Stream {
    pub reader: Reader<OwnedReadHalf>,
    pub writer: OwnedWriteHalf,
}

impl Stream {
    pub fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        let (reader, writer) = stream.into_split();
        Self { reader: Reader::new(reader), writer }
    }

    pub async fn connect(address: SocketAddr) -> io::Result<Self> {
        Ok(Self::new(timeout(CONNECT_WITHIN, TcpStream::connect(address)).await??))
    }

    /// Returns whether the peer has neither closed the connection nor sent anything.
    pub fn is_open_and_idle(&self) -> bool {
        let would_block = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        self.reader.buffer.is_empty()
            && self.reader.source.try_read(&mut [0]).is_err_and(would_block)
    }
}

pub struct Reader<R> {
    source: R,
    pub buffer: BytesMut,
}

pub enum NoHead {
    Closed,
    TooLarge,
    /// The input is not HTTP, so there is no end of head to wait for.
    Garbage,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: BytesMut::new() }
    }

    /// Reads more input. Returns false once the peer has closed its side.
    pub async fn fill(&mut self) -> io::Result<bool> {
        self.buffer.reserve(if self.buffer.is_empty() { CHUNK } else { CHUNK / 4 });
        Ok(self.source.read_buf(&mut self.buffer).await? > 0)
    }

    /// Discards buffered input and reads more. Returns false at the end of input.
    pub async fn discard(&mut self) -> bool {
        self.buffer.clear();
        self.fill().await.unwrap_or(false)
    }

    /// Reads the next head, including the empty line that ends it. Cancellation safe.
    pub async fn head(&mut self) -> Result<Vec<u8>, NoHead> {
        let mut searched = 0_usize;
        loop {
            if searched == 0 {
                let blank = self.buffer.iter().take_while(|byte| b"\r\n".contains(byte)).count();
                self.buffer.advance(blank);
            }
            let (all, from) = (&self.buffer[..], searched.saturating_sub(2));
            let mut line_starts = memchr::memchr_iter(b'\n', &all[from..]).map(|at| from + at + 1);
            let end = line_starts.find_map(|at| match all[at..] {
                [b'\n', ..] => Some(at + 1),
                [b'\r', b'\n', ..] => Some(at + 2),
                _ => None,
            });
            match end {
                _ if end.unwrap_or(all.len()) > LARGEST_HEAD => return Err(NoHead::TooLarge),
                Some(end) => {
                    let head = all[..end].to_vec();
                    self.buffer.advance(end);
                    return Ok(head);
                }
                None if all.first().is_some_and(|byte| !byte.is_ascii_graphic()) => {
                    return Err(NoHead::Garbage);
                }
                None => searched = all.len(),
            }
            if !self.fill().await.unwrap_or(false) {
                return Err(NoHead::Closed);
            }
        }
    }
}

/// Writes all of `bytes`. Fails if the peer accepts nothing for the duration of `stall`.
pub async fn send(
    to: &mut (impl AsyncWrite + Unpin),
    mut bytes: &[u8],
    stall: Duration,
) -> io::Result<()> {
    while !bytes.is_empty() {
        match timeout(stall, to.write(bytes)).await?? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => bytes = &bytes[written..],
        }
    }
    Ok(())
}
