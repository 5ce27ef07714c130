//! One instance behind the balancer, and the connections kept open to it.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{Either, Empty};
use hyper::{
    body::{Body, Frame, Incoming, SizeHint},
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout},
};

use super::waiting::Upload;

const CONNECT_WITHIN: Duration = Duration::from_secs(3);
const MOST_IDLE: usize = 256;
/// Below the keep-alive of common servers (gunicorn's is 2 s), so a request seldom meets their close.
const IDLE_FOR: Duration = Duration::from_millis(1500);

pub type Outgoing = Either<Upload, Empty<Bytes>>;
pub type Connection = SendRequest<Outgoing>;

pub struct Member {
    pub address: SocketAddr,
    /// The most recently used last.
    idle: Mutex<Vec<(Connection, Instant)>>,
}

impl Member {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, idle: Mutex::default() }
    }

    pub fn reuse(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        std::iter::from_fn(|| idle.pop())
            .find(|(kept, since)| kept.is_ready() && since.elapsed() < IDLE_FOR)
            .map(|(kept, _)| kept)
    }

    pub async fn connect(&self) -> io::Result<Connection> {
        let stream = timeout(CONNECT_WITHIN, TcpStream::connect(self.address)).await??;
        stream.set_nodelay(true)?;
        let (connection, driver) =
            http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        tokio::spawn(driver.with_upgrades());
        Ok(connection)
    }

    fn keep(&self, connection: Connection) {
        let mut idle = self.idle.lock();
        if idle.len() < MOST_IDLE {
            idle.push((connection, Instant::now()));
        }
    }
}

/// A reply's body as it streams through. It keeps its member from counting as drained.
pub struct Relayed {
    body: Incoming,
    member: Arc<Member>,
    connection: Option<Connection>,
    ended: bool,
}

impl Relayed {
    pub fn new(body: Incoming, member: Arc<Member>, connection: Connection) -> Self {
        Self { body, member, connection: Some(connection), ended: false }
    }
}

impl Body for Relayed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.ended = frame.is_none();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Relayed {
    fn drop(&mut self) {
        let Some(mut connection) =
            self.connection.take().filter(|_| self.ended || self.body.is_end_stream())
        else {
            return;
        };
        if connection.is_ready() {
            self.member.keep(connection);
        } else if !connection.is_closed() {
            let member = Arc::downgrade(&self.member);
            tokio::spawn(async move {
                if let (Ok(()), Some(member)) = (connection.ready().await, member.upgrade()) {
                    member.keep(connection);
                }
            });
        }
    }
}
