//! Serves one client connection, forwarding each of its requests to a pool member in turn.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};

use super::{
    Proxy,
    attempt::Attempt,
    exchange::{Exchange, Next, Outcome, tunnel},
    request::{self, OwnReply, Request},
    stream::{NoHead, STALL, Stream, send},
};

/// How long a client may be idle between requests, or take to send a request's head.
const CLIENT_IDLE: Duration = Duration::from_secs(75);
/// The maximum attempts for a request that an instance may have received, so that a request that
/// crashes instances cannot crash them all.
const MAX_ATTEMPTS: usize = 3;

/// How long a client's input is discarded after the last reply: in total, and while nothing
/// arrives.
const LINGER: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(2));

impl Proxy {
    /// Returns whether the client's connection can be kept alive, provided that its request has
    /// been fully read.
    pub(super) fn keeps(&self, request: &Request) -> bool {
        request.keeps_alive() && !self.capacity.has_queue() && !self.stop.is_cancelled()
    }
}

pub async fn serve(proxy: &Proxy, stream: TcpStream, from: IpAddr) {
    let (mut client, stop) = (Stream::new(stream), proxy.stop.child_token());
    loop {
        let head = tokio::select! {
            biased;
            head = timeout(CLIENT_IDLE, client.reader.head()) => head,
            () = proxy.capacity.evicted() => return,
            () = stop.cancelled() => return,
        };
        let head = match head {
            Ok(Ok(head)) => Ok(head),
            Ok(Err(NoHead::TooLarge)) => Err(request::TOO_LARGE),
            _ if client.reader.buffer.is_empty() => return,
            Ok(Err(NoHead::Closed | NoHead::Garbage)) => Err(request::INVALID_HTTP),
            Err(_) => Err(OwnReply(408, "the request did not arrive in time")),
        };
        let next = match head.as_deref().map_err(|&refusal| refusal).and_then(Request::parse) {
            Err(refusal) => answer(&mut client, &refusal.bytes(None, false), false).await,
            Ok(request) => match forward(proxy, &mut client, from, &request).await {
                Ok(next) => next,
                Err(own) => {
                    let stays = request.body.is_empty() && proxy.keeps(&request);
                    answer(&mut client, &own.bytes(Some(&request), stays), stays).await
                }
            },
        };
        match next {
            Next::Request => {}
            Next::Close => return close(client).await,
            Next::Abort => return,
        }
    }
}

async fn answer(client: &mut Stream, reply: &[u8], stays: bool) -> Next {
    match send(&mut client.writer, reply, STALL).await {
        Ok(()) if stays => Next::Request,
        Ok(()) => Next::Close,
        Err(_) => Next::Abort,
    }
}

/// Drains input before closing. Closing with unread input sends a reset, which can discard a reply
/// that the client has not read yet.
async fn close(mut client: Stream) {
    let _ = client.writer.shutdown().await;
    let drain = async { while timeout(LINGER.1, client.reader.discard()).await == Ok(true) {} };
    let _ = timeout(LINGER.0, drain).await;
}

async fn forward(
    proxy: &Proxy,
    client: &mut Stream,
    from: IpAddr,
    request: &Request<'_>,
) -> Result<Next, OwnReply> {
    let arrived = Instant::now();
    let logged = |own: OwnReply| {
        proxy.access_log.write((request, from), None, own.0, arrived.elapsed());
        own
    };
    match (request.hops_left(), request.method) {
        (Some(0), "OPTIONS") => return Err(logged(OwnReply(200, "this is trueup's balancer"))),
        (Some(0), _) => {
            return Err(logged(OwnReply(405, "the balancer itself does not answer TRACE")));
        }
        _ => {}
    }
    let pick = |tried: &[_]| proxy.pools.pick(request.host, request.path(), tried).map_err(logged);
    let Ok(_file) = timeout(STALL, proxy.capacity.for_request()).await else {
        pick(&[])?.2.count_unanswered();
        return Err(logged(OwnReply(503, "the balancer has too many requests in flight")));
    };
    let (mut tried, mut sendings) = (Vec::new(), 0);
    loop {
        let (member, rule, meter) = pick(&tried)?;
        let began = if tried.is_empty() && sendings == 0 { arrived } else { Instant::now() };
        // The instance may have closed a pooled connection, so its failure does not count against
        // the member.
        let kept = if sendings == 0 { proxy.idle.take(*member) } else { None };
        let is_pooled = kept.is_some();
        let mut instance = if let Some(kept) = kept {
            kept
        } else {
            tried.push(*member);
            proxy.idle.keep_at_most(proxy.capacity.free());
            let Ok(new) = Stream::connect(*member).await else {
                meter.count_failed_attempt(*member);
                continue;
            };
            new
        };
        let attempt = Attempt {
            log: &proxy.access_log,
            meter: &meter,
            request: (request, from),
            member: *member,
            arrived,
            began,
            is_waiting: false.into(),
        };
        let head = request.head_for(*member, from, &rule.trusted_proxies);
        let exchange = Exchange::new(proxy, request, &rule, &attempt);
        let own = match exchange.run(client, &mut instance, head).await {
            Outcome::Replied { next, is_reusable } => {
                if !exchange.has_replied() {
                    attempt.abandon();
                }
                if is_reusable {
                    proxy.idle.keep(*member, instance);
                }
                return Ok(next);
            }
            // An open tunnel, such as a WebSocket, also prevents its member from counting as
            // drained.
            Outcome::Upgraded => {
                tunnel(client, &mut instance).await;
                return Ok(Next::Abort);
            }
            Outcome::Unanswered if request.is_repeatable() && sendings + 1 < MAX_ATTEMPTS => {
                if !is_pooled {
                    meter.count_failed_attempt(*member);
                }
                sendings += 1;
                continue;
            }
            Outcome::Unanswered => {
                OwnReply(502, "the instance closed the connection without a reply")
            }
            Outcome::Failed(own) => own,
        };
        attempt.reply(own.0);
        return Err(own);
    }
}
