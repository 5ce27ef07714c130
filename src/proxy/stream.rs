//! A buffered connection to a client or an instance.

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::pin,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

/// How long a client may go without reading any of a reply, or sending any of a request's body.
pub const STALL: Duration = Duration::from_mins(1);
/// The maximum size of a head, and of a body's trailers.
pub const LARGEST_HEAD: usize = 64 << 10;
/// The most that is read at once. A connection starts with less, so that an idle one is cheap.
pub const CHUNK: usize = 32 << 10;
const FIRST_CHUNK: usize = 2 << 10;

const CONNECT_WITHIN: Duration = Duration::from_secs(3);

pub type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub struct Stream {
    pub reader: Reader<ReadHalf<Socket>>,
    pub writer: WriteHalf<Socket>,
}

pub async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = timeout(CONNECT_WITHIN, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

impl Stream {
    pub fn new(socket: Socket) -> Self {
        let (reader, writer) = tokio::io::split(socket);
        Self { reader: Reader::new(reader), writer }
    }

    pub fn plain(stream: TcpStream) -> Self {
        Self::new(Either::Left(stream))
    }

    /// Returns whether the peer has neither closed the connection nor sent anything.
    pub fn is_open_and_idle(&mut self) -> bool {
        self.reader.buffer.is_empty()
            && self.reader.poll_fill(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    /// Makes the current thread the one that waits for this idle, plain connection.
    pub fn move_here(self) -> Option<Self> {
        let Either::Left(stream) = self.reader.source.unsplit(self.writer) else { return None };
        stream.into_std().and_then(TcpStream::from_std).ok().map(Self::plain)
    }

    /// Returns the connection without its buffer. It first yields `head` and what was buffered.
    pub fn rewound(self, mut head: BytesMut) -> impl AsyncRead + AsyncWrite + Unpin {
        head.extend_from_slice(&self.reader.buffer);
        tokio::io::join(AsyncReadExt::chain(io::Cursor::new(head), self.reader.source), self.writer)
    }
}

pub struct Reader<R> {
    source: R,
    pub buffer: BytesMut,
    /// How much room is made for a read.
    chunk: usize,
}

pub enum NoHead {
    Closed,
    TooLarge,
    /// The input is not HTTP, so there is no end of head to wait for.
    Garbage,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: BytesMut::new(), chunk: FIRST_CHUNK }
    }

    /// Reads more input. Returns false once the peer has closed its side.
    pub fn poll_fill(&mut self, cx: &mut Context) -> Poll<io::Result<bool>> {
        if self.buffer.capacity() - self.buffer.len() < self.chunk / 2 {
            self.buffer.reserve(self.chunk);
        }
        let room = self.buffer.capacity() - self.buffer.len();
        let read = ready!(pin!(self.source.read_buf(&mut self.buffer)).poll(cx))?;
        if read == room {
            self.chunk = CHUNK.min(4 * self.chunk);
        }
        Poll::Ready(Ok(read > 0))
    }

    pub async fn fill(&mut self) -> io::Result<bool> {
        poll_fn(|cx| self.poll_fill(cx)).await
    }

    /// Discards buffered input and reads more. Returns false at the end of input.
    pub async fn discard(&mut self) -> bool {
        self.buffer.clear();
        self.fill().await.unwrap_or(false)
    }

    /// Reads the next head, including the empty line that ends it. Cancellation safe.
    pub async fn head(&mut self) -> Result<BytesMut, NoHead> {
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
                Some(end) => return Ok(self.buffer.split_to(end)),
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
        match within(stall, to.write(bytes)).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => bytes = &bytes[written..],
        }
    }
    within(stall, to.flush()).await
}

/// Like [`timeout`], but reads the clock only if it has to wait, which few writes do.
async fn within<T>(limit: Duration, call: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let mut call = pin!(call);
    match poll_fn(|cx| Poll::Ready(call.as_mut().poll(cx))).await {
        Poll::Ready(done) => done,
        Poll::Pending => timeout(limit, call).await?,
    }
}
