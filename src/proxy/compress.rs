//! Compresses replies for the clients that accept it.

use std::{convert::Infallible, future::ready, pin::pin};

use http::{
    HeaderValue, Response,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING, ETAG},
};
use http_body_util::BodyExt;
use tower::{ServiceExt, service_fn};
use tower_http::{CompressionLevel, compression::Compression};

use super::{
    body::{Fault, Progress, Source, relay},
    headers::{Framing, HeaderSink},
    reply::Reply,
    request::Request,
    sides::Responder,
};

/// A shorter body takes one packet either way.
const SHORTEST: u64 = 512;
/// gzip's higher levels take much longer and save little more.
const LEVEL: i32 = 3;
/// Parts of the media types that are not compressed already.
const COMPRESSIBLE: [&str; 7] =
    ["text/", "json", "javascript", "xml", "wasm", "font/ttf", "font/otf"];
/// Events have to arrive one by one, and gRPC has compression of its own.
const NEVER: [&str; 3] = ["event-stream", "grpc", "openxmlformats"];

/// Returns whether the reply is worth compressing, and allows it.
pub fn suits(reply: &Reply) -> bool {
    let media_type = reply.headers.values("content-type").next().unwrap_or_default();
    let media_type = String::from_utf8_lossy(media_type).to_lowercase();
    !matches!(reply.body, Framing::None | Framing::Length(..SHORTEST))
        && reply.status != 206
        && COMPRESSIBLE.iter().any(|it| media_type.contains(it))
        && !NEVER.iter().any(|it| media_type.contains(it))
        && !reply.headers.lists("cache-control", "no-transform")
}

/// Begins the reply, and relays its body in an encoding that the client accepts.
pub async fn relay_compressed(
    request: &Request<'_>,
    (reply, body): (&Reply<'_>, &mut impl Source),
    (to, is_read): (&mut impl Responder, bool),
    progress: &Progress,
) -> Result<(), Fault> {
    let (mut asked, mut plain) = (http::Request::new(()), Response::new(()));
    for value in request.headers.values("accept-encoding") {
        asked.headers_mut().add(ACCEPT_ENCODING.as_str(), value);
    }
    reply.headers.0.iter().for_each(|it| plain.headers_mut().add(it.name, it.value));
    let was_encoded = plain.headers().contains_key(CONTENT_ENCODING);
    let mut plain = Some(plain.map(|()| body));
    let origin = service_fn(move |_| ready(plain.take().ok_or(None::<Infallible>)));
    let compression = Compression::new(origin).quality(CompressionLevel::Precise(LEVEL));
    let (mut parts, body) =
        compression.oneshot(asked).await.map_err(|_| Fault::Sender)?.into_parts();
    let mut framing = (reply.declared, reply.body);
    if !was_encoded && parts.headers.contains_key(CONTENT_ENCODING) {
        framing = (Framing::Chunked, Framing::Chunked);
        // A strong tag promises the same bytes.
        let strong = parts.headers.get(ETAG).filter(|it| it.as_bytes().starts_with(b"\""));
        let weak =
            strong.and_then(|it| HeaderValue::from_bytes(&[b"W/", it.as_bytes()].concat()).ok());
        if let Some(weak) = weak {
            parts.headers.insert(ETAG, weak);
        }
    }
    let (headers, (declared, framing)) = ((&parts.headers).into(), framing);
    to.begin(&Reply { headers, declared, body: framing, ..*reply }, is_read)?;
    relay(&mut pin!(body.map_err(|_| Fault::Sender)), to, progress).await
}
