//! HTTP health check. Follows redirects as long as they stay on the instance.

use std::collections::BTreeMap;

use reqwest::{
    Response, Url,
    header::{CONNECTION, COOKIE, HOST, HeaderMap, HeaderValue, LOCATION, SET_COOKIE},
};
use serde::{Deserialize, Serialize};

use crate::{model::text::root_cause, os::http_client};

const MAX_REDIRECTS: usize = 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HttpCheck {
    pub url: String,
    pub headers: BTreeMap<String, String>,
}

impl HttpCheck {
    pub async fn run(&self) -> Result<(), String> {
        let first = Url::parse(&self.url).map_err(|error| error.to_string())?;
        // A reused connection would not show whether the process still accepts new ones.
        let mut headers = HeaderMap::from_iter([(CONNECTION, HeaderValue::from_static("close"))]);
        headers.extend(http_client::headers(&self.headers)?);
        let (mut url, mut asked) = (first.clone(), format!("GET {}", first.path()));
        for redirects in 0..=MAX_REDIRECTS {
            let response = get(&url, &headers).await.map_err(|why| format!("{asked}: {why}"))?;
            let status = response.status();
            // After a redirect only 5xx fails, because the target may require a login or belong to
            // another service.
            if status.as_u16() >= if redirects == 0 { 400 } else { 500 } {
                return Err(format!("{asked} returned {status}"));
            }
            let Some(next) = redirect_on_instance(&response, &headers) else { return Ok(()) };
            keep_cookies(&response, &mut headers);
            asked = format!("GET {} redirects to {}, which", first.path(), next.path());
            url = next;
        }
        Err(format!("GET {} redirects more than {MAX_REDIRECTS} times", first.path()))
    }
}

async fn get(url: &Url, headers: &HeaderMap) -> Result<Response, String> {
    let request = http_client::for_url(url, false)?.get(url.clone()).headers(headers.clone());
    let mut response = request.send().await.map_err(|error| root_cause(&error))?;
    // Read the whole body, because many servers log an error if the client disconnects early.
    if response.content_length().is_some_and(|length| length < 1 << 20) {
        while response.chunk().await.map_err(|error| root_cause(&error))?.is_some() {}
    }
    Ok(response)
}

/// Returns the redirect target if it is on the instance. Returns `None` for HTTPS or another host,
/// which trueup must not contact.
fn redirect_on_instance(response: &Response, headers: &HeaderMap) -> Option<Url> {
    let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
    let (mut own, target) =
        (response.url().clone(), response.url().join(location?.to_str().ok()?).ok()?);
    let local = format!("localhost:{}", own.port_or_known_default()?);
    let names = headers.get(HOST).and_then(|host| host.to_str().ok()).into_iter();
    let is_own = names
        .chain([own.authority(), &local])
        .filter_map(|name| Url::parse(&format!("http://{name}")).ok())
        .any(|it| it.origin() == target.origin());
    if !is_own {
        return None;
    }
    own.set_path(target.path());
    own.set_query(target.query());
    Some(own)
}

/// Sends cookies back, because some sites redirect until they receive theirs.
fn keep_cookies(response: &Response, headers: &mut HeaderMap) {
    let given = response.headers().get_all(SET_COOKIE).iter();
    let given = given.filter_map(|cookie| cookie.to_str().ok()?.split(';').next());
    let all: Vec<_> =
        headers.get(COOKIE).and_then(|it| it.to_str().ok()).into_iter().chain(given).collect();
    let cookies = Some(all.join("; ")).filter(|it| !it.is_empty()).and_then(|it| it.parse().ok());
    headers.extend(cookies.map(|cookies: HeaderValue| (COOKIE, cookies)));
}
