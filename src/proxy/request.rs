//! Parses and validates a request's head, and rewrites it for forwarding.

use std::{
    borrow::Cow,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use http::request::Parts;

use super::{
    headers::{
        self, BadFraming, Framing, HeaderSink, Headers, MAX_HEADERS, Version, is_among,
        is_forwarding_header, number, spelling,
    },
    own_reply::OwnReply,
    path,
};
use crate::drivers::balancer::Rule;

const IDEMPOTENT: [&str; 6] = ["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"];

pub const INVALID_HTTP: OwnReply = OwnReply(400, "not a valid HTTP/1 request");
pub const TOO_LARGE: OwnReply = OwnReply(431, "the request's head is too large");
const BAD_HOST: OwnReply = OwnReply(400, "a request needs one valid Host header");
const BAD_TARGET: OwnReply = OwnReply(400, "the request's target is not valid");
const BAD_LENGTH: OwnReply =
    OwnReply(400, "the length of the request's body is invalid or ambiguous");
const NO_CONNECT: OwnReply = OwnReply(405, "this reverse proxy does not support CONNECT");

/// The other end of a client's connection.
#[derive(Clone, Copy)]
pub struct Peer {
    pub ip: IpAddr,
    pub uses_tls: bool,
}

pub struct Request<'a> {
    pub peer: Peer,
    pub method: &'a str,
    /// The path and query as they were sent. The leading slash may be missing.
    target: &'a str,
    /// The host and port. Optional in HTTP/1.0.
    authority: Option<&'a str>,
    /// The host without its port or a trailing dot.
    pub host: &'a str,
    pub version: Version,
    pub headers: Headers<'a>,
    pub body: Framing,
}

/// Returns the host of an authority. Returns `None` if it is not a valid RFC 3986 `host:port`, or
/// contains a comma, as two merged headers would.
fn host_in(authority: &str) -> Option<&str> {
    let (host, port) = match authority.rsplit_once(':') {
        Some(both) if !authority.ends_with(']') => both,
        _ => (authority, ""),
    };
    let is_in_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~%!$&'()*+;=".contains(&byte);
    let is_valid = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(literal) => literal.parse::<Ipv6Addr>().is_ok(),
        None => host.bytes().all(is_in_name) && !host.contains(".."),
    };
    let has_valid_port = port.is_empty() || number(port.as_bytes()).is_some_and(|it| it <= 65535);
    Some(host.strip_suffix('.').unwrap_or(host))
        .filter(|it| is_valid && has_valid_port && !it.is_empty())
}

/// Splits an absolute-form target into its authority and the rest.
fn split_target<'a>(method: &str, target: &'a str) -> Result<(Option<&'a str>, &'a str), OwnReply> {
    match target.split_once("://") {
        _ if target.contains('#') => Err(BAD_TARGET),
        _ if target.starts_with('/') || (method, target) == ("OPTIONS", "*") => Ok((None, target)),
        Some((scheme, rest)) if is_among(scheme, &["http", "https"]) => {
            let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
            Ok((Some(authority), rest))
        }
        _ => Err(BAD_TARGET),
    }
}

impl<'a> Request<'a> {
    pub fn parse(head: &'a [u8], peer: Peer) -> Result<Self, OwnReply> {
        let mut room = headers::room_for(head);
        let mut parsed = httparse::Request::new(&mut room);
        let (method, target) = match (parsed.parse(head), parsed.method, parsed.path) {
            (Ok(httparse::Status::Complete(_)), Some(method), Some(target)) => (method, target),
            (Err(httparse::Error::TooManyHeaders), ..) => return Err(TOO_LARGE),
            _ => return Err(INVALID_HTTP),
        };
        let (version, count) = (Version::of_minor(parsed.version), parsed.headers.len());
        let is_http_10 = version == Version::Http10;
        room.truncate(count);
        let headers = Headers(room);
        if method == "CONNECT" {
            return Err(NO_CONNECT);
        }
        let (in_target, target) = split_target(method, target)?;
        let mut hosts = headers.values("host").map(str::from_utf8);
        let in_header = match (hosts.next(), hosts.next()) {
            (None, _) if is_http_10 => None,
            (Some(Ok(only)), None) if in_target.is_none() || host_in(only).is_some() => Some(only),
            _ => return Err(BAD_HOST),
        };
        drop(hosts);
        let authority = in_target.or(in_header);
        let host = authority.map_or(Some(""), host_in).ok_or(BAD_HOST)?;
        let body = match headers.framing() {
            // Two servers could each trust a different one of the two headers, which allows request
            // smuggling.
            Ok(Framing::Chunked) if is_http_10 || headers.has("content-length") => Err(BAD_LENGTH),
            Ok(framing) => Ok(framing),
            Err(BadFraming::Invalid) => Err(BAD_LENGTH),
            Err(BadFraming::Unknown) => {
                Err(OwnReply(501, "only the chunked transfer coding is supported"))
            }
        }?;
        Ok(Self { peer, method, target, authority, host, version, headers, body })
    }

    pub fn of_http2(parts: &'a Parts, has_body: bool, peer: Peer) -> Result<Self, OwnReply> {
        let (method, headers) = (parts.method.as_str(), Headers::from(&parts.headers));
        if headers.0.len() > MAX_HEADERS {
            return Err(TOO_LARGE);
        } else if method == "CONNECT" {
            return Err(NO_CONNECT);
        }
        let target = parts.uri.path_and_query().ok_or(BAD_TARGET)?.as_str();
        let (None, target) = split_target(method, target)? else { return Err(BAD_TARGET) };
        let in_header = || str::from_utf8(headers.values("host").next()?).ok();
        let authority = parts.uri.authority().map(http::uri::Authority::as_str).or_else(in_header);
        let host = authority.and_then(host_in).ok_or(BAD_HOST)?;
        let body = match headers.framing() {
            Ok(Framing::None) if has_body => Framing::Chunked,
            Ok(framing @ Framing::Length(_)) if has_body => framing,
            Ok(framing) if framing.is_empty() => framing,
            _ => return Err(BAD_LENGTH),
        };
        Ok(Self { peer, method, target, authority, host, version: Version::Http2, headers, body })
    }

    pub fn path(&self) -> &'a str {
        let path = self.target.split('?').next().unwrap_or_default();
        if path.starts_with('/') { path } else { "/" }
    }

    /// Returns the path and query, without the first segments if they are the route's `prefix`.
    pub fn target_without(&self, prefix: Option<&str>) -> Cow<'a, str> {
        let rest = match prefix {
            _ if self.target == "*" => return self.target.into(),
            Some(prefix) if self.target.starts_with('/') => {
                &self.target[path::length_of_start(self.path(), prefix)..]
            }
            _ => self.target,
        };
        if rest.starts_with('/') { rest.into() } else { format!("/{rest}").into() }
    }

    fn is_http_10(&self) -> bool {
        self.version == Version::Http10
    }

    pub fn keeps_alive(&self) -> bool {
        self.headers.keep_alive(self.is_http_10())
    }

    pub fn is_grpc(&self) -> bool {
        self.headers.values("content-type").any(|it| it.starts_with(b"application/grpc"))
    }

    fn is_from_trusted_proxy(&self, rule: &Rule) -> bool {
        rule.trusted_proxies.iter().any(|it| it.contains(&self.peer.ip))
    }

    /// Returns whether the user's own connection uses TLS, to this balancer or to a trusted proxy.
    pub fn is_secure(&self, rule: &Rule) -> bool {
        let says_so = || self.headers.lists("x-forwarded-proto", "https");
        self.peer.uses_tls || (self.is_from_trusted_proxy(rule) && says_so())
    }

    /// Returns whether the request is safe to resend after an instance may have received it.
    pub fn is_repeatable(&self) -> bool {
        self.body.is_empty() && IDEMPOTENT.contains(&self.method)
    }

    pub fn expects_continue(&self) -> bool {
        !self.is_http_10() && self.headers.lists("expect", "100-continue")
    }

    /// Returns whether an upgrade may be forwarded. h2c is excluded, because an HTTP/2 tunnel would
    /// let later requests bypass routing.
    pub fn may_upgrade(&self) -> bool {
        self.version == Version::Http11
            && self.headers.lists("connection", "upgrade")
            && self.headers.has("upgrade")
            && !self.headers.lists("upgrade", "h2c")
    }

    /// Returns how many more proxies may forward the request, according to `Max-Forwards`.
    pub fn hops_left(&self) -> Option<u64> {
        let is_counted = ["OPTIONS", "TRACE"].contains(&self.method);
        number(self.headers.values("max-forwards").next().filter(|_| is_counted)?)
    }

    fn authority_for(&self, instance: SocketAddr) -> Cow<'a, str> {
        self.authority.map_or_else(|| instance.to_string().into(), Cow::from)
    }

    /// Returns the head for an instance that speaks HTTP/1.1.
    pub fn head_for(&self, instance: SocketAddr, rule: &Rule) -> Vec<u8> {
        let (target, mut out) = (self.target_without(rule.prefix()), Vec::with_capacity(1024));
        for part in [self.method, " ", &target, " HTTP/1.1\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        out.add("Host", &*self.authority_for(instance));
        let takes_trailers = self.write_headers(&mut out, rule);
        if self.may_upgrade() {
            self.headers.values("upgrade").for_each(|it| out.add("Upgrade", it));
            out.add("Connection", "upgrade");
        } else if takes_trailers {
            out.add("Connection", "TE");
        }
        self.body.write(&mut out);
        out.extend_from_slice(b"\r\n");
        out
    }

    /// Returns the head for an instance that speaks HTTP/2.
    pub fn parts_for(
        &self,
        instance: SocketAddr,
        rule: &Rule,
    ) -> Result<http::Request<()>, OwnReply> {
        let uri = http::Uri::builder()
            .scheme("http")
            .authority(&*self.authority_for(instance))
            .path_and_query(&*self.target_without(rule.prefix()));
        let head = http::Request::builder().method(self.method).version(http::Version::HTTP_2);
        let mut head =
            uri.build().and_then(|uri| head.uri(uri).body(())).map_err(|_| BAD_TARGET)?;
        self.write_headers(head.headers_mut(), rule);
        self.body.write_length(head.headers_mut());
        Ok(head)
    }

    /// Writes the headers that are the same in every version of HTTP. Returns whether the client
    /// takes trailers.
    fn write_headers(&self, out: &mut impl HeaderSink, rule: &Rule) -> bool {
        // Only a trusted proxy may set the headers that identify the original client.
        let (headers, is_trusted) = (&self.headers, self.is_from_trusted_proxy(rule));
        let is_added =
            |name: &str| rule.request_headers.keys().any(|it| spelling(it).eq(spelling(name)));
        let hops = self.hops_left();
        headers.write_end_to_end(out, |name| {
            let is_rewritten = is_among(name, &["host", "via", "x-forwarded-for"])
                || (hops.is_some() && is_among(name, &["max-forwards"]))
                || (self.is_http_10() && is_among(name, &["expect"]));
            !is_rewritten && !is_added(name) && (is_trusted || !is_forwarding_header(name))
        });
        headers::write_added(out, &rule.request_headers);
        let believed = if is_trusted { headers } else { &Headers(Vec::new()) };
        believed.write_extended(out, "X-Forwarded-For", &self.peer.ip.to_string());
        for (name, value) in [
            ("X-Forwarded-Proto", Some(if self.peer.uses_tls { "https" } else { "http" })),
            ("X-Forwarded-Host", self.authority),
            ("X-Forwarded-Prefix", rule.prefix()),
        ] {
            if let Some(value) = value.filter(|_| !believed.has(name) && !is_added(name)) {
                out.add(name, value);
            }
        }
        headers.write_via(out, self.version);
        if let Some(hops) = hops {
            out.add("Max-Forwards", hops.saturating_sub(1).to_string());
        }
        let takes_trailers = !self.is_http_10() && headers.lists("te", "trailers");
        if takes_trailers {
            out.add("TE", "trailers");
        }
        takes_trailers
    }
}
