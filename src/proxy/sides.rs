//! The two sides of an exchange, as each version of HTTP provides them.

use bytes::Bytes;
use http::HeaderMap;
use httparse::Header;

use super::{
    body::{Fault, Progress, Sink, Source},
    headers::Framing,
    own_reply::OwnReply,
    reply::{Head, Reply},
    request::Request,
};

/// The body of a client's request.
pub trait RequestBody: Source {
    /// Reads and drops the rest, because many clients do not read until they have sent everything.
    async fn discard(&mut self);

    /// Completes when the client has left. `download` is the progress of its reply, or `None` while
    /// the request is held.
    async fn left(&mut self, is_read: bool, download: Option<&Progress>);
}

/// Where the reply to one request goes.
pub trait Responder: Sink {
    async fn interim(&mut self, reply: &Reply<'_>) -> Result<(), Fault>;

    /// Begins the final reply. `is_read` is whether the whole request has been read.
    fn begin(&mut self, reply: &Reply, is_read: bool) -> Result<(), Fault>;
}

/// What an instance sends: reply heads, and after the final one its body.
pub trait Replies: Source {
    /// Cancellation safe.
    async fn head(&mut self) -> Result<Head, NoReply>;

    /// Prepares to read the body that the final head announced.
    fn expect(&mut self, framing: Framing);

    /// Whether the reply has reported a server error in some other way than by its status.
    fn has_failed(&self) -> bool {
        false
    }
}

#[derive(PartialEq)]
pub enum NoReply {
    /// The instance closed the connection or the stream without sending anything.
    Closed,
    /// The instance said that it has not begun to process the request.
    Refused,
    Invalid,
}

impl OwnReply {
    /// Sends the reply. `request` is `None` if it could not be parsed.
    pub async fn send(
        self,
        request: Option<&Request<'_>>,
        is_read: bool,
        to: &mut impl Responder,
    ) -> Result<(), Fault> {
        let (mut reply, text) = (Reply::own(self.0), Bytes::from(format!("{}\n", self.1)));
        reply.headers.0.push(Header { name: "Content-Type", value: b"text/plain" });
        if self.0 == 405 {
            let value = b"GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS";
            reply.headers.0.push(Header { name: "Allow", value });
        }
        reply.declared = Framing::Length(text.len() as u64);
        let has_body = request.is_none_or(|request| request.method != "HEAD");
        reply.body = if has_body { reply.declared } else { Framing::None };
        to.begin(&reply, is_read)?;
        if has_body {
            to.data(text, true).await?;
        }
        to.end(HeaderMap::new())?;
        to.flush().await
    }
}
