//! The time limit on a reply's head. What follows the head, as in a stream or a WebSocket, has none.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::model::Span;

const REPLY_TIMEOUT: Duration = Duration::from_mins(1);

/// A request's body, which notes when a piece of it was last passed on.
pub struct Upload {
    body: Incoming,
    moved: Arc<Mutex<Instant>>,
}

impl Upload {
    pub fn new(body: Incoming) -> Self {
        Self { body, moved: Arc::new(Instant::now().into()) }
    }

    pub fn moved(&self) -> Arc<Mutex<Instant>> {
        self.moved.clone()
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        *self.moved.lock() = Instant::now();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// `None` once `limit` has passed with no reply. It starts anew whenever the upload has `moved`, so a
/// long one is not cut off.
pub async fn for_reply<T>(
    reply: impl Future<Output = T>,
    limit: Option<Span>,
    moved: Option<&Mutex<Instant>>,
) -> Option<T> {
    let (mut reply, mut since) = (pin!(reply), Instant::now());
    loop {
        match timeout_at(since + limit.map_or(REPLY_TIMEOUT, |it| it.0), &mut reply).await {
            Ok(reply) => return Some(reply),
            Err(_) => since = moved.map(|it| *it.lock()).filter(|&moved| moved > since)?,
        }
    }
}
