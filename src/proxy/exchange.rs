//! One request and its reply, between a client and an instance.
//!
//! Both are streamed concurrently, because an instance may reply and close before it has read the
//! whole request.

use std::{
    future::poll_fn,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use super::{
    attempt::Attempt,
    body::{Fault, Progress, Sink, Source, relay},
    compress,
    own_reply::OwnReply,
    reply::{self, Head, Reply},
    request::Request,
    sides::{NoReply, Replies, RequestBody, Responder},
    stream::STALL,
    upload::{self, Upload},
};
use crate::{
    drivers::balancer::{Rule, rule::Protocol},
    model::Span,
};

const REPLY_TIMEOUT: Duration = Duration::from_mins(1);
/// After this delay the balancer sends `100 Continue` itself, in case the instance does not support
/// `Expect`.
const CONTINUE_AFTER: Duration = Duration::from_secs(3);

pub enum Outcome {
    Replied {
        is_reusable: bool,
    },
    /// The reply is incomplete, or the client has disconnected.
    Aborted,
    Upgraded,
    Unanswered(NoReply),
    /// The client has not received a final reply yet, and should get this one.
    Failed(OwnReply),
}

/// Returns how long an instance may take to begin its reply, and a client to send more of its body.
pub fn time_limits(request: &Request, rule: &Rule) -> (Duration, Duration) {
    match rule.reply_timeout {
        Some(Span(limit)) => (limit, limit.min(STALL)),
        // A gRPC call has a deadline of its own, and a stream may be silent for a long time.
        None if rule.protocol == Protocol::H2c && request.is_grpc() => {
            (Span::LONGEST, Span::LONGEST)
        }
        None => (REPLY_TIMEOUT, STALL),
    }
}

/// Sends a final reply with the route's headers and compression. Whatever was read of a body that
/// breaks off is still delivered.
pub async fn deliver(
    (request, rule): (&Request<'_>, &Rule),
    (reply, body): (Reply<'_>, &mut impl Source),
    (to, is_read): (&mut impl Responder, bool),
    progress: &Progress,
) -> Result<(), Fault> {
    let reply = Reply { added: Some(&rule.headers), ..reply };
    let passed = if rule.compress && compress::suits(&reply) {
        Box::pin(compress::relay_compressed(request, (&reply, body), (to, is_read), progress)).await
    } else {
        to.begin(&reply, is_read)?;
        relay(body, to, progress).await
    };
    if passed == Err(Fault::Receiver) {
        return passed;
    }
    let flushed = to.flush().await;
    passed.and(flushed)
}

pub struct Exchange<'a> {
    request: &'a Request<'a>,
    rule: &'a Rule,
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
    pub fn new(rule: &'a Rule, attempt: &'a Attempt<'a>) -> Self {
        Self {
            request: attempt.request,
            rule,
            upload: Progress::since(attempt.began),
            download: Progress::since(attempt.began),
            is_read: false.into(),
            is_sent: false.into(),
            has_replied: false.into(),
            attempt,
        }
    }

    pub async fn run(
        &self,
        (body, client): (&mut Upload<'_, impl RequestBody>, &mut impl Responder),
        (instance, replies): (&mut impl Sink, &mut impl Replies),
    ) -> Outcome {
        let outcome = tokio::select! {
            biased;
            outcome = self.send_request(body, instance) => outcome,
            outcome = self.pass_reply(replies, client) => outcome,
        };
        if matches!(outcome, Outcome::Aborted) && !self.has_replied.load(Relaxed) {
            self.attempt.abandon();
        }
        outcome
    }

    /// Streams the request to the instance. Returns only if the client aborts the exchange.
    async fn send_request(
        &self,
        from: &mut Upload<'_, impl RequestBody>,
        to: &mut impl Sink,
    ) -> Outcome {
        match relay(from, to, &self.upload).await {
            Ok(()) => {
                self.is_read.store(true, Relaxed);
                if !self.has_replied.load(Relaxed) {
                    self.attempt.wait();
                }
                self.is_sent.store(to.flush().await.is_ok(), Relaxed);
            }
            // The instance has closed, but may have replied.
            Err(Fault::Receiver) if from.is_read() => self.is_read.store(true, Relaxed),
            Err(Fault::Receiver) => from.source.discard().await,
            Err(_) if self.has_replied.load(Relaxed) => to.abort().await,
            Err(fault) => return Outcome::Failed(fault.into()),
        }
        from.source.left(self.is_read.load(Relaxed), Some(&self.download)).await;
        Outcome::Aborted
    }

    /// Reads the next reply head. The timeout restarts whenever the upload makes progress, so a
    /// long upload is not cut off.
    async fn next_head(
        &self,
        (from, to): (&mut impl Replies, &mut impl Responder),
        owes_continue: &mut bool,
    ) -> Result<Head, Outcome> {
        let (reply_timeout, stall) = time_limits(self.request, self.rule);
        loop {
            let (moved, now) = (self.upload.last(), Instant::now());
            let awaits_client = moved.awaits_sender && !self.is_read.load(Relaxed);
            let deadline = if awaits_client {
                upload::deadline(self.request, self.attempt.began, moved, stall)
            } else {
                moved.at + reply_timeout
            };
            if now >= deadline {
                return Err(Outcome::Failed(if awaits_client && !*owes_continue {
                    upload::TOO_SLOW
                } else {
                    OwnReply(504, "the instance did not reply in time")
                }));
            }
            let head = tokio::select! {
                biased;
                head = timeout_at(deadline.min(now + CONTINUE_AFTER), from.head()) => head,
                () = poll_fn(|cx| to.poll_cancelled(cx)) => return Err(Outcome::Aborted),
            };
            match head {
                Ok(Ok(head)) => return Ok(head),
                Ok(Err(NoReply::Invalid)) => return Err(Outcome::Failed(reply::INVALID_HTTP)),
                Ok(Err(none)) => return Err(Outcome::Unanswered(none)),
                Err(_) if std::mem::take(owes_continue) && !self.is_read.load(Relaxed) => {
                    to.interim(&Reply::own(100)).await.map_err(|_| Outcome::Aborted)?;
                    self.upload.note(0, awaits_client);
                }
                Err(_) => {}
            }
        }
    }

    async fn pass_reply(&self, from: &mut impl Replies, to: &mut impl Responder) -> Outcome {
        let (request, mut owes_continue) = (self.request, self.request.expects_continue());
        loop {
            let head = match self.next_head((from, to), &mut owes_continue).await {
                Ok(head) => head,
                Err(outcome) => return outcome,
            };
            let Some(reply) = Reply::of_instance(&head, request) else {
                return Outcome::Failed(reply::INVALID_HTTP);
            };
            if reply.status >= 200 {
                return self.pass_final(reply, from, to).await;
            }
            if !reply.is_interim() && !request.may_upgrade() {
                return Outcome::Failed(OwnReply(
                    502,
                    "the instance switched protocols without an upgrade request",
                ));
            }
            owes_continue &= reply.status != 100;
            if to.interim(&reply).await.is_err() {
                return Outcome::Aborted;
            }
            if !reply.is_interim() {
                self.attempt.reply(reply.status);
                return Outcome::Upgraded;
            }
        }
    }

    async fn pass_final(
        &self,
        reply: Reply<'_>,
        from: &mut impl Replies,
        to: &mut impl Responder,
    ) -> Outcome {
        let (status, keeps_alive) = (reply.status, reply.keeps_alive());
        self.has_replied.store(true, Relaxed);
        self.attempt.reply(status);
        from.expect(reply.body);
        let to = (to, self.is_read.load(Relaxed));
        let delivered = deliver((self.request, self.rule), (reply, from), to, &self.download).await;
        if delivered == Err(Fault::Sender) || from.has_failed() {
            self.attempt.break_off(status);
        }
        match delivered {
            Ok(()) => Outcome::Replied {
                is_reusable: self.is_sent.load(Relaxed) && keeps_alive && from.is_end_stream(),
            },
            Err(_) => Outcome::Aborted,
        }
    }
}
