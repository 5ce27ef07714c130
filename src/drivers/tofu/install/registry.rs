//! Downloads a provider by the registry protocol.

use std::{io::Write, net::IpAddr, time::Duration};

use reqwest::{Client, Response, StatusCode, Url};
use semver::Version;
use serde::{Deserialize, de::DeserializeOwned};
use tempfile::NamedTempFile;

use super::{cache, lock::Checksum, platform, source::Source};
use crate::{
    model::text::{root_cause, size},
    os,
};

const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_DOCUMENT_BYTES: u64 = 32 << 20;
const MAX_ARCHIVE_BYTES: u64 = 2 << 30;

#[derive(Deserialize)]
struct Services {
    #[serde(rename = "providers.v1")]
    providers: String,
}

#[derive(Deserialize)]
struct Versions {
    versions: Vec<Release>,
}

#[derive(Deserialize)]
struct Release {
    version: String,
    #[serde(default)]
    platforms: Option<Vec<Platform>>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    arch: String,
}

#[derive(Deserialize)]
struct Package {
    filename: String,
    download_url: String,
    shasums_url: String,
    shasum: String,
}

struct Registry {
    client: Client,
    /// The provider's folder in the registry's API.
    base: Url,
}

fn joined(base: &Url, relative: &str) -> Result<Url, String> {
    base.join(relative)
        .map_err(|error| format!("{base} names `{relative}`, which is no URL: {error}"))
}

/// Names a URL without its query, which may hold a signature.
fn shown(url: &Url) -> &str {
    url.as_str().split('?').next().unwrap_or_default()
}

impl Registry {
    /// Only a registry on this machine may do without TLS.
    async fn of(source: &Source) -> Result<Self, String> {
        let name = source.host.split(':').next().unwrap_or_default();
        let is_local =
            name == "localhost" || name.parse::<IpAddr>().is_ok_and(|it| it.is_loopback());
        let builder = Client::builder()
            .user_agent(concat!("trueup/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(SILENCE_TIMEOUT)
            .read_timeout(SILENCE_TIMEOUT);
        let builder =
            if is_local { builder.no_proxy().tls_certs_only([]) } else { builder.https_only(true) };
        let client =
            builder.build().map_err(|it| format!("cannot set up TLS: {}", root_cause(&it)))?;
        let start = format!(
            "{}://{}/.well-known/terraform.json",
            if is_local { "http" } else { "https" },
            source.host
        );
        let base: Url =
            start.parse().map_err(|error| format!("`{}` is no host: {error}", source.host))?;
        let registry = Self { client, base };
        let (Services { providers }, at) = registry.json(registry.base.clone()).await?;
        let base = joined(&at, &format!("{}/{}/", providers.trim_end_matches('/'), source.name()))?;
        Ok(Self { base, ..registry })
    }

    /// Writes the body to `sink`, and returns the URL that it came from in the end.
    async fn get(
        &self,
        url: Url,
        most: u64,
        sink: &mut (impl Write + Send),
    ) -> Result<Url, String> {
        let failed = |why: String| format!("cannot get {}: {why}", shown(&url));
        let mut response: Response =
            self.client.get(url.clone()).send().await.map_err(|it| failed(root_cause(&it)))?;
        match response.status() {
            StatusCode::NOT_FOUND => {
                return Err(failed("it is not found; check `source`".to_owned()));
            }
            status if !status.is_success() => {
                return Err(failed(format!("the answer is {status}")));
            }
            _ => {}
        }
        let mut length = 0;
        while let Some(chunk) = response.chunk().await.map_err(|it| failed(root_cause(&it)))? {
            length += chunk.len() as u64;
            if length > most {
                return Err(failed(format!("it is larger than {}", size(most))));
            }
            sink.write_all(&chunk).map_err(|it| failed(root_cause(&it)))?;
        }
        Ok(response.url().clone())
    }

    async fn json<T: DeserializeOwned>(&self, url: Url) -> Result<(T, Url), String> {
        let mut body = Vec::new();
        let at = self.get(url, MAX_DOCUMENT_BYTES, &mut body).await?;
        let parsed = serde_json::from_slice(&body).map_err(|error| {
            format!("{} is not what a provider registry answers: {error}", shown(&at))
        })?;
        Ok((parsed, at))
    }
}

/// Returns the versions that the registry has for this system.
pub async fn versions(source: &Source) -> Result<Vec<Version>, String> {
    let registry = Registry::of(source).await?;
    let (Versions { versions }, _) = registry.json(joined(&registry.base, "versions")?).await?;
    let runs_here = |all: &Vec<Platform>| all.iter().any(|it| (&*it.os, &*it.arch) == platform());
    let fitting = versions.into_iter().filter(|it| it.platforms.as_ref().is_none_or(runs_here));
    Ok(fitting.filter_map(|it| it.version.parse().ok()).collect())
}

/// Returns the archive, which has the checksum that the registry and the provider's authors
/// publish, and their checksums for this system on all processors.
pub async fn download(
    source: &Source,
    version: &Version,
) -> Result<(NamedTempFile, Vec<Checksum>), String> {
    let (registry, (system, architecture)) = (Registry::of(source).await?, platform());
    let url = joined(&registry.base, &format!("{version}/download/{system}/{architecture}"))?;
    let (download, at): (Package, _) = registry.json(url).await?;
    let mut sums = Vec::new();
    registry.get(joined(&at, &download.shasums_url)?, MAX_DOCUMENT_BYTES, &mut sums).await?;
    let sums = String::from_utf8_lossy(&sums).into_owned();
    let sums: Vec<_> = sums
        .lines()
        .filter_map(|it| it.split_once(' '))
        .map(|(sum, file)| (sum, file.trim()))
        .collect();

    let unsaved =
        |error: std::io::Error| format!("cannot save the download: {}", root_cause(&error));
    let mut file = cache::download_file().map_err(unsaved)?;
    registry.get(joined(&at, &download.download_url)?, MAX_ARCHIVE_BYTES, &mut file).await?;
    let path = file.path().to_owned();
    let found = os::blocking(move || cache::sha256(&path)).await.map_err(unsaved)?;
    if found != download.shasum || !sums.contains(&(&found, &download.filename)) {
        return Err(format!(
            "the download of {} {version} does not have the checksum that {} publishes, so it was not run",
            source.name(),
            source.host
        ));
    }
    let own = sums.into_iter().filter(|(_, file)| file.contains(&format!("_{system}_")));
    Ok((file, own.filter_map(|(sum, _)| format!("zip:{sum}").try_into().ok()).collect()))
}
