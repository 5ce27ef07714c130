//! Header fields and body framing, shared by requests and replies.

use httparse::{EMPTY_HEADER, Header};

/// The maximum number of headers in one head.
const MAX_HEADERS: usize = 256;

/// Headers that apply to a single connection, or are regenerated for the next one.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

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
        match self {
            Self::Length(length) => write_header(out, "Content-Length", length.to_string()),
            Self::Chunked => write_header(out, "Transfer-Encoding", "chunked"),
            Self::None | Self::UntilClose => {}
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

pub fn write_header(out: &mut Vec<u8>, name: &str, value: impl AsRef<[u8]>) {
    for part in [name.as_bytes(), b": ", value.as_ref(), b"\r\n"] {
        out.extend_from_slice(part);
    }
}

pub fn is_among(name: &str, names: &[&str]) -> bool {
    names.iter().any(|it| it.eq_ignore_ascii_case(name))
}

/// Returns whether a header describes where a request came from. Many servers treat `_` in a name
/// as `-`.
pub fn is_forwarding_header(name: &str) -> bool {
    let starts_with = |start: &str| {
        let spelled =
            name.bytes().map(|it| if it == b'_' { b'-' } else { it.to_ascii_lowercase() });
        spelled.take(start.len()).eq(start.bytes())
    };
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
    pub fn write_end_to_end(&self, out: &mut Vec<u8>, keeps: impl Fn(&str) -> bool) {
        let listed: Vec<_> = self.items("connection").collect();
        for Header { name, value } in &self.0 {
            let is_listed = listed.iter().any(|it| it.eq_ignore_ascii_case(name.as_bytes()));
            if !is_listed && !is_among(name, &HOP_BY_HOP) && keeps(name) {
                write_header(out, name, value);
            }
        }
    }

    /// Writes a list header as one line, with `last` appended to its existing items.
    pub fn write_extended(&self, out: &mut Vec<u8>, name: &'static str, last: &str) {
        let earlier = self.values(name).filter(|value| !value.is_empty());
        write_header(
            out,
            name,
            earlier.chain([last.as_bytes()]).collect::<Vec<_>>().join(&b", "[..]),
        );
    }

    pub fn write_via(&self, out: &mut Vec<u8>, is_http_10: bool) {
        self.write_extended(out, "Via", if is_http_10 { "1.0 trueup" } else { "1.1 trueup" });
    }
}

/// Parses an unsigned decimal number that consists only of digits.
pub fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok().filter(|_| text.iter().all(u8::is_ascii_digit))?.parse().ok()
}
