//! Serves a client's HTTP/1 requests in turn, or hands its connection over to HTTP/2.

use std::{future::pending, io::Write, time::Duration};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use tokio::{
    io::{AsyncRead, AsyncWriteExt, WriteHalf},
    time::{sleep, timeout},
};

use super::http2;
use crate::proxy::{
    CLIENT_IDLE, HEAD_WITHIN, Proxy,
    body::{Fault, Progress, Sink},
    capacity::IDLE_AFTER,
    forward::{Ending, forward},
    headers::{Framing, HeaderSink, Version},
    http1::body::{BodyReader, BodyWriter},
    own_reply::OwnReply,
    reply::Reply,
    request::{self, Peer, Request},
    sides::{RequestBody, Responder},
    stream::{NoHead, STALL, Socket, Stream},
    tunnel::tunnel,
};

/// How long a client's input is discarded after the last reply: in total, and while nothing
/// arrives.
const LINGER: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(2));
/// How long a started reply may pause once the client has closed its side. Such a client may still
/// be reading or may have disconnected, and only a write reveals which.
const PAUSE_WHEN_CLOSED: Duration = Duration::from_secs(10);

pub async fn serve(proxy: &Proxy, mut client: Stream, peer: Peer) {
    let mut is_first = true;
    while let Some(head) = next_head(proxy, &mut client).await {
        if let Ok(head) = &head
            && std::mem::take(&mut is_first)
            && head == http2::PREFACE
        {
            return Box::pin(http2::serve(proxy, client.rewound(head.clone()), peer)).await;
        }
        let request = head.as_ref().map_err(|&it| it).and_then(|it| Request::parse(it, peer));
        let (to, out) = (&mut client.writer, Vec::with_capacity(1024));
        let body = BodyWriter { to, out, framing: Framing::None, stall: STALL };
        let mut responder =
            Connection { proxy, request: request.as_ref().ok(), body, stays: false };
        let ending = match &request {
            Ok(request) => {
                let mut body = BodyReader::new(&mut client.reader, request.body);
                forward(proxy, request, &mut body, &mut responder).await
            }
            Err(refusal) => refusal.send(None, false, &mut responder).await.into(),
        };
        match ending {
            Ending::Replied if responder.stays => {}
            Ending::Replied => return close(client).await,
            Ending::Aborted => return,
            Ending::Upgraded(mut upgraded) => {
                let both = tunnel(&mut client, &mut upgraded.instance, PAUSE_WHEN_CLOSED);
                return Box::pin(both).await;
            }
        }
    }
    let _ = timeout(LINGER.1, client.writer.shutdown()).await;
}

/// Returns `None` if the connection should be closed without a reply.
async fn next_head(proxy: &Proxy, client: &mut Stream) -> Option<Result<BytesMut, OwnReply>> {
    let reader = &mut client.reader;
    if reader.buffer.is_empty() {
        // A busy connection never gets past this first, cheaper wait.
        let has_more = if let Ok(has_more) = timeout(IDLE_AFTER, reader.fill()).await {
            has_more
        } else {
            tokio::select! {
                biased;
                has_more = timeout(CLIENT_IDLE, reader.fill()) => has_more.ok()?,
                () = proxy.capacity.evicted_now() => return None,
                () = proxy.closes_idle_clients() => return None,
            }
        };
        has_more.ok().filter(|&it| it)?;
    }
    let head = tokio::select! {
        biased;
        head = reader.head() => Some(head),
        () = async { sleep(HEAD_WITHIN).await } => None,
        () = proxy.capacity.evicted() => return None,
    };
    Some(match head {
        Some(Ok(head)) => Ok(head),
        Some(Err(NoHead::TooLarge)) => Err(request::TOO_LARGE),
        _ if reader.buffer.is_empty() => return None,
        Some(Err(NoHead::Closed | NoHead::Garbage)) => Err(request::INVALID_HTTP),
        None => Err(OwnReply(408, "the request did not arrive in time")),
    })
}

/// Drains input before closing. Closing with unread input sends a reset, which can discard a reply
/// that the client has not read yet.
async fn close(mut client: Stream) {
    let drain = async {
        let _ = client.writer.shutdown().await;
        while timeout(LINGER.1, client.reader.discard()).await == Ok(true) {}
    };
    let _ = timeout(LINGER.0, drain).await;
}

impl<R: AsyncRead + Unpin> RequestBody for BodyReader<'_, R> {
    async fn discard(&mut self) {
        while self.reader.discard().await {}
    }

    async fn left(&mut self, is_read: bool, download: Option<&Progress>) {
        if is_read {
            match if self.reader.buffer.is_empty() { self.reader.fill().await } else { Ok(true) } {
                // The client has started its next request.
                Ok(true) => return pending().await,
                Ok(false) => {}
                Err(_) => return,
            }
        }
        // No instance has seen a held request, and its client may well send it again.
        let Some(download) = download else {
            if !is_read {
                pending::<()>().await;
            }
            return;
        };
        loop {
            sleep(PAUSE_WHEN_CLOSED / 4).await;
            let moved = download.last();
            if moved.awaits_sender && moved.at.elapsed() >= PAUSE_WHEN_CLOSED {
                return;
            }
        }
    }
}

struct Connection<'a> {
    proxy: &'a Proxy,
    /// `None` if it could not be parsed.
    request: Option<&'a Request<'a>>,
    body: BodyWriter<'a, WriteHalf<Socket>>,
    /// Whether the connection is kept alive after the reply.
    stays: bool,
}

impl Connection<'_> {
    fn is_http_10(&self) -> bool {
        self.request.is_some_and(|request| request.version == Version::Http10)
    }

    fn write_head(&mut self, reply: &Reply, framing: Framing, stays: bool) {
        let (is_http_10, out) = (self.is_http_10(), &mut self.body.out);
        let _ = write!(out, "HTTP/1.1 {} {}\r\n", reply.status, reply.reason);
        reply.write_headers(out);
        reply.write_upgrade(out);
        framing.write(out);
        if !stays {
            out.add("Connection", "close");
        } else if is_http_10 {
            out.add("Connection", "keep-alive");
        }
        out.extend_from_slice(b"\r\n");
    }
}

impl Responder for Connection<'_> {
    async fn interim(&mut self, reply: &Reply<'_>) -> Result<(), Fault> {
        // HTTP/1.0 has no interim replies.
        if !self.is_http_10() {
            self.write_head(reply, Framing::None, true);
        }
        self.flush().await
    }

    fn begin(&mut self, reply: &Reply, is_read: bool) -> Result<(), Fault> {
        let framing = match reply.declared {
            Framing::Chunked | Framing::UntilClose if self.is_http_10() => Framing::UntilClose,
            Framing::UntilClose => Framing::Chunked,
            other => other,
        };
        self.stays = is_read
            && framing != Framing::UntilClose
            && self.request.is_some_and(Request::keeps_alive)
            && self.proxy.keeps_clients();
        self.write_head(reply, framing, self.stays);
        self.body.framing = if reply.body == Framing::None { Framing::None } else { framing };
        Ok(())
    }
}

impl Sink for Connection<'_> {
    async fn data(&mut self, data: Bytes, is_last: bool) -> Result<(), Fault> {
        if self.body.is_full() {
            self.flush().await?;
        }
        self.body.data(data, is_last).await
    }

    fn end(&mut self, trailers: HeaderMap) -> Result<(), Fault> {
        self.body.end(trailers)
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        self.proxy.capacity.unless_evicted(self.body.flush()).await.ok_or(Fault::Receiver)?
    }

    async fn abort(&mut self) {
        self.body.abort().await;
    }
}
