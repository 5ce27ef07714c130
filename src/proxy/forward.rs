//! Passes one request to a member, and its reply back.

use std::{net::IpAddr, sync::Arc};

use bytes::Bytes;
use http_body_util::{Either, Empty, Full};
use hyper::{
    HeaderMap, Method, Request, Response, StatusCode, Uri, Version,
    body::{Body, Incoming},
    header::{CONNECTION, CONTENT_TYPE, FORWARDED, HOST, HeaderName, HeaderValue, TE, UPGRADE},
    http::{request::Parts, uri::Authority},
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use ipnet::IpNet;

use super::{
    member::{Member, Outgoing, Relayed},
    pools::{Miss, Pools},
    waiting::{self, Upload},
};

type Reply = Response<Either<Relayed, Full<Bytes>>>;

/// How often a request that may have been seen is sent, so one that crashes instances cannot crash all.
const MOST_SENDINGS: usize = 3;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

fn refuse(status: StatusCode, why: &str) -> Reply {
    let mut reply = Response::new(Either::Right(Full::from(format!("{why}\n"))));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply
}

/// Removes the headers that are about one connection, and keeps those of an upgrade.
fn strip_hop_by_hop(headers: &mut HeaderMap) -> bool {
    let listed = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','));
    let listed: Vec<HeaderName> = listed.filter_map(|name| name.trim().parse().ok()).collect();
    let upgrade = headers.remove(UPGRADE).filter(|_| listed.contains(&UPGRADE));
    // A message's framing and its host are not for a `Connection` header to take away.
    for name in listed
        .iter()
        .filter(|name| !matches!(name.as_str(), "host" | "content-length" | "transfer-encoding"))
    {
        headers.remove(name);
    }
    for name in [CONNECTION.as_str(), "keep-alive", "proxy-connection", "proxy-authorization"] {
        headers.remove(name);
    }
    if headers.get(TE).is_some_and(|value| value != "trailers") {
        headers.remove(TE);
    }
    let Some(protocol) = upgrade else { return false };
    headers.insert(UPGRADE, protocol);
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    true
}

/// Readies a request's head for a member, and returns the host that it is for.
fn prepare(head: &mut Parts) -> Option<Authority> {
    if let Some(named) =
        head.uri.authority().and_then(|named| HeaderValue::from_str(named.as_str()).ok())
    {
        head.headers.insert(HOST, named);
        head.uri = head.uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    }
    head.version = Version::HTTP_11;
    let host = head.headers.entry(HOST).or_insert(HeaderValue::from_static(""));
    Authority::try_from(host.as_bytes()).ok()
}

/// Whether a header says where a request came from. Many servers read `_` in a name as `-`.
fn names_origin(name: &HeaderName) -> bool {
    let starts_with = |start: &str| {
        let spelled = name.as_str().bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
        spelled.take(start.len()).eq(start.bytes())
    };
    name == FORWARDED || ["x-forwarded-", "x-real-ip"].into_iter().any(starts_with)
}

/// Says who the client is. Only a trusted proxy gets to speak for another.
fn set_origin(headers: &mut HeaderMap, client: IpAddr, trusted: &[IpNet]) {
    let client = client.to_canonical();
    if !trusted.iter().any(|network| network.contains(&client)) {
        for name in headers.keys().filter(|name| names_origin(name)).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
    }
    let earlier = headers.get_all(FORWARDED_FOR).iter().filter_map(|value| value.to_str().ok());
    let client = client.to_string();
    let chain =
        HeaderValue::from_str(&earlier.chain([client.as_str()]).collect::<Vec<_>>().join(", "));
    if let Ok(chain) = chain {
        headers.insert(FORWARDED_FOR, chain);
    }
    headers.entry(FORWARDED_PROTO).or_insert(HeaderValue::from_static("http"));
    if let Some(host) = headers.get(HOST).cloned() {
        headers.entry(FORWARDED_HOST).or_insert(host);
    }
}

pub async fn forward(pools: &Pools, client: IpAddr, mut request: Request<Incoming>) -> Reply {
    if request.method() == Method::CONNECT {
        return refuse(
            StatusCode::METHOD_NOT_ALLOWED,
            "this is a reverse proxy, and opens no tunnels",
        );
    }
    let upgrade = strip_hop_by_hop(request.headers_mut()).then(|| hyper::upgrade::on(&mut request));
    let (mut head, body) = request.into_parts();
    let host = prepare(&mut head);
    let host = host.as_ref().map_or("", Authority::host);
    let mut body = Some(body).filter(|body| !body.is_end_stream()).map(Upload::new);
    let moved = body.as_ref().map(Upload::moved);
    let repeatable = body.is_none() && head.method.is_idempotent();
    let (mut tried, mut sendings) = (Vec::new(), 0);
    loop {
        let (member, rule) = match pools.pick(host, head.uri.path(), &tried) {
            Ok(picked) => picked,
            Err(Miss::NoRoute) => {
                return refuse(StatusCode::NOT_FOUND, "no route for this host and path");
            }
            Err(Miss::NoMember) if tried.is_empty() => {
                return refuse(StatusCode::SERVICE_UNAVAILABLE, "no healthy instance");
            }
            Err(Miss::NoMember) => return refuse(StatusCode::BAD_GATEWAY, "no instance answered"),
        };
        // A kept connection may have been closed from the other end, which says nothing of the member.
        let kept = if sendings == 0 { member.reuse() } else { None };
        if kept.is_none() {
            tried.push(member.address);
        }
        let mut connection = match kept {
            Some(kept) => kept,
            None => match member.connect().await {
                Ok(connection) => connection,
                Err(_) => continue,
            },
        };
        let outgoing: Outgoing = body.take().map_or(Either::Right(Empty::new()), Either::Left);
        let mut request = Request::from_parts(head.clone(), outgoing);
        set_origin(request.headers_mut(), client, &rule.trusted_proxies);
        let sent = connection.try_send_request(request);
        let Some(sent) = waiting::for_reply(sent, rule.reply_timeout, moved.as_deref()).await
        else {
            return refuse(StatusCode::GATEWAY_TIMEOUT, "the instance did not reply in time");
        };
        let mut failure = match sent {
            Ok(mut reply) => {
                strip_hop_by_hop(reply.headers_mut());
                // An instance that speaks HTTP/1.0 should not cost the client its keep-alive.
                *reply.version_mut() = Version::HTTP_11;
                if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
                    let Some(client) = upgrade else {
                        return refuse(
                            StatusCode::BAD_GATEWAY,
                            "the instance switched protocols unasked",
                        );
                    };
                    tokio::spawn(tunnel(client, hyper::upgrade::on(&mut reply), member.clone()));
                }
                return reply.map(|body| Either::Left(Relayed::new(body, member, connection)));
            }
            Err(failure) => failure,
        };
        match failure.take_message().map(Request::into_body) {
            Some(Either::Left(unsent)) => body = Some(unsent),
            Some(Either::Right(_)) => {}
            None if repeatable && sendings + 1 < MOST_SENDINGS => sendings += 1,
            None => {
                return refuse(
                    StatusCode::BAD_GATEWAY,
                    "the instance closed the connection without a reply",
                );
            }
        }
    }
}

/// An upgraded connection, such as a WebSocket, keeps its member from counting as drained too.
async fn tunnel(client: OnUpgrade, instance: OnUpgrade, _member: Arc<Member>) {
    if let Ok((client, instance)) = tokio::try_join!(client, instance) {
        let _ =
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(instance))
                .await;
    }
}
