//! Parses the head of an instance's reply, and builds the balancer's own replies.

use std::{io::Write, time::SystemTime};

use hyper::StatusCode;

use super::{
    headers::{self, Framing, Headers, is_among, write_header},
    request::{OwnReply, Request},
};

pub const INVALID_HTTP: OwnReply = OwnReply(502, "the instance's reply is not valid HTTP/1");

fn write_date(out: &mut Vec<u8>) {
    write_header(out, "Date", httpdate::fmt_http_date(SystemTime::now()));
}

/// Ends a head. `stays` is whether the client's connection is kept alive.
fn end_head(out: &mut Vec<u8>, request: Option<&Request>, stays: bool) {
    if !stays {
        write_header(out, "Connection", "close");
    } else if request.is_some_and(|request| request.is_http_10) {
        write_header(out, "Connection", "keep-alive");
    }
    out.extend_from_slice(b"\r\n");
}

impl OwnReply {
    /// Serialises the reply. `request` is `None` if it could not be parsed.
    pub fn bytes(self, request: Option<&Request>, stays: bool) -> Vec<u8> {
        let Self(status, text) = self;
        let reason = StatusCode::from_u16(status).ok().and_then(|it| it.canonical_reason());
        let mut out = format!("HTTP/1.1 {status} {}\r\n", reason.unwrap_or_default()).into_bytes();
        write_date(&mut out);
        write_header(&mut out, "Content-Type", "text/plain");
        if status == 405 {
            write_header(&mut out, "Allow", "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS");
        }
        Framing::Length(text.len() as u64 + 1).write(&mut out);
        end_head(&mut out, request, stays);
        if request.is_none_or(|request| request.method != "HEAD") {
            let _ = writeln!(out, "{text}");
        }
        out
    }
}

pub struct Reply<'a> {
    pub status: u16,
    reason: &'a str,
    is_http_10: bool,
    headers: Headers<'a>,
    /// The framing that the headers declare, and that of the actual body. The reply to a HEAD
    /// declares a length but has no body.
    declared: Framing,
    pub body: Framing,
}

impl<'a> Reply<'a> {
    pub fn parse(head: &'a [u8], request: &Request) -> Option<Self> {
        let mut room = headers::room_for(head);
        let mut parsed = httparse::Response::new(&mut room);
        let mut config = httparse::ParserConfig::default();
        let config = config.allow_spaces_after_header_name_in_responses(true);
        config.parse_response(&mut parsed, head).ok().filter(httparse::Status::is_complete)?;
        let (status, reason) = (parsed.code.filter(|&code| code >= 100)?, parsed.reason?);
        let (is_http_10, count) = (parsed.version == Some(0), parsed.headers.len());
        room.truncate(count);
        let headers = Headers(room);
        let (declared, body) = match (status, headers.framing().ok()) {
            (..200 | 204, _) => (Framing::None, Framing::None),
            (_, declared) if status == 304 || request.method == "HEAD" => (
                declared.filter(|&it| it != Framing::Chunked).unwrap_or(Framing::None),
                Framing::None,
            ),
            (_, Some(Framing::None)) => (Framing::UntilClose, Framing::UntilClose),
            (_, framing) => (framing?, framing?),
        };
        Some(Self { status, reason, is_http_10, headers, declared, body })
    }

    pub fn is_interim(&self) -> bool {
        self.status < 200 && self.status != 101
    }

    /// Returns whether the connection can be reused. If a reply declares two lengths, the start of
    /// the next one is ambiguous.
    pub fn keeps_alive(&self) -> bool {
        let is_ambiguous =
            self.headers.has("transfer-encoding") && self.headers.has("content-length");
        self.headers.keep_alive(self.is_http_10)
            && self.body != Framing::UntilClose
            && !is_ambiguous
    }

    /// Returns the framing to use towards the client.
    pub fn framing_for(&self, request: &Request) -> Framing {
        match self.declared {
            Framing::Chunked | Framing::UntilClose if request.is_http_10 => Framing::UntilClose,
            Framing::UntilClose => Framing::Chunked,
            other => other,
        }
    }

    pub fn head_for(&self, request: &Request, stays: bool) -> Vec<u8> {
        let mut out = Vec::with_capacity(1024);
        let _ = write!(out, "HTTP/1.1 {} {}\r\n", self.status, self.reason);
        self.headers.write_end_to_end(&mut out, |name| !is_among(name, &["via"]));
        self.headers.write_via(&mut out, self.is_http_10);
        if self.status == 101 || (self.status == 426 && self.headers.has("upgrade")) {
            self.headers.values("upgrade").for_each(|it| write_header(&mut out, "Upgrade", it));
            write_header(&mut out, "Connection", "upgrade");
        }
        if self.status >= 200 && !self.headers.has("date") {
            write_date(&mut out);
        }
        self.framing_for(request).write(&mut out);
        end_head(&mut out, Some(request), stays);
        out
    }
}
