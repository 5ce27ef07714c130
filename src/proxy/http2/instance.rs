//! HTTP/2 without TLS to instances. Requests share connections.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{
    Reason,
    client::{ResponseFuture, SendRequest},
};
use http::HeaderMap;
use http_body::{Body, Frame};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    LARGEST_HEAD, SEND_BUFFER, STREAM_WINDOW,
    body::{BodyReader, BodyWriter},
};
use crate::{
    model::Span,
    proxy::{
        body::Fault,
        capacity::Permit,
        headers::Framing,
        idle::IDLE_FOR,
        reply::Head,
        sides::{NoReply, Replies},
        stream,
    },
};

/// The most requests on one connection. RFC 9113 recommends that servers allow at least this many.
const MAX_STREAMS: u32 = 100;
/// The gRPC statuses that correspond to a 5xx reply.
const GRPC_ERRORS: [&str; 6] = ["2", "4", "12", "13", "14", "15"];

/// Each request holds a clone, so the clones count the open streams.
#[derive(Clone)]
pub struct Connection {
    sender: SendRequest<Bytes>,
    /// Whether it may get more requests.
    is_usable: Arc<Mutex<bool>>,
}

impl Connection {
    fn open_streams(&self) -> usize {
        Arc::strong_count(&self.is_usable) - 1
    }

    /// Starts a request. Returns `None` if the connection has closed, so that nothing was sent.
    pub fn send(mut self, head: http::Request<()>, is_whole: bool) -> Option<(BodyWriter, Reply)> {
        let sent = self.sender.send_request(head, is_whole);
        let (head, stream) = sent.inspect_err(|_| *self.is_usable.lock() = false).ok()?;
        let writer = BodyWriter { stream, has_ended: is_whole, stall: Span::LONGEST };
        Some((writer, Reply { head, body: None, has_failed: false, connection: self }))
    }
}

/// The connections to each instance, and when each was last busy.
#[derive(Default)]
pub struct Connections(Mutex<BTreeMap<SocketAddr, Vec<(Connection, Instant)>>>);

impl Connections {
    /// Returns a connection that has room for another request.
    pub fn take(&self, instance: SocketAddr) -> Option<Connection> {
        let has_room = |it: &Connection| {
            let most = it.sender.current_max_send_streams().min(MAX_STREAMS as usize);
            *it.is_usable.lock() && it.open_streams() < most
        };
        let mut all = self.0.lock();
        let (found, used) = all.get_mut(&instance)?.iter_mut().find(|(it, _)| has_room(it))?;
        *used = Instant::now();
        Some(found.clone())
    }

    pub async fn open(&self, instance: SocketAddr, file: Permit) -> io::Result<Connection> {
        let handshake = h2::client::Builder::new()
            .enable_push(false)
            .initial_max_send_streams(MAX_STREAMS as usize)
            .max_header_list_size(LARGEST_HEAD)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW * (MAX_STREAMS + 1))
            .max_send_buffer_size(SEND_BUFFER)
            .handshake(stream::connect(instance).await?);
        let (sender, driver) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(async move {
            let _ = driver.await;
            drop(file);
        });
        let connection = Connection { sender, is_usable: Arc::new(true.into()) };
        self.0.lock().entry(instance).or_default().push((connection.clone(), Instant::now()));
        Ok(connection)
    }

    /// Closes the connections to an instance, each after its last request.
    pub fn close_to(&self, instance: SocketAddr) {
        self.0.lock().remove(&instance);
    }

    pub fn close_expired(&self) {
        self.0.lock().retain(|_, own| {
            own.retain(|(it, used)| {
                *it.is_usable.lock() && (it.open_streams() > 0 || used.elapsed() < IDLE_FOR)
            });
            !own.is_empty()
        });
    }
}

pub struct Reply {
    head: ResponseFuture,
    body: Option<BodyReader>,
    has_failed: bool,
    connection: Connection,
}

fn is_grpc_error(headers: &HeaderMap) -> bool {
    headers.get("grpc-status").is_some_and(|status| GRPC_ERRORS.iter().any(|it| status == it))
}

impl Replies for Reply {
    async fn head(&mut self) -> Result<Head, NoReply> {
        let error = match (&mut self.head).await.map(http::Response::into_parts) {
            Ok((parts, body)) => {
                let has_body = !body.is_end_stream();
                (self.has_failed, self.body) =
                    (is_grpc_error(&parts.headers), Some(BodyReader(body)));
                return Ok(Head::Parsed { parts, has_body });
            }
            Err(error) => error,
        };
        if !error.is_reset() {
            *self.connection.is_usable.lock() = false;
        }
        // A GOAWAY fails only the requests that come after the last one that the instance took.
        let is_refused = error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM);
        Err(match (error.is_remote(), error.is_library()) {
            (true, _) if is_refused => NoReply::Refused,
            (_, true) => NoReply::Invalid,
            _ => NoReply::Closed,
        })
    }

    fn expect(&mut self, _: Framing) {}

    fn has_failed(&self) -> bool {
        self.has_failed
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Fault;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        let trailers = frame.iter().flatten().find_map(Frame::trailers_ref);
        self.has_failed |= trailers.is_some_and(is_grpc_error);
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(BodyReader::is_end_stream)
    }
}
