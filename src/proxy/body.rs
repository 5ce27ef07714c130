//! Streams a body from one side to the other, whichever protocols they speak.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::Body;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::headers::is_safe_trailer;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("the body is truncated or not valid")]
    Sender,
    #[error("the body is larger than the route allows")]
    TooLarge,
    #[error("the receiver closed the connection or stalled")]
    Receiver,
}

pub trait Source: Body<Data = Bytes, Error = Fault> + Unpin {}

impl<T: Body<Data = Bytes, Error = Fault> + Unpin> Source for T {}

/// Where a body goes. A sink may keep what it is given until it is flushed.
pub trait Sink {
    async fn data(&mut self, data: Bytes, is_last: bool) -> Result<(), Fault>;

    fn end(&mut self, trailers: HeaderMap) -> Result<(), Fault>;

    async fn flush(&mut self) -> Result<(), Fault>;

    /// Tells the receiver that the rest of the body will not come.
    async fn abort(&mut self);

    /// Is ready once the receiver has cancelled, if the protocol has a way to say so.
    fn poll_cancelled(&mut self, _cx: &mut Context) -> Poll<()> {
        Poll::Pending
    }
}

/// How far a body has come.
#[derive(Clone, Copy)]
pub struct Moved {
    pub at: Instant,
    pub bytes: u64,
    pub awaits_sender: bool,
}

pub struct Progress(Mutex<Moved>);

impl Progress {
    pub fn since(at: Instant) -> Self {
        Self(Moved { at, bytes: 0, awaits_sender: false }.into())
    }

    pub fn note(&self, bytes: usize, awaits_sender: bool) {
        let mut moved = self.0.lock();
        *moved = Moved { at: Instant::now(), bytes: moved.bytes + bytes as u64, awaits_sender };
    }

    pub fn last(&self) -> Moved {
        *self.0.lock()
    }
}

/// Passes on a whole body. The sink is flushed before each wait for more, but not at the end.
pub async fn relay(
    from: &mut impl Source,
    to: &mut impl Sink,
    progress: &Progress,
) -> Result<(), Fault> {
    loop {
        let mut next = |cx: &mut Context| Pin::new(&mut *from).poll_frame(cx);
        let frame = if let Poll::Ready(frame) = poll_fn(|cx| Poll::Ready(next(cx))).await {
            frame
        } else {
            to.flush().await?;
            progress.note(0, true);
            let cancelled = |()| Some(Err(Fault::Receiver));
            poll_fn(|cx| match next(cx) {
                Poll::Pending => to.poll_cancelled(cx).map(cancelled),
                ready @ Poll::Ready(_) => ready,
            })
            .await
        };
        let trailers = match frame.transpose()?.map(http_body::Frame::into_data) {
            Some(Ok(data)) => {
                progress.note(data.len(), false);
                to.data(data, from.is_end_stream()).await?;
                continue;
            }
            Some(Err(frame)) => frame.into_trailers().unwrap_or_default(),
            None => return to.end(HeaderMap::new()),
        };
        let safe = trailers.iter().filter(|(name, _)| is_safe_trailer(name.as_str()));
        progress.note(0, false);
        return to.end(safe.map(|(name, value)| (name.clone(), value.clone())).collect());
    }
}
