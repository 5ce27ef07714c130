//! Caddy driver, using the admin API. A pool is the `@id` of a `reverse_proxy` handler.
//!
//! Every write reloads Caddy, so each change is a single write and no-op writes are skipped.

mod metrics;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Method, Request, StatusCode,
    client::conn::http1,
    header::{CONTENT_TYPE, ETAG, HOST, HeaderValue, IF_MATCH},
};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    BalancerDriver, BalancerError, Measured, Pool, PoolChange, Pools,
    driver::Result,
    socket::{LARGEST_REPLY, Socket},
};
use crate::{
    model::{Endpoints, Span, text},
    os::{
        Folder,
        retry::{RetryPolicy, retry_on_conflict},
    },
};

/// For a write that conflicts with others, or a read that a reload interrupts.
const RETRY: RetryPolicy = RetryPolicy {
    tries: 8,
    first: Duration::from_millis(20),
    longest: Duration::from_millis(300),
    ..RetryPolicy::STORE
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub admin: String,
    pub drain_wait: Option<Span>,
}

/// Parses the admin address, given as a URL or in Caddy's own address syntax.
pub fn admin_socket(text: &str) -> std::result::Result<Socket, String> {
    match (text.strip_prefix("unix/"), text.strip_prefix("http://").unwrap_or(text)) {
        (Some(path), _) if !path.is_empty() => Ok(Socket::Unix(path.into())),
        (_, rest) => Some(Socket::parse(rest.trim_end_matches('/')))
            .filter(|socket| matches!(socket, Socket::Tcp(_)))
            .ok_or_else(|| {
                format!("must be like \"http://127.0.0.1:2019\" or \"unix//run/caddy.sock\", not `{text}`")
            }),
    }
}

pub struct Caddy {
    pub folder: Folder,
    pub spec: Spec,
}

struct Reply {
    status: StatusCode,
    etag: Option<HeaderValue>,
    bytes: Bytes,
    /// The bytes as JSON, or null if they are not JSON.
    body: Value,
}

impl Reply {
    fn accepted(self) -> Result<Self> {
        if self.status.is_success() {
            return Ok(self);
        }
        let why = self.body["error"].as_str().map(|why| format!(": {}", text::shorten(why, 300)));
        Err(format!("Caddy returned {}{}", self.status, why.unwrap_or_default()).into())
    }
}

struct Handler {
    etag: Option<HeaderValue>,
    /// `None` if the handler has no `upstreams` field.
    upstreams: Option<Vec<Value>>,
}

/// Returns an upstream's endpoint, and whether the upstream has the exact form that trueup writes.
fn endpoint(upstream: &Value) -> Option<(SocketAddr, bool)> {
    let endpoint: SocketAddr = upstream["dial"].as_str()?.parse().ok()?;
    Some((endpoint, *upstream == json!({ "dial": endpoint })))
}

fn pool_of(upstreams: &[Value]) -> Pool {
    let mut pool = Pool::default();
    for (endpoint, is_plain) in upstreams.iter().filter_map(endpoint) {
        (if is_plain { &mut pool.serving } else { &mut pool.foreign }).insert(endpoint);
    }
    pool
}

/// Returns the upstreams of `handler`, which is the object with the pool's `@id`, or null if there
/// is none. Returns `None` if it has no `upstreams` field.
fn upstreams_of(pool: &str, handler: &Value) -> Result<Option<Vec<Value>>> {
    let why = match handler["handler"].as_str() {
        Some("reverse_proxy") => {
            return Ok(handler
                .get("upstreams")
                .map(|it| it.as_array().cloned().unwrap_or_default()));
        }
        _ if handler.is_null() => {
            format!("Caddy has no pool `{pool}`; give a reverse_proxy handler \"@id\": \"{pool}\"")
        }
        _ => format!("the @id `{pool}` is not on a reverse_proxy handler"),
    };
    Err(BalancerError::Absent(why))
}

/// Returns every object in a configuration that has an `@id`, keyed by it.
fn by_id(config: &Value) -> BTreeMap<&str, &Value> {
    let (mut found, mut open) = (BTreeMap::new(), vec![config]);
    while let Some(value) = open.pop() {
        found.extend(value["@id"].as_str().map(|id| (id, value)));
        open.extend(value.as_array().into_iter().flatten());
        open.extend(value.as_object().into_iter().flat_map(|object| object.values()));
    }
    found
}

impl Caddy {
    /// Sends a request. On a Unix socket, Caddy 2.6 accepts only an empty `Host` and some later
    /// versions only loopback, so both are tried.
    async fn send(&self, request: Request<Full<Bytes>>) -> Result<Reply> {
        let socket = admin_socket(&self.spec.admin)?;
        if let Socket::Tcp(address) = &socket {
            return self.send_to(&socket, address, request).await;
        }
        let reply = self.send_to(&socket, "", request.clone()).await?;
        if matches!(reply.status, StatusCode::FORBIDDEN | StatusCode::BAD_REQUEST) {
            return self.send_to(&socket, "127.0.0.1", request).await;
        }
        Ok(reply)
    }

    async fn send_to(
        &self,
        socket: &Socket,
        host: &str,
        mut request: Request<Full<Bytes>>,
    ) -> Result<Reply> {
        request.headers_mut().insert(HOST, host.parse().map_err(|error| socket.failed(&error))?);
        let stream = TokioIo::new(socket.connect(&self.folder).await?);
        let exchange = async {
            let (mut sender, connection) = http1::handshake(stream).await?;
            let ask = async move {
                let (head, body) = sender.send_request(request).await?.into_parts();
                let body = Limited::new(body, LARGEST_REPLY).collect().await?;
                // Caddy 2.6 sends the ETag as a trailer.
                let etag = head.headers.get(ETAG).or_else(|| body.trailers()?.get(ETAG)).cloned();
                let bytes = body.to_bytes();
                let body = serde_json::from_slice(&bytes).unwrap_or_default();
                Ok::<_, Box<dyn std::error::Error + Send + Sync>>(Reply {
                    status: head.status,
                    etag,
                    bytes,
                    body,
                })
            };
            tokio::join!(ask, connection).0
        };
        exchange.await.map_err(|error| socket.failed(&*error))
    }

    /// Sends a GET with retries, because any reload also replaces the admin server and may drop the
    /// connection.
    async fn get(&self, path: &str) -> Result<Reply> {
        let request =
            Request::get(path).body(Full::default()).map_err(|error| error.to_string())?;
        let (mut attempts, mut failure) = (retry_on_conflict(RETRY), String::new());
        while attempts.next().await {
            match self.send(request.clone()).await {
                Err(BalancerError::Failed(why)) => failure = why,
                other => return other,
            }
        }
        Err(failure.into())
    }

    async fn handler(&self, pool: &str) -> Result<Handler> {
        let reply = self.get(&format!("/id/{pool}")).await?;
        let Reply { etag, body, .. } = match reply.status {
            StatusCode::NOT_FOUND => Reply { body: Value::Null, ..reply },
            _ => reply.accepted()?,
        };
        Ok(Handler { etag, upstreams: upstreams_of(pool, &body)? })
    }
}

#[async_trait]
impl BalancerDriver for Caddy {
    async fn ping(&self) -> Result<()> {
        self.get("/reverse_proxy/upstreams").await?.accepted().map(drop)
    }

    async fn read(&self, pool: &str) -> Result<Pool> {
        Ok(pool_of(&self.handler(pool).await?.upstreams.unwrap_or_default()))
    }

    async fn read_all(&self, pools: &BTreeSet<String>) -> Result<Pools> {
        let config = self.get("/config/").await?.accepted()?.body;
        let handlers = by_id(&config);
        let read = |pool: &str| {
            let upstreams = upstreams_of(pool, handlers.get(pool).unwrap_or(&&Value::Null))?;
            Ok(pool_of(&upstreams.unwrap_or_default()))
        };
        Ok(pools.iter().map(|pool| (pool.clone(), read(pool))).collect())
    }

    async fn change(&self, pool: &str, change: PoolChange) -> Result<Pool> {
        let mut attempts = retry_on_conflict(RETRY);
        while attempts.next().await {
            let Handler { etag, upstreams } = self.handler(pool).await?;
            let method = if upstreams.is_some() { Method::PATCH } else { Method::PUT };
            let before = upstreams.unwrap_or_default();
            let goes = |it: &Value| {
                endpoint(it).is_some_and(|(it, plain)| plain && change.drain.contains(&it))
            };
            let added = &change.add - &pool_of(&before).serving;
            let after: Vec<Value> = (before.iter().filter(|it| !goes(it)).cloned())
                .chain(added.iter().map(|endpoint| json!({ "dial": endpoint })))
                .collect();
            if after == before {
                return Ok(pool_of(&after));
            }
            let etag = etag
                .ok_or_else(|| "Caddy sent no ETag; trueup needs Caddy 2.6 or later".to_owned())?;
            let request = Request::builder()
                .method(method)
                .uri(format!("/id/{pool}/upstreams"))
                .header(CONTENT_TYPE, "application/json")
                .header(IF_MATCH, etag)
                .body(json!(after).to_string().into());
            let reply = self.send(request.map_err(|error| error.to_string())?).await?;
            if reply.status != StatusCode::PRECONDITION_FAILED {
                return reply.accepted().map(|_| pool_of(&after));
            }
        }
        Err(format!("pool `{pool}` keeps being changed by another client").into())
    }

    async fn traffic(&self, pools: &BTreeSet<String>) -> Result<Measured> {
        let config = self.get("/config/").await?.accepted()?.body;
        let upstreams = self.get("/reverse_proxy/upstreams").await?.accepted()?.body;
        let text = self.get("/metrics").await?.accepted()?.bytes;
        let text = String::from_utf8_lossy(&text);
        Ok(Measured::Totals(metrics::traffic(pools, &config, &upstreams, &text)))
    }

    /// Caddy 2.11 lists a removed upstream until its last request ends. 2.6 does not.
    async fn drain(&self, _: &str, members: &Endpoints) -> Result<Endpoints> {
        let listed = self.get("/reverse_proxy/upstreams").await?.accepted()?.body;
        let busy = listed.as_array().into_iter().flatten().filter(|it| it["num_requests"] != 0);
        let mut busy =
            &busy.filter_map(|it| it["address"].as_str()?.parse().ok()).collect() & members;
        if !busy.is_empty() {
            // Caddy counts requests per address, so the count is meaningless for a member that is
            // also in another pool.
            let config = self.get("/config/").await?.accepted()?.body.to_string();
            busy.retain(|member| !config.contains(&format!("\"dial\":\"{member}\"")));
        }
        Ok(busy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_admin_address_is_a_url_or_in_caddys_own_form() {
        for text in ["http://localhost:2019/", "localhost:2019"] {
            assert_eq!(admin_socket(text), Ok(Socket::Tcp("localhost:2019".into())));
        }
        assert_eq!(admin_socket("unix//run/a.sock"), Ok(Socket::Unix("/run/a.sock".into())));
        for text in ["https://h:1", "http://h", "http://h:1/x", "unix/", "http://u:p@h:1"] {
            assert!(admin_socket(text).is_err(), "{text}");
        }
    }
}
