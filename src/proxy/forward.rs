//! Takes one request from its route to its reply, trying one member after another where that is
//! safe.

use std::{
    future::{pending, poll_fn},
    net::SocketAddr,
    sync::Arc,
};

use tokio::time::{Instant, timeout};

use super::{
    Proxy, answers,
    attempt::{Attempt, CLIENT_LEFT},
    body::{Fault, Progress},
    capacity::Permit,
    exchange::{self, Exchange, Outcome},
    headers::Framing,
    http1::body::{BodyReader, BodyWriter},
    own_reply::{self, Answer, OwnReply},
    pool::{Hold, Member, Pick, Pool},
    reply::Reply,
    request::Request,
    sides::{NoReply, RequestBody, Responder},
    stream::{self, STALL, Stream},
    upload::{self, Upload},
};
use crate::{
    drivers::balancer::{Rule, rule::Protocol},
    model::Span,
};

/// The maximum attempts for a request that an instance may have received, so that a request that
/// crashes instances cannot crash them all.
const MAX_ATTEMPTS: usize = 3;

pub enum Ending {
    Replied,
    /// The reply is incomplete, or the client has disconnected.
    Aborted,
    Upgraded(Box<Upgraded>),
}

/// A connection that has left HTTP. Its member does not count as drained while it is open.
pub struct Upgraded {
    pub instance: Stream,
    _held: (Member, Permit),
}

impl From<Result<(), Fault>> for Ending {
    fn from(sent: Result<(), Fault>) -> Self {
        if sent.is_ok() { Self::Replied } else { Self::Aborted }
    }
}

pub async fn forward(
    proxy: &Proxy,
    request: &Request<'_>,
    body: &mut impl RequestBody,
    to: &mut impl Responder,
) -> Ending {
    let mut forwarding = Forwarding {
        proxy,
        request,
        arrived: Instant::now(),
        body: Upload::new(body),
        to,
        tried: Vec::new(),
        sendings: 0,
        has_waited: false,
    };
    match forwarding.run().await {
        Ok(ending) => ending,
        Err(own) => {
            let is_read = forwarding.body.is_read();
            own.send(Some(request), is_read, forwarding.to).await.into()
        }
    }
}

struct Forwarding<'a, B, R> {
    proxy: &'a Proxy,
    request: &'a Request<'a>,
    arrived: Instant,
    body: Upload<'a, B>,
    to: &'a mut R,
    /// The members to which a new connection was tried.
    tried: Vec<SocketAddr>,
    /// How often an instance may have received the request.
    sendings: usize,
    /// Whether time has passed that is not the next member's doing.
    has_waited: bool,
}

impl<B: RequestBody, R: Responder> Forwarding<'_, B, R> {
    fn log(&self, status: u16) {
        self.proxy.access_log.write(self.request, None, status, self.arrived.elapsed());
    }

    fn logged(&self, own: OwnReply) -> OwnReply {
        self.log(own.0);
        own
    }

    fn unanswered(&self, pool: &Pool, own: OwnReply) -> OwnReply {
        pool.meter.count_unanswered();
        self.logged(own)
    }

    async fn run(&mut self) -> Result<Ending, OwnReply> {
        let (proxy, request) = (self.proxy, self.request);
        match (request.hops_left(), request.method) {
            (Some(0), "OPTIONS") => {
                return Err(self.logged(OwnReply(200, "this is trueup's balancer")));
            }
            (Some(0), _) => {
                return Err(self.logged(OwnReply(405, "the balancer itself does not answer TRACE")));
            }
            _ => {}
        }
        if let Some(answer) = answers::challenge(proxy, request) {
            return Ok(Box::pin(self.answer(answer, &Rule::default())).await);
        }
        let (mut hold, mut is_gathered) = (Hold::default(), request.body.is_empty());
        // The route is looked up again after each wait, in which it may have changed.
        loop {
            let found = proxy.pools.find(request.host, request.path());
            let (pool, rule) = found.map_err(|own| self.logged(own))?;
            if let Some(answer) = answers::to_https(proxy, request, (&pool, &rule)) {
                return Ok(Box::pin(self.answer(answer, &Rule::default())).await);
            }
            if rule.answers_itself() {
                return Box::pin(self.answer_for_route(&pool, &rule)).await;
            }
            if !std::mem::replace(&mut is_gathered, true) {
                match self.gather(&pool, &rule).await.map_err(|own| self.logged(own))? {
                    Some(ending) => return Ok(ending),
                    None if self.has_waited => continue,
                    None => {}
                }
            }
            // Requests over HTTP/2 share a connection, which has the descriptor.
            let file = match rule.protocol {
                Protocol::H2c => None,
                _ => self.file(&pool).await?,
            };
            let member = match pool.pick(&self.tried, &hold) {
                Pick::Member(member) => member,
                Pick::Wait(change) => {
                    drop(file);
                    (self.tried, self.has_waited) = (Vec::new(), true);
                    match Box::pin(self.unless_left(hold.wait(&pool, change))).await {
                        Some(waited) => waited.map_err(|own| self.unanswered(&pool, own))?,
                        None => return Ok(Ending::Aborted),
                    }
                    continue;
                }
                Pick::Nothing if self.tried.is_empty() => {
                    return Err(self.unanswered(&pool, OwnReply(503, "no healthy instance")));
                }
                Pick::Nothing => {
                    return Err(self.unanswered(&pool, OwnReply(502, "no instance answered")));
                }
            };
            if let Some(ending) = self.attempt((&pool, &rule), (member, file)).await? {
                return Ok(ending);
            }
            self.has_waited = true;
        }
    }

    /// Waits until the balancer can afford another file descriptor.
    async fn file(&self, pool: &Pool) -> Result<Permit, OwnReply> {
        let capacity = &self.proxy.capacity;
        if let file @ Some(_) = capacity.for_request_now() {
            return Ok(file);
        }
        let busy = OwnReply(503, "the balancer has too many requests in flight");
        Box::pin(timeout(STALL, capacity.for_request()))
            .await
            .map_err(|_| self.unanswered(pool, busy))
    }

    /// Returns `None` if the client leaves first.
    async fn unless_left<T>(&mut self, wait: impl Future<Output = T>) -> Option<T> {
        let is_read = self.body.is_read();
        tokio::select! {
            biased;
            () = poll_fn(|cx| self.to.poll_cancelled(cx)) => {}
            () = self.body.source.left(is_read, None) => {}
            done = wait => return Some(done),
        }
        self.log(CLIENT_LEFT);
        None
    }

    async fn answer(&mut self, answer: Answer, rule: &Rule) -> Ending {
        let (parts, mut body) = answer.into_parts();
        self.log(parts.status.as_u16());
        let Some(reply) = Reply::of_parts(&parts, true, self.request) else {
            return Ending::Aborted;
        };
        if reply.body == Framing::None {
            body = own_reply::body("");
        }
        let (to, progress) = ((&mut *self.to, self.body.is_read()), Progress::since(self.arrived));
        exchange::deliver((self.request, rule), (reply, &mut body), to, &progress).await.into()
    }

    async fn answer_for_route(&mut self, pool: &Pool, rule: &Rule) -> Result<Ending, OwnReply> {
        let _file = if rule.files.is_some() { self.file(pool).await? } else { None };
        let answer = answers::of_route(self.proxy, self.request, rule).await;
        let (is_error, took) = (answer.status().is_server_error(), self.arrived.elapsed());
        pool.meter.count(|tally| tally.total.record(is_error, Some(took)));
        Ok(self.answer(answer, rule).await)
    }

    /// Reads a short body whole, and the start of any other. Only a few requests at a time go on to
    /// an instance while they are still waiting for that start. Returns an ending if the client is dropped.
    async fn gather(&mut self, pool: &Pool, rule: &Rule) -> Result<Option<Ending>, OwnReply> {
        let request = self.request;
        self.body.room = rule.max_body.unwrap_or(u64::MAX);
        if matches!(request.body, Framing::Length(length) if length > self.body.room) {
            return Err(upload::TOO_LARGE);
        }
        // An instance that speaks HTTP/2 needs no connection or thread for a waiting request.
        if self.body.gather_now().await? || rule.protocol == Protocol::H2c {
            return Ok(None);
        }
        self.has_waited = true;
        let turns = match request.body {
            _ if request.expects_continue() => Some(&pool.open_uploads),
            Framing::Length(length) => {
                (length > upload::GATHERED as u64).then_some(&pool.sized_uploads)
            }
            _ => Some(&pool.open_uploads),
        };
        if request.expects_continue()
            && pool.open_uploads.available_permits() == 0
            && self.to.interim(&Reply::own(100)).await.is_err()
        {
            return Ok(Some(Ending::Aborted));
        }
        let turn = async {
            match turns {
                Some(turns) => Arc::clone(turns).acquire_owned().await.ok(),
                None => pending().await,
            }
        };
        let gathered = self.body.gather(request, exchange::time_limits(request, rule).1, turn);
        match Box::pin(self.proxy.capacity.unless_evicted(gathered)).await {
            Some(gathered) => gathered.map(|()| None),
            None => Ok(Some(Ending::Aborted)),
        }
    }

    /// Sends the request to a member. Returns `None` if another attempt should follow.
    async fn attempt(
        &mut self,
        (pool, rule): (&Pool, &Rule),
        held: (Member, Permit),
    ) -> Result<Option<Ending>, OwnReply> {
        let (member, tried) = (*held.0, self.tried.len());
        let attempt = Attempt {
            log: &self.proxy.access_log,
            meter: &pool.meter,
            request: self.request,
            member,
            arrived: self.arrived,
            began: if self.has_waited { Instant::now() } else { self.arrived },
            is_waiting: false.into(),
        };
        let (exchange, mut instance) = (Exchange::new(rule, &attempt), None);
        let outcome = if rule.protocol == Protocol::H2c {
            Box::pin(self.over_http2(&exchange, member, (pool, rule))).await?
        } else {
            self.over_http1(&exchange, (member, attempt.began), rule, &mut instance).await
        };
        // The instance may have closed a pooled connection, so its failure does not count against
        // the member.
        let count_failure = |tried_now: usize| {
            if tried_now > tried {
                pool.meter.count_failed_attempt(member);
            }
            Ok(None)
        };
        let own = match outcome {
            None => return count_failure(self.tried.len()),
            Some(Outcome::Replied { is_reusable }) => {
                if let Some(instance) = instance.filter(|_| is_reusable) {
                    self.proxy.idle.keep(member, instance);
                }
                return Ok(Some(Ending::Replied));
            }
            Some(Outcome::Aborted) => return Ok(Some(Ending::Aborted)),
            Some(Outcome::Upgraded) => {
                let upgraded = instance.map(|instance| Upgraded { instance, _held: held }.into());
                return Ok(Some(upgraded.map_or(Ending::Aborted, Ending::Upgraded)));
            }
            Some(Outcome::Unanswered(why)) if self.may_send_again(&why) => {
                self.sendings += 1;
                return count_failure(self.tried.len());
            }
            Some(Outcome::Unanswered(_)) => {
                OwnReply(502, "the instance closed the connection without a reply")
            }
            Some(Outcome::Failed(own)) => own,
        };
        attempt.reply(own.0);
        Err(own)
    }

    fn may_send_again(&mut self, why: &NoReply) -> bool {
        let is_whole = self.body.rewind() || self.request.body.is_empty();
        let is_safe = self.request.is_repeatable() || (*why == NoReply::Refused && is_whole);
        is_safe && self.sendings + 1 < MAX_ATTEMPTS
    }

    /// Returns `None` if nothing could be sent. Leaves the connection in `instance`.
    async fn over_http1(
        &mut self,
        exchange: &Exchange<'_>,
        (member, now): (SocketAddr, Instant),
        rule: &Rule,
        instance: &mut Option<Stream>,
    ) -> Option<Outcome> {
        let Proxy { idle, capacity, .. } = self.proxy;
        let kept = if self.sendings == 0 { idle.take(member, now) } else { None };
        let Stream { reader, writer } = if let Some(kept) = kept {
            instance.insert(kept)
        } else {
            self.tried.push(member);
            idle.keep_at_most(capacity.free());
            instance.insert(Stream::plain(Box::pin(stream::connect(member)).await.ok()?))
        };
        let (out, framing) = (self.request.head_for(member, rule), self.request.body);
        let mut sink = BodyWriter { to: writer, out, framing, stall: Span::LONGEST };
        let mut replies = BodyReader::new(reader, Framing::None);
        Some(exchange.run((&mut self.body, self.to), (&mut sink, &mut replies)).await)
    }

    /// Returns `None` if nothing could be sent.
    async fn over_http2(
        &mut self,
        exchange: &Exchange<'_>,
        member: SocketAddr,
        (pool, rule): (&Pool, &Rule),
    ) -> Result<Option<Outcome>, OwnReply> {
        let head = self.request.parts_for(member, rule).map_err(|own| self.logged(own))?;
        let connections = &self.proxy.http2;
        let mut connection = if self.sendings == 0 { connections.take(member) } else { None };
        if connection.is_none() {
            self.tried.push(member);
            connection = connections.open(member, self.file(pool).await?).await.ok();
        }
        let sent = connection.and_then(|it| it.send(head, self.request.body.is_empty()));
        let Some((mut sink, mut replies)) = sent else { return Ok(None) };
        Ok(Some(exchange.run((&mut self.body, self.to), (&mut sink, &mut replies)).await))
    }
}
