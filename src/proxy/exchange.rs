//! One request and its reply on one connection to an instance.
//!
//! Both are streamed concurrently, because an instance may reply and close before it has read the
//! whole request.

use std::{
    future::pending,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    io::AsyncWriteExt,
    net::tcp::{OwnedReadHalf, OwnedWriteHalf},
    time::{Instant, sleep, timeout_at},
};

use super::{
    Proxy,
    attempt::Attempt,
    body::{Fault, Progress, Relay},
    headers::Framing,
    reply::{self, Reply},
    request::{OwnReply, Request},
    stream::{NoHead, Reader, STALL, Stream, send},
};
use crate::{drivers::balancer::Rule, model::Span};

const REPLY_TIMEOUT: Duration = Duration::from_mins(1);
/// After this delay the balancer sends `100 Continue` itself, in case the instance does not support
/// `Expect`.
const CONTINUE_AFTER: Duration = Duration::from_secs(3);
/// How long a started reply may pause once the client has closed its side. Such a client may still
/// be reading or may have disconnected, and only a write reveals which.
const PAUSE_WHEN_CLOSED: Duration = Duration::from_secs(10);

const ABORTED: Outcome = Outcome::Replied { next: Next::Abort, is_reusable: false };

pub enum Outcome {
    Replied {
        next: Next,
        is_reusable: bool,
    },
    Upgraded,
    /// The instance closed the connection without sending anything.
    Unanswered,
    /// The client has not received a final reply yet, and should get this one.
    Failed(OwnReply),
}

type Halves<'a> = (&'a mut Reader<OwnedReadHalf>, &'a mut OwnedWriteHalf);

pub struct Exchange<'a> {
    proxy: &'a Proxy,
    request: &'a Request<'a>,
    reply_timeout: Duration,
    upload: Progress,
    download: Progress,
    /// Whether the whole request has been read from the client, and whether it has been written to
    /// the instance.
    is_read: AtomicBool,
    is_sent: AtomicBool,
    has_replied: AtomicBool,
    attempt: &'a Attempt<'a>,
}

impl<'a> Exchange<'a> {
    pub fn new(
        proxy: &'a Proxy,
        request: &'a Request<'a>,
        rule: &Rule,
        attempt: &'a Attempt<'a>,
    ) -> Self {
        Self {
            proxy,
            request,
            reply_timeout: rule.reply_timeout.map_or(REPLY_TIMEOUT, |span| span.0),
            upload: Progress::new(),
            download: Progress::new(),
            is_read: false.into(),
            is_sent: false.into(),
            has_replied: false.into(),
            attempt,
        }
    }

    pub fn has_replied(&self) -> bool {
        self.has_replied.load(Relaxed)
    }

    pub async fn run(&self, client: &mut Stream, instance: &mut Stream, head: Vec<u8>) -> Outcome {
        tokio::select! {
            biased;
            outcome = self.send_request((&mut client.reader, &mut instance.writer), head) => outcome,
            outcome = self.pass_reply((&mut instance.reader, &mut client.writer)) => outcome,
        }
    }

    /// Streams the request to the instance. Returns only if the client aborts the exchange.
    async fn send_request(&self, (from, to): Halves<'_>, head: Vec<u8>) -> Outcome {
        let (framing, progress) = (self.request.body, &self.upload);
        let writes_chunks = framing == Framing::Chunked;
        let mut relay =
            Relay { from, to, out: head, writes_chunks, stall: Span::LONGEST, progress };
        match relay.read_body(framing).await {
            Ok(()) => {
                self.is_read.store(true, Relaxed);
                if !self.has_replied() {
                    self.attempt.wait();
                }
                self.is_sent.store(relay.flush().await.is_ok(), Relaxed);
            }
            // The instance has closed, but may have replied. Discard the rest of the request,
            // because many clients do not read until they have sent everything.
            Err(Fault::Receiver) => while from.discard().await {},
            Err(Fault::Sender) if self.has_replied.load(Relaxed) => drop(to.shutdown().await),
            Err(Fault::Sender) => {
                return Outcome::Failed(OwnReply(
                    400,
                    "the request's body is truncated or not valid",
                ));
            }
        }
        if self.is_read.load(Relaxed) {
            match if from.buffer.is_empty() { from.fill().await } else { Ok(true) } {
                // The client has started its next request.
                Ok(true) => return pending().await,
                Ok(false) => {}
                Err(_) => return ABORTED,
            }
        }
        loop {
            sleep(PAUSE_WHEN_CLOSED / 4).await;
            let (moved, awaits_instance) = self.download.last();
            if awaits_instance && moved.elapsed() >= PAUSE_WHEN_CLOSED {
                return ABORTED;
            }
        }
    }

    /// Reads the next reply head. The timeout restarts whenever the upload makes progress, so a
    /// long upload is not cut off.
    async fn next_head(
        &self,
        (from, to): Halves<'_>,
        owes_continue: &mut bool,
    ) -> Result<Vec<u8>, Outcome> {
        loop {
            let (moved, awaits_client) = self.upload.last();
            let limit =
                if awaits_client { self.reply_timeout.min(STALL) } else { self.reply_timeout };
            let (now, deadline) = (Instant::now(), moved + limit);
            if now >= deadline {
                return Err(Outcome::Failed(if awaits_client && !*owes_continue {
                    OwnReply(408, "the request's body did not arrive in time")
                } else {
                    OwnReply(504, "the instance did not reply in time")
                }));
            }
            match timeout_at(deadline.min(now + CONTINUE_AFTER), from.head()).await {
                Ok(Ok(head)) => return Ok(head),
                Ok(Err(NoHead::Closed)) if from.buffer.is_empty() => {
                    return Err(Outcome::Unanswered);
                }
                Ok(Err(_)) => return Err(Outcome::Failed(reply::INVALID_HTTP)),
                Err(_) if std::mem::take(owes_continue) && !self.is_read.load(Relaxed) => {
                    send(to, b"HTTP/1.1 100 Continue\r\n\r\n", STALL).await.map_err(|_| ABORTED)?;
                    self.upload.note(awaits_client);
                }
                Err(_) => {}
            }
        }
    }

    async fn pass_reply(&self, (from, to): Halves<'_>) -> Outcome {
        let (request, mut owes_continue) = (self.request, self.request.expects_continue());
        loop {
            let head = match self.next_head((from, to), &mut owes_continue).await {
                Ok(head) => head,
                Err(outcome) => return outcome,
            };
            let Some(reply) = Reply::parse(&head, request) else {
                return Outcome::Failed(reply::INVALID_HTTP);
            };
            if reply.status >= 200 {
                return self.pass_final((from, to), &reply).await;
            }
            if !reply.is_interim() && !request.may_upgrade() {
                return Outcome::Failed(OwnReply(
                    502,
                    "the instance switched protocols without an upgrade request",
                ));
            }
            owes_continue &= reply.status != 100;
            // HTTP/1.0 has no interim replies.
            if !request.is_http_10 && send(to, &reply.head_for(request, true), STALL).await.is_err()
            {
                return ABORTED;
            }
            if !reply.is_interim() {
                self.attempt.reply(reply.status);
                return Outcome::Upgraded;
            }
        }
    }

    async fn pass_final(&self, (from, to): Halves<'_>, reply: &Reply<'_>) -> Outcome {
        self.has_replied.store(true, Relaxed);
        self.attempt.reply(reply.status);
        let framing = reply.framing_for(self.request);
        let stays = self.is_read.load(Relaxed)
            && framing != Framing::UntilClose
            && self.proxy.keeps(self.request);
        let (out, writes_chunks) =
            (reply.head_for(self.request, stays), framing == Framing::Chunked);
        let mut relay =
            Relay { from, to, out, writes_chunks, stall: STALL, progress: &self.download };
        // Still deliver whatever was read before an invalid chunk from the instance.
        let read = relay.read_body(reply.body).await;
        if read == Err(Fault::Sender) {
            self.attempt.break_off(reply.status);
        }
        if read == Err(Fault::Receiver) || relay.flush().await.and(read).is_err() {
            return ABORTED;
        }
        Outcome::Replied {
            next: if stays { Next::Request } else { Next::Close },
            is_reusable: self.is_sent.load(Relaxed) && reply.keeps_alive(),
        }
    }
}

/// Copies bytes in both directions. Once one end has closed its side, the other has a limited time
/// to finish.
pub async fn tunnel(client: &mut Stream, instance: &mut Stream) {
    let (has_closed, progress) = (AtomicBool::new(false), Progress::new());
    let pass = async |(from, to): Halves<'_>| {
        let mut relay = Relay {
            from,
            to,
            out: Vec::new(),
            writes_chunks: false,
            stall: STALL,
            progress: &progress,
        };
        relay.read_body(Framing::UntilClose).await?;
        has_closed.store(true, Relaxed);
        to.shutdown().await.map_err(|_| Fault::Receiver)
    };
    let abandoned = async {
        while !has_closed.load(Relaxed) || progress.last().0.elapsed() < PAUSE_WHEN_CLOSED {
            sleep(PAUSE_WHEN_CLOSED).await;
        }
    };
    let up = pass((&mut client.reader, &mut instance.writer));
    let down = pass((&mut instance.reader, &mut client.writer));
    tokio::select! {
        _ = futures_util::future::try_join(up, down) => {}
        () = abandoned => {}
    }
}

/// What happens to the connection after a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    Request,
    Close,
    /// The reply is incomplete, or the client has disconnected.
    Abort,
}
