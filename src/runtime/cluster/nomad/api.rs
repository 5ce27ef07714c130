//! Sends requests to Nomad with the configured token, certificates and namespace.

use std::{fs, net::ToSocketAddrs, path::PathBuf};

use reqwest::{
    Certificate, Client, Identity, Method, RequestBuilder, Response, StatusCode, Url,
    redirect::Policy,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::{
    model::text::{root_cause, shorten},
    os::{Folder, tls},
};

/// The maximum number of concurrent requests. Nomad accepts 100 connections from one address.
const MAX_CONCURRENT: usize = 16;

#[derive(Deserialize)]
pub struct Spec {
    address: Option<String>,
    namespace: Option<String>,
    region: Option<String>,
    token: Option<String>,
    ca_cert: Option<PathBuf>,
    client_cert: Option<PathBuf>,
    client_key: Option<PathBuf>,
    tls_server_name: Option<String>,
    pub driver: Option<String>,
}

impl Spec {
    pub fn address(&self) -> &str {
        self.address.as_deref().unwrap_or("http://127.0.0.1:4646")
    }
}

pub fn base(address: &str) -> Result<Url, String> {
    let url = Url::parse(address).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| format!("must be a URL like http://127.0.0.1:4646, not `{address}`"))
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Denied(String),
    #[error("another client changed it concurrently")]
    Conflict,
    #[error("{0}")]
    Failed(String),
}

impl From<ApiError> for String {
    fn from(error: ApiError) -> Self {
        error.to_string()
    }
}

type Query<'a> = &'a [(&'a str, &'a str)];

pub struct Api {
    client: Client,
    base: Url,
    spec: Spec,
    request_slots: Semaphore,
}

impl Api {
    pub fn new(folder: &Folder, spec: Spec) -> Result<Self, String> {
        let read = |path: &PathBuf| {
            fs::read(folder.root().join(path))
                .map_err(|error| format!("cannot read {}: {}", path.display(), root_cause(&error)))
        };
        let failed = |error| format!("cannot set up TLS: {}", root_cause(&error));
        let mut base = base(spec.address()).map_err(|why| format!("the Nomad address {why}"))?;
        let mut builder = Client::builder().no_proxy().redirect(Policy::none());
        if let Some(path) = &spec.ca_cert {
            builder =
                builder.tls_certs_only(Certificate::from_pem_bundle(&read(path)?).map_err(failed)?);
        } else if base.scheme() == "http" {
            builder = builder.tls_certs_only([]);
        }
        if let Some((cert, key)) = spec.client_cert.as_ref().zip(spec.client_key.as_ref()) {
            let both = [read(cert)?, read(key)?].join(&b'\n');
            builder = builder.identity(Identity::from_pem(&both).map_err(failed)?);
        }
        // Nomad's certificates use names like `server.global.nomad`, which are not in DNS.
        if let Some(name) = spec.tls_server_name.as_ref().filter(|_| base.scheme() == "https") {
            let host = base.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
            let found = (&*host, 0)
                .to_socket_addrs()
                .map_err(|it| format!("{host}: {}", root_cause(&it)))?;
            builder = builder.resolve_to_addrs(name, &found.collect::<Vec<_>>());
            base.set_host(Some(name))
                .map_err(|_| format!("`{name}` is not a valid server name"))?;
        }
        Ok(Self {
            client: builder.build().map_err(failed)?,
            base,
            spec,
            request_slots: Semaphore::new(MAX_CONCURRENT),
        })
    }

    pub fn request(&self, method: Method, path: &[&str], query: Query) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(path);
        }
        let scope = [("namespace", &self.spec.namespace), ("region", &self.spec.region)];
        let scope = scope.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?)));
        url.query_pairs_mut().extend_pairs(query).extend_pairs(scope);
        let request = self.client.request(method, url);
        self.spec
            .token
            .iter()
            .fold(request, |request, token| request.header("X-Nomad-Token", token))
    }

    /// Returns the response body, and the index to use for a subsequent blocking query.
    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: Query<'_>,
    ) -> Result<(T, String), ApiError> {
        self.fetch(self.request(Method::GET, path, query)).await
    }

    pub async fn fetch<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> Result<(T, String), ApiError> {
        let _turn = self.request_slots.acquire().await;
        let response = send(request).await?;
        let index = response.headers().get("X-Nomad-Index").and_then(|it| it.to_str().ok());
        let index = index.unwrap_or_default().to_owned();
        let body = response.bytes().await.map_err(|error| ApiError::Failed(root_cause(&error)))?;
        let unreadable =
            |error| ApiError::Failed(format!("unexpected response from Nomad: {error}"));
        Ok((serde_json::from_slice(&body).map_err(unreadable)?, index))
    }

    pub async fn write(
        &self,
        method: Method,
        (path, query): (&[&str], Query<'_>),
        body: Option<&Value>,
    ) -> Result<(), ApiError> {
        let body = body.map(Value::to_string).unwrap_or_default();
        let _turn = self.request_slots.acquire().await;
        send(self.request(method, path, query).body(body)).await.map(drop)
    }
}

pub async fn send(request: RequestBuilder) -> Result<Response, ApiError> {
    let response = request.send().await.map_err(|error| {
        let at = error.url().map(|url| format!(" at {}", url.authority())).unwrap_or_default();
        ApiError::Failed(format!("cannot reach Nomad{at}: {}", tls::cause(&error)))
    })?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let text = response.text().await.unwrap_or_default();
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let message = format!("Nomad returned {}: {}", status.as_u16(), shorten(&text, 400));
    Err(match status {
        StatusCode::NOT_FOUND
            if ["job not found", "variable not found"].iter().any(|it| text.contains(it)) =>
        {
            ApiError::Missing(message)
        }
        StatusCode::FORBIDDEN => {
            ApiError::Denied(format!("{message}; check `token`, or NOMAD_TOKEN"))
        }
        // Omit the response body, which contains the Variable's secret items.
        StatusCode::CONFLICT => ApiError::Conflict,
        _ => ApiError::Failed(message),
    })
}
