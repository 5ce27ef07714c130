//! Replies that the balancer writes itself.

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};

use super::{body::Fault, headers::HeaderSink};

/// A reply for a request that goes no further: the status and the body text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OwnReply(pub u16, pub &'static str);

/// A reply with headers and a body of its own.
pub type Answer = Response<UnsyncBoxBody<Bytes, Fault>>;

pub fn body(content: impl Into<Bytes>) -> UnsyncBoxBody<Bytes, Fault> {
    Full::new(content.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn with(status: StatusCode, headers: &[(&str, &str)], content: impl Into<Bytes>) -> Answer {
    let content = content.into();
    let mut answer = Response::new(());
    *answer.status_mut() = status;
    answer.headers_mut().add("Content-Length", content.len().to_string());
    for (name, value) in headers {
        answer.headers_mut().add(name, value);
    }
    answer.map(|()| body(content))
}

pub fn text(status: StatusCode, line: &str) -> Answer {
    with(status, &[("Content-Type", "text/plain")], format!("{line}\n"))
}

/// Returns a permanent redirect. After a 301, clients repeat any request as a GET.
pub fn redirect(method: &str, location: &str) -> Answer {
    let is_get = ["GET", "HEAD"].contains(&method);
    let status =
        if is_get { StatusCode::MOVED_PERMANENTLY } else { StatusCode::PERMANENT_REDIRECT };
    // A browser takes a path that starts with two slashes for another host.
    let location = match location.strip_prefix('/') {
        Some(path) => &format!("/{}", path.trim_start_matches(['/', '\\'])),
        None => location,
    };
    with(status, &[("Location", location)], "")
}
