//! HTTP/2 bodies, with their flow control.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use http::HeaderMap;
use http_body::{Body, Frame};
use tokio::time::timeout;

use crate::proxy::body::{Fault, Sink};

pub struct BodyReader(pub RecvStream);

impl Body for BodyReader {
    type Data = Bytes;
    type Error = Fault;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        if self.0.is_end_stream() {
            return Poll::Ready(None);
        }
        let frame = match ready!(self.0.poll_data(cx)) {
            Some(Ok(data)) => {
                let _ = self.0.flow_control().release_capacity(data.len());
                Ok(Some(Frame::data(data)))
            }
            Some(Err(error)) => Err(error),
            None => ready!(self.0.poll_trailers(cx)).map(|it| it.map(Frame::trailers)),
        };
        Poll::Ready(frame.map_err(|_| Fault::Sender).transpose())
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }
}

pub struct BodyWriter {
    pub stream: SendStream<Bytes>,
    pub has_ended: bool,
    /// How long the receiver may go without accepting data.
    pub stall: Duration,
}

impl Sink for BodyWriter {
    async fn data(&mut self, mut data: Bytes, is_last: bool) -> Result<(), Fault> {
        while !data.is_empty() {
            self.stream.reserve_capacity(data.len());
            while self.stream.capacity() == 0 {
                let more = timeout(self.stall, poll_fn(|cx| self.stream.poll_capacity(cx))).await;
                let Ok(Some(Ok(_))) = more else { return Err(Fault::Receiver) };
            }
            let piece = data.split_to(self.stream.capacity().min(data.len()));
            self.has_ended = is_last && data.is_empty();
            self.stream.send_data(piece, self.has_ended).map_err(|_| Fault::Receiver)?;
        }
        Ok(())
    }

    fn end(&mut self, trailers: HeaderMap) -> Result<(), Fault> {
        let sent = match std::mem::replace(&mut self.has_ended, true) {
            true => Ok(()),
            false if trailers.is_empty() => self.stream.send_data(Bytes::new(), true),
            false => self.stream.send_trailers(trailers),
        };
        sent.map_err(|_| Fault::Receiver)
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    async fn abort(&mut self) {
        self.stream.send_reset(Reason::INTERNAL_ERROR);
    }

    fn poll_cancelled(&mut self, cx: &mut Context) -> Poll<()> {
        self.stream.poll_reset(cx).map(drop)
    }
}
