//! Parses and validates a request's head, and rewrites it for forwarding.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::headers::{
    self, BadFraming, Framing, Headers, is_among, is_forwarding_header, number, write_header,
};

const IDEMPOTENT: [&str; 6] = ["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"];

pub const INVALID_HTTP: OwnReply = OwnReply(400, "not a valid HTTP/1 request");
pub const TOO_LARGE: OwnReply = OwnReply(431, "the request's head is too large");
const BAD_HOST: OwnReply = OwnReply(400, "a request needs one valid Host header");
const BAD_TARGET: OwnReply = OwnReply(400, "the request's target is not valid");
const BAD_LENGTH: OwnReply =
    OwnReply(400, "the length of the request's body is invalid or ambiguous");

/// A reply from the balancer itself: the status and the body text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OwnReply(pub u16, pub &'static str);

pub struct Request<'a> {
    pub method: &'a str,
    /// The path and query as they were sent. The leading slash may be missing.
    target: &'a str,
    /// The host and port. Optional in HTTP/1.0.
    authority: Option<&'a str>,
    /// The host without its port or a trailing dot.
    pub host: &'a str,
    pub is_http_10: bool,
    headers: Headers<'a>,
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
    pub fn parse(head: &'a [u8]) -> Result<Self, OwnReply> {
        let mut room = headers::room_for(head);
        let mut parsed = httparse::Request::new(&mut room);
        let (method, target) = match (parsed.parse(head), parsed.method, parsed.path) {
            (Ok(httparse::Status::Complete(_)), Some(method), Some(target)) => (method, target),
            (Err(httparse::Error::TooManyHeaders), ..) => return Err(TOO_LARGE),
            _ => return Err(INVALID_HTTP),
        };
        let (is_http_10, count) = (parsed.version == Some(0), parsed.headers.len());
        room.truncate(count);
        let headers = Headers(room);
        if method == "CONNECT" {
            return Err(OwnReply(405, "this reverse proxy does not support CONNECT"));
        }
        let (in_target, target) = split_target(method, target)?;
        let in_header = match headers.values("host").map(str::from_utf8).collect::<Vec<_>>()[..] {
            [] if is_http_10 => None,
            [Ok(only)] if host_in(only).is_some() => Some(only),
            _ => return Err(BAD_HOST),
        };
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
        Ok(Self { method, target, authority, host, is_http_10, headers, body })
    }

    pub fn path(&self) -> &'a str {
        let path = self.target.split('?').next().unwrap_or_default();
        if path.starts_with('/') { path } else { "/" }
    }

    pub fn keeps_alive(&self) -> bool {
        self.headers.keep_alive(self.is_http_10)
    }

    /// Returns whether the request is safe to resend after an instance may have received it.
    pub fn is_repeatable(&self) -> bool {
        self.body.is_empty() && IDEMPOTENT.contains(&self.method)
    }

    pub fn expects_continue(&self) -> bool {
        !self.is_http_10 && self.headers.lists("expect", "100-continue")
    }

    /// Returns whether an upgrade may be forwarded. h2c is excluded, because an HTTP/2 tunnel would
    /// let later requests bypass routing.
    pub fn may_upgrade(&self) -> bool {
        !self.is_http_10
            && self.headers.lists("connection", "upgrade")
            && self.headers.has("upgrade")
            && !self.headers.lists("upgrade", "h2c")
    }

    /// Returns how many more proxies may forward the request, according to `Max-Forwards`.
    pub fn hops_left(&self) -> Option<u64> {
        let is_counted = ["OPTIONS", "TRACE"].contains(&self.method);
        number(self.headers.values("max-forwards").next().filter(|_| is_counted)?)
    }

    pub fn head_for(&self, instance: SocketAddr, client: IpAddr, trusted: &[IpNet]) -> Vec<u8> {
        let (headers, client, mut out) =
            (&self.headers, client.to_canonical(), Vec::with_capacity(1024));
        let slash = if self.target.starts_with(['/', '*']) { "" } else { "/" };
        for part in [self.method, " ", slash, self.target, " HTTP/1.1\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        match self.authority {
            Some(authority) => write_header(&mut out, "Host", authority),
            None => write_header(&mut out, "Host", instance.to_string()),
        }
        // Only a trusted proxy may set the headers that identify the original client.
        let (is_trusted, hops) = (trusted.iter().any(|it| it.contains(&client)), self.hops_left());
        headers.write_end_to_end(&mut out, |name| {
            let is_rewritten = is_among(name, &["host", "via", "x-forwarded-for"])
                || (hops.is_some() && is_among(name, &["max-forwards"]))
                || (self.is_http_10 && is_among(name, &["expect"]));
            !is_rewritten && (is_trusted || !is_forwarding_header(name))
        });
        let believed = if is_trusted { headers } else { &Headers(Vec::new()) };
        believed.write_extended(&mut out, "X-Forwarded-For", &client.to_string());
        if !believed.has("x-forwarded-proto") {
            write_header(&mut out, "X-Forwarded-Proto", "http");
        }
        if let Some(authority) = self.authority.filter(|_| !believed.has("x-forwarded-host")) {
            write_header(&mut out, "X-Forwarded-Host", authority);
        }
        headers.write_via(&mut out, self.is_http_10);
        if let Some(hops) = hops {
            write_header(&mut out, "Max-Forwards", hops.saturating_sub(1).to_string());
        }
        self.write_connection(&mut out);
        self.body.write(&mut out);
        out.extend_from_slice(b"\r\n");
        out
    }

    fn write_connection(&self, out: &mut Vec<u8>) {
        let takes_trailers = !self.is_http_10 && self.headers.lists("te", "trailers");
        if takes_trailers {
            write_header(out, "TE", "trailers");
        }
        if self.may_upgrade() {
            self.headers.values("upgrade").for_each(|it| write_header(out, "Upgrade", it));
            write_header(out, "Connection", "upgrade");
        } else if takes_trailers {
            write_header(out, "Connection", "TE");
        }
    }
}
