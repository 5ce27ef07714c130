//! Serves one HTTP/2 connection from a client.

use std::{
    future::{pending, poll_fn},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use h2::{Reason, RecvStream, server::SendResponse};
use http::{HeaderMap, HeaderValue, Response, header::COOKIE};
use http_body_util::BodyExt;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep, timeout},
};

use crate::proxy::http2::{
    LARGEST_HEAD, SEND_BUFFER, STREAM_WINDOW,
    body::{BodyReader, BodyWriter},
};
use crate::proxy::{
    CLIENT_IDLE, HEAD_WITHIN, Proxy,
    body::{Fault, Progress, Sink},
    forward::forward,
    reply::Reply,
    request::{Peer, Request},
    sides::{RequestBody, Responder},
    stream::STALL,
};

/// The start of what a client sends first, which reads like an HTTP/1 head.
pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\n";

const MAX_STREAMS: u32 = 128;
/// A connection is closed once it has cancelled this many requests in this time. A cancelled
/// request frees its stream at once, so [`MAX_STREAMS`] does not limit them.
const MAX_RESETS: (u32, Duration) = (500, Duration::from_secs(10));
/// How long the rest of a body is discarded after the reply. Some clients lose a reply that is
/// followed at once by the reset that ends their upload.
const LINGER: Duration = Duration::from_secs(5);
/// How long a client that has been told to go away, and has no open request, gets to do so.
const GO_AWAY_WITHIN: Duration = Duration::from_secs(10);

pub async fn serve(proxy: &Proxy, client: impl AsyncRead + AsyncWrite + Unpin, peer: Peer) {
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .max_header_list_size(LARGEST_HEAD)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * (MAX_STREAMS + 1))
        .max_send_buffer_size(SEND_BUFFER)
        .handshake(client);
    let Ok(Ok(mut connection)) = timeout(HEAD_WITHIN, handshake).await else { return };
    let (mut open, mut is_closing) = (FuturesUnordered::new(), false);
    let (mut resets, mut counted_since) = (0, Instant::now());
    let mut stop = std::pin::pin!(proxy.stop.cancelled());
    loop {
        let is_idle = open.is_empty();
        let idle = async move {
            tokio::select! {
                () = sleep(if is_closing { GO_AWAY_WITHIN } else { CLIENT_IDLE }) => is_closing,
                () = proxy.capacity.evicted() => true,
            }
        };
        // Requests go first, so that the connection then writes all their replies at once.
        tokio::select! {
            biased;
            Some(was_cancelled) = open.next() => {
                if was_cancelled && counted_since.elapsed() > MAX_RESETS.1 {
                    (resets, counted_since) = (0, Instant::now());
                }
                resets += u32::from(was_cancelled);
                if resets > MAX_RESETS.0 {
                    connection.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
                    open.clear();
                    return drop(timeout(GO_AWAY_WITHIN, connection.accept()).await);
                }
            }
            accepted = connection.accept() => match accepted {
                Some(Ok((request, reply))) => open.push(answer(proxy, peer, request, reply)),
                _ => return,
            },
            () = &mut stop, if !is_closing => {
                connection.graceful_shutdown();
                is_closing = true;
            }
            must_close = idle, if is_idle => {
                if must_close {
                    return;
                }
                connection.graceful_shutdown();
                is_closing = true;
            }
        }
    }
}

/// Answers one request. Returns whether the client cancelled it.
async fn answer(
    proxy: &Proxy,
    peer: Peer,
    request: http::Request<RecvStream>,
    head: SendResponse<Bytes>,
) -> bool {
    let (mut parts, body) = request.into_parts();
    join_cookies(&mut parts.headers);
    let mut responder = Stream { proxy, head, body: None };
    let (has_body, mut body) = (!body.is_end_stream(), BodyReader(body));
    match Request::of_http2(&parts, has_body, peer) {
        Ok(request) => drop(forward(proxy, &request, &mut body, &mut responder).await),
        Err(refusal) => drop(refusal.send(None, false, &mut responder).await),
    }
    if responder.body.as_ref().is_some_and(|body| body.has_ended) {
        if !body.0.is_end_stream() {
            let _ = timeout(LINGER, async { while let Some(Ok(_)) = body.frame().await {} }).await;
        }
        return false;
    }
    let was_cancelled = poll_fn(|cx| Poll::Ready(responder.poll_cancelled(cx).is_ready())).await;
    responder.abort().await;
    was_cancelled
}

/// HTTP/2 lets a client send each cookie as a header of its own, and HTTP/1 does not.
fn join_cookies(headers: &mut HeaderMap) {
    let all: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if all.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&all.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}

impl RequestBody for BodyReader {
    /// An HTTP/2 client reads its reply while it sends.
    async fn discard(&mut self) {}

    /// A client that leaves resets its stream, which the responder sees.
    async fn left(&mut self, _: bool, _: Option<&Progress>) {
        pending::<()>().await;
    }
}

struct Stream<'a> {
    proxy: &'a Proxy,
    head: SendResponse<Bytes>,
    /// Set once the reply has begun.
    body: Option<BodyWriter>,
}

fn response(reply: &Reply) -> Result<Response<()>, Fault> {
    let mut response = Response::new(());
    *response.status_mut() = reply.status.try_into().map_err(|_| Fault::Sender)?;
    reply.write_headers(response.headers_mut());
    reply.declared.write_length(response.headers_mut());
    Ok(response)
}

impl Responder for Stream<'_> {
    async fn interim(&mut self, reply: &Reply<'_>) -> Result<(), Fault> {
        self.head.send_informational(response(reply)?).map_err(|_| Fault::Receiver)
    }

    fn begin(&mut self, reply: &Reply, _: bool) -> Result<(), Fault> {
        let has_ended = reply.body.is_empty();
        let stream =
            self.head.send_response(response(reply)?, has_ended).map_err(|_| Fault::Receiver)?;
        self.body = Some(BodyWriter { stream, has_ended, stall: STALL });
        Ok(())
    }
}

impl Sink for Stream<'_> {
    async fn data(&mut self, data: Bytes, is_last: bool) -> Result<(), Fault> {
        let sent = self.body.as_mut().ok_or(Fault::Receiver)?.data(data, is_last);
        self.proxy.capacity.unless_evicted(sent).await.ok_or(Fault::Receiver)?
    }

    fn end(&mut self, trailers: HeaderMap) -> Result<(), Fault> {
        self.body.as_mut().ok_or(Fault::Receiver)?.end(trailers)
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    async fn abort(&mut self) {
        self.head.send_reset(Reason::INTERNAL_ERROR);
    }

    fn poll_cancelled(&mut self, cx: &mut Context) -> Poll<()> {
        match &mut self.body {
            Some(body) => body.poll_cancelled(cx),
            None => self.head.poll_reset(cx).map(drop),
        }
    }
}
