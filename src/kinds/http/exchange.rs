//! Sends one HTTP request, and retries it while the server reports that it is busy.

use std::time::{Duration, SystemTime};

use reqwest::{
    Method, StatusCode, Url,
    header::{HeaderMap, RETRY_AFTER},
};
use tokio::time::{Instant, sleep};

use crate::{
    engine::{Call, Fault},
    model::{
        fields,
        text::{brief, shorten},
    },
    os::{clock, http_client, tls},
};

const LARGEST_REPLY: usize = 8 << 20;
/// The maximum size read of an error response. Only its beginning is shown.
const LARGEST_ERROR_REPLY: usize = 64 << 10;
/// The number of retries when a busy server sends no `Retry-After`.
const RETRIES_WITHOUT_HINT: u32 = 2;

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<String>,
}

pub struct Reply {
    method: Method,
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Vec<u8>,
    /// Why `body` is incomplete, if it is.
    flaw: Option<String>,
}

impl Request {
    pub async fn send(&self, call: &Call<'_>) -> Result<Reply, Fault> {
        let mut attempt = 0;
        loop {
            let reply = self.send_once().await?;
            let invited = reply.retry_after();
            let is_busy = match reply.status {
                StatusCode::TOO_MANY_REQUESTS => true,
                // A proxy may return 503 for a request that it has already forwarded, so retrying a
                // POST is unsafe.
                StatusCode::SERVICE_UNAVAILABLE => invited.is_some() || self.method != Method::POST,
                _ => false,
            };
            if !is_busy || (invited.is_none() && attempt >= RETRIES_WITHOUT_HINT) {
                return Ok(reply);
            }
            let least =
                clock::back_off(attempt, Duration::from_millis(100), Duration::from_secs(2));
            let pause = invited.unwrap_or_default().max(least);
            // Fail early: a request cut off by the timeout has an unknown outcome, whereas this
            // rejection is definite.
            let left = call.deadline.saturating_duration_since(Instant::now());
            if pause >= left.saturating_sub(call.limit / 10) {
                let why = format!(
                    "{}; the next retry, in {}, would exceed the timeout",
                    reply.describe(call),
                    brief(pause)
                );
                return Err(Fault::Failed(why));
            }
            if call.cancel.run_until_cancelled(sleep(pause)).await.is_none() {
                return Err(
                    format!("{}; cancelled before the next retry", reply.describe(call)).into()
                );
            }
            attempt += 1;
        }
    }

    async fn send_once(&self) -> Result<Reply, Fault> {
        let Self { method, url, headers, body } = self;
        let describe = |error: &reqwest::Error| {
            format!("{method} {}: {}", url.origin().ascii_serialization(), tls::cause(error))
        };
        // A POST uses a new connection. A pooled one may be closing, which would needlessly leave
        // the outcome unknown.
        let client = http_client::for_url(url, *method != Method::POST)?;
        let mut request = client.request(method.clone(), url.clone()).headers(headers.clone());
        if let Some(body) = body {
            request = request.body(body.clone());
        }
        let mut response = request.send().await.map_err(|error| {
            let never_sent = error.is_connect() || error.is_builder();
            if never_sent {
                Fault::Failed(describe(&error))
            } else {
                Fault::Unknown(describe(&error))
            }
        })?;
        let status = response.status();
        let most = if status.is_success() { LARGEST_REPLY } else { LARGEST_ERROR_REPLY };
        let mut body = Vec::new();
        let flaw = loop {
            match response.chunk().await {
                Ok(Some(chunk)) => body.extend_from_slice(&chunk),
                Ok(None) => break None,
                Err(error) => break Some(describe(&error)),
            }
            if body.len() > most {
                break Some(format!("{method} returned more than 8 MiB"));
            }
        };
        Ok(Reply {
            method: method.clone(),
            status,
            headers: response.headers().clone(),
            body,
            flaw,
        })
    }
}

impl Reply {
    pub fn is_absent(&self) -> bool {
        matches!(self.status, StatusCode::NOT_FOUND | StatusCode::GONE)
    }

    /// Returns whether the server says that it completed the write. Other success codes mean only
    /// that it accepted the write.
    pub fn is_done(&self) -> bool {
        matches!(self.status.as_u16(), 200 | 201 | 204 | 205)
    }

    /// Returns whether the server completed or accepted the write.
    pub fn is_accepted(&self) -> bool {
        self.status.is_success() || self.status == StatusCode::SEE_OTHER
    }

    pub fn json(&self) -> Result<serde_json::Value, String> {
        self.flaw.clone().map_or(Ok(()), Err)?;
        let text = self.body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.body);
        match serde_json::from_slice(text) {
            Ok(value) if !fields::is_too_deep(&value) => Ok(value),
            Ok(_) => Err(format!("{} returned JSON more than 48 levels deep", self.method)),
            Err(_) => Err(format!("{} returned something other than JSON", self.method)),
        }
    }

    /// Parses `Retry-After`, which is a number of seconds or a date.
    fn retry_after(&self) -> Option<Duration> {
        let text = self.headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
        let until = |date: SystemTime| date.duration_since(SystemTime::now()).unwrap_or_default();
        let seconds = text.parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
        seconds.or_else(|| httpdate::parse_http_date(text).ok().map(until))
    }

    pub fn describe(&self, call: &Call) -> String {
        let body_text = call.mask.text(&String::from_utf8_lossy(&self.body));
        let body_text = shorten(&body_text.split_whitespace().collect::<Vec<_>>().join(" "), 200);
        let colon = if body_text.is_empty() { "" } else { ": " };
        let status = format!(
            "{} {}",
            self.status.as_str(),
            self.status.canonical_reason().unwrap_or_default()
        );
        format!("{} returned {}{colon}{body_text}", self.method, status.trim_end())
    }

    pub fn refusal(&self, call: &Call) -> Fault {
        let is_unknown = match self.status.as_u16() {
            // A gateway that gave up does not know what the upstream server did.
            502 | 504 | 520.. => true,
            // These statuses mean that the request was not carried out.
            307 | 308 | 501 => false,
            // Any other redirect may follow a successful POST, and a server may fail in
            // mid-request. Only a POST is unsafe to repeat.
            ..400 | 499.. => self.method == Method::POST,
            _ => false,
        };
        if is_unknown {
            Fault::Unknown(self.describe(call))
        } else {
            Fault::Failed(self.describe(call))
        }
    }
}
