//! The HTTP client for documents and health checks.

use std::{collections::BTreeMap, sync::OnceLock};

use reqwest::{
    Client, Url,
    header::{HeaderMap, HeaderName, HeaderValue},
    redirect::Policy,
};

use crate::model::text::root_cause;

pub fn header_name(name: &str) -> Result<HeaderName, String> {
    name.parse().map_err(|_| "is not a valid header name".to_owned())
}

pub fn header_value(text: &str) -> Result<HeaderValue, String> {
    text.parse().map_err(|_| "a header's value must be one line of text".to_owned())
}

pub fn headers(given: &BTreeMap<String, String>) -> Result<HeaderMap, String> {
    let parse = |(name, value): (&String, &String)| {
        let value = header_value(value).map_err(|why| format!("headers.{name}: {why}"))?;
        Ok((header_name(name)?, value))
    };
    given.iter().map(parse).collect()
}

/// Returns a client that uses no proxy and follows no redirects, so it contacts only the given
/// address. With `reuse` it keeps connections open for later requests.
pub fn for_url(url: &Url, reuse: bool) -> Result<&'static Client, String> {
    static CLIENTS: [[OnceLock<Result<Client, String>>; 2]; 2] =
        [const { [const { OnceLock::new() }; 2] }; 2];
    let secure = url.scheme() == "https";
    let client = CLIENTS[usize::from(secure)][usize::from(reuse)].get_or_init(|| {
        let builder = Client::builder()
            .no_proxy()
            .pool_max_idle_per_host(if reuse { usize::MAX } else { 0 })
            .redirect(Policy::none())
            .user_agent(concat!("trueup/", env!("CARGO_PKG_VERSION")));
        // Loading the system's certificates is slow, and fails on a machine that has none.
        let builder = if secure { builder } else { builder.tls_certs_only([]) };
        builder.build().map_err(|error| format!("cannot set up TLS: {}", root_cause(&error)))
    });
    client.as_ref().map_err(Clone::clone)
}
