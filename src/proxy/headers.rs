//! Header fields and body framing, shared by requests and replies.

use http::{HeaderMap, HeaderName, HeaderValue};
use httparse::{EMPTY_HEADER, Header};

use crate::drivers::balancer::rule::HOP_BY_HOP;

/// The maximum number of headers in one head.
pub const MAX_HEADERS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    Http10,
    Http11,
    Http2,
}

impl Version {
    pub fn of_minor(minor: Option<u8>) -> Self {
        if minor == Some(0) { Self::Http10 } else { Self::Http11 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// No header declares a body.
    None,
    Length(u64),
    Chunked,
    UntilClose,
}

impl Framing {
    pub fn is_empty(self) -> bool {
        matches!(self, Self::None | Self::Length(0))
    }

    pub fn write(self, out: &mut Vec<u8>) {
        self.write_length(out);
        if self == Self::Chunked {
            out.add("Transfer-Encoding", "chunked");
        }
    }

    pub fn write_length(self, out: &mut impl HeaderSink) {
        if let Self::Length(length) = self {
            out.add("Content-Length", length.to_string());
        }
    }
}

pub enum BadFraming {
    Invalid,
    /// A transfer coding other than `chunked`.
    Unknown,
}

pub struct Headers<'a>(pub Vec<Header<'a>>);

/// Allocates space for httparse to store the headers of `head`.
pub fn room_for<'a>(head: &[u8]) -> Vec<Header<'a>> {
    vec![EMPTY_HEADER; memchr::memchr_iter(b'\n', head).take(MAX_HEADERS).count()]
}

/// Collects the headers of an outgoing head: as text for HTTP/1, and in a map for HTTP/2.
pub trait HeaderSink {
    fn add(&mut self, name: &str, value: impl AsRef<[u8]>);
}

impl HeaderSink for Vec<u8> {
    fn add(&mut self, name: &str, value: impl AsRef<[u8]>) {
        for part in [name.as_bytes(), b": ", value.as_ref(), b"\r\n"] {
            self.extend_from_slice(part);
        }
    }
}

impl HeaderSink for HeaderMap {
    fn add(&mut self, name: &str, value: impl AsRef<[u8]>) {
        let name = HeaderName::from_bytes(name.as_bytes());
        if let (Ok(name), Ok(value)) = (name, HeaderValue::from_bytes(value.as_ref())) {
            let _ = self.try_append(name, value);
        }
    }
}

/// Writes a route's own headers. One with an empty value only removes others of its name.
pub fn write_added<'a>(
    out: &mut impl HeaderSink,
    added: impl IntoIterator<Item = (&'a String, &'a String)>,
) {
    for (name, value) in added.into_iter().filter(|(_, value)| !value.is_empty()) {
        out.add(name, value);
    }
}

impl<'a> From<&'a HeaderMap> for Headers<'a> {
    fn from(map: &'a HeaderMap) -> Self {
        Self(
            map.iter()
                .map(|(name, it)| Header { name: name.as_str(), value: it.as_bytes() })
                .collect(),
        )
    }
}

pub fn is_among(name: &str, names: &[&str]) -> bool {
    names.iter().any(|it| it.eq_ignore_ascii_case(name))
}

/// Returns a name as an application may see it. Many servers treat `_` as `-`.
pub fn spelling(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().map(|it| if it == b'_' { b'-' } else { it.to_ascii_lowercase() })
}

/// Returns whether a header describes where a request came from.
pub fn is_forwarding_header(name: &str) -> bool {
    let starts_with = |start: &str| spelling(name).take(start.len()).eq(start.bytes());
    name.eq_ignore_ascii_case("forwarded")
        || ["x-forwarded-", "x-real-ip"].into_iter().any(starts_with)
}

/// Returns whether a trailer is safe to forward. A recipient may merge trailers into the head,
/// where some would override headers that have been validated.
pub fn is_safe_trailer(name: &str) -> bool {
    !is_among(name, &HOP_BY_HOP)
        && !is_among(name, &["host", "trailer"])
        && !is_forwarding_header(name)
}

impl<'a> Headers<'a> {
    pub fn values(&self, name: &'static str) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(|it| it.name.eq_ignore_ascii_case(name)).map(|it| it.value)
    }

    pub fn has(&self, name: &'static str) -> bool {
        self.values(name).next().is_some()
    }

    /// Returns the items of a comma-separated header.
    pub fn items(&self, name: &'static str) -> impl Iterator<Item = &'a [u8]> {
        self.values(name)
            .flat_map(|value| value.split(|&byte| byte == b','))
            .map(<[u8]>::trim_ascii)
    }

    pub fn lists(&self, name: &'static str, item: &str) -> bool {
        self.items(name).any(|it| it.eq_ignore_ascii_case(item.as_bytes()))
    }

    pub fn keep_alive(&self, is_http_10: bool) -> bool {
        !self.lists("connection", "close")
            && (!is_http_10 || self.lists("connection", "keep-alive"))
    }

    /// Determines the framing according to RFC 9112, section 6.3. `Transfer-Encoding` takes
    /// precedence over `Content-Length`.
    pub fn framing(&self) -> Result<Framing, BadFraming> {
        if self.has("transfer-encoding") {
            let codings = self.items("transfer-encoding").filter(|it| !it.is_empty());
            let chunked: Vec<_> = codings.map(|it| it.eq_ignore_ascii_case(b"chunked")).collect();
            return match chunked.split_last() {
                Some((true, [])) => Ok(Framing::Chunked),
                Some((true, before)) if !before.contains(&true) => Err(BadFraming::Unknown),
                _ => Err(BadFraming::Invalid),
            };
        }
        let mut lengths = self.items("content-length").map(number);
        match lengths.next() {
            None => Ok(Framing::None),
            Some(Some(first)) if lengths.all(|it| it == Some(first)) => Ok(Framing::Length(first)),
            Some(_) => Err(BadFraming::Invalid),
        }
    }

    /// Writes the end-to-end headers for which `keeps` returns true.
    pub fn write_end_to_end(&self, out: &mut impl HeaderSink, keeps: impl Fn(&str) -> bool) {
        let listed: Vec<_> = self.items("connection").collect();
        for Header { name, value } in &self.0 {
            let is_listed = listed.iter().any(|it| it.eq_ignore_ascii_case(name.as_bytes()));
            if !is_listed && !is_among(name, &HOP_BY_HOP) && keeps(name) {
                out.add(name, value);
            }
        }
    }

    /// Writes a list header as one line, with `last` appended to its existing items.
    pub fn write_extended(&self, out: &mut impl HeaderSink, name: &'static str, last: &str) {
        let earlier: Vec<_> = self.values(name).filter(|value| !value.is_empty()).collect();
        if earlier.is_empty() {
            return out.add(name, last);
        }
        out.add(name, [&earlier[..], &[last.as_bytes()]].concat().join(&b", "[..]));
    }

    pub fn write_via(&self, out: &mut impl HeaderSink, version: Version) {
        let own = match version {
            Version::Http10 => "1.0 trueup",
            Version::Http11 => "1.1 trueup",
            Version::Http2 => "2 trueup",
        };
        self.write_extended(out, "Via", own);
    }
}

/// Parses an unsigned decimal number that consists only of digits.
pub fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok().filter(|_| text.iter().all(u8::is_ascii_digit))?.parse().ok()
}
