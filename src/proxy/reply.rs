//! The head of a reply, from an instance or from the balancer itself.

use std::{collections::BTreeMap, time::SystemTime};

use bytes::BytesMut;
use http::{StatusCode, response::Parts};

use super::{
    headers::{self, Framing, HeaderSink, Headers, Version},
    own_reply::OwnReply,
    request::Request,
};

pub const INVALID_HTTP: OwnReply =
    OwnReply(502, "the instance's reply is not valid in the route's protocol");

/// A head as an instance sent it.
pub enum Head {
    Text(BytesMut),
    Parsed { parts: Parts, has_body: bool },
}

pub struct Reply<'a> {
    pub status: u16,
    pub reason: &'a str,
    /// The version that the instance spoke, unless the reply is the balancer's own.
    pub version: Option<Version>,
    pub headers: Headers<'a>,
    /// The route's headers, which replace any of the same name.
    pub added: Option<&'a BTreeMap<String, String>>,
    /// The framing that the headers declare, and that of the actual body. The reply to a HEAD
    /// declares a length but has no body.
    pub declared: Framing,
    pub body: Framing,
}

impl<'a> Reply<'a> {
    /// Returns a reply with no headers and no body.
    pub fn own(status: u16) -> Self {
        let reason = StatusCode::from_u16(status).ok().and_then(|it| it.canonical_reason());
        Self {
            status,
            reason: reason.unwrap_or_default(),
            version: None,
            headers: Headers(Vec::new()),
            added: None,
            declared: Framing::None,
            body: Framing::None,
        }
    }

    pub fn of_parts(parts: &'a Parts, has_body: bool, request: &Request) -> Option<Self> {
        let reply = Self { headers: (&parts.headers).into(), ..Self::own(parts.status.as_u16()) };
        let reply = reply.framed(request)?;
        Some(match reply.body {
            Framing::UntilClose if !has_body => Self { body: Framing::Length(0), ..reply },
            _ => reply,
        })
    }

    pub fn of_instance(head: &'a Head, request: &Request) -> Option<Self> {
        let head = match head {
            Head::Text(text) => text,
            Head::Parsed { parts, has_body } => {
                let reply = Self::of_parts(parts, *has_body, request).filter(|it| it.status >= 200);
                return Some(Self { version: Some(Version::Http2), ..reply? });
            }
        };
        let mut room = headers::room_for(head);
        let mut parsed = httparse::Response::new(&mut room);
        let mut config = httparse::ParserConfig::default();
        let config = config.allow_spaces_after_header_name_in_responses(true);
        config.parse_response(&mut parsed, head).ok().filter(httparse::Status::is_complete)?;
        let (status, reason) = (parsed.code.filter(|&code| code >= 100)?, parsed.reason?);
        let (version, count) = (Some(Version::of_minor(parsed.version)), parsed.headers.len());
        room.truncate(count);
        Self { reason, version, headers: Headers(room), ..Self::own(status) }.framed(request)
    }

    fn framed(self, request: &Request) -> Option<Self> {
        let (declared, body) = match (self.status, self.headers.framing().ok()) {
            (..200 | 204, _) => (Framing::None, Framing::None),
            (status, declared) if status == 304 || request.method == "HEAD" => (
                declared.filter(|&it| it != Framing::Chunked).unwrap_or(Framing::None),
                Framing::None,
            ),
            (_, Some(Framing::None)) => (Framing::UntilClose, Framing::UntilClose),
            (_, framing) => (framing?, framing?),
        };
        Some(Self { declared, body, ..self })
    }

    pub fn is_interim(&self) -> bool {
        self.status < 200 && self.status != 101
    }

    /// Returns whether an HTTP/1 connection can be reused. If a reply declares two lengths, the
    /// start of the next one is ambiguous.
    pub fn keeps_alive(&self) -> bool {
        let is_ambiguous = self.body == Framing::Chunked && self.headers.has("content-length");
        self.headers.keep_alive(self.version == Some(Version::Http10))
            && self.body != Framing::UntilClose
            && !is_ambiguous
    }

    /// Writes the headers that are the same in every version of HTTP.
    pub fn write_headers(&self, out: &mut impl HeaderSink) {
        let added = || self.added.into_iter().flatten();
        self.headers.write_end_to_end(out, |name| {
            !name.eq_ignore_ascii_case("via")
                && !added().any(|(it, _)| it.eq_ignore_ascii_case(name))
        });
        headers::write_added(out, added());
        if let Some(version) = self.version {
            self.headers.write_via(out, version);
        }
        if self.status >= 200 && !self.headers.has("date") {
            out.add("Date", httpdate::fmt_http_date(SystemTime::now()));
        }
    }

    pub fn write_upgrade(&self, out: &mut Vec<u8>) {
        if self.status == 101 || (self.status == 426 && self.headers.has("upgrade")) {
            self.headers.values("upgrade").for_each(|it| out.add("Upgrade", it));
            out.add("Connection", "upgrade");
        }
    }
}
