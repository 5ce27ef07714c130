//! A request's body on its way to an instance: its size limit, and its start, which the balancer
//! reads itself so that slow clients do not tie up instances.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body, Frame};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout_at},
};

use super::{
    body::{Fault, Moved, Source},
    headers::Framing,
    own_reply::OwnReply,
    request::Request,
    stream::STALL,
};

/// A client that has sent this much is not waiting for its turn any longer.
pub const GATHERED: usize = 16 << 10;
/// A body of known length gets [`STALL`], and one more second for each this many bytes.
const SLOWEST_BYTES_A_SECOND: u64 = 250;

pub const TOO_SLOW: OwnReply = OwnReply(408, "the request's body did not arrive in time");
pub const TOO_LARGE: OwnReply = OwnReply(413, "the request's body is too large");

impl From<Fault> for OwnReply {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::TooLarge => TOO_LARGE,
            _ => Self(400, "the request's body is truncated or not valid"),
        }
    }
}

/// Returns when a body that began at `began` has taken too long, if no more of it comes.
pub fn deadline(request: &Request, began: Instant, moved: Moved, stall: Duration) -> Instant {
    let earned = began + STALL + Duration::from_secs(moved.bytes / SLOWEST_BYTES_A_SECOND);
    let stalled = moved.at + stall;
    if matches!(request.body, Framing::Length(_)) { stalled.min(earned) } else { stalled }
}

pub struct Upload<'a, B> {
    pub source: &'a mut B,
    /// How many more bytes the route allows.
    pub room: u64,
    gathered: BytesMut,
    /// The trailers, if the whole body has been gathered.
    end: Option<Box<HeaderMap>>,
    /// Whether the gathered bytes, and the trailers, have been passed on.
    passed: (bool, bool),
    turn: Option<OwnedSemaphorePermit>,
}

impl<'a, B: Source> Upload<'a, B> {
    pub fn new(source: &'a mut B) -> Self {
        let (gathered, end, passed, turn) = Default::default();
        Self { source, room: u64::MAX, gathered, end, passed, turn }
    }

    /// Whether all of the body has been read from the client.
    pub fn is_read(&self) -> bool {
        self.end.is_some() || self.source.is_end_stream()
    }

    /// Starts again from the beginning. Returns false if that is no longer possible.
    pub fn rewind(&mut self) -> bool {
        self.passed = (false, false);
        self.end.is_some()
    }

    fn poll_source(&mut self, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        let frame = ready!(Pin::new(&mut *self.source).poll_frame(cx)).transpose()?;
        let length = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        self.room = self.room.checked_sub(length as u64).ok_or(Fault::TooLarge)?;
        if frame.is_none() || self.source.is_end_stream() {
            self.turn = None;
        }
        Poll::Ready(frame.map(Ok))
    }

    /// Is ready once there is no more to gather.
    fn poll_gather(&mut self, cx: &mut Context) -> Poll<Result<(), Fault>> {
        while self.end.is_none() && self.gathered.len() < GATHERED {
            match ready!(self.poll_source(cx)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => self.gathered.extend_from_slice(&data),
                Some(Err(frame)) => self.end = frame.into_trailers().ok().map(Box::new),
                None => self.end = Some(Box::default()),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Gathers what has arrived. Returns whether that is enough to go on.
    pub async fn gather_now(&mut self) -> Result<bool, Fault> {
        poll_fn(|cx| Poll::Ready(self.poll_gather(cx)?.is_ready()).map(Ok)).await
    }

    /// Gathers until there is enough, or until it is this request's `turn` to go on without.
    pub async fn gather(
        &mut self,
        request: &Request<'_>,
        stall: Duration,
        turn: impl Future<Output = Option<OwnedSemaphorePermit>>,
    ) -> Result<(), OwnReply> {
        let (began, mut turn) = (Instant::now(), pin!(turn));
        loop {
            let bytes = self.gathered.len();
            let moved = Moved { at: Instant::now(), bytes: bytes as u64, awaits_sender: true };
            let step = poll_fn(|cx| match self.poll_gather(cx) {
                Poll::Ready(done) => Poll::Ready(Some(done)),
                Poll::Pending if self.gathered.len() > bytes => Poll::Ready(None),
                Poll::Pending => {
                    self.turn = ready!(turn.as_mut().poll(cx));
                    Poll::Ready(Some(Ok(())))
                }
            });
            let step = timeout_at(deadline(request, began, moved, stall), step).await;
            if let Some(done) = step.map_err(|_| TOO_SLOW)? {
                return Ok(done?);
            }
        }
    }
}

impl<B: Source> Body for Upload<'_, B> {
    type Data = Bytes;
    type Error = Fault;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        let own = &mut *self;
        if !std::mem::replace(&mut own.passed.0, true) && !own.gathered.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(Bytes::copy_from_slice(&own.gathered)))));
        }
        let Some(trailers) = &own.end else { return own.poll_source(cx) };
        let is_due = !std::mem::replace(&mut own.passed.1, true) && !trailers.is_empty();
        Poll::Ready(is_due.then(|| Ok(Frame::trailers((**trailers).clone()))))
    }

    fn is_end_stream(&self) -> bool {
        let has_ended = self.end.as_ref().map_or(self.source.is_end_stream(), |it| it.is_empty());
        (self.passed.0 || self.gathered.is_empty()) && has_ended
    }
}
